//! The kernel for few tokens, and its choice of tile and split.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{self, Kernel};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::gemm::{Problem, narrow};

use super::{encode, is_scaled};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{clusters_at_once, grid};
use crate::{Device, Result};

/// A block needs this many blocks of K for splitting to pay for the reduction.
const MIN_K_BLOCKS: u32 = 4;

struct Variant {
    /// Tokens and features.
    tile: [u32; 2],
    e4m3: &'static Kernel<narrow::Params>,
    bf16: &'static Kernel<narrow::Params>,
}

static VARIANTS: [Variant; 4] = [
    Variant { tile: [8, 64], e4m3: &entry::NARROW_8, bf16: &entry::NARROW_8_BF16 },
    Variant { tile: [16, 64], e4m3: &entry::NARROW_16, bf16: &entry::NARROW_16_BF16 },
    Variant { tile: [32, 64], e4m3: &entry::NARROW_32, bf16: &entry::NARROW_32_BF16 },
    Variant { tile: [64, 64], e4m3: &entry::NARROW_64, bf16: &entry::NARROW_64_BF16 },
];
/// For when the last of those has an SM for each tile.
static DEEP: Variant =
    Variant { tile: [64, 64], e4m3: &entry::NARROW_64_DEEP, bf16: &entry::NARROW_64_DEEP_BF16 };
/// For when it has more tiles than fit on the device at once.
static BROAD: Variant =
    Variant { tile: [64, 192], e4m3: &entry::NARROW_64X192, bf16: &entry::NARROW_64X192_BF16 };

impl Variant {
    fn tiles(&self, problem: &Problem) -> Result<u32> {
        grid("out", &[problem.m.div_ceil(self.tile[0]), problem.n.div_ceil(self.tile[1])])
    }

    fn choose(problem: &Problem, multiprocessors: u32) -> Result<&'static Self> {
        let [fewer @ .., most] = &VARIANTS;
        if let Some(variant) = fewer.iter().find(|variant| problem.m <= variant.tile[0]) {
            return Ok(variant);
        }
        Ok(match most.tiles(problem)?.div_ceil(multiprocessors) {
            1 => &DEEP,
            rounds if rounds <= most.e4m3.entry.resident_blocks => most,
            _ => &BROAD,
        })
    }
}

/// The number of tokens from which the wide kernel is faster, for `n` features.
pub fn threshold(device: &Device, n: usize) -> usize {
    let [tokens, features] = DEEP.tile.map(|extent| extent as usize);
    let fills_device = 4 * n.div_ceil(features) >= 3 * device.info().multiprocessors;
    if fills_device { tokens + 1 } else { 2 * tokens + 1 }
}

/// The most blocks for each tile that still leave every block of the grid an SM to itself.
fn split(tiles: u32, k_blocks: u32, multiprocessors: u32) -> u32 {
    let most = (k_blocks / MIN_K_BLOCKS).min(narrow::MAX_SPLIT);
    (2..=most).rev().find(|&split| tiles <= clusters_at_once(split, multiprocessors)).unwrap_or(1)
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
    let variant = Variant::choose(&problem, multiprocessors)?;
    let ([tokens, features], tiles) = (variant.tile, variant.tiles(&problem)?);
    let split = forced_split.unwrap_or_else(|| split(tiles, problem.k_blocks(), multiprocessors));

    let mut params = narrow::Params {
        activations: TensorMap::ABSENT,
        weights: encode(device, &problem.weights, [n, k], features)?,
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
        params.activations = encode(device, &problem.activations, [m, k], tokens)?;
        if is_scaled(&problem) { variant.e4m3 } else { variant.bf16 }
    };
    let blocks = grid("out", &[tiles, split])?;
    let launch = Launch::new(kernel, blocks, params).in_clusters_of(split).early();
    // Launched early, blocks go to the first SMs that have room, two or three to each if they fit. So
    // where each can have its own, it asks for over half of the shared memory.
    let over_half = device.info().shared_bytes_per_block / 2 + 1024;
    let wanted = if blocks <= multiprocessors { over_half } else { 0 };
    Ok(launch.with_extra_shared(wanted.saturating_sub(kernel.entry.shared_bytes)))
}
