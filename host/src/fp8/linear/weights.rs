//! A linear layer's parameters: borrowed for a call, or owned.

use super::{LinearConfig, WeightScaling};
use crate::fp8::quantize::weights;
use crate::fp8::{BLOCK, Quantized, QuantizedTensor, Scaling};
use crate::runtime::plan::extents;
use crate::{DType, Result, Stream, Tensor, View};

/// The parameters that one call uses.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Weights<'a> {
    /// `[n, k]`, not transposed, with the scales that the layer's [`WeightScaling`] has.
    pub weight: Quantized<'a>,
    /// `[n]` of any float type. It is added before the output is rounded.
    pub bias: Option<View<'a>>,
    /// The one f32 that static activations need. With any others it is an error.
    pub input_scale: Option<View<'a>>,
    /// One f32 that bounds per-token or per-group activations. With any others it is an error.
    pub input_scale_ub: Option<View<'a>>,
}

impl<'a> Weights<'a> {
    /// Only the weight.
    pub fn new(weight: Quantized<'a>) -> Self {
        Self { weight, bias: None, input_scale: None, input_scale_ub: None }
    }
}

/// Parameters that own their memory. The fields are those of [`Weights`].
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct LinearParams {
    pub weight: QuantizedTensor,
    pub weight_scaling: WeightScaling,
    pub bias: Option<Tensor>,
    pub input_scale: Option<Tensor>,
    pub input_scale_ub: Option<Tensor>,
    /// As in [`LinearConfig`].
    pub ue8m0: bool,
    /// As in [`LinearConfig`].
    pub weight_only: bool,
}

impl LinearParams {
    /// Parameters from codes and scales that exist already, with nothing else. Set any other field after.
    pub fn new(weight: QuantizedTensor, weight_scaling: WeightScaling) -> Self {
        Self {
            weight,
            weight_scaling,
            bias: None,
            input_scale: None,
            input_scale_ub: None,
            ue8m0: false,
            weight_only: false,
        }
    }

    /// Allocates block-scaled parameters, and enqueues quantising `weight` into them.
    pub fn quantize(stream: &Stream, weight: View<'_>) -> Result<Self> {
        let shape = extents("weight", &weight, ["n", "k"])?.map(|extent| extent as usize);
        let mut quantized = QuantizedTensor {
            codes: Tensor::zeros(stream, DType::F8E4M3, &shape)?,
            scales: Tensor::zeros(stream, DType::F32, &shape.map(|extent| extent.div_ceil(BLOCK)))?,
        };
        weights::plan(weight, quantized.view_mut(), stream)?.launch()?;
        Ok(Self::new(quantized, WeightScaling::Block))
    }

    /// All of them, for a call.
    pub fn weights(&self) -> Weights<'_> {
        Weights {
            weight: self.weight.view(),
            bias: self.bias.as_ref().map(Tensor::view),
            input_scale: self.input_scale.as_ref().map(Tensor::view),
            input_scale_ub: self.input_scale_ub.as_ref().map(Tensor::view),
        }
    }

    /// The bf16 layer that they are for. Its activations are in groups for block-scaled weights,
    /// and otherwise static if there is an input scale, and per-token if not.
    pub fn config(&self) -> LinearConfig {
        let activations = match (self.weight_scaling, &self.input_scale) {
            _ if self.weight_only => Scaling::PerGroup(BLOCK),
            (WeightScaling::Block, _) => Scaling::PerGroup(BLOCK),
            (_, Some(_)) => Scaling::Static,
            (_, None) => Scaling::PerToken,
        };
        let extent = |axis| self.weight.codes.view().shape().get(axis).copied().unwrap_or(0);
        LinearConfig::new(extent(0), extent(1))
            .scaling(self.weight_scaling, activations)
            .ue8m0(self.ue8m0)
            .weight_only(self.weight_only)
    }
}
