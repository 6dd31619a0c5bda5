//! What comes before a prefill that continues from slots with rings.

use super::commit::store;
use crate::abi::{Array, DType, Pool, Recurrence};
use crate::isa::sync;
use crate::recurrence::dither::Key;
use crate::recurrence::lanes::Strip;
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::schedule::{Packing, Row};
use crate::recurrence::{Sizes, warp_index};

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The prefill's rows.
    pub packing: Packing,
    /// Its states, which have rings.
    pub pool: Pool,
    /// `[heads]`, for Mamba2.
    pub a: Array<1>,
    /// The states' extents.
    pub sizes: Sizes,
    /// The type of the entries' B.
    pub entry_dtype: DType,
    /// Whose entries they are.
    pub recurrence: Recurrence,
}

/// Puts the whole state of each row that continues from a slot with a ring into its destination,
/// where the prefill that follows finds it and empties the ring. The grid has a warp for each head
/// of each row.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn run(params: &Params) {
    let Params { packing, pool, a, sizes, .. } = params;
    let (item, kind) = (warp_index(), (params.recurrence, params.entry_dtype));
    let (head, row) = (item % sizes.heads, item / sizes.heads);
    sync::grid_dependency_wait();
    if row < packing.batch
    // SAFETY: the row is in the batch.
        && let Row::Scan(sequence) = unsafe { Row::read(packing, pool, row) }
        && let Some(source) = sequence.source
    {
        // SAFETY: the schedule checked the slot, which has a ring.
        let cursor = unsafe { pool.pages.cursor(source) };
        let ring = Ring::new(&pool.pages, source, cursor.start, sizes, head, kind);
        // SAFETY: the cursor is inside that ring, and the head is a remainder.
        let history = unsafe { History::new(ring, cursor.live, a.float([head])) };
        // SAFETY: the schedule checked both slots.
        unsafe {
            store::<0, 0>(
                pool,
                sizes,
                Strip { head, start: 0 },
                [source, sequence.destination],
                &history,
                Key::NONE,
            )
        }
        .report(packing.status, row);
    }
}
