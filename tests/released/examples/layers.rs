use ferromamba::cache::StateCache;
use ferromamba::checkpoint::{Checkpoint, LoadOptions};
use ferromamba::mixer::{Batcher, BatcherConfig, Row};
use ferromamba::{Result, Stream, View, ViewMut};

/// Runs one prompt's activations through a model's first mixer.
fn serve(stream: &Stream, prompt: &[u32], x: View, out: ViewMut) -> Result<()> {
    let checkpoint = Checkpoint::open("Nemotron-H-8B")?;
    let first = checkpoint.mixer_layers()?[0];
    let mixers = [checkpoint.mixer(stream, first, LoadOptions::default())?];
    let cache = StateCache::new(stream, &mixers[0].config().cache_config(1, 64, 4))?;
    let mut batcher = Batcher::new(stream, &mixers, cache, BatcherConfig::new(64, 8192))?;

    let request = batcher.admit(prompt)?;
    batcher.begin(&[Row::new(request, prompt)], None)?;
    mixers[0].plan(x, out, &mut batcher, 0, stream)?.launch()?;
    batcher.finish(&[0])
}
