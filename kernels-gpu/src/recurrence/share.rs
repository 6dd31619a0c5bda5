//! What one warp takes, in the replays whose warps work alone.

use core::ops::Range;

use super::lanes::{LaneRows, SLABS, Strip};
use super::ring::Ring;
use super::step::{Form, OverSlots, Step};
use super::{codes, prefetch_rows};
use crate::abi::{Cursor, Cursors, DType, Recurrence};
use crate::isa::{memory, thread};

/// A strip of a row, or one slab of it.
pub struct Share {
    pub row: u32,
    pub strip: Strip,
    pub slabs: Range<u32>,
}

impl Share {
    /// Warps that a row has.
    #[inline(always)]
    pub fn count(step: &Step<impl OverSlots>) -> u32 {
        Strip::count(step.problem.sizes()) * if step.splits_strips { SLABS as u32 } else { 1 }
    }

    #[inline(always)]
    pub fn of(step: &Step<impl OverSlots>, warp: u32) -> Self {
        let (sizes, all) = (step.problem.sizes(), SLABS as u32);
        let (item, slabs) = if step.splits_strips {
            (warp / all, warp % all..warp % all + 1)
        } else {
            (warp, 0..all)
        };
        let strips = Strip::count(sizes);
        Self { row: item / strips, strip: Strip::nth(sizes, item % strips), slabs }
    }

    /// Asks L2 for what a strip will read of a slot.
    ///
    /// # Safety
    /// The slot and the strip must be in range, and aligned to 16 bytes.
    #[inline(always)]
    pub unsafe fn prefetch_slot<const RUNS: usize>(
        step: &Step<impl OverSlots>,
        (slot, dtype): (u32, DType),
        strip: Strip,
        entries: (Recurrence, DType),
    ) {
        let (pool, sizes) = (step.problem.pool(), step.problem.sizes());
        // SAFETY: the slot and the strip exist, and any cursor is clamped to the ring.
        unsafe {
            prefetch_rows(pool, sizes, slot, strip.head, strip.start..strip.end(sizes));
            if codes::is_scaled(dtype) {
                memory::prefetch(LaneRows::<RUNS>::new(pool, sizes, slot, strip, dtype).scales);
            }
            if step.form == Form::Replay && pool.pages.cursors == Cursors::Own {
                let Cursor { start, live, .. } = pool.pages.likely_cursor(slot);
                let ring = Ring::new(&pool.pages, slot, start, sizes, strip.head, entries);
                memory::prefetch(ring.step(thread::lane().min(live)));
                ring.prefetch::<RUNS>(live, strip.start);
            }
        }
    }
}
