//! Values at the edge of what a type can hold.

use ferromamba::cache::{Gather, Scatter, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::norm::GatedNorm;
use ferromamba::ssd::{Batch, Decode, Inputs, Materialize, Prefill};
use ferromamba::{DType, Fault, Tensor, f16};

use super::rig::Rig;
use super::{SMALL, config, vector, with_ring};
use crate::support::{TIERS, faults, stream};

const OVERFLOW: [(usize, Fault); 1] = [(1, Fault::StateOverflow)];

/// Two rows of a token each, of which the second takes one element of its state to a million.
fn overflowing() -> Case {
    let mut case = Case {
        state_indices: vec![1, 0],
        dt_limit: [1.0; 2],
        ..Case::random(SMALL, &[1, 1], 0, 0)
    };
    case.x.set(64 + 61, 1000.0);
    case.b.set(128 + 77, -1000.0);
    Case { pool: case.pool.cast(DType::F16), ..case }
}

#[test]
fn every_op_that_stores_f16_reports_a_state_that_overflows() {
    let (stream, case) = (stream(), overflowing());
    let mut operands = case.upload_operands(&stream, Placement::default()).unwrap();
    let (slots, a) =
        (vector(&stream, &[1, 0]), Tensor::from_slice(&stream, &[1, 1], &[-1e-3f32]).unwrap());
    for tier in TIERS {
        let new = |config| StateCache::new(&stream, &config).unwrap();
        let mut plain = new(config(SMALL, 1, 2, DType::F16));
        operands
            .prefill(plain.layer_mut(0).unwrap())
            .unwrap()
            .tier(tier)
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!(faults(&stream), OVERFLOW);
        plain = new(config(SMALL, 1, 2, DType::F16));
        operands
            .decode(plain.layer_mut(0).unwrap())
            .unwrap()
            .tier(tier)
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!(faults(&stream), OVERFLOW);

        for flushes in [false, true] {
            let mut ring = new(with_ring(SMALL, 2, DType::F16, [1, 1]));
            for expected in [&[][..], &OVERFLOW].into_iter().take(1 + usize::from(flushes)) {
                let op = operands.replay(ring.layer_mut(0).unwrap()).unwrap().accept_all(true);
                op.tier(tier).plan(&stream).unwrap().launch().unwrap();
                assert_eq!(faults(&stream), expected);
            }
            Materialize::new(&mut ring, a.view(), slots.view())
                .tier(tier)
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
            assert_eq!(faults(&stream), OVERFLOW);
        }
    }
}

#[test]
fn so_do_the_copies_from_65_520_on() {
    let stream = stream();
    let values =
        HostTensor::from_fn(DType::F32, &[2, 1, 64, 128], |i| [65_519.0, -65_520.0][i / 8192]);
    let (wide, slots) = (values.upload(&stream).unwrap(), vector(&stream, &[0, 1]));
    let mut narrow = values.cast(DType::F16).upload(&stream).unwrap();
    for dtype in [DType::F16, DType::F32] {
        let mut cache = StateCache::new(&stream, &config(SMALL, 1, 2, dtype)).unwrap();
        Scatter::new(wide.view(), slots.view(), cache.layer_mut(0).unwrap())
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        if dtype == DType::F32 {
            assert_eq!(faults(&stream), []);
            Gather::new(cache.layer(0).unwrap(), slots.view(), narrow.view_mut())
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
        }
        assert_eq!(faults(&stream), OVERFLOW);
    }
}

#[test]
fn an_e4m3_nan_code_makes_its_row_nan_and_no_other() {
    for (tier, code, column) in
        TIERS.into_iter().flat_map(|tier| [(tier, 0x7f, 0), (tier, 0xff, 127)])
    {
        let mut rig =
            Rig::new(stream(), SMALL, &with_ring(SMALL, 1, DType::F8E4M3, [1, 1]), Some(tier));
        let mut stored = Stored::download(&rig.stream, rig.cache.layer(0).unwrap()).unwrap();
        stored.states.bytes[37 * 128 + column] = code;
        stored.write_to(&rig.stream, rig.cache.layer_mut(0).unwrap()).unwrap();
        let mut operands =
            rig.case(0, &[(0, 1)]).upload_operands(&rig.stream, Placement::default()).unwrap();
        // The second step flushes, and the third reads what that stored.
        for _ in 0..3 {
            let op = operands.replay(rig.cache.layer_mut(0).unwrap()).unwrap().accept_all(true);
            op.tier(tier).plan(&rig.stream).unwrap().launch().unwrap();
            let out = operands.out(&rig.stream).unwrap();
            assert!((0..64).all(|row| out.get(row).is_nan() == (row == 37)), "{tier:?}");
        }
    }
}

#[test]
fn an_f32_out_carries_what_f16_cannot_to_the_gated_norm() {
    let stream = stream();
    let halves = |shape: &[usize], of: fn(usize) -> f32| {
        HostTensor::from_fn(DType::F16, shape, of).upload(&stream).unwrap()
    };
    let (x, b, c) = (
        halves(&[1, 1, 2], |i| [32.0, 8.0][i]),
        halves(&[1, 1, 128], |_| 32.0),
        halves(&[1, 1, 128], |_| 1.0),
    );
    let (dt, a, z, weight) = (
        halves(&[1, 1], |_| 1.0),
        halves(&[1], |_| -1.0),
        halves(&[1, 2], |_| 1.0),
        halves(&[2], |_| 1.0),
    );
    let inputs = Inputs { x: x.view(), dt: dt.view(), a: a.view(), b: b.view(), c: c.view() };
    let (bounds, slots) = (vector(&stream, &[0, 1]), vector(&stream, &[0]));
    for is_prefill in [false, true] {
        let mut cache =
            StateCache::new(&stream, &ferromamba::cache::CacheConfig::new(1, 1, [1, 2, 128]))
                .unwrap();
        let mut y = Tensor::zeros(&stream, DType::F32, &[1, 2]).unwrap();
        let (layer, out) =
            (cache.layer_mut(0).unwrap(), y.view_mut().unflatten(1, &[1, 2]).unwrap());
        let batch = Batch { cu_seqlens: bounds.view(), state_indices: slots.view() };
        let plan = match is_prefill {
            true => Prefill::new(inputs, batch, layer, out).dt_softplus(false).plan(&stream),
            false => Decode::new(inputs, slots.view(), layer, out).dt_softplus(false).plan(&stream),
        };
        plan.unwrap().launch().unwrap();
        assert_eq!(y.view().to_vec::<f32>(&stream).unwrap(), [131_072.0, 32_768.0]);
        let mut normed = halves(&[1, 2], |_| 0.0);
        GatedNorm::new(y.view(), z.view(), weight.view(), 1e-5)
            .plan(normed.view_mut(), &stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!(
            normed.view().to_vec::<f16>(&stream).unwrap(),
            [1.372, 0.343].map(f16::from_f32)
        );
    }
}
