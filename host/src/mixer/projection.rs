//! A mixer's two linear layers, in its own type or FP8.

use super::MixerConfig;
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
    /// In the activations' type, and an optional `[n]` bias of any float type.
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
    dtype: DType,
    batch_invariant: bool,
}

impl Projector {
    pub fn new(
        device: &Device,
        argument: &'static str,
        projection: &Projection,
        shape: [usize; 2],
        &MixerConfig { dtype, batch_invariant, .. }: &MixerConfig,
    ) -> Result<Self> {
        let (weight, expected) = match projection {
            Projection::Dense(weight, _) => (weight.view(), dtype),
            Projection::Fp8(params) => (params.weight.codes.view(), DType::F8E4M3),
        };
        let found = (weight.dtype(), weight.shape());
        require!(found == (expected, &shape[..]), argument, found, "be {expected:?} of {shape:?}");
        let fp8 = match projection {
            Projection::Dense(..) => None,
            Projection::Fp8(params) => Some(Linear::new(
                device,
                params.config().dtype(dtype).batch_invariant(batch_invariant),
            )?),
        };
        Ok(Self { fp8, k: shape[1], dtype, batch_invariant })
    }

    fn linear(&self) -> &Linear {
        self.fp8.as_ref().expect("it was made for an FP8 projection")
    }

    /// The layer, if it quantises its input.
    fn quantizer(&self) -> Option<&Linear> {
        self.fp8.as_ref().filter(|layer| !layer.config().weight_only)
    }

    /// Room for the input of `tokens` rows, quantised or not.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        let dense = tokens.saturating_mul(self.k * self.dtype.size_bytes());
        self.quantizer().map_or(Ok(dense), |layer| layer.workspace_bytes(tokens))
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

    /// Projects a norm's result, which is never stored in 16 bits if it is to be quantised.
    pub fn plan_after<'a>(
        &'a self,
        projection: &'a Projection,
        norm: GatedNorm<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (layout, bytes) =
            (Layout::dense(self.dtype, &[out.view().shape()[0], self.k])?, workspace.into_view());
        let (normed, workspace) = (
            || bytes.narrow(0, 0..layout.bytes()).map(|own| own.bytes_as(layout)),
            ViewMut::new(bytes),
        );
        match projection {
            Projection::Dense(weight, bias) => {
                self.dense((weight, bias), normed()?, out).plan_after(Some(norm), stream)
            }
            Projection::Fp8(_) if self.quantizer().is_none() => {
                let product = self.plan(projection, normed()?, out, workspace, stream)?;
                Ok(norm.plan(ViewMut::new(normed()?), stream)?.then(product))
            }
            Projection::Fp8(params) => {
                self.linear().plan_gated(params.weights(), norm, out, workspace, stream)
            }
        }
    }
}
