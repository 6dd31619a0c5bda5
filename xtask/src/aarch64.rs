//! `aarch64`: the builds for GH200 and GB10, on a machine that is neither.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::machine::scratch;
use crate::tools;

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const QEMU: &str = "qemu-aarch64";

pub fn run(sh: &Shell) -> Result<()> {
    for program in [LINKER, QEMU] {
        let version = cmd!(sh, "{program} --version").read();
        version.context("this needs Debian's gcc-aarch64-linux-gnu and qemu-user")?;
    }
    let folder = scratch().join("aarch64");
    cmd!(sh, "cargo build --locked --target {TARGET} -Zbuild-std --target-dir {folder}")
        .args(["--package=ferromamba", "--package=ferromamba-python", "--features=ferromamba/cli"])
        // The standard library is built from its source, as for the GPU.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::RUST_SOURCE.get(sh)?)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER)
        .env("PYO3_BUILD_EXTENSION_MODULE", "1")
        .run()?;
    let program = folder.join(TARGET).join("debug/ferromamba");
    Ok(cmd!(sh, "{QEMU} -L /usr/aarch64-linux-gnu {program} --emulator").run()?)
}
