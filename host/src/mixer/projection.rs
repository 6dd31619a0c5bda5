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

/// A projection with its kernels chosen.
#[derive(Debug)]
pub(super) enum Projector {
    Dense { weight: Tensor, bias: Option<Tensor>, batch_invariant: bool },
    Fp8(Box<LinearParams>, Linear),
}

impl Projector {
    pub fn new(
        device: &Device,
        argument: &'static str,
        projection: Projection,
        shape: [usize; 2],
        batch_invariant: bool,
    ) -> Result<Self> {
        let (weight, dtype) = match &projection {
            Projection::Dense(weight, _) => (weight.view(), DType::BF16),
            Projection::Fp8(params) => (params.weight.codes.view(), DType::F8E4M3),
        };
        let found = (weight.dtype(), weight.shape());
        require!(found == (dtype, &shape[..]), argument, found, "be {dtype:?} of {shape:?}");
        Ok(match projection {
            Projection::Dense(weight, bias) => Self::Dense { weight, bias, batch_invariant },
            Projection::Fp8(params) => {
                let layer = Linear::new(device, params.config().batch_invariant(batch_invariant))?;
                Self::Fp8(params, layer)
            }
        })
    }

    #[cfg(feature = "checkpoint")]
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Dense { weight, bias, .. } => [weight].into_iter().chain(bias).collect(),
            Self::Fp8(params, _) => {
                let optional = [&params.bias, &params.input_scale, &params.input_scale_ub];
                let weight = [&params.weight.codes, &params.weight.scales];
                weight.into_iter().chain(optional.into_iter().flatten()).collect()
            }
        }
    }

    /// Room for the input of `tokens` rows, quantised or not.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        match self {
            Self::Dense { weight, .. } => {
                Ok(tokens.saturating_mul(weight.view().shape()[1] * DType::BF16.size_bytes()))
            }
            Self::Fp8(_, layer) => layer.workspace_bytes(tokens),
        }
    }

    pub fn plan<'a>(
        &'a self,
        x: View<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        match self {
            Self::Dense { weight, bias, batch_invariant } => {
                let op = DenseLinear::new(x, weight.view(), out).batch_invariant(*batch_invariant);
                if let Some(bias) = bias { op.bias(bias.view()) } else { op }.plan(stream)
            }
            Self::Fp8(params, layer) => layer.plan(params.weights(), x, out, workspace, stream),
        }
    }

    /// Projects a norm's result, which for FP8 is never stored in bf16.
    pub fn plan_after<'a>(
        &'a self,
        norm: GatedNorm<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        match self {
            Self::Dense { weight, .. } => {
                let (workspace, shape) =
                    (workspace.into_view(), [out.view().shape()[0], weight.view().shape()[1]]);
                let layout = Layout::dense(DType::BF16, &shape)?;
                let workspace = workspace.narrow(0, 0..layout.len() * DType::BF16.size_bytes())?;
                let normed = workspace.bytes_as(layout);
                Ok(norm.plan(ViewMut::new(normed), stream)?.then(self.plan(
                    normed,
                    out,
                    ViewMut::new(workspace),
                    stream,
                )?))
            }
            Self::Fp8(params, layer) => {
                layer.plan_gated(params.weights(), norm, out, workspace, stream)
            }
        }
    }
}
