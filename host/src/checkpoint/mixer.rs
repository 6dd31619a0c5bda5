//! Mamba2 mixers.

use std::ops::Range;

use super::families::{Architecture, Conventions, Keys};
use super::{Checkpoint, Cut, file_error};
use crate::mixer::{Mamba2Mixer, MixerConfig, MixerWeights};
use crate::runtime::error::require;
use crate::runtime::plan::ACTIVATIONS;
use crate::{DType, Result, Stream, Tensor};

/// What the model's trunk may be called: by its family, by its version, beside a vision model, or saved
/// without its head.
const TRUNKS: [&str; 5] =
    ["backbone.", "model.", "model.language_model.", "language_model.model.", ""];

/// How to load a mixer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct LoadOptions {
    /// Whose reading of the checkpoint to follow.
    pub conventions: Conventions,
    /// The type of the activations, and so of most weights: bf16 by default, or f16.
    pub dtype: DType,
    /// Whether to quantise projections that are stored as floats. Those stored in FP8 stay so.
    pub fp8: bool,
    /// As in [`MixerConfig`].
    pub batch_invariant: bool,
    /// Under tensor parallelism, the rank and how many there are.
    pub shard: Option<(usize, usize)>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            conventions: Conventions::default(),
            dtype: DType::BF16,
            fp8: false,
            batch_invariant: false,
            shard: None,
        }
    }
}

impl LoadOptions {
    /// Sets the type of the activations.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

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

    /// Loads only this rank's [shard](MixerConfig::shard). The output projection's bias goes to rank 0.
    pub fn shard(self, rank: usize, ranks: usize) -> Self {
        Self { shard: Some((rank, ranks)), ..self }
    }

    /// What this rank has of a mixer, and which rank it is.
    pub(super) fn share_of(&self, whole: &MixerConfig) -> Result<(MixerConfig, usize)> {
        let (rank, ranks) = self.shard.unwrap_or((0, 1));
        require!(rank < ranks, "rank", rank, "be below the {ranks} ranks");
        let Self { dtype, batch_invariant, .. } = *self;
        require!(ACTIVATIONS.contains(&dtype), "dtype", dtype, "be one of {ACTIVATIONS:?}");
        Ok((MixerConfig { dtype, batch_invariant, ..whole.shard(ranks)? }, rank))
    }
}

impl Checkpoint {
    /// Which of the model's layers have a Mamba2 mixer. The model must be Mamba2 (Codestral Mamba is
    /// one), Nemotron-H, Granite 4.0-H, Bamba, Falcon-H1 or Zamba2.
    pub fn mixer_layers(&self) -> Result<Vec<usize>> {
        Ok(self.architecture(Conventions::default())?.layers)
    }

    /// Uploads the mixer of one of [`Self::mixer_layers`]. Floats of any type get the options' `dtype`, except A,
    /// D and the biases of dt and of the projections, which are kept in f32.
    pub fn mixer(
        &self,
        stream: &Stream,
        layer: usize,
        options: LoadOptions,
    ) -> Result<Mamba2Mixer> {
        let architecture = self.architecture(options.conventions)?;
        let Architecture { layers, attributes, has_conv_bias, has_biases, has_norm, .. } =
            &architecture;
        require!(layers.contains(&layer), "layer", layer, "be one with a mixer: {layers:?}");
        let prefix_of = |attribute| format!("{}layers.{layer}.{attribute}.", self.trunk());
        let prefix = attributes
            .iter()
            .map(prefix_of)
            .find(|prefix| self.contains(&format!("{prefix}A_log")));
        let prefix = prefix.unwrap_or_else(|| prefix_of(&attributes[0]));
        self.check_all_used(&prefix, |name| match name {
            "A_log" | "D" | "dt_bias" | "conv1d.weight" => true,
            "norm.weight" => *has_norm,
            "conv1d.bias" => *has_conv_bias,
            "in_proj.bias" => has_biases[0],
            "out_proj.bias" => has_biases[1],
            _ => name.starts_with("in_proj.") || name.starts_with("out_proj."),
        })?;
        self.mixer_at(stream, &prefix, &architecture, options)
    }

    pub(crate) fn mixer_at(
        &self,
        stream: &Stream,
        prefix: &str,
        architecture: &Architecture,
        options: LoadOptions,
    ) -> Result<Mamba2Mixer> {
        let &Architecture {
            mixer: ref whole,
            has_conv_bias,
            has_biases,
            has_norm,
            input_factor,
            factors,
            ..
        } = architecture;
        let (config, rank) = options.share_of(whole)?;

        // Each of z, x, B, C and dt has this many rows of the projection, and the rank a share of them.
        let sizes = |config: &MixerConfig| {
            let by_group = config.groups * config.state_shape[2];
            [config.inner(), config.inner(), by_group, by_group, config.state_shape[0]]
        };
        let (all, own) = (sizes(whole), sizes(&config));
        let cut = |segments: Range<usize>, factors: [f32; 5], columns: usize| {
            let rows = segments.clone().map(|index| {
                let start = all[segments.start..index].iter().sum::<usize>()
                    + rank * own[index] % all[index];
                (start..start + own[index], factors[index])
            });
            Cut::rows_of([all[segments.clone()].iter().sum(), columns], &Vec::from_iter(rows))
        };
        let (inner, channels, heads) = (0..1, 1..4, 4..5);
        let name = |name: &str| format!("{prefix}{name}");
        let vector = |own: &str, segments: &Range<usize>, dtype| {
            self.cut_floats(stream, &name(own), &cut(segments.clone(), [1.0; 5], 1), 1, dtype)
        };

        let a_log = vector("A_log", &heads, DType::F32)?.view().to_vec::<f32>(stream)?;
        let every_row = |columns| Cut::rows_of([whole.hidden, columns], &[(0..whole.hidden, 1.0)]);
        let in_cuts = (
            cut(0..5, factors, whole.hidden).times(input_factor),
            has_biases[0].then(|| cut(0..5, factors, 1)),
        );
        let out_cuts = (
            Cut { columns: rank * own[0]..(rank + 1) * own[0], ..every_row(all[0]) },
            (has_biases[1] && rank == 0).then(|| every_row(1)),
        );
        let weights = MixerWeights {
            conv_weight: self.cut_floats(
                stream,
                &name("conv1d.weight"),
                &cut(channels.clone(), [1.0; 5], config.conv_width),
                2,
                config.dtype,
            )?,
            conv_bias: has_conv_bias
                .then(|| vector("conv1d.bias", &channels, config.dtype))
                .transpose()?,
            a: Tensor::from_slice(
                stream,
                &[a_log.len()],
                &Vec::from_iter(a_log.iter().map(|log| -log.exp())),
            )?,
            d: vector("D", &heads, DType::F32)?,
            dt_bias: vector("dt_bias", &heads, DType::F32)?,
            norm_weight: has_norm
                .then(|| vector("norm.weight", &inner, config.dtype))
                .transpose()?,
            in_proj: self.projection(
                stream,
                &[(name("in_proj"), in_cuts.0)],
                in_cuts.1,
                input_factor,
                (options.fp8, config.dtype),
            )?,
            out_proj: self.projection(
                stream,
                &[(name("out_proj"), out_cuts.0)],
                out_cuts.1,
                1.0,
                (options.fp8, config.dtype),
            )?,
        };
        Mamba2Mixer::new(stream.device(), config, weights)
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
        self.check_no_other_mixers(&architecture.layers)?;
        Ok(architecture)
    }

    /// Refuses a mixer outside `layers`, which are in order.
    pub(super) fn check_no_other_mixers(&self, layers: &[usize]) -> Result<()> {
        let prefix = format!("{}layers.", self.trunk());
        for name in &self.rates {
            let layer =
                name.strip_prefix(&prefix).and_then(|rest| rest.split('.').next()?.parse().ok());
            if let Some(layer) = layer.filter(|layer| layers.binary_search(layer).is_err()) {
                return Err(self.get(name)?.error(format!(
                    "be absent, since the configuration has no mixer in layer {layer}"
                )));
            }
        }
        Ok(())
    }
}
