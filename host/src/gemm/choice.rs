//! Which tuned kernel takes a product, and how many ways it splits K: whichever is estimated to end first.

use std::fmt;

use ferromamba_kernels::entry::{GEMM_NARROW, GEMM_WIDE, Kernel, Narrow, Wide};
use ferromamba_kernels::ops::gemm::narrow::{Fusion, Source};
use ferromamba_kernels::ops::gemm::{self as kernels, Problem};

use super::{narrow, wide};
use crate::runtime::driver::Launch;
use crate::{DType, Device, DeviceInfo, Result};

// Times are in nanoseconds, from an H100's. `ferromamba bench --each` sets them against measured ones.
/// A launch, and its first stage's trip from DRAM.
const START: f32 = 1000.0;
/// One byte from DRAM, if there were one SM.
const DRAM_BYTE: f32 = 0.044;
/// One row of a stage, on its way through an SM's shared memory.
const STAGE_ROW: f32 = 1.5;
/// A stage's round trip, under load.
const STAGE_TRIP: f32 = 1300.0;
/// One output's block of K on the tensor cores, in bf16 and with scales.
const PRODUCT: [f32; 2] = [0.017, 0.0203];
/// A block of K in a warpgroup that overlaps nothing: its waits, and each output.
const LONE_BLOCK: [f32; 2] = [130.0, 0.025];
/// Storing one output of a block's last tile.
const STORE: f32 = 0.1;
/// Adding up a split tile: its barriers, and each output.
const REDUCE: [f32; 2] = [600.0, 0.2];

/// The most tokens for which the narrow kernel is tried. Beyond them, wide tiles fill any card.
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
}

/// The time of two things that hide one another, but for a `share` of the shorter.
fn overlapped([a, b]: [f32; 2], share: f32) -> f32 {
    a.max(b) + share * a.min(b)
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

    /// All the choices that may be the best for a problem.
    pub fn all_for(problem: &Problem, batch_invariant: bool) -> impl Iterator<Item = Self> {
        let has_narrow = !batch_invariant && problem.m <= MOST_NARROW_TOKENS;
        let narrow = has_narrow.then(|| Self::narrow_for(problem));
        let wide = (batch_invariant || problem.m > 64).then(|| Self::wide(problem.weights.dtype));
        narrow.into_iter().flatten().chain(wide.into_iter().flatten())
    }

    /// The first of those with the least estimate.
    pub fn best(choices: impl Iterator<Item = Self>, problem: &Problem, info: &DeviceInfo) -> Self {
        let estimates = choices.map(|choice| (choice.estimate_ns(problem, info), choice));
        estimates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the tuned kernels take this type").1
    }

    /// The busiest SM's time, or DRAM's if that is longer, and then what nothing hides.
    pub fn estimate_ns(self, problem: &Problem, info: &DeviceInfo) -> f32 {
        let (Problem { m, n, k, weights, .. }, k_blocks) = (*problem, problem.k_blocks());
        let (tokens, features) = match self {
            Self::Narrow { row, .. } => (row.tokens as u32, row.features as u32),
            Self::Wide { row, .. } => (row.tokens as u32, row.features as u32),
        };
        let tiles = m.div_ceil(tokens) as f32 * n.div_ceil(features) as f32;
        let outputs = (tokens * features) as f32;
        let product = PRODUCT[usize::from(weights.dtype == DType::F8E4M3)];
        let block = overlapped([STAGE_ROW * (tokens + features) as f32, product * outputs], 0.2);
        // With no room for one cluster, this is infinite.
        let tiles_each = |split| (tiles / info.clusters_at_once(split) as f32).ceil();

        let (busy, end) = match self {
            // A tile's outputs leave during the next, at the cost of about one block.
            Self::Wide { .. } => (tiles_each(1) * (k_blocks + 1) as f32 * block, STORE * outputs),
            Self::Narrow { row, split, .. } => {
                let waves = (tiles_each(split) / row.resident_blocks as f32).ceil();
                let warpgroups = (row.teams * tokens.div_ceil(64)) as f32;
                let lone = (LONE_BLOCK[0] + LONE_BLOCK[1] * outputs) / warpgroups;
                let latency = lone.max(STAGE_TRIP / row.stages as f32);
                let step = f32::max(tiles_each(split) * block, waves * latency);
                let reduce = if split > 1 { REDUCE[0] + REDUCE[1] * outputs } else { 0.0 };
                let end = waves * (START + STORE * outputs) - START + tiles_each(split) * reduce;
                (k_blocks.div_ceil(split) as f32 * step, end)
            }
        };
        let [m, n, k] = [m, n, k].map(|extent| extent as f32);
        let bytes = (m + n) * k * weights.dtype.size_bytes() as f32 + 2.0 * m * n;
        START + overlapped([busy, bytes * DRAM_BYTE / info.multiprocessors as f32], 0.1) + end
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
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Narrow { kernel, split, .. } => write!(f, "{} split {split}", kernel.entry.name),
            Self::Wide { kernel, .. } => f.write_str(kernel.entry.name),
        }
    }
}

impl fmt::Debug for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
