//! The driver calls that `cust` lacks or cannot report on.
//!
//! Its bindings are CUDA 11.4's, and its result type is a closed enum, for which a newer error code
//! is undefined behaviour. These return plain integers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

pub use cust::sys::{CUcontext, CUevent, CUfunction, CUgraph, CUgraphExec, CUmodule, CUstream};
use ferromamba_kernels::isa::tensor_map::TensorMap;

use crate::{Error, Result};

pub const ERROR_OUT_OF_MEMORY: u32 = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub const DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_uint = 97;
pub const FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_uint = 8;
pub const JIT_ERROR_LOG_BUFFER: c_uint = 5;
pub const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: c_uint = 6;
pub const LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_uint = 4;
pub const LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;
pub const TENSOR_MAP_L2_PROMOTION_128B: c_uint = 2;

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: [c_uint; 16],
}

impl LaunchAttribute {
    pub fn new(id: c_uint, words: &[c_uint]) -> Self {
        let mut attribute = Self { id, ..Self::default() };
        attribute.value[..words.len()].copy_from_slice(words);
        attribute
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

// `cust` links the library.
unsafe extern "C" {
    fn cuGetErrorString(code: u32, text: *mut *const c_char) -> u32;
    pub fn cuInit(flags: c_uint) -> u32;
    pub fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) -> u32;
    pub fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> u32;
    pub fn cuCtxGetDevice(device: *mut c_int) -> u32;
    pub fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int) -> u32;
    pub fn cuCtxGetCurrent(context: *mut CUcontext) -> u32;
    pub fn cuCtxSetCurrent(context: CUcontext) -> u32;

    pub fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> u32;
    pub fn cuMemFree_v2(address: u64) -> u32;
    pub fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream) -> u32;
    pub fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: CUstream) -> u32;
    pub fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: CUstream) -> u32;

    pub fn cuModuleLoadDataEx(
        module: *mut CUmodule,
        image: *const c_char,
        option_count: c_uint,
        options: *const c_uint,
        values: *mut *mut c_void,
    ) -> u32;
    pub fn cuModuleUnload(module: CUmodule) -> u32;
    pub fn cuModuleGetFunction(
        function: *mut CUfunction,
        from: CUmodule,
        name: *const c_char,
    ) -> u32;
    pub fn cuFuncSetAttribute(function: CUfunction, attribute: c_uint, value: c_int) -> u32;
    pub fn cuLaunchKernelEx(
        config: *const LaunchConfig,
        function: CUfunction,
        params: *const *const (),
        extra: *const *const (),
    ) -> u32;
    pub fn cuTensorMapEncodeTiled(
        map: *mut TensorMap,
        data_type: c_uint,
        rank: u32,
        address: u64,
        shape: *const u64,
        stride_bytes: *const u64,
        box_shape: *const u32,
        element_strides: *const u32,
        interleave: c_uint,
        swizzle: c_uint,
        l2_promotion: c_uint,
        out_of_bounds_fill: c_uint,
    ) -> u32;

    pub fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) -> u32;
    pub fn cuStreamDestroy_v2(stream: CUstream) -> u32;
    pub fn cuStreamSynchronize(stream: CUstream) -> u32;
    pub fn cuStreamIsCapturing(stream: CUstream, status: *mut c_uint) -> u32;
    pub fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint) -> u32;
    pub fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) -> u32;
    pub fn cuGraphInstantiateWithFlags(exec: *mut CUgraphExec, graph: CUgraph, flags: u64) -> u32;
    pub fn cuGraphLaunch(exec: CUgraphExec, stream: CUstream) -> u32;
    pub fn cuGraphDestroy(graph: CUgraph) -> u32;
    pub fn cuGraphExecDestroy(exec: CUgraphExec) -> u32;

    pub fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> u32;
    pub fn cuEventRecord(event: CUevent, stream: CUstream) -> u32;
    pub fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> u32;
    pub fn cuEventDestroy_v2(event: CUevent) -> u32;
}

/// Turns a driver status into a result.
pub fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: on success the driver points `text` at a static string.
    let message = unsafe {
        match cuGetErrorString(code, &mut text) {
            0 => CStr::from_ptr(text).to_string_lossy().into_owned(),
            _ => "unknown error".into(),
        }
    };
    Err(Error::Driver { call, code, message })
}

/// Calls one of the functions above, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::driver::cuda::ffi::check(
            stringify!($function),
            $crate::runtime::driver::cuda::ffi::$function($($argument),*),
        )
    };
}

pub(super) use call;
