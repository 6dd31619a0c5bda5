//! The rule's definition, token by token in f64.

use std::ops::Range;

use rayon::prelude::*;

use super::Case;
use crate::harness::HostTensor;
use crate::harness::ssd::Model;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The `index`-th run of `len` values.
fn run(tensor: &HostTensor, index: usize, len: usize) -> Vec<f64> {
    tensor.values(index * len..(index + 1) * len).map(f64::from).collect()
}

fn normalized(values: Vec<f64>) -> Vec<f64> {
    let length = (dot(&values, &values) + 1e-6).sqrt();
    values.into_iter().map(|value| value / length).collect()
}

impl Case {
    /// The outputs of these tokens, and the state after them. States are `[1, heads, headdim, dstate]`.
    pub fn reference(&self, tokens: Range<usize>, state: &HostTensor) -> (HostTensor, HostTensor) {
        let Model { heads, headdim, dstate, .. } = self.model();
        let scan = |head| {
            let mut state = run(state, head, headdim * dstate);
            let out: Vec<_> =
                tokens.clone().map(|token| self.advance(&mut state, token, head)).collect();
            (out, state)
        };
        let (out, states): (Vec<_>, Vec<_>) = (0..heads).into_par_iter().map(scan).unzip();
        let by_token = (0..tokens.len()).flat_map(|t| out.iter().flat_map(move |head| &head[t]));
        let [out, states] = [by_token.copied().collect(), states.concat()]
            .map(|values: Vec<f64>| Vec::from_iter(values.into_iter().map(|value| value as f32)));
        (
            HostTensor::new(&[tokens.len(), heads, headdim], &out),
            HostTensor::new(&state.shape, &states),
        )
    }

    /// A head's `exp(g)` for each column.
    fn decays(&self, token: usize, head: usize) -> Vec<f64> {
        let Model { heads, dstate, .. } = self.model();
        let (count, alpha) = (self.dt_bias.len() / heads, f64::from(self.a_log.get(head)).exp());
        let (gates, biases) =
            (run(&self.gate, token * heads + head, count), run(&self.dt_bias, head, count));
        let log_decay = |(gate, bias): (f64, f64)| match (gate + bias, self.lower_bound) {
            (x, Some(bound)) => f64::from(bound) * sigmoid(alpha * x),
            (x, None) => -alpha * if x > 20.0 { x } else { x.exp().ln_1p() },
        };
        gates.into_iter().zip(biases).map(log_decay).map(f64::exp).cycle().take(dstate).collect()
    }

    /// Runs a head's state through one token, and gives its output.
    fn advance(&self, state: &mut [f64], token: usize, head: usize) -> Vec<f64> {
        let Model { heads, headdim, dstate, groups } = self.model();
        let [q, k] = [&self.q, &self.k]
            .map(|all| normalized(run(all, token * groups + head / (heads / groups), dstate)));
        let beta = f64::from(self.beta_scale) * sigmoid(self.beta.get(token * heads + head).into());
        let scale = self.scale.map_or((dstate as f64).sqrt().recip(), f64::from);
        let (decays, v) = (self.decays(token, head), run(&self.v, token * heads + head, headdim));
        let advance_row = |(row, v): (&mut [f64], f64)| {
            row.iter_mut().zip(&decays).for_each(|(value, decay)| *value *= decay);
            let u = beta * (v - dot(row, &k));
            row.iter_mut().zip(&k).for_each(|(value, k)| *value += u * k);
            scale * dot(row, &q)
        };
        state.chunks_mut(dstate).zip(v).map(advance_row).collect()
    }
}
