//! Runs launches on the kernel crate's emulator, at once, with host memory as the device's.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferromamba_kernels::emulator;
use ferromamba_kernels::entry::Entry;
use ferromamba_kernels::isa::target::Target;
use ferromamba_kernels::isa::tensor_map::{TensorMap, TensorMapSpec};
use memmap2::{MmapMut, MmapOptions};

use super::{Download, Driver, Launch, Queue, Recording};
use crate::runtime::lock;
use crate::{DeviceInfo, Error, Result};

/// Left unallocated after each allocation, so that an overrun cannot land in the next.
const GUARD_BYTES: usize = 64 << 10;

pub struct Emulator {
    info: DeviceInfo,
    state: Mutex<State>,
}

/// Whoever touches the memory holds the lock on this.
struct State {
    allocations: BTreeMap<u64, (MmapMut, Range<u64>)>,
    seed: u64,
}

impl Emulator {
    pub fn new(info: DeviceInfo, seed: u64) -> Self {
        Self { info, state: Mutex::new(State { allocations: BTreeMap::new(), seed }) }
    }
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Driver for Emulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        // Untouched pages cost nothing, so tests of huge strides run here too.
        let mut map = MmapOptions::new()
            .len(bytes.saturating_add(GUARD_BYTES))
            .no_reserve_swap()
            .map_anon()
            .map_err(|_| Error::OutOfMemory { bytes })?;
        let address = map.as_mut_ptr().expose_provenance() as u64;
        lock(&self.state).allocations.insert(address, (map, address..address + bytes as u64));
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        lock(&self.state).allocations.remove(&address);
    }

    fn encode(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        emulator::encode_tensor_map(spec)
            .map_err(|message| Error::Emulator { kernel: "a tensor map", message })
    }

    fn load(&self, _: &Entry, _: Target) -> Result<()> {
        Ok(())
    }

    unsafe fn queue(self: Arc<Self>, borrowed: Option<*mut c_void>) -> Result<Box<dyn Queue>> {
        let handle = borrowed.map_or(0, <*mut c_void>::expose_provenance);
        Ok(Box::new(EmulatedQueue { device: self, handle, captured: Mutex::new(None) }))
    }
}

struct EmulatedQueue {
    device: Arc<Emulator>,
    /// Work runs at once, so an adopted stream is only a name.
    handle: usize,
    captured: Mutex<Option<Vec<Launch>>>,
}

impl Queue for EmulatedQueue {
    fn raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    unsafe fn write(&self, addresses: &[u64], data: &[u8]) -> Result<()> {
        let _alone = lock(&self.device.state);
        for (&address, run) in addresses.iter().zip(data.chunks(data.len() / addresses.len())) {
            // SAFETY: the run is live, and the lock is held.
            unsafe { pointer(address).copy_from(run.as_ptr(), run.len()) };
        }
        Ok(())
    }

    unsafe fn read(&self, addresses: &[u64], data: &mut [u8]) -> Result<()> {
        let _alone = lock(&self.device.state);
        for (&address, run) in addresses.iter().zip(data.chunks_mut(data.len() / addresses.len())) {
            // SAFETY: as for `write`.
            unsafe { pointer(address).copy_to(run.as_mut_ptr(), run.len()) };
        }
        Ok(())
    }

    unsafe fn upload(&self, ranges: &[Range<u64>], mut data: &[u8]) -> Result<()> {
        ranges.iter().try_for_each(|range| {
            let run = data.split_off(..range.clone().count()).expect("the data fills the ranges");
            // SAFETY: the range is live.
            unsafe { self.write(&[range.start], run) }
        })
    }

    unsafe fn download(&self, ranges: &[Range<u64>]) -> Result<Box<dyn Download>> {
        let mut data = Vec::new();
        for range in ranges {
            let start = data.len();
            data.resize(start + range.clone().count(), 0);
            // SAFETY: the range is live.
            unsafe { self.read(&[range.start], &mut data[start..]) }?;
        }
        Ok(Box::new(data))
    }

    unsafe fn zero(&self, addresses: &[u64], bytes: usize) -> Result<()> {
        let _alone = lock(&self.device.state);
        for &address in addresses {
            // SAFETY: as for `write`.
            unsafe { pointer(address).write_bytes(0, bytes) };
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn zero_fresh(&self, _: u64, _: usize) -> Result<()> {
        // An anonymous mapping starts as zeros.
        Ok(())
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let target = launch.target(&self.device.info)?;
        if let Some(captured) = lock(&self.captured).as_mut() {
            captured.push(launch.clone());
            return Ok(());
        }
        let mut state = lock(&self.device.state);
        state.seed = state.seed.wrapping_add(1);
        let allocations: Vec<_> = state
            .allocations
            .values()
            .map(|(_, range)| range)
            .chain(&launch.foreign)
            .cloned()
            .collect();
        let config = emulator::Launch {
            target,
            blocks: launch.blocks,
            cluster_blocks: launch.cluster_blocks,
            threads: launch.threads,
            shared_bytes: launch.shared_bytes,
            early: launch.early && target >= Target::Sm90,
            allocations: &allocations,
            seed: state.seed,
        };
        // SAFETY: the parameter has this kernel's type, and the lock is held.
        unsafe { emulator::run(&config, launch.entry.body, launch.params()) }
            .map_err(|message| Error::Emulator { kernel: launch.entry.name, message })
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(lock(&self.captured).is_some())
    }

    fn begin_capture(&self) -> Result<()> {
        *lock(&self.captured) = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn Recording>> {
        Ok(Box::new(lock(&self.captured).take().unwrap_or_default()))
    }

    fn time(&self, count: usize, enqueue: &dyn Fn() -> Result<()>) -> Result<Vec<Duration>> {
        let once = |_| {
            let start = Instant::now();
            enqueue().map(|()| start.elapsed())
        };
        (0..count).map(once).collect()
    }
}

impl Recording for Vec<Launch> {
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: what the launches use is live.
        self.iter().try_for_each(|launch| unsafe { queue.launch(launch) })
    }
}

impl Download for Vec<u8> {
    fn is_ready(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<&[u8]> {
        Ok(self)
    }
}
