use ferromamba::cache::{CacheConfig, ConvConfig, LayerMut, Part};
use ferromamba::mixer::{Core, CoreWeights, DecodeRows, MixerConfig, PrefillRows};
use ferromamba::ssd::Batch;
use ferromamba::{Result, Stream, View, ViewMut};

/// Mixers of 4 heads of 64 x 64, whose conv has 384 channels. Slot 0 means padding.
pub fn configs(slots: usize) -> (MixerConfig, CacheConfig) {
    let mixer = MixerConfig::new(128, [4, 64, 64], 1);
    let cache = CacheConfig::new(1, slots, mixer.state_shape).conv(ConvConfig::new(384, 4));
    (mixer, cache.null_slot(0))
}

/// A layer over pages of `page_bytes`, each with a conv state and then a state.
///
/// # Safety
/// The pages must be the device's memory, and outlive the work that uses them.
pub unsafe fn layer(cache: &CacheConfig, pages: u64, page_bytes: usize) -> Result<LayerMut<'_>> {
    let (mut parts, mut address) = (Vec::new(), pages);
    for (part, dtype, shape) in cache.parts()?.into_iter().filter(|part| part.0 != Part::Header) {
        let (len, size) = (shape[1..].iter().product(), dtype.size_bytes());
        // SAFETY: each page has this part at the same offset.
        let rows =
            unsafe { ViewMut::from_raw(address, dtype, &[shape[0], len], &[page_bytes / size, 1]) };
        parts.push((part, rows?.unflatten(1, &shape[1..])?));
        address += (len * size) as u64;
    }
    LayerMut::over(cache, 0, parts)
}

/// The engine's own tables. Decode rows' tokens come first.
pub struct Step<'a> {
    pub decode_slots: View<'a>,
    pub prompts: Batch<'a>,
    pub has_initial_states: View<'a>,
}

/// Runs all that lies between a mixer's two projections.
pub fn run(
    (mixer, weights): (&MixerConfig, CoreWeights),
    layer: LayerMut,
    step: Step,
    projected: View,
    [out, workspace]: [ViewMut; 2],
    stream: &Stream,
) -> Result<()> {
    let (tokens, decoded) = (projected.shape()[0], step.decode_slots.shape()[0]);
    Core::new(mixer, weights, projected, layer, workspace)
        .decode(decoded, DecodeRows::new(step.decode_slots))
        .prefill(tokens - decoded, PrefillRows::new(step.prompts, step.has_initial_states))
        .plan(out, stream)?
        .launch()
}
