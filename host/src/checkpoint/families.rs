//! What `config.json` says of a model's mixers, in each family's own words.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::mixer::MixerConfig;

/// Whose reading of a checkpoint to follow, where the two differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conventions {
    /// A token has the same step size in prefill and in decode. vLLM ignores `time_step_limit`, but
    /// this keeps to it.
    #[default]
    Vllm,
    /// Only prefill keeps to `time_step_limit`, as in `transformers` 5.27.
    Transformers,
}

/// A model's mixers.
pub struct Architecture {
    pub mixer: MixerConfig,
    /// The model's layers that have one, in order.
    pub layers: Vec<usize>,
    /// What a layer calls it.
    pub attribute: &'static str,
    pub has_conv_bias: bool,
    pub has_projection_bias: bool,
}

/// A number, as JSON has it or as `transformers` writes one that is not finite.
#[derive(Deserialize)]
#[serde(untagged)]
enum Float {
    Number(f32),
    Tagged {
        #[serde(rename = "__float__")]
        text: String,
    },
}

/// A size that may be left to follow from the others.
#[derive(Deserialize)]
#[serde(untagged)]
enum Size {
    Given(usize),
    Auto(#[allow(dead_code, reason = "only its type matters")] String),
}

/// Every family's keys. A missing one has the default that `transformers` gives it.
#[derive(Deserialize)]
pub struct Keys {
    model_type: Option<String>,
    /// Only the `mamba_ssm` package's own format has this.
    ssm_cfg: Option<IgnoredAny>,
    hidden_size: Option<usize>,
    num_hidden_layers: Option<usize>,
    hidden_act: Option<String>,
    time_step_limit: Option<[Option<Float>; 2]>,
    rms_norm: Option<bool>,
    // Mamba2 and Nemotron-H
    num_heads: Option<usize>,
    head_dim: Option<usize>,
    state_size: Option<usize>,
    n_groups: Option<usize>,
    conv_kernel: Option<usize>,
    layer_norm_epsilon: Option<f32>,
    use_bias: Option<bool>,
    use_conv_bias: Option<bool>,
    // Nemotron-H
    mamba_num_heads: Option<usize>,
    mamba_head_dim: Option<usize>,
    ssm_state_size: Option<usize>,
    mamba_hidden_act: Option<String>,
    mamba_dt_limit: Option<[Option<Float>; 2]>,
    hybrid_override_pattern: Option<String>,
    layers_block_type: Option<Vec<String>>,
    // Granite and Bamba
    mamba_n_heads: Option<usize>,
    mamba_d_head: Option<Size>,
    mamba_expand: Option<usize>,
    mamba_d_state: Option<usize>,
    mamba_n_groups: Option<usize>,
    mamba_d_conv: Option<usize>,
    rms_norm_eps: Option<f32>,
    mamba_conv_bias: Option<bool>,
    mamba_proj_bias: Option<bool>,
    layer_types: Option<Vec<String>>,
    attn_layer_indices: Option<Vec<usize>>,
}

type Problem = String;

impl Keys {
    /// `most_layers` bounds what a count in the file can make this allocate.
    pub fn architecture(
        &self,
        conventions: Conventions,
        most_layers: usize,
    ) -> Result<Architecture, Problem> {
        let count = |default| match self.num_hidden_layers.unwrap_or(default) {
            count if count <= most_layers => Ok(count),
            count => Err(format!(
                "`num_hidden_layers` is {count}, but the checkpoint has only {most_layers} tensors"
            )),
        };
        let family = self.model_type.as_deref();
        let (mut architecture, activation) = match family {
            Some("mamba2") => (self.mamba2((0..count(64)?).collect()), &self.hidden_act),
            Some("nemotron_h") => (self.nemotron_h()?, &self.mamba_hidden_act),
            Some("granitemoehybrid") => {
                let layers = self.listed_layers().map_or_else(|| count(32).map(|count| (0..count).collect()), Ok)?;
                (self.ibm(layers, 1e-6), &self.hidden_act)
            }
            Some("bamba") => {
                let attention = self.attn_layer_indices.as_deref().unwrap_or_default();
                (self.ibm((0..count(32)?).filter(|layer| !attention.contains(layer)).collect(), 1e-5), &self.hidden_act)
            }
            None if self.ssm_cfg.is_some() => return Err("it is in the format of `mamba_ssm`, and must be converted to that of `transformers`".into()),
            other => {
                return Err(format!("`model_type` must be mamba2, nemotron_h, granitemoehybrid or bamba, but is {}", other.unwrap_or("missing")));
            }
        };
        if let Some(other) = activation.as_deref().filter(|name| !["silu", "swish"].contains(name))
        {
            return Err(format!("the activation `{other}` is not supported, only silu"));
        }
        if self.rms_norm == Some(false) {
            return Err("a mixer with `rms_norm` off is not supported".into());
        }
        if architecture.layers.is_empty() {
            return Err("none of its layers has a Mamba2 mixer".into());
        }
        architecture.mixer.prefill_dt_limit = self.dt_limit()?;
        if conventions == Conventions::Vllm {
            architecture.mixer.decode_dt_limit = architecture.mixer.prefill_dt_limit;
        }
        architecture
            .mixer
            .check()
            .map_err(|error| format!("its sizes are not those of a mixer: {error}"))?;
        Ok(architecture)
    }

    fn mamba2(&self, layers: Vec<usize>) -> Architecture {
        let state = [
            self.num_heads.unwrap_or(128),
            self.head_dim.unwrap_or(64),
            self.state_size.unwrap_or(128),
        ];
        let mut mixer =
            MixerConfig::new(self.hidden_size.unwrap_or(4096), state, self.n_groups.unwrap_or(8));
        (mixer.conv_width, mixer.epsilon) =
            (self.conv_kernel.unwrap_or(4), self.layer_norm_epsilon.unwrap_or(1e-5));
        let (has_conv_bias, has_projection_bias) =
            (self.use_conv_bias.unwrap_or(true), self.use_bias.unwrap_or(false));
        Architecture { mixer, layers, attribute: "mixer", has_conv_bias, has_projection_bias }
    }

    fn nemotron_h(&self) -> Result<Architecture, Problem> {
        let of_pattern = |pattern: &String| {
            (0..)
                .zip(pattern.chars())
                .filter(|&(_, kind)| kind == 'M')
                .map(|(layer, _)| layer)
                .collect()
        };
        let layers = self.listed_layers().or(self.hybrid_override_pattern.as_ref().map(of_pattern));
        let mut architecture = self.mamba2(
            layers.ok_or("it has neither `layers_block_type` nor `hybrid_override_pattern`")?,
        );
        let mixer = &mut architecture.mixer;
        mixer.state_shape = [
            self.mamba_num_heads.unwrap_or(128),
            self.mamba_head_dim.unwrap_or(64),
            self.ssm_state_size.unwrap_or(128),
        ];
        // Older files have these under the other families' names, which win.
        mixer.groups = self.mamba_n_groups.unwrap_or(mixer.groups);
        (mixer.norm_groups, mixer.conv_width) =
            (mixer.groups, self.mamba_d_conv.unwrap_or(mixer.conv_width));
        architecture.has_conv_bias = self.mamba_conv_bias.unwrap_or(architecture.has_conv_bias);
        Ok(architecture)
    }

    /// Granite 4.0-H and Bamba.
    fn ibm(&self, layers: Vec<usize>, epsilon: f32) -> Architecture {
        let (hidden, heads) = (self.hidden_size.unwrap_or(4096), self.mamba_n_heads.unwrap_or(128));
        let headdim = match self.mamba_d_head {
            Some(Size::Given(size)) => size,
            _ => hidden.saturating_mul(self.mamba_expand.unwrap_or(2)) / heads.max(1),
        };
        let mut mixer = MixerConfig::new(
            hidden,
            [heads, headdim, self.mamba_d_state.unwrap_or(256)],
            self.mamba_n_groups.unwrap_or(1),
        );
        (mixer.conv_width, mixer.epsilon) =
            (self.mamba_d_conv.unwrap_or(4), self.rms_norm_eps.unwrap_or(epsilon));
        let (has_conv_bias, has_projection_bias) =
            (self.mamba_conv_bias.unwrap_or(true), self.mamba_proj_bias.unwrap_or(false));
        Architecture { mixer, layers, attribute: "mamba", has_conv_bias, has_projection_bias }
    }

    fn listed_layers(&self) -> Option<Vec<usize>> {
        let kinds = self.layers_block_type.as_ref().or(self.layer_types.as_ref())?;
        Some(
            (0..)
                .zip(kinds)
                .filter(|(_, kind)| ["mamba", "linear_attention"].contains(&kind.as_str()))
                .map(|(layer, _)| layer)
                .collect(),
        )
    }

    fn dt_limit(&self) -> Result<[f32; 2], Problem> {
        let limit = self.mamba_dt_limit.as_ref().or(self.time_step_limit.as_ref());
        let bound = |index: usize, default| match limit.and_then(|limit| limit[index].as_ref()) {
            None => Ok(default),
            Some(Float::Number(value)) => Ok(*value),
            Some(Float::Tagged { text }) => text
                .parse()
                .map_err(|_| format!("`time_step_limit` holds {text:?}, which is no number")),
        };
        Ok([bound(0, 0.0)?, bound(1, f32::INFINITY)?])
    }
}
