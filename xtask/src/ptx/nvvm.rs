//! libNVVM, loaded at run time: `xtask` must build before the library has been fetched.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::Library;

type Program = *mut c_void;

/// Only these targets take current LLVM IR. No multiply-add is fused unless the source says so.
const OPTIONS: [&CStr; 2] = [c"-arch=compute_100", c"-fma=0"];

/// The loaded library.
pub struct Compiler(Library);

/// Calls a function of `nvvm.h`, given its arguments and their types, and yields its status.
macro_rules! call {
    ($compiler:expr, $name:expr, $($argument:expr => $type:ty),+) => {
        $compiler.0.get::<unsafe extern "C" fn($($type),+) -> c_int>($name)?($($argument),+)
    };
}

impl Compiler {
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: libNVVM's initialisers are safe to run.
        let library = unsafe { Library::new(path) };
        Ok(Self(library.with_context(|| format!("could not load {}", path.display()))?))
    }

    /// Optimises a module of textual IR and lowers it to PTX.
    pub fn compile(&self, ir: &str) -> Result<String> {
        let mut program: Program = ptr::null_mut();
        let options = OPTIONS.map(CStr::as_ptr);
        // SAFETY: the type is that of `nvvm.h`, and the pointer is to a local.
        let status = unsafe { call!(self, "nvvmCreateProgram", &mut program => *mut Program) };
        ensure!(status == 0, "nvvmCreateProgram failed with status {status}");
        // SAFETY: the types are those of `nvvm.h`, and the text outlives the program.
        let mut status = unsafe {
            call!(
                self, "nvvmAddModuleToProgram", program => Program, ir.as_ptr() => *const u8,
                ir.len() => usize, c"kernels".as_ptr() => *const c_char
            )
        };
        if status == 0 {
            // SAFETY: the types are those of `nvvm.h`, and there are this many options.
            status = unsafe {
                call!(
                    self, "nvvmCompileProgram", program => Program,
                    options.len() as c_int => c_int, options.as_ptr() => *const *const c_char
                )
            };
        }
        let getter = if status == 0 { "nvvmGetCompiledResult" } else { "nvvmGetProgramLog" };
        // SAFETY: the program is live until the next call, and is not used after that.
        let text = unsafe {
            let text = self.text(program, getter);
            call!(self, "nvvmDestroyProgram", &mut program => *mut Program);
            text
        };
        ensure!(status == 0, "status {status}: {}", text?);
        text
    }

    /// Reads a string through `getter` and its `Size` twin.
    ///
    /// # Safety
    /// `program` must be live.
    unsafe fn text(&self, program: Program, getter: &str) -> Result<String> {
        let mut size = 0;
        // SAFETY: the types are those of `nvvm.h`, and the buffer has the size that was asked for.
        let bytes = unsafe {
            call!(self, format!("{getter}Size"), program => Program, &mut size => *mut usize);
            let mut bytes = vec![0; size.max(1)];
            call!(self, getter, program => Program, bytes.as_mut_ptr() => *mut u8);
            bytes
        };
        Ok(CStr::from_bytes_until_nul(&bytes)?.to_string_lossy().into_owned())
    }
}
