//! What a plan has decided, for the tests that must reach one path.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::gemm::Problem;
use ferromamba_kernels::ops::gemm::narrow::MAX_SPLIT;
use ferromamba_kernels::ops::ssd::hopper::Params;
use ferromamba_kernels::ops::ssd::mma;

pub use crate::gemm::Choice;
use crate::gemm::wgmma_runs_on;
use crate::{DType, Device, Plan};

/// The parts of an item and the items in a bundle, if a plan has the tuned prefill.
pub fn prefill_split(plan: &Plan<'_>) -> Option<[u32; 2]> {
    let last = plan.launches().last()?;
    let on_hopper =
        last.params_as().map(|Params { partition, .. }| [partition.parts, partition.bundle]);
    on_hopper.or(last.params_as().map(|mma::Params { parts, .. }| [parts.count, 1]))
}

/// Whether a plan has the tuned prefill, and its parts relay their states.
pub fn prefill_relays(plan: &Plan<'_>) -> bool {
    plan.launches()
        .iter()
        .filter_map(|launch| launch.params_as())
        .any(|Params { partition, .. }| partition.relays)
}

/// How many clusters of `blocks` can have an SM for each block.
pub fn clusters_at_once(device: &Device, blocks: u32) -> u32 {
    device.info().clusters_at_once(blocks)
}

/// Every tuned product that a device has for these operands. On `wgmma`, that is each narrow one unsplit and in three,
/// and the first in every split.
pub fn every_kernel(device: &Device, both @ [activations, operands]: [DType; 2]) -> Vec<Choice> {
    if activations != operands || wgmma_runs_on(device.info().compute_capability).is_err() {
        let is_wanted = |choice: &Choice| matches!(choice, Choice::Streaming { row, split, .. } if row.tokens == 8 || [2, 8].contains(split));
        return Choice::streaming(both).filter(is_wanted).chain(Choice::tiled(both)).collect();
    }
    let narrow = Choice::narrow(operands, |_| true, MAX_SPLIT);
    let is_wanted = |choice: &Choice| matches!(choice, Choice::Narrow { row, split, .. } if row.tokens == 8 || [1, 3].contains(split));
    narrow.filter(is_wanted).chain(Choice::wide(operands)).collect()
}

/// The dozen choices for a product that the cost model likes best, in order, with its microseconds.
pub fn likely_choices(
    device: &Device,
    operands: [DType; 2],
    shape: [usize; 3],
) -> Vec<(Choice, f32)> {
    let ([m, n, k], absent) = (shape.map(|extent| extent as u32), Array::ABSENT);
    let problem = Problem {
        activations: Array { dtype: operands[0], ..absent },
        activation_scales: absent,
        weights: Array { dtype: operands[1], ..absent },
        block_scales: absent,
        channel_scales: Array::ABSENT,
        bias: Array::ABSENT,
        out: absent,
        m,
        n,
        k,
    };
    let estimate = |choice: Choice| (choice, choice.estimate_ns(&problem, device.info()) / 1e3);
    let mut all: Vec<_> = Choice::all_for(&problem, false, device.info()).map(estimate).collect();
    all.sort_by(|a, b| a.1.total_cmp(&b.1));
    all.into_iter().filter(|(_, us)| us.is_finite()).take(12).collect()
}
