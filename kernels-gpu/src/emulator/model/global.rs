//! Global memory, which is the host's.

use core::{mem, ptr};
use std::collections::BTreeMap;

use bytemuck::Pod;

use crate::emulator::machine::{self, Machine, require};

/// A pointer to `bytes` bytes that the kernel may touch.
pub fn checked(machine: &Machine, address: u64, bytes: u64, align: u64) -> *mut u8 {
    let is_inside =
        |range: &core::ops::Range<u64>| range.contains(&address) && bytes <= range.end - address;
    require!(
        machine.allocations.iter().any(is_inside),
        "{bytes} bytes at {address:#x} are outside every allocation"
    );
    require!(address.is_multiple_of(align), "{address:#x} is not aligned to {align}");
    require!(
        machine.threads[machine.current].may_touch_global,
        "it touches global memory before waiting for the prior kernels"
    );
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Runs a hint's accesses, which are checked like any other but need no wait for the prior kernels.
pub fn hint<R>(touch: impl FnOnce(&mut Machine) -> R) -> R {
    machine::with(|machine| {
        let may_touch_global = mem::replace(&mut machine.thread().may_touch_global, true);
        let result = touch(machine);
        machine.thread().may_touch_global = may_touch_global;
        result
    })
}

fn pointer<T>(address: u64) -> *mut T {
    let size = size_of::<T>() as u64;
    machine::with(|machine| checked(machine, address, size, size)).cast()
}

pub fn load<T: Pod>(address: u64) -> T {
    // SAFETY: the pointer is aligned and inside an allocation that only this launch is using.
    unsafe { pointer::<T>(address).read() }
}

pub fn peek<T: Pod>(address: u64) -> T {
    let size = size_of::<T>() as u64;
    // SAFETY: as for `load`.
    unsafe { hint(|machine| checked(machine, address, size, size)).cast::<T>().read() }
}

pub fn store<T: Pod>(address: u64, value: T) {
    // SAFETY: as for `load`.
    unsafe { pointer::<T>(address).write(value) }
}

pub fn wait_for_prior_kernels() {
    machine::with(|machine| machine.thread().may_touch_global = true);
}

/// A launch's claims: for each slot, the first row that used it and whether that row writes it. A
/// slot that several rows read has no such row.
pub type Claims = BTreeMap<u64, (Option<u32>, bool)>;

pub fn claim(address: u64, row: u32, writes: bool) {
    machine::with(|machine| {
        let (user, is_written) = machine.claims.entry(address).or_insert((Some(row), false));
        *is_written |= writes;
        if *user != Some(row) {
            require!(!*is_written, "row {row} shares a slot with another row, and one writes it");
            *user = None;
        }
    });
}
