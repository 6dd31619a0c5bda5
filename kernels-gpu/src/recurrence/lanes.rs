//! How a warp's lanes share a *strip*, 64 rows of one head, for `mma`, straight from global memory.
//!
//! The order of a product's rows and of its sum is free, so it is chosen to make loads wide. With
//! `quad = lane / 4` and `seat = lane % 4`:
//!
//! - the lane's rows are `8 * quad..8 * quad + 8`, two for each of four *slabs* of 16;
//! - its columns are `RUNS = dstate / 32` *runs* of eight, at [`half_start`].
//!
//! Quads past the headdim repeat its last rows, and store the same values again.

use super::{LANE_ROWS, STRIP, Sizes};
use crate::abi::{DType, Pool};
use crate::isa::{math, memory, warp};
use crate::recurrence::codes;
use crate::tile::fragment::{quad, seat};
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

    /// Whether the lane's part of a row has a NaN code, which [`Self::run_as_bf16`] would lose.
    #[inline(always)]
    pub fn has_nan(&self, dtype: DType, row: usize) -> bool {
        dtype == DType::F8E4M3 && codes::has_e4m3_nan(2 * RUNS, |i| self.rows[row][i / 2][i % 2])
    }

    /// A run of each row, before any scale, as an operand of `mma`.
    #[inline(always)]
    pub fn run_as_bf16(&self, dtype: DType, run: usize) -> [[u32; 4]; 2] {
        [0, 1].map(|row| widen(dtype, self.rows[row][run]))
    }

    /// The values of a run of each row, before any scale. A whole warp calls this.
    #[inline(always)]
    pub fn run_as_f32(&self, dtype: DType, run: usize) -> [[f32; 8]; 2] {
        if !codes::is_scaled(dtype) {
            return [0, 1].map(|row| floats(dtype, self.rows[row][run]));
        }
        // A flush has the codes as bf16 already, and a product with the identity widens four at once.
        const ONE: u32 = 0x3f80;
        let identity = if quad() / 2 == seat() { ONE << (16 * (quad() % 2)) } else { 0 };
        let ([upper, lower], mut values) = (self.run_as_bf16(dtype, run), [[0.0; 8]; 2]);
        unrolled::<4>(|pair| {
            let (i, column) = (pair / 2 * 2, pair / 2 * 4 + pair % 2);
            let picked = if pair % 2 == 0 { [identity, 0] } else { [0, identity] };
            [values[0][column], values[0][column + 2], values[1][column], values[1][column + 2]] =
                warp::mma_m16n8k16(
                    [0.0; 4],
                    [upper[i], lower[i], upper[i + 1], lower[i + 1]],
                    picked,
                );
        });
        values
    }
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
pub struct LaneRows<const RUNS: usize> {
    origin: u64,
    /// The address of the scale of the lane's first row.
    pub scales: u64,
    /// The index in the slot of its first element.
    first_element: u32,
    pub dtype: DType,
}

impl<const RUNS: usize> LaneRows<RUNS> {
    const DSTATE: u32 = 32 * RUNS as u32;
    /// From the first half of a run of f32 to its second.
    const F32_HALF_BYTES: u64 = 64;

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
        // SAFETY: the run is inside one of the lane's rows, and aligned.
        let piece =
            |run, offset| unsafe { memory::load::<[u32; 4]>(self.address(row, run) + offset) };
        if codes::is_scaled(self.dtype) {
            let [a, b, c, d] = piece(run, 0);
            return [[a, b, 0, 0, 0, 0, 0, 0], [c, d, 0, 0, 0, 0, 0, 0]];
        }
        [run, run + 1].map(|run| {
            let [a, b, c, d] = piece(run, 0);
            let [e, f, g, h] =
                if self.dtype == DType::F32 { piece(run, Self::F32_HALF_BYTES) } else { [0; 4] };
            [a, b, c, d, e, f, g, h]
        })
    }

    /// # Safety
    /// The slot and the strip must exist, aligned to 16 bytes, and `slab` be below [`SLABS`].
    #[inline(always)]
    pub unsafe fn load_slab(self, slab: u32) -> StoredSlab<RUNS> {
        let mut stored = StoredSlab::EMPTY;
        unrolled::<2>(|row| {
            unrolled::<RUNS>(|run| {
                if run % 2 == 0 {
                    // SAFETY: a slab has two of the lane's eight rows.
                    [stored.rows[row][run], stored.rows[row][run + 1]] =
                        unsafe { self.load_two(2 * slab + row as u32, run) };
                }
            });
        });
        if codes::is_scaled(self.dtype) {
            // SAFETY: an 8-bit state has a scale for each.
            stored.scales = unsafe { memory::load(self.scales + u64::from(8 * slab)) };
        }
        stored
    }

    /// How many slabs a warp asks for at a time. A step holds them in registers, and has no more to
    /// spare. A fold prefetches them, and L2 would drop some of a whole strip before their use.
    #[inline(always)]
    pub fn slabs_at_once(dtype: DType) -> usize {
        const LANE_BYTES: usize = 128;
        (LANE_BYTES / (16 * RUNS * dtype.size_bytes())).clamp(1, SLABS)
    }

    /// Asks L2 for a slab. A quad's two rows are adjacent, and its lanes take their lines in turn.
    ///
    /// # Safety
    /// As for [`Self::load_slab`].
    #[inline(always)]
    pub unsafe fn prefetch_slab(self, slab: u32) {
        const LINE: u32 = 128;
        let lines = 2 * Self::DSTATE * self.dtype.size_bytes() as u32 / LINE;
        let own = self.address(2 * slab, 0) + u64::from(seat() % lines * LINE);
        for turn in 0..lines.div_ceil(4) {
            // SAFETY: the line is in the slab's rows.
            unsafe { memory::prefetch(own + u64::from(4 * turn * LINE)) };
        }
    }

    /// Rounds one of a row's runs to nearest and streams it out. An 8-bit state's is multiplied by `factor`
    /// first, and an even one waits to go with the next.
    ///
    /// # Safety
    /// As for [`Self::load_two`].
    #[inline(always)]
    pub unsafe fn store(self, row: u32, run: usize, values: &[[f32; 8]; RUNS], factor: f32) {
        let four = |run: usize, first: usize| [0, 1, 2, 3].map(|i| values[run][first + i]);
        let codes = |run, first| codes::encode_four_times(self.dtype, four(run, first), factor);
        let address = self.address(row, run);
        match self.dtype.size_bytes() {
            1 if run.is_multiple_of(2) => {}
            // SAFETY: the runs are inside one of the lane's rows, and aligned.
            1 => unsafe {
                memory::store_streaming(
                    self.address(row, run - 1),
                    [codes(run - 1, 0), codes(run - 1, 4), codes(run, 0), codes(run, 4)],
                )
            },
            // SAFETY: the same run.
            2 => unsafe { memory::store_streaming(address, pack_eight(self.dtype, values[run])) },
            _ => {
                // SAFETY: the same run.
                unsafe {
                    memory::store_streaming(address, four(run, 0));
                    memory::store_streaming(address + Self::F32_HALF_BYTES, four(run, 4));
                }
            }
        }
    }
}

/// One run as bf16. Each four codes come in the order 0, 2, 1, 3.
#[inline(always)]
fn widen(dtype: DType, stored: Stored) -> [u32; 4] {
    match dtype {
        DType::BF16 => [stored[0], stored[1], stored[2], stored[3]],
        DType::F32 | DType::F16 => pack_eight(DType::BF16, floats(dtype, stored)),
        _ => {
            let [[a, b], [c, d]] = [0, 1].map(|i| codes::widen_alternately(dtype, stored[i]));
            [a, b, c, d]
        }
    }
}

/// A run of a state that has no scales.
#[inline(always)]
fn floats(dtype: DType, stored: Stored) -> [f32; 8] {
    match dtype {
        DType::F32 => stored.map(f32::from_bits),
        _ => unpack_eight(dtype, [stored[0], stored[1], stored[2], stored[3]]),
    }
}

/// The low halves of two words as a pair, and their high halves.
#[inline(always)]
pub fn transpose_halves(first: u32, second: u32) -> [u32; 2] {
    [math::pick_bytes(first, second, 0x5410), math::pick_bytes(first, second, 0x7632)]
}
