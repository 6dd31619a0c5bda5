//! A pure Mamba2 language model.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::cache::StateCache;
use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::dense::DenseLinear;
use crate::mixer::{Batcher, BatcherConfig, Mamba2Mixer, Row, StepShape};
use crate::norm::RmsNorm;
use crate::tokens::{Argmax, PickRows};
use crate::{DType, Graph, Stream, Tensor, View, ViewMut};

/// What `config.json` says of the model around the mixers.
#[derive(Deserialize)]
struct Keys {
    /// `mamba_ssm`'s own format has none.
    model_type: Option<String>,
    vocab_size: Option<usize>,
    #[serde(alias = "tie_embeddings")]
    tie_word_embeddings: Option<bool>,
    pad_vocab_size_multiple: Option<usize>,
}

/// The weights.
pub struct Model {
    /// `[vocabulary, hidden]`, as is the head unless it is tied to this.
    pub embeddings: Tensor,
    pub head: Option<Tensor>,
    /// One before each mixer, and one before the head.
    pub norms: Vec<Tensor>,
    pub mixers: Vec<Mamba2Mixer>,
}

impl Model {
    /// `progress` gets the layers that are done, and how many there are.
    pub fn load(
        stream: &Stream,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        progress: impl Fn(usize, usize),
    ) -> Result<Self> {
        let (layers, keys, trunk) =
            (checkpoint.mixer_layers()?, checkpoint.config::<Keys>()?, checkpoint.trunk());
        let family = keys.model_type.as_deref();
        if let Some(other) = family.filter(|&family| family != "mamba2") {
            anyhow::bail!(
                "only pure Mamba2 models can generate: {other} also has layers of other kinds"
            );
        }
        let (mut mixers, mut norms) = (Vec::new(), Vec::new());
        for &layer in &layers {
            progress(layer, layers.len());
            mixers.push(checkpoint.mixer(stream, layer, options)?);
            norms.push(format!("{trunk}layers.{layer}.norm.weight"));
        }
        norms.push(format!("{trunk}norm_f.weight"));

        let vocabulary = match family {
            Some(_) => Some(keys.vocab_size.unwrap_or(32_768)),
            None => keys
                .vocab_size
                .unwrap_or(50_277)
                .checked_next_multiple_of(keys.pad_vocab_size_multiple.unwrap_or(8)),
        };
        let shape = [
            vocabulary.context("`vocab_size` cannot be padded to `pad_vocab_size_multiple`")?,
            mixers[0].config().hidden,
        ];
        let load =
            |name: &str, shape: &[usize]| checkpoint.floats(stream, name, shape, DType::BF16);
        // Older files have the second name, and a tied pair may be saved under the third.
        let names = [
            format!("{trunk}embeddings.weight"),
            format!("{trunk}embedding.weight"),
            "lm_head.weight".into(),
        ];
        let is_tied = keys.tie_word_embeddings.unwrap_or(!checkpoint.contains(&names[2]));
        let embeddings = names[..2 + usize::from(is_tied)]
            .iter()
            .find(|name| checkpoint.contains(name))
            .unwrap_or(&names[0]);
        if is_tied && checkpoint.contains(&names[2]) {
            let are_equal = checkpoint.are_equal(embeddings, &names[2])?;
            ensure!(
                are_equal,
                "`tie_word_embeddings` is on, but `{}` differs from `{embeddings}`",
                names[2]
            );
        }
        let used: HashSet<_> =
            norms.iter().chain([embeddings, &names[2]]).map(String::as_str).collect();
        let is_mixers = |name: &str| {
            let layer = name.strip_prefix(trunk)?.strip_prefix("layers.")?.split_once(".mixer.")?.0;
            layers.binary_search(&layer.parse().ok()?).ok()
        };
        checkpoint.check_all_used("", |name| used.contains(name) || is_mixers(name).is_some())?;
        Ok(Self {
            embeddings: load(embeddings, &shape)?,
            head: (!is_tied).then(|| load(&names[2], &shape)).transpose()?,
            norms: norms.iter().map(|name| load(name, &shape[1..])).collect::<Result<_, _>>()?,
            mixers,
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.embeddings.view().shape()[0]
    }
}

/// The sizes that an [`Engine`] is made for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub requests: usize,
    pub step_tokens: usize,
    /// The most tokens in a decode row.
    pub row_tokens: usize,
    /// The most tokens of a step whose logits are wanted.
    pub outputs: usize,
    pub state: DType,
}

/// A model with the memory to serve it. Steps of only decode rows run from graphs.
pub struct Engine<'a> {
    model: &'a Model,
    pub batcher: Batcher<'static>,
    stream: Stream,
    limits: Limits,
    /// `[3, step_tokens]`: token ids, the positions whose logits are wanted, and all -1.
    indices: Tensor,
    /// In f32, as `transformers` keeps it.
    residual: Tensor,
    hidden: Tensor,
    normed: Tensor,
    logits: Tensor,
    greedy: Tensor,
    graphs: HashMap<StepShape, Graph>,
}

fn first(matrix: &Tensor, rows: usize) -> crate::Result<View<'_>> {
    matrix.view().narrow(0, 0..rows)
}

fn first_mut(matrix: &mut Tensor, rows: usize) -> crate::Result<ViewMut<'_>> {
    matrix.view_mut().narrow(0, 0..rows)
}

impl<'a> Engine<'a> {
    pub fn new(stream: &Stream, model: &'a Model, limits: Limits) -> Result<Self> {
        let mixer = model.mixers[0].config();
        let cache = StateCache::new(
            stream,
            &mixer
                .cache_config(model.mixers.len(), limits.requests, limits.row_tokens)
                .dtype(limits.state),
        )?;
        let by_token = |dtype| Tensor::zeros(stream, dtype, &[limits.step_tokens, mixer.hidden]);
        Ok(Self {
            model,
            batcher: Batcher::new(
                stream,
                &model.mixers,
                cache,
                BatcherConfig::new(limits.requests, limits.step_tokens),
            )?,
            stream: stream.clone(),
            limits,
            indices: Tensor::zeros(stream, DType::I32, &[3, limits.step_tokens])?,
            residual: by_token(DType::F32)?,
            hidden: by_token(DType::BF16)?,
            normed: by_token(DType::BF16)?,
            logits: Tensor::zeros(stream, DType::BF16, &[limits.outputs, model.vocabulary()])?,
            greedy: Tensor::zeros(stream, DType::I32, &[limits.outputs])?,
            graphs: HashMap::new(),
        })
    }

    /// Runs a step, which the caller then finishes. Gives the likeliest token after each of the last
    /// `outputs[row]` tokens of each row.
    pub fn step(&mut self, rows: &[Row<'_>], outputs: &[usize]) -> Result<Vec<u32>> {
        // Padding to a power of two of whole rows keeps the graphs few.
        let needed = self.batcher.shape(rows)?;
        let row_tokens = if needed.row_tokens == 1 { 1 } else { self.limits.row_tokens };
        let padded = StepShape::default()
            .decode(rows.len().next_power_of_two().min(self.limits.requests), row_tokens);
        let is_graph = needed.prefill_rows == 0
            && padded.tokens() <= self.limits.outputs.min(self.limits.step_tokens);
        let step = self.batcher.begin(rows, is_graph.then_some(padded))?;

        let mut indices = vec![-1; 3 * self.limits.step_tokens];
        let (ids, positions) = indices.split_at_mut(self.limits.step_tokens);
        ids.iter_mut().zip(&step.tokens).for_each(|(id, &token)| *id = token as i32);
        let wanted = step
            .rows
            .iter()
            .zip(outputs)
            .flat_map(|(tokens, count)| tokens.end - count..tokens.end);
        positions.iter_mut().zip(wanted).for_each(|(position, token)| *position = token as i32);
        self.indices.view_mut().copy_from_slice(&self.stream, &indices)?;

        let outputs = outputs.iter().sum();
        if is_graph {
            let key = step.shape;
            if !self.graphs.contains_key(&key) {
                let graph =
                    self.stream.clone().capture(|| self.enqueue(key.tokens(), key.tokens()))?;
                self.graphs.insert(key, graph);
            }
            self.graphs[&key].replay()?;
        } else {
            self.enqueue(step.shape.tokens(), outputs)?;
        }
        Ok(first(&self.greedy, outputs)?
            .to_vec::<i32>(&self.stream)?
            .into_iter()
            .map(|id| id as u32)
            .collect())
    }

    /// The logits behind the last step's tokens, in their order.
    pub fn logits(&self) -> View<'_> {
        self.logits.view()
    }

    fn enqueue(&mut self, tokens: usize, outputs: usize) -> crate::Result<()> {
        let Self {
            model, batcher, stream, indices, residual, hidden, normed, logits, greedy, ..
        } = self;
        let (embeddings, epsilon) = (model.embeddings.view(), model.mixers[0].config().epsilon);
        let table = |index, len| indices.view().select(0, index)?.narrow(0, 0..len);
        PickRows::new(embeddings, table(0, tokens)?, first_mut(hidden, tokens)?)
            .plan(stream)?
            .launch()?;
        PickRows::new(embeddings, table(2, tokens)?, first_mut(residual, tokens)?)
            .plan(stream)?
            .launch()?;
        for (layer, weight) in model.norms.iter().enumerate() {
            let norm = RmsNorm::new(first(hidden, tokens)?, weight.view(), epsilon)
                .residual(first_mut(residual, tokens)?);
            norm.plan(first_mut(normed, tokens)?, stream)?.launch()?;
            if let Some(mixer) = model.mixers.get(layer) {
                mixer
                    .plan(
                        first(normed, tokens)?,
                        first_mut(hidden, tokens)?,
                        batcher,
                        layer,
                        stream,
                    )?
                    .launch()?;
            }
        }
        PickRows::new(first(normed, tokens)?, table(1, outputs)?, first_mut(hidden, outputs)?)
            .plan(stream)?
            .launch()?;
        let head = model.head.as_ref().map_or(embeddings, Tensor::view);
        DenseLinear::new(first(hidden, outputs)?, head, first_mut(logits, outputs)?)
            .plan(stream)?
            .launch()?;
        Argmax::new(first(logits, outputs)?, first_mut(greedy, outputs)?).plan(stream)?.launch()
    }
}
