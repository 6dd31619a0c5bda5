//! ReplaySSM.

use ferromamba::cache::StateCache;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::states::{STATE_TYPES, Stored};
use ferromamba::ssd::Materialize;
use ferromamba::{DType, Tier};

use super::plain::all_options;
use super::rig::{Rig, tensors_of};
use super::{ODD, SMALL, TUNED, with_ring};
use crate::support::{F16_EXTREMES, stretch};
use crate::support::{TIERS, stream};

fn rig(model: Model, slots: usize, dtype: DType, ring: [usize; 2], tier: Tier) -> Rig {
    Rig::new(stream(), model, &with_ring(model, slots, dtype, ring), Some(tier))
}

#[test]
fn ragged_rows_flush_on_their_own_in_every_state_type() {
    for (dtype, tier) in STATE_TYPES.into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier))) {
        let mut rig = rig(if tier == Tier::Tuned { TUNED } else { ODD }, 3, dtype, [6, 4], tier);
        for step in 0..5 {
            rig.step(&[(2, 4), (-1, 2), (0, 1 + step % 3), (1, step % 2)], false);
            rig.accept(&[[2, 3], [-1, 1], [0, 9], [1, 1]]);
        }
    }
}

#[test]
fn the_longest_window_and_step_wrap_around_with_every_option() {
    for (model, tier) in [(SMALL, Tier::Tuned), (ODD, Tier::General)] {
        let mut rig = rig(model, 1, DType::I8, [32, 8], tier);
        rig.edit = all_options;
        for len in [8, 8, 8, 8, 7, 8, 8, 8, 1, 1, 8] {
            rig.step(&[(0, len)], true);
        }
    }
}

#[test]
fn a_window_of_one_flushes_at_every_step() {
    for tier in TIERS {
        let mut rig = rig(SMALL, 1, DType::BF16, [1, 1], tier);
        (0..4).for_each(|_| rig.step(&[(0, 1)], true));
    }
}

#[test]
fn other_real_shapes_and_f16_inputs_match_the_reference() {
    for model in [
        Model::new(2, 80, 128, 1),
        Model::new(2, 64, 64, 2),
        Model::new(1, 64, 256, 1),
        Model::new(1, 128, 256, 1),
    ] {
        for dtype in [DType::F32, DType::I8] {
            let mut rig = rig(model, 1, dtype, [4, 3], Tier::Tuned);
            (0..3).for_each(|_| rig.step(&[(0, 3)], true));
            rig.materialize(&[[0, 0]], None);
        }
    }
    let mut config = with_ring(ODD, 1, DType::F32, [4, 3]);
    config.replay = config.replay.map(|ring| ring.dtype(DType::F16));
    let mut rig = Rig::new(stream(), ODD, &config, None);
    rig.edit = |case| {
        [&mut case.x, &mut case.b, &mut case.c]
            .into_iter()
            .for_each(|all| *all = all.cast(DType::F16))
    };
    (0..3).for_each(|_| rig.step(&[(0, 3)], true));
}

#[test]
fn f16_takes_the_tuned_kernels_with_states_and_weights_far_outside_its_range() {
    let edits: [fn(&mut Case); 3] = [
        |case| *case = case.clone().cast(DType::F16),
        |case| stretch(case, F16_EXTREMES[0]),
        |case| stretch(case, F16_EXTREMES[2]),
    ];
    let states = [DType::F32, DType::I8, DType::F8E4M3];
    for (edit, state) in edits
        .into_iter()
        .flat_map(|edit| states.map(|state| (edit, state)))
        .chain([(edits[0], DType::F16)])
    {
        let mut config = with_ring(SMALL, 1, state, [4, 3]);
        config.replay = config.replay.map(|ring| ring.dtype(DType::F16));
        let mut rig = Rig::new(stream(), SMALL, &config, Some(Tier::Tuned));
        rig.edit = edit;
        [3, 1, 2, 3].into_iter().for_each(|len| rig.step(&[(0, len)], true));
        rig.materialize(&[[0, 0]], None);
    }
}

#[test]
fn counts_are_clamped_and_a_second_accept_keeps_nothing() {
    let mut rig = rig(SMALL, 1, DType::F32, [8, 3], Tier::Tuned);
    for count in [0, -5, 1, 2, 3, 4, i32::MAX] {
        rig.step(&[(0, 3)], false);
        rig.accept(&[[0, count]]);
        rig.accept(&[[0, 2]]);
    }
    rig.step(&[(0, 3)], false);
}

#[test]
fn a_step_of_100_and_a_huge_rate_stay_finite() {
    for tier in TIERS {
        let mut rig = rig(TUNED, 1, DType::F32, [4, 2], tier);
        rig.a.view_mut().copy_from_slice(&rig.stream, &[-1e7f32, -1.0, -1e-3, -16.0]).unwrap();
        rig.edit = |case| (0..case.dt.len()).step_by(3).for_each(|i| case.dt.set(i, 100.0));
        (0..3).for_each(|_| rig.step(&[(0, 2)], true));
    }
}

#[test]
fn materialize_folds_every_layer_in_place_or_into_another_slot() {
    for (dtype, tier) in STATE_TYPES.into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier))) {
        let model = if tier == Tier::Tuned { SMALL } else { ODD };
        let mut config = with_ring(model, 4, dtype, [8, 3]);
        config.layers = 2;
        let mut rig = Rig::new(stream(), model, &config, Some(tier));
        rig.step(&[(0, 3), (1, 3), (3, 3)], true);
        rig.materialize(&[[0, 0], [2, 3], [-1, 1]], None);
        rig.step(&[(0, 2), (1, 3), (3, 1)], false);
        // The state at a boundary inside the step, which leaves the source to go on.
        rig.materialize(&[[1, 2], [0, 0]], Some(&[2, 1]));
        rig.accept(&[[0, 2], [1, 3], [2, 3]]);
        rig.step(&[(0, 1), (1, 3), (2, 1)], true);
    }
}

#[test]
fn pending_tokens_outlive_a_materialize_in_place() {
    let [mut folded, mut unfolded] =
        [(); 2].map(|()| rig(SMALL, 1, DType::F32, [8, 3], Tier::Tuned));
    for rig in [&mut folded, &mut unfolded] {
        rig.step(&[(0, 3)], true);
        rig.step(&[(0, 3)], false);
    }
    folded.materialize(&[[0, 0]], None);
    folded.accept(&[[0, 2]]);
    unfolded.materialize(&[[0, 0]], Some(&[2]));
    // It must now hold what the other does, to within the bounds.
    let expected = unfolded.case(0, &[]).pool;
    let slots = super::vector(&folded.stream, &[0]);
    let op = Materialize::new(&mut folded.cache, folded.a.view(), slots.view());
    op.plan(&folded.stream).unwrap().launch().unwrap();
    let stored = Stored::download(&folded.stream, folded.cache.layer(0).unwrap());
    stored.unwrap().verify(&expected, folded.cache.config()).unwrap();
}

#[test]
fn prefill_continues_from_live_entries_and_ignores_rejected_ones() {
    for (dtype, tier) in
        [DType::F32, DType::I8].into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier)))
    {
        let mut rig = rig(SMALL, 2, dtype, [8, 3], tier);
        rig.step(&[(0, 3), (1, 2)], true);
        rig.step(&[(0, 2)], false);
        rig.accept(&[[0, 0]]);
        rig.prefill(&[(0, 5), (1, 0)], true);
        rig.accept(&[[0, 2]]);
        rig.step(&[(0, 3), (1, 3)], true);
    }
}

fn poison(case: &mut Case) {
    [&mut case.x, &mut case.b, &mut case.dt].into_iter().for_each(|all| all.bytes.fill(0xff));
}

#[test]
fn a_slot_that_held_nan_everywhere_is_as_good_as_new_after_a_prefill() {
    for (dtype, tier) in
        [DType::F32, DType::F8E4M3].into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier)))
    {
        let [mut used, mut fresh] = [(); 2].map(|()| rig(SMALL, 1, dtype, [4, 3], tier));
        // Three steps fill the whole ring and flush into the base state, and leave entries pending.
        for accept_all in [true, true, false] {
            let mut case = used.case(0, &[(0, 3)]);
            poison(&mut case);
            let mut operands = case.upload_operands(&used.stream, Default::default()).unwrap();
            let op = operands
                .replay(used.cache.layer_mut(0).unwrap())
                .unwrap()
                .tokens(3)
                .accept_all(accept_all);
            op.tier(tier).plan(&used.stream).unwrap().launch().unwrap();
        }
        used.seed = fresh.seed;
        for rig in [&mut used, &mut fresh] {
            rig.prefill(&[(0, 1)], false);
            rig.accept(&[[0, 3]]);
        }
        for len in [2, 1, 3] {
            [&mut used, &mut fresh].into_iter().for_each(|rig| rig.step(&[(0, len)], true));
            assert_eq!(used.outputs, fresh.outputs);
        }
        assert!(tensors_of(&used.export(&[0])) == tensors_of(&fresh.export(&[0])));
    }
}

#[test]
fn a_rows_bits_do_not_depend_on_its_neighbours() {
    for tier in TIERS {
        let outputs = [vec![(0, 2)], vec![(0, 2), (1, 4), (-1, 1)]].map(|rows| {
            let mut rig = rig(SMALL, 2, DType::I8, [4, 4], tier);
            let whole = rig.case(0, &[(0, 2), (1, 4), (-1, 1)]);
            let tokens = rows.iter().map(|row| row.1).sum();
            let case = Case {
                cu_seqlens: whole.cu_seqlens[..=rows.len()].into(),
                state_indices: whole.state_indices[..rows.len()].into(),
                ..whole.with_tokens(0..tokens)
            };
            let mut operands = case.upload_operands(&rig.stream, Default::default()).unwrap();
            operands.is_ragged = true;
            for _ in 0..4 {
                let op = operands
                    .replay(rig.cache.layer_mut(0).unwrap())
                    .unwrap()
                    .tokens(4)
                    .accept_all(true);
                op.tier(tier).plan(&rig.stream).unwrap().launch().unwrap();
            }
            operands.out(&rig.stream).unwrap().rows(0..2)
        });
        assert_eq!(outputs[0], outputs[1]);
    }
}

/// A warp takes a slab of a strip in a small batch, and several parts of a head in a large one.
#[test]
fn rows_that_fill_the_device_have_the_bits_of_a_lone_one() {
    let rows = 2 * stream().device().info().multiprocessors as i32;
    let plain =
        [DType::F32, DType::BF16].map(|dtype| super::config(TUNED, 1, rows as usize, dtype));
    let rings = STATE_TYPES.map(|dtype| with_ring(TUNED, rows as usize, dtype, [2, 2]));
    for config in plain.iter().chain(&rings) {
        let stream = stream();
        let lone = Case::random(TUNED, &[2], 0, 0);
        let [few, many] = [1, rows as usize].map(|batch| {
            let [x, dt, b, c] = [&lone.x, &lone.dt, &lone.b, &lone.c].map(|all| all.repeat(batch));
            let (cu_seqlens, state_indices) =
                (vec![0, 2 * batch as i32], (0..batch as i32).collect());
            let case = Case { x, dt, b, c, cu_seqlens, state_indices, ..lone.clone() };
            let mut operands = case.upload_operands(&stream, Placement::default()).unwrap();
            let mut cache = StateCache::new(&stream, config).unwrap();
            for _ in 0..3 {
                let layer = cache.layer_mut(0).unwrap();
                let op = match config.replay {
                    Some(_) => operands.replay(layer).unwrap().accept_all(true),
                    None => operands.decode(layer).unwrap(),
                };
                op.tokens(2).tier(Tier::Tuned).plan(&stream).unwrap().launch().unwrap();
            }
            let state = Stored::download_slots(&stream, cache.layer(0).unwrap(), batch - 1..batch);
            (operands.out(&stream).unwrap().rows(2 * batch - 2..2 * batch), state.unwrap())
        });
        assert!(few == many && few.0.to_f32().iter().all(|y| y.is_finite()), "{:?}", config.dtype);
    }
}

#[test]
fn rows_of_sixteen_tokens_keep_eleven_and_all() {
    for (dtype, tier) in STATE_TYPES.into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier))) {
        let model = if tier == Tier::Tuned { SMALL } else { ODD };
        let mut rig = rig(model, 3, dtype, [if dtype == DType::F32 { 32 } else { 20 }, 16], tier);
        for short in [8, 9, 3] {
            rig.step(&[(0, 16), (1, 16), (-1, 12), (2, short)], false);
            rig.accept(&[[0, 11], [1, 16], [2, 7]]);
        }
        (0..2).for_each(|_| rig.step(&[(0, 13), (2, 1)], true));
    }
}
