//! The tile layout that TMA, `wgmma` and the matrix loads and stores agree on.

use core::marker::PhantomData;

use super::Smem;
use super::fragment::{Fragment, Seat};
use crate::isa::warp;
use crate::isa::wgmma::Descriptor;

/// Bytes in a row of a [`Tile`].
pub const ROW_BYTES: u32 = 128;
const PIECE_BYTES: u32 = 16;
/// One product consumes this much of each row.
const STEP_BYTES: u32 = 32;

/// `ROWS` rows of 128 bytes of `E`. The 16-byte piece `p` of row `r` lies at piece `p ^ (r % 8)`.
#[repr(C, align(1024))]
pub struct Tile<E, const ROWS: usize>([[u8; ROW_BYTES as usize]; ROWS], PhantomData<E>);

#[inline(always)]
fn piece_offset(row: u32, piece: u32) -> u32 {
    row * ROW_BYTES + (piece ^ (row % 8)) * PIECE_BYTES
}

impl<E, const ROWS: usize> Smem<Tile<E, ROWS>> {
    /// The operand whose K runs along the rows, at its `step`-th 32 bytes.
    #[inline(always)]
    pub fn k_major(self, step: u32) -> Descriptor<E> {
        Descriptor::new(self.address(), 0).advance(step * STEP_BYTES)
    }

    /// The `T` that starts at `byte` of a row, within one piece.
    #[inline(always)]
    pub fn element<T>(self, row: u32, byte: u32) -> Smem<T> {
        self.offset(piece_offset(row, byte / PIECE_BYTES) + byte % PIECE_BYTES)
    }

    /// The tile that starts at `row`, a multiple of 8.
    #[inline(always)]
    pub fn rows_from(self, row: u32) -> Self {
        self.offset(row * ROW_BYTES)
    }

    /// Loads a 64-row matrix's 16-bit columns `16 * step..`.
    #[inline(always)]
    pub fn load_fragment(self, seat: Seat, step: u32) -> Fragment {
        warp::load_matrices(self.fragment_address(seat, step))
    }

    /// The inverse of [`Self::load_fragment`].
    #[inline(always)]
    pub fn store_fragment(self, seat: Seat, step: u32, fragment: Fragment) {
        warp::store_matrices(self.fragment_address(seat, step), fragment);
    }

    #[inline(always)]
    fn fragment_address(self, seat: Seat, step: u32) -> u32 {
        self.address() + piece_offset(16 * seat.warp + seat.lane % 16, 2 * step + seat.lane / 16)
    }

    /// Loads columns `8 * group..` of 64 rows, as the B operands of four [`warp::mma_m16n8k16`]s.
    #[inline(always)]
    pub fn load_columns(self, seat: Seat, group: u32) -> [u32; 8] {
        let [[a, b, c, d], [e, f, g, h]] = [0, 32].map(|first| {
            warp::load_matrices_transposed(self.address() + piece_offset(first + seat.lane, group))
        });
        [a, b, c, d, e, f, g, h]
    }

    /// Loads columns `16 * step..` of the tile's transpose.
    #[inline(always)]
    pub fn load_transposed(self, seat: Seat, step: u32) -> Fragment {
        let (row, piece) = (seat.lane / 16 * 8 + seat.lane % 8, 2 * seat.warp + seat.lane / 8 % 2);
        warp::load_matrices_transposed(
            self.address() + piece_offset(row, piece) + step * 16 * ROW_BYTES,
        )
    }
}

/// Tiles side by side, as one matrix with longer rows.
impl<E, const ROWS: usize, const PANELS: usize> Smem<[Tile<E, ROWS>; PANELS]> {
    const PANEL_BYTES: u32 = size_of::<Tile<E, ROWS>>() as u32;

    /// The operand whose K runs along the rows, at its `step`-th 32 bytes.
    #[inline(always)]
    pub fn k_major(self, step: u32) -> Descriptor<E> {
        let steps = ROW_BYTES / STEP_BYTES;
        self.at(0).k_major(step % steps).advance(step / steps * Self::PANEL_BYTES)
    }

    /// The 16-bit operand whose K runs down the columns, at rows `16 * step..`.
    #[inline(always)]
    pub fn n_major(self, step: u32) -> Descriptor<E> {
        Descriptor::new(self.address(), Self::PANEL_BYTES).advance(step * 16 * ROW_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_rows_of_one_piece_cover_all_banks() {
        for piece in 0..8 {
            let banks = (8..16).map(|row| 1u32 << (piece_offset(row, piece) % 128 / 16));
            assert_eq!(banks.sum::<u32>(), 0xff);
        }
    }

    #[test]
    fn a_rows_pieces_stay_in_the_row() {
        for row in 0..64 {
            let pieces = (0..8).map(|piece| 1u32 << (piece_offset(row, piece) / 16 - 8 * row));
            assert_eq!(pieces.sum::<u32>(), 0xff);
        }
    }
}
