//! `lint`: every static check, with warnings denied.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::machine::{Backend, scratch};
use crate::{layers, ptx, tools};

const DENY: [&str; 3] = ["--", "--deny", "warnings"];

pub fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    layers::check(sh)?;
    for backend in [Backend::Emulator, Backend::Gpu] {
        backend.cargo(sh, "clippy")?.args(["--workspace", "--all-targets"]).args(DENY).run()?;
    }
    // The library as a dependent gets it, without the features that the tests turn on.
    Backend::Gpu.cargo(sh, "clippy")?.args(["--package", "ferromamba"]).args(DENY).run()?;
    ptx::gpu_cargo(sh, "clippy")?.args(DENY).run()?;
    let rustdoc = Backend::Gpu.cargo(sh, "doc")?.args(["--workspace", "--no-deps"]);
    rustdoc.env("RUSTDOCFLAGS", "--deny warnings").run()?;

    let linters = tools::PYTHON_LINTERS.get(sh)?;
    let (ruff, mypy_cache) = (linters.join("bin/ruff"), scratch().join("mypy"));
    let _peers = sh.push_dir("peers");
    cmd!(sh, "{ruff} format --no-cache --check").run()?;
    cmd!(sh, "{ruff} check --no-cache").run()?;
    cmd!(sh, "python3 -m mypy --cache-dir {mypy_cache} .").env("PYTHONPATH", &linters).run()?;
    Ok(())
}
