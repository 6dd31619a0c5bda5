//! Finds the further golden files, so that their test shows as ignored when there are none.

use std::env;
use std::path::PathBuf;

fn main() {
    let beside_checkout = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../shared/golden");
    let golden = env::var_os("FERROMAMBA_GOLDEN").map_or(beside_checkout, PathBuf::from);
    println!("cargo::rerun-if-env-changed=FERROMAMBA_GOLDEN");
    println!("cargo::rerun-if-changed={}", golden.display());
    println!("cargo::rustc-env=DEFAULT_GOLDEN={}", golden.display());
    println!("cargo::rustc-check-cfg=cfg(golden)");
    if golden.is_dir() {
        println!("cargo::rustc-cfg=golden");
    }
}
