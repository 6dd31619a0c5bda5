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

mod coordinator;
mod decode;
mod fold;
mod kernels;
mod options;
mod prefill;
mod recover;
mod replay;

pub use coordinator::{Coordinator, Mamba2Group, Mamba2Step, Recoverable, RequestTables, Sampled};
pub use decode::Decode;
use ferromamba_kernels::ops::ssd::decode::WARPS;
use ferromamba_kernels::ops::ssd::{Problem, Sizes};
pub use prefill::{Prefill, Snapshots};
pub use recover::{Align, Blocks, Commit, Records, VerifiedRows};
pub use replay::{Accept, Materialize};

use crate::plan::{Verdict, decline_unless, grid};
use crate::{DType, Result, View};

const TUNED_DSTATES: [u32; 3] = [64, 128, 256];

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

/// The size of a grid with one warp for each combination of `factors`.
fn warp_grid(factors: &[u32]) -> Result<u32> {
    Ok(grid("state_indices", factors)?.div_ceil(WARPS))
}

/// Whether a tuned kernel, which takes rows of the state `rows` at a time, has this shape.
fn is_tuned_shape(&Sizes { headdim, dstate, .. }: &Sizes, rows: u32) -> Verdict {
    decline_unless!(
        TUNED_DSTATES.contains(&dstate),
        "it takes a dstate of {TUNED_DSTATES:?}, not {dstate}"
    );
    decline_unless!(
        headdim.is_multiple_of(rows),
        "it takes a headdim that is a multiple of {rows}, not {headdim}"
    );
    Ok(())
}

fn is_bf16(Problem { x, out, .. }: &Problem) -> Verdict {
    decline_unless!(x.dtype == DType::BF16, "it takes bf16, not {}", x.dtype);
    decline_unless!(out.dtype == DType::BF16, "it gives bf16, not {}", out.dtype);
    Ok(())
}

/// Picks among a kernel for each of the tuned dstates.
fn by_dstate<T: Copy>(kernels: [T; 3], sizes: &Sizes) -> T {
    kernels[TUNED_DSTATES
        .iter()
        .position(|&dstate| dstate == sizes.dstate)
        .expect("the shape is a tuned one")]
}
