//! What each kernel accepts, and how it is launched.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{DELTA_DECODE, DELTA_REPLAY, GDN_REPLAY, Kernel};
use ferromamba_kernels::ops::delta::{Problem, Step, general, replay};
use ferromamba_kernels::recurrence::WARPS;
use ferromamba_kernels::recurrence::step::Form;

use crate::cache::{Recurrence, needs_aligned_parts};
use crate::recurrence::kernels::{
    TUNED_PARTS, delta_kernel, early_blocks, holding_rows, in_shares, in_sweeps, staging_bytes,
    suits_delta,
};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{
    Verdict, decline_unless, first_on, grid, has_aligned_rows, needs_aligned_rows,
};
use crate::{Device, Result};

/// What every tuned kernel needs.
fn accepts(problem: &Problem) -> Verdict {
    suits_delta(&problem.sizes)?;
    needs_aligned_rows("layer", &problem.pool.states, 16)
}

fn needs_aligned(arrays: &[(&str, &Array<3>)], bytes: u64) -> Verdict {
    arrays.iter().try_for_each(|(argument, array)| needs_aligned_rows(argument, array, bytes))
}

/// Whether the tuned prefill takes the problem.
pub fn accepts_prefill(problem: &Problem) -> Verdict {
    let Problem { q, k, v, out, gate, recurrence, .. } = problem;
    accepts(problem)?;
    let arrays = [("q", q), ("k", k), ("v", v), ("out", out), ("gate", gate)];
    let arrays = &arrays[..if *recurrence == Recurrence::Kda { 5 } else { 4 }];
    for (argument, array) in arrays {
        decline_unless!(
            array.dtype == k.dtype,
            "it takes `{argument}` in {}, not {}",
            k.dtype,
            array.dtype
        );
    }
    needs_aligned(arrays, 16)?;
    needs_aligned_parts(&problem.pool.pages, TUNED_PARTS)
}

/// The tuned step's kernel, unless it declines the step.
pub fn for_step(device: &Device, step: &Step) -> Verdict<&'static Kernel<Step>> {
    let problem @ Problem { q, k, v, out, pool, .. } = &step.problem;
    accepts(problem)?;
    if step.form == Form::Plain {
        needs_aligned(&[("q", q), ("k", k)], 8)?;
        let kernels = DELTA_DECODE.iter().filter(|(row, _)| row.rule == problem.recurrence);
        return first_on(device, kernels.map(|&(_, kernel)| kernel));
    }
    decline_unless!(out.dtype == v.dtype, "it takes `out` in the type of `v`, not {}", out.dtype);
    needs_aligned(&[("q", q), ("k", k), ("v", v), ("out", out)], 4)?;
    needs_aligned_parts(&pool.pages, TUNED_PARTS)?;
    let any = delta_kernel(device, DELTA_REPLAY, &problem.sizes, pool.states.dtype)?;
    usual_gdn(step).map_or(Ok(any), |kernel| first_on(device, [kernel]))
}

/// The kernel that does not form the state, if a replay or a verify has one.
fn usual_gdn(step: &Step) -> Option<&'static Kernel<Step>> {
    let Problem { q, k, v, out, packing, pool, recurrence, .. } = &step.problem;
    let is_usual = *recurrence == Recurrence::Gdn
        && packing.max_tokens <= replay::PASS_TOKENS
        && !step.is_linear()
        && [q, k, v, out].iter().all(|array| has_aligned_rows(array, 16));
    let own =
        GDN_REPLAY.iter().find(|(row, _)| (row.0, row.1.state) == (k.dtype, pool.states.dtype));
    own.filter(|_| is_usual).map(|&(_, kernel)| kernel)
}

/// Its launch.
pub fn step(device: &Device, kernel: &'static Kernel<Step>, mut step: Step) -> Result<Launch> {
    if step.form == Form::Plain {
        return in_sweeps(device, kernel, step);
    } else if usual_gdn(&step).is_some() {
        return Ok(Launch::new(kernel, in_shares(device, &mut step)?, step).early());
    }
    let (packing, heads) = (&step.problem.packing, step.problem.sizes.heads);
    step.splits_strips =
        packing.batch as usize * heads as usize <= 2 * device.info().multiprocessors;
    let each = 1 + u32::from(step.splits_strips);
    let blocks = grid("state_indices", &[packing.rows(), heads, each])?;
    // The last pass has all the others' tokens as history, and a linear ring's flush has its one.
    let live = if step.form == Form::Replay { step.appended.window } else { 0 };
    let earlier = packing.max_tokens.saturating_sub(1) / replay::PASS_TOKENS * replay::PASS_TOKENS;
    let entries = (live + earlier).max(u32::from(step.is_linear()) * (live + 1));
    step.early_blocks = early_blocks(&step.problem, WARPS * each);
    Ok(Launch::new(kernel, blocks, step).with_extra_shared(staging_bytes(entries)).early())
}

/// The launch of one of the general kernels, whose `params` are given the rows that a block takes.
pub fn general<P: Send + Sync>(
    device: &Device,
    kernel: &'static Kernel<P>,
    problem: &Problem,
    params: impl FnOnce(u32) -> P,
) -> Result<Launch> {
    let kernel = (kernel, size_of::<general::Column>());
    holding_rows(device, kernel, ("k", problem.sizes), problem.packing.rows(), params)
}
