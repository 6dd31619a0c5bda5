//! `outside`: the library and the program as a user gets them, with no kernel tools and no CUDA.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::machine::{has_gpu, root, scratch};

const REGISTRY_LIMIT_BYTES: u64 = 10_000_000;

const DEPENDENT: &str = r#"
use ferromamba::{Device, Result, Stream, Tensor};

fn main() -> Result<()> {
    let device = match std::env::args().any(|word| word == "--emulator") {
        true => Device::emulator(0)?,
        false => Device::cuda(0)?,
    };
    let stream = Stream::new(&device)?;
    let logits = Tensor::from_slice(&stream, &[1, 3], &[0.5f32, 2.0, 1.0])?;
    let mut best = Tensor::from_slice(&stream, &[1], &[0])?;
    ferromamba::tokens::Argmax::new(logits.view(), best.view_mut()).plan(&stream)?.launch()?;
    assert_eq!(best.view().to_vec::<i32>(&stream)?, [1]);
    Ok(())
}
"#;

/// Where the crates come from.
#[derive(Clone, Copy, ValueEnum)]
pub enum Route {
    /// The last commit, by a git URL.
    Git,
    /// What `cargo package` makes.
    Package,
}

pub fn run(sh: &Shell, route: Route) -> Result<()> {
    let folder = sh.create_temp_dir()?;
    let (folder, target) = (folder.path(), scratch().join("outside"));
    let (dependency, source) = match route {
        Route::Git => {
            let url = format!("file://{}", root().display());
            let commit = cmd!(sh, "git rev-parse HEAD").read()?;
            let arguments = ["--git", &url, "--rev", &commit, "ferromamba"].map(String::from);
            (format!("git = {url:?}, rev = {commit:?}"), arguments.to_vec())
        }
        Route::Package => {
            let library = unpack_packages(sh, folder)?;
            (format!("path = {library:?}"), vec!["--path".into(), library])
        }
    };
    let manifest = format!(
        "[package]\nname = \"dependent\"\nedition = \"2024\"\n\n\
         [dependencies]\nferromamba = {{ {dependency}, features = [\"cli\"] }}\n"
    );
    sh.write_file(folder.join("dependent/Cargo.toml"), manifest)?;
    sh.write_file(folder.join("dependent/src/main.rs"), DEPENDENT)?;

    let _place = sh.push_dir(folder.join("dependent"));
    let _target = sh.push_env("CARGO_TARGET_DIR", target);
    // With one profile for both, the program reuses the dependencies that are built.
    // The release profile is the one that has no overrides for single packages.
    let _profile = [("OPT_LEVEL", "0"), ("DEBUG_ASSERTIONS", "true"), ("OVERFLOW_CHECKS", "true")]
        .map(|(setting, value)| sh.push_env(format!("CARGO_PROFILE_RELEASE_{setting}"), value));
    let device = (!has_gpu()).then_some("--emulator");
    cmd!(sh, "cargo run --release -- {device...}").run()?;
    cmd!(sh, "cargo install --force --features cli --root {folder} {source...}").run()?;
    let kernels = cmd!(sh, "{folder}/bin/ferromamba {device...} info").read()?;
    ensure!(kernels.contains("ssd_prefill"), "the installed program printed: {kernels}");
    Ok(())
}

/// Gives the library's folder. Its kernel crate is in no registry, so a patch points at that.
fn unpack_packages(sh: &Shell, folder: &Path) -> Result<String> {
    cmd!(sh, "cargo package --no-verify --package ferromamba-kernels --package ferromamba")
        .run()?;
    let [kernels, library] = ["ferromamba-kernels", "ferromamba"]
        .map(|name| format!("{name}-{}", env!("CARGO_PKG_VERSION")));
    for name in [&kernels, &library] {
        let archive = scratch().join(format!("package/{name}.crate"));
        let bytes = archive.metadata()?.len();
        ensure!(bytes < REGISTRY_LIMIT_BYTES, "{name} is {bytes} bytes, too large to publish");
        cmd!(sh, "tar --extract --file {archive} --directory {folder}").run()?;
    }
    let patch =
        format!("[patch.crates-io]\nferromamba-kernels.path = {:?}\n", folder.join(kernels));
    sh.write_file(folder.join(".cargo/config.toml"), patch)?;
    Ok(folder.join(library).display().to_string())
}
