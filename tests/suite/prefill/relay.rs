//! Long prompts on few heads, whose parts relay their states.

use ferromamba::harness::ssd::{Case, Model, Outcome, Placement};
use ferromamba::harness::{HostTensor, plans};
use ferromamba::{Card, DType, Device, Stream};

use crate::support::stream_of;

/// Runs a case with its bits free to differ, on a device that has room for clusters of eight.
#[track_caller]
fn relayed(case: &Case, parts: u32, seed: u64) -> Outcome {
    let emulated = || Device::emulating(Card::sm(90).unwrap().multiprocessors(32), seed).unwrap();
    let stream =
        if cfg!(feature = "gpu") { stream_of(90) } else { Stream::new(&emulated()).unwrap() };
    let mut call = case.upload(&stream, Placement::default()).unwrap();
    assert!(!plans::prefill_relays(&call.op().unwrap().plan(&stream).unwrap()));
    let plan = call.op().unwrap().batch_invariant(false).plan(&stream).unwrap();
    assert!(plans::prefill_relays(&plan));
    assert_eq!(plans::prefill_split(&plan), Some([parts, 1]));
    plan.launch().unwrap();
    call.outcome(&stream).unwrap()
}

/// Its state lasts for thousands of tokens, so that every part's outputs need all the earlier parts'.
fn lasting(model: Model, lengths: &[usize], spare_slots: usize) -> Case {
    Case {
        a: HostTensor::from_fn(DType::F32, &[model.heads], |_| -0.01),
        state_indices: (0..lengths.len() as i32).collect(),
        ..Case::random(model, lengths, spare_slots, 0)
    }
}

#[test]
fn each_number_of_parts_is_right_and_repeatable() {
    for (parts, [headdim, dstate]) in
        (4..).zip([[64, 128], [80, 64], [16, 128], [16, 64], [16, 128]])
    {
        let mut case = lasting(Model::new(1, headdim, dstate, 1), &[256 * parts as usize + 7], 0);
        case.has_initial_states = Some(vec![(parts % 2) as u8]);
        let outcome = relayed(&case, parts, 0);
        case.verify(&outcome).unwrap();
        assert_eq!(relayed(&case, parts, 1), outcome);
    }
}

#[test]
fn snapshots_may_fall_anywhere_and_short_rows_are_not_relayed() {
    let offsets = [1, 300, 300, 767, 768, 768, 1536, 1601, 3000];
    let case = Case {
        snapshots: Some(vec![offsets.into_iter().zip(3..).collect(), vec![], vec![]]),
        ..lasting(Model::new(1, 16, 64, 1), &[3000, 0, 130], offsets.len())
    };
    case.verify(&relayed(&case, 4, 0)).unwrap();
}

#[test]
fn a_snapshot_of_padding_may_have_a_later_offset_than_the_next() {
    let case = Case {
        snapshots: Some(vec![vec![(1000, -1), (21, 1)]]),
        ..lasting(Model::new(1, 16, 64, 1), &[1100], 1)
    };
    case.verify(&relayed(&case, 4, 0)).unwrap();
}

#[test]
fn a_nan_reaches_every_later_part_and_no_earlier_token() {
    let mut case = lasting(Model::new(1, 16, 64, 1), &[1100], 0);
    let clean = relayed(&case, 4, 0);
    case.b.set(400 * 64, f32::NAN);
    let spoilt = relayed(&case, 4, 0);
    assert_eq!(spoilt.out.rows(0..400), clean.out.rows(0..400));
    assert!(spoilt.out.rows(400..1100).to_f32().iter().all(|y| y.is_nan()));
}
