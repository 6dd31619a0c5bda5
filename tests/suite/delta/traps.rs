//! Inputs on which other kernels for this rule have gone wrong.

use ferromamba::cache::Recurrence::{Gdn, Kda};
use ferromamba::cache::ReplayConfig;
use ferromamba::delta::{Decode, Inputs, Prefill};
use ferromamba::harness::HostTensor;
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::Model;
use ferromamba::ssd::Batch;
use ferromamba::{DType, Tensor};

use super::rig::{
    MODEL, Rig, TUNED, assert_agrees, assert_near, assert_prefill_right, gates, random,
};
use crate::support::{download, vector};

/// For each tier.
const ONE_HEAD: [Model; 2] = [Model::new(1, 8, 16, 1), Model::new(1, 128, 128, 1)];

fn both_rules(tokens: usize) -> impl Iterator<Item = Case> {
    ONE_HEAD.into_iter().flat_map(move |model| [Gdn, Kda].map(|rule| random(rule, model, tokens)))
}

fn refill(tensor: &mut HostTensor, value: impl Fn(usize) -> f32 + Sync) {
    *tensor = HostTensor::from_fn(tensor.dtype, &tensor.shape, value);
}

/// Gives each of a case's gates this g, as nearly as their type allows.
fn set_log_decays(case: &mut Case, g: impl Fn(usize) -> f32 + Sync) {
    let inverse_softplus = |y: f32| if y > 20.0 { y } else { y.exp_m1().ln() };
    refill(&mut case.gate, |i| inverse_softplus(-g(i)));
    refill(&mut case.a_log, |_| 0.0);
    refill(&mut case.dt_bias, |_| 0.0);
}

/// Both rules with no decay and a scale of 1, this raw β, and q and k of this length along key 1.
fn along_one_key(tokens: usize, length: f32, beta: f32) -> impl Iterator<Item = Case> {
    both_rules(tokens).map(move |case| {
        let (dstate, mut case) = (case.model().dstate, Case { scale: Some(1.0), ..case });
        refill(&mut case.k, |i| if i % dstate == 1 { length } else { 0.0 });
        refill(&mut case.beta, |_| beta);
        set_log_decays(&mut case, |_| 0.0);
        Case { q: case.k.clone(), ..case }
    })
}

/// The outputs and the last state, from a prefill and from plain steps.
fn run_from(case: &Case, state: impl Fn(usize) -> f32 + Sync) -> [(HostTensor, HostTensor); 2] {
    let (Model { headdim, dstate, .. }, tokens) = (case.model(), case.tokens());
    let states = HostTensor::from_fn(DType::F32, &[1, 1, headdim, dstate], state);
    let [mut rig, mut stepped] = [(); 2].map(|()| Rig::holding(&case.cache_config(1), &states));
    let steps = Vec::from_iter(
        (0..tokens)
            .step_by(16)
            .map(|start| stepped.decode(&case.with_tokens(start..tokens.min(start + 16)))),
    );
    [
        (rig.prefill(case, &[(0, tokens)]), rig.pool().states),
        (HostTensor::stack(&steps), stepped.pool().states),
    ]
}

/// Holds a prefill, and replay in steps of four, to the reference.
#[track_caller]
fn assert_right(case: &Case) {
    assert_prefill_right(case);
    let ring = ReplayConfig::new(case.model().groups).window(16).max_tokens(4).dtype(case.v.dtype);
    let (mut rig, tokens) = (Rig::new(&case.cache_config(1).replay(ring)), 32);
    let steps =
        (0..tokens).step_by(4).map(|start| rig.replay(0, &case.with_tokens(start..start + 4), 4));
    let out = HostTensor::stack(&Vec::from_iter(steps));
    rig.materialize(0);
    rig.assert_right(case, &out, 0..tokens, [0, 0]);
}

#[test]
fn with_one_repeated_key_of_any_length_each_output_is_its_value() {
    for case in along_one_key(1, 3.0, 40.0).chain(along_one_key(64, 1.0, 40.0)) {
        run_from(&case, |_| 0.0).iter().for_each(|(out, _)| assert_near(out, &case.v));
    }
    for case in along_one_key(16_384, 1.0, 40.0) {
        let out = Rig::new(&case.cache_config(1)).prefill(&case, &[(0, case.tokens())]);
        assert_near(&out, &case.v);
    }
}

#[test]
fn a_repeated_key_that_is_no_axis_cancels_under_a_slow_decay() {
    for (mut case, g) in both_rules(256).flat_map(|case| [(case.clone(), 0.0), (case, -0.003)]) {
        let key = case.k.rows(0..1);
        refill(&mut case.k, |i| key.get(i % key.len()));
        refill(&mut case.beta, |_| 4.0);
        set_log_decays(&mut case, |_| g);
        assert_right(&Case { q: case.k.clone(), ..case });
    }
}

#[test]
fn steep_decays_are_right_beside_slow_ones() {
    let gates: [fn(usize) -> f32; 3] =
        [|_| -6.0, |i| -2.5 - (i % 11) as f32 / 4.0, |i| [-20.0, 0.0][i % 2]];
    for (g, model) in gates.into_iter().flat_map(|g| ONE_HEAD.map(|model| (g, model))) {
        let mut case = random(Kda, model, 129);
        set_log_decays(&mut case, g);
        assert_right(&case);
    }
}

#[test]
fn a_state_is_values_by_keys() {
    for case in along_one_key(1, 1.0, f32::NEG_INFINITY) {
        let scale = (case.model().dstate as f32).sqrt().recip();
        let expected =
            HostTensor::from_fn(DType::BF16, &case.v.shape, |i| if i == 0 { scale } else { 0.0 });
        for (out, _) in run_from(&Case { scale: None, ..case }, |i| f32::from(i == 1)) {
            assert_eq!(out.to_f32(), expected.to_f32());
        }
    }
}

#[test]
fn the_gate_is_a_logarithm_and_beta_is_not_rounded() {
    for mut case in along_one_key(1, 1.0, f32::NEG_INFINITY) {
        refill(&mut case.gate, |_| 0.0);
        refill(&mut case.dt_bias, |_| 0.5f32.exp_m1().ln());
        let [(_, prefilled), (_, stepped)] = run_from(&case, |_| 1.0);
        assert!(stepped.to_f32().iter().all(|value| (value - 0.60653).abs() < 1e-5));
        assert_agrees(&case, &prefilled, &stepped);
    }
    for mut case in along_one_key(1, 1.0, 0.5) {
        refill(&mut case.v, |_| 1.0);
        let [(_, prefilled), (_, stepped)] = run_from(&case, |_| 0.0);
        assert!((stepped.get(1) - 0.62246).abs() < 1e-5);
        assert_agrees(&case, &prefilled, &stepped);
    }
}

#[test]
fn gates_that_are_interleaved_in_one_projection_give_the_same_bits() {
    for model in [MODEL, TUNED] {
        let case = random(Gdn, model, 3);
        let both = HostTensor::from_fn(DType::BF16, &[3, model.heads, 2], |i| {
            [&case.beta, &case.gate][i % 2].get(i / 2)
        });
        let [mut rig, mut packed] = [(); 2].map(|()| Rig::new(&case.cache_config(1)));
        let stream = rig.stream.clone();
        let (both, operands) = (both.upload(&stream).unwrap(), case.upload(&stream).unwrap());
        let [beta, gate] = [0, 1].map(|index| both.view().select(2, index).unwrap());
        let inputs = Inputs { gate, beta, ..operands.inputs().unwrap() };
        let mut out = Tensor::zeros(&stream, DType::BF16, &case.v.shape).unwrap();
        let [slot, bounds] = [&[0][..], &[0, 3]].map(|values| vector(&stream, values));
        let op = Decode::new(inputs, slot.view(), rig.cache.layer_mut(0).unwrap(), out.view_mut());
        op.tokens(3).plan(&stream).unwrap().launch().unwrap();
        assert_eq!(download(&stream, &out), packed.decode(&case));

        let flags = HostTensor::vector(&[1u8]).upload(&stream).unwrap();
        let batch = Batch { cu_seqlens: bounds.view(), state_indices: slot.view() };
        let op = Prefill::new(inputs, batch, rig.cache.layer_mut(0).unwrap(), out.view_mut());
        op.has_initial_states(flags.view()).plan(&stream).unwrap().launch().unwrap();
        assert_eq!(download(&stream, &out), packed.prefill(&case, &[(0, 3)]));
    }
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "too many blocks for the emulator")]
fn a_batch_may_have_more_than_65_535_heads() {
    for (batch, heads) in [(2050, 32), (1024, 64)] {
        let case = Case::random(Gdn, Model::new(heads, 4, 8, heads / 2), batch, 0);
        let (mut rig, mut stepped) =
            (Rig::new(&case.cache_config(batch)), Rig::new(&case.cache_config(batch)));
        let out = rig.prefill(&case, &Vec::from_iter((0..batch as i32).map(|slot| (slot, 1))));
        rig.assert_right(&case, &out, batch - 1..batch, [batch - 1; 2]);

        let (stream, mut operands) = (&stepped.stream, case.upload(&stepped.stream).unwrap());
        let slots = vector(stream, &Vec::from_iter(0..batch as i32));
        operands
            .decode(slots.view(), stepped.cache.layer_mut(0).unwrap())
            .unwrap()
            .plan(stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!((operands.out(stream).unwrap(), stepped.pool()), (out, rig.pool()));
    }
}

#[test]
fn gates_of_zero_and_huge_ones_leave_the_others_right() {
    let gates: [fn(usize) -> f32; 5] = [
        |_| 0.0,
        |token| [0.0, -0.3][token % 2],
        |token| if token == 9 { -640.0 } else { -0.01 },
        |token| if token == 9 { -1e7 } else { -0.01 },
        |token| if token == 9 { f32::NEG_INFINITY } else { -0.01 },
    ];
    for (mut case, g) in both_rules(256).flat_map(|case| gates.map(|g| (case.clone(), g))) {
        let each = case.dt_bias.len();
        set_log_decays(&mut case, |i| g(i / each));
        assert_right(&case);
    }
}

#[test]
fn keys_and_queries_may_be_zero_tiny_or_huge() {
    let dtypes = [DType::F16, DType::F16].into_iter().chain([DType::BF16; 4]);
    for (case, dtype) in ONE_HEAD.into_iter().flat_map(|model| gates(model, 32)).zip(dtypes) {
        let stretched = |all: &HostTensor, first: usize| {
            let length = |i: usize| [1.0, 0.0, 1e-4, 300.0][(first + i / all.shape[2]) % 4];
            HostTensor::from_fn(dtype, &all.shape, |i| all.get(i) * length(i))
        };
        assert_right(&Case {
            q: stretched(&case.q, 1),
            k: stretched(&case.k, 0),
            v: case.v.cast(dtype),
            ..case
        });
    }
}

#[test]
fn values_may_be_far_outside_the_range_of_f16() {
    for (mut case, size) in both_rules(32).flat_map(|case| [(case.clone(), 1e-12), (case, 1e12)]) {
        let (v, Model { headdim, dstate, .. }) = (case.v.clone(), case.model());
        refill(&mut case.v, |i| size * v.get(i));
        let expected = case
            .reference(0..32, &HostTensor::from_fn(DType::F32, &[1, 1, headdim, dstate], |_| 0.0))
            .0;
        run_from(&case, |_| 0.0).iter().for_each(|(out, _)| assert_near(out, &expected));
    }
}
