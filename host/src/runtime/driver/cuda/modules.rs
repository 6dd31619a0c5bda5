//! The shipped PTX, loaded a module at a time on first use.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr;

use ferromamba_kernels::entry::{Entry, Module};
use miniz_oxide::inflate::decompress_to_vec_zlib;

use super::ffi::{self, CUfunction, CUmodule, call};
use crate::{Error, Result};

fn compressed_ptx(module: Module) -> &'static [u8] {
    macro_rules! shipped {
        ($name:literal) => {
            include_bytes!(concat!("../../../../ptx/", $name, ".ptx.zlib")).as_slice()
        };
    }
    ferromamba_kernels::each_module!(shipped)[module as usize]
}

struct Function {
    handle: CUfunction,
    /// The most shared memory that it has been allowed so far.
    shared_bytes: usize,
}

/// What one context has loaded. That context must be current for every method.
#[derive(Default)]
pub struct Modules {
    modules: HashMap<Module, CUmodule>,
    functions: HashMap<&'static str, Function>,
}

impl Modules {
    /// A kernel's handle, ready to be launched with `shared_bytes`.
    pub fn function(&mut self, entry: &Entry, shared_bytes: usize) -> Result<CUfunction> {
        if !self.functions.contains_key(entry.name) {
            let module = self.module(entry.module)?;
            let name = CString::new(entry.name).expect("an identifier has no NUL");
            let mut handle = ptr::null_mut();
            // SAFETY: the module is loaded, and the pointers are to locals.
            unsafe { call!(cuModuleGetFunction(&mut handle, module, name.as_ptr())) }?;
            self.functions.insert(entry.name, Function { handle, shared_bytes: 0 });
        }
        let function = self.functions.get_mut(entry.name).expect("inserted above");
        if shared_bytes > function.shared_bytes {
            let attribute = ffi::FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function's module is loaded.
            unsafe { call!(cuFuncSetAttribute(function.handle, attribute, shared_bytes as i32)) }?;
            function.shared_bytes = shared_bytes;
        }
        Ok(function.handle)
    }

    fn module(&mut self, module: Module) -> Result<CUmodule> {
        if let Some(&handle) = self.modules.get(&module) {
            return Ok(handle);
        }
        let ptx = decompress_to_vec_zlib(compressed_ptx(module)).expect("the shipped PTX is whole");
        let handle = compile(&CString::new(ptx).expect("PTX has no NUL"))?;
        self.modules.insert(module, handle);
        Ok(handle)
    }

    pub fn unload(&mut self) {
        self.functions.clear();
        for (_, module) in self.modules.drain() {
            // SAFETY: no handle to its functions is left.
            unsafe { ffi::cuModuleUnload(module) };
        }
    }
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
