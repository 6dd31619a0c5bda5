//! Faults that other libraries' scans have had.

use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::{DType, Tier};

use super::{SMALL, part, run, verified};
use crate::support::{TIERS, stream};

#[test]
fn a_sequence_that_starts_inside_a_chunk_gives_the_bits_it_gives_alone() {
    let case = Case::random(SMALL, &[5, 130], 0, 0);
    for (tier, together) in TIERS.into_iter().zip(verified(&case)) {
        for (row, tokens) in [0..5, 5..135].into_iter().enumerate() {
            let (alone, slot) =
                (run(&part(&case, row, tokens.clone()), tier), case.state_indices[row] as usize);
            assert_eq!(alone.out, together.out.rows(tokens));
            assert!(alone.pool.row(slot) == together.pool.row(slot));
        }
    }
}

#[test]
fn a_neighbours_nan_stays_with_the_neighbour() {
    let mut case = Case::random(SMALL, &[5, 3, 70], 0, 0);
    for tensor in [&mut case.x, &mut case.dt, &mut case.b, &mut case.c] {
        (5..8).for_each(|token| tensor.row_mut(token).fill(0xff));
    }
    for outcome in verified(&case) {
        assert_eq!(outcome.out.to_f32().iter().filter(|value| value.is_nan()).count(), 3 * 128);
    }
}

#[test]
fn a_prompt_fed_in_two_calls_matches_one_call() {
    for (tier, (cut, len)) in
        TIERS.into_iter().flat_map(|tier| [(4, 8), (100, 170), (128, 170)].map(|c| (tier, c)))
    {
        let whole = Case::random(SMALL, &[len], 0, 0);
        let first = run(&part(&whole, 0, 0..cut), tier);
        let mut joined = run(&Case { pool: first.pool, ..part(&whole, 0, cut..len) }, tier);
        joined.out =
            HostTensor { bytes: [first.out.bytes, joined.out.bytes].concat(), ..whole.x.clone() };
        whole.verify(&joined).unwrap();
        if cut % 64 == 0 {
            assert_eq!(joined, run(&whole, tier), "a cut between chunks must not change a bit");
        }
    }
}

#[test]
fn heads_read_their_own_group() {
    let mut case = Case {
        d: None,
        has_initial_states: None,
        ..Case::random(Model::new(4, 64, 128, 2), &[70], 0, 0)
    };
    (0..70).for_each(|token| case.b.row_mut(token)[256..].fill(0));
    for outcome in verified(&case) {
        for (run, values) in outcome.out.to_f32().chunks(64).enumerate() {
            assert_eq!(values.iter().all(|&value| value == 0.0), run % 4 >= 2);
        }
    }
}

#[test]
fn an_empty_sequence_leaves_its_slot_with_or_without_an_initial_state() {
    let mut case = Case {
        state_indices: vec![0, 1, 2],
        has_initial_states: Some(vec![1, 1, 0]),
        ..Case::random(SMALL, &[0, 3, 0], 0, 0)
    };
    case.pool.set(0, -0.0);
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let case = Case { pool: case.pool.cast(dtype), ..case.clone() };
        for outcome in verified(&case) {
            assert!(outcome.pool.row(0) == case.pool.row(0));
            assert!(outcome.pool.row(2) == case.pool.row(2));
        }
    }
}

#[test]
fn no_sequences_or_no_tokens_change_nothing() {
    for lengths in [&[][..], &[0, 0]] {
        let case = Case::random(SMALL, lengths, 1, 0);
        assert_eq!(case.run(&stream(), Placement::default(), None).unwrap().pool, case.pool);
    }
}

#[test]
fn a_huge_decay_beside_a_tiny_one_stays_accurate() {
    let softplus_inverse = |step: f32| step.exp_m1().ln();
    verified(&Case {
        a: HostTensor::vector(&[-1e7f32, -1e5]),
        dt: HostTensor::from_fn(DType::F32, &[256, 2], |i| {
            softplus_inverse([10.0, 1e-6][i / 2 % 2])
        }),
        dt_bias: None,
        ..Case::random(SMALL, &[256], 0, 0)
    });
}

#[test]
fn a_step_of_100_is_not_infinite() {
    let dt = HostTensor::from_fn(DType::BF16, &[70, 2], |_| 96.0);
    let dt_bias = Some(HostTensor::vector(&[4f32; 2]));
    for outcome in verified(&Case { dt, dt_bias, ..Case::random(SMALL, &[70], 0, 0) }) {
        assert!(outcome.out.to_f32().into_iter().chain(outcome.pool.to_f32()).all(f32::is_finite));
    }
}

#[test]
fn a_slot_full_of_nan_is_not_read_without_an_initial_state() {
    let case = Case { has_initial_states: Some(vec![0]), ..Case::random(SMALL, &[1], 0, 0) };
    let stale = Case { pool: HostTensor::poisoned(DType::F32, &case.pool.shape), ..case.clone() };
    assert_eq!(verified(&stale), verified(&case));
}

#[test]
fn padding_rows_change_nothing_also_when_a_graph_is_replayed_with_new_ones() {
    let stream = stream();
    let first = Case {
        state_indices: vec![2, -1, -1],
        null_slot: Some(1),
        ..Case::random(SMALL, &[70, 20, 9], 2, 0)
    };
    for tier in TIERS {
        let mut call = first.upload(&stream, Placement::default()).unwrap();
        let graph = stream.capture(|| call.op()?.tier(tier).plan(&stream)?.launch()).unwrap();
        graph.replay().unwrap();
        let outcome = call.outcome(&stream).unwrap();
        first.verify(&outcome).unwrap();

        // The null slot is padding too, and the batch now ends before the buffer does.
        let second = Case {
            cu_seqlens: vec![0, 10, 15, 50],
            state_indices: vec![1, -1, 3],
            pool: outcome.pool,
            ..first.clone()
        };
        call.operands.cu_seqlens.view_mut().copy_from_slice(&stream, &second.cu_seqlens).unwrap();
        call.operands
            .state_indices
            .view_mut()
            .copy_from_slice(&stream, &second.state_indices)
            .unwrap();
        graph.replay().unwrap();
        second.verify(&call.outcome(&stream).unwrap()).unwrap();
    }
}

#[test]
fn error_stays_near_bf16_rounding_from_the_first_token_to_the_last() {
    let heads = if cfg!(feature = "gpu") { 32 } else { 2 };
    let case = Case::random(Model::new(heads, 64, 128, 1), &[2048], 0, 0);
    let exact = case.reference_outputs();
    for (tier, dtype) in [
        (Tier::Tuned, DType::F32),
        (Tier::General, DType::F32),
        (Tier::Tuned, DType::BF16),
        (Tier::Tuned, DType::F16),
    ] {
        // The prompt goes through the cache in eight parts, so a narrow state is rounded eight times.
        let (mut pool, mut out) = (case.pool.cast(dtype), Vec::new());
        for start in (0..2048).step_by(256) {
            let outcome = run(&Case { pool, ..part(&case, 0, start..start + 256) }, tier);
            out.extend(outcome.out.to_f32());
            pool = outcome.pool;
        }
        for (got, exact) in out.chunks(out.len() / 4).zip(exact.chunks(out.len() / 4)) {
            let error: f64 = got.iter().zip(exact).map(|(a, b)| f64::from((a - b).abs())).sum();
            let ratio = error / exact.iter().map(|value| f64::from(value.abs())).sum::<f64>();
            // Rounding the outputs alone costs 0.14%, and one rounded operand of that size 0.2%.
            assert!(ratio < 2e-3, "{tier:?} with {dtype}: {ratio:.2e}");
        }
    }
}

#[test]
fn a_few_tokens_of_one_head_meet_the_bound_with_nothing_to_average_over() {
    let stream = stream();
    for (len, seed) in (0..400).map(|seed| (2, seed)).chain((3..=18).map(|len| (len, 0))) {
        let random = Case::random(Model::new(1, 64, 128, 1), &[len], 0, seed);
        let case = Case { has_initial_states: None, ..random };
        let outcome = case.run(&stream, Placement::default(), Some(Tier::Tuned)).unwrap();
        case.verify(&outcome).unwrap_or_else(|error| panic!("{len} tokens, seed {seed}: {error}"));
    }
}

#[test]
fn two_snapshots_may_share_an_offset_where_a_later_part_runs_silently() {
    // The empty chunk between them has no tiles, and its stage holds whatever it did before.
    for offset in [1, 64, 100, 256, 320] {
        let case = Case {
            state_indices: vec![0],
            snapshots: Some(vec![vec![(offset, 1), (offset, 2)]]),
            ..Case::random(Model::new(1, 64, 128, 1), &[640], 2, 0)
        };
        verified(&case);
    }
}
