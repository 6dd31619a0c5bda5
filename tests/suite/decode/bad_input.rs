//! What the host refuses, and what the device skips.

use ferromamba::cache::{CacheConfig, ConvConfig, ReplayConfig, StateCache};
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::ssd::{Accept, Blocks, Commit, Materialize, Records, VerifiedRows};
use ferromamba::{DType, Error, Fault, Tensor, Tier};

use super::rig::{Rig, tensors_of};
use super::{ODD, SMALL, TUNED, config, vector, with_ring};
use crate::support::{TIERS, assert_invalid, stream};

#[test]
fn a_ring_or_conv_state_that_cannot_be_is_refused() {
    let new = |config: CacheConfig| StateCache::new(&stream(), &config);
    let (plain, ring) = (config(TUNED, 1, 1, DType::F32), ReplayConfig::new(2));
    assert_invalid(new(plain.clone().replay(ring.clone().window(33))), "window", "1..=32");
    assert_invalid(
        new(plain.clone().replay(ring.clone().window(32).max_tokens(17))),
        "max_tokens",
        "1..=16",
    );
    assert_invalid(
        new(plain.clone().replay(ring.clone().window(2).max_tokens(3))),
        "max_tokens",
        "1..=2",
    );
    assert_invalid(new(plain.clone().replay(ReplayConfig::new(3))), "groups", "4 heads");
    assert_invalid(new(plain.clone().replay(ring.clone().dtype(DType::F32))), "dtype", "x and B");
    assert_invalid(new(plain.clone().conv(ConvConfig::new(8, 1))), "width", "2..=8");
    assert_invalid(
        new(plain.replay(ring.max_tokens(3)).conv(ConvConfig::new(8, 4).max_tokens(2))),
        "conv",
        "3 tokens",
    );
}

#[test]
fn each_form_refuses_the_others_caches_and_options() {
    let stream = stream();
    let new = |config| StateCache::new(&stream, &config).unwrap();
    let (mut plain, mut codes, mut ring) = (
        new(config(TUNED, 1, 2, DType::F32)),
        new(config(TUNED, 1, 2, DType::I8)),
        new(with_ring(TUNED, 2, DType::F32, [4, 2])),
    );
    let mut call =
        Case::random(TUNED, &[3, 3], 0, 0).upload_operands(&stream, Placement::default()).unwrap();
    let (two, a) = (vector(&stream, &[0, 1]), Tensor::zeros(&stream, DType::F32, &[1, 4]).unwrap());
    let records = |cache: &StateCache<'_>, rows, groups| {
        Records::new(&stream, cache.config(), rows, 3, groups, DType::BF16).unwrap()
    };

    assert_invalid(call.decode(ring.layer_mut(0).unwrap()).unwrap().plan(&stream), "layer", "ring");
    assert_invalid(
        call.replay(plain.layer_mut(0).unwrap()).unwrap().plan(&stream),
        "layer",
        "ring",
    );
    assert_invalid(
        call.decode(codes.layer_mut(0).unwrap()).unwrap().plan(&stream),
        "layer",
        "floats",
    );
    assert_invalid(
        call.decode(plain.layer_mut(0).unwrap()).unwrap().plan(&stream),
        "x",
        "2 tokens",
    );
    assert_invalid(
        call.decode(plain.layer_mut(0).unwrap()).unwrap().tokens(17).plan(&stream),
        "tokens",
        "1..=16",
    );
    assert_invalid(
        call.replay(ring.layer_mut(0).unwrap()).unwrap().tokens(3).plan(&stream),
        "tokens",
        "1..=2",
    );
    assert_invalid(
        call.decode(plain.layer_mut(0).unwrap()).unwrap().accept_all(true).plan(&stream),
        "accept_all",
        "replay",
    );
    assert_invalid(
        call.replay(ring.layer_mut(0).unwrap())
            .unwrap()
            .destination_indices(two.view())
            .plan(&stream),
        "destination_indices",
        "plain",
    );
    assert_invalid(
        call.verify(plain.layer(0).unwrap(), &mut records(&plain, 1, 2))
            .unwrap()
            .tokens(3)
            .plan(&stream),
        "records",
        "2 rows",
    );
    assert_invalid(
        call.verify(plain.layer(0).unwrap(), &mut records(&plain, 2, 1))
            .unwrap()
            .tokens(3)
            .plan(&stream),
        "b",
        "1 groups",
    );
    assert_invalid(Accept::new(&mut plain, two.view(), two.view()).plan(&stream), "cache", "ring");
    assert_invalid(
        Materialize::new(&mut ring, two.view(), two.view()).plan(&stream),
        "a",
        "[1, 4]",
    );

    let (fitting, other) =
        (records(&plain, 2, 2), records(&new(config(ODD, 1, 1, DType::F32)), 2, 1));
    let rows = VerifiedRows::new(two.view());
    assert_invalid(
        Commit::new(&mut plain, &other, a.view(), rows, two.view()).plan(&stream),
        "records",
        "layers and states",
    );
    assert_invalid(
        Commit::new(&mut ring, &fitting, a.view(), rows, two.view()).plan(&stream),
        "records",
        "no ring",
    );
    let table = Tensor::zeros(&stream, DType::I32, &[2, 2]).unwrap();
    let rows = rows.aligned(Blocks { table: table.view(), computed: two.view(), block_size: 2 });
    assert_invalid(
        Commit::new(&mut plain, &fitting, a.view(), rows, two.view()).plan(&stream),
        "blocks.block_size",
        "3..",
    );
}

#[test]
fn a_forced_tuned_kernel_says_why_it_declines() {
    let stream = stream();
    let model = Model::new(1, 64, 100, 1);
    let mut call = Case::random(model, &[1], 0, 0).upload(&stream, Placement::default()).unwrap();
    let error = call
        .operands
        .decode(call.cache.layer_mut(0).unwrap())
        .unwrap()
        .tier(Tier::Tuned)
        .plan(&stream)
        .unwrap_err();
    assert!(
        matches!(error, Error::Unsupported { .. }) && error.to_string().contains("100"),
        "{error}"
    );
}

#[test]
fn a_bad_row_is_skipped_while_the_good_ones_run() {
    let cases: [(&[i32], i32, Fault); 3] = [
        (&[0, 2, 4], 9, Fault::SlotOutOfRange),
        (&[0, 2, 5], 1, Fault::TooManyTokens),
        (&[0, 2, 1], 1, Fault::BadSequenceBounds),
    ];
    for ((cu_seqlens, second, expected), tier) in
        cases.into_iter().flat_map(|case| TIERS.map(|tier| (case, tier)))
    {
        for config in [config(SMALL, 1, 2, DType::F32), with_ring(SMALL, 2, DType::I8, [2, 2])] {
            let mut rig = Rig::new(stream(), SMALL, &config, Some(tier));
            let (good, before) = (rig.case(0, &[(0, 2), (-1, 3)]), tensors_of(&rig.export(&[1])));
            let bad = Case {
                cu_seqlens: cu_seqlens.into(),
                state_indices: vec![0, second],
                ..good.clone()
            };
            let mut operands = bad.upload_operands(&rig.stream, Placement::default()).unwrap();
            operands.is_ragged = true;
            let layer = rig.cache.layer_mut(0).unwrap();
            let op = if config.replay.is_some() {
                operands.replay(layer)
            } else {
                operands.decode(layer)
            };
            op.unwrap().tokens(2).tier(tier).plan(&rig.stream).unwrap().launch().unwrap();

            assert!(
                matches!(rig.stream.synchronize(), Err(Error::SkippedRow { row: 1, fault, .. }) if fault == expected)
            );
            good.verify_outputs(&operands.out(&rig.stream).unwrap()).unwrap();
            assert!(tensors_of(&rig.export(&[1])) == before);
        }
    }
}

#[test]
fn accept_and_materialize_skip_a_slot_out_of_range_and_take_no_rows() {
    let mut rig = Rig::new(stream(), SMALL, &with_ring(SMALL, 1, DType::F32, [2, 2]), None);
    let (bad, none) = (vector(&rig.stream, &[-1, 1]), vector(&rig.stream, &[]));
    Accept::new(&mut rig.cache, bad.view(), bad.view())
        .plan(&rig.stream)
        .unwrap()
        .launch()
        .unwrap();
    assert!(matches!(
        rig.stream.synchronize(),
        Err(Error::SkippedRow { row: 1, fault: Fault::SlotOutOfRange, .. })
    ));
    Materialize::new(&mut rig.cache, rig.a.view(), bad.view())
        .plan(&rig.stream)
        .unwrap()
        .launch()
        .unwrap();
    assert!(matches!(
        rig.stream.synchronize(),
        Err(Error::SkippedRow { row: 1, fault: Fault::SlotOutOfRange, .. })
    ));
    Materialize::new(&mut rig.cache, rig.a.view(), none.view())
        .plan(&rig.stream)
        .unwrap()
        .launch()
        .unwrap();
    rig.step(&[], false);
    rig.accept(&[]);
}
