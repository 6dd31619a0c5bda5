//! The gated delta rule over packed sequences. For each sequence, head and token:
//!
//! ```text
//! k̂ = k / sqrt(Σ k² + ε)       q̂ = scale q / sqrt(Σ q² + ε)       β = beta_scale sigmoid(beta)
//! g = -α softplus(gate + dt_bias), or lower_bound sigmoid(α (gate + dt_bias))      α = exp(a_log)
//! S = S diag(exp(g))            (headdim x dstate)
//! u = β (v - S k̂)
//! S = S + u k̂ᵀ
//! out = S q̂
//! ```
//!
//! A key has `dstate` elements and a value `headdim`, and a key head is a *group*. Each row of S needs
//! only its own element of v, so the rows can be shared out freely.

pub mod general;

use crate::abi::{Array, Pool, Recurrence};
use crate::isa::math;
use crate::recurrence::Sizes;
use crate::recurrence::schedule::Packing;
use crate::recurrence::step::{self, OverSlots};
use crate::tile::scalar;

/// The ε of the two lengths.
const EPSILON: f32 = 1e-6;

/// One call's arguments. A kernel may assume that every array has the shape given here.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// `[tokens, groups, dstate]`.
    pub q: Array<3>,
    /// `[tokens, groups, dstate]`.
    pub k: Array<3>,
    /// `[tokens, heads, headdim]`.
    pub v: Array<3>,
    /// `[tokens, heads, headdim]`, written.
    pub out: Array<3>,
    /// `[tokens, heads, dstate]`. GDN's last stride is 0.
    pub gate: Array<3>,
    /// `[tokens, heads]`.
    pub beta: Array<2>,
    /// `[heads]`.
    pub a_log: Array<1>,
    /// `[heads, dstate]`, as `gate` is.
    pub dt_bias: Array<2>,
    /// The rows.
    pub packing: Packing,
    /// States of `[heads, headdim, dstate]`, read and written.
    pub pool: Pool,
    /// The extents named above.
    pub sizes: Sizes,
    /// Which delta rule it is.
    pub recurrence: Recurrence,
    /// What multiplies the queries.
    pub scale: f32,
    /// What multiplies β.
    pub beta_scale: f32,
    /// The bound of the sigmoid's gate, or 0 for the softplus.
    pub lower_bound: f32,
}

/// One step's arguments.
pub type Step = step::Step<Problem>;

impl OverSlots for Problem {
    #[inline(always)]
    fn packing(&self) -> &Packing {
        &self.packing
    }

    #[inline(always)]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline(always)]
    fn out(&self) -> &Array<3> {
        &self.out
    }
}

impl Problem {
    /// g, given α and `gate + dt_bias`.
    #[inline(always)]
    fn log_decay(&self, alpha: f32, biased: f32) -> f32 {
        match self.lower_bound < 0.0 {
            true => self.lower_bound * scalar::sigmoid(alpha * biased),
            false => -alpha * scalar::softplus(biased),
        }
    }
}

/// What normalises a key or a query, given the sum of its squares.
#[inline(always)]
fn inverse_length(squares: f32) -> f32 {
    math::rsqrt(squares + EPSILON)
}
