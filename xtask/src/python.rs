//! `python`: the wheel, in a new environment outside the checkout, beside each vLLM that it supports.

use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use xshell::{Shell, cmd};

use crate::machine::{root, scratch};
use crate::tools;

/// The first one's requirements, with `tests/needed.txt`, serve the others too.
const VLLM_VERSIONS: [&str; 2] = ["0.36.0", "0.35.0"];

/// The wheel of the working tree, or of the last commit by its git URL.
pub fn wheel(sh: &Shell, from_git: bool) -> Result<PathBuf> {
    let (folder, mut source) =
        (scratch().join("wheel"), root().join("python").display().to_string());
    if from_git {
        let commit = cmd!(sh, "git rev-parse HEAD").read()?;
        source = format!("git+file://{}@{commit}#subdirectory=python", root().display());
    }
    sh.remove_path(&folder)?;
    cmd!(sh, "python3 -m pip wheel --no-deps --no-cache-dir --wheel-dir {folder} {source}")
        .env("CARGO_TARGET_DIR", scratch().join("python"))
        // A third less work than sixteen units, though on one core.
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")
        .run()?;
    sh.read_dir(&folder)?.pop().context("pip built no wheel")
}

pub fn run(sh: &Shell, from_git: bool) -> Result<()> {
    let (wheel, uv, package) = (wheel(sh, from_git)?, tools::UV.get(sh)?, root().join("python"));
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    cmd!(sh, "{uv} venv --python python3 .venv").run()?;
    let [needed, unneeded] =
        ["needed", "unneeded"].map(|name| package.join(format!("tests/{name}.txt")));
    let newest = VLLM_VERSIONS[0];
    cmd!(sh, "{uv} pip install --quiet {wheel} vllm=={newest} -r {needed} --excludes {unneeded}")
        .run()?;

    let python = folder.path().join(".venv/bin/python");
    let _uncompiled = sh.push_env("PYTHONDONTWRITEBYTECODE", "");
    let _compiled = sh.push_env("PYTHONPYCACHEPREFIX", folder.path().join("bytecode"));
    cmd!(sh, "{python} -m mypy --config-file {package}/pyproject.toml {package}/ferromamba")
        .run()?;
    cmd!(sh, "{python} -m pytest {package}/tests/ops").run()?;
    // Each run keeps one core busy, so they go together, with each version's vLLM first on its path.
    let mut runs = Vec::new();
    for version in VLLM_VERSIONS {
        let own = folder.path().join(version);
        cmd!(sh, "{uv} pip install --quiet --no-deps --target {own} vllm=={version}").run()?;
        let tests = cmd!(sh, "{python} -m pytest --basetemp {own}.tmp {package}/tests/plugin");
        runs.push(Command::from(tests.env("PYTHONPATH", &own).env("OMP_NUM_THREADS", "1")));
    }
    let outputs: Vec<_> = runs.par_iter_mut().map(Command::output).collect::<Result<_, _>>()?;
    for output in &outputs {
        stdout().write_all(&output.stdout)?;
        stderr().write_all(&output.stderr)?;
    }
    ensure!(outputs.iter().all(|output| output.status.success()), "the plug-in's tests failed");
    Ok(())
}
