//! The kernel for few tokens, and its choice of tile and split.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{GEMM_NARROW, Kernel, Narrow};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::gemm::{Problem, narrow};

use super::encode;
use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{Device, DeviceInfo, Result};

/// A block needs this many blocks of K for splitting to pay for the reduction.
const MIN_K_BLOCKS: u32 = 4;

/// The most tokens in a tile, and the fewest features.
const SIDE: usize = 64;

fn tiles(row: &Narrow, problem: &Problem) -> Result<u32> {
    grid("out", &[problem.m.div_ceil(row.tokens as u32), problem.n.div_ceil(row.features as u32)])
}

/// The shortest tile that holds the tokens. Of those, the narrowest that fits on the device all at
/// once, with the deepest ring that does. If none fits, the broadest.
fn choose(
    problem: &Problem,
    is_fused: bool,
    multiprocessors: u32,
) -> &'static (Narrow, &'static Kernel<narrow::Params>) {
    let takes = |row: &Narrow| {
        let holds_tokens = row.tokens >= SIDE.min(problem.m as usize);
        row.operands == problem.weights.dtype && row.is_fused == is_fused && holds_tokens
    };
    let order = |row: &Narrow| {
        let is_resident =
            tiles(row, problem).is_ok_and(|tiles| tiles <= row.resident_blocks * multiprocessors);
        let features = row.features as isize;
        (
            row.tokens,
            !is_resident,
            if is_resident { features } else { -features },
            row.resident_blocks,
        )
    };
    let kernels = GEMM_NARROW.iter().filter(|(row, _)| takes(row));
    kernels.min_by_key(|(row, _)| order(row)).expect("the tuned kernels take this type")
}

/// The number of tokens from which the wide kernel is faster, for `n` features.
pub fn threshold(device: &Device, n: usize) -> usize {
    let fills_device = 4 * n.div_ceil(SIDE) >= 3 * device.info().multiprocessors;
    if fills_device { SIDE + 1 } else { 2 * SIDE + 1 }
}

/// The most blocks for each tile that still leave every block of the grid an SM to itself.
fn split(tiles: u32, k_blocks: u32, info: &DeviceInfo) -> u32 {
    let most = (k_blocks / MIN_K_BLOCKS).min(narrow::MAX_SPLIT);
    (2..=most).rev().find(|&split| tiles <= info.clusters_at_once(split)).unwrap_or(1)
}

/// 16-bit activations for the kernel to quantise itself, and whether to round their scales up.
pub type Fused = (Array<2>, bool);

/// The launch for a problem that the tuned kernels accept. If it is `fused`, it must have at most
/// [`narrow::MAX_FUSED_TOKENS`].
pub fn launch(
    device: &Device,
    problem: Problem,
    forced_split: Option<u32>,
    fused: Option<Fused>,
) -> Result<Launch> {
    let (Problem { m, n, k, .. }, multiprocessors) =
        (problem, device.info().multiprocessors as u32);
    let (row, kernel) = choose(&problem, fused.is_some(), multiprocessors);
    let (tokens, features, tiles) = (row.tokens as u32, row.features as u32, tiles(row, &problem)?);
    let split = forced_split.unwrap_or_else(|| split(tiles, problem.k_blocks(), device.info()));

    let mut params = narrow::Params {
        activations: TensorMap::ABSENT,
        weights: encode(device, &problem.weights, [n, k], features)?,
        problem,
        unquantized: Array::ABSENT,
        ue8m0: false,
    };
    if let Some(fused) = fused {
        (params.unquantized, params.ue8m0) = fused;
        (params.problem.activations, params.problem.activation_scales) =
            (Array::ABSENT, Array::ABSENT);
    } else {
        params.activations = encode(device, &problem.activations, [m, k], tokens)?;
    }
    let blocks = grid("out", &[tiles, split])?;
    let launch = Launch::new(kernel, blocks, params).in_clusters_of(split).early();
    // Launched early, blocks go to the first SMs that have room, two or three to each if they fit. So
    // where each can have its own, it asks for over half of the shared memory.
    let over_half = device.info().shared_bytes_per_block / 2 + 1024;
    let wanted = if blocks <= multiprocessors { over_half } else { 0 };
    Ok(launch.with_extra_shared(wanted.saturating_sub(kernel.entry.shared_bytes)))
}
