//! What `config.json` says of a model's mixers, in each family's own words.

use serde::Deserialize;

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
    /// What a layer may call it.
    pub attributes: &'static [&'static str],
    pub has_conv_bias: bool,
    /// For the input projection, and for the output's.
    pub has_biases: [bool; 2],
    pub has_norm: bool,
    /// What multiplies the input.
    pub input_factor: f32,
    /// What multiplies z, x, B, C and dt.
    pub factors: [f32; 5],
}

impl Architecture {
    /// Mamba2's own form.
    pub fn new(
        mixer: MixerConfig,
        layers: Vec<usize>,
        has_conv_bias: bool,
        has_biases: bool,
    ) -> Self {
        Self {
            mixer,
            layers,
            attributes: &["mixer"],
            has_conv_bias,
            has_biases: [has_biases; 2],
            has_norm: true,
            input_factor: 1.0,
            factors: [1.0; 5],
        }
    }
}

/// The arguments of the `mamba_ssm` package's `Mamba2`, but for those that only start its training.
#[derive(Deserialize)]
struct SsmKeys {
    layer: Option<String>,
    d_state: Option<usize>,
    d_conv: Option<usize>,
    expand: Option<usize>,
    headdim: Option<usize>,
    d_ssm: Option<usize>,
    ngroups: Option<usize>,
    #[serde(rename = "D_has_hdim")]
    d_has_hdim: Option<bool>,
    rmsnorm: Option<bool>,
    norm_before_gate: Option<bool>,
    dt_limit: Option<[Option<Float>; 2]>,
    bias: Option<bool>,
    conv_bias: Option<bool>,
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
    // Granite, Bamba and Falcon-H1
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
    // Falcon-H1
    /// Null is not its default.
    #[serde(default = "falcons_inner")]
    mamba_d_ssm: Option<usize>,
    mamba_rms_norm: Option<bool>,
    mamba_norm_before_gate: Option<bool>,
    projectors_bias: Option<bool>,
    ssm_in_multiplier: Option<f32>,
    ssm_multipliers: Option<[f32; 5]>,
    // Zamba2
    n_mamba_heads: Option<usize>,
    mamba_ngroups: Option<usize>,
    add_bias_linear: Option<bool>,
    time_step_min: Option<f32>,
    // The `mamba_ssm` package's own format
    ssm_cfg: Option<SsmKeys>,
    d_model: Option<usize>,
    n_layer: Option<usize>,
    attn_layer_idx: Option<Vec<usize>>,
}

fn falcons_inner() -> Option<usize> {
    Some(1024)
}

type Problem = String;

const NORM_BEFORE_GATE: &str = "a norm before the gate is not supported";

/// Every mixer's conv ends in SiLU.
pub fn check_activation(name: Option<&str>) -> Result<(), Problem> {
    match name {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(format!("the activation `{other}` is not supported, only silu")),
    }
}

impl Keys {
    /// `most_layers` bounds what a count in the file can make this allocate.
    pub fn architecture(
        &self,
        conventions: Conventions,
        most_layers: usize,
    ) -> Result<Architecture, Problem> {
        let all_but = |default, others: &Option<Vec<usize>>| match self
            .num_hidden_layers
            .or(self.n_layer)
            .unwrap_or(default)
        {
            count if count <= most_layers => Ok(Vec::from_iter(
                (0..count).filter(|layer| !others.iter().flatten().any(|other| other == layer)),
            )),
            count => Err(format!(
                "`num_hidden_layers` is {count}, but the checkpoint has only {most_layers} tensors"
            )),
        };
        let (mut architecture, activation) = match (self.model_type.as_deref(), &self.ssm_cfg) {
            (Some("mamba2"), _) if self.rms_norm == Some(false) => {
                return Err("a Mamba2 model with `rms_norm` off is not supported".into());
            }
            (Some("mamba2"), _) => (self.mamba2(all_but(64, &None)?), &self.hidden_act),
            (Some("nemotron_h"), _) => (self.nemotron_h()?, &self.mamba_hidden_act),
            (Some("granitemoehybrid"), _) => {
                let layers = self.listed_layers().map_or_else(|| all_but(32, &None), Ok)?;
                (self.ibm(layers, None, 1e-6), &self.hidden_act)
            }
            (Some("bamba"), _) => {
                (self.ibm(all_but(32, &self.attn_layer_indices)?, None, 1e-5), &self.hidden_act)
            }
            (Some("falcon_h1"), _) => (self.falcon_h1(all_but(32, &None)?)?, &self.hidden_act),
            (Some("zamba2"), _) => (self.zamba2(all_but(54, &None)?, conventions), &None),
            (None, Some(keys)) => {
                (self.mamba_ssm(keys, all_but(64, &self.attn_layer_idx)?)?, &None)
            }
            (other, _) => {
                let known = "mamba2, nemotron_h, granitemoehybrid, bamba, falcon_h1 or zamba2";
                return Err(format!(
                    "`model_type` must be {known}, but is {}",
                    other.unwrap_or("missing")
                ));
            }
        };
        check_activation(activation.as_deref())?;
        if architecture.layers.is_empty() {
            return Err("none of its layers has a Mamba2 mixer".into());
        }
        architecture.mixer.prefill_dt_limit =
            self.dt_limit(architecture.mixer.prefill_dt_limit[0])?;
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
        Architecture::new(
            mixer,
            layers,
            self.use_conv_bias.unwrap_or(true),
            self.use_bias.unwrap_or(false),
        )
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

    /// Granite 4.0-H and Bamba, whose keys Falcon-H1 shares.
    fn ibm(&self, layers: Vec<usize>, inner: Option<usize>, epsilon: f32) -> Architecture {
        let (hidden, heads) = (self.hidden_size.unwrap_or(4096), self.mamba_n_heads.unwrap_or(128));
        let headdim = match self.mamba_d_head {
            Some(Size::Given(size)) => size,
            _ => {
                inner.unwrap_or(hidden.saturating_mul(self.mamba_expand.unwrap_or(2)))
                    / heads.max(1)
            }
        };
        let mut mixer = MixerConfig::new(
            hidden,
            [heads, headdim, self.mamba_d_state.unwrap_or(256)],
            self.mamba_n_groups.unwrap_or(1),
        );
        (mixer.conv_width, mixer.epsilon) =
            (self.mamba_d_conv.unwrap_or(4), self.rms_norm_eps.unwrap_or(epsilon));
        let (has_conv_bias, has_biases) =
            (self.mamba_conv_bias.unwrap_or(true), self.mamba_proj_bias.unwrap_or(false));
        Architecture {
            attributes: &["mamba"],
            ..Architecture::new(mixer, layers, has_conv_bias, has_biases)
        }
    }

    /// `ssm_out_multiplier` is not the mixer's: the layer around it applies that.
    fn falcon_h1(&self, layers: Vec<usize>) -> Result<Architecture, Problem> {
        let (common, has_norm) =
            (self.ibm(layers, self.mamba_d_ssm, 1e-5), self.mamba_rms_norm.unwrap_or(false));
        if has_norm && self.mamba_norm_before_gate != Some(false) {
            return Err(format!("{NORM_BEFORE_GATE}, and `mamba_norm_before_gate` is not false"));
        }
        Ok(Architecture {
            has_biases: [common.has_biases[0], self.projectors_bias.unwrap_or(false)],
            has_norm,
            input_factor: self.ssm_in_multiplier.unwrap_or(1.0),
            factors: self.ssm_multipliers.unwrap_or([1.0; 5]),
            ..common
        })
    }

    fn zamba2(&self, layers: Vec<usize>, conventions: Conventions) -> Architecture {
        let (hidden, heads) = (self.hidden_size.unwrap_or(2560), self.n_mamba_heads.unwrap_or(8));
        let headdim = hidden.saturating_mul(self.mamba_expand.unwrap_or(2)) / heads.max(1);
        let state = [heads, headdim, self.mamba_d_state.unwrap_or(64)];
        let mut mixer = MixerConfig::new(hidden, state, self.mamba_ngroups.unwrap_or(1));
        mixer.conv_width = self.mamba_d_conv.unwrap_or(4);
        if conventions == Conventions::Transformers {
            mixer.prefill_dt_limit[0] = self.time_step_min.unwrap_or(0.001);
        }
        let common = Architecture::new(mixer, layers, true, self.add_bias_linear.unwrap_or(false));
        Architecture { attributes: &["mamba", "mamba_decoder.mamba"], ..common }
    }

    fn mamba_ssm(&self, keys: &SsmKeys, layers: Vec<usize>) -> Result<Architecture, Problem> {
        let (hidden, headdim) = (self.d_model.unwrap_or(2560), keys.headdim.unwrap_or(64));
        let (inner, has_norm) =
            (hidden.saturating_mul(keys.expand.unwrap_or(2)), keys.rmsnorm.unwrap_or(true));
        for (is_refused, problem) in [
            (keys.layer.as_deref() != Some("Mamba2"), "the `layer` of `ssm_cfg` must be Mamba2"),
            (
                keys.d_ssm.is_some_and(|size| size != inner),
                "a `d_ssm` that leaves room for an MLP is not supported",
            ),
            (keys.d_has_hdim == Some(true), "`D_has_hdim` is not supported"),
            (has_norm && keys.norm_before_gate == Some(true), NORM_BEFORE_GATE),
        ] {
            if is_refused {
                return Err(problem.into());
            }
        }
        let state = [inner / headdim.max(1), headdim, keys.d_state.unwrap_or(128)];
        let mut mixer = MixerConfig::new(hidden, state, keys.ngroups.unwrap_or(1));
        mixer.conv_width = keys.d_conv.unwrap_or(4);
        let (has_conv_bias, has_biases) =
            (keys.conv_bias.unwrap_or(true), keys.bias.unwrap_or(false));
        Ok(Architecture { has_norm, ..Architecture::new(mixer, layers, has_conv_bias, has_biases) })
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

    fn dt_limit(&self, least: f32) -> Result<[f32; 2], Problem> {
        let limit = self.mamba_dt_limit.as_ref().or(self.time_step_limit.as_ref());
        let limit = limit.or(self.ssm_cfg.as_ref().and_then(|keys| keys.dt_limit.as_ref()));
        let bound = |index: usize, default| match limit.and_then(|limit| limit[index].as_ref()) {
            None => Ok(default),
            Some(Float::Number(value)) => Ok(*value),
            Some(Float::Tagged { text }) => text
                .parse()
                .map_err(|_| format!("`time_step_limit` holds {text:?}, which is no number")),
        };
        Ok([bound(0, least)?, bound(1, f32::INFINITY)?])
    }
}
