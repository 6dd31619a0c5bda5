//! Runs a prefill and a decode step on cudarc's stream and buffers, with no copy. That is how an
//! engine built on candle or mistral.rs calls this library.

use std::error::Error;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::ssd::{Batch, Decode, Inputs, Prefill};
use ferromamba::{DType, Device, Stream, View, ViewMut, bf16};

const TOKENS: usize = 100;
const HEADS: usize = 2;
const HEADDIM: usize = 64;
const DSTATE: usize = 128;

fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect()
}

/// Borrows a dense buffer.
///
/// # Safety
/// Only `stream` may use the buffer. cudarc then frees it in order, after the work that reads it.
unsafe fn view<'a, T>(
    buffer: &'a CudaSlice<T>,
    stream: &CudaStream,
    dtype: DType,
    shape: &[usize],
) -> ferromamba::Result<View<'a>> {
    assert_eq!(buffer.num_bytes(), shape.iter().product::<usize>() * dtype.size_bytes());
    // SAFETY: the buffer is as large as the view, and is freed only after the stream's work.
    unsafe { View::from_raw(buffer.device_ptr(stream).0, dtype, shape, &strides(shape)) }
}

/// # Safety
/// As for [`view`].
unsafe fn view_mut<'a, T>(
    buffer: &'a mut CudaSlice<T>,
    stream: &CudaStream,
    dtype: DType,
    shape: &[usize],
) -> ferromamba::Result<ViewMut<'a>> {
    assert_eq!(buffer.num_bytes(), shape.iter().product::<usize>() * dtype.size_bytes());
    // SAFETY: as in `view`, and the buffer is borrowed mutably.
    unsafe { ViewMut::from_raw(buffer.device_ptr_mut(stream).0, dtype, shape, &strides(shape)) }
}

fn main() -> Result<(), Box<dyn Error>> {
    // The engine's side: its context, its stream, and its memory.
    let context = CudaContext::new(0)?;
    let theirs = context.new_stream()?;
    let filled = |value: f32, len| theirs.clone_htod(&vec![bf16::from_f32(value).to_bits(); len]);
    let (x, bc) = (filled(1.0, TOKENS * HEADS * HEADDIM)?, filled(0.125, TOKENS * DSTATE)?);
    let (dt, a) =
        (theirs.clone_htod(&[0.5f32; TOKENS * HEADS])?, theirs.clone_htod(&[0f32; HEADS])?);
    let (cu_seqlens, slots) =
        (theirs.clone_htod(&[0, TOKENS as i32 - 1])?, theirs.clone_htod(&[0i32])?);
    let mut states = theirs.alloc_zeros::<f32>(HEADS * HEADDIM * DSTATE)?;
    let mut out = theirs.alloc_zeros::<u16>(TOKENS * HEADS * HEADDIM)?;

    // SAFETY: the context outlives our device.
    let device = unsafe { Device::from_raw_context(context.cu_ctx().cast()) }?;
    // SAFETY: the stream is that context's, and outlives ours.
    let stream = unsafe { Stream::from_raw(&device, theirs.cu_stream().cast()) }?;
    // SAFETY: only that stream uses the buffers.
    let (x, bc, dt, a, cu_seqlens, state_indices, states, mut outputs) = unsafe {
        (
            view(&x, &theirs, DType::BF16, &[TOKENS, HEADS, HEADDIM])?,
            view(&bc, &theirs, DType::BF16, &[TOKENS, 1, DSTATE])?,
            view(&dt, &theirs, DType::F32, &[TOKENS, HEADS])?,
            view(&a, &theirs, DType::F32, &[HEADS])?,
            view(&cu_seqlens, &theirs, DType::I32, &[2])?,
            view(&slots, &theirs, DType::I32, &[1])?,
            view_mut(&mut states, &theirs, DType::F32, &[1, HEADS, HEADDIM, DSTATE])?,
            view_mut(&mut out, &theirs, DType::BF16, &[TOKENS, HEADS, HEADDIM])?,
        )
    };
    let config = CacheConfig::new(1, 1, [HEADS, HEADDIM, DSTATE]);
    let mut cache = StateCache::over(&stream, &config, vec![states])?;
    let batch = Batch { cu_seqlens, state_indices };

    let inputs = |tokens: std::ops::Range<usize>| -> ferromamba::Result<_> {
        let [x, dt, bc] = [x, dt, bc].map(|all| all.narrow(0, tokens.clone()));
        Ok(Inputs { x: x?, dt: dt?, a, b: bc.clone()?, c: bc? })
    };
    let (prompt, last) = (0..TOKENS - 1, TOKENS - 1..TOKENS);
    Prefill::new(
        inputs(prompt.clone())?,
        batch,
        cache.layer_mut(0)?,
        outputs.reborrow().narrow(0, prompt)?,
    )
    .dt_softplus(false)
    .plan(&stream)?
    .launch()?;
    Decode::new(
        inputs(last.clone())?,
        batch.state_indices,
        cache.layer_mut(0)?,
        outputs.narrow(0, last)?,
    )
    .dt_softplus(false)
    .plan(&stream)?
    .launch()?;
    stream.synchronize()?;
    drop(cache);

    // With no decay, each token adds dt * x * (B · C) = 1 to the output.
    for (token, row) in theirs.clone_dtoh(&out)?.chunks(HEADS * HEADDIM).enumerate() {
        assert!(
            row.iter().all(|&bits| bf16::from_bits(bits).to_f32() == (token + 1) as f32),
            "token {token} is wrong"
        );
    }
    println!("{TOKENS} tokens ran on cudarc's stream and buffers, and are right.");
    Ok(())
}
