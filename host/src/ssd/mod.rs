//! The Mamba2 recurrence. For each sequence and head, and each token in order:
//!
//! ```text
//! δ = clamp(softplus(dt + dt_bias), dt_limit)
//! S = exp(A δ) S + δ x Bᵀ                       (headdim x dstate)
//! y = (S C + D x) silu(z)
//! ```
//!
//! Head `h` takes B and C from group `h / (heads / groups)`.
//!
//! | To | Use |
//! |---|---|
//! | take in a prompt | [`Prefill`] |
//! | decode, storing the state at each step | [`Decode::new`] |
//! | decode or speculate by ReplaySSM | [`Decode::replay`], [`Accept`], [`Materialize`] |
//! | speculate by RecoverSSM | [`Decode::verify`], [`Commit`], [`Align`], or a [`Coordinator`] |

mod decode;
mod kernels;
mod options;
mod prefill;
mod recover;
mod split;

pub use decode::Decode;
use ferromamba_kernels::ops::ssd::Problem;
pub use prefill::Prefill;
pub use recover::{Mamba2Group, Mamba2Step};

use crate::View;
pub use crate::recurrence::{
    Accept, Align, Batch, Blocks, Commit, Coordinator, Materialize, Records, Recoverable,
    RequestTables, Sampled, Snapshots, VerifiedRows,
};
use crate::runtime::plan::{Verdict, decline_unless};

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

/// What the tuned prefills and replays need of the outputs.
fn gives_activations(Problem { x, out, .. }: &Problem) -> Verdict {
    decline_unless!(out.dtype == x.dtype, "it gives {}, not {}", x.dtype, out.dtype);
    Ok(())
}
