//! Offsets past 32 bits, and real sizes.

use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::ssd::{Batch, Inputs, Prefill};
use ferromamba::{DType, Stream, Tensor};

use super::{SMALL, run};
use crate::support::{TIERS, device, sm, stream, vector};

/// Checks that tokens `row_stride` elements apart give the bits that compact ones do. An empty
/// sequence follows them.
fn assert_stride_is_harmless(tokens: usize, row_stride: usize) {
    let stream = stream();
    let case = Case {
        d: None,
        dt_bias: None,
        has_initial_states: None,
        pool: HostTensor::from_fn(DType::F32, &[2, 2, 64, 128], |_| 0.0),
        ..Case::random(SMALL, &[tokens, 0], 0, 0)
    };
    let mut wide = Tensor::zeros(&stream, DType::BF16, &[tokens, row_stride]).unwrap();
    let packed = HostTensor::side_by_side(&[&case.x, &case.b, &case.c, &case.dt], 0, 0);
    packed.write_to(&stream, wide.view_mut().narrow(1, 0..386).unwrap()).unwrap();
    let mut wide_out = Tensor::zeros(&stream, DType::BF16, &[tokens, row_stride]).unwrap();

    let columns = |range, extents: &[usize]| {
        wide.view().narrow(1, range).unwrap().unflatten(1, extents).unwrap()
    };
    let a = case.a.upload(&stream).unwrap();
    let (x, dt) = (columns(0..128, &[2, 64]), columns(384..386, &[2]));
    let inputs = Inputs {
        x,
        dt,
        a: a.view(),
        b: columns(128..256, &[1, 128]),
        c: columns(256..384, &[1, 128]),
    };
    let (bounds, slots) = (vector(&stream, &case.cu_seqlens), vector(&stream, &case.state_indices));
    let batch = Batch { cu_seqlens: bounds.view(), state_indices: slots.view() };
    for tier in TIERS {
        let mut cache = StateCache::new(&stream, &CacheConfig::new(1, 2, [2, 64, 128])).unwrap();
        let mut out =
            wide_out.view_mut().narrow(1, 0..128).unwrap().unflatten(1, &[2, 64]).unwrap();
        let op = Prefill::new(inputs, batch, cache.layer_mut(0).unwrap(), out.reborrow());
        op.dt_softplus(true).tier(tier).plan(&stream).unwrap().launch().unwrap();
        let compact = run(&case, tier);
        case.verify(&compact).unwrap();
        assert_eq!(HostTensor::download(&stream, out.view()).unwrap(), compact.out);
        assert_eq!(
            HostTensor::download(&stream, cache.layer(0).unwrap().states()).unwrap(),
            compact.pool
        );
    }
}

#[test]
fn a_few_tokens_gigabytes_apart() {
    assert_stride_is_harmless(70, 1 << 25);
}

#[test]
fn nothing_before_the_first_token_is_touched() {
    // The tuned kernel's maps start 64 tokens early: here 64 GiB, where nothing is allocated.
    assert_stride_is_harmless(2, 1 << 29);
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "gigabytes: needs a GPU")]
fn many_tokens_past_two_billion_elements() {
    assert_stride_is_harmless(65_600, 32_768);
}

#[test]
fn slots_past_four_gigabytes() {
    let stream = stream();
    let compact = Case {
        state_indices: vec![1, 2],
        snapshots: Some(vec![vec![], vec![(3, 3)]]),
        ..Case::random(SMALL, &[70, 5], 2, 0)
    };
    let far = [0, 2048, 4096, 4097];
    let spread = Case {
        state_indices: vec![2048, 4096],
        snapshots: Some(vec![vec![], vec![(3, 4097)]]),
        ..compact.clone()
    };
    let mut call = spread.upload(&stream, Placement::default()).unwrap();
    let config = CacheConfig::new(1, 4098, [2, 64, 128]).slot_stride_bytes(4 << 20);
    call.cache = StateCache::new(&stream, &config).unwrap();

    for tier in TIERS {
        for (slot, index) in far.into_iter().enumerate() {
            let state = call.cache.layer_mut(0).unwrap().states().select(0, index).unwrap();
            compact.pool.rows(slot..slot + 1).write_to(&stream, state).unwrap();
        }
        call.op().unwrap().tier(tier).plan(&stream).unwrap().launch().unwrap();
        let expected = run(&compact, tier).pool;
        for (slot, index) in far.into_iter().enumerate() {
            let state = call.cache.layer(0).unwrap().states().select(0, index).unwrap();
            assert!(
                HostTensor::download(&stream, state).unwrap().bytes == expected.row(slot),
                "slot {index}"
            );
        }
    }
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "too slow for the emulator")]
fn real_models_on_a_ragged_batch() {
    let lengths: Vec<_> = (0..12).map(|i| 17 + 389 * i % 499).collect();
    for model in [
        Model::new(128, 64, 128, 8),
        Model::new(80, 64, 128, 1),
        Model::new(24, 64, 128, 8),
        Model::new(24, 128, 256, 1),
    ] {
        let case = Case::random(model, &lengths, 1, 0);
        case.verify(&case.run(&stream(), Placement::default(), None).unwrap()).unwrap();
    }
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "too slow for the emulator")]
fn a_long_prompt_takes_no_workspace_and_on_hopper_one_launch() {
    let device = device(0);
    let stream = Stream::new(&device).unwrap();
    let case = Case::random(Model::new(16, 64, 128, 1), &[32_768], 0, 0);
    let mut call = case.upload(&stream, Placement::default()).unwrap();
    let before = device.allocated_bytes();
    let plan = call.op().unwrap().plan(&stream).unwrap();
    plan.launch().unwrap();
    // With no clusters, the initial state is first put where no part overwrites it.
    let launches = if sm() == 90 { 1 } else { 2 };
    assert_eq!((plan.kernels().count(), device.allocated_bytes()), (launches, before));
    case.verify(&call.outcome(&stream).unwrap()).unwrap();
}
