//! Whole mixers and models: running them, and case files whose op is `mixer` or `checkpoint`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::accuracy::{Bound, Comparison, Measured};
use super::case_file::CaseFile;
use super::conv::download_pool;
use super::{HostTensor, Random};
use crate::cache::StateCache;
use crate::checkpoint::{Architecture, Checkpoint, Conventions, LoadOptions};
use crate::fp8::LinearParams;
use crate::generate::{Engine, Limits, Model};
use crate::mixer::{
    Batcher, BatcherConfig, Mamba2Mixer, MixerConfig, MixerWeights, Projection, Request, Row,
    StepShape,
};
use crate::{DType, Stream, Tensor};

/// Tokens in the speculative rows of a check.
const ROW_TOKENS: usize = 4;

/// A mixer whose weights keep values of about 1 at that size.
pub fn random_mixer(
    stream: &Stream,
    config: &MixerConfig,
    fp8: bool,
    seed: u64,
) -> crate::Result<Mamba2Mixer> {
    let (heads, channels, inner, mut random) =
        (config.state_shape[0], config.conv_channels(), config.inner(), Random::new(seed));
    let mut projection = |shape @ [_, k]: [usize; 2]| {
        let weight =
            random.normal(DType::BF16, &shape, 0.0, (k as f32).powf(-0.5)).upload(stream)?;
        Ok(if fp8 {
            Projection::Fp8(Box::new(LinearParams::quantize(stream, weight.view())?))
        } else {
            Projection::Dense(weight, None)
        })
    };
    let (in_proj, out_proj) =
        (projection([config.projected(), config.hidden])?, projection([config.hidden, inner])?);
    let weights = MixerWeights {
        in_proj,
        conv_weight: random
            .normal(DType::BF16, &[channels, config.conv_width], 0.0, 0.5)
            .upload(stream)?,
        conv_bias: Some(random.normal(DType::BF16, &[channels], 0.0, 0.5).upload(stream)?),
        a: random.uniform(DType::F32, &[heads], |u| -1.0 - 15.0 * u).upload(stream)?,
        d: random.normal(DType::F32, &[heads], 1.0, 0.25).upload(stream)?,
        dt_bias: random
            .uniform(DType::F32, &[heads], |u| (1e-3 * 100f32.powf(u)).exp_m1().ln())
            .upload(stream)?,
        norm_weight: Some(random.normal(DType::BF16, &[inner], 1.0, 0.25).upload(stream)?),
        out_proj,
    };
    Mamba2Mixer::new(stream.device(), config.clone(), weights)
}

/// Begins a step and runs it through a stack of mixers, given each row's inputs. Gives its outputs.
pub fn run_step(
    stream: &Stream,
    mixers: &[Mamba2Mixer],
    batcher: &mut Batcher<'_>,
    rows: &[(Row<'_>, HostTensor)],
    padded_to: Option<StepShape>,
) -> Result<Vec<HostTensor>> {
    let step = batcher.begin(&rows.iter().map(|row| row.0).collect::<Vec<_>>(), padded_to)?;
    let mut x =
        HostTensor::poisoned(DType::BF16, &[step.shape.tokens(), mixers[0].config().hidden]);
    for (tokens, (_, inputs)) in step.rows.iter().zip(rows) {
        x.set_rows(tokens.start, &inputs.cast(DType::BF16));
    }
    let (mut x, mut out) = (x.upload(stream)?, x.upload(stream)?);
    for (layer, mixer) in mixers.iter().enumerate() {
        mixer.plan(x.view(), out.view_mut(), batcher, layer, stream)?.launch()?;
        std::mem::swap(&mut x, &mut out);
    }
    let out = HostTensor::download(stream, x.view())?;
    Ok(step.rows.into_iter().map(|tokens| out.rows(tokens)).collect())
}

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
struct Sequence<'a> {
    stream: &'a Stream,
    mixer: &'a [Mamba2Mixer],
    batcher: Batcher<'static>,
    request: Request,
}

impl<'a> Sequence<'a> {
    fn new(stream: &'a Stream, mixer: &'a Mamba2Mixer, tokens: usize) -> Result<Self> {
        let (cache, mixer) = (
            StateCache::new(stream, &mixer.config().cache_config(1, 1, ROW_TOKENS))?,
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
    let (prompt, steps) = (file.of_rank("prefill_input", 2)?, file.of_rank("decode_input", 2)?);
    let is_valid =
        |inputs: &HostTensor| inputs.shape[0] > 0 && inputs.shape[1] == params.hidden_size;
    ensure!(
        is_valid(&prompt) && is_valid(&steps),
        "both inputs must have tokens of {} features",
        params.hidden_size
    );
    let inputs = HostTensor::stack(&[prompt.cast(DType::F32), steps.cast(DType::F32)]);
    let (strides, mut sequence) = (
        strides(prompt.shape[0], inputs.shape[0], false),
        Sequence::new(stream, &mixer, prompt.shape[0])?,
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
            shape: vec![params.conv_kernel - 1 + ROW_TOKENS, mixer.config().conv_channels()],
            ..download_pool(stream, cache, 0)?
        };
        let results = [
            out,
            HostTensor::download(stream, cache.layer(0)?.states())?,
            conv.rows(0..params.conv_kernel - 1),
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
}

pub fn check_checkpoint_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let params: CheckpointParams = file.json("params")?.context("the metadata has no `params`")?;
    let (checkpoint, prompt) =
        (Checkpoint::open(file.path.with_file_name(&params.folder))?, params.prompt_tokens);
    let options = LoadOptions::default().conventions(Conventions::Transformers);
    let mut worst =
        ["prefill", "decode", "speculation"].map(|tensor| Measured { tensor, error: 0.0 });
    for layer in checkpoint.mixer_layers()? {
        let (mixer, inputs) = (
            checkpoint.mixer(stream, layer, options)?,
            file.of_rank(&format!("layers.{layer}.input"), 2)?,
        );
        let (tokens, expected) =
            (inputs.shape[0], file.of_shape(&format!("layers.{layer}.output"), &inputs.shape)?);
        ensure!(
            (ROW_TOKENS..tokens).contains(&prompt) && inputs.shape[1] == mixer.config().hidden,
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
    let mut errors = Vec::from(worst);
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

/// A model of `layers` random mixers. Its embeddings are tied.
pub fn random_model(
    stream: &Stream,
    config: &MixerConfig,
    [layers, vocabulary]: [usize; 2],
    fp8: bool,
) -> crate::Result<Model> {
    let ones =
        || Tensor::from_slice(stream, &[config.hidden], &vec![crate::bf16::ONE; config.hidden]);
    Ok(Model {
        embeddings: Random::new(0)
            .normal(DType::BF16, &[vocabulary, config.hidden], 0.0, 0.02)
            .upload(stream)?,
        head: None,
        norms: (0..=layers).map(|_| ones()).collect::<Result<_, _>>()?,
        mixers: (0..layers)
            .map(|layer| random_mixer(stream, config, fp8, layer as u64))
            .collect::<Result<_, _>>()?,
    })
}

/// Each kernel of a plan, with the microseconds that it takes alone. `plan(set)` gives one of `sets`
/// copies, which keep the weights out of L2.
pub fn time_kernels(
    stream: &Stream,
    sets: usize,
    mut with_plan: impl FnMut(
        usize,
        &mut dyn FnMut(&crate::Plan<'_>) -> crate::Result<()>,
    ) -> crate::Result<()>,
) -> Result<Vec<(String, f64)>> {
    let mut names = Vec::new();
    with_plan(0, &mut |plan| {
        names = plan.kernels().map(String::from).collect();
        launch_again(plan)
    })?;
    let mut time = |index| {
        super::timing::time_rotation(stream, sets, usize::MAX, |set| {
            with_plan(set, &mut |plan| plan.launch_some(index..index + 1))
        })
    };
    names.into_iter().enumerate().map(|(index, name)| Ok((name, time(index)?))).collect()
}

/// Launches a mixer's plan although it may have run in this step, to time it.
pub fn launch_again(plan: &crate::Plan<'_>) -> crate::Result<()> {
    plan.launch_some(0..plan.kernels().count())
}
