//! Mamba2's prefill on `mma`.

use ferromamba::harness::ssd::{Case, Model, Outcome, Placement};
use ferromamba::harness::{HostTensor, plans};
use ferromamba::{Card, DType, Fault, Stream};

use crate::support::{faults, stream_of, stream_on};

/// Runs a case, and says how many parts it had.
fn run(stream: &Stream, case: &Case) -> (u32, Vec<(usize, Fault)>, Outcome) {
    let mut call = case.upload(stream, Placement::default()).unwrap();
    let plan = call.op().unwrap().plan(stream).unwrap();
    assert!(plan.kernels().last().unwrap().starts_with("ssd_mma"));
    let [parts, _] = plans::prefill_split(&plan).unwrap();
    plan.launch().unwrap();
    (parts, faults(stream), call.outcome(stream).unwrap())
}

/// Its state lasts for thousands of tokens, so that every part needs the initial one.
fn lasting(headdim: usize, lengths: &[usize], spare_slots: usize) -> Case {
    Case {
        a: HostTensor::vector(&[-0.01f32]),
        state_indices: (0..lengths.len() as i32).collect(),
        ..Case::random(Model::new(1, headdim, 64, 1), lengths, spare_slots, 0)
    }
}

#[test]
fn a_split_sequence_has_the_bits_of_an_unsplit_one() {
    let stream = stream_on(Card::sm(86).unwrap().multiprocessors(8));
    for (parts, headdim, lengths, dtype) in [
        (2, 80, &[430][..], DType::BF16),
        // Five items, whose first parts share three blocks.
        (2, 272, &[430], DType::BF16),
        (3, 16, &[1700, 90], DType::F16),
        (4, 16, &[1800], DType::BF16),
    ] {
        let (rows, mut snapshots) = (lengths.len(), vec![Vec::new(); lengths.len()]);
        // They leave no later chunk on a multiple of 16.
        snapshots[0] = [1, 200, 201, 427].into_iter().zip(rows as i32..).collect();
        let split = Case { snapshots: Some(snapshots), ..lasting(headdim, lengths, 4).cast(dtype) };
        let mut whole = split.clone();
        whole.cu_seqlens.resize(41, split.cu_seqlens[rows]);
        whole.state_indices.resize(40, -1);
        whole.has_initial_states.as_mut().unwrap().resize(40, 0);
        whole.snapshots.as_mut().unwrap().resize(40, Vec::new());
        let [(own_parts, _, outcome), (one, _, expected)] =
            [&split, &whole].map(|case| run(&stream, case));
        split.verify(&outcome).unwrap();
        assert_eq!((own_parts, one, outcome), (parts, 1, expected));
    }
}

#[test]
fn no_part_is_too_short_to_hold_the_initial_state() {
    // Two items on three SMs have a first part that is shorter than the last. On four it is the longer.
    for (multiprocessors, lengths) in [(3, 230..400), (4, 360..440)] {
        let stream = stream_on(Card::sm(86).unwrap().multiprocessors(multiprocessors));
        let parts_of = |len| {
            let case = lasting(80, &[len], 0);
            let (parts, _, outcome) = run(&stream, &case);
            case.verify(&outcome).unwrap();
            parts
        };
        let parts = Vec::from_iter(lengths.step_by(13).map(parts_of));
        assert!(parts.starts_with(&[1]) && parts.ends_with(&[2]), "{parts:?}");
    }
}

#[test]
fn rows_whose_tokens_overlap_still_leave_the_right_states() {
    let stream = stream_on(Card::sm(120).unwrap().multiprocessors(8));
    let case = Case { cu_seqlens: vec![0, 900, 100, 1400], ..lasting(16, &[500, 500, 400], 0) };
    let (parts, reported, outcome) = run(&stream, &case);
    assert_eq!((parts, reported), (2, vec![(1, Fault::BadSequenceBounds)]));
    for (row, tokens) in [(0, 0..900), (2, 100..1400)] {
        let cu_seqlens = vec![0, tokens.len() as i32];
        let alone = Case {
            cu_seqlens,
            state_indices: vec![row],
            has_initial_states: Some(vec![1]),
            ..case.with_tokens(tokens)
        };
        let slot = row as usize..row as usize + 1;
        assert_eq!(run(&stream, &alone).2.pool.rows(slot.clone()), outcome.pool.rows(slot));
    }
}

#[test]
fn every_card_gives_the_same_bits() {
    let case = Case::random(Model::new(2, 80, 128, 1), &[70, 3], 0, 0);
    let [first, others @ ..] = [80, 86, 89, 100, 120].map(|sm| run(&stream_of(sm), &case).2);
    case.verify(&first).unwrap();
    assert!(others.iter().all(|other| *other == first));
}
