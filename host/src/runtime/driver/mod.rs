//! What the library needs from a GPU, and the two things that can provide it.

pub mod card;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "emulator")]
pub mod emulator;

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferromamba_kernels::entry::{Entry, Kernel};
use ferromamba_kernels::isa::target::Target;
use ferromamba_kernels::isa::tensor_map::{TensorMap, TensorMapSpec};

use crate::{DeviceInfo, Error, Result};

/// A device.
pub trait Driver: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Memory that is aligned to at least 256 bytes.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Frees an allocation.
    ///
    /// # Safety
    /// The address must come from [`Self::allocate`] and no work may still use it.
    unsafe fn free(&self, address: u64);

    fn encode(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Has a build ready for its first launch.
    fn load(&self, entry: &Entry, target: Target) -> Result<()>;

    /// A new stream, or the one given.
    ///
    /// # Safety
    /// A given stream must be this device's, and outlive the queue.
    unsafe fn queue(self: Arc<Self>, borrowed: Option<*mut c_void>) -> Result<Box<dyn Queue>>;
}

/// A stream. Its `unsafe` methods need the device memory that they name to be live.
pub trait Queue: Send + Sync {
    fn raw(&self) -> *mut c_void;

    /// Copies each run of `data` to its address, and waits.
    unsafe fn write(&self, addresses: &[u64], data: &[u8]) -> Result<()>;

    /// Fills each run of `data` from its address, and waits.
    unsafe fn read(&self, addresses: &[u64], data: &mut [u8]) -> Result<()>;

    /// Enqueues copying `data` to these ranges in turn, and does not wait.
    unsafe fn upload(&self, ranges: &[Range<u64>], data: &[u8]) -> Result<()>;

    /// Enqueues copying these ranges to the host, one after another, and does not wait.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    unsafe fn download(&self, ranges: &[Range<u64>]) -> Result<Box<dyn Download>>;

    /// Zeroes `bytes` at each address, and waits.
    unsafe fn zero(&self, addresses: &[u64], bytes: usize) -> Result<()>;

    /// Zeroes fresh memory, and waits.
    unsafe fn zero_fresh(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the memory is live.
        unsafe { self.zero(&[address], bytes) }
    }

    /// Waits for everything enqueued.
    fn wait(&self) -> Result<()>;

    /// Enqueues a kernel. The parameter must also meet that kernel's own contract.
    unsafe fn launch(&self, launch: &Launch) -> Result<()>;

    fn is_capturing(&self) -> Result<bool>;

    fn begin_capture(&self) -> Result<()>;

    fn end_capture(&self) -> Result<Box<dyn Recording>>;

    /// The device's time for each of `count` calls of `enqueue`, run back to back.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    fn time(&self, count: usize, enqueue: &dyn Fn() -> Result<()>) -> Result<Vec<Duration>>;
}

/// Bytes on their way to the host.
#[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
pub trait Download: Send + Sync {
    fn is_ready(&self) -> Result<bool>;

    /// Waits for them, but for no later work.
    fn wait(&self) -> Result<&[u8]>;
}

/// Captured launches.
pub trait Recording: Send + Sync {
    /// # Safety
    /// What the launches use must be live, and `queue` the one that they were captured from.
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()>;
}

/// One kernel with its grid and parameter.
#[derive(Clone)]
pub struct Launch {
    pub entry: &'static Entry,
    pub blocks: u32,
    pub threads: u32,
    pub cluster_blocks: u32,
    pub shared_bytes: usize,
    /// Where the card allows, the kernel may start before its predecessor ends, and waits for that itself.
    pub early: bool,
    /// On the emulator, the caller's own memory that it may use.
    #[cfg_attr(not(feature = "emulator"), allow(dead_code))]
    pub foreign: Vec<Range<u64>>,
    params: Arc<dyn Any + Send + Sync>,
}

impl Launch {
    pub fn new<P: Send + Sync>(kernel: &'static Kernel<P>, blocks: u32, params: P) -> Self {
        Self {
            entry: &kernel.entry,
            blocks,
            threads: kernel.entry.threads,
            cluster_blocks: 1,
            shared_bytes: kernel.entry.shared_bytes,
            early: false,
            foreign: Vec::new(),
            params: Arc::new(params),
        }
    }

    pub fn with_threads(self, threads: u32) -> Self {
        Self { threads, ..self }
    }

    pub fn in_clusters_of(self, cluster_blocks: u32) -> Self {
        Self { cluster_blocks, ..self }
    }

    pub fn with_extra_shared(self, bytes: usize) -> Self {
        Self { shared_bytes: self.shared_bytes + bytes, ..self }
    }

    pub fn early(self) -> Self {
        Self { early: true, ..self }
    }

    /// The build that a device runs, unless it cannot run this.
    fn target(&self, info: &DeviceInfo) -> Result<Target> {
        let refused = |reason| Error::unsupported(self.entry.name, reason);
        let target = info.target(self.entry, self.shared_bytes).map_err(refused)?;
        let has_clusters = self.cluster_blocks == 1 || target >= Target::Sm90;
        has_clusters.then_some(target).ok_or_else(|| refused("it needs clusters".into()))
    }

    /// Its parameter, if that is a `P`.
    #[cfg(feature = "cli")]
    pub fn params_as<P: 'static>(&self) -> Option<&P> {
        self.params.downcast_ref()
    }

    fn params(&self) -> *const () {
        Arc::as_ptr(&self.params).cast()
    }
}
