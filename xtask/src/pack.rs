//! `pack`: everything that a GPU machine with no Rust needs, in `dist/`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::machine::{link_root, root, scratch};
use crate::{python, tools};

const LIMIT_MIB: u64 = 40;
const LIMIT_WITH_PEERS_MIB: u64 = 56;
/// Each is staged by a script in `peers/`.
pub const KERNEL_PEERS: [&str; 3] = ["ssm", "fp8", "delta"];
pub const ENGINE: [&str; 1] = ["vllm"];

/// The folder that is written.
pub fn dist() -> PathBuf {
    root().join("dist")
}

pub fn run(sh: &Shell, peers: &[&str]) -> Result<()> {
    let (dist, stage) = (dist(), scratch().join("pack"));
    for folder in [&dist, &stage] {
        sh.remove_path(folder)?;
        sh.create_dir(folder)?;
    }

    let cargo = |arguments: &str| {
        cmd!(sh, "cargo").args(arguments.split(' ')).arg("--message-format=json-render-diagnostics")
    };
    let with_cust = cargo("build --locked --package ferromamba --features cust --example cust");
    let messages = cargo("test --locked --workspace --features gpu --no-run").read()?
        + "\n"
        + &with_cust.env("CUDA_LIBRARY_PATH", link_root(sh)?).read()?;
    for (name, is_test) in
        [("ferromamba", false), ("cudarc", false), ("cust", false), ("suite", true)]
    {
        let (built, packed) = (executable(&messages, name, is_test)?, stage.join(name));
        cmd!(sh, "strip -o {packed} {built}").quiet().run()?;
    }
    let golden =
        sh.var_os("FERROMAMBA_GOLDEN").map_or(root().join("../shared/golden"), PathBuf::from);
    // They would take up the room that the peers need.
    if golden.is_dir() && peers.is_empty() {
        cmd!(sh, "cp -r --no-preserve=mode {golden} {stage}/golden").quiet().run()?;
    }
    cmd!(sh, "cp -r --parents tests/suite/golden tests/suite/layers/checkpoints {stage}")
        .quiet()
        .run()?;
    let wheel = python::wheel(sh, false)?;
    cmd!(sh, "python3 -m zipfile --extract {wheel} {stage}/site").quiet().run()?;
    cmd!(sh, "cp -r --parents docs/python.md python/pyproject.toml python/tests/ops {stage}")
        .quiet()
        .run()?;
    sh.copy_file("peers/transformers_reference.py", &stage)?;
    compress(sh, &stage, &dist.join("ferromamba.tar.xz"), 1)?;
    sh.copy_file(root().join("xtask/dist-run.sh"), dist.join("run"))?;

    for family in peers {
        sh.copy_file(staged_peers(sh, family)?, &dist)?;
    }

    let sizes = sh.read_dir(&dist)?.into_iter().map(|file| Ok(file.metadata()?.len()));
    let mib = sizes.sum::<Result<u64>>()?.div_ceil(1 << 20);
    let limit = if peers.is_empty() { LIMIT_MIB } else { LIMIT_WITH_PEERS_MIB };
    ensure!(mib <= limit, "dist/ is {mib} MiB, and must stay under {limit}");
    println!("Wrote dist/ ({mib} MiB). On the GPU machine, dist/run lists what it can do.");
    Ok(())
}

/// Finds a program among cargo's JSON messages.
fn executable(messages: &str, name: &str, is_test: bool) -> Result<PathBuf> {
    (messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()))
        .filter(|message| {
            message["target"]["name"] == name && message["profile"]["test"] == is_test
        })
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no program called {name}"))
}

fn compress(sh: &Shell, folder: &Path, archive: &Path, level: u32) -> Result<()> {
    let tar = cmd!(sh, "tar --create --xz --file {archive} --directory {folder} .");
    // Each program holds the same kernels, and a window this long stores them once.
    Ok(tar.env("XZ_OPT", format!("--lzma2=preset={level},dict=64MiB")).quiet().run()?)
}

/// An archive of one family's peers, which is staged again only when a script has changed.
fn staged_peers(sh: &Shell, family: &str) -> Result<PathBuf> {
    let folder = scratch().join("peers").join(family);
    let archive = folder.with_file_name(format!("peers-{family}.tar.xz"));
    let modified = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok();
    let scripts = sh.read_dir("peers")?;
    let is_used = |script: &&PathBuf| {
        let name = script.file_name().unwrap_or_default().to_string_lossy();
        name.contains(family) || ["fatbins.py", "staging.py", "timing.py"].contains(&&*name)
    };
    if modified(&archive) < scripts.iter().filter(is_used).filter_map(modified).max() {
        let wheels = tools::cache()?.join("wheels");
        sh.remove_path(&folder)?;
        cmd!(sh, "python3 -B peers/stage_{family}.py {folder} {wheels}").run()?;
        let partial = archive.with_added_extension("partial");
        compress(sh, &folder, &partial, 4)?;
        std::fs::rename(partial, &archive)?;
    }
    Ok(archive)
}
