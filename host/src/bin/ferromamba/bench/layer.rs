//! The benchmark of a whole Mamba2 layer.

use anyhow::{Result, ensure};
use ferromamba::cache::StateCache;
use ferromamba::harness::layers::{launch_again, random_mixer, run_step};
use ferromamba::harness::ssd::Model;
use ferromamba::harness::{HostTensor, Random, mixer, timing};
use ferromamba::mixer::{Batcher, BatcherConfig, Mamba2Mixer, MixerConfig, Row};
use ferromamba::{DType, Plan, Stream, Tensor};

use super::{Measure, Timed, shape};

/// Mamba2-2.7B's, for a name that gives no sizes.
const USUAL_SIZES: &str = "d2560/h80p64n128g1";
/// Steps between a ring's flushes.
const WINDOW: usize = 16;
const CHECKED_TOKENS: usize = 16;

pub fn names(small: bool) -> Vec<String> {
    let (sizes, batches): (_, &[_]) =
        if small { ("d32/h2p64n64g1/", &["1x9", "2x1"]) } else { ("", &["1x2048", "1x1", "64x1"]) };
    let names =
        |weights| batches.iter().map(move |batch| format!("layer/{sizes}{weights}/{batch}"));
    ["bf16", "fp8"].into_iter().flat_map(names).collect()
}

pub fn parse(text: &str) -> Result<Measure> {
    let whole = if text.starts_with('d') { text.into() } else { format!("{USUAL_SIZES}/{text}") };
    let [hidden, model, weights, batch] = shape::parts(&whole, "[HIDDEN/MODEL/]WEIGHTS/BATCH")?;
    let ([hidden], batch) =
        (shape::sizes(hidden, "d{hidden}")?, shape::sizes(batch, "{rows}x{tokens}")?);
    let model @ Model { heads, headdim, dstate, groups } = shape::model(model, batch)?;
    shape::limit(&[hidden, model.token_bytes()])
        .and(shape::limit(&[hidden, batch[0], batch[1]]))?;
    ensure!(["bf16", "fp8"].contains(&weights), "the weights must be bf16 or fp8, not `{weights}`");
    let (config, is_fp8) =
        (MixerConfig::new(hidden, [heads, headdim, dstate], groups), weights == "fp8");
    Ok(Box::new(move |stream, dtype| {
        let mut config = config.clone();
        config.dtype = dtype;
        measure(stream, (&config, model), is_fp8, batch)
    }))
}

/// The type of state that goes with the weights'.
pub fn state_type(is_fp8: bool) -> DType {
    if is_fp8 { DType::I8 } else { DType::F32 }
}

/// A step of decode is the mean of a window's, with its one flush.
fn measure(
    stream: &Stream,
    (config, model): (&MixerConfig, Model),
    is_fp8: bool,
    batch @ [rows, tokens]: [usize; 2],
) -> Result<Timed> {
    // A row of `in_proj` for each of z, x, B, C and dt, and a column of `out_proj` for each of x.
    let weights = config.hidden * (model.token_bytes() / 2 + model.heads * model.headdim);
    let (state, width) = (state_type(is_fp8), if is_fp8 { 1 } else { 2 });
    let passes = if tokens > 1 { 2 } else { 1 };
    let state_bytes = passes * rows * model.state_len() * state.size_bytes();
    let bytes = width * weights + state_bytes + 4 * rows * tokens * config.hidden;

    let mixers = (0..timing::set_count(stream, bytes))
        .map(|seed| random_mixer(stream, config, is_fp8, seed as u64))
        .collect::<Result<Vec<_>, _>>()?;
    verify(stream, &mixers[..1], state, batch)?;
    let mut stack = Stack::new(stream, &mixers, state, batch)?;
    let calls = mixers.len() * if tokens > 1 { 1 } else { WINDOW };
    let launch = |call| stack.with_plan(call % mixers.len(), &mut launch_again);
    let timed = Timed::in_rotation(stream, calls, bytes, launch)?;
    Ok(Timed { fp8_flops: width * 2 * rows * tokens * weights, ..timed })
}

/// A batcher with a new request for each row, and the rows of a step.
fn admit<'a>(
    stream: &Stream,
    mixers: &[Mamba2Mixer],
    state: DType,
    (rows, ids): (usize, &'a [u32]),
) -> Result<(Batcher<'static>, Vec<Row<'a>>)> {
    let cache = StateCache::new(
        stream,
        &mixers[0].config().cache_config(mixers.len(), rows, 1).dtype(state),
    )?;
    let mut batcher =
        Batcher::new(stream, mixers, cache, BatcherConfig::new(rows, rows * ids.len()))?;
    let step = (0..rows).map(|_| Ok(Row::new(batcher.admit(ids)?, ids))).collect::<Result<_>>()?;
    Ok((batcher, step))
}

/// Runs two steps through one mixer, and checks the last row's first tokens.
fn verify(
    stream: &Stream,
    mixers: &[Mamba2Mixer],
    state: DType,
    [rows, tokens]: [usize; 2],
) -> Result<()> {
    let (ids, hidden) = (vec![0; tokens], mixers[0].config().hidden);
    let (mut batcher, step) = admit(stream, mixers, state, (rows, &ids))?;
    let x = Random::new(0).normal(mixers[0].config().dtype, &[2 * tokens, hidden], 0.0, 1.0);
    let mut out = HostTensor { bytes: Vec::new(), ..x.clone() };
    for start in [0, tokens] {
        let step: Vec<_> = step.iter().map(|&row| (row, x.rows(start..start + tokens))).collect();
        out.bytes.extend(&run_step(stream, mixers, &mut batcher, &step, None)?[rows - 1].bytes);
        batcher.finish(&vec![0; rows])?;
    }
    let [x, out] = [x, out].map(|all| all.rows(0..CHECKED_TOKENS.min(2 * tokens)));
    mixer::verify(stream, &mixers[0], &x, &out).map(drop)
}

/// Some layers in their second step, which continues from the first and so is decode if it is short.
pub struct Stack<'a> {
    stream: &'a Stream,
    mixers: &'a [Mamba2Mixer],
    batcher: Batcher<'static>,
    x: Tensor,
    out: Tensor,
}

impl<'a> Stack<'a> {
    pub fn new(
        stream: &'a Stream,
        mixers: &'a [Mamba2Mixer],
        state: DType,
        [rows, tokens]: [usize; 2],
    ) -> Result<Self> {
        let ids = vec![0; tokens];
        let (batcher, step) = admit(stream, mixers, state, (rows, &ids))?;
        let x = Random::new(0).normal(
            mixers[0].config().dtype,
            &[rows * tokens, mixers[0].config().hidden],
            0.0,
            1.0,
        );
        let mut stack =
            Self { stream, mixers, batcher, x: x.upload(stream)?, out: x.upload(stream)? };
        _ = stack.batcher.begin(&step, None)?;
        (0..mixers.len())
            .try_for_each(|layer| stack.with_plan(layer, &mut |plan| plan.launch()))?;
        stack.batcher.finish(&vec![0; rows])?;
        _ = stack.batcher.begin(&step, None)?;
        Ok(stack)
    }

    pub fn with_plan(
        &mut self,
        layer: usize,
        action: &mut dyn FnMut(&Plan<'_>) -> ferromamba::Result<()>,
    ) -> ferromamba::Result<()> {
        let Self { stream, mixers, batcher, x, out } = self;
        action(&mixers[layer].plan(x.view(), out.view_mut(), batcher, layer, stream)?)
    }
}
