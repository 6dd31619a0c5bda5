//! What `config.json` says of a model's delta-rule mixers.

use serde::Deserialize;

use crate::cache::Recurrence;
use crate::checkpoint::families::check_activation;
use crate::mixer::MixerConfig;
use crate::mixer::delta::DeltaConfig;
use crate::norm::Gate;

/// How a checkpoint names and orders a mixer's tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Qwen3Next,
    Qwen3_5,
    Kimi,
}

/// A model's mixers.
pub struct Architecture {
    pub family: Family,
    pub mixer: DeltaConfig,
    /// The model's layers that have one, in order.
    pub layers: Vec<usize>,
}

#[derive(Clone, Default, Deserialize)]
struct KimiKeys {
    num_heads: Option<usize>,
    head_dim: Option<usize>,
    short_conv_kernel_size: Option<usize>,
    gate_lower_bound: Option<f32>,
    use_full_rank_gate: Option<bool>,
    /// It counts from 1.
    kda_layers: Option<Vec<usize>>,
}

/// Every family's keys. A missing one has the default that `transformers` gives it.
#[derive(Deserialize)]
pub struct Keys {
    /// A multimodal model's.
    text_config: Option<Box<Keys>>,
    model_type: Option<String>,
    hidden_size: Option<usize>,
    num_hidden_layers: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    layer_types: Option<Vec<String>>,
    linear_conv_kernel_dim: Option<usize>,
    // Qwen
    linear_num_key_heads: Option<usize>,
    linear_num_value_heads: Option<usize>,
    linear_key_head_dim: Option<usize>,
    linear_value_head_dim: Option<usize>,
    linear_allow_neg_eigval: Option<bool>,
    output_gate_type: Option<String>,
    full_attention_interval: Option<usize>,
    // Kimi, whose own keys win
    linear_attn_config: Option<KimiKeys>,
    linear_num_heads: Option<usize>,
    linear_head_dim: Option<usize>,
}

impl Keys {
    /// `most_layers` bounds what a count in the file can make this allocate.
    pub fn architecture(&self, most_layers: usize) -> Result<Architecture, String> {
        if let Some(text) = &self.text_config {
            return text.architecture(most_layers);
        }
        let (family, hidden, count) = match self.model_type.as_deref() {
            Some("qwen3_next") => (Family::Qwen3Next, 2048, 48),
            Some("qwen3_5_text") => (Family::Qwen3_5, 4096, 32),
            Some("qwen3_5_moe_text") => (Family::Qwen3_5, 2048, 40),
            Some("kimi_linear") => (Family::Kimi, 2304, 27),
            other => {
                let known = "qwen3_next, qwen3_5_text, qwen3_5_moe_text or kimi_linear";
                return Err(format!(
                    "`model_type` must be {known}, but is {}",
                    other.unwrap_or("missing")
                ));
            }
        };
        check_activation(self.hidden_act.as_deref())?;
        let hidden = self.hidden_size.unwrap_or(hidden);
        let mixer = if family == Family::Kimi { self.kimi(hidden)? } else { self.qwen(hidden)? };
        mixer
            .common
            .check()
            .map_err(|error| format!("its sizes are not those of a mixer: {error}"))?;
        let layers = self.layers(family, self.num_hidden_layers.unwrap_or(count), most_layers)?;
        Ok(Architecture { family, mixer, layers })
    }

    fn layers(
        &self,
        family: Family,
        count: usize,
        most_layers: usize,
    ) -> Result<Vec<usize>, String> {
        let count = self.layer_types.as_ref().map_or(count, Vec::len);
        if count > most_layers {
            return Err(format!(
                "it has {count} layers, but the checkpoint has only {most_layers} tensors"
            ));
        }
        let listed = self.linear_attn_config.as_ref().and_then(|keys| keys.kda_layers.as_ref());
        let listed = listed.map(std::collections::BTreeSet::from_iter);
        let has_mixer = |&layer: &usize| match (&self.layer_types, family, &listed) {
            (Some(kinds), ..) => kinds[layer] == "linear_attention",
            (None, Family::Kimi, Some(listed)) => listed.contains(&(layer + 1)),
            (None, Family::Kimi, None) => layer == 0 || !layer.is_multiple_of(4),
            _ => !(layer + 1).is_multiple_of(self.full_attention_interval.unwrap_or(4)),
        };
        let layers = Vec::from_iter((0..count).filter(has_mixer));
        if layers.is_empty() {
            Err("none of its layers has a delta-rule mixer".into())
        } else {
            Ok(layers)
        }
    }

    fn qwen(&self, hidden: usize) -> Result<DeltaConfig, String> {
        let [value_dim, key_dim] =
            [self.linear_value_head_dim, self.linear_key_head_dim].map(|dim| dim.unwrap_or(128));
        let state = [self.linear_num_value_heads.unwrap_or(32), value_dim, key_dim];
        let mut common = MixerConfig::new(hidden, state, self.linear_num_key_heads.unwrap_or(16));
        (common.conv_width, common.epsilon) =
            (self.linear_conv_kernel_dim.unwrap_or(4), self.rms_norm_eps.unwrap_or(1e-6));
        Ok(DeltaConfig {
            common,
            recurrence: Recurrence::Gdn,
            lower_bound: None,
            beta_scale: if self.linear_allow_neg_eigval == Some(true) { 2.0 } else { 1.0 },
            activation: match self.output_gate_type.as_deref() {
                None | Some("silu" | "swish") => Gate::Silu,
                Some("sigmoid") => Gate::Sigmoid,
                Some(other) => {
                    return Err(format!(
                        "`output_gate_type` must be silu or sigmoid, but is {other}"
                    ));
                }
            },
            has_narrow_z: false,
        })
    }

    fn kimi(&self, hidden: usize) -> Result<DeltaConfig, String> {
        let keys = self.linear_attn_config.clone().unwrap_or_default();
        if let Some(bound) =
            keys.gate_lower_bound.filter(|bound| !(*bound < 0.0 && bound.is_normal()))
        {
            return Err(format!("`gate_lower_bound` must be finite and negative, but is {bound}"));
        }
        let heads = keys.num_heads.or(self.linear_num_heads).unwrap_or(32);
        let dim = keys.head_dim.or(self.linear_head_dim).unwrap_or(128);
        let mut common = MixerConfig::new(hidden, [heads, dim, dim], heads);
        common.conv_width =
            keys.short_conv_kernel_size.or(self.linear_conv_kernel_dim).unwrap_or(4);
        common.epsilon = self.rms_norm_eps.unwrap_or(1e-5);
        Ok(DeltaConfig {
            common,
            recurrence: Recurrence::Kda,
            lower_bound: keys.gate_lower_bound,
            beta_scale: 1.0,
            activation: Gate::Sigmoid,
            has_narrow_z: keys.use_full_rank_gate != Some(true),
        })
    }
}
