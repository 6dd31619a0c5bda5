//! `lint`: every static check, with warnings denied.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::machine::{link_root, scratch};
use crate::{layers, ptx, safety, tools};

const DENY: [&str; 3] = ["--", "--deny", "warnings"];

pub fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    layers::check(sh)?;
    safety::check(sh)?;
    let _linking = sh.push_env("CUDA_LIBRARY_PATH", link_root(sh)?);
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features {DENY...}").run()?;
    // The library as a dependent gets it, without the features that the tests turn on.
    for feature in ["cuda", "emulator"] {
        cmd!(sh, "cargo clippy --locked --package ferromamba --no-default-features")
            .args(["--features", feature])
            .args(DENY)
            .run()?;
    }
    ptx::gpu_cargo(sh, "clippy")?.args(DENY).run()?;
    let rustdoc = cmd!(sh, "cargo doc --locked --workspace --all-features --no-deps");
    rustdoc.env("RUSTDOCFLAGS", "--deny warnings").run()?;

    let linters = tools::PYTHON_LINTERS.get(sh)?;
    let (ruff, mypy_cache) = (linters.join("bin/ruff"), scratch().join("mypy"));
    cmd!(sh, "{ruff} format --no-cache --check peers python").run()?;
    cmd!(sh, "{ruff} check --no-cache peers python").run()?;
    // The package's types need PyTorch's, so `python` checks those.
    let _peers = sh.push_dir("peers");
    cmd!(sh, "python3 -m mypy --cache-dir {mypy_cache} .").env("PYTHONPATH", &linters).run()?;
    Ok(())
}
