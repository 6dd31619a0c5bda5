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
//! The same kernels multiply bf16 or f16, with no scales. A block is then 64 deep, which is as many bytes,
//! and the tensor cores keep the total.
//!
//! On Hopper, [`wide`] is for many tokens and [`narrow`] for few. [`mma`] is for other cards, and for 16-bit
//! activations with e4m3 weights. [`general`] takes any alignment.

pub mod general;
pub mod mma;
pub mod narrow;
mod operand;
pub mod wide;

pub use operand::Operand;

use super::fp8::BLOCK;
use crate::abi::{Array, DType};
use crate::isa::element::Element;
use crate::isa::tensor_map::{Swizzle, TensorMapSpec};
use crate::isa::thread::{self, WARP};
use crate::isa::wgmma::Accumulator;
use crate::isa::{math, memory};
use crate::tile::fragment::Seat;
use crate::tile::pipeline::Barrier;
use crate::tile::{ROW_BYTES, Smem, Tile, shared_layout};

/// Tokens that one `wgmma` takes: a *deck*.
pub const DECK: u32 = 64;
/// The most *spans* in a tile. One lies in one block of the weights' scales, wherever the tile starts.
const MAX_SPANS: usize = 5;

/// Features in a span.
const fn span(features: usize) -> usize {
    1 << (features | BLOCK as usize).trailing_zeros()
}

/// One call's arguments.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// `A`: `[m, k]`.
    pub activations: Array<2>,
    /// `a`: `[m, blocks]` of f32; 1 if absent.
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
        self.k.div_ceil(if self.weights.dtype == DType::F8E4M3 { BLOCK } else { BLOCK / 2 })
    }

    /// Whether the output's rows are whole runs of `bytes`. Otherwise the tuned kernels store pairs.
    #[inline(always)]
    pub fn has_whole_runs(&self, bytes: u64) -> bool {
        (self.out.address | self.out.stride_bytes[0] | (2 * u64::from(self.n)))
            .is_multiple_of(bytes)
    }

    /// `c` and the bias of one column, which may be past the last.
    #[inline(always)]
    fn affine(&self, column: u32) -> (f32, f32) {
        let (is_inside, at) = (column < self.n, [column]);
        // SAFETY: only a column that exists is read.
        let (scale, bias) = unsafe {
            (self.channel_scales.fetch_if(is_inside, at), self.bias.fetch_if(is_inside, at))
        };
        (if self.channel_scales.is_present() { scale.get() } else { 1.0 }, bias.get())
    }
}

/// Values of K in a block.
const fn depth<E: Element>() -> u32 {
    ROW_BYTES / E::BYTES
}

/// Whether operands of this type have scales.
const fn is_scaled<E: Element>() -> bool {
    E::BYTES == 1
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
    struct Operands<type E, const TOKENS: usize, const FEATURES: usize> {
        activations: Tile<E, TOKENS>,
        weights: Tile<E, FEATURES>,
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

impl<const TOKENS: usize> Smem<Scales<TOKENS>> {
    /// The scales of a thread's two rows, in the 64 tokens from `first`.
    #[inline(always)]
    fn by_row(self, first: u32, seat: Seat) -> [f32; 2] {
        [0, 1].map(|pair| self.tokens().at(first + seat.row(pair)).load())
    }

    /// The scales of a tile's spans.
    #[inline(always)]
    fn by_span<const FEATURES: usize>(self, corner: Corner) -> [f32; MAX_SPANS] {
        let ([first, next], span) = (self.weights().load(), span(FEATURES) as u32);
        // The mask tells the compiler which spans can lie in either block.
        let start = corner.feature & (BLOCK - span);
        core::array::from_fn(|i| if start + i as u32 * span < BLOCK { first } else { next })
    }
}

/// Whether a tile's weights have at most two scales in a block of K, for at most [`MAX_SPANS`].
const fn suits_scales(features: usize) -> bool {
    features <= MAX_SPANS * span(features) && features - span(features) <= BLOCK as usize
}

/// Scales and adds a block's product, whose rows are tokens.
#[inline(always)]
fn add_scaled<const REGISTERS: usize>(
    sums: &mut [f32; REGISTERS],
    partial: &[f32; REGISTERS],
    by_row: [f32; 2],
    by_span: [f32; MAX_SPANS],
) {
    for i in 0..REGISTERS {
        let scale = by_row[i / 2 % 2] * by_span[2 * i / span(2 * REGISTERS)];
        sums[i] = math::fma(scale, partial[i], sums[i]);
    }
}

/// Where a tile starts.
#[derive(Clone, Copy)]
struct Corner {
    token: u32,
    feature: u32,
}

impl Corner {
    /// How many of a tile's tokens exist, and how many of its features.
    #[inline(always)]
    fn extents<const TOKENS: usize, const FEATURES: usize>(self, problem: &Problem) -> [u32; 2] {
        [
            (problem.m - self.token).min(TOKENS as u32),
            (problem.n - self.feature).min(FEATURES as u32),
        ]
    }
}

/// Where a lane's share of a tile's scales is, for the next block of K. Past an edge it repeats the
/// last scale.
struct ScaleSource<const TOKENS: usize> {
    tokens: [u64; 8],
    weights: u64,
}

impl<const TOKENS: usize> ScaleSource<TOKENS> {
    const TURNS: usize = TOKENS.div_ceil(WARP as usize);

    #[inline(always)]
    fn new(problem: &Problem, corner: Corner, k_block: u32) -> Self {
        let (lane, mut tokens) = (thread::lane(), [0; 8]);
        for turn in 0..Self::TURNS {
            let token = (corner.token + turn as u32 * WARP + lane).min(problem.m - 1);
            tokens[turn] = problem.activation_scales.at([token, k_block]);
        }
        let row = (corner.feature + lane * BLOCK).min(problem.n - 1) / BLOCK;
        Self { tokens, weights: problem.block_scales.at([row, k_block]) }
    }

    /// Starts copying one block's scales, leaving out those that are absent. A whole warp calls
    /// this, and each lane arrives at `full`.
    ///
    /// # Safety
    /// The problem must be this source's and as its fields say, and the block in range.
    #[inline(always)]
    unsafe fn fetch_next(
        &mut self,
        problem: &Problem,
        to: Smem<Scales<TOKENS>>,
        full: Smem<Barrier>,
    ) {
        let lane = thread::lane();
        for turn in 0..Self::TURNS {
            let token = turn as u32 * WARP + lane;
            if problem.activation_scales.is_present()
                && (TOKENS >= WARP as usize || token < TOKENS as u32)
            {
                // SAFETY: the block is in range, and the token was clamped.
                unsafe { memory::copy_word(to.tokens().at(token).address(), self.tokens[turn]) };
            }
            self.tokens[turn] += problem.activation_scales.stride_bytes[1];
        }
        if lane < 2 && problem.block_scales.is_present() {
            // SAFETY: the block is in range, and the row was clamped.
            unsafe { memory::copy_word(to.weights().at(lane).address(), self.weights) };
        }
        self.weights += problem.block_scales.stride_bytes[1];
        full.arrive_after_copies();
    }
}

/// The products of `a · bᵀ` over one block of K, with the first 64 rows of `a`. With scales they replace
/// the accumulator, and otherwise they add to it.
#[inline(always)]
fn block_products<E: Element, const REGISTERS: usize, const A: usize, const B: usize>(
    a: Smem<Tile<E, A>>,
    b: Smem<Tile<E, B>>,
) -> impl FnOnce(&mut [f32; REGISTERS])
where
    [f32; REGISTERS]: Accumulator<E>,
{
    // Each kernel asserts this at compile time. Here that would also reject the order of operands that
    // `narrow` names but does not take.
    debug_assert!(2 * REGISTERS == B);
    move |sums| {
        for step in 0..4 {
            sums.shared_by_shared(a.k_major(step), b.k_major(step), step > 0 || !is_scaled::<E>());
        }
    }
}
