//! Inputs on which other kernels for this rule have gone wrong.

use ferromamba::cache::Recurrence::{Gdn, Kda};
use ferromamba::delta::{Decode, Inputs};
use ferromamba::harness::HostTensor;
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::Model;
use ferromamba::{DType, Tensor};

use super::rig::{MODEL, Rig, assert_near, assert_prefill_right, gates};
use crate::support::{download, vector};

const ONE_HEAD: Model = Model::new(1, 8, 16, 1);

fn refill(tensor: &mut HostTensor, value: impl Fn(usize) -> f32 + Sync) {
    *tensor = HostTensor::from_fn(tensor.dtype, &tensor.shape, value);
}

/// Gives each of a case's gates this g.
fn set_log_decays(case: &mut Case, g: impl Fn(usize) -> f32 + Sync) {
    let inverse_softplus = |y: f32| if y > 20.0 { y } else { y.exp_m1().ln() };
    case.gate = HostTensor::from_fn(DType::F32, &case.gate.shape, |i| inverse_softplus(-g(i)));
    refill(&mut case.a_log, |_| 0.0);
    refill(&mut case.dt_bias, |_| 0.0);
}

/// Both rules with no decay and a scale of 1, this raw β, and q and k of this length along key 1.
fn along_one_key(tokens: usize, length: f32, beta: f32) -> [Case; 2] {
    [Gdn, Kda].map(|rule| {
        let mut case = Case { scale: Some(1.0), ..Case::random(rule, ONE_HEAD, tokens, 0) };
        refill(&mut case.k, |i| if i % ONE_HEAD.dstate == 1 { length } else { 0.0 });
        refill(&mut case.beta, |_| beta);
        set_log_decays(&mut case, |_| 0.0);
        Case { q: case.k.clone(), ..case }
    })
}

/// The outputs and the last state.
fn run_from(case: &Case, state: impl Fn(usize) -> f32 + Sync) -> (HostTensor, HostTensor) {
    let states = HostTensor::from_fn(DType::F32, &[1, 1, ONE_HEAD.headdim, ONE_HEAD.dstate], state);
    let mut rig = Rig::holding(&case.cache_config(1), &states);
    (rig.prefill(case, &[(0, case.tokens())]), rig.pool().states)
}

#[test]
fn with_one_repeated_key_of_any_length_each_output_is_its_value() {
    for (tokens, length) in [(1, 3.0), (64, 1.0), (16_384, 1.0)] {
        for case in along_one_key(tokens, length, 40.0) {
            assert_near(&run_from(&case, |_| 0.0).0, &case.v);
        }
    }
}

#[test]
fn steep_decays_are_right_beside_slow_ones() {
    let gates: [fn(usize) -> f32; 3] =
        [|_| -6.0, |i| -2.5 - (i % 11) as f32 / 4.0, |i| [-20.0, 0.0][i % 2]];
    for g in gates {
        let mut case = Case::random(Kda, ONE_HEAD, 129, 0);
        set_log_decays(&mut case, g);
        assert_prefill_right(&case);
    }
}

#[test]
fn a_state_is_values_by_keys() {
    for case in along_one_key(1, 1.0, f32::NEG_INFINITY) {
        let (out, _) = run_from(&Case { scale: None, ..case }, |i| f32::from(i == 1));
        assert_eq!(out.to_f32(), [0.25, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    }
}

#[test]
fn the_gate_is_a_logarithm_and_beta_is_not_rounded() {
    for mut case in along_one_key(1, 1.0, f32::NEG_INFINITY) {
        set_log_decays(&mut case, |_| -0.5);
        assert!(
            run_from(&case, |_| 1.0).1.to_f32().iter().all(|value| (value - 0.60653).abs() < 1e-5)
        );
    }
    for mut case in along_one_key(1, 1.0, 0.5) {
        refill(&mut case.v, |_| 1.0);
        assert!((run_from(&case, |_| 0.0).1.get(1) - 0.62246).abs() < 1e-5);
    }
}

#[test]
fn gates_that_are_interleaved_in_one_projection_give_the_same_bits() {
    let case = Case::random(Gdn, MODEL, 3, 0);
    let (mut rig, shape) = (Rig::new(&case.cache_config(1)), [3, MODEL.heads, 2]);
    let both =
        HostTensor::from_fn(DType::BF16, &shape, |i| [&case.beta, &case.gate][i % 2].get(i / 2));
    let stream = rig.stream.clone();
    let (both, operands, slot) =
        (both.upload(&stream).unwrap(), case.upload(&stream).unwrap(), vector(&stream, &[0]));
    let [beta, gate] = [0, 1].map(|index| both.view().select(2, index).unwrap());
    let (inputs, mut out) = (
        Inputs { gate, beta, ..operands.inputs().unwrap() },
        Tensor::zeros(&stream, DType::BF16, &case.v.shape).unwrap(),
    );
    let op = Decode::new(inputs, slot.view(), rig.cache.layer_mut(0).unwrap(), out.view_mut());
    op.tokens(3).plan(&stream).unwrap().launch().unwrap();
    assert_eq!(download(&stream, &out), Rig::new(&case.cache_config(1)).prefill(&case, &[(0, 3)]));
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
    for (rule, g) in [Gdn, Kda].into_iter().flat_map(|rule| gates.map(|g| (rule, g))) {
        let mut case = Case::random(rule, ONE_HEAD, 256, 0);
        let each = case.dt_bias.len();
        set_log_decays(&mut case, |i| g(i / each));
        assert_prefill_right(&case);
    }
}

#[test]
fn keys_and_queries_may_be_zero_tiny_or_huge() {
    for (case, dtype) in gates(ONE_HEAD, 32).into_iter().zip([DType::F16, DType::F16, DType::BF16])
    {
        let stretched = |all: &HostTensor, first: usize| {
            let length = |i: usize| [1.0, 0.0, 1e-4, 300.0][(first + i / ONE_HEAD.dstate) % 4];
            HostTensor::from_fn(dtype, &all.shape, |i| all.get(i) * length(i))
        };
        assert_prefill_right(&Case {
            q: stretched(&case.q, 1),
            k: stretched(&case.k, 0),
            v: case.v.cast(dtype),
            ..case
        });
    }
}
