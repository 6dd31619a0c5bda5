//! Mamba2 mixers.

use safetensors::Dtype;

use super::families::{Architecture, Conventions, Keys};
use super::{Checkpoint, file_error};
use crate::fp8::LinearParams;
use crate::mixer::{Mamba2Mixer, MixerConfig, MixerWeights, Projection};
use crate::runtime::error::require;
use crate::{DType, Result, Stream, Tensor};

/// What the model's trunk may be called: by its family, by its version, or saved without its head.
const TRUNKS: [&str; 3] = ["backbone.", "model.", ""];

/// How to load a mixer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct LoadOptions {
    /// Whose reading of the checkpoint to follow.
    pub conventions: Conventions,
    /// Whether to quantise projections that are stored as floats. Those stored in FP8 stay so.
    pub fp8: bool,
    /// As in [`MixerConfig`].
    pub batch_invariant: bool,
}

impl LoadOptions {
    /// Sets whose reading of the checkpoint to follow.
    pub fn conventions(self, conventions: Conventions) -> Self {
        Self { conventions, ..self }
    }

    /// Quantises the projections, in blocks.
    pub fn fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// Makes a row's bits independent of the rest of the batch.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }
}

impl Checkpoint {
    /// Which of the model's layers have a Mamba2 mixer. The model must be Mamba2 (Codestral Mamba is
    /// one), Nemotron-H, Granite 4.0-H or Bamba.
    pub fn mixer_layers(&self) -> Result<Vec<usize>> {
        Ok(self.architecture(Conventions::default())?.layers)
    }

    /// Uploads the mixer of one of [`Self::mixer_layers`]. Floats of any type become bf16, except A,
    /// D and the biases of dt and of the projections, which are kept in f32.
    pub fn mixer(
        &self,
        stream: &Stream,
        layer: usize,
        options: LoadOptions,
    ) -> Result<Mamba2Mixer> {
        let Architecture { mixer, layers, attribute, has_conv_bias, has_projection_bias } =
            self.architecture(options.conventions)?;
        require!(layers.contains(&layer), "layer", layer, "be one with a mixer: {layers:?}");
        let prefix = format!("{}layers.{layer}.{attribute}.", self.trunk());
        self.check_all_used(&prefix, |name| {
            let is_projection = name.starts_with("in_proj.") || name.starts_with("out_proj.");
            let always = ["A_log", "D", "dt_bias", "conv1d.weight", "norm.weight"];
            match name {
                "conv1d.bias" => has_conv_bias,
                "in_proj.bias" | "out_proj.bias" => has_projection_bias,
                _ => is_projection || always.contains(&name),
            }
        })?;
        let config = MixerConfig { batch_invariant: options.batch_invariant, ..mixer };
        self.mixer_at(stream, &prefix, config, [has_conv_bias, has_projection_bias], options.fp8)
    }

    pub(crate) fn mixer_at(
        &self,
        stream: &Stream,
        prefix: &str,
        config: MixerConfig,
        [has_conv_bias, has_projection_bias]: [bool; 2],
        fp8: bool,
    ) -> Result<Mamba2Mixer> {
        let (heads, channels, inner) =
            (config.state_shape[0], config.conv_channels(), config.inner());
        let floats = |name: &str, shape: &[usize], dtype| {
            self.floats(stream, &format!("{prefix}{name}"), shape, dtype)
        };
        let projection = |name: &str, shape| {
            self.projection(stream, &format!("{prefix}{name}"), shape, has_projection_bias, fp8)
        };
        let a_log = floats("A_log", &[heads], DType::F32)?.view().to_vec::<f32>(stream)?;
        let weights = MixerWeights {
            conv_weight: floats("conv1d.weight", &[channels, config.conv_width], DType::BF16)?,
            conv_bias: has_conv_bias
                .then(|| floats("conv1d.bias", &[channels], DType::BF16))
                .transpose()?,
            a: Tensor::from_slice(
                stream,
                &[heads],
                &a_log.iter().map(|log| -log.exp()).collect::<Vec<_>>(),
            )?,
            d: floats("D", &[heads], DType::F32)?,
            dt_bias: floats("dt_bias", &[heads], DType::F32)?,
            norm_weight: floats("norm.weight", &[inner], DType::BF16)?,
            in_proj: projection("in_proj", [config.projected(), config.hidden])?,
            out_proj: projection("out_proj", [config.hidden, inner])?,
        };
        Mamba2Mixer::new(stream.device(), config, weights)
    }

    fn projection(
        &self,
        stream: &Stream,
        layer: &str,
        shape: [usize; 2],
        has_bias: bool,
        fp8: bool,
    ) -> Result<Projection> {
        let name = format!("{layer}.weight");
        let bias = has_bias
            .then(|| self.floats(stream, &format!("{layer}.bias"), &shape[..1], DType::F32))
            .transpose()?;
        let stored = self.get(&name)?;
        let is_float = matches!(stored.stored_as, Dtype::F32 | Dtype::BF16 | Dtype::F16);
        if is_float {
            self.check_all_used(&format!("{layer}."), |name| ["weight", "bias"].contains(&name))?;
        } else {
            // Another format is better refused by its name than by its shape.
            self.quantization()?.scheme(layer)?;
        }
        let mut params = match (stored.stored_as == Dtype::F8_E4M3, fp8) {
            (true, _) if stored.shape != shape => {
                return Err(stored.error(format!("have the shape {shape:?}")));
            }
            (true, _) => self.linear(stream, &[layer])?,
            (false, true) => LinearParams::quantize(
                stream,
                self.floats(stream, &name, &shape, DType::BF16)?.view(),
            )?,
            (false, false) => {
                return Ok(Projection::Dense(
                    self.floats(stream, &name, &shape, DType::BF16)?,
                    bias,
                ));
            }
        };
        params.bias = bias;
        Ok(Projection::Fp8(Box::new(params)))
    }

    /// What the names of the tensors before the model's head start with.
    pub(crate) fn trunk(&self) -> &'static str {
        let has = |trunk: &&str| self.names_under(&format!("{trunk}layers.")).next().is_some();
        TRUNKS.into_iter().find(has).unwrap_or(TRUNKS[0])
    }

    fn architecture(&self, conventions: Conventions) -> Result<Architecture> {
        let refused = |problem| file_error(&self.config_path(), problem);
        self.quantization()?;
        let architecture =
            self.config::<Keys>()?.architecture(conventions, self.homes.len()).map_err(refused)?;
        let prefix = format!("{}layers.", self.trunk());
        for name in &self.rates {
            let layer =
                name.strip_prefix(&prefix).and_then(|rest| rest.split('.').next()?.parse().ok());
            if let Some(layer) =
                layer.filter(|layer| architecture.layers.binary_search(layer).is_err())
            {
                return Err(self.get(name)?.error(format!(
                    "be absent, since the configuration has no mixer in layer {layer}"
                )));
            }
        }
        Ok(architecture)
    }
}
