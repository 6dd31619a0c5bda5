//! The linear layer for weights that are not quantised.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::gemm::Problem;

use crate::gemm::{self, Choice};
use crate::norm::GatedNorm;
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, FLOATS, Planner, extents};
use crate::{Plan, Result, Stream, Tier, View, ViewMut};

/// `out = x · weightᵀ + bias`, summed in f32. It runs on the FP8 layer's kernels.
#[derive(Debug)]
#[must_use]
pub struct DenseLinear<'a> {
    x: View<'a>,
    weight: View<'a>,
    out: View<'a>,
    bias: Option<View<'a>>,
    batch_invariant: bool,
    tier: Option<Tier>,
    pub(crate) forced: Option<Choice>,
}

impl<'a> DenseLinear<'a> {
    /// Describes the call. `x` is `[.., k]`, `weight` is `[n, k]` and `out` is `[.., n]`, all bf16 or
    /// all f16.
    pub fn new(x: View<'a>, weight: View<'a>, out: ViewMut<'a>) -> Self {
        Self {
            x,
            weight,
            out: out.into_view(),
            bias: None,
            batch_invariant: false,
            tier: None,
            forced: None,
        }
    }

    /// Adds `[n]` of any float type, before the output is rounded.
    pub fn bias(self, bias: View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Makes a row's bits independent of the rest of the batch, at some cost for few tokens.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        self.plan_after(None, stream)
    }

    /// As [`Self::plan`], where `x` is what a norm will give. The norm may write it, or be fused.
    pub(crate) fn plan_after(
        self,
        norm: Option<GatedNorm<'a>>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (mut planner, device, x) =
            (Planner::new(stream), stream.device(), self.x.as_matrix("x")?);
        let ([m, _], [n, k]) =
            (extents("x", &x, ["tokens", "k"])?, extents("weight", &self.weight, ["n", "k"])?);
        require!(n > 0 && k > 0, "weight", self.weight.shape(), "not be empty");
        let problem = Problem {
            activations: planner.array("x", x, [m, k], ACTIVATIONS)?,
            activation_scales: Array::ABSENT,
            weights: planner.array("weight", self.weight, [n, k], &[x.dtype()])?,
            block_scales: Array::ABSENT,
            channel_scales: Array::ABSENT,
            bias: planner.optional("bias", self.bias, [n], FLOATS)?,
            out: planner.array("out", self.out.as_matrix("out")?, [m, n], &[x.dtype()])?,
            m,
            n,
            k,
        };
        let tuned = planner.choose(self.tier, || {
            gemm::tuned_takes(n as usize, k as usize, x.dtype())
                .and(gemm::tuned_reaches(&problem, ["x", "weight"]))
        })?;
        let bound = norm.clone().map(|norm| norm.bind(&mut planner)).transpose()?;
        let source = bound
            .filter(|norm| [norm.rows, norm.columns] == [m, k])
            .and_then(|norm| gemm::normed(&norm, false));
        let best = || {
            Choice::best(
                Choice::all_for(&problem, self.batch_invariant, device.info()),
                &problem,
                source.as_ref(),
                device.info(),
            )
        };
        let choice = tuned.filter(|()| m > 0).map(|()| self.forced.unwrap_or_else(best));
        let fused = source.filter(|source| choice.is_some_and(|choice| choice.fuses(source, m)));
        let launch = match choice {
            Some(choice) => choice.launch(device, problem, fused)?,
            None => gemm::general(problem)?,
        };
        // SAFETY: every array was checked, the tuned kernel has accepted, and `out` is borrowed mutably.
        let product = unsafe { planner.finish(vec![launch]) };
        Ok(match norm.filter(|_| fused.is_none()) {
            Some(norm) => norm.plan(ViewMut::new(x), stream)?.then(product),
            None => product,
        })
    }
}
