//! The driver's calls. Its library is loaded at the first of them, so a program starts without one.
//!
//! They return plain integers: a newer error code would be undefined behaviour in a closed enum.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use ferromamba_kernels::isa::tensor_map::TensorMap;
use libloading::Library;

use crate::{Error, Result};

const LIBRARY: &str = "libcuda.so.1";

pub type CUcontext = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUfunction = *mut c_void;
pub type CUgraph = *mut c_void;
pub type CUgraphExec = *mut c_void;
pub type CUmodule = *mut c_void;
pub type CUstream = *mut c_void;

pub const ERROR_OUT_OF_MEMORY: u32 = 2;
pub const ERROR_NOT_READY: u32 = 600;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub const DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_uint = 16;
pub const DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: c_uint = 36;
pub const DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: c_uint = 37;
pub const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
pub const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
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

/// Declares functions of `cuda.h`, each of which returns a status.
macro_rules! driver_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)+) => {
        #[allow(non_snake_case, reason = "they are the driver's names")]
        pub struct Calls {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> u32,)+
            _library: Library,
        }

        fn load() -> std::result::Result<Calls, libloading::Error> {
            // SAFETY: the driver's initialisers are safe to run.
            let library = unsafe { Library::new(LIBRARY) }?;
            // SAFETY: the types are those of `cuda.h`, and the pointers are kept with their library.
            unsafe { Ok(Calls { $($name: *library.get(stringify!($name))?,)+ _library: library }) }
        }
    };
}

driver_calls! {
    fn cuGetErrorString(code: u32, text: *mut *const c_char);
    fn cuInit(flags: c_uint);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
    fn cuDeviceGetName(name: *mut u8, bytes: c_int, device: c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int);
    fn cuDevicePrimaryCtxRelease_v2(device: c_int);
    fn cuCtxGetDevice(device: *mut c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxSetCurrent(context: CUcontext);

    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemFree_v2(address: u64);
    fn cuMemHostAlloc(pointer: *mut *mut u8, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(pointer: *mut u8);
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream);
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: CUstream);

    fn cuModuleLoadDataEx(
        module: *mut CUmodule,
        image: *const c_char,
        option_count: c_uint,
        options: *const c_uint,
        values: *mut *mut c_void,
    );
    fn cuModuleUnload(module: CUmodule);
    fn cuModuleGetFunction(
        function: *mut CUfunction,
        from: CUmodule,
        name: *const c_char,
    );
    fn cuFuncSetAttribute(function: CUfunction, attribute: c_uint, value: c_int);
    fn cuOccupancyMaxActiveClusters(count: *mut c_int, function: CUfunction, config: *const LaunchConfig);
    fn cuLaunchKernelEx(
        config: *const LaunchConfig,
        function: CUfunction,
        params: *const *const (),
        extra: *const *const (),
    );
    fn cuTensorMapEncodeTiled(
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
    );

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphInstantiateWithFlags(exec: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphLaunch(exec: CUgraphExec, stream: CUstream);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphExecDestroy(exec: CUgraphExec);

    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuEventDestroy_v2(event: CUevent);
}

/// The calls, or why this machine has none.
pub fn calls() -> Result<&'static Calls> {
    static CALLS: LazyLock<Result<Calls>> = LazyLock::new(|| {
        load().map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::unsupported(
                "a GPU",
                format_args!("no NVIDIA driver for CUDA 12.4 or newer was found ({cause})"),
            )
        })
    });
    CALLS.as_ref().map_err(Error::clone)
}

/// Turns a driver status into a result.
pub fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: on success the driver points `text` at a static string.
    let message = unsafe {
        match (calls()?.cuGetErrorString)(code, &mut text) {
            0 => CStr::from_ptr(text).to_string_lossy().into_owned(),
            _ => "unknown error".into(),
        }
    };
    Err(Error::Driver { call, code, message })
}

/// Calls one of the functions above, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::driver::cuda::ffi::calls().and_then(|calls| {
            let code = (calls.$function)($($argument),*);
            $crate::runtime::driver::cuda::ffi::check(stringify!($function), code)
        })
    };
}

pub(super) use call;
