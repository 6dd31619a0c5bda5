//! Launches the kernels that try one instruction each.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{PROBE_BARRIER, PROBE_LANES, PROBE_PEAK, PROBE_TILES};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::probe::{PEAK_PRODUCTS, Params};
pub use ferromamba_kernels::ops::probe::{Probe, THREADS};
use ferromamba_kernels::tile::ragged;

use super::{HostTensor, Random, timing};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{Planner, first_on};
use crate::{DType, Result, Stream};

fn params(probe: Probe) -> Params {
    let none = TensorMap::ABSENT;
    Params { input_map: none, output_map: none, input: 0, output: 0, probe, start: 0, len: 0 }
}

/// Runs a probe on `input`, with `output` as the output's first contents.
fn run(
    stream: &Stream,
    input: &HostTensor,
    output: &HostTensor,
    launch: impl FnOnce(u64, u64) -> Result<Launch>,
) -> Result<HostTensor> {
    let (input, output) = (input.upload(stream)?, output.upload(stream)?);
    let launch = launch(input.view().address(), output.view().address())?;
    // SAFETY: each caller sizes the two tensors for its kernel, and they outlive the download.
    unsafe { Planner::new(stream).finish(vec![launch]) }.launch()?;
    HostTensor::download(stream, output.view())
}

/// Passes a word across a barrier.
pub fn barrier(stream: &Stream, word: i32) -> Result<i32> {
    let launch = |input, output| {
        Ok(Launch::new(&PROBE_BARRIER, 1, Params { input, output, ..params(Probe::Fma) }))
    };
    Ok(run(stream, &HostTensor::vector(&[word]), &HostTensor::vector(&[0]), launch)?.to_vec()[0])
}

/// One result for each thread's operands.
pub fn lanes(stream: &Stream, probe: Probe, operands: &[[u32; 4]]) -> Result<Vec<u32>> {
    let blocks = operands.len().div_ceil(THREADS as usize);
    let mut padded = operands.to_vec();
    padded.resize(blocks * THREADS as usize, [0; 4]);
    let input = HostTensor::vector::<i32>(bytemuck::cast_slice(&padded));
    let output = run(
        stream,
        &input,
        &HostTensor::poisoned(DType::I32, &[padded.len()]),
        |input, output| {
            Ok(Launch::new(&PROBE_LANES, blocks as u32, Params { input, output, ..params(probe) }))
        },
    )?;
    Ok(bytemuck::cast_slice(&output.to_vec::<i32>()[..operands.len()]).to_vec())
}

/// What a cluster of two blocks makes of rows `start..start + len` of a bf16 `[128, 128]` matrix:
/// `[2, 64, 128]` words, which start poisoned.
pub fn tiles(
    stream: &Stream,
    probe: Probe,
    input: &HostTensor,
    start: u32,
    len: u32,
) -> Result<HostTensor> {
    assert!(input.dtype == DType::BF16 && input.shape == [128, 128]);
    assert!((1..=ragged::ROWS).contains(&len) && start + len <= 128);
    run(stream, input, &HostTensor::poisoned(DType::F32, &[2, 64, 128]), |input, output| {
        let (input_map, output_map) = (map(stream, input)?, map(stream, output)?);
        let params = Params { input_map, output_map, input, output, probe, start, len };
        Ok(Launch::new(&PROBE_TILES, 2, params).in_clusters_of(2))
    })
}

/// The ragged map of a `[128, 128]` matrix of 16-bit values.
fn map(stream: &Stream, address: u64) -> Result<TensorMap> {
    let array = Array { address, stride_bytes: [256, 0, 2], dtype: DType::BF16 };
    stream.device().driver().encode(&ragged::spec(&array, [128, 1, 128], ragged::ROWS))
}

/// Sustained e4m3 FLOPs in a microsecond, from a kernel that does nothing but multiply random codes.
/// There is none for a card that cannot run that kernel.
pub fn peak_flops_per_us(stream: &Stream) -> Result<Option<f64>> {
    if first_on(stream.device(), [&PROBE_PEAK]).is_err() {
        return Ok(None);
    }
    let codes = Random::new(0).normal(DType::F8E4M3, &[128, 256], 0.0, 140.0).upload(stream)?;
    let sink = HostTensor::vector(&[0]).upload(stream)?;
    let (input, output) = (codes.view().address(), sink.view().address());
    let params =
        Params { input_map: map(stream, input)?, output, len: 64, ..params(Probe::TmaLoad) };
    let blocks = 2 * stream.device().info().multiprocessors as u32;
    // SAFETY: the two tensors have the sizes that the kernel needs, and outlive the timing.
    let plan =
        unsafe { Planner::new(stream).finish(vec![Launch::new(&PROBE_PEAK, blocks, params)]) };
    let flops = f64::from(blocks) * f64::from(PEAK_PRODUCTS.0) * f64::from(PEAK_PRODUCTS.1);
    Ok(Some(flops / timing::time_sustained(stream, 1, |_| plan.launch())?))
}
