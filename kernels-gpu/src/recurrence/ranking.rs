//! A batch's rows, the longest first. Persistent blocks that take them in rounds, every other one in reverse,
//! then end together. A whole warp uses this.

use super::schedule::Packing;
use crate::isa::thread::{self, WARP};
use crate::isa::warp;
use crate::tile::unrolled;

/// The most rows that can be sorted.
pub const MAX_SORTED_ROWS: u32 = LANE_ROWS as u32 * WARP;
const LANE_ROWS: usize = 4;

/// A byte for each of the lane's rows, which are a warp apart: where it comes in the order.
#[derive(Clone, Copy)]
pub(crate) struct Ranking(Option<u32>);

impl Ranking {
    /// The rows as they are.
    pub const UNSORTED: Self = Self(None);

    /// Sorts a batch of 1 to [`MAX_SORTED_ROWS`].
    #[inline(always)]
    pub fn sorted(packing: &Packing) -> Self {
        let keys: [u32; LANE_ROWS] = core::array::from_fn(|i| {
            let row = thread::lane() + WARP * i as u32;
            // SAFETY: the row is clamped to the batch.
            let [start, end] = unsafe { packing.bounds(row.min(packing.batch - 1)) };
            let len = (end.wrapping_sub(start) as u32).min(u32::MAX / MAX_SORTED_ROWS);
            // No two rows' are equal, and lanes past the batch come last.
            if row < packing.batch {
                len * MAX_SORTED_ROWS + (MAX_SORTED_ROWS - 1 - row)
            } else {
                0
            }
        });
        let mut places = 0;
        unrolled::<LANE_ROWS>(|i| {
            for lane in 0..packing.batch.saturating_sub(WARP * i as u32).min(WARP) {
                let theirs = warp::shuffle(keys[i], lane);
                unrolled::<LANE_ROWS>(|own| places += u32::from(theirs > keys[own]) << (8 * own));
            }
        });
        Self(Some(places))
    }

    /// The row at a place. The one that follows the batch stays there.
    #[inline(always)]
    pub fn row(self, packing: &Packing, place: u32) -> u32 {
        let Some(places) = self.0.filter(|_| place < packing.batch) else { return place };
        let (differences, mut row) = (places ^ (place * 0x0101_0101), 0);
        for i in 0..LANE_ROWS as u32 {
            row = if differences >> (8 * i) & 0xff == 0 { thread::lane() + WARP * i } else { row };
        }
        warp::max(row)
    }
}
