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

pub mod gdn_replay;
pub mod general;
pub mod history;
pub(crate) mod plain;
pub mod prefill;
pub mod replay;
mod tokens;

use crate::abi::{Array, Pool, Recurrence};
use crate::isa::{math, thread};
use crate::recurrence::Sizes;
use crate::recurrence::schedule::Packing;
use crate::recurrence::step::{self, OverSlots};
use crate::tile::scalar;

/// The headdim and the dstate of the tuned kernels.
pub const DIM: u32 = 128;
/// Runs of eight that a lane has in a row of their states.
pub(crate) const RUNS: usize = DIM as usize / 32;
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
    fn sizes(&self) -> &Sizes {
        &self.sizes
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

    /// Asks L2 for the lines that have one column of a head's share of a token.
    ///
    /// # Safety
    /// The token, the head and the column must be in range.
    #[inline(always)]
    unsafe fn prefetch_token(&self, token: u32, head: u32, column: u32) {
        let group = head / self.sizes.heads_per_group;
        // SAFETY: the token, the head, its group and the column are in range.
        unsafe {
            self.q.prefetch([token, group, column]);
            self.k.prefetch([token, group, column]);
            self.v.prefetch([token, head, column]);
            self.gate.prefetch([token, head, column]);
            self.beta.prefetch([token, head]);
        }
    }
}

impl Step {
    /// Asks L2 for what a head reads of a row's tokens, if the rows are equally long. A whole warp calls this.
    ///
    /// # Safety
    /// The row and the head must be in range.
    #[inline(always)]
    unsafe fn prefetch_inputs(&self, row: u32, head: u32) {
        let (problem @ Problem { packing, .. }, lane) = (&self.problem, thread::lane());
        // SAFETY: the head and the column are in range, and equally long rows have this token.
        unsafe {
            problem.a_log.prefetch([head]);
            problem.dt_bias.prefetch([head, 4 * lane]);
            if lane / 2 < packing.max_tokens && !packing.cu_seqlens.is_present() {
                problem.prefetch_token(row * packing.max_tokens + lane / 2, head, lane % 2 * 64);
            }
        }
    }
}

/// What normalises a key or a query, given the sum of its squares.
#[inline(always)]
fn inverse_length(squares: f32) -> f32 {
    math::rsqrt(squares + EPSILON)
}
