//! The kernel for many tokens, and its choice of tile.

use ferromamba_kernels::entry::{GEMM_WIDE, Wide};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::gemm::{Problem, wide};

use super::encode;
use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{Device, Result};

/// Tokens in a band of tiles.
const BAND_TOKENS: u32 = 2048;

fn tile(row: &Wide) -> [u32; 2] {
    [row.tokens as u32, row.features as u32]
}

/// The tokens and features of each kernel's tile.
#[cfg(feature = "cli")]
pub fn tiles(operands: crate::DType) -> impl Iterator<Item = [u32; 2]> {
    GEMM_WIDE.iter().filter(move |(row, _)| row.operands == operands).map(|(row, _)| tile(row))
}

/// The time of the busiest SM. Storing a tile costs about as much as a block of K.
fn cost(row: &Wide, problem: &Problem, multiprocessors: u32) -> u64 {
    let [tokens, features] = tile(row);
    let tiles = u64::from(problem.m.div_ceil(tokens)) * u64::from(problem.n.div_ceil(features));
    let rounds = tiles.div_ceil(multiprocessors.into());
    rounds.saturating_mul(u64::from(problem.k_blocks() + 1) * row.block_ns)
}

/// The launch for a problem that the tuned kernels accept.
pub fn launch(device: &Device, problem: Problem, forced_tile: Option<[u32; 2]>) -> Result<Launch> {
    let (Problem { m, n, k, .. }, multiprocessors) =
        (problem, device.info().multiprocessors as u32);
    let fits = |row: &Wide| {
        row.operands == problem.weights.dtype
            && forced_tile.is_none_or(|forced| forced == tile(row))
    };
    let (row, kernel) = (GEMM_WIDE.iter().filter(|(row, _)| fits(row)))
        .min_by_key(|(row, _)| cost(row, &problem, multiprocessors))
        .expect("the tuned kernels take this type");
    let [tokens, features] = tile(row);
    let [down, across] = [m.div_ceil(tokens), n.div_ceil(features)];
    // A pair shares the larger operand, if the tiles pair up that way.
    let cluster = match (down % 2, across % 2) {
        (0, 0) if features > tokens => [2, 1],
        (_, 0) => [1, 2],
        (0, _) => [2, 1],
        _ => [1, 1],
    };
    let params = wide::Params {
        activations: encode(device, &problem.activations, [m, k], tokens / cluster[1])?,
        weights: encode(device, &problem.weights, [n, k], features / cluster[0])?,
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
