//! What comes before a prefill that continues from slots with rings.

use super::Problem;
use crate::ops::commit::store;
use crate::recurrence::dither::Key;
use crate::recurrence::lanes::Strip;
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::schedule::Row;
use crate::recurrence::warp_index;

/// Puts the whole state of each row that continues from a slot with a ring into its destination,
/// where the prefill that follows finds it and empties the ring. The grid has a warp for each head
/// of each row.
///
/// # Safety
/// The problem must be as its fields say, with rings of its type.
#[inline(always)]
pub unsafe fn before_prefill(problem: &Problem) {
    let (pool, sizes, item) = (&problem.pool, &problem.sizes, warp_index());
    let (head, row) = (item % sizes.heads, item / sizes.heads);
    if row < problem.packing.batch
    // SAFETY: the row is in the batch.
        && let Row::Scan(sequence) = unsafe { Row::read(&problem.packing, &problem.pool, row) }
        && let Some(source) = sequence.source
    {
        // SAFETY: the schedule checked the slot, which has a ring.
        let cursor = unsafe { pool.pages.cursor(source) };
        let ring = Ring::new(&pool.pages, source, cursor.start, sizes, head, problem.x.dtype);
        // SAFETY: the cursor is inside that ring, and the head is a remainder.
        let history = unsafe { History::new(ring, cursor.live, problem.a.float([head])) };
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
        .report(problem.packing.status, row);
    }
}
