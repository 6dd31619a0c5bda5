//! How far long runs of decode drift from the f64 recurrence, for each way to store the state.

use anyhow::Result;
use serde::Serialize;

use super::{Case, Model, Placement};
use crate::cache::{ReplayConfig, StateCache};
use crate::harness::accuracy::Comparison;
use crate::harness::states::STATE_TYPES;
use crate::harness::{HostTensor, Random};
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
pub fn measure_drift(stream: &Stream, model: Model, tokens: usize) -> Result<Vec<Drift>> {
    let mut runs = Vec::new();
    for (memory, slowdown) in [("typical", 1.0), ("long", 100.0)] {
        let a =
            Random::new(1).uniform(DType::F32, &[model.heads], |u| (-1.0 - 15.0 * u) / slowdown);
        // The skip term is exact, and would only dilute the error.
        let case =
            Case { a, d: None, has_initial_states: None, ..Case::random(model, &[tokens], 0, 0) };
        let expected = HostTensor::vector(&case.reference_outputs());
        for (dtype, form, stochastic) in variants() {
            let out = decode(stream, &case, dtype, form == "replay", stochastic)?;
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

fn decode(
    stream: &Stream,
    case: &Case,
    dtype: DType,
    replays: bool,
    stochastic: bool,
) -> Result<HostTensor> {
    let mut config = case.cache_config().dtype(dtype);
    config.replay = replays.then(|| ReplayConfig::new(case.model().groups));
    config.stochastic_rounding = stochastic.then_some(0);
    let mut cache = StateCache::new(stream, &config)?;
    let mut operands = case.upload_operands(stream, Placement::default())?;
    for token in 0..case.tokens() {
        operands.tokens = token..token + 1;
        let layer = cache.layer_mut(0)?;
        let op = if replays {
            operands.replay(layer)?.accept_all(true)
        } else {
            operands.decode(layer)?
        };
        op.plan(stream)?.launch()?;
    }
    Ok(operands.out(stream)?)
}
