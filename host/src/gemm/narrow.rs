//! The launch of the kernel for few tokens.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{GEMM_NARROW, Kernel, Narrow};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::gemm::{Problem, narrow};

use super::encode;
use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{Device, Result};

/// 16-bit activations for the kernel to quantise itself, and whether to round their scales up.
pub type Fused = (Array<2>, bool);

/// The kernel that is as a row's, but quantises this many tokens itself.
pub fn fused_kernel(row: &Narrow, tokens: u32) -> Option<&'static Kernel<narrow::Params>> {
    let is_twin = |other: &Narrow| *other == Narrow { is_fused: true, ..*row };
    let twin = GEMM_NARROW.iter().find(|(other, _)| is_twin(other));
    twin.filter(|_| tokens <= narrow::MAX_FUSED_TOKENS).map(|&(_, kernel)| kernel)
}

pub fn launch(
    device: &Device,
    problem: Problem,
    (row, mut kernel): (&Narrow, &'static Kernel<narrow::Params>),
    split: u32,
    fused: Option<Fused>,
) -> Result<Launch> {
    let (Problem { m, n, k, .. }, tokens, features) =
        (problem, row.tokens as u32, row.features as u32);
    let mut params = narrow::Params {
        activations: TensorMap::ABSENT,
        weights: encode(device, &problem.weights, [n, k], features)?,
        problem,
        unquantized: Array::ABSENT,
        ue8m0: false,
    };
    if let Some(fused) = fused {
        kernel = fused_kernel(row, m).expect("the choice fuses");
        (params.unquantized, params.ue8m0) = fused;
        (params.problem.activations, params.problem.activation_scales) =
            (Array::ABSENT, Array::ABSENT);
    } else {
        params.activations = encode(device, &problem.activations, [m, k], tokens)?;
    }
    let blocks = grid("out", &[m.div_ceil(tokens), n.div_ceil(features), split])?;
    let launch = Launch::new(kernel, blocks, params).in_clusters_of(split).early();
    // Launched early, blocks go to the first SMs that have room, two or three to each if they fit. So
    // where each can have its own, it asks for over half of the shared memory.
    let over_half = device.info().shared_bytes_per_block / 2 + 1024;
    let wanted = if blocks as usize <= device.info().multiprocessors { over_half } else { 0 };
    Ok(launch.with_extra_shared(wanted.saturating_sub(kernel.entry.shared_bytes)))
}
