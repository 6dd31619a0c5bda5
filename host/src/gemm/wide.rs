//! The kernel for many tokens, and its choice of tile.

use ferromamba_kernels::entry::{self, Kernel};
use ferromamba_kernels::ops::gemm::{Problem, wide};

use super::{encode, is_scaled};
use crate::runtime::driver::Launch;
use crate::runtime::plan::grid;
use crate::{Device, Result};

/// Tokens in a band of tiles.
const BAND_TOKENS: u32 = 2048;

#[derive(Debug)]
pub struct Variant {
    /// Tokens and features.
    pub tile: [u32; 2],
    /// What one block of K takes a tile, measured in e4m3 on an H200.
    block_ns: u64,
    e4m3: &'static Kernel<wide::Params>,
    bf16: &'static Kernel<wide::Params>,
}

pub static VARIANTS: [Variant; 4] = [
    Variant {
        tile: [256, 128],
        block_ns: 760,
        e4m3: &entry::WIDE_256X128,
        bf16: &entry::WIDE_256X128_BF16,
    },
    Variant {
        tile: [128, 192],
        block_ns: 570,
        e4m3: &entry::WIDE_128X192,
        bf16: &entry::WIDE_128X192_BF16,
    },
    Variant {
        tile: [128, 128],
        block_ns: 530,
        e4m3: &entry::WIDE_128X128,
        bf16: &entry::WIDE_128X128_BF16,
    },
    Variant {
        tile: [128, 64],
        block_ns: 320,
        e4m3: &entry::WIDE_128X64,
        bf16: &entry::WIDE_128X64_BF16,
    },
];

impl Variant {
    fn tiles(&self, problem: &Problem) -> [u32; 2] {
        [problem.m.div_ceil(self.tile[0]), problem.n.div_ceil(self.tile[1])]
    }

    /// The time of the busiest SM. Storing a tile costs about as much as a block of K.
    fn cost(&self, problem: &Problem, multiprocessors: u32) -> u64 {
        let tiles: u64 = self.tiles(problem).into_iter().map(u64::from).product();
        let rounds = tiles.div_ceil(multiprocessors.into());
        rounds.saturating_mul(u64::from(problem.k_blocks() + 1) * self.block_ns)
    }
}

/// The launch for a problem that the tuned kernels accept.
pub fn launch(device: &Device, problem: Problem, forced: Option<&Variant>) -> Result<Launch> {
    let (Problem { m, n, k, .. }, multiprocessors) =
        (problem, device.info().multiprocessors as u32);
    let cheapest = || VARIANTS.iter().min_by_key(|variant| variant.cost(&problem, multiprocessors));
    let variant = forced.or_else(cheapest).expect("there are variants");

    let ([tokens, features], [down, across]) = (variant.tile, variant.tiles(&problem));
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
        out: encode(device, &problem.out, [m, n], wide::OUT_BOX_ROWS)?,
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
    let kernel = if is_scaled(&problem) { variant.e4m3 } else { variant.bf16 };
    Ok(Launch::new(kernel, blocks, params).in_clusters_of(cluster_blocks).early())
}
