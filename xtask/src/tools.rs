//! Finds the pinned tools, and fetches those that are missing into a cache.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

/// Where a tool is published.
enum Source {
    /// One wheel from PyPI, without its dependencies.
    Wheel(&'static str),
    /// Python programs from PyPI, with theirs.
    Python(&'static [&'static str]),
    /// One package from conda-forge.
    Conda(&'static str),
}

/// A file or folder that some command needs.
pub struct Tool {
    /// What messages call it.
    name: &'static str,
    source: Source,
    /// Its folder in the cache, which names the version.
    pub folder: &'static str,
    /// Its path within that folder.
    path: &'static str,
    /// Looks for a copy on the machine that serves as well.
    installed: fn(&Shell) -> Option<PathBuf>,
}

/// The source of `core`, which is compiled for the GPU.
pub const RUST_SOURCE: Tool = Tool {
    name: "the Rust library's source",
    source: Source::Conda("rust-src=1.95.0"),
    folder: "rust-src-1.95.0",
    path: "lib/rustlib/src/rust/library",
    installed: |sh| {
        let sysroot = cmd!(sh, "rustc --print sysroot").read().ok()?;
        Some(Path::new(&sysroot).join(RUST_SOURCE.path)).filter(|path| path.join("core").is_dir())
    },
};

/// The compiler from LLVM IR to PTX. Another version would write other PTX.
pub const LIBNVVM: Tool = Tool {
    name: "libNVVM",
    source: Source::Wheel("nvidia-nvvm==13.5.79"),
    folder: "nvvm-13.5.79",
    path: "nvidia/cu13/lib/libnvvm.so.4",
    installed: |sh| {
        let toolkit = toolkit_folder().join("nvvm/lib64/libnvvm.so.4");
        let manifest = sh.read_file(toolkit_folder().join("version.json")).unwrap_or_default();
        let manifest: serde_json::Value = serde_json::from_str(&manifest).ok()?;
        (manifest["libnvvm"]["version"] == "13.5.79" && toolkit.is_file()).then_some(toolkit)
    },
};

/// The assembler, which checks the PTX and reports its resources.
pub const PTXAS: Tool = Tool {
    name: "ptxas",
    source: Source::Wheel("nvidia-cuda-nvcc==13.0.88"),
    folder: "nvcc-13.0.88",
    path: "nvidia/cu13/bin/ptxas",
    installed: |sh| {
        let candidates = [PathBuf::from("ptxas"), toolkit_folder().join("bin/ptxas")];
        candidates.into_iter().find(|ptxas| prints_version(sh, ptxas, "release 13.0,"))
    },
};

/// A `libcuda.so` to link against.
pub const LIBCUDA: Tool = Tool {
    name: "a libcuda.so to link against",
    source: Source::Conda("cuda-driver-dev_linux-64=13.2.75"),
    folder: "cuda-driver-dev-13.2.75",
    path: "targets/x86_64-linux/lib/stubs/libcuda.so",
    installed: |_| {
        let stub = toolkit_folder().join("lib64/stubs/libcuda.so");
        crate::machine::driver_library().or(stub.is_file().then_some(stub))
    },
};

/// A folder for `PYTHONPATH` that holds ruff and mypy.
pub const PYTHON_LINTERS: Tool = Tool {
    name: "ruff and mypy",
    source: Source::Python(&["ruff==0.14.0", "mypy==1.18.2"]),
    folder: "ruff-0.14.0-mypy-1.18.2",
    path: "",
    installed: |_| None,
};

/// An installer that makes an environment of gigabytes in seconds.
pub const UV: Tool = Tool {
    name: "uv",
    source: Source::Wheel("uv==0.13.15"),
    folder: "uv-0.13.15",
    path: "bin/uv",
    installed: |_| None,
};

impl Tool {
    /// The tool's path, after fetching it if need be.
    pub fn get(&self, sh: &Shell) -> Result<PathBuf> {
        if let Some(path) = (self.installed)(sh) {
            return Ok(path);
        }
        let folder = cache()?.join(self.folder);
        if !folder.exists() {
            self.fetch(sh, &folder).with_context(|| format!("could not get {}", self.name))?;
        }
        let path = folder.join(self.path);
        if !path.exists() {
            bail!(
                "{} is not at {}; delete {folder:?} to fetch it again",
                self.name,
                path.display()
            );
        }
        Ok(path)
    }

    fn fetch(&self, sh: &Shell, folder: &Path) -> Result<()> {
        eprintln!("Fetching {} into {}", self.name, folder.display());
        // An interrupted download must not pass for a whole one.
        let partial = folder.with_added_extension(format!("partial-{}", std::process::id()));
        let pip = cmd!(sh, "python3 -m pip install --only-binary=:all: --target {partial}")
            .env("PIP_ROOT_USER_ACTION", "ignore");
        let (installer, command) =
            match self.source {
                Source::Wheel(wheel) => ("Python's pip", pip.args(["--no-deps", wheel])),
                Source::Python(programs) => ("Python's pip", pip.args(programs)),
                Source::Conda(package) => (
                    "micromamba",
                    cmd!(sh, "micromamba create --yes --no-deps --prefix {partial} {package}")
                        .args(["--override-channels", "--channel", "conda-forge"]),
                ),
            };
        // Progress goes to stderr: stdout may be some command's JSON.
        let status = std::process::Command::from(command).stdout(std::io::stderr()).status();
        if !status.with_context(|| format!("it comes through {installer}"))?.success() {
            sh.remove_path(&partial)?;
            bail!("{installer} failed, as it says above");
        }
        match std::fs::rename(&partial, folder) {
            // Another process got there first.
            Err(_) if folder.exists() => Ok(sh.remove_path(&partial)?),
            result => Ok(result?),
        }
    }
}

/// The folder that holds fetched tools.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set, so there is nowhere to keep tools")?;
    Ok(base.join("ferromamba"))
}

fn toolkit_folder() -> PathBuf {
    env::var_os("CUDA_PATH").map_or_else(|| "/usr/local/cuda".into(), PathBuf::from)
}

fn prints_version(sh: &Shell, program: &Path, version: &str) -> bool {
    cmd!(sh, "{program} --version").ignore_stderr().read().is_ok_and(|text| text.contains(version))
}
