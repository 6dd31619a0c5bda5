//! Each option, and the choice of kernel.

use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Error, Tier};

use super::{SMALL, run, verified};
use crate::support::{sm, stream};

#[test]
fn the_recurrence_gives_a_result_worked_by_hand() {
    // δ = 2 and exp(A δ) = 1/2, so S goes 8, 4 + 2 * 3 * 1 = 10, 5 + 2 * 1 * 2 = 9.
    let tokens = |values: [f32; 2], shape| HostTensor::from_fn(DType::BF16, shape, |i| values[i]);
    let case = Case {
        x: tokens([3.0, 1.0], &[2, 1, 1]),
        b: tokens([1.0, 2.0], &[2, 1, 1]),
        c: tokens([1.0, -2.0], &[2, 1, 1]),
        dt: tokens([1.5, 1.5], &[2, 1]),
        dt_bias: Some(HostTensor::vector(&[0.5f32])),
        dt_softplus: false,
        a: HostTensor::vector(&[-std::f32::consts::LN_2 / 2.0]),
        d: Some(HostTensor::vector(&[4f32])),
        pool: HostTensor::new(&[1, 1, 1, 1], &[8f32]),
        ..Case::random(Model::new(1, 1, 1, 1), &[2], 0, 0)
    };
    let outcome = run(&case, Tier::General);
    assert_eq!(outcome.out.to_f32(), [22.0, -14.0]);
    approx::assert_relative_eq!(outcome.pool.get(0), 9.0, max_relative = 1e-6);
    case.verify(&outcome).unwrap();
}

#[test]
fn gate_and_skip_for_each_dimension() {
    let mut random = Random::new(1);
    verified(&Case {
        z: Some(random.normal(DType::BF16, &[260, 2, 64], 0.0, 2.0)),
        d: Some(random.normal(DType::F32, &[2, 64], 0.0, 1.0)),
        ..Case::random(SMALL, &[200, 60], 0, 0)
    });
}

#[test]
fn the_limit_applies_with_and_without_softplus() {
    let case = Case::random(SMALL, &[100], 0, 0);
    verified(&Case { dt_limit: [0.01, 0.02], ..case.clone() });
    verified(&Case { dt_softplus: false, dt_bias: None, ..case });
}

#[test]
fn a_state_that_grows_follows_the_definition_too() {
    verified(&Case { a: HostTensor::vector(&[0.5f32, 0.0]), ..Case::random(SMALL, &[150], 0, 0) });
}

#[test]
fn rows_fork_from_one_slot_into_their_own() {
    verified(&Case {
        state_indices: vec![1, 1, 1],
        destination_indices: Some(vec![3, -1, 0]),
        ..Case::random(SMALL, &[70, 10, 5], 1, 0)
    });
}

#[test]
fn snapshots_are_taken_anywhere_and_any_number_of_times() {
    let edges = [1, 63, 64, 64, 65, 128, 150].into_iter().zip(3..).collect();
    let every_token = (1..=40).zip(10..).collect();
    let left_out = vec![(0, 50), (9, -1), (-3, 50), (2, 51)];
    verified(&Case {
        state_indices: vec![0, 1, 2],
        snapshots: Some(vec![edges, every_token, left_out]),
        ..Case::random(SMALL, &[150, 40, 5], 49, 0)
    });
}

#[test]
fn a_state_too_wide_for_shared_memory_is_split_by_rows() {
    let case = Case::random(Model::new(1, 9, 9001, 1), &[18], 0, 0);
    case.verify(&run(&case, Tier::General)).unwrap();
}

#[test]
fn the_tuned_kernel_says_why_it_declines_and_is_never_replaced_when_forced() {
    let stream = stream();
    let base = Case::random(SMALL, &[4], 0, 0);
    let aligned = Placement::default();
    let declined = [
        (Case::random(Model::new(1, 40, 128, 1), &[4], 0, 0), aligned, "multiple of 16, not 40"),
        (base.clone(), Placement { margin: 4, ..aligned }, "`x` needs dense rows"),
        (Case::random(SMALL, &[4], 1, 0), Placement { slot_gap: 1, ..aligned }, "`layer` needs"),
    ];
    for (case, placement, reason) in declined {
        let mut call = case.upload(&stream, placement).unwrap();
        let plan = call.op().unwrap().plan(&stream).unwrap();
        assert_eq!(plan.kernels().collect::<Vec<_>>(), ["ssd_general"]);
        assert!(plan.declined().unwrap().contains(reason), "{:?}", plan.declined());
        let forced = call.op().unwrap().tier(Tier::Tuned).plan(&stream).unwrap_err();
        assert!(matches!(&forced, Error::Unsupported { reason: why, .. } if why.contains(reason)));
    }

    let mut call = base.upload(&stream, aligned).unwrap();
    let plan = call.op().unwrap().plan(&stream).unwrap();
    assert_eq!(
        (plan.kernels().collect::<Vec<_>>(), plan.declined()),
        (vec![if sm() == 90 { "ssd_hopper_128" } else { "ssd_mma_128" }], None)
    );
}
