//! `build-ptx`: the kernel crate, through rustc and libNVVM, to the PTX that the host crate ships.

mod ir;
mod nvvm;
mod ptxas;
mod shipped;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ferromamba_kernels::entry::{self, Entry};
use ferromamba_kernels::isa::target::Target;
use rayon::prelude::*;
use regex::Regex;
use xshell::{Cmd, Shell, cmd};

use self::shipped::Shipped;
use crate::machine::scratch;
use crate::tools;

const TARGET: &str = "nvptx64-nvidia-cuda";
/// Each build is assembled for those of these compute capabilities that get it.
const CARDS: [(u32, u32); 6] = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)];

/// Builds the kernels whose `target/name` contains `filter`, unless their input is unchanged. With
/// `check`, compares with the shipped PTX instead of replacing it.
pub fn build(sh: &Shell, check: bool, filter: &str) -> Result<()> {
    let builds_of =
        |&entry: &&'static Entry| entry.targets.iter().map(move |&target| (entry, target));
    let mut builds: Vec<_> = entry::ALL.iter().flat_map(builds_of).collect();
    shipped::remove_all_but(sh, &builds, check)?;
    builds.retain(|(entry, target)| {
        filter.split(',').any(|part| format!("{}/{}", target.name(), entry.name).contains(part))
    });
    ensure!(!builds.is_empty(), "no kernel's name contains `{filter}`");

    let ir = ir::adapt(&front_end(sh)?);
    let items = ir::Items::new(&ir);
    let select = |(entry, target)| {
        Ok((entry, target, Shipped::new(entry, target, items.select(entry, target)?)))
    };
    let mut changed = builds.into_par_iter().map(select).collect::<Result<Vec<_>>>()?;
    changed.retain(|(_, _, shipped)| !shipped.is_current());
    if changed.is_empty() {
        println!("The shipped PTX is current.");
        return Ok(());
    }

    let (compiler, ptxas) =
        (nvvm::Compiler::load(&tools::LIBNVVM.get(sh)?)?, tools::PTXAS.get(sh)?);
    let build_one = |entry: &Entry, target: Target, shipped: Shipped| {
        let (sh, ptx) =
            (Shell::new()?, compiler.compile(&shipped.ir).context("libNVVM refused it")?);
        let ptx = retarget(&ptx, target);
        let file = scratch().join(format!("kernels/{}/{}.ptx", target.name(), entry.name));
        sh.write_file(&file, &ptx)?;
        for card in CARDS.into_iter().filter(|&card| entry.target_on(card) == Some(target)) {
            let own = format!("sm_{}{}", card.0, card.1);
            let arch = if target == Target::Sm90a { target.name() } else { &own };
            ptxas::check(&sh, &ptxas, &file, entry, arch)?;
        }
        if entry.name == entry::PROBE_BARRIER.entry.name {
            check_barrier_is_single(&ptx)?;
        }
        if check { shipped.compare(&ptx) } else { shipped.replace(&sh, &ptx) }
    };
    println!("{}", ptxas::HEADING);
    let problems: Vec<_> = (changed.into_par_iter().with_max_len(1))
        .filter_map(|(entry, target, shipped)| {
            build_one(entry, target, shipped)
                .err()
                .map(|error| format!("{}/{}: {error:#}", target.name(), entry.name))
        })
        .collect();
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// A cargo command for the kernel crate on the GPU target.
pub fn gpu_cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let flags = "-Ctarget-cpu=sm_90a -Zunstable-options -Zfewer-names -Zlocation-detail=none \
                 -Cpanic=immediate-abort -Zmir-enable-passes=-JumpThreading";
    Ok(cmd!(sh, "cargo {subcommand} --locked --package ferromamba-kernels --profile ptx")
        .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(gpu_target_folder())
        // The GPU target's features are unstable. This is set for this one process only.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::RUST_SOURCE.get(sh)?)
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env("RUSTFLAGS", flags))
}

fn gpu_target_folder() -> PathBuf {
    scratch().join("gpu")
}

/// The crate's LLVM IR, unoptimised: rustc's passes do not know that barriers are convergent.
fn front_end(sh: &Shell) -> Result<String> {
    let file = gpu_target_folder().join("kernels.ll");
    gpu_cargo(sh, "rustc")?
        .args(["--crate-type", "staticlib", "--"])
        .arg(format!("--emit=llvm-ir={}", file.display()))
        .args(["-Cno-prepopulate-passes", "-Cpasses=name-anon-globals"])
        .quiet()
        .run()?;
    Ok(sh.read_file(file)?)
}

/// libNVVM reads current IR only for newer GPUs, so the header is rewritten. `ptxas` then proves
/// that the body is valid for the older target.
fn retarget(ptx: &str, target: Target) -> String {
    let header = Regex::new(r"(?m)^\.version .*\n\.target .*$").expect("a valid pattern");
    header.replace(ptx, format!(".version 8.4\n.target {}", target.name())).into_owned()
}

fn check_barrier_is_single(ptx: &str) -> Result<()> {
    let barriers = ptx.matches("bar.sync").count();
    ensure!(barriers == 1, "it has one barrier in its source but {barriers} in its PTX");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copied_barrier_fails_the_build() {
        assert!(check_barrier_is_single("bar.sync 0;").is_ok());
        assert!(check_barrier_is_single("bar.sync 0; bar.sync 0;").is_err());
        assert!(check_barrier_is_single("").is_err());
    }

    #[test]
    fn the_header_names_the_builds_target() {
        let ptx = "// header\n.version 9.5\n.target sm_100\n.address_size 64\n";
        assert!(retarget(ptx, Target::Sm80).contains(".version 8.4\n.target sm_80\n"));
        assert!(retarget(ptx, Target::Sm90a).contains(".version 8.4\n.target sm_90a\n"));
    }
}
