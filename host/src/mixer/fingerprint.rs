//! A name for a model that follows from its mixers' weights.

use blake3::{Hash, Hasher};

use super::Mixer;
use crate::cache::StateCache;
use crate::{Result, Stream, Tensor};

/// Names a cache's model, unless it has a name.
pub fn name_model<'m>(
    stream: &Stream,
    mixers: &[impl Mixer],
    mut cache: StateCache<'m>,
) -> Result<StateCache<'m>> {
    if cache.config().model.is_none() {
        let mut hasher = Hasher::new();
        for mixer in mixers {
            hasher.update(fingerprint(stream, mixer)?.as_bytes());
        }
        cache.model = Some(format!("blake3:{}", hasher.finalize()));
    }
    Ok(cache)
}

fn fingerprint(stream: &Stream, mixer: &impl Mixer) -> Result<Hash> {
    let known = &mixer.outline().fingerprint;
    if let Some(&known) = known.get() {
        return Ok(known);
    }
    let ((options, tensors), mut hasher) = (mixer.identity(), Hasher::new());
    hasher.update(&options);
    for view in tensors.into_iter().map(Tensor::view) {
        let mut bytes = vec![0; view.layout.len() * view.dtype().size_bytes()];
        view.read_bytes(stream, &mut bytes)?;
        hasher.update(blake3::hash(&bytes).as_bytes());
    }
    Ok(*known.get_or_init(|| hasher.finalize()))
}
