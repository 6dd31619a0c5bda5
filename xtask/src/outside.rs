//! `outside`: the library and the program as a user gets them, with none of the kernel tools.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::machine::{Backend, link_root, root, scratch};

const DEPENDENT: &str = r#"
use ferromamba::{Device, Result, Stream, Tensor};

fn main() -> Result<()> {
    #[cfg(feature = "cuda")]
    let device = Device::cuda(0)?;
    #[cfg(not(feature = "cuda"))]
    let device = Device::emulator(0)?;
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
    let (has_gpu, link_root) = (Backend::detect() == Backend::Gpu, link_root(sh)?);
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
         [features]\ncuda = [\"ferromamba/cuda\"]\nemulator = [\"ferromamba/emulator\"]\n\n\
         [dependencies]\nferromamba = {{ {dependency}, default-features = false }}\n"
    );
    sh.write_file(folder.join("dependent/Cargo.toml"), manifest)?;
    sh.write_file(folder.join("dependent/src/main.rs"), DEPENDENT)?;

    let _place = sh.push_dir(folder.join("dependent"));
    let _settings =
        [sh.push_env("CARGO_TARGET_DIR", target), sh.push_env("CUDA_LIBRARY_PATH", link_root)];
    for (feature, can_run) in [("emulator", true), ("cuda", has_gpu)] {
        let (action, source) = (if can_run { "run" } else { "build" }, &source);
        cmd!(sh, "cargo {action} --features {feature}").run()?;
        cmd!(sh, "cargo install --debug --force --root {folder} {source...}")
            .args(["--no-default-features", "--features", &format!("cli,{feature}")])
            .run()?;
        if can_run {
            let kernels = cmd!(sh, "{folder}/bin/ferromamba info").read()?;
            ensure!(kernels.contains("ssd_prefill"), "the installed program printed: {kernels}");
        } else {
            eprintln!("Skipped: running the `cuda` builds, which needs a GPU.");
        }
    }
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
        cmd!(sh, "tar --extract --file {archive} --directory {folder}").run()?;
    }
    let patch =
        format!("[patch.crates-io]\nferromamba-kernels.path = {:?}\n", folder.join(kernels));
    sh.write_file(folder.join(".cargo/config.toml"), patch)?;
    Ok(folder.join(library).display().to_string())
}
