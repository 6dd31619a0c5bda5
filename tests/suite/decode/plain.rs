//! The plain step.

use ferromamba::harness::Random;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::{DType, Tensor, Tier};

use super::rig::Rig;
use super::{ODD, TUNED, config, vector};
use crate::support::{TIERS, stream};

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// Every option of the recurrence at once.
pub fn all_options(case: &mut Case) {
    let mut random = Random::new(case.tokens() as u64);
    case.z = Some(random.normal(case.x.dtype, &case.x.shape, 0.0, 1.0));
    case.d = Some(random.normal(DType::F32, &case.x.shape[1..], 1.0, 0.5));
    (case.dt, case.dt_limit) = (case.dt.cast(DType::F32), [0.004, 0.05]);
}

#[test]
fn one_token_or_several_match_the_reference_in_every_float_type() {
    for (dtype, tier) in FLOATS.into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier))) {
        let mut rig = Rig::new(stream(), TUNED, &config(TUNED, 1, 4, dtype), Some(tier));
        rig.step(&[(2, 1), (-1, 1), (0, 1)], false);
        rig.edit = all_options;
        rig.step(&[(1, 8), (3, 0), (-1, 2), (2, 3)], false);
    }
}

#[test]
fn other_shapes_and_f16_inputs_match_the_reference() {
    for model in
        [ODD, Model::new(2, 80, 128, 1), Model::new(2, 64, 64, 2), Model::new(1, 128, 256, 1)]
    {
        let mut rig = Rig::new(stream(), model, &config(model, 1, 2, DType::F32), None);
        rig.step(&[(1, 2), (0, 2)], false);
        rig.edit = |case| {
            [&mut case.x, &mut case.b, &mut case.c]
                .into_iter()
                .for_each(|all| *all = all.cast(DType::F16))
        };
        rig.step(&[(1, 1), (0, 3)], false);
    }
}

#[test]
fn batches_that_give_a_warp_two_parts_or_four_match_the_reference() {
    let multiprocessors = stream().device().info().multiprocessors;
    for rows in [multiprocessors, 6 * multiprocessors] {
        let step = Vec::from_iter((0..rows).map(|row| (row as i32, 1 + row % 2)));
        Rig::new(stream(), TUNED, &config(TUNED, 1, rows, DType::BF16), Some(Tier::Tuned))
            .step(&step, false);
    }
}

#[test]
fn the_null_slot_is_padding() {
    for tier in TIERS {
        Rig::new(stream(), TUNED, &config(TUNED, 1, 2, DType::F32).null_slot(0), Some(tier))
            .step(&[(0, 1), (1, 1), (0, 1)], false);
    }
}

#[test]
fn a_step_of_100_and_a_huge_rate_stay_finite() {
    for tier in TIERS {
        let mut rig = Rig::new(stream(), TUNED, &config(TUNED, 1, 1, DType::F32), Some(tier));
        rig.edit = |case| (0..case.dt.len()).for_each(|i| case.dt.set(i, 100.0));
        rig.step(&[(0, 2)], false);
        rig.edit = |case| case.a.set(1, -1e7);
        rig.step(&[(0, 2)], false);
    }
}

#[test]
fn strided_inputs_separate_destinations_and_an_unused_tail() {
    let stream = stream();
    let mut case = Case::random(TUNED, &[2, 1, 3], 2, 0);
    case.cu_seqlens.pop();
    (case.state_indices, case.destination_indices) = (vec![0, 0], Some(vec![3, 1]));
    for (margin, tier) in [(8, Tier::Tuned), (3, Tier::General)] {
        let mut call = case
            .upload(&stream, Placement { margin, slot_gap: margin, wide_indices: true })
            .unwrap();
        call.operands.is_ragged = true;
        let op = call.operands.decode(call.cache.layer_mut(0).unwrap()).unwrap();
        op.tokens(2).tier(tier).plan(&stream).unwrap().launch().unwrap();
        case.verify(&call.outcome(&stream).unwrap()).unwrap();
    }
}

#[test]
fn speculation_starts_from_the_accepted_tokens_slot_and_stores_each_tokens() {
    let stream = stream();
    // What it must equal: prefill from slots 1 and 3, with a snapshot after each token.
    let case = Case {
        state_indices: vec![1, 3],
        destination_indices: Some(vec![2, 5]),
        snapshots: Some(vec![vec![(1, 0), (2, 1)], vec![(1, 3)]]),
        ..Case::random(TUNED, &[3, 3], 4, 0)
    };
    let table = Tensor::from_slice(&stream, &[2, 3], &[0, 1, 2, 3, -1, 5]).unwrap();
    let accepted = vector(&stream, &[2, 0]);
    for tier in TIERS {
        let mut call = Case { destination_indices: None, ..case.clone() }
            .upload(&stream, Placement::default())
            .unwrap();
        let op = call.operands.decode(call.cache.layer_mut(0).unwrap()).unwrap().tokens(3);
        op.token_slots(table.view(), accepted.view())
            .tier(tier)
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        case.verify(&call.outcome(&stream).unwrap()).unwrap();
    }
}

#[test]
fn a_row_may_have_sixteen_tokens() {
    for tier in TIERS {
        let mut rig = Rig::new(stream(), TUNED, &config(TUNED, 1, 2, DType::F32), Some(tier));
        rig.step(&[(1, 16), (0, 11)], false);
    }
}
