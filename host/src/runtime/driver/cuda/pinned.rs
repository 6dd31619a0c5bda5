//! Host memory that the GPU copies to and from while the host goes on.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use super::Cuda;
use super::event::Event;
use super::ffi::{self, CUstream, call};
use crate::Result;
use crate::runtime::driver::Download;
use crate::runtime::lock;

const LEAST_BYTES: usize = 4096;

/// A page-locked buffer, whose size is a power of two.
pub struct Pinned {
    pointer: *mut u8,
    bytes: usize,
    /// The end of the last copy that used it.
    last_use: Event,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = self.last_use.wait();
        // SAFETY: the buffer is ours, and no copy uses it.
        _ = unsafe { call!(cuMemFreeHost(self.pointer)) };
    }
}

/// The start of a buffer, which goes back to the device's when this is dropped.
pub struct Staged {
    cuda: Arc<Cuda>,
    buffer: Option<Pinned>,
    len: usize,
}

// SAFETY: the buffer is this value's alone, and an event may be used from any thread.
unsafe impl Send for Staged {}
// SAFETY: sharing it allows only reading the buffer, and the driver's calls are thread-safe.
unsafe impl Sync for Staged {}

impl Staged {
    /// Takes a buffer that no copy is using. The context must be current.
    pub fn new(cuda: &Arc<Cuda>, len: usize) -> Result<Self> {
        let bytes = len.max(LEAST_BYTES).next_power_of_two();
        let is_free =
            |own: &mut Pinned| own.bytes == bytes && own.last_use.has_passed().unwrap_or(false);
        let mut buffer = lock(&cuda.pinned).extract_if(.., is_free).next();
        if buffer.is_none() {
            let (last_use, mut pointer) = (Event::new(ffi::EVENT_DISABLE_TIMING)?, ptr::null_mut());
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuMemHostAlloc(&mut pointer, bytes, 0)) }?;
            buffer = Some(Pinned { pointer, bytes, last_use });
        }
        Ok(Self { cuda: cuda.clone(), buffer, len })
    }

    fn buffer(&self) -> &Pinned {
        self.buffer.as_ref().expect("it is taken only by `drop`")
    }

    /// Writes all of it, before any copy is enqueued.
    pub fn fill(&mut self, data: &[u8]) {
        // SAFETY: the buffer has this many bytes, and nothing else is using it.
        unsafe { self.buffer().pointer.copy_from(data[..self.len].as_ptr(), self.len) };
    }

    /// Has `copy` enqueue each range's copy, given its address, its place here and its size.
    ///
    /// # Safety
    /// The stream must be live, and the ranges together as long as this.
    pub unsafe fn enqueue(
        &self,
        stream: CUstream,
        ranges: &[Range<u64>],
        copy: impl Fn(u64, *mut u8, usize) -> Result<()>,
    ) -> Result<()> {
        let copied = ranges.iter().try_fold(self.buffer().pointer, |host, range| {
            let bytes = range.clone().count();
            copy(range.start, host, bytes).map(|()| host.wrapping_add(bytes))
        });
        // SAFETY: the stream is live. Even if one copy was refused, the earlier ones use the buffer.
        copied.and(unsafe { self.buffer().last_use.record(stream) })
    }
}

impl Download for Staged {
    fn is_ready(&self) -> Result<bool> {
        let _entered = self.cuda.enter_relaxed()?;
        self.buffer().last_use.has_passed()
    }

    fn wait(&self) -> Result<&[u8]> {
        let _entered = self.cuda.enter_relaxed()?;
        self.buffer().last_use.wait()?;
        // SAFETY: the copies have ended, and filled this many bytes.
        Ok(unsafe { slice::from_raw_parts(self.buffer().pointer, self.len) })
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        lock(&self.cuda.pinned).extend(self.buffer.take());
    }
}
