//! The kernel for few tokens, and its choice of tile and split.

use ferromamba_kernels::abi::{Array, TensorMap};
use ferromamba_kernels::entry::{self, Kernel};
use ferromamba_kernels::ops::gemm::{Problem, narrow};

use super::{encode, is_scaled};
use crate::driver::Launch;
use crate::plan::grid;
use crate::{Device, Result};

const FEATURES: u32 = narrow::FEATURES as u32;
/// A block needs this many blocks of K for splitting to pay for the reduction.
const MIN_K_BLOCKS: u32 = 4;

struct Variant {
    tokens: u32,
    e4m3: &'static Kernel<narrow::Params>,
    bf16: &'static Kernel<narrow::Params>,
}

static VARIANTS: [Variant; 4] = [
    Variant { tokens: 8, e4m3: &entry::NARROW_8, bf16: &entry::NARROW_8_BF16 },
    Variant { tokens: 16, e4m3: &entry::NARROW_16, bf16: &entry::NARROW_16_BF16 },
    Variant { tokens: 32, e4m3: &entry::NARROW_32, bf16: &entry::NARROW_32_BF16 },
    Variant { tokens: 64, e4m3: &entry::NARROW_64, bf16: &entry::NARROW_64_BF16 },
];

/// The number of tokens from which the wide kernel is faster, for `n` features.
pub fn threshold(device: &Device, n: usize) -> usize {
    let fills_device = 4 * n.div_ceil(narrow::FEATURES) >= 3 * device.info().multiprocessors;
    if fills_device { 65 } else { 129 }
}

/// The most blocks for each tile that still leave every block of the grid an SM to itself.
fn split(tiles: u32, k_blocks: u32, multiprocessors: u32) -> u32 {
    (multiprocessors / tiles).min(k_blocks / MIN_K_BLOCKS).clamp(1, narrow::MAX_SPLIT)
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
    let (Problem { m, n, k, .. }, [.., widest]) = (problem, &VARIANTS);
    let variant = VARIANTS.iter().find(|variant| m <= variant.tokens).unwrap_or(widest);
    let tiles = grid("out", &[m.div_ceil(variant.tokens), n.div_ceil(FEATURES)])?;
    let split = forced_split
        .unwrap_or_else(|| split(tiles, problem.k_blocks(), device.info().multiprocessors as u32));

    let mut params = narrow::Params {
        activations: TensorMap::ABSENT,
        weights: encode(device, &problem.weights, [n, k], FEATURES)?,
        problem,
        unquantized: Array::ABSENT,
        ue8m0: false,
    };
    let kernel = if let Some(fused) = fused {
        (params.unquantized, params.ue8m0) = fused;
        (params.problem.activations, params.problem.activation_scales) =
            (Array::ABSENT, Array::ABSENT);
        &entry::NARROW_8_FUSED
    } else {
        params.activations = encode(device, &problem.activations, [m, k], variant.tokens)?;
        if is_scaled(&problem) { variant.e4m3 } else { variant.bf16 }
    };
    Ok(Launch::new(kernel, grid("out", &[tiles, split])?, params).in_clusters_of(split).early())
}
