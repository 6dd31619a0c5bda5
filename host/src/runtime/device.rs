//! A GPU or the emulator.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::runtime::driver::{DeviceInfo, Driver, Queue};
use crate::{Error, Result};

/// Where kernels run. Clones share it, and its loaded kernels.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    driver: Arc<dyn Driver>,
    info: DeviceInfo,
    /// For work that belongs to no stream.
    spare_queue: Box<dyn Queue>,
    allocated_bytes: AtomicUsize,
}

impl Device {
    /// Opens a GPU through its primary context, which cudarc and the CUDA runtime use too.
    /// No call of this library changes which context is current.
    #[cfg(feature = "cuda")]
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::new(crate::runtime::driver::cuda::Cuda::open(ordinal)?)
    }

    /// Adopts a `CUcontext`.
    ///
    /// # Safety
    /// The context must outlive the device and everything made from it.
    #[cfg(feature = "cuda")]
    pub unsafe fn from_raw_context(context: *mut std::ffi::c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { crate::runtime::driver::cuda::Cuda::adopt(context) }?)
    }

    /// A model of a Hopper GPU on the CPU, for tests: it runs the real kernels, very slowly.
    /// The seed decides the order in which their threads run.
    #[cfg(feature = "emulator")]
    pub fn emulator(seed: u64) -> Result<Self> {
        Self::new(crate::runtime::driver::emulator::Emulator::open(seed))
    }

    fn new((driver, info): (impl Driver + 'static, DeviceInfo)) -> Result<Self> {
        let (major, minor) = info.compute_capability;
        if major < 8 {
            let reason = format!("its compute capability is {major}.{minor}, and 8.0 is the least");
            return Err(Error::unsupported(info.name, reason));
        }
        let driver = Arc::new(driver);
        // SAFETY: no stream is borrowed.
        let spare_queue = unsafe { driver.clone().queue(None) }?;
        Ok(Self(Arc::new(Shared {
            driver,
            info,
            spare_queue,
            allocated_bytes: AtomicUsize::new(0),
        })))
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// How much of its memory this library holds: tensors, caches and streams' own.
    pub fn allocated_bytes(&self) -> usize {
        self.0.allocated_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn driver(&self) -> &Arc<dyn Driver> {
        &self.0.driver
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn spare_queue(&self) -> &dyn Queue {
        &*self.0.spare_queue
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<u64> {
        let address = self.driver().allocate(bytes)?;
        self.0.allocated_bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(address)
    }

    /// # Safety
    /// The memory must be from [`Self::allocate`], and nothing may use it any more.
    pub(crate) unsafe fn free(&self, address: u64, bytes: usize) {
        self.0.allocated_bytes.fetch_sub(bytes, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.driver().free(address) };
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;
    use crate::runtime::driver::emulator::Emulator;

    #[test]
    fn a_card_older_than_ampere_is_refused() {
        let (driver, info) = Emulator::open(0);
        let error = Device::new((driver, DeviceInfo { compute_capability: (7, 5), ..info }));
        assert!(error.unwrap_err().to_string().contains("compute capability is 7.5"));
    }
}
