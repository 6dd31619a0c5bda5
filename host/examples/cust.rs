//! Runs an op on the context, stream and buffers of a program that uses `cust`.

use cust::memory::DeviceBuffer;
use cust::stream::StreamFlags;
use ferromamba::tokens::Argmax;
use ferromamba::{DType, Device, Stream, View, ViewMut};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = cust::quick_init()?;
    let theirs = cust::stream::Stream::new(StreamFlags::DEFAULT, None)?;
    let logits = DeviceBuffer::from_slice(&[0.5f32, 2.0, 1.0])?;
    let best = DeviceBuffer::from_slice(&[0i32])?;

    // SAFETY: the stream is of this context, and is dropped after ours.
    let stream =
        unsafe { Stream::from_raw(&Device::from_cust(&context)?, theirs.as_inner().cast()) }?;
    // SAFETY: the buffer has these elements, and outlives the stream's work.
    let x =
        unsafe { View::from_raw(logits.as_device_ptr().as_raw(), DType::F32, &[1, 3], &[3, 1]) }?;
    // SAFETY: so does this one, and nothing else uses it meanwhile.
    let out = unsafe { ViewMut::from_raw(best.as_device_ptr().as_raw(), DType::I32, &[1], &[1]) }?;
    Argmax::new(x, out).plan(&stream)?.launch()?;
    stream.synchronize()?;

    assert_eq!(best.as_host_vec()?, [1]);
    println!("The op ran on cust's stream and buffers.");
    Ok(())
}
