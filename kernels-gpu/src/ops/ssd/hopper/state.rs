//! Moves a strip of one head's state between a slot and the carrier's registers. It comes through a
//! stage, so the carrier waits for global memory only for 8-bit scales, and leaves directly.

use super::notes::WriterOrder;
use super::{STRIP, WARP_ROWS};
use crate::abi::{DType, Pool};
use crate::isa::tensor_map::{Swizzle, TensorMapSpec};
use crate::isa::{math, memory};
use crate::ops::ssd::Problem;
use crate::recurrence::codes::{self, RowScale};
use crate::recurrence::overflow::Peak;
use crate::tile::fragment::{self, Seat};
use crate::tile::global::{pack, unpack};
use crate::tile::{ROW_BYTES, Smem, Tile, reduce, unrolled};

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

/// A thread's two rows, of which it holds `STATE` values. The `unsafe` methods need their slot in
/// range, and the pool aligned to 8 bytes with a dstate of `2 * STATE`.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pool: &'a Pool,
    /// The first among all of a slot's. The second is 8 on.
    row: u32,
    seat: Seat,
    /// A warp past the headdim has zeros, and stores nothing.
    exist: bool,
}

/// Runs `body` for each of a thread's pairs, as straight code.
#[inline(always)]
pub fn each_pair<const STATE: usize>(mut body: impl FnMut(usize)) {
    unrolled::<16>(|sixteenth| {
        unrolled::<4>(|i| {
            if i < STATE / 32 {
                body(sixteenth * (STATE / 32) + i);
            }
        });
    });
}

#[allow(clippy::missing_safety_doc, reason = "the type's comment covers all its methods")]
impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn new(
        problem: &'a Problem,
        WriterOrder { head, strip, .. }: WriterOrder,
        seat: Seat,
    ) -> Self {
        let headdim = problem.sizes.headdim;
        Self {
            pool: &problem.pool,
            row: head * headdim + strip * STRIP + seat.row(0),
            seat,
            exist: strip * STRIP + seat.warp * WARP_ROWS < headdim,
        }
    }

    #[inline(always)]
    pub unsafe fn load<const STATE: usize>(
        self,
        state: &mut [f32; STATE],
        staged: Smem<Staged>,
        slot: u32,
    ) {
        // SAFETY: the slot is in range.
        unsafe {
            match self.pool.states.dtype {
                DType::F32 => self.load_as(state, staged, slot, DType::F32),
                DType::BF16 => self.load_as(state, staged, slot, DType::BF16),
                DType::F16 => self.load_as(state, staged, slot, DType::F16),
                DType::I8 => self.load_as(state, staged, slot, DType::I8),
                _ => self.load_as(state, staged, slot, DType::F8E4M3),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store<const STATE: usize>(self, state: &[f32; STATE], slot: u32) -> Peak {
        let mut peak = Peak::NONE;
        if self.exist && self.pool.states.dtype == DType::F16 {
            each_pair::<STATE>(|pair| peak.note(DType::F16, fragment::pair(state, pair)));
        }
        // SAFETY: the slot is in range, and only rows that exist are stored.
        unsafe {
            match self.pool.states.dtype {
                _ if !self.exist => {}
                DType::F32 => self.store_as(state, slot, DType::F32),
                DType::BF16 => self.store_as(state, slot, DType::BF16),
                DType::F16 => self.store_as(state, slot, DType::F16),
                DType::I8 => self.store_as(state, slot, DType::I8),
                _ => self.store_as(state, slot, DType::F8E4M3),
            }
        }
        if self.row == 0 && self.seat.lane == 0 {
            // SAFETY: the slot is in range.
            unsafe { self.pool.pages.note_replaced(slot) };
        }
        peak
    }

    /// The address of a pair. Its distance from the first is the same for every seat.
    #[inline(always)]
    fn address<const STATE: usize>(self, slot: u32, pair: usize, dtype: DType) -> u64 {
        let (dstate, corner) = (2 * STATE as u32, Seat { warp: 0, lane: 0 });
        let first = self.pool.states.at([slot, self.row * dstate + self.seat.column(0)]);
        first
            + u64::from(corner.row(pair) * dstate + corner.column(pair)) * dtype.size_bytes() as u64
    }

    #[inline(always)]
    fn scale(self, slot: u32, second: usize) -> u64 {
        self.pool.pages.scale(slot, self.row + 8 * second as u32)
    }

    #[inline(always)]
    unsafe fn load_as<const STATE: usize>(
        self,
        state: &mut [f32; STATE],
        staged: Smem<Staged>,
        slot: u32,
        dtype: DType,
    ) {
        let has_scales = codes::is_scaled(dtype) && self.exist;
        // SAFETY: only the scales of rows that exist are read.
        let scales: [f32; 2] =
            [0, 1].map(|second| unsafe { memory::load_if(has_scales, self.scale(slot, second)) });
        let (size, corner) = (dtype.size_bytes() as u32, Seat { warp: 0, lane: 0 });
        each_pair::<STATE>(|pair| {
            let byte = corner.column(pair) * size;
            let tile = staged.at(byte / ROW_BYTES).rows_from(corner.row(pair));
            let at = tile
                .element::<u32>(self.seat.row(0), byte % ROW_BYTES + self.seat.column(0) * size);
            let values = match size {
                4 => at.offset(0).load(),
                2 => unpack(dtype, at.load()),
                _ => {
                    let [first, second, ..] =
                        codes::decode_four(dtype, at.offset::<u16>(0).load().into());
                    [first * scales[pair % 2], second * scales[pair % 2]]
                }
            };
            fragment::set_pair(state, pair, values);
        });
    }

    #[inline(always)]
    unsafe fn store_as<const STATE: usize>(self, state: &[f32; STATE], slot: u32, dtype: DType) {
        let mut factors = [1.0; 2];
        if codes::is_scaled(dtype) {
            let mut amax = [0.0; 2];
            each_pair::<STATE>(|pair| {
                let [first, second] = fragment::pair(state, pair);
                amax[pair % 2] =
                    math::max_nan(amax[pair % 2], math::max_nan(first.abs(), second.abs()));
            });
            unrolled::<2>(|second| {
                let scale = RowScale::new(dtype, reduce::group_amax(amax[second], 4));
                factors[second] = scale.factor;
                // SAFETY: the slot and the row exist. Its four lanes write the same scale.
                unsafe { memory::store(self.scale(slot, second), scale.stored) };
            });
        }
        each_pair::<STATE>(|pair| {
            let (address, values @ [first, second]) =
                (self.address::<STATE>(slot, pair, dtype), fragment::pair(state, pair));
            let scaled = [first * factors[pair % 2], second * factors[pair % 2], 0.0, 0.0];
            // SAFETY: the pair is inside a row that exists, and aligned.
            unsafe {
                match dtype.size_bytes() {
                    4 => memory::store(address, values),
                    2 => memory::store(address, pack(dtype, values)),
                    _ => memory::store(address, codes::encode_four(dtype, scaled) as u16),
                }
            }
        });
    }
}
