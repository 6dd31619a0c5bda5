use ferromamba::cache::StateCache;
use ferromamba::ssd::{Accept, Decode, Inputs};
use ferromamba::{Result, Stream, View, ViewMut};

/// One layer's step over each row's latest token and three drafts.
fn step(stream: &Stream, cache: &mut StateCache, inputs: Inputs, slots: View, out: ViewMut) -> Result<()> {
    let op = Decode::replay(inputs, slots, cache.layer_mut(0)?, out).tokens(4).dt_softplus(true);
    op.plan(stream)?.launch()
}

/// After sampling, keeps `counts` of those tokens in every layer.
fn accept(stream: &Stream, cache: &mut StateCache, slots: View, counts: View) -> Result<()> {
    Accept::new(cache, slots, counts).plan(stream)?.launch()
}
