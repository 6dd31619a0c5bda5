//! SSD prefill.

mod bad_input;
mod causal;
mod half;
mod options;
mod order;
mod pitfalls;
mod properties;
mod relay;
mod scale;

use std::ops::Range;

use ferromamba::Tier;
use ferromamba::harness::ssd::{Case, Model, Outcome, Placement};

use crate::support::{TIERS, stream};

/// The tuned kernel's shape, with two heads to share B and C.
const SMALL: Model = Model::new(2, 64, 128, 1);

#[track_caller]
fn run(case: &Case, tier: Tier) -> Outcome {
    case.run(&stream(), Placement::default(), Some(tier)).unwrap()
}

/// Runs a case on each kernel, and holds both to the reference.
#[track_caller]
fn verified(case: &Case) -> [Outcome; 2] {
    TIERS.map(|tier| {
        let outcome = run(case, tier);
        case.verify(&outcome).unwrap_or_else(|error| panic!("{tier:?}: {error}"));
        outcome
    })
}

/// Some of a case's tokens, as one sequence that continues from one row's slot.
fn part(case: &Case, row: usize, tokens: Range<usize>) -> Case {
    let [x, dt, b, c] = [&case.x, &case.dt, &case.b, &case.c].map(|all| all.rows(tokens.clone()));
    Case {
        x,
        dt,
        b,
        c,
        cu_seqlens: vec![0, tokens.len() as i32],
        state_indices: vec![case.state_indices[row]],
        has_initial_states: Some(vec![1]),
        ..case.clone()
    }
}
