//! `ferromamba profile`: where a whole layer's time goes, and a whole model's speed.

use std::time::Instant;

use anyhow::Result;
use ferromamba::generate::{Model, Options, generate};
use ferromamba::harness::layers::{launch_again, random_model, time_kernels};
use ferromamba::harness::timing;
use ferromamba::mixer::MixerConfig;
use ferromamba::{DType, Stream};
use serde_json::{Value, json};

use crate::bench::layer::{Stack, state_type};
use crate::output::say;

/// The sizes of a run.
struct Sizes {
    mixer: MixerConfig,
    /// Layers, and the vocabulary.
    model: [usize; 2],
    prompt_tokens: usize,
    batch: usize,
    new_tokens: usize,
}

pub fn run(stream: &Stream) -> Result<()> {
    let info = stream.device().info();
    let sizes = match info.is_emulator {
        true => Sizes {
            mixer: MixerConfig::new(32, [2, 64, 64], 1),
            model: [1, 16],
            prompt_tokens: 9,
            batch: 2,
            new_tokens: 2,
        },
        // Mamba2-2.7B.
        false => Sizes {
            mixer: MixerConfig::new(2560, [80, 64, 128], 1),
            model: [64, 50_288],
            prompt_tokens: 2048,
            batch: 64,
            new_tokens: 128,
        },
    };
    let (mut layers, mut models) = (Vec::new(), Vec::new());
    for weights in ["bf16", "fp8"] {
        let state = state_type(weights == "fp8");
        let model = random_model(stream, &sizes.mixer, sizes.model, weights == "fp8")?;
        for (rows, tokens) in [(1, sizes.prompt_tokens), (1, 1), (sizes.batch, 1)] {
            let mut record = time_layer(stream, &model, state, rows, tokens)?;
            (record["weights"], record["state"]) = (weights.into(), state.to_string().into());
            layers.push(record);
        }
        for batch in [1, sizes.batch] {
            let prompts: Vec<Vec<_>> = (0..batch)
                .map(|row| {
                    (0..sizes.prompt_tokens)
                        .map(|i| ((row + 31 * i) % sizes.model[1]) as u32)
                        .collect()
                })
                .collect();
            let options = Options {
                max_tokens: sizes.new_tokens,
                drafts: 0,
                chunk: 8192,
                state,
                end_tokens: &[],
            };
            // The first run also loads the kernels.
            generate(
                stream,
                &model,
                &prompts[..1],
                Options { max_tokens: 2, ..options },
                |_, _| Ok(()),
            )?;
            let totals = generate(stream, &model, &prompts, options, |_, _| Ok(()))?;
            models.push(json!({
                "weights": weights,
                "state": state.to_string(),
                "batch": batch,
                "prefill_tokens_per_s": (totals.prompt_tokens as f64 / totals.prefill_time.as_secs_f64()).round(),
                "decode_tokens_per_s": (totals.decoded_tokens as f64 / totals.decode_time.as_secs_f64()).round(),
            }));
        }
    }
    say!("{}", json!({ "gpu": info.name, "layers": layers, "models": models }))?;
    Ok(())
}

/// One step of `rows` rows of `tokens`, through each of the model's layers in turn.
fn time_layer(
    stream: &Stream,
    model: &Model,
    state: DType,
    rows: usize,
    tokens: usize,
) -> Result<Value> {
    let mixers = &model.mixers;
    let mut stack = Stack::new(stream, mixers, state, [rows, tokens])?;
    let kernels =
        time_kernels(stream, mixers.len(), |layer, action| stack.with_plan(layer, action))?;
    let us = timing::time_rotation(stream, mixers.len(), usize::MAX, |layer| {
        stack.with_plan(layer, &mut launch_again)
    })?;

    // The queue is empty and deep, so the host never waits for the device here.
    stream.synchronize()?;
    let (start, mut launching) = (Instant::now(), 0.0);
    for layer in 0..mixers.len() {
        stack.with_plan(layer, &mut |plan| {
            let start = Instant::now();
            launch_again(plan).inspect(|()| launching += start.elapsed().as_secs_f64())
        })?;
    }
    let per_kernel = |seconds: f64| seconds * 1e6 / (mixers.len() * kernels.len()) as f64;
    let (plan_us, launch_us) =
        (per_kernel(start.elapsed().as_secs_f64() - launching), per_kernel(launching));
    Ok(
        json!({ "rows": rows, "tokens": tokens, "us": us, "kernels": kernels, "host_plan_us": plan_us, "host_launch_us": launch_us }),
    )
}
