//! A chunk's tokens in shared memory, as swizzled tiles with a row for each.

use crate::isa::element::Bf16;
use crate::recurrence::conveyor::CHUNK;
use crate::tile::matrix::{Matrix, TOKENS as ROWS};
use crate::tile::{Smem, Tile, shared_layout};

/// Tiles side by side in a head.
pub const PANELS: usize = 2;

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
