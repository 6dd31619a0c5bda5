//! What a batcher needs of each mixer in its stack.

use std::sync::atomic::{AtomicU64, Ordering};

use super::MixerConfig;
use crate::cache::{CacheConfig, Recurrence, ReplayConfig};
use crate::runtime::error::require;
use crate::{Error, Result, Tensor, View};

/// A layer that a [`Batcher`](super::Batcher) can serve with.
pub trait Mixer: Stackable {}

/// It has no public path, which seals [`Mixer`].
pub trait Stackable {
    fn outline(&self) -> &Outline;

    /// Mamba2's A.
    fn a(&self) -> Option<&Tensor>;

    /// The most workspace that any of its projections needs.
    fn projections_bytes(&self, tokens: usize) -> Result<usize>;

    /// The options and the weights that its states depend on. Files hold a hash of these, so they must stay
    /// the same from release to release.
    #[cfg(feature = "checkpoint")]
    fn identity(&self) -> (Vec<u8>, Vec<&Tensor>);
}

/// What all mixers have.
#[derive(Debug)]
pub struct Outline {
    /// No other mixer has it.
    pub id: u64,
    pub config: MixerConfig,
    pub recurrence: Recurrence,
    /// Columns that the projections before the conv write.
    pub projected: usize,
    /// What its core can use beyond [`MixerConfig::workspace_bytes`].
    pub spare_bytes: usize,
    #[cfg(feature = "checkpoint")]
    pub fingerprint: std::sync::OnceLock<blake3::Hash>,
}

impl Outline {
    pub fn new(config: MixerConfig, recurrence: Recurrence, projected: usize) -> Self {
        static MIXERS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: MIXERS.fetch_add(1, Ordering::Relaxed),
            config,
            recurrence,
            projected,
            spare_bytes: 0,
            #[cfg(feature = "checkpoint")]
            fingerprint: Default::default(),
        }
    }

    /// As [`MixerConfig::cache_config`], for its recurrence.
    pub fn cache_config(&self, layers: usize, slots: usize, max_tokens: usize) -> CacheConfig {
        self.config.cache_config(layers, slots, max_tokens).recurrence(self.recurrence)
    }

    /// Checks a layer's input or output.
    pub fn check_shape(&self, argument: &'static str, view: View<'_>, tokens: usize) -> Result<()> {
        let expected = [tokens, self.config.hidden];
        require!(
            view.shape() == expected,
            argument,
            view.shape(),
            "have the step's shape, {expected:?}"
        );
        Ok(())
    }
}

/// Checks that a stack of mixers can share `cache`, and gives the most tokens in a decode row.
pub fn check_stack(stack: &[&Outline], cache: &CacheConfig) -> Result<usize> {
    let layers = cache.layers;
    require!(stack.len() == layers, "mixers", stack.len(), "number the cache's {layers} layers");
    let sizes = |Outline { config, recurrence, .. }: &Outline| {
        (
            config.hidden,
            config.state_shape,
            config.groups,
            config.conv_width,
            config.dtype,
            *recurrence,
        )
    };
    let first = sizes(stack[0]);
    for other in stack.iter().map(|mixer| sizes(mixer)) {
        require!(other == first, "mixers", other, "all have the sizes {first:?}");
    }
    let fits = |ring: &&ReplayConfig| {
        let CacheConfig { recurrence, state_shape, replay, conv, .. } =
            stack[0].cache_config(1, 1, ring.max_tokens);
        let replay = replay.map(|expected| expected.window(ring.window));
        (cache.recurrence, cache.state_shape, &cache.replay, &cache.conv)
            == (recurrence, state_shape, &replay, &conv)
    };
    let rule = "have the states, rings and conv states of the mixers' `cache_config`";
    let ring = cache.replay.as_ref().filter(fits);
    ring.map(|ring| ring.max_tokens).ok_or_else(|| Error::invalid("cache", rule, cache))
}
