//! Ops that make a row of values and then store it, quantised or not.
//!
//! With `T(·)` rounding to the input's type, the values are:
//!
//! | Producer | With a static scale | Otherwise |
//! |---|---|---|
//! | plain | `x` | `x` |
//! | RMSNorm | `T(z w)`, with `h = T(x + residual)` | `T(T(z) w)`, with `h = x + residual` |
//! | SiLU-mul | `T(T(silu(x)) up)` | `silu(x) up` |
//! | gated norm | the same | `T(z w)`, with `h = x silu(gate)` |
//! | norm, then gate | the same | `T(z w silu(gate))` or `T(z w sigmoid(gate))`, with `h = x` |
//!
//! where `z = h / sqrt(mean(h²) + ε)`, and `T(h)` replaces the residual. These are vLLM's roundings.
//! An f32 residual is never rounded, and the gated norms' means are over each `norm_group` columns.

pub mod general;
pub mod tuned;

use super::fp8::scale::{Rule, Scale};
use crate::abi::{Array, DType};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory};
use crate::tile::global::{pack, round_to, unpack};
use crate::tile::{Smem, reduce, scalar, shared_layout};

/// What makes the values.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the module's table defines them")]
pub enum Producer {
    Plain,
    RmsNorm,
    SiluMul,
    GatedNorm,
    NormThenSilu,
    NormThenSigmoid,
}

impl Producer {
    /// Whether it divides by a root mean square.
    #[inline(always)]
    pub fn is_norm(self) -> bool {
        !matches!(self, Self::Plain | Self::SiluMul)
    }

    /// Whether it is a norm whose gate comes last, and whose groups share one weight.
    #[inline(always)]
    pub fn gates_last(self) -> bool {
        matches!(self, Self::NormThenSilu | Self::NormThenSigmoid)
    }
}

/// How the values are stored.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// With the scale in `given`.
    Static,
    /// With one scale, from the partial maxima that an earlier kernel left in `given`.
    Tensor,
    /// With a scale for each row.
    Token,
    /// With a scale for each `group` columns of a row.
    Group,
    /// In the input's type.
    Unquantized,
    /// Not at all: a gated norm only leaves each row's sum in `squares`.
    Squares,
}

/// One call's arguments.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// `[rows, columns]`. The general kernel's gated norm also takes f32 beside 16-bit others.
    pub x: Array<2>,
    /// `[rows, columns]`, of the type of `x`: SiLU-mul's `up`, the gate, or RMSNorm's optional
    /// residual, which is also written and may be f32.
    pub second: Array<2>,
    /// `[columns]`, of the type of `x`: a norm's weight. If the gate comes last, it is `[norm_group]`.
    pub weight: Array<1>,
    /// `[padded_rows, columns]`, written.
    pub out: Array<2>,
    /// The f32 scales, by row and group, written.
    pub scales: Array<2>,
    /// `[given_len]` of f32: see [`Mode`].
    pub given: Array<1>,
    /// One optional f32: a bound on the largest magnitude, or on SiLU-mul's scale.
    pub bound: Array<0>,
    /// `[rows]` of f32, optional for a gated norm of one group: each row's sum of `h²`. It takes the place
    /// of the row's own, unless the mode writes it.
    pub squares: Array<1>,
    /// Rows of the input.
    pub rows: u32,
    /// Rows of the output. The extra ones get zeros.
    pub padded_rows: u32,
    /// Columns of the output.
    pub columns: u32,
    /// Columns in a group.
    pub group: u32,
    /// Columns that a norm takes each mean over. It divides the row.
    pub norm_group: u32,
    /// How many values such a sum is over: more than that, if other shards have some.
    pub mean_columns: u32,
    /// Elements of `given`.
    pub given_len: u32,
    /// A norm's ε.
    pub epsilon: f32,
    /// What makes the values.
    pub producer: Producer,
    /// How they are stored.
    pub mode: Mode,
    /// Round scales up to powers of two.
    pub ue8m0: bool,
}

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// For the sum of squares.
        sums: reduce::SharesScratch,
        /// For the largest magnitude.
        maxima: reduce::Scratch,
        /// In the general kernel, the gated norm's factor for each group.
        inverse_rms: [f32; 0],
    }
}

/// The arithmetic of the module's table. Where its fields are constants, its branches fold away.
#[derive(Clone, Copy)]
struct Recipe {
    producer: Producer,
    dtype: DType,
    is_static: bool,
}

impl Recipe {
    /// A norm's `h`, or another producer's value.
    #[inline(always)]
    fn combine(self, x: f32, second: f32) -> f32 {
        let round = |value| if self.is_static { round_to(self.dtype, value) } else { value };
        match self.producer {
            Producer::Plain | Producer::NormThenSilu | Producer::NormThenSigmoid => x,
            Producer::RmsNorm => round(x + second),
            Producer::SiluMul => round(round(scalar::silu(x)) * second),
            Producer::GatedNorm => x * scalar::silu(second),
        }
    }

    #[inline(always)]
    fn rounds_before_weight(self) -> bool {
        self.producer == Producer::RmsNorm && !self.is_static
    }

    /// A norm's value.
    #[inline(always)]
    fn normalize(self, h: f32, inverse_rms: f32, weight: f32) -> f32 {
        let z = h * inverse_rms;
        round_to(
            self.dtype,
            if self.rounds_before_weight() { round_to(self.dtype, z) } else { z } * weight,
        )
    }

    /// The same for a pair of 16 bits, with a quarter of the conversions.
    #[inline(always)]
    fn normalize_pair(self, h: [f32; 2], inverse_rms: f32, weights: u32) -> [f32; 2] {
        let z = h.map(|h| h * inverse_rms);
        unpack(
            self.dtype,
            if self.rounds_before_weight() && self.dtype == DType::BF16 {
                math::fma_bf16x2(math::pack_bf16(z), weights, NEGATIVE_ZEROS)
            } else {
                let z = if self.rounds_before_weight() {
                    unpack(self.dtype, pack(self.dtype, z))
                } else {
                    z
                };
                let weights = unpack(self.dtype, weights);
                pack(self.dtype, [z[0] * weights[0], z[1] * weights[1]])
            },
        )
    }
}

/// A pair that changes no value when it is added, not even -0.
const NEGATIVE_ZEROS: u32 = 0x8000_8000;

impl Problem {
    #[inline(always)]
    fn has_wide_residual(&self) -> bool {
        self.second.is_present() && self.second.dtype != self.x.dtype
    }

    /// Whether the table's first column applies.
    #[inline(always)]
    fn rounds_as_static(&self) -> bool {
        self.mode == Mode::Static && !self.has_wide_residual()
    }

    /// Stores a row's own sum of squares or swaps it for the given one, as the mode says.
    ///
    /// # Safety
    /// The row must be one of the input's.
    #[inline(always)]
    unsafe fn exchange_squares(&self, row: u32, own: f32) -> f32 {
        let is_given = self.squares.is_present() && self.mode != Mode::Squares;
        if self.mode == Mode::Squares && thread::index() == 0 {
            // SAFETY: this mode has a sum for each row.
            unsafe { memory::store(self.squares.at([row]), own) };
        }
        // SAFETY: so have given sums.
        if is_given { unsafe { memory::load(self.squares.at([row])) } } else { own }
    }

    /// A weight with the gate that comes last.
    #[inline(always)]
    fn gated(&self, weight: f32, gate: f32) -> f32 {
        let factor = if self.producer == Producer::NormThenSilu { gate } else { 1.0 };
        weight * factor * scalar::sigmoid(gate)
    }

    /// `1 / sqrt(mean(h²) + ε)`, given the sum of the squares.
    #[inline(always)]
    fn inverse_rms(&self, squares: f32) -> f32 {
        math::rsqrt(squares / self.mean_columns as f32 + self.epsilon)
    }

    #[inline(always)]
    fn rule(&self) -> Rule {
        let mut rule = Rule::unbounded(self.ue8m0);
        if self.bound.is_present() {
            // SAFETY: a bound that is present is one f32.
            let bound = unsafe { memory::load(self.bound.address) };
            match self.producer {
                Producer::SiluMul => rule.scale_bound = bound,
                _ => rule.amax_bound = bound,
            }
        }
        rule
    }

    /// The one scale of the static and per-tensor modes. Whole warps call this, and the grid's
    /// first thread also stores it.
    #[inline(always)]
    fn tensor_scale(&self) -> Scale {
        let scale = if self.mode == Mode::Static {
            // SAFETY: the static mode is given one f32.

            Scale::new(unsafe { memory::load(self.given.address) })
        } else {
            let mut amax = 0.0;
            for turn in 0..MAX_PARTIAL_MAXIMA / WARP {
                let partial = turn * WARP + thread::lane();
                if partial < self.given_len {
                    // SAFETY: the index is below `given_len`.
                    amax = math::max_nan(amax, unsafe { memory::load(self.given.at([partial])) });
                }
            }
            Rule::unbounded(false).scale(reduce::warp_amax(amax))
        };
        if thread::block() == 0 && thread::index() == 0 {
            // SAFETY: these modes have one scale to write.
            unsafe { memory::store(self.scales.address, scale.value) };
        }
        scale
    }

    /// Leaves the block's largest magnitude in `given`.
    #[inline(always)]
    fn store_partial_maximum(&self, amax: f32) {
        let amax = block_amax(amax);
        if thread::index() == 0 {
            // SAFETY: the first pass has a block for each element of `given`.
            unsafe { memory::store(self.given.at([thread::block()]), amax) };
        }
    }
}

/// The most blocks that look for a tensor's largest magnitude.
pub const MAX_PARTIAL_MAXIMA: u32 = 160;

#[inline(always)]
fn block_amax(amax: f32) -> f32 {
    reduce::over_block(Smem::<Shared>::whole().maxima(), amax, reduce::warp_amax)
}

#[inline(always)]
fn block_sum(shares: [f32; 4], count: u32) -> f32 {
    reduce::sum_of_shares(Smem::<Shared>::whole().sums(), shares, count)
}
