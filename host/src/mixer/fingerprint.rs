//! A name for a model that follows from its mixers' weights.

use blake3::{Hash, Hasher};

use super::{Mamba2Mixer, MixerConfig, MixerWeights};
use crate::cache::StateCache;
use crate::{Result, Stream, Tensor};

/// Names a cache's model, unless it has a name.
pub fn name_model<'m>(
    stream: &Stream,
    mixers: &[Mamba2Mixer],
    mut cache: StateCache<'m>,
) -> Result<StateCache<'m>> {
    if cache.config().model.is_none() {
        let mut hasher = Hasher::new();
        for mixer in mixers {
            hasher.update(mixer.fingerprint(stream)?.as_bytes());
        }
        cache.model = Some(format!("blake3:{}", hasher.finalize()));
    }
    Ok(cache)
}

impl Mamba2Mixer {
    /// Files hold this, so what goes into it must stay the same from release to release.
    fn fingerprint(&self, stream: &Stream) -> Result<Hash> {
        if let Some(&known) = self.fingerprint.get() {
            return Ok(known);
        }
        let MixerConfig { epsilon, norm_groups, prefill_dt_limit, decode_dt_limit, .. } =
            self.config;
        let mut hasher = Hasher::new();
        hasher.update(&(norm_groups as u64).to_le_bytes()).update(&epsilon.to_le_bytes());
        hasher.update(bytemuck::bytes_of(&[prefill_dt_limit, decode_dt_limit]));
        let MixerWeights { in_proj, conv_weight, conv_bias, a, d, dt_bias, norm_weight, out_proj } =
            &self.weights;
        let own = [conv_weight, a, d, dt_bias].into_iter().chain(norm_weight).chain(conv_bias);
        for view in own.chain(in_proj.tensors()).chain(out_proj.tensors()).map(Tensor::view) {
            let mut bytes = vec![0; view.layout.len() * view.dtype().size_bytes()];
            view.read_bytes(stream, &mut bytes)?;
            hasher.update(blake3::hash(&bytes).as_bytes());
        }
        Ok(*self.fingerprint.get_or_init(|| hasher.finalize()))
    }
}
