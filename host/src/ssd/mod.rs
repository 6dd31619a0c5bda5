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
mod fold;
mod kernels;
mod options;
mod prefill;
mod recover;
mod replay;

pub use decode::Decode;
use ferromamba_kernels::ops::ssd::Problem;
use ferromamba_kernels::recurrence::Sizes;
use ferromamba_kernels::recurrence::WARPS;
pub use prefill::Prefill;
pub use recover::{Commit, Mamba2Group, Mamba2Step};
pub use replay::Materialize;

pub use crate::recurrence::{
    Accept, Align, Batch, Blocks, Coordinator, Records, Recoverable, RequestTables, Sampled,
    Snapshots, VerifiedRows,
};
use crate::runtime::plan::{Verdict, decline_unless, grid};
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
