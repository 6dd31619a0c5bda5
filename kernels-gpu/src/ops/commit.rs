//! Folds rings or records into states, for all layers in one launch. A warp takes one head, or in the
//! tuned kernels one strip, of one row of one layer. [`settle`](crate::recurrence::moves::settle) must follow.

use crate::abi::{Array, DType, Pool};
use crate::isa::{sync, thread, warp};
use crate::recurrence::dither::{Dither, Key};
use crate::recurrence::fold::{general, tuned};
use crate::recurrence::lanes::{LaneRows, SLABS, Strip};
use crate::recurrence::moves::{Move, Rows};
use crate::recurrence::overflow::Peak;
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::row::StoredRow;
use crate::recurrence::{Sizes, warp_index};

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The rows.
    pub rows: Rows,
    /// `[layers]`: the address of each layer's states.
    pub layers: Array<1>,
    /// `[layers, heads]`.
    pub a: Array<2>,
    /// How stores round.
    pub dither: Key,
    /// The states' extents.
    pub sizes: Sizes,
    /// The type of the entries' x and B.
    pub entry_dtype: DType,
}

/// The kernel: tuned for the state type whose discriminant is `STATE` and a dstate of `32 * RUNS`,
/// or general if that is 0. The grid has a warp for
/// each strip or head of each row of each layer.
///
/// # Safety
/// The parameter must be as its fields say, and as the tuned fold needs if that is used.
#[inline(always)]
pub unsafe fn run<const STATE: u32, const RUNS: usize>(params: &Params) {
    let (Params { rows, sizes, .. }, item) = (params, warp_index());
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
        return;
    }
    // SAFETY: the caller's promise; `read` checks the rest.
    unsafe {
        let states = Array { address: params.layers.integer([layer]) as u64, ..rows.pool.states };
        let pool = Pool { states, pages: rows.pool.pages.skip_layers(layer), layer, ..rows.pool };
        let a = params.a.fetch_if(true, [layer, head]);
        let Ok(found @ Move { source, page, cursor, last, .. }) = rows.read(layer, row) else {
            return;
        };
        if RUNS > 0 && last.count > 0 {
            let dtype = const { DType::of_state(STATE) };
            let lane_rows = LaneRows::<RUNS>::new(&pool, sizes, source, strip, dtype);
            for slab in 0..LaneRows::<RUNS>::slabs_at_once(dtype) {
                lane_rows.prefetch_slab(slab as u32);
            }
        }
        let ring =
            Ring::new(&rows.entries(layer), page, cursor.start, sizes, head, params.entry_dtype);
        if RUNS > 0 {
            ring.prefetch::<RUNS>(last.count, strip.start);
        }
        // The fold needs nearly every register, so each target is kept in a lane of its own.
        let mut targets = found.targets();
        let (first, second) = (targets.next().unwrap_or(last), targets.next());
        let own = if thread::lane() == 0 { first } else { second.unwrap_or(first) };
        let (a, mut left, mut lane) = (a.get(), 1 + u32::from(second.is_some()), 0);
        while left > 0 {
            let [slot, count] = [own.slot, own.count].map(|value| warp::shuffle(value, lane));
            let history = History::new(ring, count, a);
            store::<STATE, RUNS>(&pool, sizes, strip, [source, slot], &history, params.dither)
                .report(rows.status, row);
            (lane, left) = (1, left - 1);
        }
    }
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
    // SAFETY: the caller's promise.
    unsafe {
        if history.count == 0 {
            let end = if RUNS > 0 { strip.end(sizes) } else { sizes.headdim };
            for row in strip.start..if slots[0] == slots[1] { 0 } else { end } {
                StoredRow::new(pool, slots[0], strip.head * sizes.headdim + row, sizes.dstate)
                    .copy_to(slots[1]);
            }
            Peak::NONE
        } else if RUNS == 0 {
            general::fold(
                pool,
                sizes,
                strip.head,
                slots,
                history,
                Dither::new(key, pool.layer, slots[1]),
            )
        } else {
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
