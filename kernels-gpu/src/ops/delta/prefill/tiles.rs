//! A chunk's tokens in shared memory, as swizzled tiles with a row for each.

use super::CHUNK;
use super::square::{column, row};
use crate::isa::target::{self, Target};
use crate::isa::wgmma::Bf16;
use crate::isa::{thread, warp};
use crate::tile::fragment::Fragment;
use crate::tile::ragged::COLUMNS;
use crate::tile::{Smem, Tile, shared_layout, unrolled};

/// Tiles side by side in a head.
pub const PANELS: usize = 2;
const ROWS: usize = CHUNK as usize;

shared_layout! {
    /// Each holds 16-bit values.
    pub(super) struct Tiles {
        /// The keys and then the queries, which one product takes. GDN's stay as they came.
        readers: [Tile<Bf16, { 2 * ROWS }>; PANELS],
        v: [Tile<Bf16, ROWS>; PANELS],
        /// KDA's gates, and then W.
        w: [Tile<Bf16, ROWS>; PANELS],
    }
}

impl Smem<Tiles> {
    #[inline(always)]
    pub(super) fn keys(self) -> Matrix {
        Matrix::of(self.readers(), 0)
    }

    #[inline(always)]
    pub(super) fn queries(self) -> Matrix {
        Matrix::of(self.readers(), CHUNK)
    }

    #[inline(always)]
    pub(super) fn values(self) -> Matrix {
        Matrix::of(self.v(), 0)
    }

    #[inline(always)]
    pub(super) fn updates(self) -> Matrix {
        Matrix::of(self.w(), 0)
    }
}

/// 16 tokens by 128 columns. A *step* is 16 of those columns.
#[derive(Clone, Copy)]
pub struct Matrix {
    first: Smem<Tile<Bf16, ROWS>>,
    panel_bytes: u32,
}

impl Matrix {
    #[inline(always)]
    fn of<const HEIGHT: usize>(panels: Smem<[Tile<Bf16, HEIGHT>; PANELS]>, row: u32) -> Self {
        let first = panels.at(0).rows_from(row).offset(0);
        Self { first, panel_bytes: size_of::<Tile<Bf16, HEIGHT>>() as u32 }
    }

    #[inline(always)]
    pub fn panel(self, panel: u32) -> Smem<Tile<Bf16, ROWS>> {
        self.first.offset(panel * self.panel_bytes)
    }

    /// The `T` that starts at a column, within its eight.
    #[inline(always)]
    pub fn at<T>(self, token: u32, column: u32) -> Smem<T> {
        self.panel(column / COLUMNS).element(token, column % COLUMNS * 2)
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

    #[inline(always)]
    pub fn store(self, step: u32, fragment: Fragment) {
        if target::has(Target::Sm90) {
            warp::store_matrices(self.quarters(step, false), fragment);
        } else {
            unrolled::<4>(|i| self.at(row(2 * i), 16 * step + column(2 * i)).store(fragment[i]));
        }
    }
}
