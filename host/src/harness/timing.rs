//! Timing by the peers' methods, which `docs/benchmarks.md` describes.

use std::time::Duration;

use crate::cache::{CacheConfig, StateCache};
use crate::{Graph, Result, Stream};

/// Inputs rotate through this many bytes, five times an H100's L2.
const ROTATION_BYTES: usize = 256_000_000;
const GRAPH_BYTES: usize = 2_000_000_000;
const GRAPH_LAUNCHES: usize = 512;
const REPLAYS: usize = 15;

const SUSTAINED_ROTATION_BYTES: usize = 200_000_000;
const SUSTAINED_LAUNCHES: usize = 64;
const MIN_SUSTAINED_REPLAYS: usize = 11;
/// How long to warm up for, and then to time for.
const PHASE: Duration = Duration::from_millis(250);

/// How many independent sets of inputs of `footprint_bytes` it takes to keep them out of L2.
pub fn set_count(stream: &Stream, footprint_bytes: usize) -> usize {
    match stream.device().info().is_emulator {
        true => 1,
        false => ROTATION_BYTES.div_ceil(footprint_bytes).clamp(2, GRAPH_LAUNCHES),
    }
}

/// The median microseconds of one call, where `launch(set)` enqueues one that moves `bytes`.
pub fn time_rotation(
    stream: &Stream,
    sets: usize,
    bytes: usize,
    mut launch: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let (launches, replays) = match stream.device().info().is_emulator {
        true => (sets, 1),
        false => (GRAPH_BYTES.div_ceil(bytes).min(GRAPH_LAUNCHES).next_multiple_of(sets), REPLAYS),
    };
    let graph = stream.capture(|| (0..launches).try_for_each(|call| launch(call % sets)))?;
    Ok(median_replay(&graph, replays)?.as_secs_f64() * 1e6 / launches as f64)
}

/// As [`set_count`], by the FP8 peers' method, which counts only the inputs.
pub fn sustained_set_count(stream: &Stream, input_bytes: usize) -> usize {
    match stream.device().info().is_emulator {
        true => 1,
        false => SUSTAINED_ROTATION_BYTES.div_ceil(input_bytes).clamp(2, 256),
    }
}

/// As [`time_rotation`], by the FP8 peers' method, which lets the clocks settle under load first.
pub fn time_sustained(
    stream: &Stream,
    sets: usize,
    mut launch: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    if stream.device().info().is_emulator {
        return time_rotation(stream, sets, 1, launch);
    }
    let launches = SUSTAINED_LAUNCHES.next_multiple_of(sets);
    let graph = stream.capture(|| (0..launches).try_for_each(|call| launch(call % sets)))?;
    let replays = PHASE.div_duration_f64(median_replay(&graph, 1)?).ceil() as usize;
    (1..replays).try_for_each(|_| graph.replay())?;
    Ok(median_replay(&graph, replays.max(MIN_SUSTAINED_REPLAYS))?.as_secs_f64() * 1e6
        / launches as f64)
}

fn median_replay(graph: &Graph, replays: usize) -> Result<Duration> {
    let mut times = graph.time(replays)?;
    times.sort();
    Ok(times[times.len() / 2])
}

/// Bytes read plus bytes written in a microsecond, by a kernel that copies 1 GiB.
pub fn copy_bytes_per_us(stream: &Stream) -> Result<f64> {
    let heads = 1024;
    let mut cache = StateCache::new(stream, &CacheConfig::new(1, 2, [heads, 512, 512]))?;
    let (from, to) = (cache.allocate()?, cache.allocate()?);
    // Zeros would move with less power than real data, and maybe faster.
    let noise = super::Random::new(0).normal(crate::DType::F32, &[heads, 512, 512], 0.0, 1.0);
    noise.write_to(stream, cache.layer_mut(0)?.states().select(0, 0)?)?;
    let bytes = 2 * noise.bytes.len();
    Ok(bytes as f64 / time_rotation(stream, 4, bytes, |_| cache.copy(stream, from, to))?)
}
