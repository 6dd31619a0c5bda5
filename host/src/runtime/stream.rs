//! Streams, the faults that their kernels report, and graphs captured from them.

use std::ffi::c_void;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use ferromamba_kernels::abi::Status;

use crate::runtime::driver::{Launch, Queue, Recording};
use crate::runtime::memory::Allocation;
use crate::runtime::timeline::{Idle, Needs, Timeline};
use crate::{Device, Error, Result};

const SCRATCH_OFFSET: usize = Status::BYTES.next_multiple_of(256);
/// What an op can have as workspace without the caller's help.
pub(crate) const SCRATCH_BYTES: usize = 1024;

/// An ordered queue of work on a [`Device`]. Clones share it, among threads too, and dropping the
/// last waits for its work.
///
/// Streams are not ordered among themselves: synchronise one before another uses what it wrote.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    device: Device,
    timeline: Arc<Timeline>,
    /// Where this stream's kernels report faults, and then its scratch.
    status: Arc<Allocation>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.timeline.close();
    }
}

impl Stream {
    /// A new stream, which does not synchronise with the default one.
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: nothing is borrowed.
        unsafe { Self::open(device, None) }
    }

    /// Adopts a `CUstream`. Null is the default stream. It may be in the middle of a capture, in any
    /// mode: this neither touches it nor waits for it.
    ///
    /// # Safety
    /// The stream must belong to the device's context, and outlive the result. If you capture it
    /// yourself, the result and the memory that the captured ops use must outlive your graph.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the stream is the device's, and outlives the result.
        unsafe { Self::open(device, Some(stream)) }
    }

    /// # Safety
    /// As for [`Self::from_raw`], if a stream is given.
    unsafe fn open(device: &Device, borrowed: Option<*mut c_void>) -> Result<Self> {
        // SAFETY: a borrowed stream is the device's, and outlives the result.
        let timeline = Timeline::new(unsafe { device.driver().clone().queue(borrowed) }?);
        let status = Allocation::new(device, SCRATCH_OFFSET + SCRATCH_BYTES)?;
        // SAFETY: the table starts the allocation.
        unsafe { device.spare_queue().zero_fresh(status.block.address, Status::BYTES) }?;
        Ok(Self(Arc::new(Shared { device: device.clone(), timeline, status })))
    }

    /// The `CUstream`, for enqueueing your own work in order with this library's. The emulator's
    /// own is null.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.timeline.raw()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for everything enqueued. If kernels found faults in any rows since the last
    /// synchronisation, this reports them as [`Error::SkippedRow`], once.
    pub fn synchronize(&self) -> Result<()> {
        let mut queue = self.idle_queue("synchronise")?;
        queue.wait()?;
        let outcome = self.read_faults(&*queue);
        if let Err(Error::SkippedRow { .. }) = outcome {
            // SAFETY: the stream owns its table.
            unsafe { queue.zero(&[self.status().0], Status::BYTES) }?;
        }
        outcome
    }

    /// What [`Self::synchronize`] would report of the work that has run so far. It waits for none, works
    /// during a capture, and leaves the report in place.
    pub fn poll(&self) -> Result<()> {
        self.read_faults(self.device().spare_queue())
    }

    fn read_faults(&self, queue: &dyn Queue) -> Result<()> {
        let read = |words: usize| {
            let mut words = vec![0u64; words];
            // SAFETY: the stream owns its table, which has at least this many words.
            unsafe { queue.read(&[self.status().0], bytemuck::cast_slice_mut(&mut words)) }?;
            Ok::<_, Error>(words)
        };
        let Some(first) = Status::decode(read(1)?[0]) else { return Ok(()) };
        // While kernels run, the first word may be ahead of the others, or behind them.
        let entries =
            read(Status::BYTES / 8)?.into_iter().filter_map(Status::decode).chain([first]);
        let mut rows: Vec<_> = entries.map(|(row, fault)| (row as usize, fault)).collect();
        rows.sort_by_key(|&(row, _)| row);
        rows.dedup_by_key(|&mut (row, _)| row);
        Err(Error::SkippedRow { row: rows[0].0, fault: rows[0].1, rows })
    }

    /// Records what `enqueue` launches on this stream, instead of running it. Other threads that use
    /// the stream meanwhile wait, and after 10 seconds get [`Error::Capturing`].
    ///
    /// The graph keeps the tensors and caches that it uses alive but not borrowed, so they can be
    /// given new contents, such as new lengths and slots, between replays.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.0.timeline.begin_capture()?;
        // The capture must end whatever happens, or the stream would be lost.
        let outcome = panic::catch_unwind(AssertUnwindSafe(enqueue));
        let (recording, needs) = self.0.timeline.end_capture();
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(Graph { recording: recording?, stream: self.clone(), needs })
    }

    /// Whether work on the two is in one order.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let is_adopted_twice = self.device().is(other.device())
            && !self.device().info().is_emulator
            && self.as_raw() == other.as_raw();
        Arc::ptr_eq(&self.0, &other.0) || is_adopted_twice
    }

    /// The queue, locked, for something that a graph cannot hold.
    pub(crate) fn idle_queue(&self, action: &'static str) -> Result<Idle<'_>> {
        self.0.timeline.idle(action)
    }

    pub(crate) fn allocate_zeroed(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let mut queue = self.idle_queue("allocate")?;
        // It has no users yet, so it may be dropped under the lock.
        let allocation = Allocation::new(self.device(), bytes)?;
        // SAFETY: that is the allocation's whole extent.
        unsafe { queue.zero_fresh(allocation.block.address, bytes) }?;
        queue.wait().map(|()| allocation)
    }

    /// The address of memory that one plan's launches can pass values through.
    pub(crate) fn scratch(&self) -> u64 {
        self.status().0 + SCRATCH_OFFSET as u64
    }

    pub(crate) fn status(&self) -> Status {
        Status(self.0.status.block.address)
    }

    /// # Safety
    /// As for [`Timeline::enqueue`].
    pub(crate) unsafe fn enqueue(&self, launches: &[Launch], needs: &Needs) -> Result<()> {
        // SAFETY: the launches meet their contracts, with only foreign memory or that of `needs`.
        unsafe { self.0.timeline.enqueue(launches, needs) }
    }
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
    needs: Needs,
}

impl Graph {
    /// Enqueues the work on the stream that it was captured from.
    pub fn replay(&self) -> Result<()> {
        let queue = self.stream.idle_queue("replay a graph")?;
        // SAFETY: the graph owns a share of its memory, which has this stream as a user, and whoever
        // lent foreign memory has promised that it outlives the graph.
        self.needs.pass_gates(|| unsafe { self.recording.replay(&*queue) })
    }

    /// The device's time for each of `count` replays, run back to back.
    #[cfg(feature = "cli")]
    pub(crate) fn time(&self, count: usize) -> Result<Vec<std::time::Duration>> {
        let queue = self.stream.idle_queue("time a graph")?;
        // SAFETY: as for `replay`.
        queue.time(count, &|| self.needs.pass_gates(|| unsafe { self.recording.replay(&*queue) }))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({:?})", self.stream)
    }
}
