//! The shipped PTX, loaded a kernel at a time on first use.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Mutex;

use ferromamba_kernels::entry::{self, Entry};
use ferromamba_kernels::isa::target::Target;
use miniz_oxide::inflate::decompress_to_vec_zlib;

use super::ffi::{self, CUfunction, CUmodule, call};
use super::thread::Relaxed;
use crate::runtime::lock;
use crate::{Error, Result};

/// Each build's file name, and its compressed text.
static SHIPPED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

struct Loaded {
    module: CUmodule,
    function: CUfunction,
    /// The most shared memory that it has been allowed so far.
    shared_bytes: usize,
}

/// What one context has loaded. That context must be current for every method.
///
/// Each kernel has its own lock, so that loading one holds up no launch of another.
pub struct Modules(HashMap<&'static str, Mutex<Option<Loaded>>>);

impl Modules {
    pub fn new() -> Self {
        Self(entry::ALL.iter().map(|entry| (entry.name, Mutex::default())).collect())
    }

    /// A kernel's handle, ready to be launched with `shared_bytes`.
    pub fn function(
        &self,
        entry: &Entry,
        target: Target,
        shared_bytes: usize,
    ) -> Result<CUfunction> {
        match &mut *lock(&self.0[entry.name]) {
            Some(loaded) => loaded.allow(shared_bytes),
            none => none.insert(Loaded::new(entry, target)?).allow(shared_bytes),
        }
    }

    pub fn unload(&mut self) {
        self.0.clear();
    }
}

impl Loaded {
    fn new(entry: &Entry, target: Target) -> Result<Self> {
        let _relaxed = Relaxed::new()?;
        let module = compile(&ptx(entry, target))?;
        let mut loaded = Self { module, function: ptr::null_mut(), shared_bytes: 0 };
        let name = CString::new(entry.name).expect("an identifier has no NUL");
        // SAFETY: the module is loaded, and the pointers are to locals.
        unsafe { call!(cuModuleGetFunction(&mut loaded.function, module, name.as_ptr())) }?;
        Ok(loaded)
    }

    fn allow(&mut self, shared_bytes: usize) -> Result<CUfunction> {
        if shared_bytes > self.shared_bytes {
            let attribute = ffi::FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function's module is loaded.
            unsafe { call!(cuFuncSetAttribute(self.function, attribute, shared_bytes as i32)) }?;
            self.shared_bytes = shared_bytes;
        }
        Ok(self.function)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: a function's handle is used only while its `Modules` is borrowed.
        _ = unsafe { call!(cuModuleUnload(self.module)) };
    }
}

fn ptx(entry: &Entry, target: Target) -> CString {
    let name = format!("{}.{}.ptx", target.name(), entry.name);
    let (_, compressed) =
        SHIPPED.iter().find(|file| file.0 == name).expect("every build is shipped");
    let text = decompress_to_vec_zlib(compressed).expect("the shipped PTX is whole");
    CString::new(text).expect("PTX has no NUL")
}

fn compile(ptx: &CStr) -> Result<CUmodule> {
    let mut module = ptr::null_mut();
    let mut log = [0u8; 4096];
    let options = [ffi::JIT_ERROR_LOG_BUFFER, ffi::JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: there are two options and two values, and the log is as long as they say.
    let mut result = unsafe {
        call!(cuModuleLoadDataEx(
            &mut module,
            ptx.as_ptr(),
            2,
            options.as_ptr(),
            values.as_mut_ptr()
        ))
    };
    if let (Err(Error::Driver { message, .. }), Ok(log)) =
        (&mut result, CStr::from_bytes_until_nul(&log))
    {
        *message =
            format!("{message} (the driver must support CUDA 12.4) {}", log.to_string_lossy());
    }
    result.map(|()| module)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_build_is_shipped_for_its_own_target() {
        for entry in entry::ALL {
            for &target in entry.targets {
                let text = ptx(entry, target).into_string().unwrap();
                assert!(text.contains(&format!(".target {}\n", target.name())));
                assert!(text.contains(&format!(".entry {}(", entry.name)));
            }
        }
    }
}
