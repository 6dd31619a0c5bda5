//! Asynchronous copies of boxes between global and shared memory. Hopper only.
//!
//! One thread issues a copy. Coordinates go innermost first. A map must lie in the kernel's
//! parameters.

use crate::isa::tensor_map::TensorMap;

/// Runs the instruction `$opcode.<rank>d$before[map, {coordinates}]$after;`.
#[cfg(target_arch = "nvptx64")]
macro_rules! on_box {
    ($map:expr, $at:expr, $opcode:literal, $before:literal, $after:literal $(, $($more:tt)+)?) => {
        match *$at.as_slice() {
            [a, b] => effect!(
                concat!($opcode, ".2d", $before, "[{0}, {{{1}, {2}}}]", $after, ";"),
                in(reg64) core::ptr::from_ref($map), in(reg32) a, in(reg32) b $(, $($more)+)?
            ),
            [a, b, c, d] => effect!(
                concat!($opcode, ".4d", $before, "[{0}, {{{1}, {2}, {3}, {4}}}]", $after, ";"),
                in(reg64) core::ptr::from_ref($map),
                in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d $(, $($more)+)?
            ),
            _ => unreachable!("only maps of rank 2 and 4 are wrapped"),
        }
    };
}

/// Starts fetching a map, so that its first use does not wait for it.
#[inline(always)]
pub fn prefetch_map(map: &TensorMap) {
    instruction!(
        ptx: effect!("prefetch.tensormap [{}];", in(reg64) core::ptr::from_ref(map)),
        model: { let _ = map; },
    )
}

/// Starts copying a box to shared memory. All of its bytes count on `barrier`, also those that are
/// filled with zeros.
///
/// # Safety
/// The part of the box inside the map's shape must be readable, or if there is none, the map's address.
#[inline(always)]
pub unsafe fn load<const RANK: usize>(to: u32, map: &TensorMap, at: [u32; RANK], barrier: u32) {
    instruction!(
        ptx: on_box!(
            map, at, "cp.async.bulk.tensor",
            ".shared::cluster.global.mbarrier::complete_tx::bytes [{to}], ", ", [{barrier}]",
            to = in(reg32) to, barrier = in(reg32) barrier
        ),
        model: tma::load(to, map, &at, barrier, 1 << place().rank),
    )
}

/// As [`load`], to the same place and barrier in each block of the cluster whose bit is in `ranks`.
///
/// # Safety
/// As for [`load`].
#[inline(always)]
pub unsafe fn load_multicast<const RANK: usize>(
    to: u32,
    map: &TensorMap,
    at: [u32; RANK],
    barrier: u32,
    ranks: u16,
) {
    instruction!(
        ptx: on_box!(
            map, at, "cp.async.bulk.tensor",
            ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [{to}], ",
            ", [{barrier}], {ranks}",
            to = in(reg32) to, barrier = in(reg32) barrier, ranks = in(reg16) ranks
        ),
        model: tma::load(to, map, &at, barrier, ranks),
    )
}

/// Starts bringing a box into L2. That cache is coherent, so this may come before the wait for the
/// prior kernels.
///
/// # Safety
/// As for [`load`].
#[inline(always)]
pub unsafe fn prefetch<const RANK: usize>(map: &TensorMap, at: [u32; RANK]) {
    instruction!(
        ptx: on_box!(map, at, "cp.async.bulk.prefetch.tensor", ".L2.global ", ""),
        model: tma::prefetch(map, &at),
    )
}

/// Starts copying a box out of shared memory, as part of this thread's open group of stores.
///
/// # Safety
/// As for [`load`], with that memory writable.
#[inline(always)]
pub unsafe fn store<const RANK: usize>(map: &TensorMap, at: [u32; RANK], from: u32) {
    instruction!(
        ptx: on_box!(
            map, at, "cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [{from}]",
            from = in(reg32) from
        ),
        model: tma::store(map, &at, from),
    )
}

/// Closes this thread's open group of stores.
#[inline(always)]
pub fn commit_stores() {
    instruction!(ptx: effect!("cp.async.bulk.commit_group;"), model: tma::commit_stores())
}

/// Waits until all but this thread's latest `PENDING` groups have finished reading shared memory.
#[inline(always)]
pub fn wait_stores_read<const PENDING: usize>() {
    instruction!(
        ptx: effect!("cp.async.bulk.wait_group.read {};", const PENDING),
        model: tma::wait_stores(PENDING),
    )
}
