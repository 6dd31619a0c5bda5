//! Steps replayed from a graph, and slots far apart.

use ferromamba::cache::{DequantizeStates, QuantizeStates, StateCache};
use ferromamba::harness::ssd::{Case, Operands, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::harness::{HostTensor, Random};
use ferromamba::ssd::{Accept, Commit, Materialize, Records, VerifiedRows};
use ferromamba::{DType, Stream, Tensor, Tier};

use super::rig::{Rig, tensors_of};
use super::{SMALL, TUNED, config, vector, with_ring};
use crate::support::{TIERS, device, stream};

/// Replays a captured step and its acceptance with new slots and counts, beside a cache that gets
/// the same calls one by one.
fn replay_many(steps: usize) {
    const SLOTS: usize = 6;
    let stream = Stream::new(&device(0)).unwrap();
    let [mut captured, mut direct] = [(); 2].map(|()| {
        Rig::new(stream.clone(), TUNED, &with_ring(TUNED, SLOTS, DType::I8, [5, 3]), None)
    });
    let mut operands =
        captured.case(0, &[(0, 3); 3]).upload_operands(&stream, Placement::default()).unwrap();
    let mut counts = vector(&stream, &[0; 3]);
    let step = |cache: &mut StateCache<'_>, operands: &mut Operands, counts: &Tensor| {
        operands.replay(cache.layer_mut(0)?)?.tokens(3).plan(&stream)?.launch()?;
        Accept::new(cache, operands.state_indices.view().select(1, 0)?, counts.view())
            .plan(&stream)?
            .launch()
    };
    let graph = stream.capture(|| step(&mut captured.cache, &mut operands, &counts)).unwrap();

    let (mut random, held) = (Random::new(0), stream.device().allocated_bytes());
    for index in 0..steps {
        let slots: Vec<_> =
            random.permutation(SLOTS + 1)[..3].iter().map(|slot| slot - 1).collect();
        operands.state_indices.view_mut().copy_from_slice(&stream, &slots).unwrap();
        counts.view_mut().copy_from_slice(&stream, &random.permutation(5)[..3]).unwrap();
        graph.replay().unwrap();
        let out = (index % (steps / 10) == 0).then(|| operands.out(&stream).unwrap());
        step(&mut direct.cache, &mut operands, &counts).unwrap();
        assert!(out.is_none_or(|out| out == operands.out(&stream).unwrap()
            && out.to_f32().iter().all(|value| value.is_finite())));
    }
    assert_eq!(stream.device().allocated_bytes(), held);
    let all: Vec<_> = (0..SLOTS as i32).collect();
    assert!(tensors_of(&captured.export(&all)) == tensors_of(&direct.export(&all)));
}

#[test]
fn a_graph_takes_new_slots_and_counts() {
    replay_many(10);
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "thousands of steps: GPU only")]
fn ten_thousand_replays_need_no_more_memory() {
    replay_many(10_000);
}

#[test]
fn padding_rows_leave_every_other_slots_state_scales_ring_and_cursors() {
    for tier in TIERS {
        let mut rig =
            Rig::new(stream(), SMALL, &with_ring(SMALL, 4, DType::I8, [2, 2]), Some(tier));
        rig.step(&[(0, 2), (1, 2), (2, 2), (3, 2)], true);
        let before = tensors_of(&rig.export(&[0, 1, 3]));
        rig.step(&[(2, 1), (-1, 1), (-1, 1)], false);
        rig.accept(&[[2, 1], [-1, 1], [-1, 1]]);
        rig.materialize(&[[2, 2], [-1, -1]], None);
        assert!(tensors_of(&rig.export(&[0, 1, 3])) == before);
    }
}

/// Takes slots 2048 and 4096 of a cache with 2^20 elements a slot through every op, and gives what
/// they and slot 0 then hold. With `compact`, the same on slots 1 and 2 of a small cache.
fn through_every_op(compact: bool, has_ring: bool, tier: Tier) -> Vec<Stored> {
    let (stream, slots) = (stream(), if compact { [1, 2] } else { [2048, 4096] });
    let dtype = if has_ring { DType::I8 } else { DType::BF16 };
    let count = slots[1] as usize + 1;
    let config = if has_ring {
        with_ring(SMALL, count, dtype, [2, 2])
    } else {
        config(SMALL, 1, count, dtype)
    };
    let mut cache =
        StateCache::new(&stream, &config.slot_stride_bytes(dtype.size_bytes() << 20)).unwrap();
    let case = Case { state_indices: slots.into(), ..Case::random(SMALL, &[2, 2], 0, 0) };
    let mut operands = case.upload_operands(&stream, Placement::default()).unwrap();
    let (indices, a) = (
        vector(&stream, &slots),
        HostTensor { shape: vec![1, 1], ..case.a.clone() }.upload(&stream).unwrap(),
    );
    let mut run = || {
        if has_ring {
            let mut dense = case.pool.upload(&stream)?;
            QuantizeStates::new(dense.view(), indices.view(), cache.layer_mut(0)?)
                .plan(&stream)?
                .launch()?;
            for _ in 0..2 {
                operands
                    .replay(cache.layer_mut(0)?)?
                    .tokens(2)
                    .accept_all(true)
                    .tier(tier)
                    .plan(&stream)?
                    .launch()?;
            }
            Materialize::new(&mut cache, a.view(), indices.view())
                .tier(tier)
                .plan(&stream)?
                .launch()?;
            DequantizeStates::new(cache.layer(0)?, indices.view(), dense.view_mut())
                .plan(&stream)?
                .launch()?;
            return QuantizeStates::new(dense.view(), indices.view(), cache.layer_mut(0)?)
                .plan(&stream)?
                .launch();
        }
        let (mut records, counts) = (
            Records::new(&stream, cache.config(), 2, 2, 1, DType::BF16)?,
            vector(&stream, &[2, 1]),
        );
        operands.decode(cache.layer_mut(0)?)?.tokens(2).tier(tier).plan(&stream)?.launch()?;
        operands
            .verify(cache.layer(0)?, &mut records)?
            .tokens(2)
            .tier(tier)
            .plan(&stream)?
            .launch()?;
        Commit::new(
            &mut cache,
            &records,
            a.view(),
            VerifiedRows::new(indices.view()),
            counts.view(),
        )
        .tier(tier)
        .plan(&stream)?
        .launch()
    };
    run().unwrap();
    let read = |slot: i32| {
        Stored::download_slots(&stream, cache.layer(0).unwrap(), slot as usize..slot as usize + 1)
            .unwrap()
    };
    [0, slots[0], slots[1]].map(read).into()
}

#[test]
fn slots_past_32_bits_of_offset_are_like_any_other() {
    for (has_ring, tier) in
        [false, true].into_iter().flat_map(|has_ring| TIERS.map(|tier| (has_ring, tier)))
    {
        let far = through_every_op(false, has_ring, tier);
        assert_eq!(far, through_every_op(true, has_ring, tier));
        assert!(
            far[0].states.bytes.iter().all(|&byte| byte == 0)
                && far[1] != far[0]
                && far[2] != far[1]
        );
    }
}
