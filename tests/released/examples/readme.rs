use ferromamba::cache::StateCache;
use ferromamba::ssd::{Batch, Inputs, Prefill};
use ferromamba::{DType, Result, Stream, Tensor};

/// Prefills two new requests, of 100 and 28 tokens, into the cache's first layer.
pub fn prefill(stream: &Stream, cache: &mut StateCache, inputs: Inputs) -> Result<Tensor> {
    let slots = [cache.allocate()?, cache.allocate()?];
    let indices = Tensor::from_slice(stream, &[2], &cache.indices(&slots)?)?;
    let bounds = Tensor::from_slice(stream, &[3], &[0, 100, 128])?;
    let batch = Batch { cu_seqlens: bounds.view(), state_indices: indices.view() };

    let mut out = Tensor::zeros(stream, DType::BF16, inputs.x.shape())?;
    let op = Prefill::new(inputs, batch, cache.layer_mut(0)?, out.view_mut()).dt_softplus(true);
    op.plan(stream)?.launch()?;
    Ok(out)
}
