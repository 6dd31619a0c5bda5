//! Moves a strip of one head's state between a slot and the carrier's registers. It comes through a
//! stage, so the carrier waits for global memory only for 8-bit scales, and leaves directly.

use super::notes::WriterOrder;
use super::{STRIP, WARP_ROWS};
use crate::abi::DType;
use crate::isa::tensor_map::{Swizzle, TensorMapSpec};
use crate::ops::ssd::Problem;
use crate::recurrence::accumulator::Rows;
use crate::tile::fragment::Seat;
use crate::tile::{ROW_BYTES, Smem, Tile};

/// A strip as it is stored, with a tile for each *line* of [`ROW_BYTES`] in its rows.
pub type Staged = [Tile<u8, { STRIP as usize }>; 0];

/// The map of a pool's states, by byte of a row, row, head and slot. A box is one tile of a strip, and
/// has zeros past the headdim.
pub fn map_spec(Problem { pool, sizes, .. }: &Problem) -> TensorMapSpec {
    let row_bytes = u64::from(sizes.dstate) * pool.states.dtype.size_bytes() as u64;
    TensorMapSpec {
        address: pool.states.address,
        element_bytes: 1,
        rank: 4,
        shape: [row_bytes, sizes.headdim.into(), sizes.heads.into(), pool.slots.into()],
        stride_bytes: [
            row_bytes,
            row_bytes * u64::from(sizes.headdim),
            pool.states.stride_bytes[0],
        ],
        box_shape: [ROW_BYTES, STRIP, 1, 1],
        swizzle: Swizzle::Bytes128,
    }
}

/// A thread's two rows of a strip.
#[inline(always)]
pub fn rows(
    problem: &Problem,
    WriterOrder { head, strip, .. }: WriterOrder,
    seat: Seat,
) -> Rows<'_, 8> {
    let headdim = problem.sizes.headdim;
    Rows {
        pool: &problem.pool,
        row: head * headdim + strip * STRIP + seat.row(0),
        seat,
        exist: strip * STRIP + seat.warp * WARP_ROWS < headdim,
    }
}

/// The bits of one of the thread's pairs.
#[inline(always)]
pub fn read(staged: Smem<Staged>, seat: Seat, pair: usize, dtype: DType) -> [u32; 2] {
    let (size, corner) = (dtype.size_bytes() as u32, Seat { warp: 0, lane: 0 });
    let byte = corner.column(pair) * size;
    let tile = staged.at(byte / ROW_BYTES).rows_from(corner.row(pair));
    let at = tile.element::<u32>(seat.row(0), byte % ROW_BYTES + seat.column(0) * size);
    match size {
        4 => at.offset(0).load(),
        2 => [at.load(), 0],
        _ => [at.offset::<u16>(0).load().into(), 0],
    }
}
