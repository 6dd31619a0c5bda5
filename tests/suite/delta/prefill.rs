//! Prefill against the reference, and what it does with slots.

use ferromamba::cache::{Recurrence, StateCache};
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::Model;
use ferromamba::harness::states::{STATE_TYPES, Stored};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::ssd::{Batch, Snapshots};
use ferromamba::{DType, Fault};

use super::rig::{
    MODEL, Rig, SLOTS, TUNED, assert_near, assert_prefill_right, cases, gates, is_zero,
};
use crate::support::{faults, stream_of, vector};

#[test]
fn packed_sequences_match_the_reference_in_every_type_of_state() {
    for (case, dtype) in cases(48).iter().flat_map(|case| STATE_TYPES.map(|dtype| (case, dtype))) {
        let mut rig = Rig::new(&case.cache_config(SLOTS).dtype(dtype).null_slot(0));
        let out = rig.prefill(case, &[(4, 41), (0, 2), (2, 1), (-1, 1)]);
        rig.assert_right(case, &out, 0..41, [4, 4]);
        rig.assert_right(case, &out, 43..44, [2, 2]);
        assert!(is_zero(&out.rows(41..43)) && is_zero(&out.rows(44..48)));
        for slot in [0, 1, 3, 5] {
            assert_eq!(rig.pool().slot(slot), rig.before.slot(slot));
        }
    }
}

#[test]
fn any_shape_and_f16_match_the_reference() {
    let shapes = [(1, 1, 1, 1), (3, 128, 64, 1), (1, 192, 96, 1), (2, 33, 2000, 2)];
    for (heads, headdim, dstate, groups) in shapes {
        gates(Model::new(heads, headdim, dstate, groups), 5).iter().for_each(assert_prefill_right);
    }
    let case = Case::random(Recurrence::Kda, MODEL, 9, 1);
    assert_prefill_right(&Case { scale: Some(0.7), ..case.cast(DType::F16) });
}

#[test]
fn the_tuned_kernels_take_f16_with_a_state_outside_its_range() {
    for (case, sm) in
        gates(TUNED, 100).into_iter().flat_map(|case| [(case.clone(), 90), (case, 86)])
    {
        // Values that bf16 does not have.
        let mut random = Random::new(3);
        let [q, k, v] = [(&case.q, 1e-2), (&case.k, 300.0), (&case.v, 1.0)]
            .map(|(all, size)| random.normal(DType::F16, &all.shape, 0.0, size));
        let case = Case { q, k, v, ..case.cast(DType::F16) };
        for (size, scale) in [(0.5, None), (1e5, Some(1e-3))] {
            let case = Case { scale, ..case.clone() };
            let mut rig = Rig::on(
                stream_of(sm),
                &case.cache_config(1),
                &random.normal(DType::F32, &[1, 2, 128, 128], 0.0, size),
            );
            let out = rig.prefill(&case, &[(0, 100)]);
            rig.assert_right(&case, &out, 0..100, [0, 0]);
        }
    }
}

#[test]
fn snapshots_and_forks_have_the_bits_of_shorter_prompts() {
    for case in cases(44) {
        let mut rig = Rig::new(&case.cache_config(SLOTS));
        let stream = rig.stream.clone();
        let [cu_seqlens, source, destination, cu_snapshots, offsets, slots] =
            [&[0, 44][..], &[1], &[2], &[0, 3], &[21, 21, 44], &[3, 4, 5]]
                .map(|values| vector(&stream, values));
        let (mut operands, flags) =
            (case.upload(&stream).unwrap(), HostTensor::vector(&[1u8]).upload(&stream).unwrap());
        let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: source.view() };
        let snapshots = Snapshots {
            cu_snapshots: cu_snapshots.view(),
            offsets: offsets.view(),
            slots: slots.view(),
        };
        let op =
            operands.prefill(batch, rig.cache.layer_mut(0).unwrap()).unwrap().snapshots(snapshots);
        op.has_initial_states(flags.view())
            .destination_indices(destination.view())
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        let (out, pool) = (operands.out(&stream).unwrap(), rig.pool());
        rig.assert_right(&case, &out, 0..44, [1, 2]);
        assert_eq!(pool.slot(1), rig.before.slot(1));

        assert_eq!(rig.prefill(&case.with_tokens(0..21), &[(1, 21)]), out.rows(0..21));
        assert!([3, 4].iter().all(|&slot| pool.slot(slot) == rig.pool().slot(1)));
        assert_eq!(rig.prefill(&case.with_tokens(21..44), &[(1, 23)]), out.rows(21..44));
        assert!([2, 5].iter().all(|&slot| pool.slot(slot) == rig.pool().slot(1)));
    }
}

#[test]
fn no_output_depends_on_a_later_token_or_another_row() {
    for case in cases(24) {
        let run = |case: &Case| Rig::new(&case.cache_config(2)).prefill(case, &[(0, 21), (1, 3)]);
        let clean = run(&case);
        for input in 0..5 {
            let mut spoilt = case.clone();
            let Case { q, k, v, gate, beta, .. } = &mut spoilt;
            [q, k, v, gate, beta][input].row_mut(11).fill(0xff);
            // A query is the one input that does not reach the state.
            let (out, end) = (run(&spoilt), if input == 0 { 12 } else { 21 });
            assert_eq!(
                [out.rows(0..11), out.rows(end..24)],
                [clean.rows(0..11), clean.rows(end..24)]
            );
            assert!(out.rows(11..end).to_f32().iter().all(|value| value.is_nan()), "input {input}");
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_only_its_own_row_of_the_state() {
    for case in cases(16) {
        let (mut spoilt, width) = (case.clone(), case.v.len() / 16);
        let bad = |i: usize| [(4, 3), (9, 30)].iter().position(|&at| at == (i / width, i % width));
        spoilt.v = HostTensor::from_fn(DType::BF16, &case.v.shape, |i| {
            bad(i).map_or(case.v.get(i), |which| [f32::INFINITY, f32::NAN][which])
        });
        let [clean, out] =
            [&case, &spoilt].map(|case| Rig::new(&case.cache_config(1)).prefill(case, &[(0, 16)]));
        for i in 0..out.len() {
            match (i / width, i % width) {
                (4.., 3) | (9.., 30) => assert!(!out.get(i).is_finite()),
                _ => assert_eq!(out.get(i), clean.get(i)),
            }
        }
    }
}

#[test]
fn a_rows_bits_do_not_depend_on_how_the_batch_is_shared_out() {
    // One row goes in strips. With many, blocks take whole heads in several rounds, and up to 128 they sort them.
    let batches = [(90, 1), (90, 128), (90, 129), (86, 1), (80, 128)];
    for case in &gates(TUNED, 400)[..2] {
        let (mut kernels, mut results) = (Vec::new(), Vec::new());
        for (sm, rows) in batches {
            let config = case.cache_config(rows);
            let mut rig = Rig::on(
                stream_of(sm),
                &config,
                &HostTensor::from_fn(DType::F32, &[rows, 2, 128, 128], |i| (i % 7) as f32),
            );
            let rows = Vec::from_iter(
                (0..rows).map(|row| (row as i32, if row == 0 { 150 } else { row * 7 % 4 })),
            );
            let out = rig.prefill(case, &rows);
            let (last, end) = (rows.len() - 1, rows.iter().map(|row| row.1).sum());
            rig.assert_right(case, &out, end - rows[last].1..end, [last; 2]);
            results.push((out.rows(0..150), rig.pool().slot(0)));
            kernels.push(rig.kernel);
        }
        assert_eq!(
            Vec::from_iter(kernels.iter().map(|own| own.ends_with("hopper"))),
            [true, true, true, false, false]
        );
        for family in [&results[..3], &results[3..]] {
            assert!(family.iter().all(|result| *result == family[0]));
        }
    }
}

#[test]
fn on_the_smallest_card_a_prompt_starts_from_zero_and_bad_rows_are_skipped() {
    let (stream, case) =
        (stream_of(86), Case::random(Recurrence::Gdn, Model::new(1, 40, 1000, 1), 6, 0));
    let mut cache = StateCache::new(&stream, &case.cache_config(2)).unwrap();
    let (cu_seqlens, slots) = (vector(&stream, &[0, 2, 6]), vector(&stream, &[2, 1]));
    let (mut operands, empty) = (
        case.upload(&stream).unwrap(),
        Stored::download(&stream, cache.layer(0).unwrap()).unwrap(),
    );
    let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: slots.view() };
    let mut run = || {
        operands
            .prefill(batch, cache.layer_mut(0).unwrap())
            .unwrap()
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        (faults(&stream), operands.out(&stream).unwrap())
    };
    let (reported, out) = run();
    assert_eq!(reported, [(0, Fault::SlotOutOfRange)]);
    assert!(is_zero(&out.rows(0..2)));
    assert_near(&out.rows(2..6), &case.reference(2..6, &empty.slot(1).values()).0);
    assert_eq!(run().0, [(0, Fault::SlotOutOfRange), (1, Fault::SlotInUse)]);
}
