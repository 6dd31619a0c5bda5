//! Each form of step. With f32 states, each general kernel must have the bits of one prefill.

use ferromamba::cache::{
    CacheConfig, Cursors, LayerMut, Part, Recurrence, ReplayConfig, StateCache,
};
use ferromamba::harness::HostTensor;
use ferromamba::harness::delta::Case;
use ferromamba::harness::drift::{Drift, measure_drift};
use ferromamba::harness::ssd::Model;
use ferromamba::harness::states::{STATE_TYPES, Stored};
use ferromamba::ssd::{Commit, Records, VerifiedRows};
use ferromamba::{DType, Error, Fault, Tensor, Tier};

use super::rig::{MODEL, Rig, SLOTS, TUNED, assert_agrees, assert_near, cases, is_zero, random};
use crate::support::{download, faults, stream, vector};

const SLOT: usize = 3;

/// The outputs and the state that one general prefill gives.
fn prefilled(case: &Case, tokens: usize) -> (HostTensor, HostTensor) {
    let case = Case { tier: Some(Tier::General), ..case.with_tokens(0..tokens) };
    let mut rig = Rig::new(&case.cache_config(SLOTS));
    (rig.prefill(&case, &[(SLOT as i32, tokens)]), rig.pool().slot(SLOT).states)
}

/// A step of `len` tokens from `start`, of which all but `kept` are NaN.
fn drafted(case: &Case, start: usize, [kept, len]: [usize; 2]) -> Case {
    let mut step = case.with_tokens(start..start + len);
    for input in [&mut step.q, &mut step.k, &mut step.v, &mut step.gate, &mut step.beta] {
        (kept..len).for_each(|token| input.row_mut(token).fill(0xff));
    }
    step
}

fn with_ring(case: &Case, window: usize, max_tokens: usize) -> CacheConfig {
    case.cache_config(SLOTS)
        .replay(ReplayConfig::new(case.model().groups).window(window).max_tokens(max_tokens))
}

#[test]
fn plain_steps_agree_with_prefill_and_leave_padding_alone() {
    for case in cases(20) {
        let ((expected, state), mut rig) =
            (prefilled(&case, 17), Rig::new(&case.cache_config(SLOTS)));
        let (stream, slots) = (rig.stream.clone(), vector(&rig.stream, &[SLOT as i32, -1]));
        for (start, len) in [(0, 1), (1, 16)] {
            let (step, bounds) = (
                case.with_tokens(start..start + len + 3),
                vector(&stream, &[0, len as i32, len as i32 + 1]),
            );
            let mut operands = step.upload(&stream).unwrap();
            let op = operands.decode(slots.view(), rig.cache.layer_mut(0).unwrap()).unwrap();
            op.tokens(16).cu_seqlens(bounds.view()).plan(&stream).unwrap().launch().unwrap();
            let out = operands.out(&stream).unwrap();
            assert_agrees(&case, &out.rows(0..len), &expected.rows(start..start + len));
            assert!(is_zero(&out.rows(len..len + 3)));
        }
        assert_agrees(&case, &rig.pool().slot(SLOT).states, &state);
        for slot in (0..SLOTS).filter(|&slot| slot != SLOT) {
            assert_eq!(rig.pool().slot(slot), rig.before.slot(slot));
        }
    }
}

#[test]
fn a_batch_that_gives_a_warp_four_parts_matches_the_reference() {
    let rows = 6 * stream().device().info().multiprocessors;
    for rule in [Recurrence::Gdn, Recurrence::Kda] {
        let case = random(rule, TUNED, rows);
        let mut rig = Rig::new(&case.cache_config(rows).dtype(DType::BF16));
        let (stream, mut operands) = (rig.stream.clone(), case.upload(&rig.stream).unwrap());
        let slots = vector(&stream, &Vec::from_iter(0..rows as i32));
        let op = operands.decode(slots.view(), rig.cache.layer_mut(0).unwrap()).unwrap();
        op.plan(&stream).unwrap().launch().unwrap();
        let out = operands.out(&stream).unwrap();
        for row in [0, rows / 2, rows - 1] {
            rig.assert_right(&case, &out, row..row + 1, [row; 2]);
        }
    }
}

#[test]
fn each_token_can_have_a_slot_of_its_own() {
    for case in cases(3) {
        let mut rig = Rig::new(&case.cache_config(SLOTS));
        let (stream, mut operands) = (rig.stream.clone(), case.upload(&rig.stream).unwrap());
        let (slots, accepted) = (
            Tensor::from_slice(&stream, &[1, 3], &[1, SLOT as i32, -1]).unwrap(),
            vector(&stream, &[2]),
        );
        let op = operands
            .decode(slots.view().select(1, 0).unwrap(), rig.cache.layer_mut(0).unwrap())
            .unwrap();
        op.tokens(3)
            .token_slots(slots.view(), accepted.view())
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_agrees(&case, &operands.out(&stream).unwrap(), &prefilled(&case, 3).0);
        for (slot, tokens) in [(1, 1), (SLOT, 2)] {
            assert_agrees(&case, &rig.pool().slot(slot).states, &prefilled(&case, tokens).1);
        }
    }
}

#[test]
fn replay_agrees_with_prefill_whatever_it_rejects() {
    let rings = [[6, 4], [32, 16], [4, 4]].into_iter().cycle();
    for (case, [window, len]) in cases(80).iter().zip(rings) {
        let counts = [len, 1, 0, len - 1, 1, len, 2, 4, 1, 3];
        let ((expected, state), mut done) = (prefilled(case, counts.iter().sum()), 0);
        let mut rig = Rig::new(&with_ring(case, window, len));
        for kept in counts {
            let out = rig.replay(SLOT, &drafted(case, done, [kept, len]), kept);
            assert_agrees(case, &out, &expected.rows(done..done + kept));
            done += kept;
        }
        let (base, whole) = (rig.pool().slot(SLOT), rig.materialize(SLOT));
        assert_ne!(base, whole, "the last tokens are only in the ring");
        assert_agrees(case, &whole.states, &state);
    }
}

#[test]
fn a_flush_rounds_once_in_every_type_and_its_outputs_are_not_rounded() {
    let types = STATE_TYPES.map(|dtype| (dtype, false)).into_iter().chain([(DType::I8, true)]);
    let calls = [
        (Recurrence::Kda, MODEL, 4, DType::BF16),
        (Recurrence::Kda, TUNED, 4, DType::BF16),
        (Recurrence::Kda, TUNED, 6, DType::BF16),
        (Recurrence::Gdn, TUNED, 4, DType::BF16),
        (Recurrence::Gdn, TUNED, 4, DType::F16),
    ];
    for ((dtype, is_random), (rule, model, len, activations)) in
        types.flat_map(|own| calls.map(|call| (own, call)))
    {
        let case = random(rule, model, 2 * len).cast(activations);
        let ring = ReplayConfig::new(model.groups).window(len).max_tokens(len).dtype(activations);
        let mut config = case.cache_config(SLOTS).replay(ring).dtype(dtype);
        config.stochastic_rounding = is_random.then_some(7);
        let mut rig = Rig::new(&config);
        let out =
            [0..len, len..2 * len].map(|tokens| rig.replay(SLOT, &case.with_tokens(tokens), len));
        let (first, stored) = (rig.before.slot(SLOT).values(), rig.pool().slot(SLOT));
        let flushed = case.reference(0..len, &first).1;
        assert_near(&HostTensor::stack(&out), &case.reference(0..2 * len, &first).0);
        stored.verify(&flushed, &config).unwrap();
        if dtype == DType::I8 {
            let nearest = Stored::round(&flushed, dtype).states;
            let others =
                stored.states.bytes.iter().zip(&nearest.bytes).filter(|(a, b)| a != b).count();
            assert_eq!(is_random, others > nearest.len() / 10);
        }
        rig.materialize(SLOT)
            .verify(&case.reference(len..2 * len, &stored.values()).1, &config)
            .unwrap();
    }
}

#[test]
fn a_large_batch_has_a_block_for_each_head() {
    const ROWS: usize = 140;
    let case = random(Recurrence::Gdn, TUNED, 2 * ROWS);
    let config = case
        .cache_config(ROWS)
        .dtype(DType::I8)
        .replay(ReplayConfig::new(1).window(4).max_tokens(2));
    let (mut rig, mut done) = (Rig::new(&config), Vec::new());
    let (stream, slots) =
        (rig.stream.clone(), vector(&rig.stream, &Vec::from_iter(0..ROWS as i32)));
    for _ in 0..3 {
        let mut operands = case.upload(&stream).unwrap();
        let op = operands.replay(slots.view(), rig.cache.layer_mut(0).unwrap()).unwrap();
        op.tokens(2).accept_all(true).plan(&stream).unwrap().launch().unwrap();
        done.push(operands.out(&stream).unwrap());
    }
    for row in [0, ROWS - 1] {
        let (tokens, mut state) = (2 * row..2 * row + 2, rig.before.slot(row).values());
        for (step, out) in done.iter().enumerate() {
            if step == 2 {
                rig.pool().slot(row).verify(&state, &config).unwrap();
            }
            let expected;
            (expected, state) = case.reference(tokens.clone(), &state);
            assert_near(&out.rows(tokens.clone()), &expected);
        }
    }
}

#[test]
fn a_prefill_continues_from_a_ring_that_another_cache_exported() {
    for case in cases(12) {
        let ((expected, state), mut rig) =
            (prefilled(&case, 12), Rig::new(&with_ring(&case, 4, 3)));
        for start in [0, 3, 6] {
            rig.replay(SLOT, &case.with_tokens(start..start + 3), 3);
        }
        let file = rig.cache.export(&rig.stream, &[SLOT]).unwrap();
        let mut other = Rig::new(&with_ring(&case, 7, 1));
        other.cache.import(&other.stream, &[1usize], &file).unwrap();
        assert_agrees(
            &case,
            &other.prefill(&case.with_tokens(9..12), &[(1, 3)]),
            &expected.rows(9..12),
        );
        assert_agrees(&case, &other.pool().slot(1).states, &state);

        let mut mamba2 = Rig::new(&with_ring(&case, 4, 3).recurrence(Recurrence::Mamba2));
        let refusal = mamba2.cache.import(&mamba2.stream, &[1usize], &file).unwrap_err();
        assert!(refusal.to_string().contains("`recurrence` must be mamba2"), "{refusal}");
    }
}

#[test]
fn a_step_that_was_not_accepted_stops_the_next() {
    for model in [MODEL, TUNED] {
        let case = random(Recurrence::Gdn, model, 2);
        let mut rig = Rig::new(&with_ring(&case, 4, 2));
        rig.launch_replay(SLOT, &case);
        let (slot, mut operands) =
            (vector(&rig.stream, &[SLOT as i32]), case.upload(&rig.stream).unwrap());
        let op = operands.replay(slot.view(), rig.cache.layer_mut(0).unwrap()).unwrap();
        op.tokens(2).plan(&rig.stream).unwrap().launch().unwrap();
        assert_eq!(faults(&rig.stream), [(0, Fault::NotAccepted)]);
        assert!(is_zero(&operands.out(&rig.stream).unwrap()));
    }
}

#[test]
fn rings_in_the_callers_memory_follow_its_cursors() {
    const WINDOW: usize = 3;
    for (case, cursors) in
        cases(8).iter().flat_map(|case| [(case, Cursors::Shared), (case, Cursors::Linear)])
    {
        let ((expected, _), rig) = (prefilled(case, 8), Rig::new(&case.cache_config(SLOTS)));
        let (stream, slot) = (&rig.stream, vector(&rig.stream, &[SLOT as i32]));
        let config = case
            .cache_config(SLOTS)
            .replay(ReplayConfig::new(case.model().groups).window(WINDOW).cursors(cursors));
        let allocate = |(part, dtype, shape): (_, _, Vec<_>)| {
            let contents = if part == Part::State {
                rig.before.states.clone()
            } else {
                HostTensor::poisoned(dtype, &shape)
            };
            (part, contents.upload(stream).unwrap())
        };
        let mut parts: Vec<_> = config.parts().unwrap().into_iter().map(allocate).collect();
        let (mut start, mut live) = (0, 0);
        for token in 0..8 {
            let [starts, lives, position] =
                [&[start; SLOTS][..], &[live; SLOTS], &[live]].map(|all| vector(stream, all));
            let (step, asked) = (
                case.with_tokens(token..token + 1),
                HostTensor::vector(&[u8::from(token == 4)]).upload(stream).unwrap(),
            );
            let mut operands = step.upload(stream).unwrap();
            let layer = LayerMut::over(
                &config,
                0,
                parts.iter_mut().map(|(part, all)| (*part, all.view_mut())),
            )
            .unwrap();
            let op = if cursors == Cursors::Shared {
                (start, live) = if live == WINDOW as i32 {
                    ((start + live) % (live + 1), 1)
                } else {
                    (start, live + 1)
                };
                operands
                    .replay(slot.view(), layer.cursors(starts.view(), lives.view()).unwrap())
                    .unwrap()
            } else {
                live = if token == 4 { 0 } else { (live + 1) % WINDOW as i32 };
                operands
                    .replay(slot.view(), layer)
                    .unwrap()
                    .positions(position.view(), asked.view())
            };
            op.plan(stream).unwrap().launch().unwrap();
            assert_agrees(case, &operands.out(stream).unwrap(), &expected.rows(token..token + 1));
        }
        let states = parts.iter().find(|(part, _)| *part == Part::State).unwrap();
        let flushed = if cursors == Cursors::Shared { 6 } else { 8 };
        assert_agrees(
            case,
            &download(stream, &states.1).rows(SLOT..SLOT + 1),
            &prefilled(case, flushed).1,
        );
    }
}

#[test]
fn a_commit_agrees_with_prefill_in_every_layer_and_serves_once() {
    for (case, kept) in cases(16).iter().zip([16, 5, 1].repeat(2)) {
        let ((expected, state), rig) = (prefilled(case, kept), Rig::new(&case.cache_config(SLOTS)));
        let (stream, slot, step) =
            (&rig.stream, vector(&rig.stream, &[SLOT as i32]), drafted(case, 0, [kept, 16]));
        let mut config = case.cache_config(SLOTS);
        config.layers = 2;
        let mut cache = StateCache::new(stream, &config).unwrap();
        let mut records =
            Records::new(stream, &config, 1, 16, case.model().groups, DType::BF16).unwrap();
        for layer in 0..2 {
            rig.before.write_to(stream, cache.layer_mut(layer).unwrap()).unwrap();
            let mut operands = step.upload(stream).unwrap();
            let op =
                operands.verify(slot.view(), cache.layer(layer).unwrap(), &mut records).unwrap();
            op.tokens(16).plan(stream).unwrap().launch().unwrap();
            assert_agrees(case, &operands.out(stream).unwrap().rows(0..kept), &expected);
            assert_eq!(Stored::download(stream, cache.layer(layer).unwrap()).unwrap(), rig.before);
        }
        let count = vector(stream, &[kept as i32]);
        for is_second in [false, true] {
            Commit::delta(&mut cache, &records, VerifiedRows::new(slot.view()), count.view())
                .tier(case.tier.unwrap())
                .plan(stream)
                .unwrap()
                .launch()
                .unwrap();
            assert_eq!(matches!(stream.synchronize(), Err(Error::SkippedRow { .. })), is_second);
            for layer in 0..2 {
                let stored = Stored::download(stream, cache.layer(layer).unwrap()).unwrap();
                assert_agrees(case, &stored.slot(SLOT).states, &state);
            }
        }
    }
}

#[test]
fn behind_a_ring_int8_drifts_about_as_far_as_plain_bf16() {
    let runs = measure_drift(&stream(), Recurrence::Gdn, Model::new(1, 128, 128, 1), 64).unwrap();
    let error = |form: &str, state: &str| {
        let is_meant = |run: &&Drift| (run.memory, run.form, &*run.state) == ("long", form, state);
        runs.iter().find(is_meant).unwrap().errors[0].1
    };
    assert!(error("replay", "f32") < 4e-3 && error("replay", "bf16") < error("plain", "bf16"));
    assert!((0.5..2.0).contains(&(error("replay", "i8") / error("plain", "bf16"))));
}
