//! Folds rings or records into states, for all layers in one launch. A warp takes one head, or in the
//! tuned kernels one strip or for the delta rule half of one, of one row of one layer.
//! [`settle`](crate::recurrence::moves::settle) must follow.

use super::delta::{self, history};
use crate::abi::{Array, DType, Pool, Recurrence};
use crate::isa::{sync, warp};
use crate::recurrence::dither::{Dither, Key};
use crate::recurrence::fold::{general, tuned};
use crate::recurrence::lanes::{LaneRows, SLABS, Strip};
use crate::recurrence::moves::{Move, Rows, Target};
use crate::recurrence::overflow::Peak;
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::row::StoredRow;
use crate::recurrence::{Sizes, warp_index};
use crate::tile::Smem;

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The rows.
    pub rows: Rows,
    /// `[layers]`: the address of each layer's states. One layer needs none.
    pub layers: Array<1>,
    /// `[layers, heads]`, for Mamba2.
    pub a: Array<2>,
    /// How stores round.
    pub dither: Key,
    /// The states' extents.
    pub sizes: Sizes,
    /// The type of the entries' B.
    pub entry_dtype: DType,
    /// Whose entries they are.
    pub recurrence: Recurrence,
}

/// The kernel: tuned for the state type whose discriminant is `STATE` and a dstate of `32 * RUNS`,
/// or general if that is 0. A tuned one is for the delta rule or for Mamba2, by `IS_DELTA`. The grid has the
/// warps of each row of each layer.
///
/// # Safety
/// The parameter must be as its fields say, and as the tuned fold needs if that is used.
#[inline(always)]
pub unsafe fn run<const STATE: u32, const RUNS: usize, const IS_DELTA: bool>(params: &Params) {
    // The fold needs nearly every register, so a second target starts afresh.
    let mut is_second = 0;
    // SAFETY: the parameter is this kernel's.
    while unsafe {
        store_target::<STATE, RUNS, IS_DELTA>(params, warp::opaque(warp_index()), is_second == 1)
    } {
        is_second = warp::opaque(1);
    }
}

/// Stores one of a warp's targets, and says whether another follows.
///
/// # Safety
/// As for [`run`], with `item` the warp's index.
#[inline(always)]
unsafe fn store_target<const STATE: u32, const RUNS: usize, const IS_DELTA: bool>(
    params: &Params,
    item: u32,
    is_second: bool,
) -> bool {
    let Params { rows, sizes, .. } = params;
    let (item, half) = if IS_DELTA { (item / 2, item % 2) } else { (item, 0) };
    let warps = if RUNS > 0 { Strip::count(sizes) } else { sizes.heads };
    let strip @ Strip { head, .. } = if RUNS > 0 {
        Strip::nth(sizes, item % warps)
    } else {
        Strip { head: item % warps, start: 0 }
    };
    let (row, layer) = (item / warps % rows.batch, item / warps / rows.batch);
    if RUNS > 0 {
        sync::grid_dependency_wait();
    }
    if layer >= rows.layer_count {
        return false;
    }
    // SAFETY: the layer was checked.
    let address = unsafe { params.layers.integer_or([layer], rows.pool.states.address as i64) };
    let pool = Pool {
        states: Array { address: address as u64, ..rows.pool.states },
        pages: rows.pool.pages.skip_layers(layer),
        layer: rows.pool.layer + layer,
        ..rows.pool
    };
    // SAFETY: so was the layer, and the head is a remainder by the heads.
    let a = unsafe { params.a.fetch_if(true, [layer, head]) };
    // SAFETY: the layer was checked, and the row is a remainder by the batch.
    let found = unsafe { rows.read(layer, row) };
    let Ok(found @ Move { source, page, cursor, last, .. }) = found else {
        return false;
    };
    if RUNS > 0 && last.count > 0 {
        let dtype = const { DType::of_state(STATE) };
        let lane_rows = LaneRows::<RUNS>::new(&pool, sizes, source, strip, dtype);
        for slab in 0..if IS_DELTA { 2 } else { LaneRows::<RUNS>::slabs_at_once(dtype) } {
            // SAFETY: `read` checked the source, and the strip is one of the state's.
            unsafe { lane_rows.prefetch_slab(2 * half + slab as u32) };
        }
    }
    let kind = (
        if RUNS > 0 && !IS_DELTA { Recurrence::Mamba2 } else { params.recurrence },
        params.entry_dtype,
    );
    let ring = Ring::new(&rows.entries(layer), page, cursor.start, sizes, head, kind);
    if RUNS > 0 && !IS_DELTA {
        // SAFETY: the entries are those of the move's page, within its window.
        unsafe { ring.prefetch::<RUNS>(last.count, strip.start) };
    }
    let mut targets = found.targets();
    let (first, second) = (targets.next().unwrap_or(last), targets.next());
    let Target { slot, count } = second.filter(|_| is_second).unwrap_or(first);
    // SAFETY: the same entries.
    let history = unsafe { History::new(ring, count, a.get()) };
    // SAFETY: `read` checked both slots, and the history is this head's.
    let peak = unsafe {
        let slots = [source, slot];
        if IS_DELTA && count > 0 {
            fold_delta::<STATE>((&pool, sizes), (strip, half), slots, &history, params.dither)
        } else if IS_DELTA && half == 1 {
            Peak::NONE
        } else {
            store::<STATE, RUNS>(&pool, sizes, strip, slots, &history, params.dither)
        }
    };
    peak.report(rows.status, row);
    second.is_some() && !is_second
}

/// Folds a delta rule's history into half of a strip. The whole block calls this.
///
/// # Safety
/// As for [`run`], with the strip and the slots in range.
#[inline(always)]
unsafe fn fold_delta<const STATE: u32>(
    (pool, sizes): (&Pool, &Sizes),
    (strip, half): (Strip, u32),
    slots: [u32; 2],
    &History { ref ring, count, .. }: &History,
    key: Key,
) -> Peak {
    let (dtype, staged) = (const { DType::of_state(STATE) }, Smem::<history::Staged>::whole());
    // SAFETY: the ring has these entries, and the launch has made room for a window.
    unsafe { staged.stage(ring, count, dtype, true) };
    sync::block();
    let (mut index, mut peak) = (2 * half, Peak::NONE);
    while index < warp::opaque(2 * half + 2) {
        let lane_rows =
            |slot| LaneRows::<{ delta::RUNS }>::new(pool, sizes, warp::opaque(slot), strip, dtype);
        // SAFETY: both slots have the slab.
        unsafe {
            let stored = lane_rows(slots[0]).load_slab(index);
            let slab = staged.fold(dtype, &stored, strip.own_row(sizes) + 2 * index, count);
            let dither = || Dither::new(key, pool.layer, slots[1]);
            tuned::store_slab(lane_rows(slots[1]), 2 * index, &slab, dither, &mut peak);
        }
        index += 1;
    }
    // A second target is staged in the same place.
    sync::block();
    peak
}

/// Folds a history in. With no entries it copies the bits, so that nothing is rounded again.
///
/// # Safety
/// As for [`run`], with the head and the slots in range.
#[inline(always)]
pub(super) unsafe fn store<const STATE: u32, const RUNS: usize>(
    pool: &Pool,
    sizes: &Sizes,
    strip: Strip,
    slots: [u32; 2],
    history: &History,
    key: Key,
) -> Peak {
    if history.count == 0 {
        let end = if RUNS > 0 { strip.end(sizes) } else { sizes.headdim };
        for row in strip.start..if slots[0] == slots[1] { 0 } else { end } {
            // SAFETY: the head, its rows and both slots are in range.
            unsafe {
                StoredRow::new(pool, slots[0], strip.head * sizes.headdim + row, sizes.dstate)
                    .copy_to(slots[1])
            };
        }
        Peak::NONE
    } else if RUNS == 0 {
        // SAFETY: the head and the slots are in range, and the history is that head's.
        unsafe {
            general::fold(
                pool,
                sizes,
                strip.head,
                slots,
                history,
                Dither::new(key, pool.layer, slots[1]),
            )
        }
    } else {
        // SAFETY: so is the strip, and a tuned kernel's pool is aligned and of its type.
        unsafe {
            tuned::fold::<RUNS>(
                (pool, sizes),
                const { DType::of_state(STATE) },
                (strip, 0..SLABS as u32),
                slots,
                history,
                key,
                |_, _| {},
            )
        }
    }
}
