//! Sixteen tokens in shared memory, as swizzled tiles side by side with a row for each.

use core::ops::Range;

use super::fragment::Fragment;
use super::ragged::COLUMNS;
use super::square::{BY_TOKEN, column, row};
use super::{Smem, Tile, unrolled};
use crate::abi::Array;
use crate::isa::target::{self, Target};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};

/// Tokens in one.
pub const TOKENS: usize = 16;

/// Values of 16 bits. A *step* is 16 of its columns.
#[derive(Clone, Copy)]
pub struct Matrix {
    first: Smem<Tile<u16, TOKENS>>,
    panel_bytes: u32,
}

impl Matrix {
    /// The one that starts at a row of some tiles.
    #[inline(always)]
    pub fn of<E, const HEIGHT: usize, const PANELS: usize>(
        panels: Smem<[Tile<E, HEIGHT>; PANELS]>,
        row: u32,
    ) -> Self {
        let first = panels.at(0).rows_from(row).offset(0);
        Self { first, panel_bytes: size_of::<Tile<E, HEIGHT>>() as u32 }
    }

    /// One of its tiles.
    #[inline(always)]
    pub fn panel(self, panel: u32) -> Smem<Tile<u16, TOKENS>> {
        self.first.offset(panel * self.panel_bytes)
    }

    /// The `T` that starts at a column, within its eight.
    #[inline(always)]
    pub fn at<T>(self, token: u32, column: u32) -> Smem<T> {
        self.panel(column / COLUMNS).element(token, column % COLUMNS * 2)
    }

    /// An even column and the next, for each of the lane's four tokens in a transposed [`Square`](super::square::Square).
    #[inline(always)]
    pub fn pairs(self, first: u32) -> [u32; 4] {
        BY_TOKEN.map(|i| self.at(column(i), first).load())
    }

    /// What a lane gives to a load or a store of a step's four quarters, down and then across or the reverse.
    #[inline(always)]
    fn quarters(self, step: u32, is_across_first: bool) -> u32 {
        let (lane, steps) = (thread::lane(), COLUMNS / 16);
        let (down, across) =
            if is_across_first { (lane / 16, lane / 8 % 2) } else { (lane / 8 % 2, lane / 16) };
        self.panel(step / steps)
            .element::<u32>(8 * down + lane % 8, 32 * (step % steps) + 16 * across)
            .address()
    }

    /// A step, for the left of a product.
    #[inline(always)]
    pub fn left(self, step: u32) -> Fragment {
        warp::load_matrices(self.quarters(step, false))
    }

    /// The same, in the registers that the right of a product needs. Moving them there would cost more than the load.
    #[inline(always)]
    pub fn right(self, step: u32) -> Fragment {
        let [a, c, b, d] = warp::load_matrices(self.quarters(step, true));
        [a, b, c, d]
    }

    /// A step's transpose, for the right of a product.
    #[inline(always)]
    pub fn transposed(self, step: u32) -> Fragment {
        let [a, c, b, d] = warp::load_matrices_transposed(self.quarters(step, false));
        [a, b, c, d]
    }

    /// The inverse of [`Self::left`].
    #[inline(always)]
    pub fn store(self, step: u32, fragment: Fragment) {
        if target::has(Target::Sm90) {
            warp::store_matrices(self.quarters(step, false), fragment);
        } else {
            unrolled::<4>(|i| self.at(row(2 * i), 16 * step + column(2 * i)).store(fragment[i]));
        }
    }

    /// Starts copying some tokens of a head, from a column on, with zeros after those tokens and from `width`.
    /// A whole warp calls this.
    ///
    /// # Safety
    /// The array must have those tokens and that head, in dense rows of `width` that are aligned to 16 bytes.
    #[inline(always)]
    pub unsafe fn copy<const PANELS: usize>(
        self,
        from: &Array<3>,
        tokens: Range<u32>,
        [head, first_column, width]: [u32; 3],
    ) {
        const LANES: u32 = COLUMNS / 8;
        let (first, column) = (thread::lane() / LANES, thread::lane() % LANES * 8);
        let origin =
            from.at([tokens.start + first, head, 0]) + u64::from(2 * (first_column + column));
        unrolled::<{ TOKENS / (WARP / LANES) as usize }>(|turn| {
            let later = turn as u32 * (WARP / LANES);
            unrolled::<PANELS>(|panel| {
                let further = panel as u32 * COLUMNS;
                let exists = first + later < tokens.end - tokens.start
                    && first_column + further + column < width;
                let to = self.panel(panel as u32).element::<u32>(first + later, 2 * column);
                let from =
                    origin + u64::from(later) * from.stride_bytes[0] + u64::from(2 * further);
                // SAFETY: only eight columns that exist are read, and they are aligned.
                unsafe { memory::copy_piece_or_zeros(exists, to.address(), from) };
            });
        });
    }
}
