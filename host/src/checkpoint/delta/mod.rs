//! Delta-rule mixers.

mod keys;
mod tensors;

#[cfg(feature = "cli")]
pub use keys::Keys;
use keys::{Architecture, Family};
use tensors::{Stack, Tensors};

use super::{Checkpoint, Cut, LoadOptions, file_error};
use crate::mixer::DeltaMixer;
use crate::mixer::delta::{DeltaConfig, DeltaWeights};
use crate::runtime::error::require;
use crate::{DType, Result, Stream};

impl Checkpoint {
    /// Which of the model's layers have a delta-rule mixer. The model must be Qwen3-Next, Qwen3.5 or Kimi Linear.
    pub fn delta_layers(&self) -> Result<Vec<usize>> {
        Ok(self.delta_architecture()?.layers)
    }

    /// Uploads the mixer of one of [`Self::delta_layers`]. Floats of any type get the options' `dtype`, except `A_log` and
    /// `dt_bias`, which are kept in f32. The option `fp8` leaves the gates' small projections as they are.
    pub fn delta_mixer(
        &self,
        stream: &Stream,
        layer: usize,
        options: LoadOptions,
    ) -> Result<DeltaMixer> {
        let architecture @ Architecture { family, layers, .. } = &self.delta_architecture()?;
        require!(layers.contains(&layer), "layer", layer, "be one with a mixer: {layers:?}");
        let attribute = if *family == Family::Kimi { "self_attn" } else { "linear_attn" };
        let prefix = format!("{}layers.{layer}.{attribute}.", self.trunk());
        let mixer = self.delta_mixer_at(stream, &prefix, architecture, options)?;
        let tensors = Tensors::new(architecture, &architecture.mixer.common, 0);
        self.check_all_used(&prefix, |name| tensors.uses(name))?;
        Ok(mixer)
    }

    /// Holds the number of heads to the file, before anything is allocated for each.
    fn check_heads(&self, prefix: &str, architecture: &Architecture) -> Result<()> {
        let (a_log, heads) =
            (self.get(&format!("{prefix}A_log"))?, architecture.mixer.common.state_shape[0]);
        match a_log.shape.iter().product::<usize>() == heads {
            true => Ok(()),
            false => Err(a_log.error(format!("have a value for each of the {heads} heads"))),
        }
    }

    pub(crate) fn delta_mixer_at(
        &self,
        stream: &Stream,
        prefix: &str,
        architecture: &Architecture,
        options: LoadOptions,
    ) -> Result<DeltaMixer> {
        self.check_heads(prefix, architecture)?;
        let (common, rank) = options.share_of(&architecture.mixer.common)?;
        let tensors = Tensors::new(architecture, &common, rank);
        let named = |stack: &Stack| -> Vec<(String, Cut)> {
            stack.iter().map(|(name, cut)| (format!("{prefix}{name}"), cut.clone())).collect()
        };
        let floats = |stack, rank, dtype| self.stack_floats(stream, &named(stack), rank, dtype);
        let projection =
            |stack, fp8| self.projection(stream, &named(stack), None, 1.0, (fp8, common.dtype));
        let projections = tensors.projections.iter().enumerate();
        let weights = DeltaWeights {
            projections: projections
                .map(|(index, stack)| projection(stack, options.fp8 && index == 0))
                .collect::<Result<_>>()?,
            conv_weight: floats(&tensors.conv_weight, 2, common.dtype)?,
            a_log: floats(&tensors.a_log, 1, DType::F32)?,
            dt_bias: floats(&tensors.dt_bias, 1, DType::F32)?,
            norm_weight: floats(&tensors.norm_weight, 1, common.dtype)?,
            out_proj: projection(&tensors.out_proj, options.fp8)?,
        };
        DeltaMixer::new(stream.device(), DeltaConfig { common, ..architecture.mixer }, weights)
    }

    fn delta_architecture(&self) -> Result<Architecture> {
        self.quantization()?;
        let architecture = self.config::<keys::Keys>()?.architecture(self.homes.len());
        let architecture =
            architecture.map_err(|problem| file_error(&self.config_path(), problem))?;
        self.check_no_other_mixers(&architecture.layers)?;
        Ok(architecture)
    }
}
