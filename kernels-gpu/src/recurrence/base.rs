//! Streams a base state through the tensor cores, as it is stored, to multiply it by eight vectors of bf16.

use core::ops::Range;

use super::lanes::{LaneRows, SLABS, StoredSlab, transpose_halves};
use super::vectors::Vector;
use super::{THREADS, codes};
use crate::abi::DType;
use crate::isa::{math, thread, warp};
use crate::tile::{Smem, unrolled};

/// For each slab, the lane's two rows for vectors `2 * seat` and the next.
pub type Outputs = [[f32; 4]; SLABS];
/// Where a block's inputs, and then its outputs, wait while their registers are needed.
pub type Parking = [[[f32; 4]; THREADS as usize]; SLABS];

/// One slab of a strip or all of them, of which the first few have been asked for.
pub struct BaseState<const RUNS: usize> {
    lane_rows: LaneRows<RUNS>,
    dtype: DType,
    slabs: Range<u32>,
    held: [StoredSlab<RUNS>; SLABS],
}

impl<const RUNS: usize> BaseState<RUNS> {
    /// Asks L2 for what [`Self::fetch`] will load.
    ///
    /// # Safety
    /// As for [`LaneRows::load_slab`].
    #[inline(always)]
    pub unsafe fn prefetch(lane_rows: LaneRows<RUNS>, dtype: DType, slabs: Range<u32>) {
        unrolled::<SLABS>(|i| {
            if i < LaneRows::<RUNS>::slabs_at_once(dtype) {
                // SAFETY: the slot and the strip exist, and the slab is clamped to the range.
                unsafe { lane_rows.prefetch_slab((slabs.start + i as u32).min(slabs.end - 1)) };
            }
        });
    }

    /// # Safety
    /// As for [`LaneRows::load_slab`], for as long as this lives.
    #[inline(always)]
    pub unsafe fn fetch(lane_rows: LaneRows<RUNS>, dtype: DType, slabs: Range<u32>) -> Self {
        let mut held = [StoredSlab::EMPTY; SLABS];
        unrolled::<SLABS>(|i| {
            if i < LaneRows::<RUNS>::slabs_at_once(dtype) {
                // SAFETY: the slot and the strip exist, and the slab is clamped to the range.
                held[i] =
                    unsafe { lane_rows.load_slab((slabs.start + i as u32).min(slabs.end - 1)) };
            }
        });
        Self { lane_rows, dtype, slabs, held }
    }

    /// The scaled product, with a lone slab in every place. It gives `c` back, to save a copy.
    #[inline(always)]
    pub fn times(mut self, c: Vector<RUNS>) -> (Outputs, Vector<RUNS>) {
        let (dtype, at_once) = (self.dtype, LaneRows::<RUNS>::slabs_at_once(self.dtype));
        let (c, mut y, mut first) = (reordered(dtype, c), [[0.0; 4]; SLABS], self.slabs.start);
        let is_lone = self.slabs.end - self.slabs.start == 1;
        loop {
            first += at_once as u32;
            // Opaque, so that the loop stays rolled: or `ptxas` would start more loads
            // than there are registers for.
            let has_more = at_once < SLABS && first < warp::opaque(self.slabs.end);
            unrolled::<SLABS>(|i| {
                if i < at_once && (i == 0 || !is_lone) {
                    y = [y[1], y[2], y[3], read_out(dtype, &self.held[i], &c)];
                    if has_more {
                        // SAFETY: `fetch` was given a slot and a strip that exist, and the slab is
                        // in the range.
                        self.held[i] = unsafe { self.lane_rows.load_slab(first + i as u32) };
                    }
                }
            });
            if !has_more {
                return (if is_lone { [y[SLABS - 1]; SLABS] } else { y }, reordered(dtype, c));
            }
        }
    }
}

/// One slab's scaled product.
#[inline(always)]
pub fn slab_times<const RUNS: usize>(
    dtype: DType,
    slab: &StoredSlab<RUNS>,
    c: Vector<RUNS>,
) -> [f32; 4] {
    read_out(dtype, slab, &reordered(dtype, c))
}

/// Into the order that codes widen in, or back.
#[inline(always)]
fn reordered<const RUNS: usize>(dtype: DType, mut c: Vector<RUNS>) -> Vector<RUNS> {
    if codes::is_scaled(dtype) {
        unrolled::<RUNS>(|run| {
            let [first, second] = transpose_halves(c[run][0], c[run][1]);
            let [third, fourth] = transpose_halves(c[run][2], c[run][3]);
            c[run] = [first, second, third, fourth];
        });
    }
    c
}

#[inline(always)]
fn read_out<const RUNS: usize>(
    dtype: DType,
    slab: &StoredSlab<RUNS>,
    c: &Vector<RUNS>,
) -> [f32; 4] {
    let mut sums = [0.0; 4];
    unrolled::<RUNS>(|run| {
        let [mut upper, mut lower] = slab.run_as_bf16(dtype, run);
        if run == 0 {
            upper[0] = if slab.has_nan(dtype, 0) { u32::MAX } else { upper[0] };
            lower[0] = if slab.has_nan(dtype, 1) { u32::MAX } else { lower[0] };
        }
        for half in 0..2 {
            let i = 2 * half;
            let rows = [upper[i], lower[i], upper[i + 1], lower[i + 1]];
            sums = warp::mma_m16n8k16(sums, rows, [c[run][i], c[run][i + 1]]);
        }
    });
    let [upper, lower] = slab.scales;
    [sums[0] * upper, sums[1] * upper, sums[2] * lower, sums[3] * lower]
}

/// The lane's outputs, in shared memory while a fold has the registers.
pub struct Parked(Smem<Parking>);

impl Parked {
    #[inline(always)]
    pub fn new(y: Outputs) -> Self {
        let parked = Self(Smem::whole());
        unrolled::<SLABS>(|slab| parked.slab(slab as u32).store(y[slab]));
        parked
    }

    #[inline(always)]
    fn slab(&self, slab: u32) -> Smem<[f32; 4]> {
        self.0.at(slab).at(thread::index())
    }

    /// Adds to one slab's outputs, with a factor for each of the two vectors.
    #[inline(always)]
    pub fn add(&self, slab: u32, values: [f32; 4], factors: [f32; 2]) {
        let y = self.slab(slab).load();
        self.slab(slab).store([0, 1, 2, 3].map(|i| math::fma(values[i], factors[i % 2], y[i])));
    }

    #[inline(always)]
    pub fn get(self) -> Outputs {
        core::array::from_fn(|slab| self.slab(slab as u32).load())
    }
}
