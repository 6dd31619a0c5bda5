//! Moves rows of a state between a slot and the accumulator of a product, as the prefills keep them.

use super::codes::{self, RowScale};
use super::overflow::Peak;
use crate::abi::{DType, Pool};
use crate::isa::{math, memory};
use crate::tile::fragment::{self, Seat};
use crate::tile::global::{pack, unpack};
use crate::tile::{reduce, unrolled};

/// A thread's two rows, of which it holds `STATE` values. The `unsafe` methods need their slot in
/// range, and the pool aligned to 8 bytes with a dstate of `2 * STATE`.
#[derive(Clone, Copy)]
pub struct Rows<'a, const APART: u32> {
    pub pool: &'a Pool,
    /// The first among all of a slot's. The second is `APART` on.
    pub row: u32,
    pub seat: Seat,
    /// A warp past the headdim has zeros, and stores nothing.
    pub exist: bool,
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

/// Multiplies all of a thread's values.
#[inline(always)]
pub fn scale<const STATE: usize>(state: &mut [f32; STATE], factor: f32) {
    each_pair::<STATE>(|pair| {
        state[2 * pair] *= factor;
        state[2 * pair + 1] *= factor;
    });
}

#[allow(clippy::missing_safety_doc, reason = "the type's comment covers all its methods")]
impl<const APART: u32> Rows<'_, APART> {
    #[inline(always)]
    pub unsafe fn load<const STATE: usize>(self, state: &mut [f32; STATE], slot: u32) {
        // SAFETY: the slot is in range, and each pair is inside one of its rows and aligned.
        unsafe {
            self.load_by(state, slot, |pair, dtype| {
                let address = self.address::<STATE>(slot, pair, dtype);
                match dtype.size_bytes() {
                    4 => memory::load(address),
                    size => [memory::load_narrow(address, 2 * size as u32), 0],
                }
            })
        }
    }

    /// As [`Self::load`], where `read` gives a pair's bits.
    #[inline(always)]
    pub unsafe fn load_by<const STATE: usize>(
        self,
        state: &mut [f32; STATE],
        slot: u32,
        read: impl Fn(usize, DType) -> [u32; 2] + Copy,
    ) {
        // SAFETY: the slot is in range.
        unsafe {
            match self.pool.states.dtype {
                DType::F32 => self.load_as(state, read, slot, DType::F32),
                DType::BF16 => self.load_as(state, read, slot, DType::BF16),
                DType::F16 => self.load_as(state, read, slot, DType::F16),
                DType::I8 => self.load_as(state, read, slot, DType::I8),
                _ => self.load_as(state, read, slot, DType::F8E4M3),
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
        peak
    }

    /// Goes with a store to one of the pool's own slots.
    #[inline(always)]
    pub unsafe fn note_replaced(self, slot: u32) {
        if self.row == 0 && self.seat.lane == 0 {
            // SAFETY: the slot is in range.
            unsafe { self.pool.pages.note_replaced(slot) };
        }
    }

    /// The address of a pair. Its distance from the first is the same for every seat.
    #[inline(always)]
    fn address<const STATE: usize>(self, slot: u32, pair: usize, dtype: DType) -> u64 {
        let (dstate, corner) = (2 * STATE as u32, Seat { warp: 0, lane: 0 });
        let first = self.pool.states.at([slot, self.row * dstate + self.seat.column(0)]);
        first
            + u64::from(APART * (pair as u32 % 2) * dstate + corner.column(pair))
                * dtype.size_bytes() as u64
    }

    #[inline(always)]
    fn scale(self, slot: u32, second: usize) -> u64 {
        self.pool.pages.scale(slot, self.row + APART * second as u32)
    }

    #[inline(always)]
    unsafe fn load_as<const STATE: usize>(
        self,
        state: &mut [f32; STATE],
        read: impl Fn(usize, DType) -> [u32; 2],
        slot: u32,
        dtype: DType,
    ) {
        let has_scales = codes::is_scaled(dtype) && self.exist;
        // SAFETY: only the scales of rows that exist are read.
        let scales: [f32; 2] =
            [0, 1].map(|second| unsafe { memory::load_if(has_scales, self.scale(slot, second)) });
        each_pair::<STATE>(|pair| {
            let bits = read(pair, dtype);
            let values = match dtype.size_bytes() {
                4 => bits.map(f32::from_bits),
                2 => unpack(dtype, bits[0]),
                _ => {
                    let [first, second, ..] = codes::decode_four(dtype, bits[0]);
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
