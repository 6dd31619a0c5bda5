//! The recurrence as it is defined, token by token in f64. It shares no code with the kernels.

use super::{Case, LiveRow, Model};
use crate::harness::HostTensor;

/// One head of one row.
pub struct Scan {
    /// `[tokens, headdim]`.
    pub out: Vec<f32>,
    /// `[headdim, dstate]` for each of the row's stores.
    pub states: Vec<Vec<f32>>,
}

fn run(tensor: &HostTensor, index: usize, len: usize) -> Vec<f64> {
    tensor.values(index * len..(index + 1) * len).map(f64::from).collect()
}

fn step_size(case: &Case, token: usize, head: usize) -> f64 {
    let bias = case.dt_bias.as_ref().map_or(0.0, |bias| bias.get(head));
    let raw = f64::from(case.dt.get(token * case.model().heads + head)) + f64::from(bias);
    let step = if case.dt_softplus && raw <= 20.0 { raw.exp().ln_1p() } else { raw };
    step.clamp(case.dt_limit[0].into(), case.dt_limit[1].into())
}

pub fn scan(case: &Case, row: &LiveRow, head: usize) -> Scan {
    let Model { heads, headdim, dstate, groups } = case.model();
    let group = head / (heads / groups);
    let skip = match &case.d {
        None => vec![0.0; headdim],
        Some(d) if d.shape.len() == 1 => vec![d.get(head).into(); headdim],
        Some(d) => run(d, head, headdim),
    };
    let mut state = match row.source {
        Some(slot) => run(&case.pool, slot * heads + head, headdim * dstate),
        None => vec![0.0; headdim * dstate],
    };

    let mut scan = Scan { out: Vec::new(), states: Vec::new() };
    let mut done = 0;
    for &(offset, _) in &row.stores {
        for token in row.tokens.start + done..row.tokens.start + offset {
            let step = step_size(case, token, head);
            let decay = (f64::from(case.a.get(head)) * step).exp();
            let x = run(&case.x, token * heads + head, headdim);
            let z = case.z.as_ref().map(|z| run(z, token * heads + head, headdim));
            let [b, c] = [&case.b, &case.c].map(|all| run(all, token * groups + group, dstate));
            for (p, state) in state.chunks_mut(dstate).enumerate() {
                let mut y = skip[p] * x[p];
                for ((state, b), c) in state.iter_mut().zip(&b).zip(&c) {
                    *state = decay * *state + step * x[p] * b;
                    y += *state * c;
                }
                let gate = z.as_ref().map_or(1.0, |z| z[p] / (1.0 + (-z[p]).exp()));
                scan.out.push((y * gate) as f32);
            }
        }
        scan.states.push(state.iter().map(|&value| value as f32).collect());
        done = offset;
    }
    scan
}
