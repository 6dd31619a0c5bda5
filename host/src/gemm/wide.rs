//! The launch of the kernel for many tokens.

use ferromamba_kernels::entry::{Kernel, Wide};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::gemm::{Problem, wide};

use super::{encode, operand};
use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{Device, Result};

/// Tokens in a band of tiles.
const BAND_TOKENS: u32 = 2048;

pub fn launch(
    device: &Device,
    problem: Problem,
    (row, kernel): (&Wide, &'static Kernel<wide::Params>),
) -> Result<Launch> {
    let (Problem { m, n, k, .. }, multiprocessors) =
        (problem, device.info().multiprocessors as u32);
    let [tokens, features] = [row.tokens as u32, row.features as u32];
    let [down, across] = [m.div_ceil(tokens), n.div_ceil(features)];
    // A pair shares the larger operand, if the tiles pair up that way.
    let cluster = match (down % 2, across % 2) {
        (0, 0) if features > tokens => [2, 1],
        (_, 0) => [1, 2],
        (0, _) => [2, 1],
        _ => [1, 1],
    };
    let params = wide::Params {
        activations: operand(device, &problem.activations, [m, k], tokens / cluster[1])?,
        weights: operand(device, &problem.weights, [n, k], features / cluster[0])?,
        out: match problem.has_whole_runs(16) {
            true => encode(device, &problem.out, [m, n], wide::OUT_BOX_ROWS)?,
            false => TensorMap::ABSENT,
        },
        problem,
        cluster,
        steps: [down / cluster[0], across / cluster[1]],
        band: (BAND_TOKENS / (tokens * cluster[0])).min(down / cluster[0]),
    };
    let cluster_blocks = cluster[0] * cluster[1];
    let tiles = grid("out", &[down, across])?;
    // The fewest blocks that need no more rounds: the others would only use power.
    let rounds = tiles.div_ceil(multiprocessors / cluster_blocks * cluster_blocks);
    let blocks = tiles.div_ceil(rounds).next_multiple_of(cluster_blocks);

    Ok(Launch::new(kernel, blocks, params).in_clusters_of(cluster_blocks).early())
}
