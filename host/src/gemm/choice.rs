//! Which tuned kernel takes a product, and how many ways it splits K: whichever is estimated to end first.

use std::fmt;

use ferromamba_kernels::entry::{
    GEMM_NARROW, GEMM_STREAMING, GEMM_TILED, GEMM_WIDE, Kernel, Narrow, Streaming, Tiled, Wide,
};
use ferromamba_kernels::ops::gemm::mma::{streaming, tiled};
use ferromamba_kernels::ops::gemm::narrow::{Fusion, Source};
use ferromamba_kernels::ops::gemm::{self as kernels, Problem};

use super::{bytes, mma, narrow, wgmma_runs_on, wide};
use crate::runtime::driver::Launch;
use crate::{DType, Device, DeviceInfo, Result};

// Times are in nanoseconds, fitted to an H200's, which `ferromamba bench --each` sets against the estimates.
/// A launch, and its first stage's trip from DRAM.
const START: f32 = 1000.0;
/// The share of its nominal time that DRAM is given. The rest comes from what it fails to hide.
const DRAM: f32 = 0.8;
/// One row of a stage, on its way through an SM's shared memory.
const STAGE_ROW: f32 = 1.17;
/// A stage's round trip, under load.
const STAGE_TRIP: f32 = 840.0;
/// One output's block of K on the tensor cores.
const PRODUCT: f32 = 0.0152;
/// How much of the shorter of a stage's loads and its products is not hidden.
const EXPOSED: f32 = 0.385;
/// A scaled block of K in a warpgroup that overlaps nothing: its waits, and each output.
const LONE_BLOCK: [f32; 2] = [120.0, 0.0207];
/// Storing one output of a block's last tile, in the wide kernel and in the narrow one.
const STORE: [f32; 2] = [0.107, 0.227];
/// Adding up a split tile: its barriers, and each output.
const REDUCE: [f32; 2] = [430.0, 0.133];
/// Starting another wave of blocks.
const WAVE: f32 = 465.0;
/// A fused norm, which each of an SM's blocks works out for the whole row.
const NORM: f32 = 3000.0;

/// The most tokens for which the narrow and the streaming kernels are tried. Beyond them, wide tiles fill any card.
const MOST_NARROW_TOKENS: u32 = 2048;

/// One way to run a product.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each is a row of the table, and its kernel")]
pub enum Choice {
    Narrow {
        row: &'static Narrow,
        kernel: &'static Kernel<kernels::narrow::Params>,
        split: u32,
    },
    /// These all give a row the same bits, in any batch.
    Wide {
        row: &'static Wide,
        kernel: &'static Kernel<kernels::wide::Params>,
    },
    Streaming {
        row: &'static Streaming,
        kernel: &'static Kernel<streaming::Params>,
        split: u32,
    },
    /// So do these, among themselves.
    Tiled {
        row: &'static Tiled,
        kernel: &'static Kernel<Problem>,
    },
}

impl Choice {
    /// The narrow kernel's rows that are `wanted`, each with every split up to `most_split`.
    pub fn narrow(
        operands: DType,
        wanted: impl Fn(&Narrow) -> bool,
        most_split: u32,
    ) -> impl Iterator<Item = Self> {
        (GEMM_NARROW.iter())
            .filter(move |(row, _)| {
                row.operands == operands && row.fusion == Fusion::None && wanted(row)
            })
            .flat_map(move |(row, kernel)| {
                (1..=most_split).map(move |split| Self::Narrow { row, kernel, split })
            })
    }

    /// Each of the wide kernel's rows.
    pub fn wide(operands: DType) -> impl Iterator<Item = Self> {
        let rows = GEMM_WIDE.iter().filter(move |(row, _)| row.operands == operands);
        rows.map(|(row, kernel)| Self::Wide { row, kernel })
    }

    /// The narrow choices that may be the best for a problem. There is always one.
    pub fn narrow_for(problem: &Problem) -> impl Iterator<Item = Self> {
        let shortest = problem.m.next_power_of_two().clamp(8, 64) as usize;
        let is_short = problem.m <= 64;
        let wanted = move |row: &Narrow| row.tokens == shortest || row.tokens > 64 && !is_short;
        let most_split = (problem.k_blocks() / 2).clamp(1, kernels::narrow::MAX_SPLIT);
        Self::narrow(problem.weights.dtype, wanted, most_split)
    }

    /// Each of the streaming kernel's rows for activations and weights of these types, with every split.
    pub fn streaming(operands: [DType; 2]) -> impl Iterator<Item = Self> {
        let rows = GEMM_STREAMING
            .iter()
            .filter(move |(row, _)| [row.activations, row.weights] == operands);
        rows.flat_map(|(row, kernel)| {
            (0..=streaming::WARPS.ilog2()).map(move |level| Self::Streaming {
                row,
                kernel,
                split: 1 << level,
            })
        })
    }

    /// The same for the tiled kernel.
    pub fn tiled(operands: [DType; 2]) -> impl Iterator<Item = Self> {
        let rows =
            GEMM_TILED.iter().filter(move |(row, _)| [row.activations, row.weights] == operands);
        rows.map(|(row, kernel)| Self::Tiled { row, kernel })
    }

    /// All the choices that may be the best for a problem on a card.
    pub fn all_for(
        problem: &Problem,
        batch_invariant: bool,
        info: &DeviceInfo,
    ) -> impl Iterator<Item = Self> {
        let operands = [problem.activations.dtype, problem.weights.dtype];
        let has_wgmma =
            operands[0] == operands[1] && wgmma_runs_on(info.compute_capability).is_ok();
        let is_few = !batch_invariant && problem.m <= MOST_NARROW_TOKENS;
        let is_many = batch_invariant || problem.m > if has_wgmma { 64 } else { 32 };
        let narrow = (has_wgmma && is_few).then(|| Self::narrow_for(problem));
        let wide = (has_wgmma && is_many).then(|| Self::wide(operands[1]));
        let streaming = (!has_wgmma && is_few).then(|| Self::streaming(operands));
        let tiled = (!has_wgmma && is_many).then(|| Self::tiled(operands));
        (narrow.into_iter().flatten().chain(wide.into_iter().flatten()))
            .chain(streaming.into_iter().flatten().chain(tiled.into_iter().flatten()))
    }

    /// Whether it gives a row the same bits in any batch.
    pub fn is_batch_invariant(self) -> bool {
        matches!(self, Self::Wide { .. } | Self::Tiled { .. })
    }

    /// The first of those with the least estimate, when the activations may be made from a `source`.
    pub fn best(
        choices: impl Iterator<Item = Self>,
        problem: &Problem,
        source: Option<&Source>,
        info: &DeviceInfo,
    ) -> Self {
        let norms = |choice: Self| match (choice, source) {
            (Self::Narrow { split, .. }, Some(source))
                if source.gate.is_present() && choice.fuses(source, problem.m) =>
            {
                (choice.tiles(problem) * split as f32 / info.multiprocessors as f32).ceil()
            }
            _ => 1.0,
        };
        let estimates = choices
            .map(|choice| (choice.estimate_ns(problem, info) + NORM * norms(choice), choice));
        estimates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the tuned kernels take this type").1
    }

    /// A tile's tokens and features.
    fn tile(self) -> [u32; 2] {
        match self {
            Self::Narrow { row, .. } => [row.tokens as u32, row.features as u32],
            Self::Wide { row, .. } => [row.tokens as u32, row.features as u32],
            Self::Streaming { row, split, .. } => mma::streaming_tile(row, split),
            Self::Tiled { row, .. } => [row.tokens as u32, tiled::FEATURES],
        }
    }

    fn tiles(self, problem: &Problem) -> f32 {
        let [tokens, features] = self.tile();
        problem.m.div_ceil(tokens) as f32 * problem.n.div_ceil(features) as f32
    }

    /// The busiest SM's time and DRAM's, which partly hide one another, and then what nothing hides.
    pub fn estimate_ns(self, problem: &Problem, info: &DeviceInfo) -> f32 {
        let (Problem { m, weights, .. }, k_blocks) = (*problem, problem.k_blocks());
        let [tokens, features] = self.tile();
        let outputs = (tokens * features) as f32;
        let (loads, products) = (STAGE_ROW * (tokens.min(m) + features) as f32, PRODUCT * outputs);
        let block = loads.max(products) + EXPOSED * loads.min(products);
        // With no room for one cluster, this is infinite.
        let tiles_each = |split| (self.tiles(problem) / info.clusters_at_once(split) as f32).ceil();

        let (busy, end) = match self {
            Self::Streaming { row, split, .. } => {
                return mma::streaming_ns(row, split, problem, info);
            }
            Self::Tiled { row, .. } => return mma::tiled_ns(row, problem, info),
            // A tile's outputs leave during the next, at the cost of about two blocks.
            Self::Wide { .. } => {
                (tiles_each(1) * (k_blocks + 2) as f32 * block, STORE[0] * outputs)
            }
            Self::Narrow { row, split, .. } => {
                let waves = (tiles_each(split) / row.resident_blocks as f32).ceil();
                let mut latency = STAGE_TRIP / row.stages as f32;
                if weights.dtype == DType::F8E4M3 {
                    let warpgroups = (row.teams * tokens.div_ceil(64)) as f32;
                    latency = latency.max((LONE_BLOCK[0] + LONE_BLOCK[1] * outputs) / warpgroups);
                }
                let step = f32::max(tiles_each(split) * block, waves * latency);
                let reduce = if split > 1 { REDUCE[0] + REDUCE[1] * outputs } else { 0.0 };
                let end = waves * (WAVE + STORE[1] * outputs) - WAVE + tiles_each(split) * reduce;
                (k_blocks.div_ceil(split) as f32 * step, end)
            }
        };
        START + busy.hypot(DRAM * bytes(problem) / info.dram_bytes_per_ns) + end
    }

    /// Whether it can make this many tokens from a source itself.
    pub fn fuses(self, source: &Source, tokens: u32) -> bool {
        matches!(self, Self::Narrow { row, .. } if narrow::fused_kernel(row, source, tokens).is_some())
    }

    /// The launch for a problem that the tuned kernels accept. It may be `fused` if this [`Self::fuses`].
    pub fn launch(
        self,
        device: &Device,
        problem: Problem,
        fused: Option<Source>,
    ) -> Result<Launch> {
        match self {
            Self::Narrow { row, kernel, split } => {
                narrow::launch(device, problem, (row, kernel), split, fused)
            }
            Self::Wide { row, kernel } => wide::launch(device, problem, (row, kernel)),
            Self::Streaming { kernel, split, .. } => {
                mma::launch(kernel, &problem, self.tile(), streaming::Params { problem, split })
            }
            Self::Tiled { kernel, .. } => mma::launch(kernel, &problem, self.tile(), problem),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Narrow { kernel, split, .. } => write!(f, "{} split {split}", kernel.entry.name),
            Self::Wide { kernel, .. } => f.write_str(kernel.entry.name),
            Self::Streaming { kernel, split, .. } => {
                write!(f, "{} split {split}", kernel.entry.name)
            }
            Self::Tiled { kernel, .. } => f.write_str(kernel.entry.name),
        }
    }
}

impl fmt::Debug for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
