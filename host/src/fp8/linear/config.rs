//! What a linear layer is, apart from its weights.

use crate::fp8::{BLOCK, QuantFp8, ScaleLayout, Scaling};
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, FLOATS, MAX_COUNT};
use crate::{DType, Result};

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightScaling {
    /// Each block of 128 x 128. The scales are `[ceil(n / 128), ceil(k / 128)]`.
    Block,
    /// Each output feature. The scales are `[n]` or `[n, 1]`.
    PerChannel,
    /// All of them.
    PerTensor,
}

/// A linear layer's sizes, types and scalings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct LinearConfig {
    /// Output features.
    pub n: usize,
    /// Input features.
    pub k: usize,
    /// The type of activations that are not yet quantised.
    pub input_dtype: DType,
    /// bf16 or f16.
    pub output_dtype: DType,
    /// Which weights share a scale.
    pub weight_scaling: WeightScaling,
    /// Which activations share a scale.
    pub activation_scaling: Scaling,
    /// Whether activations' group scales are rounded up to powers of two.
    pub ue8m0: bool,
    /// Whether activations are multiplied as they are, and not quantised.
    pub weight_only: bool,
    /// Whether a row's bits must not depend on the rest of the batch.
    pub batch_invariant: bool,
}

impl LinearConfig {
    /// The block-scaled layer in bf16, with weights of `[n, k]` and activations in groups of 128.
    pub fn new(n: usize, k: usize) -> Self {
        Self {
            n,
            k,
            input_dtype: DType::BF16,
            output_dtype: DType::BF16,
            weight_scaling: WeightScaling::Block,
            activation_scaling: Scaling::PerGroup(BLOCK),
            ue8m0: false,
            weight_only: false,
            batch_invariant: false,
        }
    }

    /// Sets the type of the input and of the output.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { input_dtype: dtype, output_dtype: dtype, ..self }
    }

    /// Sets what shares a scale.
    pub fn scaling(self, weights: WeightScaling, activations: Scaling) -> Self {
        Self { weight_scaling: weights, activation_scaling: activations, ..self }
    }

    /// Rounds activations' group scales up to powers of two.
    pub fn ue8m0(self, ue8m0: bool) -> Self {
        Self { ue8m0, ..self }
    }

    /// Leaves the activations in their own type, which must be the output's. Their scaling must be left as it is.
    pub fn weight_only(self, weight_only: bool) -> Self {
        Self { weight_only, ..self }
    }

    /// Makes a row's bits independent of the rest of the batch, at some cost for few tokens.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// How the layer quantises activations. A fused producer that feeds it should use this too.
    pub fn quant(&self) -> QuantFp8 {
        let layout = match self.activation_scaling {
            Scaling::PerGroup(_) => ScaleLayout::TmaAligned,
            _ => ScaleLayout::RowMajor,
        };
        QuantFp8::new(self.activation_scaling).ue8m0(self.ue8m0).scale_layout(layout)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { n, k, input_dtype, output_dtype, activation_scaling: scaling, .. } = *self;
        let counts = 1..=MAX_COUNT;
        require!(counts.contains(&n), "n", n, "be in {counts:?}");
        require!(counts.contains(&k), "k", k, "be in {counts:?}");
        require!(FLOATS.contains(&input_dtype), "input_dtype", input_dtype, "be one of {FLOATS:?}");
        require!(
            ACTIVATIONS.contains(&output_dtype),
            "output_dtype",
            output_dtype,
            "be one of {ACTIVATIONS:?}"
        );
        if self.weight_only {
            require!(
                input_dtype == output_dtype,
                "input_dtype",
                input_dtype,
                "be {output_dtype} in a weight-only layer"
            );
            let is_default = scaling == Scaling::PerGroup(BLOCK);
            require!(
                is_default,
                "activation_scaling",
                scaling,
                "be left as it is in a weight-only layer"
            );
            require!(!self.ue8m0, "ue8m0", true, "be false in a weight-only layer");
        }
        let is_static_on_blocks =
            scaling == Scaling::Static && self.weight_scaling == WeightScaling::Block;
        require!(
            !is_static_on_blocks,
            "activation_scaling",
            scaling,
            "be dynamic with block-scaled weights"
        );
        let couples_rows = self.batch_invariant && scaling == Scaling::PerTensor;
        require!(
            !couples_rows,
            "activation_scaling",
            scaling,
            "not couple the rows in batch-invariant mode"
        );
        self.quant().check()
    }
}
