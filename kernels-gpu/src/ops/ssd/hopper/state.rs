//! Moves one head's state between a slot and the scanner's registers.

use super::{DSTATE, HEADDIM};
use crate::abi::{DType, Pool};
use crate::isa::memory;
use crate::tile::fragment::{self, Seat};
use crate::tile::global::{pack, unpack};

/// A thread's share of S.
pub type State = [f32; DSTATE as usize / 2];

const PAIRS: usize = DSTATE as usize / 4;

/// The address of the thread's first pair.
#[inline(always)]
fn origin(pool: &Pool, slot: u32, head: u32, seat: Seat) -> u64 {
    pool.states.at([slot, (head * HEADDIM + seat.row(0)) * DSTATE + seat.column(0)])
}

/// How far a pair is from the thread's first, which is the same for every seat.
#[inline(always)]
fn offset_bytes(pair: usize, dtype: DType) -> u64 {
    let seat = Seat { warp: 0, lane: 0 };
    u64::from(seat.row(pair) * DSTATE + seat.column(pair)) * dtype.size_bytes() as u64
}

/// # Safety
/// The pool must be aligned to 8 bytes, with `slot` and `head` in range.
#[inline(always)]
pub unsafe fn load(state: &mut State, pool: &Pool, slot: u32, head: u32, seat: Seat) {
    let origin = origin(pool, slot, head, seat);
    // SAFETY: the caller's promise.
    unsafe {
        match pool.states.dtype {
            DType::F32 => load_as(state, origin, DType::F32),
            DType::BF16 => load_as(state, origin, DType::BF16),
            _ => load_as(state, origin, DType::F16),
        }
    }
}

/// # Safety
/// As for [`load`].
#[inline(always)]
pub unsafe fn store(state: &State, pool: &Pool, slot: u32, head: u32, seat: Seat) {
    let origin = origin(pool, slot, head, seat);
    // SAFETY: the caller's promise.
    unsafe {
        match pool.states.dtype {
            DType::F32 => store_as(state, origin, DType::F32),
            DType::BF16 => store_as(state, origin, DType::BF16),
            _ => store_as(state, origin, DType::F16),
        }
    }
}

/// # Safety
/// `origin` must be this thread's, in a state of `dtype`.
#[inline(always)]
unsafe fn load_as(state: &mut State, origin: u64, dtype: DType) {
    for pair in 0..PAIRS {
        let address = origin + offset_bytes(pair, dtype);
        // SAFETY: the caller's promise.
        let values = unsafe {
            match dtype {
                DType::F32 => memory::load(address),
                _ => unpack(dtype, memory::load(address)),
            }
        };
        fragment::set_pair(state, pair, values);
    }
}

/// # Safety
/// As for [`load_as`].
#[inline(always)]
unsafe fn store_as(state: &State, origin: u64, dtype: DType) {
    for pair in 0..PAIRS {
        let (address, values) = (origin + offset_bytes(pair, dtype), fragment::pair(state, pair));
        // SAFETY: the caller's promise.
        unsafe {
            match dtype {
                DType::F32 => memory::store(address, values),
                _ => memory::store(address, pack(dtype, values)),
            }
        }
    }
}
