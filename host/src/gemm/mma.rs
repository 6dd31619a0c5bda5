//! The products on `mma`: what each is estimated to take, and its launch.

use ferromamba_kernels::entry::{Kernel, Streaming, Tiled};
use ferromamba_kernels::isa::thread::WARP;
use ferromamba_kernels::ops::gemm::mma::{streaming, tiled};
use ferromamba_kernels::ops::gemm::{DECK, Problem};

use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{DType, DeviceInfo, Result};

// Times are in nanoseconds, fitted to these kernels' on an H200. Only their ratios decide anything.
/// A launch, and its first trip to DRAM.
const START: f32 = 3800.0;
/// What a warp spends on loading one row of a block of K.
const ROW: f32 = 2.2;
/// The same for widening one.
const WIDENING: f32 = 3.0;
/// The same for one output's products.
const PRODUCT: f32 = 0.24;
/// A streaming warp's wait for its loads.
const TURN: f32 = 510.0;
/// Warps that an SM runs at once.
const SCHEDULERS: f32 = 4.0;

/// A streaming tile's tokens and features.
pub fn streaming_tile(row: &Streaming, split: u32) -> [u32; 2] {
    [row.tokens as u32, row.features as u32 * streaming::WARPS / split]
}

/// What a block does. Tiles are `[tokens, features]`.
struct Work {
    tile: [u32; 2],
    warp_tile: [u32; 2],
    warps: u32,
    turns: u32,
    /// Rows that a warp loads in a turn.
    rows: u32,
}

/// How many times as long as the weights' a row of the activations is.
fn width(problem: &Problem) -> u32 {
    (problem.activations.dtype.size_bytes() / problem.weights.dtype.size_bytes()) as u32
}

impl Work {
    /// The busiest SM's time and DRAM's, which partly hide one another. `waits` is a turn's, for so many blocks.
    fn estimate_ns(&self, problem: &Problem, info: &DeviceInfo, waits: impl Fn(f32) -> f32) -> f32 {
        let tiles =
            problem.m.div_ceil(self.tile[0]) as f32 * problem.n.div_ceil(self.tile[1]) as f32;
        let (each, [tokens, features]) =
            ((tiles / info.multiprocessors as f32).ceil(), self.warp_tile);
        let widens = problem.weights.dtype == DType::F8E4M3
            && (width(problem) == 2 || info.compute_capability < (8, 9));
        let products = PRODUCT * (tokens * features) as f32;
        let mut turn = ROW * self.rows as f32 + products;
        if widens {
            turn += products + WIDENING * (features + (2 - width(problem)) * tokens) as f32;
        }
        let busy = self.turns as f32 * (each * self.warps as f32 / SCHEDULERS * turn + waits(each));
        START + busy.hypot(super::bytes(problem) / info.dram_bytes_per_ns)
    }
}

pub fn streaming_ns(row: &Streaming, split: u32, problem: &Problem, info: &DeviceInfo) -> f32 {
    let warp_tile @ [tokens, features] = [row.tokens as u32, row.features as u32];
    let work = Work {
        tile: streaming_tile(row, split),
        warp_tile,
        warps: streaming::WARPS,
        // Adding up the sums takes about one more.
        turns: problem.k_blocks().div_ceil(split) + 1,
        rows: width(problem) * tokens.min(problem.m) + features,
    };
    work.estimate_ns(problem, info, |blocks| TURN * (blocks / row.resident_blocks as f32).ceil())
}

pub fn tiled_ns(row: &Tiled, problem: &Problem, info: &DeviceInfo) -> f32 {
    let (tokens, warps) = (row.tokens as u32, tiled::threads(row.tokens, row.features / 8) / WARP);
    let work = Work {
        tile: [tokens, tiled::FEATURES],
        warp_tile: [DECK, row.features as u32],
        warps,
        turns: problem.k_blocks() + row.stages as u32 - 1,
        rows: (width(problem) * tokens + tiled::FEATURES) / warps,
    };
    work.estimate_ns(problem, info, |_| 0.0)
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
