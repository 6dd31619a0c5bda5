//! The kernel for few tokens, and its choice of tile, split and fusion.

use ferromamba_kernels::abi::{Array, TensorMap};
use ferromamba_kernels::entry::{
    Kernel, NARROW_8, NARROW_8_FUSED, NARROW_16, NARROW_16_FUSED, NARROW_32, NARROW_64,
};
use ferromamba_kernels::ops::fp8::gemm::{Problem, narrow};

use super::{check, encode, tuned_reaches, tuned_takes};
use crate::driver::Launch;
use crate::fp8::{LinearCall, LinearConfig, LinearKernel, Scaling};
use crate::plan::{ACTIVATIONS, Verdict, decline_unless, grid, has_aligned_rows, is_hopper};
use crate::{Device, Plan, Result};

const FEATURES: u32 = narrow::FEATURES as u32;
/// A block needs this many blocks of K for splitting to pay for the reduction.
const MIN_K_BLOCKS: u32 = 4;
/// How much of the weights is fetched while the previous kernel finishes.
const EARLY_BYTES: u32 = 8 << 20;

struct Variant {
    tokens: u32,
    kernel: &'static Kernel<narrow::Params>,
    fused: Option<&'static Kernel<narrow::Params>>,
}

static VARIANTS: [Variant; 4] = [
    Variant { tokens: 8, kernel: &NARROW_8, fused: Some(&NARROW_8_FUSED) },
    Variant { tokens: 16, kernel: &NARROW_16, fused: Some(&NARROW_16_FUSED) },
    Variant { tokens: 32, kernel: &NARROW_32, fused: None },
    Variant { tokens: 64, kernel: &NARROW_64, fused: None },
];

/// The number of tokens from which the persistent kernel is faster.
pub fn swap_ab_threshold(device: &Device, config: &LinearConfig) -> usize {
    let fills_device = 4 * config.n.div_ceil(narrow::FEATURES) >= 3 * device.info().multiprocessors;
    if fills_device { 65 } else { 129 }
}

/// For few tokens on Hopper: operands swapped, K split over a cluster and summed in a fixed order,
/// and for the fewest tokens the quantiser fused in. The split follows the batch, so it is not
/// batch-invariant.
#[derive(Clone, Debug, Default)]
pub struct SwapAbKernel {
    forced_split: Option<u32>,
}

impl SwapAbKernel {
    /// The kernel with each of its splits forced.
    #[cfg(feature = "cli")]
    pub(crate) fn variants() -> impl Iterator<Item = Self> {
        (1..=narrow::MAX_SPLIT).map(|split| Self { forced_split: Some(split) })
    }
}

/// The most blocks for each tile that still leave every block of the grid an SM to itself.
fn split(tiles: u32, k_blocks: u32, multiprocessors: u32) -> u32 {
    (multiprocessors / tiles).min(k_blocks / MIN_K_BLOCKS).clamp(1, narrow::MAX_SPLIT)
}

/// The activations, if the kernel can quantise them itself.
fn fusable(call: &LinearCall<'_>) -> Option<Array<2>> {
    let (x, _) = call.unquantized.as_ref()?;
    let is_grouped = matches!(call.config.activation_scaling, Scaling::PerGroup(_));
    (is_grouped
        && ACTIVATIONS.contains(&x.dtype)
        && has_aligned_rows(x, 16)
        && crate::tune("FUSE", 1) == 1)
        .then_some(*x)
}

impl LinearKernel for SwapAbKernel {
    fn name(&self) -> String {
        let split = self.forced_split.map(|split| format!(" with K split {split} ways"));
        format!("the swap-AB kernel{}", split.unwrap_or_default())
    }

    fn is_supported(&self, compute_capability: Option<(u32, u32)>) -> Verdict {
        compute_capability.map_or(Ok(()), is_hopper)
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        tuned_takes(config)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        let problem @ Problem { m, n, k, .. } = call.problem;
        check(self, call, || {
            decline_unless!(!call.config.batch_invariant, "it is not batch-invariant");
            tuned_reaches(&problem)
        })?;
        let [.., widest] = &VARIANTS;
        let variant = VARIANTS
            .iter()
            .find(|variant| m.min(crate::tune("TOKENS", 64)) <= variant.tokens)
            .unwrap_or(widest);
        let across = n.div_ceil(FEATURES);
        let tiles = grid("out", &[m.div_ceil(variant.tokens), across])?;
        let multiprocessors = call.device().info().multiprocessors as u32;
        let split =
            self.forced_split.unwrap_or_else(|| split(tiles, problem.k_blocks(), multiprocessors));
        let blocks = grid("out", &[tiles, split])?;

        let mut params = narrow::Params {
            activations: TensorMap::ABSENT,
            weights: encode(call, &problem.weights, [n, k], FEATURES)?,
            problem,
            unquantized: Array::ABSENT,
            ue8m0: call.config.ue8m0,
            early_blocks: (crate::tune("EARLY", EARLY_BYTES >> 20) << 20)
                / (FEATURES * 128)
                / (across * split),
            tune: crate::tune("TUNE", 0),
        };
        let launch =
            |kernel, params| Launch::new(kernel, blocks, params).in_clusters_of(split).early();
        if let Some((kernel, x)) = variant.fused.zip(fusable(call)) {
            params.unquantized = x;
            (params.problem.activations, params.problem.activation_scales) =
                (Array::ABSENT, Array::ABSENT);
            // SAFETY: `check` and `fusable` cover the kernel's needs, and it uses the call's arrays.
            return Ok(unsafe { call.planner.clone().finish(vec![launch(kernel, params)]) });
        }
        params.activations = encode(call, &problem.activations, [m, k], variant.tokens)?;
        // SAFETY: `check` covers the kernel's needs, and the maps are of the call's arrays.
        Ok(unsafe { call.quantize_and(launch(variant.kernel, params)) })
    }
}
