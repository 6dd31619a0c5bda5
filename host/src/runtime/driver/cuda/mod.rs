//! A GPU, through `cust` and the driver.

mod ffi;
mod modules;
mod queue;

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use cust::device::{Device, DeviceAttribute};
use cust::error::CudaResult;
use ferromamba_kernels::isa::tensor_map::{TensorMap, TensorMapSpec};

use self::ffi::{CUcontext, call};
use self::modules::Modules;
use super::{Driver, Queue};
use crate::runtime::error::require;
use crate::runtime::lock;
use crate::{DeviceInfo, Error, Result};

pub struct Cuda {
    context: CUcontext,
    modules: Mutex<Modules>,
    /// The device whose primary context this has retained, unless the context is borrowed.
    primary: Option<Device>,
}

// SAFETY: the driver's handles may be used from any thread on which the context is current.
unsafe impl Send for Cuda {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Cuda {}

/// Puts the thread's context back when dropped: the caller's engine may rely on it.
struct Restore(CUcontext);

impl Restore {
    fn current() -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
        Ok(Self(context))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: this was the thread's context a moment ago.
        unsafe { ffi::cuCtxSetCurrent(self.0) };
    }
}

/// Makes a context current for as long as the result lives.
fn enter(context: CUcontext) -> Result<Option<Restore>> {
    let previous = Restore::current()?;
    if previous.0 == context {
        std::mem::forget(previous);
        return Ok(None);
    }
    // SAFETY: every caller's context is live.
    unsafe { call!(cuCtxSetCurrent(context)) }?;
    Ok(Some(previous))
}

/// Only for queries of a driver that has started: `cust` knows all the codes that those give.
fn from_cust<T>(call: &'static str, result: CudaResult<T>) -> Result<T> {
    result.map_err(|error| Error::Driver { call, code: error as u32, message: error.to_string() })
}

fn describe(device: Device) -> Result<DeviceInfo> {
    let get = |attribute| from_cust("cuDeviceGetAttribute", device.get_attribute(attribute));
    let mut shared_bytes = 0;
    let attribute = ffi::DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut shared_bytes, attribute, device.as_raw())) }?;
    Ok(DeviceInfo {
        name: from_cust("cuDeviceGetName", device.name())?,
        compute_capability: (
            get(DeviceAttribute::ComputeCapabilityMajor)? as u32,
            get(DeviceAttribute::ComputeCapabilityMinor)? as u32,
        ),
        multiprocessors: get(DeviceAttribute::MultiprocessorCount)? as usize,
        shared_bytes_per_block: shared_bytes as usize,
        is_emulator: false,
    })
}

impl Cuda {
    /// Opens a GPU's primary context.
    pub fn open(ordinal: usize) -> Result<(Self, DeviceInfo)> {
        // SAFETY: it takes no pointer.
        unsafe { call!(cuInit(0)) }?;
        let count = from_cust("cuDeviceGetCount", Device::num_devices())? as usize;
        require!(ordinal < count, "ordinal", ordinal, "be below the number of GPUs, {count}");
        let device = from_cust("cuDeviceGet", Device::get_device(ordinal as u32))?;
        let (info, mut context) = (describe(device)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device.as_raw())) }?;
        Ok((Self { context, modules: Mutex::default(), primary: Some(device) }, info))
    }

    /// # Safety
    /// `context` must be null, or outlive the result.
    pub unsafe fn adopt(context: *mut c_void) -> Result<(Self, DeviceInfo)> {
        require!(!context.is_null(), "context", context, "not be null");
        let context = context.cast();
        let _entered = enter(context)?;
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetDevice(&mut ordinal)) }?;
        let info = describe(from_cust("cuDeviceGet", Device::get_device(ordinal as u32))?)?;
        Ok((Self { context, modules: Mutex::default(), primary: None }, info))
    }

    fn enter(&self) -> Result<Option<Restore>> {
        enter(self.context)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if let Ok(_entered) = self.enter() {
            lock(&self.modules).unload();
        }
        if let Some(device) = self.primary {
            // SAFETY: `open` retained it, and nothing of ours is left in it.
            unsafe { ffi::cuDevicePrimaryCtxRelease_v2(device.as_raw()) };
        }
    }
}

impl Driver for Cuda {
    fn allocate(&self, bytes: usize) -> Result<u64> {
        let _entered = self.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        match unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) } {
            Err(Error::Driver { code: ffi::ERROR_OUT_OF_MEMORY, .. }) => {
                Err(Error::OutOfMemory { bytes })
            }
            result => result.map(|()| address),
        }
    }

    unsafe fn free(&self, address: u64) {
        if let Ok(_entered) = self.enter() {
            // SAFETY: the caller's promise.
            unsafe { ffi::cuMemFree_v2(address) };
        }
    }

    fn encode(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let _entered = self.enter()?;
        let mut map = TensorMap::ABSENT;
        // The driver's first three types are the unsigned integers of 1, 2 and 4 bytes.
        let data_type = spec.element_bytes.ilog2();
        // SAFETY: each array is as long as the rank needs, and no device memory is touched.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                &mut map,
                data_type,
                spec.rank,
                spec.address,
                spec.shape.as_ptr(),
                spec.stride_bytes.as_ptr(),
                spec.box_shape.as_ptr(),
                [1; 4].as_ptr(),
                0,
                spec.swizzle as u32,
                ffi::TENSOR_MAP_L2_PROMOTION_128B,
                0,
            ))
        }?;
        Ok(map)
    }

    unsafe fn queue(self: Arc<Self>, borrowed: Option<*mut c_void>) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CudaQueue::new(self, borrowed.map(<*mut c_void>::cast))?))
    }
}
