//! The Mamba2 recurrence. For each sequence and head, and each token in order:
//!
//! ```text
//! δ = clamp(softplus(dt + dt_bias), dt_limit)
//! S = exp(A δ) S + δ x Bᵀ                       (headdim x dstate)
//! y = (S C + D x) silu(z)
//! ```
//!
//! Head `h` takes B and C from group `h / (heads / groups)`.

mod kernels;
mod prefill;

pub use prefill::{Prefill, Snapshots};

use crate::View;

/// The recurrence's required inputs. They may have any strides, such as those of column slices of
/// one projection.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// `[tokens, heads, headdim]`, bf16 or f16.
    pub x: View<'a>,
    /// `[tokens, heads]`, any float type: the step size before its bias.
    pub dt: View<'a>,
    /// `[heads]`, any float type: `-exp(A_log)`.
    pub a: View<'a>,
    /// `[tokens, groups, dstate]`, of the type of `x`.
    pub b: View<'a>,
    /// `[tokens, groups, dstate]`, of the type of `x`.
    pub c: View<'a>,
}

/// How tokens are packed into sequences, and where their states are. Both are i32 or i64, and are
/// read on the device, so a replayed graph sees their new values.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// `[batch + 1]`: row `i` has the tokens `cu_seqlens[i]..cu_seqlens[i + 1]`. It starts at 0, and
    /// may end before the tokens do; the outputs beyond it are zero.
    pub cu_seqlens: View<'a>,
    /// `[batch]`: each row's slot. A padding row changes no state, and its outputs are zero.
    pub state_indices: View<'a>,
}
