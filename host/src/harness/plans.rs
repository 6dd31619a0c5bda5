//! What a plan has decided, for the tests that must reach one path.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::gemm::Problem;
use ferromamba_kernels::ops::gemm::narrow::MAX_SPLIT;
use ferromamba_kernels::ops::ssd::hopper::Params;

pub use crate::gemm::Choice;
use crate::{DType, Device, Plan};

/// The parts of an item and the items in a bundle, if a plan has the tuned prefill.
pub fn prefill_split(plan: &Plan<'_>) -> Option<[u32; 2]> {
    let Params { partition, .. } = plan.launches().iter().find_map(|launch| launch.params_as())?;
    Some([partition.parts, partition.bundle])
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

/// Every tuned product for these operands: each narrow one unsplit and in three, and the first in every split.
pub fn every_kernel(operands: DType) -> Vec<Choice> {
    let narrow = Choice::narrow(operands, |_| true, MAX_SPLIT);
    let is_wanted = |choice: &Choice| matches!(choice, Choice::Narrow { row, split, .. } if row.tokens == 8 || [1, 3].contains(split));
    narrow.filter(is_wanted).chain(Choice::wide(operands)).collect()
}

/// The dozen choices for a product that the cost model likes best, in order, with its microseconds.
pub fn likely_choices(device: &Device, operands: DType, shape: [usize; 3]) -> Vec<(Choice, f32)> {
    let ([m, n, k], absent) = (shape.map(|extent| extent as u32), Array::ABSENT);
    let problem = Problem {
        activations: absent,
        activation_scales: absent,
        weights: Array { dtype: operands, ..absent },
        block_scales: absent,
        channel_scales: Array::ABSENT,
        bias: Array::ABSENT,
        out: absent,
        m,
        n,
        k,
    };
    let estimate = |choice: Choice| (choice, choice.estimate_ns(&problem, device.info()) / 1e3);
    let mut all: Vec<_> = Choice::all_for(&problem, false).map(estimate).collect();
    all.sort_by(|a, b| a.1.total_cmp(&b.1));
    all.into_iter().filter(|(_, us)| us.is_finite()).take(12).collect()
}
