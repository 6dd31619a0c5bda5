//! A GPU, through its driver.

mod event;
mod ffi;
mod modules;
mod pinned;
mod queue;
mod thread;

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use ferromamba_kernels::entry::{COUNT, Entry};
use ferromamba_kernels::isa::target::Target;
use ferromamba_kernels::isa::tensor_map::{TensorMap, TensorMapSpec};

use self::ffi::{CUcontext, LaunchAttribute, LaunchConfig, call};
use self::modules::Modules;
use self::pinned::Pinned;
use self::thread::{Relaxed, Restore, enter};
use super::card::MAX_CLUSTER_BLOCKS;
use super::{Driver, Queue};
use crate::runtime::error::require;
use crate::{DeviceInfo, Error, Result};

pub struct Cuda {
    context: CUcontext,
    pub info: DeviceInfo,
    modules: Modules,
    /// Buffers that are not lent out. Freeing one would wait for the GPU, so they stay.
    pinned: Mutex<Vec<Pinned>>,
    /// The device whose primary context this has retained, unless the context is borrowed.
    primary: Option<c_int>,
}

// SAFETY: the driver's handles may be used from any thread on which the context is current.
unsafe impl Send for Cuda {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Cuda {}

/// All but its clusters.
fn describe(device: c_int) -> Result<DeviceInfo> {
    let get = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
    };
    let mut name = [0; 256];
    // SAFETY: the buffer is longer than the driver is told.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr(), 255, device)) }?;
    // The bus moves its width twice a cycle.
    let kilobits_per_s = 2.0
        * get(ffi::DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? as f32
        * get(ffi::DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? as f32;
    Ok(DeviceInfo {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        compute_capability: (
            get(ffi::DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            get(ffi::DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: get(ffi::DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_bytes_per_block: get(ffi::DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
            as usize,
        is_emulator: false,
        clusters: [0; MAX_CLUSTER_BLOCKS],
        dram_bytes_per_ns: (kilobits_per_s / 8e6).max(1.0),
    })
}

impl Cuda {
    /// Opens a GPU's primary context.
    pub fn open(ordinal: usize) -> Result<Self> {
        let (mut count, mut device, mut context) = (0, 0, ptr::null_mut());
        // SAFETY: the only pointer is to a local.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }?;
        require!(
            ordinal < count as usize,
            "ordinal",
            ordinal,
            "be below the number of GPUs, {count}"
        );
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGet(&mut device, ordinal as c_int)) }?;
        let info = describe(device)?;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Self {
            context,
            info,
            modules: Modules::new(),
            pinned: Mutex::default(),
            primary: Some(device),
        }
        .count_clusters()
    }

    /// # Safety
    /// `context` must be null, or outlive the result.
    pub unsafe fn adopt(context: *mut c_void) -> Result<Self> {
        require!(!context.is_null(), "context", context, "not be null");
        let (_entered, mut device) = (enter(context)?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetDevice(&mut device)) }?;
        Self {
            context,
            info: describe(device)?,
            modules: Modules::new(),
            pinned: Mutex::default(),
            primary: None,
        }
        .count_clusters()
    }

    /// Keeps an adopted primary context alive.
    #[cfg(feature = "cust")]
    pub fn retained(mut self) -> Result<Self> {
        let (_entered, mut device) = (self.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetDevice(&mut device)) }?;
        // SAFETY: the pointer is to a field.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut self.context, device)) }?;
        self.primary = Some(device);
        Ok(self)
    }

    /// A cluster must fit in one group of SMs, and only the driver knows how large those are.
    fn count_clusters(mut self) -> Result<Self> {
        self.info.clusters[0] = self.info.multiprocessors as u32;
        if !Target::Sm90.runs_on(self.info.compute_capability) {
            return Ok(self);
        }
        // Any kernel will do, if each of its blocks needs an SM to itself.
        let (_entered, shared_bytes) = (self.enter_relaxed()?, self.info.shared_bytes_per_block);
        let function = self.modules.function(&COUNT.entry, Target::Sm80, shared_bytes)?;
        for (blocks, clusters) in (2..).zip(&mut self.info.clusters[1..]) {
            let size =
                LaunchAttribute::new(ffi::LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[blocks, 1, 1]);
            let config = LaunchConfig {
                grid: [blocks, 1, 1],
                block: [COUNT.entry.threads, 1, 1],
                shared_bytes: shared_bytes as u32,
                stream: ptr::null_mut(),
                attributes: &size,
                attribute_count: 1,
            };
            let mut count = 0;
            // SAFETY: the function is loaded, and the pointers are to locals.
            unsafe { call!(cuOccupancyMaxActiveClusters(&mut count, function, &config)) }?;
            *clusters = count as u32;
        }
        Ok(self)
    }

    fn enter(&self) -> Result<Option<Restore>> {
        enter(self.context)
    }

    /// As [`Self::enter`], for calls that a capture in global mode would otherwise forbid.
    fn enter_relaxed(&self) -> Result<(Relaxed, Option<Restore>)> {
        Ok((Relaxed::new()?, self.enter()?))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if let Ok(_entered) = self.enter() {
            self.modules.unload();
            crate::runtime::lock(&self.pinned).clear();
        }
        if let Some(device) = self.primary {
            // SAFETY: `open` retained it, and nothing of ours is left in it.
            _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) };
        }
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let _entered = self.enter_relaxed()?;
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
        if let Ok(_entered) = self.enter_relaxed() {
            // SAFETY: the memory is this context's, and no work uses it.
            _ = unsafe { call!(cuMemFree_v2(address)) };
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

    fn load(&self, entry: &Entry, target: Target) -> Result<()> {
        let _entered = self.enter()?;
        self.modules.function(entry, target, entry.shared_bytes).map(drop)
    }

    unsafe fn queue(self: Arc<Self>, borrowed: Option<*mut c_void>) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CudaQueue::new(self, borrowed)?))
    }
}
