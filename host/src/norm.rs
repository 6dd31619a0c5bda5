//! Normalisation.

use ferromamba_kernels::ops::rowwise::{Mode, Problem, Producer};

use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, MAX_COUNT, Planner, extents};
use crate::{DType, Plan, Result, Stream, Tier, View, ViewMut, rowwise};

/// The general kernel keeps a value for each group in shared memory.
const MAX_GROUPS: usize = 8192;

/// `h / sqrt(mean(h²) + epsilon) * weight` along the last axis, where `h = x + residual`.
///
/// The normalised value is rounded to the type of `x` before the weight multiplies it, as in vLLM.
/// To go straight into FP8, pass this to [`Quantize::rms_norm`](crate::fp8::Quantize::rms_norm).
#[derive(Debug)]
#[must_use]
pub struct RmsNorm<'a> {
    x: View<'a>,
    weight: View<'a>,
    epsilon: f32,
    residual: Option<ViewMut<'a>>,
    pub(crate) tier: Option<Tier>,
}

impl<'a> RmsNorm<'a> {
    /// Describes the call. `x` is `[.., columns]` of any float type, and `weight` is `[columns]` of
    /// the same.
    pub fn new(x: View<'a>, weight: View<'a>, epsilon: f32) -> Self {
        Self { x, weight, epsilon, residual: None, tier: None }
    }

    /// Adds `residual`, which has the shape of `x` and its type or f32, and replaces it with the sum.
    pub fn residual(self, residual: ViewMut<'a>) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel. `out` is like `x`.
    pub fn plan(self, out: ViewMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, tier) = (Planner::new(stream), self.tier);
        let problem = self.bind(&mut planner)?;
        plan_unquantized(planner, problem, out, tier)
    }

    pub(crate) fn bind(self, planner: &mut Planner<'a>) -> Result<Problem> {
        let problem =
            bind_norm(planner, self.x, (self.weight, self.x.dtype(), None), self.epsilon)?;
        let residual =
            self.residual.map(|view| view.into_view().as_matrix("residual")).transpose()?;
        let (shape, dtypes) = ([problem.rows, problem.columns], [problem.x.dtype, DType::F32]);
        Ok(Problem { second: planner.optional("residual", residual, shape, &dtypes)?, ..problem })
    }
}

/// What a gate goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gate {
    /// `z / (1 + exp(-z))`, as in Qwen.
    Silu,
    /// `1 / (1 + exp(-z))`, as in Kimi.
    Sigmoid,
}

/// Mamba2's norm: `h / sqrt(mean(h²) + epsilon) * weight`, where `h = x * silu(z)`, rounded once.
///
/// To go straight into FP8, pass this to [`Quantize::gated_norm`](crate::fp8::Quantize::gated_norm).
#[derive(Clone, Debug)]
#[must_use]
pub struct GatedNorm<'a> {
    x: View<'a>,
    z: View<'a>,
    weight: View<'a>,
    epsilon: f32,
    group_size: Option<usize>,
    gate_last: Option<Gate>,
    /// Each row's sum, and how many columns that is over.
    squares: Option<(View<'a>, usize)>,
    pub(crate) tier: Option<Tier>,
}

impl<'a> GatedNorm<'a> {
    /// Describes the call. `z` is `[.., columns]` and `weight` is `[columns]`, of one float type. `x` is
    /// like `z`, or f32.
    pub fn new(x: View<'a>, z: View<'a>, weight: View<'a>, epsilon: f32) -> Self {
        Self { x, z, weight, epsilon, group_size: None, gate_last: None, squares: None, tier: None }
    }

    /// Takes a mean over each group of this many columns, instead of over the row.
    pub fn group_size(self, columns: usize) -> Self {
        Self { group_size: Some(columns), ..self }
    }

    /// Makes it the delta rule's norm: `x / sqrt(mean(x²) + epsilon) * weight * gate(z)`. `weight` is then as
    /// long as one head, and each head of a row has its own mean.
    pub fn gate_last(self, gate: Gate) -> Self {
        Self { gate_last: Some(gate), ..self }
    }

    /// Checks the first phase of a norm whose one group is spread over several shards. It leaves in
    /// `squares`, `[rows]` of f32, the sum of `h²` over this shard's columns. Add those up over the shards.
    pub fn plan_squares(self, squares: ViewMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, tier) = (Planner::new(stream), self.tier);
        let problem = self.squares(squares.into_view(), MAX_COUNT).bind(&mut planner)?;
        let launches =
            rowwise::launches(&mut planner, Problem { mode: Mode::Squares, ..problem }, tier)?;
        // SAFETY: every array was checked, and `squares` is borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }

    /// Makes this the second phase, whose mean is of `squares` over all the shards' `columns`.
    pub fn squares(self, squares: View<'a>, columns: usize) -> Self {
        Self { squares: Some((squares, columns)), ..self }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel. `out` is like `z`.
    pub fn plan(self, out: ViewMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, tier) = (Planner::new(stream), self.tier);
        let problem = self.bind(&mut planner)?;
        plan_unquantized(planner, problem, out, tier)
    }

    pub(crate) fn bind(self, planner: &mut Planner<'a>) -> Result<Problem> {
        let is_wide = self.x.dtype() == DType::F32 && ACTIVATIONS.contains(&self.z.dtype());
        let dtype = if is_wide { self.z.dtype() } else { self.x.dtype() };
        let head =
            self.gate_last.map(|_| extents("weight", &self.weight, ["headdim"])).transpose()?;
        let problem @ Problem { rows, columns, .. } =
            bind_norm(planner, self.x, (self.weight, dtype, head), self.epsilon)?;
        let [natural] = head.unwrap_or([problem.norm_group]).map(|size| size as usize);
        let (columns_wide, size) = (columns as usize, self.group_size.unwrap_or(natural));
        require!(
            head.is_none() || size == natural,
            "group_size",
            size,
            "be the weight's {natural}"
        );
        let divides =
            size > 0 && columns_wide.is_multiple_of(size) && columns_wide / size <= MAX_GROUPS;
        require!(
            divides,
            if head.is_some() { "weight" } else { "group_size" },
            size,
            "divide the {columns} columns into at most {MAX_GROUPS} groups"
        );
        let (squares, mean_columns) =
            self.squares.map_or((None, size), |(sums, all)| (Some(sums), all));
        require!(
            squares.is_none() || size == columns_wide,
            "group_size",
            size,
            "be the whole row for a norm in two phases"
        );
        let counts = size.min(columns_wide)..=MAX_COUNT;
        require!(counts.contains(&mean_columns), "columns", mean_columns, "be in {counts:?}");
        Ok(Problem {
            squares: planner.optional("squares", squares, [rows], &[DType::F32])?,
            mean_columns: mean_columns as u32,
            second: planner.array("z", self.z.as_matrix("z")?, [rows, columns], &[dtype])?,
            norm_group: size.min(problem.norm_group as usize) as u32,
            producer: match self.gate_last {
                None => Producer::GatedNorm,
                Some(Gate::Silu) => Producer::NormThenSilu,
                Some(Gate::Sigmoid) => Producer::NormThenSigmoid,
            },
            ..problem
        })
    }
}

/// The weight is as long as a row, unless its shape is given.
fn bind_norm<'a>(
    planner: &mut Planner<'a>,
    x: View<'a>,
    (weight, dtype, shape): (View<'a>, DType, Option<[u32; 1]>),
    epsilon: f32,
) -> Result<Problem> {
    require!(
        epsilon >= 0.0 && epsilon.is_finite(),
        "epsilon",
        epsilon,
        "be finite and not negative"
    );
    let problem = rowwise::read(planner, x)?;
    let weight = planner.array("weight", weight, shape.unwrap_or([problem.columns]), &[dtype])?;
    Ok(Problem { weight, epsilon, producer: Producer::RmsNorm, ..problem })
}

fn plan_unquantized<'a>(
    mut planner: Planner<'a>,
    mut problem: Problem,
    out: ViewMut<'a>,
    tier: Option<Tier>,
) -> Result<Plan<'a>> {
    let (out, shape) = (out.into_view().as_matrix("out")?, [problem.rows, problem.columns]);
    problem.out = planner.array("out", out, shape, &[problem.weight.dtype])?;
    let launches = rowwise::launches(&mut planner, problem, tier)?;
    // SAFETY: every array was checked, and `out` and any residual are borrowed mutably.
    Ok(unsafe { planner.finish(launches) })
}
