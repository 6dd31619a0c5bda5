//! What a prefill may do to a slot that is in use.

use ferromamba::cache::{ConvConfig, Scatter, StateCache};
use ferromamba::conv::{ConvPrefill, Filter};
use ferromamba::harness::conv::{ConvCase, download_pool};
use ferromamba::harness::ssd::{Case, Placement};
use ferromamba::ssd::Batch;
use ferromamba::{Error, Fault};

use super::SMALL;
use crate::support::{TIERS, faults, stream, vector};

#[test]
fn a_second_prefill_with_no_flags_is_skipped_until_the_slot_is_reset() {
    let stream = stream();
    let case = Case {
        has_initial_states: None,
        state_indices: vec![0, 1],
        ..Case::random(SMALL, &[70, 3], 0, 0)
    };
    for tier in TIERS {
        let mut call = case.upload(&stream, Placement::default()).unwrap();
        let slots = [(); 2].map(|()| call.cache.allocate().unwrap());
        let graph = stream.capture(|| call.op()?.tier(tier).plan(&stream)?.launch()).unwrap();
        graph.replay().unwrap();
        let first = call.outcome(&stream).unwrap();
        case.verify(&first).unwrap();

        call.cache.reset(&stream, slots[1]).unwrap();
        graph.replay().unwrap();
        assert_eq!(faults(&stream), [(0, Fault::SlotInUse)]);
        let second = call.outcome(&stream).unwrap();
        assert_eq!((&second.pool, second.out.rows(70..73)), (&first.pool, first.out.rows(70..73)));
    }
}

#[test]
fn every_op_that_stores_a_state_leaves_its_slot_in_use() {
    let stream = stream();
    let case = Case {
        has_initial_states: None,
        state_indices: vec![0],
        ..Case::random(SMALL, &[1], 0, 0)
    };
    let (states, slots) = (case.pool.upload(&stream).unwrap(), vector(&stream, &[0]));
    for tier in [Some(TIERS[0]), Some(TIERS[1]), None] {
        let mut call = case.upload(&stream, Placement::default()).unwrap();
        let layer = call.cache.layer_mut(0).unwrap();
        let plan = match tier {
            Some(tier) => call.operands.decode(layer).unwrap().tier(tier).plan(&stream),
            None => Scatter::new(states.view(), slots.view(), layer).plan(&stream),
        };
        plan.unwrap().launch().unwrap();
        call.op().unwrap().plan(&stream).unwrap().launch().unwrap();
        assert_eq!(faults(&stream), [(0, Fault::SlotInUse)]);
    }
}

#[test]
fn the_conv_keeps_its_history_from_a_second_prefill_too() {
    let (stream, case) = (stream(), ConvCase::random(&ConvConfig::new(8, 4), &[20], 0, 0));
    let [x, mut out, weight] =
        [&case.x, &case.x, &case.weight].map(|all| all.upload(&stream).unwrap());
    let (filter, slots) =
        (Filter { weight: weight.view(), bias: None, silu: true }, vector(&stream, &[0]));
    for tier in TIERS {
        let mut cache = StateCache::new(&stream, &case.cache_config()).unwrap();
        for (len, expected) in [(20, &[][..]), (0, &[]), (9, &[(0, Fault::SlotInUse)])] {
            let bounds = vector(&stream, &[0, len]);
            let batch = Batch { cu_seqlens: bounds.view(), state_indices: slots.view() };
            let op = ConvPrefill::new(
                x.view(),
                filter,
                batch,
                cache.layer_mut(0).unwrap(),
                out.view_mut(),
            );
            op.tier(tier).plan(&stream).unwrap().launch().unwrap();
            assert_eq!(faults(&stream), expected);
            assert_eq!(download_pool(&stream, &cache, 0).unwrap().bytes, case.x.rows(17..20).bytes);
        }
    }
}

#[test]
fn every_skipped_row_is_named() {
    let (stream, mut case) = (stream(), Case::random(SMALL, &[1; 12], 0, 0));
    case.state_indices[1..].fill(99);
    case.snapshots = Some([vec![(2, 0)]].into_iter().chain(vec![vec![]; 11]).collect());
    let error = case.run(&stream, Placement::default(), None).unwrap_err();
    assert!(
        error.to_string().contains("row 7 of a batch was skipped")
            && error.to_string().ends_with("4 more rows")
    );
    let Error::SkippedRow { row: 0, fault: Fault::BadSnapshots, rows, .. } = error else {
        panic!("{error}")
    };
    assert!(rows[1..].iter().copied().eq((1..12).map(|row| (row, Fault::SlotOutOfRange))));
    assert_eq!(faults(&stream), []);
}

#[test]
fn the_emulator_reports_rows_that_share_a_slot_which_one_writes() {
    let stream = ferromamba::Stream::new(&ferromamba::Device::emulator(0).unwrap()).unwrap();
    let case = Case { state_indices: vec![0, 1], ..Case::random(SMALL, &[1, 1], 2, 0) };
    let clashes = [
        Case { state_indices: vec![1, 1], ..case.clone() },
        Case { destination_indices: Some(vec![2, 0]), ..case.clone() },
        Case { snapshots: Some(vec![vec![(1, 3)]; 2]), ..case.clone() },
    ];
    for (case, tier) in clashes.iter().flat_map(|case| TIERS.map(|tier| (case, tier))) {
        let mut call = case.upload(&stream, Placement::default()).unwrap();
        let mut errors = vec![call.op().unwrap().tier(tier).plan(&stream).unwrap().launch()];
        if case.snapshots.is_none() {
            let op = call.operands.decode(call.cache.layer_mut(0).unwrap()).unwrap();
            errors.push(op.tier(tier).plan(&stream).unwrap().launch());
        }
        for error in errors {
            assert!(error.unwrap_err().to_string().contains("shares a slot with another row"));
        }
    }
}
