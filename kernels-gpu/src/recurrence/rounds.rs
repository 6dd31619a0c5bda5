//! Which items a persistent block takes. A whole warp uses this.
//!
//! Blocks take them in rounds, the longest rows first and every other round in reverse, and so end together. A row
//! that is far longer than the rest is *lone*: its items' blocks take no other.

use super::schedule::Packing;
use crate::isa::thread::{self, WARP};
use crate::isa::warp;
use crate::tile::{reduce, unrolled};

/// The most rows that can be sorted.
pub const MAX_SORTED_ROWS: u32 = LANE_ROWS as u32 * WARP;
const LANE_ROWS: usize = 4;
/// Starting an item and storing its state take about as long as this many tokens.
const ITEM_TOKENS: f32 = 96.0;

/// How the items are shared out.
#[derive(Clone, Copy)]
pub(crate) struct Sharing {
    /// Items in each of the packing's `rows()`.
    pub in_row: u32,
    /// Blocks, or teams of them, that take an item in a round.
    pub takers: u32,
    /// Which of those is running.
    pub own: u32,
    /// Neighbouring takers that must get neighbouring items, in order: 1 or 2.
    pub together: u32,
}

impl Sharing {
    /// Among the grid's blocks, each on its own.
    #[inline(always)]
    pub fn by_block(in_row: u32) -> Self {
        Self { in_row, takers: thread::blocks(), own: thread::block(), together: 1 }
    }
}

/// One taker's way through the rounds.
pub(crate) struct Rounds {
    /// The first item of the round.
    first: u32,
    is_reversed: bool,
    /// If the rows are sorted, a byte for each of the lane's, which are a warp apart: where it comes in the order.
    places: Option<u32>,
    /// The lone rows' items.
    lone: u32,
}

impl Rounds {
    /// From a round on, with the rows as they are.
    #[inline(always)]
    pub fn unsorted(round: u32, sharing: Sharing) -> Self {
        Self { first: round * sharing.takers, is_reversed: round % 2 == 1, places: None, lone: 0 }
    }

    /// From the first round. If it `sorts`, the batch must have 1 to [`MAX_SORTED_ROWS`].
    #[inline(always)]
    pub fn new(packing: &Packing, sharing: Sharing, sorts: bool) -> Self {
        if !sorts {
            return Self::unsorted(0, sharing);
        }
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
        let lone = lone_items(keys, packing.batch, sharing);
        Self { places: Some(places), lone, ..Self::unsorted(0, sharing) }
    }

    /// The next item's row, and its index among that row's.
    #[inline(always)]
    pub fn next(&mut self, packing: &Packing, sharing: Sharing) -> Option<[u32; 2]> {
        let lone = if self.first == 0 { 0 } else { self.lone };
        let (own, takers) = (sharing.own.checked_sub(lone)?, sharing.takers - lone);
        let index = self.first
            + if self.is_reversed { (takers - 1 - own) ^ (sharing.together - 1) } else { own };
        (self.first, self.is_reversed) = (self.first + takers, !self.is_reversed);
        (index < packing.rows() * sharing.in_row)
            .then(|| [self.row(packing, index / sharing.in_row), index % sharing.in_row])
    }

    /// Leaves the later rounds to others.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.lone = u32::MAX;
    }

    /// The row at a place in the order. The one that follows the batch stays there.
    #[inline(always)]
    fn row(&self, packing: &Packing, place: u32) -> u32 {
        let Some(places) = self.places.filter(|_| place < packing.batch) else { return place };
        let (differences, mut row) = (places ^ (place * 0x0101_0101), 0);
        for i in 0..LANE_ROWS as u32 {
            row = if differences >> (8 * i) & 0xff == 0 { thread::lane() + WARP * i } else { row };
        }
        warp::max(row)
    }
}

/// A row is lone if its excess over the later ones' mean is more than its blocks would add to the others' share.
#[inline(always)]
fn lone_items(keys: [u32; LANE_ROWS], batch: u32, Sharing { in_row, takers, .. }: Sharing) -> u32 {
    let tokens = |key: u32| (key / MAX_SORTED_ROWS) as f32;
    let (mut rows, mut last_key) = (0, u32::MAX);
    while rows + 1 < batch && (rows + 1) * in_row < takers {
        let [a, b, c, d] = keys.map(|key| if key < last_key { key } else { 0 });
        last_key = warp::max(a.max(b).max(c.max(d)));
        let rest =
            reduce::warp_sum(tokens(a) + tokens(b) + tokens(c) + tokens(d)) - tokens(last_key);
        let [later_rows, own, all] =
            [batch - rows - 1, in_row, takers - rows * in_row].map(|count| count as f32);
        let excess = tokens(last_key) * later_rows - rest;
        if !warp::any(
            excess * all * (all - own) > (rest + ITEM_TOKENS * later_rows) * later_rows * own * own,
        ) {
            break;
        }
        rows += 1;
    }
    rows * in_row
}
