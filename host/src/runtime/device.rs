//! A GPU or the emulator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, thread};

use ferromamba_kernels::entry;
use ferromamba_kernels::isa::target::Target;

use crate::runtime::driver::{Driver, Queue};
use crate::{DeviceInfo, Error, Result};

/// Where kernels run. Clones share it, and its loaded kernels.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    driver: Arc<dyn Driver>,
    /// For work that belongs to no stream.
    spare_queue: Box<dyn Queue>,
    allocated_bytes: AtomicUsize,
}

impl Device {
    /// Opens a GPU through its primary context, which cudarc and the CUDA runtime use too.
    /// No call of this library changes which context is current. With no driver, this says so.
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
        // SAFETY: the context outlives the device.
        Self::new(unsafe { crate::runtime::driver::cuda::Cuda::adopt(context) }?)
    }

    /// Opens the GPU of a `cust` context. That is the primary one, so the two share memory and streams.
    #[cfg(feature = "cust")]
    pub fn from_cust(context: &cust::context::Context) -> Result<Self> {
        use cust::context::ContextHandle;

        // SAFETY: the context is borrowed for longer than this is kept.
        let adopted =
            unsafe { crate::runtime::driver::cuda::Cuda::adopt(context.get_inner().cast()) }?;
        Self::new(adopted.retained()?)
    }

    /// A GPU that runs the kernels which another card would get.
    #[cfg(all(feature = "cli", feature = "cuda"))]
    #[doc(hidden)]
    pub fn cuda_posing_as(ordinal: usize, card: crate::Card) -> Result<Self> {
        let mut cuda = crate::runtime::driver::cuda::Cuda::open(ordinal)?;
        cuda.info = cuda.info.clone().posing_as(card);
        Self::new(cuda)
    }

    /// A model of a Hopper GPU on the CPU, for tests: it runs the real kernels, very slowly.
    /// The seed decides the order in which their threads run.
    #[cfg(feature = "emulator")]
    pub fn emulator(seed: u64) -> Result<Self> {
        Self::emulating(crate::Card::sm(90)?, seed)
    }

    /// As [`Self::emulator`], for another card. It refuses the kernels that the real one would.
    #[cfg(feature = "emulator")]
    pub fn emulating(card: crate::Card, seed: u64) -> Result<Self> {
        Self::new(crate::runtime::driver::emulator::Emulator::new(
            DeviceInfo::emulating(card)?,
            seed,
        ))
    }

    fn new(driver: impl Driver + 'static) -> Result<Self> {
        let info = driver.info();
        let (major, minor) = info.compute_capability;
        if major < 8 {
            let reason = format!("its compute capability is {major}.{minor}, and 8.0 is the least");
            return Err(Error::unsupported(&info.name, reason));
        }
        let driver = Arc::new(driver);
        // SAFETY: no stream is borrowed.
        let spare_queue = unsafe { driver.clone().queue(None) }?;
        Ok(Self(Arc::new(Shared { driver, spare_queue, allocated_bytes: AtomicUsize::new(0) })))
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        self.0.driver.info()
    }

    /// Has the driver compile every kernel that this card gets, on all the host's cores. Otherwise
    /// each is compiled at its first launch.
    pub fn warm_up(&self) -> Result<()> {
        let next = AtomicUsize::new(0);
        let is_hopper = Target::Sm90a.runs_on(self.info().compute_capability);
        let load_some = || {
            let entries =
                std::iter::from_fn(|| entry::ALL.get(next.fetch_add(1, Ordering::Relaxed)));
            entries.filter(|entry| !(is_hopper && entry.has_hopper_twin)).try_for_each(|entry| {
                let target = self.info().target(entry, entry.shared_bytes);
                target.map_or(Ok(()), |target| self.driver().load(entry, target))
            })
        };
        thread::scope(|scope| {
            let cores =
                thread::available_parallelism().map_or(1, usize::from).min(entry::ALL.len());
            let threads: Vec<_> = (0..cores).map(|_| scope.spawn(load_some)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("loading does not panic"))
        })
    }

    /// How much of its memory this library holds: tensors, caches and streams' own.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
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
        // SAFETY: the memory is this driver's, and no work uses it.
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
        let info = Device::emulator(0).unwrap().info().clone();
        let error =
            Device::new(Emulator::new(DeviceInfo { compute_capability: (7, 5), ..info }, 0));
        assert!(error.unwrap_err().to_string().contains("compute capability is 7.5"));
    }
}
