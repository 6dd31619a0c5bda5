//! Quantisation on a device, alone or fused with what produces the values.

use std::ops::Range;

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::rowwise::{Mode, Problem, Producer};

use super::{QuantFp8, Scaling};
use crate::fp8::QuantizedMut;
use crate::norm::{GatedNorm, RmsNorm};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{CODES, Planner, SCALES};
use crate::runtime::stream::SCRATCH_BYTES;
use crate::{DType, Plan, Result, Stream, Tier, View, ViewMut, rowwise};

#[derive(Debug)]
enum Source<'a> {
    Plain(View<'a>),
    RmsNorm(Box<RmsNorm<'a>>),
    GatedNorm(Box<GatedNorm<'a>>),
    SiluMul(View<'a>),
}

/// Quantises activations. Leading axes fold into rows.
///
/// The scales go wherever the strides of their view say, whatever the [`QuantFp8`]'s layout is. A
/// static scale is copied there.
#[derive(Debug)]
#[must_use]
pub struct Quantize<'a> {
    quant: QuantFp8,
    source: Source<'a>,
    out: QuantizedMut<'a>,
    scale: Option<View<'a>>,
    scale_ub: Option<View<'a>>,
    workspace: Option<ViewMut<'a>>,
    tier: Option<Tier>,
}

impl<'a> Quantize<'a> {
    /// Quantises `x`, which is `[.., columns]` of any float type.
    pub fn new(quant: QuantFp8, x: View<'a>, out: QuantizedMut<'a>) -> Self {
        Self::of(quant, Source::Plain(x), out)
    }

    /// Quantises a norm's result without storing it. With a static scale the norm rounds as vLLM's
    /// does there: after adding the residual, and not before the weight.
    pub fn rms_norm(quant: QuantFp8, norm: RmsNorm<'a>, out: QuantizedMut<'a>) -> Self {
        Self { tier: norm.tier, ..Self::of(quant, Source::RmsNorm(Box::new(norm)), out) }
    }

    /// Quantises a gated norm's result without storing it. The codes are those of the stored result.
    pub fn gated_norm(quant: QuantFp8, norm: GatedNorm<'a>, out: QuantizedMut<'a>) -> Self {
        Self { tier: norm.tier, ..Self::of(quant, Source::GatedNorm(Box::new(norm)), out) }
    }

    /// Quantises `silu(gate) * up`, where each row of `x` is `gate` and then `up`.
    pub fn silu_mul(quant: QuantFp8, x: View<'a>, out: QuantizedMut<'a>) -> Self {
        Self::of(quant, Source::SiluMul(x), out)
    }

    fn of(quant: QuantFp8, source: Source<'a>, out: QuantizedMut<'a>) -> Self {
        Self { quant, source, out, scale: None, scale_ub: None, workspace: None, tier: None }
    }

    /// The one f32 that static scaling needs.
    pub fn scale(self, scale: View<'a>) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// One f32 that bounds the largest magnitude, so that larger values saturate. It goes with
    /// per-token or per-group scaling. For SiLU-mul it bounds the scale itself, as
    /// in vLLM.
    pub fn scale_ub(self, bound: View<'a>) -> Self {
        Self { scale_ub: Some(bound), ..self }
    }

    /// Uses these [`QuantFp8::workspace_bytes`] of u8 instead of the stream's own. Graphs that you
    /// capture from one stream and replay at the same time each need theirs.
    pub fn workspace(self, workspace: ViewMut<'a>) -> Self {
        Self { workspace: Some(workspace), ..self }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let launches = self.launches(&mut planner)?;
        // SAFETY: every array was checked, and those that are written are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }

    pub(in crate::fp8) fn launches(self, planner: &mut Planner<'a>) -> Result<Vec<Launch>> {
        let quant = self.quant;
        let is_fused = !matches!(self.source, Source::Plain(_));
        quant.check()?;
        quant.check_call(self.scale.is_some(), self.scale_ub.is_some(), is_fused)?;
        let input = self.source.bind(planner)?;
        let Problem { rows, columns, .. } = input;

        let (mode, group) = match quant.scaling {
            Scaling::Static => (Mode::Static, 0),
            Scaling::PerTensor => (Mode::Tensor, 0),
            Scaling::PerToken => (Mode::Token, 0),
            Scaling::PerGroup(size) => (Mode::Group, size.min(1 << 31) as u32),
        };
        debug_assert!(quant.workspace_bytes() <= SCRATCH_BYTES);
        let workspace = match self.workspace {
            Some(workspace) => planner.workspace(workspace, quant.workspace_bytes())?.address(),
            None => planner.stream().scratch(),
        };
        let given = if mode == Mode::Static {
            planner.scalar("scale", self.scale)?.address
        } else {
            workspace
        };
        let padded_rows = quant.padded_rows(rows as usize) as u32;
        let codes = self.out.codes.into_view().as_matrix("out.codes")?;
        let problem = Problem {
            out: planner.array("out.codes", codes, [padded_rows, columns], CODES)?,
            given: Array { address: given, stride_bytes: [4], dtype: DType::F32 },
            bound: planner.scalar("scale_ub", self.scale_ub)?,
            padded_rows,
            group,
            mode,
            ue8m0: quant.ue8m0,
            ..input
        };
        let (scales, mut launches) = (self.out.scales.into_view(), Vec::new());
        for (Range { start, end }, scales) in
            bind_scales(planner, "out.scales", scales, quant.scaling, [rows, columns])?
        {
            let [x, second, out] =
                [problem.x, problem.second, problem.out].map(|all| from_row(all, start));
            let padded_rows = if end == rows { padded_rows } else { end } - start;
            let part =
                Problem { x, second, out, scales, rows: end - start, padded_rows, ..problem };
            launches.extend(rowwise::launches(planner, part, self.tier)?);
        }
        Ok(launches)
    }
}

impl<'a> Source<'a> {
    fn bind(self, planner: &mut Planner<'a>) -> Result<Problem> {
        match self {
            Self::Plain(x) => rowwise::read(planner, x),
            Self::RmsNorm(norm) => norm.bind(planner),
            Self::GatedNorm(norm) => norm.bind(planner),
            Self::SiluMul(x) => {
                let both = rowwise::read(planner, x)?;
                require!(
                    both.columns.is_multiple_of(2),
                    "x",
                    x.shape(),
                    "have an even number of columns"
                );
                let columns = both.columns / 2;
                let second = Array { address: both.x.at([0, columns]), ..both.x };
                Ok(Problem { second, columns, producer: Producer::SiluMul, ..both })
            }
        }
    }
}

/// A matrix, if it is present, without its first rows.
pub(in crate::fp8) fn from_row(matrix: Array<2>, row: u32) -> Array<2> {
    Array { address: matrix.at([row, 0]), ..matrix }
}

/// Activations' scales by row and group. Where one scale covers an axis, its stride is 0. They come in
/// ranges of evenly spaced rows: several, for a batch of matrices that are each column-major.
pub(in crate::fp8) fn bind_scales<'a>(
    planner: &mut Planner<'a>,
    argument: &'static str,
    scales: View<'a>,
    scaling: Scaling,
    [rows, columns]: [u32; 2],
) -> Result<Vec<(Range<u32>, Array<2>)>> {
    let groups = match scaling {
        Scaling::Static | Scaling::PerTensor => {
            let Array { address, dtype, .. } = planner.scalar(argument, Some(scales))?;
            return Ok(vec![(0..rows, Array { address, stride_bytes: [0; 2], dtype })]);
        }
        Scaling::PerToken => 1,
        Scaling::PerGroup(size) => (columns as usize).div_ceil(size) as u32,
    };
    match (scales.as_matrix(argument), scales.shape()) {
        (Err(_), &[matrices, height, _]) if matrices * height == rows as usize => {
            let (matrices, height) = (matrices as u32, height as u32);
            let all = planner.array(argument, scales, [matrices, height, groups], SCALES)?;
            let [_, by_row, by_group] = all.stride_bytes;
            let matrix = |index| Array {
                address: all.at([index, 0, 0]),
                stride_bytes: [by_row, by_group],
                dtype: all.dtype,
            };
            Ok((0..matrices)
                .map(|index| (index * height..(index + 1) * height, matrix(index)))
                .collect())
        }
        (matrix, _) => {
            Ok(vec![(0..rows, planner.array(argument, matrix?, [rows, groups], SCALES)?)])
        }
    }
}
