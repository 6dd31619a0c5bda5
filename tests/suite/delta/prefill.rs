//! Prefill against the reference, and what it does with slots.

use ferromamba::cache::{Recurrence, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::Model;
use ferromamba::harness::states::{STATE_TYPES, Stored};
use ferromamba::ssd::{Batch, Snapshots};
use ferromamba::{DType, Fault};

use super::rig::{MODEL, Rig, SLOTS, assert_near, assert_prefill_right, gates, is_zero};
use crate::support::{faults, stream_of, vector};

#[test]
fn packed_sequences_match_the_reference_in_every_type_of_state() {
    for (case, dtype) in
        gates(MODEL, 24).iter().flat_map(|case| STATE_TYPES.map(|dtype| (case, dtype)))
    {
        let mut rig = Rig::new(&case.cache_config(SLOTS).dtype(dtype).null_slot(0));
        let out = rig.prefill(case, &[(4, 17), (0, 2), (2, 1), (-1, 1)]);
        rig.assert_right(case, &out, 0..17, [4, 4]);
        rig.assert_right(case, &out, 19..20, [2, 2]);
        assert!(is_zero(&out.rows(17..19)) && is_zero(&out.rows(20..24)));
        for slot in [0, 1, 3, 5] {
            assert_eq!(rig.pool().slot(slot), rig.before.slot(slot));
        }
    }
}

#[test]
fn any_shape_and_f16_match_the_reference() {
    let shapes = [(1, 1, 1, 1), (3, 128, 128, 1), (1, 192, 96, 1), (2, 33, 2000, 2)];
    for (heads, headdim, dstate, groups) in shapes {
        gates(Model::new(heads, headdim, dstate, groups), 5).iter().for_each(assert_prefill_right);
    }
    let case = Case::random(Recurrence::Kda, MODEL, 9, 1);
    let [q, k, v, gate, beta] =
        [&case.q, &case.k, &case.v, &case.gate, &case.beta].map(|all| all.cast(DType::F16));
    assert_prefill_right(&Case { q, k, v, gate, beta, scale: Some(0.7), ..case });
}

#[test]
fn snapshots_and_forks_have_the_bits_of_shorter_prompts() {
    for case in gates(MODEL, 12) {
        let mut rig = Rig::new(&case.cache_config(SLOTS));
        let stream = rig.stream.clone();
        let [cu_seqlens, source, destination, cu_snapshots, offsets, slots] =
            [&[0, 12][..], &[1], &[2], &[0, 3], &[5, 5, 12], &[3, 4, 5]]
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
        rig.assert_right(&case, &out, 0..12, [1, 2]);
        assert_eq!(pool.slot(1), rig.before.slot(1));

        assert_eq!(rig.prefill(&case.with_tokens(0..5), &[(1, 5)]), out.rows(0..5));
        assert!([3, 4].iter().all(|&slot| pool.slot(slot) == rig.pool().slot(1)));
        assert_eq!(rig.prefill(&case.with_tokens(5..12), &[(1, 7)]), out.rows(5..12));
        assert!([2, 5].iter().all(|&slot| pool.slot(slot) == rig.pool().slot(1)));
    }
}

#[test]
fn no_output_depends_on_a_later_token_or_another_row() {
    for case in gates(MODEL, 8) {
        let run = |case: &Case| Rig::new(&case.cache_config(2)).prefill(case, &[(0, 5), (1, 3)]);
        let mut spoilt = case.clone();
        for input in
            [&mut spoilt.q, &mut spoilt.k, &mut spoilt.v, &mut spoilt.gate, &mut spoilt.beta]
        {
            input.row_mut(3).fill(0xff);
        }
        let (clean, out) = (run(&case), run(&spoilt));
        assert_eq!([out.rows(0..3), out.rows(5..8)], [clean.rows(0..3), clean.rows(5..8)]);
        assert!(out.rows(3..5).to_f32().iter().all(|value| value.is_nan()));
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
