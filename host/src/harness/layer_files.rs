//! Case files whose op is `mixer`, `delta_mixer` or `checkpoint`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::HostTensor;
use super::accuracy::{Bound, Comparison, Measured};
use super::case_file::CaseFile;
use super::conv::download_pool;
use super::layers::{AnyMixer, run_step};
use crate::cache::StateCache;
use crate::checkpoint::{Architecture, Checkpoint, Conventions, DeltaKeys, LoadOptions};
use crate::generate::{Engine, Limits, Model};
use crate::mixer::{Batcher, BatcherConfig, MixerConfig, Request, Row};
use crate::{DType, Stream};

/// Tokens in the speculative rows of a check.
const ROW_TOKENS: usize = 4;
/// More than any model has.
const MOST_LAYERS: usize = 1 << 10;

/// One step of a sequence: the tokens that it keeps, and how many wrong drafts follow them.
type Stride = (Range<usize>, usize);

/// The prompt, and then the other tokens one at a time, or speculatively with each count kept.
fn strides(prompt: usize, tokens: usize, speculates: bool) -> Vec<Stride> {
    let mut strides = vec![(0..prompt, 0)];
    while let Some(start) = strides.last().map(|(kept, _)| kept.end).filter(|&start| start < tokens)
    {
        let len = if speculates { 1 + strides.len() % ROW_TOKENS } else { 1 };
        strides
            .push((start..tokens.min(start + len), if speculates { ROW_TOKENS - len } else { 0 }));
    }
    strides
}

/// The tokens that a stride runs: its own, and the sequence's first as its wrong drafts.
fn positions((kept, wrong): &Stride) -> impl Iterator<Item = usize> {
    kept.clone().chain(0..*wrong)
}

/// How many of a stride's tokens are drafts, and how many of those it keeps.
fn drafts((kept, wrong): &Stride) -> (usize, usize) {
    if kept.start == 0 { (0, 0) } else { (kept.len() - 1 + wrong, kept.len() - 1) }
}

/// One sequence through one mixer.
struct Sequence<'a, M> {
    stream: &'a Stream,
    mixer: &'a [M],
    batcher: Batcher<'static>,
    request: Request,
}

impl<'a, M: AnyMixer> Sequence<'a, M> {
    fn new(stream: &'a Stream, mixer: &'a M, tokens: usize) -> Result<Self> {
        let (cache, mixer) = (
            StateCache::new(stream, &mixer.cache_config(1, 1, ROW_TOKENS))?,
            std::slice::from_ref(mixer),
        );
        let mut batcher =
            Batcher::new(stream, mixer, cache, BatcherConfig::new(1, tokens + ROW_TOKENS))?;
        Ok(Self { stream, mixer, request: batcher.admit(&[])?, batcher })
    }

    /// The outputs of the tokens that the strides keep.
    fn run(&mut self, inputs: &HostTensor, strides: &[Stride]) -> Result<HostTensor> {
        let mut outputs = Vec::new();
        for stride in strides {
            let inputs = HostTensor::stack(
                &positions(stride).map(|token| inputs.rows(token..token + 1)).collect::<Vec<_>>(),
            );
            let (ids, (drafts, kept)) = (vec![0; inputs.shape[0]], drafts(stride));
            let row = (Row::new(self.request, &ids).drafts(drafts), inputs);
            outputs.push(
                run_step(self.stream, self.mixer, &mut self.batcher, &[row], None)?[0]
                    .rows(0..stride.0.len()),
            );
            self.batcher.finish(&[kept])?;
        }
        Ok(HostTensor::stack(&outputs))
    }
}

fn compare(
    name: &'static str,
    result: &HostTensor,
    expected: &HostTensor,
    bound: f64,
) -> Result<Measured> {
    ensure!(
        result.len() == expected.len(),
        "{name} is {:?}, not {:?}",
        result.shape,
        expected.shape
    );
    let mut comparison = Comparison::default();
    comparison.add(&[], result.values(0..result.len()).zip(expected.values(0..result.len())));
    comparison.check(name, Bound { whole: bound, slice: bound }, None)
}

#[derive(Deserialize)]
struct MixerParams {
    hidden_size: usize,
    num_heads: usize,
    head_dim: usize,
    state_size: usize,
    n_groups: usize,
    conv_kernel: usize,
    layer_norm_epsilon: f32,
    use_bias: bool,
    use_conv_bias: bool,
}

pub fn check_mixer_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let params: MixerParams = file.json("params")?.context("the metadata has no `params`")?;
    let mut config = MixerConfig::new(
        params.hidden_size,
        [params.num_heads, params.head_dim, params.state_size],
        params.n_groups,
    );
    // The format's layer has one norm over all channels.
    (config.conv_width, config.epsilon, config.norm_groups) =
        (params.conv_kernel, params.layer_norm_epsilon, 1);
    config.check()?;
    let architecture = Architecture::new(config, Vec::new(), params.use_conv_bias, params.use_bias);
    let mixer = Checkpoint::open(&file.path)?.mixer_at(
        stream,
        "",
        &architecture,
        LoadOptions::default(),
    )?;
    check_sequence(stream, file, &mixer)
}

pub fn check_delta_mixer_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let keys: DeltaKeys = file.json("params")?.context("the metadata has no `params`")?;
    // Such a file counts no layers, so it has the family's default.
    let architecture = keys.architecture(MOST_LAYERS).map_err(anyhow::Error::msg)?;
    let mixer = Checkpoint::open(&file.path)?.delta_mixer_at(
        stream,
        "",
        &architecture,
        LoadOptions::default(),
    )?;
    check_sequence(stream, file, &mixer)
}

/// Runs a file's prompt and then its steps, and compares the outputs and the states after each.
fn check_sequence(
    stream: &Stream,
    file: &CaseFile,
    mixer: &impl AnyMixer,
) -> Result<Vec<Measured>> {
    let config = &mixer.outline().config;
    let (prompt, steps) = (file.of_rank("prefill_input", 2)?, file.of_rank("decode_input", 2)?);
    let is_valid = |inputs: &HostTensor| inputs.shape[0] > 0 && inputs.shape[1] == config.hidden;
    ensure!(
        is_valid(&prompt) && is_valid(&steps),
        "both inputs must have tokens of {} features",
        config.hidden
    );
    let inputs = HostTensor::stack(&[prompt.cast(DType::F32), steps.cast(DType::F32)]);
    let (strides, mut sequence) = (
        strides(prompt.shape[0], inputs.shape[0], false),
        Sequence::new(stream, mixer, prompt.shape[0])?,
    );

    let mut errors = Vec::new();
    for (strides, names) in [
        (&strides[..1], ["prefill_output", "ssm_state_after_prefill", "conv_state_after_prefill"]),
        (&strides[1..], ["decode_output", "ssm_state_after_decode", "conv_state_after_decode"]),
    ] {
        let out = sequence.run(&inputs, strides)?;
        sequence.batcher.materialize(sequence.request)?;
        let cache = sequence.batcher.cache();
        let conv = HostTensor {
            shape: vec![config.conv_width - 1 + ROW_TOKENS, config.conv_channels()],
            ..download_pool(stream, cache, 0)?
        };
        let results = [
            out,
            HostTensor::download(stream, cache.layer(0)?.states())?,
            conv.rows(0..config.conv_width - 1),
        ];
        for (name, result) in names.into_iter().zip(results) {
            errors.push(compare(
                name,
                &result,
                &file.tensor(name)?,
                Bound::LAYER + 2.0 * file.peer_error(name)?,
            )?);
        }
    }
    Ok(errors)
}

#[derive(Deserialize)]
struct CheckpointParams {
    /// Relative to the case file's own.
    folder: String,
    prompt_tokens: usize,
    bf16_logits_error: Option<f64>,
    #[serde(default)]
    is_delta: bool,
}

pub fn check_checkpoint_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let params: CheckpointParams = file.json("params")?.context("the metadata has no `params`")?;
    let (checkpoint, prompt) =
        (Checkpoint::open(file.path.with_file_name(&params.folder))?, params.prompt_tokens);
    let options = LoadOptions::default().conventions(Conventions::Transformers);
    let mut errors = if params.is_delta {
        check_layers(stream, file, prompt, checkpoint.delta_layers()?, |layer| {
            checkpoint.delta_mixer(stream, layer, options)
        })?
    } else {
        check_layers(stream, file, prompt, checkpoint.mixer_layers()?, |layer| {
            checkpoint.mixer(stream, layer, options)
        })?
    };
    if let Some(bf16_error) = params.bf16_logits_error {
        let (model, ids) =
            (Model::load(stream, &checkpoint, options, |_, _| ())?, file.indices("tokens")?);
        ensure!(prompt < ids.len(), "`tokens` must be a prompt and more");
        for (name, speculates) in [("logits", false), ("speculative logits", true)] {
            let logits = logits(stream, &model, &ids, &strides(prompt, ids.len(), speculates))?;
            errors.push(compare(name, &logits, &file.tensor("logits")?, 1.5 * bf16_error)?);
        }
        errors.push(Measured { tensor: "theirs in bf16", error: bf16_error });
    }
    Ok(errors)
}

/// The worst errors of these layers' mixers, whose first `prompt` tokens are a prefill.
fn check_layers<M: AnyMixer>(
    stream: &Stream,
    file: &CaseFile,
    prompt: usize,
    layers: Vec<usize>,
    load: impl Fn(usize) -> crate::Result<M>,
) -> Result<Vec<Measured>> {
    let mut worst =
        ["prefill", "decode", "speculation"].map(|tensor| Measured { tensor, error: 0.0 });
    for layer in layers {
        let (mixer, inputs) = (load(layer)?, file.of_rank(&format!("layers.{layer}.input"), 2)?);
        let (tokens, expected) =
            (inputs.shape[0], file.of_shape(&format!("layers.{layer}.output"), &inputs.shape)?);
        ensure!(
            (ROW_TOKENS..tokens).contains(&prompt) && inputs.shape[1] == mixer.hidden(),
            "the inputs must be a prompt and more, of the model's size"
        );
        let [plain, speculative] = [false, true].map(|speculates| {
            Sequence::new(stream, &mixer, tokens)?
                .run(&inputs, &strides(prompt, tokens, speculates))
        });
        let (plain, speculative) = (plain?, speculative?);
        for (worst, (out, part)) in worst.iter_mut().zip([
            (&plain, 0..prompt),
            (&plain, prompt..tokens),
            (&speculative, prompt..tokens),
        ]) {
            let measured =
                compare(worst.tensor, &out.rows(part.clone()), &expected.rows(part), Bound::LAYER)
                    .with_context(|| format!("layer {layer}"))?;
            worst.error = worst.error.max(measured.error);
        }
    }
    Ok(worst.into())
}

fn logits(stream: &Stream, model: &Model, ids: &[i32], strides: &[Stride]) -> Result<HostTensor> {
    let limits = Limits {
        requests: 1,
        step_tokens: ids.len(),
        row_tokens: ROW_TOKENS,
        outputs: ids.len(),
        state: DType::F32,
    };
    let mut engine = Engine::new(stream, model, limits)?;
    let (request, mut logits) = (engine.batcher.admit(&[])?, Vec::new());
    for stride in strides {
        let (tokens, (drafts, kept)): (Vec<_>, _) =
            (positions(stride).map(|token| ids[token] as u32).collect(), drafts(stride));
        engine.step(&[Row::new(request, &tokens).drafts(drafts)], &[tokens.len()])?;
        logits.push(HostTensor::download(stream, engine.logits().narrow(0, 0..stride.0.len())?)?);
        engine.batcher.finish(&[kept])?;
    }
    Ok(HostTensor::stack(&logits))
}
