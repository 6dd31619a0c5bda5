//! The products on `mma`: what each is estimated to take, and its launch.

use ferromamba_kernels::entry::{Kernel, Streaming, Tiled};
use ferromamba_kernels::ops::gemm::Problem;
use ferromamba_kernels::ops::gemm::mma::{streaming, tiled};

use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{DType, DeviceInfo, Result};

// Times are in nanoseconds, fitted to these kernels' on an H100. Only their ratios decide anything.
/// A launch, and its first trip to DRAM.
const START: f32 = 2500.0;
/// One row of a block of K, on its way from L2 into an SM.
const ROW: f32 = 2.4;
/// Widening one such row of codes, in one of an SM's four warps.
const WIDENING: f32 = 0.45;
/// One output's block of K on the tensor cores.
const PRODUCT: f32 = 0.03;
/// A streaming warp's turn, when nothing hides it.
const TURN: f32 = 700.0;
/// The same for a tiled block's.
const BARRIER: f32 = 200.0;

/// A streaming tile's tokens and features.
pub fn streaming_tile(row: &Streaming, split: u32) -> [u32; 2] {
    [row.tokens as u32, row.features as u32 * streaming::WARPS / split]
}

/// A block's warps have these `[tokens, features]` each, and take `turns` of at least `latency`.
struct Work {
    tile: [u32; 2],
    warp: [u32; 2],
    turns: u32,
    latency: f32,
    resident_blocks: u32,
}

impl Work {
    /// The busiest SM's time and DRAM's, which partly hide one another.
    fn estimate_ns(&self, problem: &Problem, info: &DeviceInfo) -> f32 {
        let (Problem { m, n, activations, weights, .. }, [tokens, features]) =
            (*problem, self.tile);
        let tiles = m.div_ceil(tokens) as f32 * n.div_ceil(features) as f32;
        let each = (tiles / info.multiprocessors as f32).ceil();
        let width = (activations.dtype.size_bytes() / weights.dtype.size_bytes()) as u32;
        let widens =
            weights.dtype == DType::F8E4M3 && (width == 2 || info.compute_capability < (8, 9));
        let outputs = (tokens * features) as f32;
        let widened = if widens {
            outputs / self.warp[0] as f32 + (2 - width) as f32 * outputs / self.warp[1] as f32
        } else {
            0.0
        };
        let products = PRODUCT * outputs * if widens { 2.0 } else { 1.0 } + WIDENING * widened;
        let loads = ROW * (width * tokens.min(m) + features) as f32;
        let waits = (each / self.resident_blocks as f32).ceil() * self.turns as f32 * self.latency;
        let busy = waits.hypot(each * problem.k_blocks() as f32 * loads.max(products));
        START + busy.hypot(super::bytes(problem) / info.dram_bytes_per_ns)
    }
}

pub fn streaming_ns(row: &Streaming, split: u32, problem: &Problem, info: &DeviceInfo) -> f32 {
    // Adding up the sums takes about one more.
    let turns = problem.k_blocks().div_ceil(split) + 1;
    let (tile, warp) = (streaming_tile(row, split), [row.tokens as u32, row.features as u32]);
    Work { tile, warp, turns, latency: TURN, resident_blocks: row.resident_blocks }
        .estimate_ns(problem, info)
}

pub fn tiled_ns(
    row: &Tiled,
    kernel: &Kernel<Problem>,
    problem: &Problem,
    info: &DeviceInfo,
) -> f32 {
    let resident_blocks =
        row.resident_blocks.min((info.shared_bytes_per_block / kernel.entry.shared_bytes) as u32);
    let (tile, warp) = ([row.tokens as u32, tiled::FEATURES], [64, row.features as u32]);
    Work {
        tile,
        warp,
        turns: problem.k_blocks() + row.stages as u32,
        latency: BARRIER,
        resident_blocks,
    }
    .estimate_ns(problem, info)
}

/// The launch of a kernel with a block for each tile.
pub fn launch<P: Send + Sync>(
    kernel: &'static Kernel<P>,
    problem: &Problem,
    [tokens, features]: [u32; 2],
    params: P,
) -> Result<Launch> {
    let blocks = grid("out", &[problem.m.div_ceil(tokens), problem.n.div_ceil(features)])?;
    Ok(Launch::new(kernel, blocks, params).early())
}
