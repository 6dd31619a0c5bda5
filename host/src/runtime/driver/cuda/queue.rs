//! A CUDA stream, and the graphs that go with it.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferromamba_kernels::isa::target::Target;

use super::Cuda;
use super::event::Event;
use super::ffi::{self, CUgraphExec, CUstream, LaunchAttribute, LaunchConfig, call};
use super::pinned::Staged;
use crate::Result;
use crate::runtime::driver::{Download, Launch, Queue, Recording};
use crate::runtime::lock;

pub struct CudaQueue {
    cuda: Arc<Cuda>,
    stream: CUstream,
    is_owned: bool,
}

// SAFETY: a stream may be used from any thread on which its context is current.
unsafe impl Send for CudaQueue {}
// SAFETY: the driver's calls on a stream are thread-safe.
unsafe impl Sync for CudaQueue {}

impl CudaQueue {
    pub fn new(cuda: Arc<Cuda>, borrowed: Option<CUstream>) -> Result<Self> {
        let mut stream = borrowed.unwrap_or(ptr::null_mut());
        if borrowed.is_none() {
            let _entered = cuda.enter()?;
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuStreamCreate(&mut stream, ffi::STREAM_NON_BLOCKING)) }?;
        }
        Ok(Self { cuda, stream, is_owned: borrowed.is_none() })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.stream)) }
    }

    /// Enqueues copies and waits for them, even if one is refused: they borrow host memory.
    fn copy(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let _entered = self.cuda.enter_relaxed()?;
        enqueue().and(self.synchronize())
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        if let (true, Ok(_entered)) = (self.is_owned, self.cuda.enter()) {
            // SAFETY: the stream is ours. The driver lets its work finish.
            _ = unsafe { call!(cuStreamDestroy_v2(self.stream)) };
        }
    }
}

impl Queue for CudaQueue {
    fn raw(&self) -> *mut c_void {
        self.stream
    }

    unsafe fn write(&self, addresses: &[u64], data: &[u8]) -> Result<()> {
        let mut runs = addresses.iter().zip(data.chunks(data.len() / addresses.len()));
        self.copy(|| {
            // SAFETY: the device memory is live, and `copy` waits for the host's.
            runs.try_for_each(|(&to, run)| unsafe {
                call!(cuMemcpyHtoDAsync_v2(to, run.as_ptr(), run.len(), self.stream))
            })
        })
    }

    unsafe fn read(&self, addresses: &[u64], data: &mut [u8]) -> Result<()> {
        let mut runs = addresses.iter().zip(data.chunks_mut(data.len() / addresses.len()));
        self.copy(|| {
            // SAFETY: the device memory is live, and `copy` waits for the host's.
            runs.try_for_each(|(&from, run)| unsafe {
                call!(cuMemcpyDtoHAsync_v2(run.as_mut_ptr(), from, run.len(), self.stream))
            })
        })
    }

    unsafe fn upload(&self, ranges: &[Range<u64>], data: &[u8]) -> Result<()> {
        let _entered = self.cuda.enter_relaxed()?;
        let mut staged = Staged::new(&self.cuda, data.len())?;
        staged.fill(data);
        // SAFETY: the stream and the ranges are live, and the buffer is not reused before the copies end.
        unsafe {
            staged.enqueue(self.stream, ranges, |device, host, bytes| {
                call!(cuMemcpyHtoDAsync_v2(device, host, bytes, self.stream))
            })
        }
    }

    unsafe fn download(&self, ranges: &[Range<u64>]) -> Result<Box<dyn Download>> {
        let _entered = self.cuda.enter_relaxed()?;
        let staged =
            Staged::new(&self.cuda, ranges.iter().map(|range| range.clone().count()).sum())?;
        // SAFETY: the stream and the ranges are live, and the buffer is not read before the copies end.
        unsafe {
            staged.enqueue(self.stream, ranges, |device, host, bytes| {
                call!(cuMemcpyDtoHAsync_v2(host, device, bytes, self.stream))
            })
        }?;
        Ok(Box::new(staged))
    }

    unsafe fn zero(&self, addresses: &[u64], bytes: usize) -> Result<()> {
        self.copy(|| {
            // SAFETY: the device memory is live.
            addresses
                .iter()
                .try_for_each(|&to| unsafe { call!(cuMemsetD8Async(to, 0, bytes, self.stream)) })
        })
    }

    fn wait(&self) -> Result<()> {
        self.copy(|| Ok(()))
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let _entered = self.cuda.enter()?;
        let target = launch.target(&self.cuda.info)?;
        let function = self.cuda.modules.function(launch.entry, target, launch.shared_bytes)?;
        let is_early = launch.early && target >= Target::Sm90;
        let attributes = [
            LaunchAttribute::new(ffi::LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]),
            LaunchAttribute::new(
                ffi::LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                &[launch.cluster_blocks, 1, 1],
            ),
        ];
        let wanted =
            &attributes[usize::from(!is_early)..1 + usize::from(launch.cluster_blocks > 1)];
        let config = LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [launch.threads, 1, 1],
            shared_bytes: launch.shared_bytes as u32,
            stream: self.stream,
            attributes: wanted.as_ptr(),
            attribute_count: wanted.len() as u32,
        };
        // SAFETY: the launch meets its kernel's contract. That has one parameter, which the driver copies.
        unsafe { call!(cuLaunchKernelEx(&config, function, &launch.params(), ptr::null())) }
    }

    fn is_capturing(&self) -> Result<bool> {
        let _entered = self.cuda.enter()?;
        let mut status = 0;
        // SAFETY: the stream is live, and the pointer is to a local.
        unsafe { call!(cuStreamIsCapturing(self.stream, &mut status)) }?;
        Ok(status != 0)
    }

    fn begin_capture(&self) -> Result<()> {
        let _entered = self.cuda.enter()?;
        // SAFETY: the stream is live. Relaxed, so that other threads may go on allocating.
        unsafe { call!(cuStreamBeginCapture_v2(self.stream, ffi::STREAM_CAPTURE_MODE_RELAXED)) }
    }

    fn end_capture(&self) -> Result<Box<dyn Recording>> {
        let _entered = self.cuda.enter()?;
        let (mut graph, mut exec) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and the graph is not needed once instantiated.
        unsafe {
            call!(cuStreamEndCapture(self.stream, &mut graph))?;
            let result = call!(cuGraphInstantiateWithFlags(&mut exec, graph, 0));
            _ = call!(cuGraphDestroy(graph));
            result?;
        }
        Ok(Box::new(CudaGraph { cuda: self.cuda.clone(), exec: Mutex::new(exec) }))
    }

    fn time(&self, count: usize, enqueue: &dyn Fn() -> Result<()>) -> Result<Vec<Duration>> {
        let _entered = self.cuda.enter()?;
        let events = (0..=count).map(|_| Event::new(0)).collect::<Result<Vec<_>>>()?;
        // One more call comes first, so that the first event does not wait for the host.
        for event in &events {
            enqueue()?;
            // SAFETY: the stream is live.
            unsafe { event.record(self.stream) }?;
        }
        self.synchronize()?;
        events.array_windows().map(|[start, end]| end.since(start)).collect()
    }
}

struct CudaGraph {
    cuda: Arc<Cuda>,
    /// Unlike the driver's other objects, a graph is not thread-safe.
    exec: Mutex<CUgraphExec>,
}

// SAFETY: a graph may be used from any thread, one at a time.
unsafe impl Send for CudaGraph {}
// SAFETY: the mutex allows one thread at a time.
unsafe impl Sync for CudaGraph {}

impl Recording for CudaGraph {
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()> {
        let _entered = self.cuda.enter()?;
        let exec = lock(&self.exec);
        // SAFETY: what the graph uses is live, and the queue is the one that it came from.
        unsafe { call!(cuGraphLaunch(*exec, queue.raw())) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if let Ok(_entered) = self.cuda.enter() {
            // SAFETY: the graph is ours. The driver lets a replay in flight finish.
            _ = unsafe { call!(cuGraphExecDestroy(*lock(&self.exec))) };
        }
    }
}
