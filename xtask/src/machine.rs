//! What this machine can run.

use std::ffi::{c_int, c_uint};
use std::path::{Path, PathBuf};

use anyhow::Result;
use libloading::Library;
use xshell::{Shell, cmd};

use crate::tools;

const DRIVER: &str = "libcuda.so.1";

/// Whether the driver sees a GPU. Says what the kernels will run on.
pub fn has_gpu() -> bool {
    let has_gpu = gpu_count().is_some_and(|count| count > 0);
    eprintln!("{}", if has_gpu { "Using the GPU." } else { "No GPU found: using the emulator." });
    has_gpu
}

/// The repository's root.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the repository")
}

/// Where the project's own build products go.
pub fn scratch() -> PathBuf {
    root().join("target")
}

/// The installed driver's library, if there is one.
pub fn driver_library() -> Option<PathBuf> {
    // SAFETY: the driver's initialisers are safe to run.
    let _loaded = unsafe { Library::new(DRIVER) }.ok()?;
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libcuda.so"))?;
    Some(line[line.find('/')?..].into())
}

fn gpu_count() -> Option<c_int> {
    let mut count = 0;
    // SAFETY: these are the two functions' signatures in `cuda.h`.
    unsafe {
        let driver = Library::new(DRIVER).ok()?;
        let init = *driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit").ok()?;
        let get =
            *driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDeviceGetCount").ok()?;
        // An initialised driver has threads of its own, so it must stay loaded.
        std::mem::forget(driver);
        (init(0) == 0 && get(&mut count) == 0).then_some(count)
    }
}

/// A folder with `lib64/libcuda.so` in it, which is what `cust` looks for.
pub fn link_root(sh: &Shell) -> Result<PathBuf> {
    if let Some(given) = sh.var_os("CUDA_LIBRARY_PATH") {
        return Ok(given.into());
    }
    let root = scratch().join("cuda");
    let link = sh.create_dir(root.join("lib64"))?.join("libcuda.so");
    let library = tools::LIBCUDA.get(sh)?;
    cmd!(sh, "ln -sfn {library} {link}").quiet().run()?;
    Ok(root)
}
