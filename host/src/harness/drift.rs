//! How far long runs of decode drift from the f64 recurrence, for each way to store the state.

use anyhow::Result;
use serde::Serialize;

use super::accuracy::Comparison;
use super::ssd::{self, Model, Placement};
use super::states::STATE_TYPES;
use super::{HostTensor, Random, delta};
use crate::cache::{CacheConfig, Recurrence, ReplayConfig, StateCache};
use crate::{DType, Stream};

/// The outputs' error along one run.
#[derive(Debug, Serialize)]
pub struct Drift {
    /// `typical`, or `long` for heads that forget a hundred times more slowly.
    pub memory: &'static str,
    /// `plain` or `replay`.
    pub form: &'static str,
    pub state: String,
    pub stochastic: bool,
    /// `(n, error)`: the relative error over tokens `n / 2..n`.
    pub errors: Vec<(usize, f64)>,
}

/// Decodes `tokens`, a power of two from 64 on, one at a time from a state of zeros.
pub fn measure_drift(
    stream: &Stream,
    recurrence: Recurrence,
    model: Model,
    tokens: usize,
) -> Result<Vec<Drift>> {
    let mut runs = Vec::new();
    for (memory, slowdown) in [("typical", 1.0), ("long", 100.0)] {
        let text = Text::random(recurrence, model, tokens, slowdown);
        let expected = text.reference();
        for (dtype, form, stochastic) in variants() {
            let state_shape = [model.heads, model.headdim, model.dstate];
            let mut config =
                CacheConfig::new(1, 1, state_shape).recurrence(recurrence).dtype(dtype);
            config.replay = (form == "replay").then(|| ReplayConfig::new(model.groups));
            config.stochastic_rounding = stochastic.then_some(0);
            let out = text.decode(stream, StateCache::new(stream, &config)?, form == "replay")?;
            let error = |end: usize| {
                let (mut comparison, len) = (Comparison::default(), model.heads * model.headdim);
                comparison.add(
                    &[],
                    out.values(end / 2 * len..end * len)
                        .zip(expected.values(end / 2 * len..end * len)),
                );
                (end, comparison.error())
            };
            let errors = (6..=tokens.ilog2()).map(|power| error(1 << power)).collect();
            runs.push(Drift { memory, form, state: dtype.to_string(), stochastic, errors });
        }
    }
    Ok(runs)
}

fn variants() -> impl Iterator<Item = (DType, &'static str, bool)> {
    let all = ["plain", "replay"].into_iter().flat_map(|form| {
        STATE_TYPES.into_iter().flat_map(move |dtype| [(dtype, form, false), (dtype, form, true)])
    });
    all.filter(|&(dtype, form, stochastic)| {
        (form == "replay" || dtype.size_bytes() > 1)
            && !(stochastic && matches!(dtype, DType::F32 | DType::BF16))
    })
}

/// One row's tokens.
enum Text {
    Mamba2(Box<ssd::Case>),
    Delta(Box<delta::Case>),
}

/// Runs each token of a case on its operands, whose steps take `$slots` if they take any.
macro_rules! decode_each {
    ($case:ident, $operands:ident, $stream:ident, $cache:ident, $replays:ident $(, $slots:expr)?) => {{
        for token in 0..$case.tokens() {
            $operands.tokens = token..token + 1;
            let layer = $cache.layer_mut(0)?;
            let op = match $replays {
                true => $operands.replay($($slots,)? layer)?.accept_all(true),
                false => $operands.decode($($slots,)? layer)?,
            };
            op.plan($stream)?.launch()?;
        }
        Ok($operands.out($stream)?)
    }};
}

impl Text {
    fn random(recurrence: Recurrence, model: Model, tokens: usize, slowdown: f32) -> Self {
        let by_head = |of_rate: fn(f32) -> f32| {
            Random::new(1)
                .uniform(DType::F32, &[model.heads], |u| of_rate((1.0 + 15.0 * u) / slowdown))
        };
        if recurrence != Recurrence::Mamba2 {
            let case = delta::Case::random(recurrence, model, tokens, 0);
            return Self::Delta(Box::new(delta::Case { a_log: by_head(f32::ln), ..case }));
        }
        // The skip term is exact, and would only dilute the error.
        let (a, case) = (by_head(|rate| -rate), ssd::Case::random(model, &[tokens], 0, 0));
        Self::Mamba2(Box::new(ssd::Case { a, d: None, has_initial_states: None, ..case }))
    }

    fn reference(&self) -> HostTensor {
        match self {
            Self::Mamba2(case) => HostTensor::vector(&case.reference_outputs()),
            Self::Delta(case) => {
                let Model { heads, headdim, dstate, .. } = case.model();
                let zeros = HostTensor::from_fn(DType::F32, &[1, heads, headdim, dstate], |_| 0.0);
                case.reference(0..case.tokens(), &zeros).0
            }
        }
    }

    fn decode(&self, stream: &Stream, mut cache: StateCache, replays: bool) -> Result<HostTensor> {
        match self {
            Self::Mamba2(case) => {
                let mut operands = case.upload_operands(stream, Placement::default())?;
                decode_each!(case, operands, stream, cache, replays)
            }
            Self::Delta(case) => {
                let (mut operands, slots) =
                    (case.upload(stream)?, HostTensor::vector(&[0]).upload(stream)?);
                decode_each!(case, operands, stream, cache, replays, slots.view())
            }
        }
    }
}
