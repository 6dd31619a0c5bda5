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
use ferromamba_kernels::entry::{ByState, Family, Kernel};
use ferromamba_kernels::ops::ssd::Problem;
use ferromamba_kernels::recurrence::Sizes;
use ferromamba_kernels::recurrence::WARPS;
pub use prefill::Prefill;
pub use recover::{Commit, Mamba2Group, Mamba2Step};
pub use replay::Materialize;

use crate::cache::Part;
pub use crate::recurrence::{
    Accept, Align, Batch, Blocks, Coordinator, Records, Recoverable, RequestTables, Sampled,
    Snapshots, VerifiedRows,
};
use crate::runtime::plan::{Verdict, decline_unless, first_on, grid};
use crate::{DType, Device, Result, View};

/// What the tuned replay and fold read in wide runs, besides the states.
const TUNED_PARTS: &[Part] = &[Part::RingX, Part::RingB, Part::Scales];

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

/// The kernel for this dstate, among some that take rows of the state `rows` at a time.
fn tuned_kernel<P>(
    device: &Device,
    by_dstate: impl Iterator<Item = (u32, &'static Kernel<P>)> + Clone,
    &Sizes { headdim, dstate, .. }: &Sizes,
    rows: u32,
) -> Verdict<&'static Kernel<P>> {
    let dstates = by_dstate.clone().map(|(dstate, _)| dstate);
    decline_unless!(
        dstates.clone().any(|own| own == dstate),
        "it takes a dstate of {:?}, not {dstate}",
        Vec::from_iter(dstates)
    );
    decline_unless!(
        headdim.is_multiple_of(rows),
        "it takes a headdim that is a multiple of {rows}, not {headdim}"
    );
    first_on(device, by_dstate.filter(|&(own, _)| own == dstate).map(|(_, kernel)| kernel))
}

/// A family's kernels for one type of state, by dstate.
fn for_state<P>(
    family: Family<ByState, P>,
    state: DType,
) -> impl Iterator<Item = (u32, &'static Kernel<P>)> + Clone {
    family
        .iter()
        .filter(move |(row, _)| row.state == state)
        .map(|&(row, kernel)| (row.dstate, kernel))
}

fn is_bf16(Problem { x, out, .. }: &Problem) -> Verdict {
    decline_unless!(x.dtype == DType::BF16, "it takes bf16, not {}", x.dtype);
    decline_unless!(out.dtype == DType::BF16, "it gives bf16, not {}", out.dtype);
    Ok(())
}
