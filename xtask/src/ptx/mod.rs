//! `build-ptx`: the kernel crate, through rustc and libNVVM, to the PTX that the host crate ships.

mod ir;
mod nvvm;
mod ptxas;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ferromamba_kernels::entry::{self, Entry, Module};
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib;
use rayon::prelude::*;
use regex::Regex;
use xshell::{Cmd, Shell, cmd};

use crate::machine::{root, scratch};
use crate::tools;

const TARGET: &str = "nvptx64-nvidia-cuda";

/// Builds the modules whose name contains `filter`. With `check`, compares with the shipped ones
/// instead of replacing them.
pub fn build(sh: &Shell, check: bool, filter: &str) -> Result<()> {
    let modules: Vec<_> = Module::ALL
        .iter()
        .filter(|module| filter.split(',').any(|part| module.name().contains(part)))
        .collect();
    ensure!(!modules.is_empty(), "no module's name contains `{filter}`");
    let compiler = nvvm::Compiler::load(&tools::LIBNVVM.get(sh)?)?;
    let ptxas = tools::PTXAS.get(sh)?;
    let ir = ir::adapt(&front_end(sh)?);

    let mut problems = Vec::new();
    println!("{}", ptxas::HEADING);
    let compile = |&module: &Module| {
        let entries: Vec<&Entry> =
            entry::ALL.iter().copied().filter(|entry| entry.module == module).collect();
        let ptx = compiler.compile(&ir::select(&ir, &entries)?);
        let ptx = ptx.with_context(|| format!("libNVVM refused the module {}", module.name()))?;
        let (sh, ptx) = (Shell::new()?, retarget(&ptx, module));
        let file = scratch().join("kernels").join(module.name()).with_extension("ptx");
        sh.write_file(&file, &ptx)?;
        if !module.needs_hopper() {
            ptxas::assemble(&sh, &ptxas, &file, "sm_80")?;
        }
        Ok((module, entries, ptx, ptxas::assemble(&sh, &ptxas, &file, "sm_90a")?))
    };
    for (module, entries, ptx, log) in
        modules.into_par_iter().with_max_len(1).map(compile).collect::<Result<Vec<_>>>()?
    {
        for entry in entries {
            let report = ptxas::Report::parse(&log, entry)?;
            println!("{report}");
            problems.extend(report.problems());
        }
        if module == Module::Probes {
            check_barrier_is_single(&ptx)?;
        }

        let shipped = root().join("host/ptx").join(module.name()).with_extension("ptx.zlib");
        if !holds(&shipped, &ptx) {
            if check {
                problems.push(format!("{} is stale: run cargo xtask build-ptx", module.name()));
            } else {
                sh.write_file(&shipped, compress_to_vec_zlib(ptx.as_bytes(), 9))?;
            }
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// A cargo command for the kernel crate on the GPU target.
pub fn gpu_cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let flags = "-Ctarget-cpu=sm_90a -Zunstable-options \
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
fn retarget(ptx: &str, module: Module) -> String {
    let target = if module.needs_hopper() { "sm_90a" } else { "sm_80" };
    let header = Regex::new(r"(?m)^\.version .*\n\.target .*$").expect("a valid pattern");
    header.replace(ptx, format!(".version 8.4\n.target {target}")).into_owned()
}

fn check_barrier_is_single(ptx: &str) -> Result<()> {
    let name = entry::PROBE_BARRIER.entry.name;
    let Some(kernel) = ptx.split(".entry ").find(|kernel| kernel.starts_with(name)) else {
        bail!("{name} is missing from the PTX");
    };
    let barriers = kernel.matches("bar.sync").count();
    ensure!(barriers == 1, "{name} has one barrier in its source but {barriers} in its PTX");
    Ok(())
}

fn holds(compressed: &Path, ptx: &str) -> bool {
    let text = std::fs::read(compressed).ok().and_then(|bytes| decompress_to_vec_zlib(&bytes).ok());
    text.is_some_and(|text| text == ptx.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copied_barrier_fails_the_build() {
        let kernel =
            |body: &str| format!(".entry probe_barrier() {{{body}}} .entry b() {{bar.sync}}");
        assert!(check_barrier_is_single(&kernel("bar.sync 0;")).is_ok());
        assert!(check_barrier_is_single(&kernel("bar.sync 0; bar.sync 0;")).is_err());
        assert!(check_barrier_is_single("").is_err());
    }

    #[test]
    fn general_modules_target_ampere_and_tuned_ones_hopper() {
        let ptx = "// header\n.version 9.5\n.target sm_100\n.address_size 64\n";
        assert!(retarget(ptx, Module::Slots).contains(".version 8.4\n.target sm_80\n"));
        assert!(retarget(ptx, Module::Ssd128).contains(".version 8.4\n.target sm_90a\n"));
    }
}
