//! Streams, their status word, and graphs captured from them.

use std::ffi::c_void;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};

use ferromamba_kernels::abi::Status;

use crate::device::{Allocation, lock};
use crate::driver::{Launch, Queue, Recording};
use crate::{Device, Error, Result};

const SCRATCH_OFFSET: usize = 256;
/// What an op can have as workspace without the caller's help.
pub(crate) const SCRATCH_BYTES: usize = 1024;

/// An ordered queue of work on a [`Device`]. Clones share it.
///
/// Streams are not ordered among themselves: synchronise one before another uses what it wrote.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    device: Device,
    queue: Box<dyn Queue>,
    /// Where this stream's kernels report skipped rows, and then its scratch.
    status: Arc<Allocation>,
    /// While [`Stream::capture`] runs, the memory that the graph will use.
    captured: Mutex<Option<Vec<Arc<Allocation>>>>,
}

impl Stream {
    /// A new stream, which does not synchronise with the default one.
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: nothing is borrowed.
        unsafe { Self::open(device, None) }
    }

    /// Adopts a `CUstream`. Null is the default stream.
    ///
    /// # Safety
    /// The stream must belong to the device's context, and outlive the result. If you capture it
    /// yourself, the result and the memory that the captured ops use must outlive your graph.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open(device, Some(stream)) }
    }

    /// # Safety
    /// As for [`Self::from_raw`], if a stream is given.
    unsafe fn open(device: &Device, borrowed: Option<*mut c_void>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let queue = unsafe { device.driver().clone().queue(borrowed) }?;
        let status = allocate_zeroed(device, &*queue, SCRATCH_OFFSET + SCRATCH_BYTES)?;
        let captured = Mutex::new(None);
        Ok(Self(Arc::new(Shared { device: device.clone(), queue, status, captured })))
    }

    /// The `CUstream`, for enqueueing your own work in order with this library's. The emulator's
    /// is null.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.queue.raw()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for everything enqueued. If a kernel skipped a row since the last synchronisation,
    /// this reports [`Error::SkippedRow`], once.
    pub fn synchronize(&self) -> Result<()> {
        let queue = self.idle_queue("synchronise")?;
        let (status, mut word) = ([self.0.status.address], [0; 8]);
        // SAFETY: the stream owns its status word.
        unsafe { queue.read(&status, &mut word) }?;
        let Some((fault, row)) = Status::decode(u64::from_le_bytes(word)) else {
            return Ok(());
        };
        // SAFETY: as above.
        unsafe { queue.write(&status, &[0; 8]) }?;
        Err(Error::SkippedRow { row: row as usize, fault })
    }

    /// Records what `enqueue` launches on this stream, instead of running it.
    ///
    /// The graph keeps the tensors and caches that it uses alive but not borrowed, so they can be
    /// given new contents, such as new lengths and slots, between replays.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let queue = self.idle_queue("begin a capture")?;
        queue.begin_capture()?;
        *lock(&self.0.captured) = Some(Vec::new());
        // The capture must end whatever happens, or the stream would be lost.
        let outcome = panic::catch_unwind(AssertUnwindSafe(enqueue));
        let mut captured = lock(&self.0.captured);
        let (recording, memory) = (queue.end_capture(), captured.take().unwrap_or_default());
        drop(captured);
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(Graph { recording: recording?, stream: self.clone(), _memory: memory })
    }

    /// The queue, for something that a graph cannot hold.
    pub(crate) fn idle_queue(&self, action: &'static str) -> Result<&dyn Queue> {
        if self.0.queue.is_capturing()? {
            return Err(Error::Capturing { action });
        }
        Ok(&*self.0.queue)
    }

    pub(crate) fn allocate_zeroed(&self, bytes: usize) -> Result<Arc<Allocation>> {
        allocate_zeroed(self.device(), &*self.0.queue, bytes)
    }

    /// The address of memory that one plan's launches can pass values through.
    pub(crate) fn scratch(&self) -> u64 {
        self.0.status.address + SCRATCH_OFFSET as u64
    }

    pub(crate) fn status(&self) -> Status {
        Status(self.0.status.address)
    }

    /// # Safety
    /// Each launch must meet its kernel's contract, with only `memory` or foreign memory in it.
    pub(crate) unsafe fn enqueue(
        &self,
        launches: &[Launch],
        memory: &[Arc<Allocation>],
    ) -> Result<()> {
        let mut captured = lock(&self.0.captured);
        if let Some(captured) = captured.as_mut() {
            captured.extend_from_slice(memory);
        }
        let mut launches = launches.iter().filter(|launch| launch.blocks > 0);
        // SAFETY: the caller's promise. Freeing memory waits for the work that is in flight.
        launches.try_for_each(|launch| unsafe { self.0.queue.launch(launch) })
    }
}

fn allocate_zeroed(device: &Device, queue: &dyn Queue, bytes: usize) -> Result<Arc<Allocation>> {
    if queue.is_capturing()? {
        return Err(Error::Capturing { action: "allocate" });
    }
    let allocation = device.allocate(bytes)?;
    // SAFETY: that is the allocation's whole extent.
    unsafe { queue.zero_fresh(allocation.address, bytes) }?;
    Ok(allocation)
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:?} on {})", self.as_raw(), self.device().info().name)
    }
}

/// Work recorded by [`Stream::capture`].
pub struct Graph {
    recording: Box<dyn Recording>,
    stream: Stream,
    _memory: Vec<Arc<Allocation>>,
}

impl Graph {
    /// Enqueues the work on the stream that it was captured from.
    pub fn replay(&self) -> Result<()> {
        let queue = self.stream.idle_queue("replay a graph")?;
        // SAFETY: the graph owns a share of its memory, and whoever lent foreign memory has
        // promised that it outlives the graph.
        unsafe { self.recording.replay(queue) }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({:?})", self.stream)
    }
}
