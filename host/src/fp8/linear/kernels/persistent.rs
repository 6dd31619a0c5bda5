//! The kernel for many tokens, and its choice of tile.

use ferromamba_kernels::entry::{Kernel, WIDE_128X64, WIDE_128X128, WIDE_128X192, WIDE_256X128};
use ferromamba_kernels::ops::fp8::gemm::{Problem, wide};

use super::{check, encode, tuned_reaches, tuned_takes};
use crate::driver::Launch;
use crate::fp8::{LinearCall, LinearConfig, LinearKernel};
use crate::plan::{Verdict, grid, is_hopper};
use crate::{Plan, Result};

/// Tokens in a band of tiles.
const BAND_TOKENS: u32 = 2048;

#[derive(Debug)]
struct Variant {
    /// Tokens and features.
    tile: [u32; 2],
    /// What one block of K takes a tile, measured on an H100.
    block_ns: u64,
    kernel: &'static Kernel<wide::Params>,
}

static VARIANTS: [Variant; 4] = [
    Variant { tile: [256, 128], block_ns: 780, kernel: &WIDE_256X128 },
    Variant { tile: [128, 192], block_ns: 600, kernel: &WIDE_128X192 },
    Variant { tile: [128, 128], block_ns: 430, kernel: &WIDE_128X128 },
    Variant { tile: [128, 64], block_ns: 270, kernel: &WIDE_128X64 },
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

/// For many tokens on Hopper: persistent blocks, TMA multicast, and a tile size from a cost model.
/// It is batch-invariant.
#[derive(Clone, Debug, Default)]
pub struct PersistentKernel {
    forced: Option<&'static Variant>,
}

impl PersistentKernel {
    /// The kernel with each of its tile sizes forced.
    #[cfg(feature = "cli")]
    pub(crate) fn variants() -> impl Iterator<Item = Self> {
        VARIANTS.iter().map(|variant| Self { forced: Some(variant) })
    }
}

impl LinearKernel for PersistentKernel {
    fn name(&self) -> String {
        let tile = self.forced.map(|variant| format!(" with tiles of {:?}", variant.tile));
        format!("the persistent kernel{}", tile.unwrap_or_default())
    }

    fn is_supported(&self, compute_capability: Option<(u32, u32)>) -> Verdict {
        compute_capability.map_or(Ok(()), is_hopper)
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        tuned_takes(config)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        let problem @ Problem { m, n, k, .. } = call.problem;
        check(self, call, || tuned_reaches(&problem))?;
        let multiprocessors = call.device().info().multiprocessors as u32;
        let cheapest =
            || VARIANTS.iter().min_by_key(|variant| variant.cost(&problem, multiprocessors));
        let variant = self.forced.or_else(cheapest).expect("there are variants");

        let ([tokens, features], [down, across]) = (variant.tile, variant.tiles(&problem));
        // A pair shares the larger operand, if the tiles pair up that way.
        let cluster = match (down % 2, across % 2) {
            _ if crate::tune("CLUSTER", 2) == 1 => [1, 1],
            (0, 0) if features > tokens => [2, 1],
            (_, 0) => [1, 2],
            (0, _) => [2, 1],
            _ => [1, 1],
        };
        let params = wide::Params {
            activations: encode(call, &problem.activations, [m, k], tokens / cluster[1])?,
            weights: encode(call, &problem.weights, [n, k], features / cluster[0])?,
            out: encode(call, &problem.out, [m, n], wide::OUT_BOX_ROWS)?,
            problem,
            cluster,
            steps: [down / cluster[0], across / cluster[1]],
            band: (crate::tune("BAND", BAND_TOKENS) / (tokens * cluster[0])).min(down / cluster[0]),
        };
        let cluster_blocks = cluster[0] * cluster[1];
        let tiles = grid("out", &[down, across])?;
        // The fewest blocks that need no more rounds: the others would only use power.
        let rounds = tiles.div_ceil(multiprocessors / cluster_blocks * cluster_blocks);
        let blocks = tiles.div_ceil(rounds).next_multiple_of(cluster_blocks);
        let launch =
            Launch::new(variant.kernel, blocks, params).in_clusters_of(cluster_blocks).early();
        // SAFETY: `check` covers the kernel's needs, and the maps are of the call's arrays.
        Ok(unsafe { call.quantize_and(launch) })
    }
}
