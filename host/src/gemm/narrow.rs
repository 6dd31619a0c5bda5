//! The launch of the kernel for few tokens.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{GEMM_NARROW, Kernel, Narrow};
use ferromamba_kernels::ops::gemm::narrow::{
    self, Fusion, MAX_NORM_GROUPS, MAX_NORM_UNITS, NORM_UNIT, Source,
};
use ferromamba_kernels::ops::gemm::{Operand, Problem};
use ferromamba_kernels::ops::rowwise;

use super::operand;
use crate::runtime::driver::Launch;
use crate::runtime::plan::{grid, has_aligned_rows};
use crate::{Device, Result};

/// A norm's inputs as a product's source, if a kernel could take them.
pub fn normed(norm: &rowwise::Problem, ue8m0: bool) -> Option<Source> {
    let rowwise::Problem { x, second: gate, weight, columns, norm_group: group, epsilon, .. } =
        *norm;
    let fits = group.is_multiple_of(NORM_UNIT)
        && columns <= (MAX_NORM_UNITS * NORM_UNIT).min(MAX_NORM_GROUPS.saturating_mul(group));
    let is_aligned =
        has_aligned_rows(&x, 16) && has_aligned_rows(&gate, 16) && has_aligned_rows(&weight, 16);
    let is_usual =
        x.dtype == gate.dtype && !norm.squares.is_present() && !norm.producer.gates_last();
    (fits && is_aligned && is_usual).then_some(Source { x, gate, weight, group, epsilon, ue8m0 })
}

/// The kernel that has a row's tile, and makes this many tokens from a source itself.
pub fn fused_kernel(
    row: &Narrow,
    source: &Source,
    tokens: u32,
) -> Option<&'static Kernel<narrow::Params>> {
    let fusion = if source.gate.is_present() { Fusion::Norm } else { Fusion::Quantize };
    let tile = |row: &Narrow| (row.operands, row.tokens, row.features);
    let twin =
        GEMM_NARROW.iter().find(|(other, _)| other.fusion == fusion && tile(other) == tile(row));
    twin.filter(|_| tokens <= narrow::MAX_FUSED_TOKENS).map(|&(_, kernel)| kernel)
}

pub fn launch(
    device: &Device,
    problem: Problem,
    (row, mut kernel): (&Narrow, &'static Kernel<narrow::Params>),
    split: u32,
    fused: Option<Source>,
) -> Result<Launch> {
    let (Problem { m, n, k, .. }, tokens, features) =
        (problem, row.tokens as u32, row.features as u32);
    let blocks = grid("out", &[m.div_ceil(tokens), n.div_ceil(features), split])?;
    let mut params = narrow::Params {
        activations: Operand::ABSENT,
        weights: operand(device, &problem.weights, [n, k], features)?,
        problem,
        source: fused.unwrap_or(Source::ABSENT),
    };
    if let Some(source) = &fused {
        kernel = fused_kernel(row, source, m).expect("the choice fuses");
        (params.problem.activations, params.problem.activation_scales) =
            (Array::ABSENT, Array::ABSENT);
    } else {
        params.activations = operand(device, &problem.activations, [m, k], tokens)?;
    }
    let launch = Launch::new(kernel, blocks, params).in_clusters_of(split).early();
    // Launched early, blocks go to the first SMs that have room, two or three to each if they fit. So each
    // asks for enough shared memory to spread them. With just over one an SM, that only delays the next kernel.
    let info = device.info();
    let wanted = match (3 * u64::from(blocks / split))
        .div_ceil(info.clusters_at_once(split).max(1).into())
    {
        ..=3 => info.shared_bytes_per_block / 2 + 1024,
        5..=6 => info.shared_bytes_per_block / 3 + 1024,
        _ => 0,
    };
    Ok(launch.with_extra_shared(wanted.saturating_sub(kernel.entry.shared_bytes)))
}
