//! Normalisation.

use ferromamba_kernels::ops::fp8::rowwise::{Problem, Producer};

use crate::error::require;
use crate::plan::Planner;
use crate::{Plan, Result, Stream, Tier, View, ViewMut, rowwise};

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

    /// Adds `residual`, which is like `x`, and replaces it with the sum.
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
        let mut problem = self.bind(&mut planner)?;
        let (out, shape) = (out.into_view().as_matrix("out")?, [problem.rows, problem.columns]);
        problem.out = planner.array("out", out, shape, &[problem.x.dtype])?;
        let launches = rowwise::launches(&mut planner, problem, tier)?;
        // SAFETY: every array was checked, and `out` and the residual are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }

    pub(crate) fn bind(self, planner: &mut Planner<'a>) -> Result<Problem> {
        let epsilon = self.epsilon;
        require!(
            epsilon >= 0.0 && epsilon.is_finite(),
            "epsilon",
            epsilon,
            "be finite and not negative"
        );
        let problem = rowwise::read(planner, self.x)?;
        let (shape, like_x) = ([problem.rows, problem.columns], &[problem.x.dtype]);
        let residual =
            self.residual.map(|view| view.into_view().as_matrix("residual")).transpose()?;
        Ok(Problem {
            second: planner.optional("residual", residual, shape, like_x)?,
            weight: planner.array("weight", self.weight, [problem.columns], like_x)?,
            epsilon,
            producer: Producer::RmsNorm,
            ..problem
        })
    }
}
