//! How a warp's lanes share a *strip*, 64 rows of one head, for `mma`, straight from global memory.
//!
//! The order of a product's rows and of its sum is free, so it is chosen to make loads wide. With
//! `quad = lane / 4` and `seat = lane % 4`:
//!
//! - the lane's rows are `8 * quad..8 * quad + 8`, two for each of four *slabs* of 16;
//! - its columns are `RUNS = dstate / 32` *runs* of eight, at [`half_start`].
//!
//! Quads past the headdim repeat its last rows, and store the same values again.

use super::{LANE_ROWS, STRIP};
use crate::abi::{DType, Pool};
use crate::isa::{math, memory, thread};
use crate::ops::ssd::Sizes;
use crate::ops::state::codes;
use crate::tile::global::{pack_eight, unpack_eight};
use crate::tile::unrolled;

/// Slabs in a strip.
pub const SLABS: usize = 4;

/// One run of a row as it is stored. Only as many words as the type needs are used.
pub type Stored = [u32; 8];

/// The lane's two rows of a slab.
#[derive(Clone, Copy)]
pub struct StoredSlab<const RUNS: usize> {
    pub rows: [[Stored; RUNS]; 2],
    pub scales: [f32; 2],
}

impl<const RUNS: usize> StoredSlab<RUNS> {
    pub const EMPTY: Self = Self { rows: [[[0; 8]; RUNS]; 2], scales: [1.0; 2] };
}

#[inline(always)]
pub fn quad() -> u32 {
    thread::lane() / 4
}

#[inline(always)]
pub fn seat() -> u32 {
    thread::lane() % 4
}

/// The first column of a half of a run of the lanes in `seat`. A quad's 16-byte accesses to a state
/// are adjacent, or L2's requests would be the limit: so an f32 run's halves lie apart, and 8-bit runs
/// come in pairs.
#[inline(always)]
pub fn half_start(dtype: DType, run: usize, half: u32, seat: u32) -> u32 {
    let (own, piece) = (8 * run as u32 + 4 * half, 16 / dtype.size_bytes() as u32);
    (4 * (own / piece) + seat) * piece + own % piece
}

/// The first column of a run.
#[inline(always)]
pub fn run_start(dtype: DType, run: usize, seat: u32) -> u32 {
    half_start(dtype, run, 0, seat)
}

/// From the first half of a run of f32 to its second.
const F32_HALF_BYTES: u64 = 64;

/// One strip of one head.
#[derive(Clone, Copy)]
pub struct Strip {
    pub head: u32,
    /// Its first row in the head.
    pub start: u32,
}

impl Strip {
    /// Strips in a state.
    #[inline(always)]
    pub fn count(sizes: &Sizes) -> u32 {
        sizes.heads * sizes.headdim.div_ceil(STRIP)
    }

    #[inline(always)]
    pub fn nth(sizes: &Sizes, index: u32) -> Self {
        let in_head = sizes.headdim.div_ceil(STRIP);
        let head = if in_head == 1 { index } else { index / in_head };
        Self { head, start: (index - head * in_head) * STRIP }
    }

    #[inline(always)]
    pub fn end(self, sizes: &Sizes) -> u32 {
        sizes.headdim.min(self.start + STRIP)
    }

    /// The lane's first row in the head.
    #[inline(always)]
    pub fn own_row(self, sizes: &Sizes) -> u32 {
        (self.start + LANE_ROWS * quad()).min(sizes.headdim - LANE_ROWS)
    }
}

/// The lane's part of one strip of one slot.
#[derive(Clone, Copy)]
pub struct Share<const RUNS: usize> {
    origin: u64,
    /// The address of the scale of the lane's first row.
    pub scales: u64,
    /// The index in the slot of its first element.
    first_element: u32,
    dtype: DType,
}

impl<const RUNS: usize> Share<RUNS> {
    const DSTATE: u32 = 32 * RUNS as u32;

    #[inline(always)]
    pub fn new(pool: &Pool, sizes: &Sizes, slot: u32, strip: Strip, dtype: DType) -> Self {
        let first_row = strip.head * sizes.headdim + strip.own_row(sizes);
        let first_element = first_row * Self::DSTATE + run_start(dtype, 0, seat());
        Self {
            origin: pool.states.at([slot, first_element]),
            scales: pool.pages.scale(slot, first_row),
            first_element,
            dtype,
        }
    }

    /// The index in the slot of a run's first element.
    #[inline(always)]
    pub fn element(self, row: u32, run: usize) -> u32 {
        self.first_element + row * Self::DSTATE + run_start(self.dtype, run, 0)
    }

    #[inline(always)]
    fn address(self, row: u32, run: usize) -> u64 {
        let size = self.dtype.size_bytes() as u64;
        self.origin
            + u64::from(row * Self::DSTATE) * size
            + u64::from(run_start(self.dtype, run, 0)) * size
    }

    /// Loads an even run and the next.
    ///
    /// # Safety
    /// The slot and the strip must exist, aligned to 16 bytes, and `row` be below 8.
    #[inline(always)]
    unsafe fn load_two(self, row: u32, run: usize) -> [Stored; 2] {
        // SAFETY: the caller's promise.
        let piece =
            |run, offset| unsafe { memory::load::<[u32; 4]>(self.address(row, run) + offset) };
        if codes::is_scaled(self.dtype) {
            let [a, b, c, d] = piece(run, 0);
            return [[a, b, 0, 0, 0, 0, 0, 0], [c, d, 0, 0, 0, 0, 0, 0]];
        }
        [run, run + 1].map(|run| {
            let [a, b, c, d] = piece(run, 0);
            let [e, f, g, h] =
                if self.dtype == DType::F32 { piece(run, F32_HALF_BYTES) } else { [0; 4] };
            [a, b, c, d, e, f, g, h]
        })
    }

    /// # Safety
    /// The slot and the strip must exist, aligned to 16 bytes, and `slab` be below [`SLABS`].
    #[inline(always)]
    pub unsafe fn load_slab(self, slab: u32) -> StoredSlab<RUNS> {
        let mut stored = StoredSlab::EMPTY;
        // SAFETY: the caller's promise.
        unsafe {
            unrolled::<2>(|row| {
                unrolled::<RUNS>(|run| {
                    if run % 2 == 0 {
                        [stored.rows[row][run], stored.rows[row][run + 1]] =
                            self.load_two(2 * slab + row as u32, run);
                    }
                });
            });
            if codes::is_scaled(self.dtype) {
                stored.scales = memory::load(self.scales + u64::from(8 * slab));
            }
        }
        stored
    }

    /// Rounds one of a row's runs to nearest and stores it. An 8-bit state's is multiplied by `factor`
    /// first, and an even one waits to go with the next.
    ///
    /// # Safety
    /// As for [`Self::load_two`].
    #[inline(always)]
    pub unsafe fn store(self, row: u32, run: usize, values: &[[f32; 8]; RUNS], factor: f32) {
        let four = |run: usize, first: usize| [0, 1, 2, 3].map(|i| values[run][first + i]);
        let codes = |run, first| codes::encode_four_times(self.dtype, four(run, first), factor);
        let address = self.address(row, run);
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype.size_bytes() {
                1 if run.is_multiple_of(2) => {}
                1 => memory::store(
                    self.address(row, run - 1),
                    [codes(run - 1, 0), codes(run - 1, 4), codes(run, 0), codes(run, 4)],
                ),
                2 => memory::store(address, pack_eight(self.dtype, values[run])),
                _ => {
                    memory::store(address, four(run, 0));
                    memory::store(address + F32_HALF_BYTES, four(run, 4));
                }
            }
        }
    }
}

/// A run's values, before any scale.
#[inline(always)]
pub fn to_f32(dtype: DType, stored: Stored) -> [f32; 8] {
    match dtype.size_bytes() {
        1 => {
            let ([a, b, c, d], [e, f, g, h]) =
                (codes::decode_four(dtype, stored[0]), codes::decode_four(dtype, stored[1]));
            [a, b, c, d, e, f, g, h]
        }
        2 => unpack_eight(dtype, [stored[0], stored[1], stored[2], stored[3]]),
        _ => stored.map(f32::from_bits),
    }
}

/// As [`to_f32`], as an operand of `mma`. Each four codes come in the order 0, 2, 1, 3.
#[inline(always)]
pub fn to_bf16(dtype: DType, stored: Stored) -> [u32; 4] {
    match dtype {
        DType::BF16 => [stored[0], stored[1], stored[2], stored[3]],
        DType::F32 | DType::F16 => pack_eight(DType::BF16, to_f32(dtype, stored)),
        _ => {
            let ([a, b], [c, d]) = (
                codes::widen_alternately(dtype, stored[0]),
                codes::widen_alternately(dtype, stored[1]),
            );
            [a, b, c, d]
        }
    }
}

/// The low halves of two words as a pair, and their high halves.
#[inline(always)]
pub fn transpose_halves(first: u32, second: u32) -> [u32; 2] {
    [math::pick_bytes(first, second, 0x5410), math::pick_bytes(first, second, 0x7632)]
}
