//! Some rows of one head's state, which a general kernel's block holds in shared memory as f32.

use core::iter::StepBy;
use core::ops::Range;

use super::Sizes;
use super::dither::Dither;
use super::fold::general::FoldedRow;
use super::overflow::Peak;
use super::ring::History;
use super::row::StoredRow;
use crate::abi::Pool;
use crate::isa::thread::{self, WARP};
use crate::tile::Smem;

/// The most rows that a block holds: one for each lane.
pub const MAX_ROWS: u32 = WARP;

/// The shared memory that each row takes. They lie an odd distance apart, for the banks' sake.
pub fn row_bytes(dstate: u32) -> usize {
    (dstate as usize | 1) * size_of::<f32>()
}

/// The rows of a block of `WARPS` warps. Each warp loads and stores every `WARPS`-th.
#[derive(Clone, Copy)]
pub(crate) struct Held<'a, const WARPS: u32> {
    pool: &'a Pool,
    sizes: &'a Sizes,
    values: Smem<[f32; 0]>,
    /// The row of the batch.
    pub batch_row: u32,
    pub head: u32,
    /// The first row's index in the head.
    pub first: u32,
    pub rows: u32,
}

impl<'a, const WARPS: u32> Held<'a, WARPS> {
    /// The running block's, in a grid that goes through each head of each row of a batch `rows_per_block`
    /// at a time.
    ///
    /// # Safety
    /// The pool must have states of these sizes.
    #[inline(always)]
    pub unsafe fn of_block(
        pool: &'a Pool,
        sizes: &'a Sizes,
        rows_per_block: u32,
        values: Smem<[f32; 0]>,
    ) -> Self {
        let blocks = sizes.headdim.div_ceil(rows_per_block);
        let (item, first) = (thread::block() / blocks, thread::block() % blocks * rows_per_block);
        let rows = rows_per_block.min(sizes.headdim - first);
        Self {
            pool,
            sizes,
            values,
            batch_row: item / sizes.heads,
            head: item % sizes.heads,
            first,
            rows,
        }
    }

    #[inline(always)]
    pub fn element(&self, row: u32, column: u32) -> Smem<f32> {
        self.values.at(row * (self.sizes.dstate | 1) + column)
    }

    /// Whether there is a row for this lane.
    #[inline(always)]
    pub fn has_row(&self) -> bool {
        thread::lane() < self.rows
    }

    /// The index of this lane's row in an array of `[tokens, heads, headdim]`.
    #[inline(always)]
    pub fn index(&self, token: u32) -> [u32; 3] {
        [token, self.head, self.first + thread::lane()]
    }

    #[inline(always)]
    fn own_rows(&self) -> StepBy<Range<u32>> {
        (thread::index() / WARP..self.rows).step_by(WARPS as usize)
    }

    /// # Safety
    /// The slot must be in range.
    #[inline(always)]
    unsafe fn stored(&self, slot: u32, row: u32) -> StoredRow<'a> {
        let row = self.head * self.sizes.headdim + self.first + row;
        // SAFETY: the slot is in range, and the row is one of the block's.
        unsafe { StoredRow::new(self.pool, slot, row, self.sizes.dstate) }
    }

    #[inline(always)]
    fn fill(&self, row: u32, value: impl Fn(u32) -> f32) {
        for column in (thread::lane()..self.sizes.dstate).step_by(WARP as usize) {
            self.element(row, column).store(value(column));
        }
    }

    /// Loads the rows from a slot, or zeroes them.
    ///
    /// # Safety
    /// The slot must be in range.
    #[inline(always)]
    pub unsafe fn load(&self, source: Option<u32>) {
        for row in self.own_rows() {
            // SAFETY: the slot is in range.
            let stored = source.map(|slot| unsafe { self.stored(slot, row) });
            self.fill(row, |column| stored.map_or(0.0, |stored| stored.get(column)));
        }
    }

    /// Loads the rows with a history folded in.
    ///
    /// # Safety
    /// The slot must be in range, and the history this head's.
    #[inline(always)]
    pub unsafe fn load_folded(&self, slot: u32, history: &History) {
        for row in self.own_rows() {
            // SAFETY: the slot and the row are in range, and `fill` asks only for a row's columns.
            unsafe {
                let folded = FoldedRow::new(self.stored(slot, row), history, self.first + row);
                self.fill(row, |column| folded.get(column));
            }
        }
    }

    /// Stores the rows.
    ///
    /// # Safety
    /// The slot must be in range.
    #[inline(always)]
    pub unsafe fn store(&self, slot: u32, dither: Dither) -> Peak {
        let mut peak = Peak::NONE;
        for row in self.own_rows() {
            let value = |column| self.element(row, column).load();
            // SAFETY: the slot is in range.
            unsafe { self.stored(slot, row) }.set(dither, &mut peak, value);
        }
        peak
    }

    /// Stores the rows as a prefill does, which empties the slot's ring.
    ///
    /// # Safety
    /// The slot must be in range.
    #[inline(always)]
    pub unsafe fn replace(&self, slot: u32) -> Peak {
        // SAFETY: the slot is in range.
        unsafe {
            if self.head == 0 && self.first == 0 && thread::index() == 0 {
                self.pool.pages.note_replaced(slot);
            }
            self.store(slot, Dither::NONE)
        }
    }
}
