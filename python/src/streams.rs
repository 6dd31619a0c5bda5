//! The library's stream for each of PyTorch's, and the emulator's for CPU tensors.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlpark::ffi::{DLDevice, DLDeviceType};
use ferromamba::{Card, Device, Stream};
use pyo3::prelude::*;

use crate::argument::Described;
use crate::error::{Result, invalid};

/// A GPU's are never dropped: a graph that PyTorch captured may report to any of them.
struct Streams {
    devices: BTreeMap<i32, Device>,
    adopted: BTreeMap<(i32, usize), Stream>,
    emulator: Option<Stream>,
}

static STREAMS: Mutex<Streams> =
    Mutex::new(Streams { devices: BTreeMap::new(), adopted: BTreeMap::new(), emulator: None });

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where work on the tensor called `name` goes, given PyTorch's current stream for its device.
pub fn current(name: &str, device: DLDevice, handle: *mut c_void) -> Result<Stream> {
    let (Streams { devices, adopted, emulator }, ordinal) =
        (&mut *lock(&STREAMS), device.device_id);
    if device.device_type != DLDeviceType::CUDA {
        let stream = emulator.clone().filter(|_| device.device_type == DLDeviceType::CPU);
        let rule = "be on a CUDA device, or on the CPU after `ferromamba.emulate()`";
        return Ok(stream.ok_or_else(|| invalid(name, rule, format_args!("{}", describe(device))))?);
    }
    let place = match adopted.entry((ordinal, handle.addr())) {
        Entry::Occupied(known) => return Ok(known.get().clone()),
        Entry::Vacant(place) => place,
    };
    let device = match devices.entry(ordinal) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => place.insert(Device::cuda(ordinal as usize)?),
    };
    // SAFETY: PyTorch uses the primary context too, and never destroys a stream of its own.
    Ok(place.insert(unsafe { Stream::from_raw(device, handle) }?).clone())
}

pub fn describe(device: DLDevice) -> String {
    match device.device_type {
        DLDeviceType::CPU => "cpu".into(),
        DLDeviceType::CUDA => format!("cuda:{}", device.device_id),
        DLDeviceType(other) => format!("DLPack's device type {other}"),
    }
}

/// Runs CPU tensors on a model of the card with this compute capability, or with `None` refuses them.
#[pyfunction]
#[pyo3(signature = (sm = Some(90)))]
pub fn emulate(sm: Option<u32>) -> Result {
    let open = |sm| Stream::new(&Device::emulating(Card::sm(sm)?, 0)?);
    lock(&STREAMS).emulator = sm.map(open).transpose()?;
    Ok(())
}

/// Has the driver compile every kernel for a tensor's device.
#[pyfunction]
pub fn warm_up(like: &Bound<'_, PyAny>) -> Result {
    let Described { device, handle, .. } = Described::of("like", like)?;
    let stream = current("like", device, handle)?;
    Ok(like.py().detach(|| stream.device().warm_up())?)
}

/// The GPUs that have been used.
#[pyfunction]
pub fn devices() -> Vec<i32> {
    lock(&STREAMS).devices.keys().copied().collect()
}

/// Raises, once, what the kernels that have finished found wrong in their rows.
#[pyfunction]
pub fn check_rows(py: Python<'_>) -> Result {
    let all: Vec<_> = {
        let streams = lock(&STREAMS);
        streams.adopted.values().chain(&streams.emulator).cloned().collect()
    };
    // Only a synchronisation clears a report, and only a stream that has one is waited for.
    Ok(py.detach(|| all.iter().try_for_each(|own| own.poll().or_else(|_| own.synchronize())))?)
}
