//! What the host refuses, and what the device skips.

use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::ssd::{Batch, Inputs, Prefill, Snapshots};
use ferromamba::{DType, Error, Fault, Result, Stream, Tensor};

use super::SMALL;
use crate::support::{TIERS, assert_invalid, device, stream};

/// Plans a call with every option, in which one argument is `replacement`.
fn plan_with(stream: &Stream, replaced: &str, replacement: Tensor) -> Result<()> {
    use DType::{BF16, F32, I32, U8};
    let mut replacement = Some(replacement);
    let mut tensor = |name: &str, dtype, shape: &[usize]| {
        replacement
            .take_if(|_| name == replaced)
            .unwrap_or_else(|| Tensor::zeros(stream, dtype, shape).unwrap())
    };
    let [x, z, mut out] = ["x", "z", "out"].map(|name| tensor(name, BF16, &[5, 4, 3]));
    let [b, c] = ["b", "c"].map(|name| tensor(name, BF16, &[5, 2, 6]));
    let [a, d, dt_bias] = ["a", "d", "dt_bias"].map(|name| tensor(name, F32, &[4]));
    let [cu_seqlens, cu_snapshots] =
        ["cu_seqlens", "snapshots.cu_snapshots"].map(|name| tensor(name, I32, &[3]));
    let [sources, destinations] =
        ["state_indices", "destination_indices"].map(|name| tensor(name, I32, &[2]));
    let [offsets, slots] =
        ["snapshots.offsets", "snapshots.slots"].map(|name| tensor(name, I32, &[7]));
    let (dt, flags) = (tensor("dt", BF16, &[5, 4]), tensor("has_initial_states", U8, &[2]));
    let mut cache = StateCache::new(stream, &CacheConfig::new(1, 2, [4, 3, 6]))?;

    let inputs = Inputs { x: x.view(), dt: dt.view(), a: a.view(), b: b.view(), c: c.view() };
    let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: sources.view() };
    Prefill::new(inputs, batch, cache.layer_mut(0)?, out.view_mut())
        .dt_softplus(true)
        .d(d.view())
        .z(z.view())
        .dt_bias(dt_bias.view())
        .has_initial_states(flags.view())
        .destination_indices(destinations.view())
        .snapshots(Snapshots {
            cu_snapshots: cu_snapshots.view(),
            offsets: offsets.view(),
            slots: slots.view(),
        })
        .plan(stream)
        .map(drop)
}

#[test]
fn each_argument_is_checked_and_named() {
    use DType::{BF16, F16, F32, I32, U8};
    let stream = stream();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
    let refusals: [(_, _, &[usize], _); 18] = [
        ("x", BF16, &[5, 12], "[tokens, heads, headdim]"),
        ("x", F32, &[5, 4, 3], "F32"),
        ("z", F16, &[5, 4, 3], "F16"),
        ("out", BF16, &[4, 4, 3], "[5, 4, 3]"),
        ("b", BF16, &[5, 3, 6], "divides the 4 heads"),
        ("b", BF16, &[5, 0, 6], "divides the 4 heads"),
        ("b", BF16, &[4, 2, 6], "[5, 2, 6]"),
        ("c", BF16, &[5, 1, 6], "[5, 2, 6]"),
        ("dt", I32, &[5, 4], "I32"),
        ("a", F32, &[4, 1], "[4]"),
        ("d", F32, &[4, 2], "[4, 3]"),
        ("dt_bias", F32, &[3], "[4]"),
        ("cu_seqlens", I32, &[2], "[3]"),
        ("state_indices", F32, &[2], "F32"),
        ("destination_indices", I32, &[3], "[2]"),
        ("has_initial_states", I32, &[2], "I32"),
        ("snapshots.cu_snapshots", U8, &[3], "U8"),
        ("snapshots.slots", I32, &[6], "[7]"),
    ];
    for (argument, dtype, shape, detail) in refusals {
        assert_invalid(plan_with(&stream, argument, zeros(dtype, shape)), argument, detail);
    }
    assert_invalid(plan_with(&stream, "x", zeros(BF16, &[5, 4, 2])), "layer", "[4, 2, 6]");
    let elsewhere = Tensor::zeros(&Stream::new(&device(0)).unwrap(), F32, &[4]).unwrap();
    assert_invalid(plan_with(&stream, "a", elsewhere), "a", "stream's device");
    plan_with(&stream, "d", zeros(F16, &[4, 3])).unwrap();
}

#[test]
fn limits_are_checked() {
    let run = |case: Case| case.run(&stream(), Placement::default(), None);
    for dt_limit in [[2.0, 1.0], [f32::NAN, 1.0]] {
        assert_invalid(
            run(Case { dt_limit, ..Case::random(SMALL, &[1], 0, 0) }),
            "dt_limit",
            "in that order",
        );
    }
    assert_invalid(
        run(Case::random(Model::new(1, 1, 100_000, 1), &[1], 0, 0)),
        "b",
        "dstate below",
    );
}

/// Asserts that one row is skipped and reported once, and that the others are right.
#[track_caller]
fn assert_skips(case: &Case, bad_row: usize, expected: Fault) {
    let stream = stream();
    for tier in TIERS {
        let mut call = case.upload(&stream, Placement::default()).unwrap();
        call.op().unwrap().tier(tier).plan(&stream).unwrap().launch().unwrap();
        let result = stream.synchronize();
        let Err(Error::SkippedRow { row, fault, .. }) = result else {
            panic!("{tier:?}: {result:?}");
        };
        assert_eq!((row, fault), (bad_row, expected), "{tier:?}");
        case.verify(&call.outcome(&stream).unwrap()).unwrap();
    }
}

fn three_rows() -> Case {
    Case { state_indices: vec![0, 1, 2], ..Case::random(SMALL, &[70, 40, 10], 2, 0) }
}

#[test]
fn a_slot_out_of_range_skips_its_row() {
    let fault = Fault::SlotOutOfRange;
    assert_skips(&Case { state_indices: vec![0, 5, i32::MAX], ..three_rows() }, 1, fault);
    assert_skips(&Case { destination_indices: Some(vec![5, 3, 4]), ..three_rows() }, 0, fault);
    assert_skips(
        &Case { snapshots: Some(vec![vec![], vec![(3, 3), (4, 5)], vec![]]), ..three_rows() },
        1,
        fault,
    );
}

#[test]
fn bounds_that_decrease_or_overrun_skip_their_row() {
    for (cu_seqlens, row) in
        [([0, 70, 110, 60], 2), ([0, 70, 110, 121], 2), ([0, 70, -1, 70], 1), ([-5, 0, 70, 120], 0)]
    {
        assert_skips(
            &Case { cu_seqlens: cu_seqlens.into(), ..three_rows() },
            row,
            Fault::BadSequenceBounds,
        );
    }
}

#[test]
fn snapshots_out_of_order_or_past_the_end_skip_their_row() {
    let across_padding = [vec![(9, 3)], vec![(0, -1); 70], vec![(8, 4)]].concat();
    for snapshots in [vec![(9, 3), (8, 4)], vec![(41, 3)], across_padding] {
        let case = Case { snapshots: Some(vec![vec![], snapshots, vec![]]), ..three_rows() };
        assert_skips(&case, 1, Fault::BadSnapshots);
    }
}

#[test]
fn the_checker_sees_a_wrong_output_state_or_untouched_slot() {
    let case = three_rows();
    let right = case.run(&stream(), Placement::default(), None).unwrap();
    let spoil = |tensor: &mut HostTensor, row: usize| tensor.row_mut(row)[..64].fill(0);
    for (out_row, pool_row, message) in [
        (Some(3), None, "out is off"),
        (None, Some(1), "state is off"),
        (None, Some(4), "slot 4 changed"),
    ] {
        let mut wrong = right.clone();
        out_row.inspect(|&row| spoil(&mut wrong.out, row));
        pool_row.inspect(|&row| spoil(&mut wrong.pool, row));
        let error = case.verify(&wrong).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn the_plan_asks_whether_the_step_size_goes_through_softplus() {
    let stream = stream();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
    let [x, mut out] = [(); 2].map(|()| zeros(DType::BF16, &[1, 1, 1]));
    let (dt, a, bounds) =
        (zeros(DType::F32, &[1, 1]), zeros(DType::F32, &[1]), zeros(DType::I32, &[2]));
    let inputs = Inputs { x: x.view(), dt: dt.view(), a: a.view(), b: x.view(), c: x.view() };
    let batch =
        Batch { cu_seqlens: bounds.view(), state_indices: bounds.view().narrow(0, 0..1).unwrap() };
    let mut cache = StateCache::new(&stream, &CacheConfig::new(1, 1, [1; 3])).unwrap();
    let op = Prefill::new(inputs, batch, cache.layer_mut(0).unwrap(), out.view_mut());
    assert_invalid(op.plan(&stream), "dt_softplus", "be given");
    let op = ferromamba::ssd::Decode::new(
        inputs,
        batch.state_indices,
        cache.layer_mut(0).unwrap(),
        out.view_mut(),
    );
    assert_invalid(op.plan(&stream), "dt_softplus", "be given");
}
