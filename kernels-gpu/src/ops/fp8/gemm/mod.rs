//! The scaled product of e4m3 activations `A` and weights `W`:
//!
//! ```text
//! out[m, n] = c[n] Σ_b a[m, b] w[n / 128, b] (Σ_{k in block b} A[m, k] W[n, k]) + bias[n]
//! ```
//!
//! Blocks are 128 deep. The tensor cores sum e4m3 with less than f32's precision, so each block's
//! sum is scaled and added to an f32 total on its own. Per-tensor and per-token scales are the same
//! thing with strides of 0.
//!
//! [`wide`] is for many tokens, [`narrow`] for few, and [`general`] for what TMA cannot address.

pub mod general;
pub mod narrow;
pub mod wide;

use super::BLOCK;
use crate::abi::{Array, Swizzle, TensorMapSpec};
use crate::isa::memory;
use crate::isa::thread::{self, WARP};
use crate::isa::wgmma::E4m3Accumulator;
use crate::tile::pipeline::Barrier;
use crate::tile::{Smem, Tile, product, shared_layout};

/// One call's arguments.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// `A`: `[m, k]`.
    pub activations: Array<2>,
    /// `a`: `[m, blocks]` of f32.
    pub activation_scales: Array<2>,
    /// `W`: `[n, k]`.
    pub weights: Array<2>,
    /// `w`: `[n, k]` in blocks, of f32; 1 if absent.
    pub block_scales: Array<2>,
    /// `c`: `[n]` of f32; 1 if absent.
    pub channel_scales: Array<1>,
    /// `[n]`, optional.
    pub bias: Array<1>,
    /// `[m, n]` of bf16 or f16, written.
    pub out: Array<2>,
    /// Tokens.
    pub m: u32,
    /// Output features.
    pub n: u32,
    /// Input features.
    pub k: u32,
}

impl Problem {
    /// Blocks along K.
    #[inline(always)]
    pub fn k_blocks(&self) -> u32 {
        self.k.div_ceil(BLOCK)
    }

    /// `c` and the bias of one column, which may be past the last.
    ///
    /// # Safety
    /// The problem must be as its fields say.
    #[inline(always)]
    unsafe fn affine(&self, column: u32) -> (f32, f32) {
        let (is_inside, at) = (column < self.n, [column]);
        // SAFETY: the caller's promise.
        let (scale, bias) = unsafe {
            (self.channel_scales.fetch_if(is_inside, at), self.bias.fetch_if(is_inside, at))
        };
        (if self.channel_scales.is_present() { scale.get() } else { 1.0 }, bias.get())
    }
}

/// The map of a matrix of `shape`, whose boxes are `box_rows` rows of a [`Tile`].
pub fn map_spec(matrix: &Array<2>, [rows, columns]: [u32; 2], box_rows: u32) -> TensorMapSpec {
    let element_bytes = matrix.dtype.size_bytes() as u32;
    TensorMapSpec {
        address: matrix.address,
        element_bytes,
        rank: 2,
        shape: [columns.into(), rows.into(), 0, 0],
        stride_bytes: [matrix.stride_bytes[0], 0, 0],
        box_shape: [128 / element_bytes, box_rows, 0, 0],
        swizzle: Swizzle::Bytes128,
    }
}

shared_layout! {
    /// One block of K, for a tile.
    struct Operands<const TOKENS: usize, const FEATURES: usize> {
        activations: Tile<TOKENS>,
        weights: Tile<FEATURES>,
    }
}

shared_layout! {
    /// The scales of one block of K, for a tile. They come by plain asynchronous copies, which
    /// unlike TMA take any layout.
    #[repr(align(8))]
    struct Scales<const TOKENS: usize> {
        tokens: [f32; TOKENS],
        /// For the block of weights that the tile starts in, and the next.
        weights: [f32; 2],
    }
}

impl<const TOKENS: usize, const STAGES: usize> Smem<[Scales<TOKENS>; STAGES]> {
    /// Sets the weights' scales to 1, as they stay if there are none. The whole block calls this.
    #[inline(always)]
    fn init(self) {
        if thread::index() < STAGES as u32 {
            self.at(thread::index()).weights().store([1.0; 2]);
        }
    }
}

/// Where a tile starts.
#[derive(Clone, Copy)]
struct Corner {
    token: u32,
    feature: u32,
}

impl<const TOKENS: usize> Smem<Scales<TOKENS>> {
    /// Starts copying the scales of `k_block`, leaving the tokens' out if there are none. A whole
    /// warp calls this, and each lane arrives at `loaded`. Past an edge it repeats the last scale.
    ///
    /// # Safety
    /// The problem must be as its fields say, and `k_block` in range.
    #[inline(always)]
    unsafe fn fetch(self, problem: &Problem, corner: Corner, k_block: u32, loaded: Smem<Barrier>) {
        let lane = thread::lane();
        if problem.activation_scales.is_present() {
            for turn in 0..(TOKENS as u32).div_ceil(WARP) {
                let token = turn * WARP + lane;
                if token < TOKENS as u32 {
                    let from = problem
                        .activation_scales
                        .at([(corner.token + token).min(problem.m - 1), k_block]);
                    // SAFETY: the caller's promise, and the token is clamped.
                    unsafe { memory::copy_word_async(self.tokens().at(token).address(), from) };
                }
            }
        }
        if lane < 2 && problem.block_scales.is_present() {
            let row = (corner.feature + lane * BLOCK).min(problem.n - 1) / BLOCK;
            let from = problem.block_scales.at([row, k_block]);
            // SAFETY: the caller's promise, and the row is clamped.
            unsafe { memory::copy_word_async(self.weights().at(lane).address(), from) };
        }
        loaded.arrive_after_copies();
    }
}

/// Starts `partial = a · bᵀ` over one block of K, with the first 64 rows of `a`.
#[inline(always)]
fn start_block<const REGISTERS: usize, const A: usize, const B: usize>(
    partial: &mut [f32; REGISTERS],
    a: Smem<Tile<A>>,
    b: Smem<Tile<B>>,
) -> product::InFlight<'_, REGISTERS>
where
    [f32; REGISTERS]: E4m3Accumulator,
{
    const { assert!(2 * REGISTERS == B) };
    product::start(partial, |partial| {
        for step in 0..BLOCK / 32 {
            partial.e4m3_product(a.k_major(step), b.k_major(step), step > 0);
        }
    })
}
