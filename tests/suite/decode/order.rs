//! A call that comes out of order is skipped and reported, and changes nothing.

use ferromamba::cache::{ConvConfig, DequantizeStates, Gather, ReplayConfig, StateCache};
use ferromamba::harness::conv::{ConvCase, download_pool};
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::ssd::{Accept, Commit, Records, VerifiedRows};
use ferromamba::{DType, Fault, Tensor};

use super::rig::Rig;
use super::{SMALL, config, vector, with_ring};
use crate::support::{TIERS, faults, stream};

#[test]
fn a_step_or_a_prefill_waits_for_the_last_steps_accept() {
    for (tier, len) in TIERS.into_iter().flat_map(|tier| [(tier, 1), (tier, 12)]) {
        let mut rig =
            Rig::new(stream(), SMALL, &with_ring(SMALL, 1, DType::F32, [16, 12]), Some(tier));
        rig.step(&[(0, 8)], false);
        let (before, case) = (rig.export(&[0]), rig.case(0, &[(0, len)]));
        for is_prefill in [false, true] {
            let mut operands = case.upload_operands(&rig.stream, Placement::default()).unwrap();
            let layer = rig.cache.layer_mut(0).unwrap();
            let plan = match is_prefill {
                true => operands.prefill(layer).unwrap().tier(tier).plan(&rig.stream),
                false => operands.replay(layer).unwrap().tokens(len).tier(tier).plan(&rig.stream),
            };
            plan.unwrap().launch().unwrap();
            assert_eq!(faults(&rig.stream), [(0, Fault::NotAccepted)]);
            assert!(operands.out(&rig.stream).unwrap().bytes.iter().all(|&byte| byte == 0));
            assert!(rig.export(&[0]) == before);
        }
        rig.accept(&[[0, 2]]);
        rig.step(&[(0, len)], true);
    }
}

#[test]
fn a_state_is_gathered_only_once_its_ring_is_empty() {
    for dtype in [DType::F32, DType::I8] {
        let mut rig = Rig::new(stream(), SMALL, &with_ring(SMALL, 3, dtype, [4, 2]), None);
        let slots = vector(&rig.stream, &[0, 1, 2]);
        let mut states = Tensor::zeros(&rig.stream, DType::F32, &[3, 1, 64, 128]).unwrap();
        let mut gather = |rig: &Rig| {
            let (layer, out) = (rig.cache.layer(0).unwrap(), states.view_mut());
            let plan = match dtype {
                DType::F32 => Gather::new(layer, slots.view(), out).plan(&rig.stream),
                _ => DequantizeStates::new(layer, slots.view(), out).plan(&rig.stream),
            };
            plan.unwrap().launch().unwrap();
            faults(&rig.stream)
        };
        rig.step(&[(0, 2), (2, 2)], false);
        rig.accept(&[[0, 2]]);
        assert_eq!(gather(&rig), [(0, Fault::RingNotFolded), (2, Fault::NotAccepted)]);
        rig.materialize(&[[0, 0], [2, 2]], Some(&[0, 1]));
        assert_eq!(gather(&rig), []);
    }
}

#[test]
fn records_are_committed_once_and_only_to_the_state_that_they_came_from() {
    type Misuse = (fn(&mut Rig), i32);
    let misuses: [Misuse; 6] = [
        (|rig| rig.commit(&[[0, 1]]), 0),
        (|rig| rig.commit(&[[0, 0]]), 0),
        (|_| {}, 1),
        (|rig| rig.reuse(0), 0),
        (|rig| rig.prefill(&[(0, 1)], true), 0),
        (|rig| rig.step(&[(-1, 2)], false), 0),
    ];
    for ((misuse, slot), tier) in
        misuses.into_iter().flat_map(|misuse| TIERS.map(|tier| (misuse, tier)))
    {
        let mut rig = Rig::new(stream(), SMALL, &config(SMALL, 2, 2, DType::F32), Some(tier))
            .with_records(2, 2);
        rig.step(&[(0, 2), (1, 2)], false);
        misuse(&mut rig);
        let [slots, counts] = [slot, 2].map(|value| vector(&rig.stream, &[value]));
        let (records, rows) = (rig.records.as_ref().unwrap(), VerifiedRows::new(slots.view()));
        let op = Commit::new(&mut rig.cache, records, rig.a.view(), rows, counts.view());
        op.tier(tier).plan(&rig.stream).unwrap().launch().unwrap();
        assert_eq!(faults(&rig.stream), [(0, Fault::StaleRecords)]);
        rig.assert_in_step();
    }
}

/// What follows a conv and a scan of two tokens.
#[derive(Clone, Copy, Debug)]
enum Then {
    Accept(i32),
    Commit(i32),
    AcceptAll,
}

#[test]
fn the_conv_state_ends_where_the_state_does_or_the_row_is_reported() {
    let stream = stream();
    let conv = ConvCase::random(&ConvConfig::new(8, 4).max_tokens(2), &[2], 0, 0);
    let scan = Case::random(Model::new(1, 1, 1, 1), &[2], 0, 0);
    for (speculative, then, history) in [
        (false, Then::Accept(2), Some(2)),
        (false, Then::Commit(2), Some(2)),
        (false, Then::AcceptAll, Some(2)),
        (true, Then::Accept(1), Some(1)),
        (false, Then::Accept(1), None),
        (false, Then::Commit(0), None),
        (true, Then::AcceptAll, None),
    ] {
        let mut config = conv.cache_config();
        config.replay =
            (!matches!(then, Then::Commit(_))).then(|| ReplayConfig::new(1).max_tokens(2));
        let mut cache: StateCache = conv.upload_pool(&stream, &config).unwrap();
        let mut records = Records::new(&stream, &config, 1, 2, 1, DType::BF16).unwrap();
        let (mut first, mut second) = (
            conv.upload(&stream, 0).unwrap(),
            scan.upload_operands(&stream, Placement::default()).unwrap(),
        );
        let op = first.update(cache.layer_mut(0).unwrap(), Some(2)).unwrap();
        op.speculative(speculative).plan(&stream).unwrap().launch().unwrap();
        let op = match then {
            Then::Commit(_) => second.verify(cache.layer(0).unwrap(), &mut records).unwrap(),
            _ => second
                .replay(cache.layer_mut(0).unwrap())
                .unwrap()
                .accept_all(matches!(then, Then::AcceptAll)),
        };
        op.tokens(2).plan(&stream).unwrap().launch().unwrap();
        if let Then::Accept(count) | Then::Commit(count) = then {
            let [slots, counts] = [0, count].map(|value| vector(&stream, &[value]));
            let a = Tensor::zeros(&stream, DType::F32, &[1, 1]).unwrap();
            let plan = match then {
                Then::Accept(_) => {
                    Accept::new(&mut cache, slots.view(), counts.view()).plan(&stream)
                }
                _ => Commit::new(
                    &mut cache,
                    &records,
                    a.view(),
                    VerifiedRows::new(slots.view()),
                    counts.view(),
                )
                .plan(&stream),
            };
            plan.unwrap().launch().unwrap();
        }
        let Some(tokens) = history else {
            assert_eq!(faults(&stream), [(0, Fault::ConvOutOfStep)], "{then:?}");
            if matches!(then, Then::AcceptAll) {
                // The refusal left the cursor free to move, so the step leaves tokens pending.
                for expected in [&[][..], &[(0, Fault::NotAccepted)]] {
                    let op = second.replay(cache.layer_mut(0).unwrap()).unwrap();
                    op.tokens(2).plan(&stream).unwrap().launch().unwrap();
                    assert_eq!(faults(&stream), expected);
                }
            }
            continue;
        };
        let stored = download_pool(&stream, &cache, 0).unwrap();
        assert_eq!(stored.bytes[..48], conv.pool_after([(0, tokens, 0)]).bytes[..48], "{then:?}");
    }
}
