//! A mixer's two linear layers, in bf16 or FP8.

use crate::dense::DenseLinear;
use crate::fp8::{Linear, LinearParams};
use crate::norm::GatedNorm;
use crate::runtime::error::require;
use crate::runtime::tensor::Layout;
use crate::{DType, Device, Plan, Result, Stream, Tensor, View, ViewMut};

/// The weights of a linear layer of `[n, k]`.
#[derive(Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a layer has only two, and makes them once")]
pub enum Projection {
    /// bf16, and an optional `[n]` bias of any float type.
    Dense(Tensor, Option<Tensor>),
    /// FP8, with the scaling that [`LinearParams::config`] gives.
    Fp8(Box<LinearParams>),
}

impl Projection {
    #[cfg(feature = "checkpoint")]
    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Dense(weight, bias) => [weight].into_iter().chain(bias).collect(),
            Self::Fp8(params) => {
                let optional = [&params.bias, &params.input_scale, &params.input_scale_ub];
                let weight = [&params.weight.codes, &params.weight.scales];
                weight.into_iter().chain(optional.into_iter().flatten()).collect()
            }
        }
    }
}

/// A projection's choice of kernels. Its methods take the projection that it was made for.
#[derive(Debug)]
pub(super) struct Projector {
    fp8: Option<Linear>,
    /// Input features.
    k: usize,
    batch_invariant: bool,
}

impl Projector {
    pub fn new(
        device: &Device,
        argument: &'static str,
        projection: &Projection,
        shape: [usize; 2],
        batch_invariant: bool,
    ) -> Result<Self> {
        let (weight, dtype) = match projection {
            Projection::Dense(weight, _) => (weight.view(), DType::BF16),
            Projection::Fp8(params) => (params.weight.codes.view(), DType::F8E4M3),
        };
        let found = (weight.dtype(), weight.shape());
        require!(found == (dtype, &shape[..]), argument, found, "be {dtype:?} of {shape:?}");
        let fp8 = match projection {
            Projection::Dense(..) => None,
            Projection::Fp8(params) => {
                Some(Linear::new(device, params.config().batch_invariant(batch_invariant))?)
            }
        };
        Ok(Self { fp8, k: shape[1], batch_invariant })
    }

    fn linear(&self) -> &Linear {
        self.fp8.as_ref().expect("it was made for an FP8 projection")
    }

    /// Room for the input of `tokens` rows, quantised or not.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        let dense = tokens.saturating_mul(self.k * DType::BF16.size_bytes());
        self.fp8.as_ref().map_or(Ok(dense), |layer| layer.workspace_bytes(tokens))
    }

    fn dense<'a>(
        &self,
        (weight, bias): (&'a Tensor, &'a Option<Tensor>),
        x: View<'a>,
        out: ViewMut<'a>,
    ) -> DenseLinear<'a> {
        let op = DenseLinear::new(x, weight.view(), out).batch_invariant(self.batch_invariant);
        if let Some(bias) = bias { op.bias(bias.view()) } else { op }
    }

    pub fn plan<'a>(
        &'a self,
        projection: &'a Projection,
        x: View<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        match projection {
            Projection::Dense(weight, bias) => self.dense((weight, bias), x, out).plan(stream),
            Projection::Fp8(params) => {
                self.linear().plan(params.weights(), x, out, workspace, stream)
            }
        }
    }

    /// Projects a norm's result, which for FP8 is never stored in bf16.
    pub fn plan_after<'a>(
        &'a self,
        projection: &'a Projection,
        norm: GatedNorm<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        match projection {
            Projection::Dense(weight, bias) => {
                let layout = Layout::dense(DType::BF16, &[out.view().shape()[0], self.k])?;
                let normed = workspace.into_view().narrow(0, 0..layout.bytes())?.bytes_as(layout);
                self.dense((weight, bias), normed, out).plan_after(Some(norm), stream)
            }
            Projection::Fp8(params) => {
                self.linear().plan_gated(params.weights(), norm, out, workspace, stream)
            }
        }
    }
}
