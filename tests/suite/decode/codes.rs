//! 8-bit states: the two conversions, and prefill straight from and to them.

use ferromamba::cache::{DequantizeStates, Gather, QuantizeStates, StateCache};
use ferromamba::harness::fp8::verify_exact;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Error, Fault, Stream, Tensor};

use super::rig::Rig;
use super::{ODD, SMALL, TUNED, config, vector, with_ring};
use crate::support::{TIERS, assert_invalid, stream};

const CODED: [DType; 2] = [DType::I8, DType::F8E4M3];

fn shape(model: Model, rows: usize) -> [usize; 4] {
    [rows, model.heads, model.headdim, model.dstate]
}

/// Quantises states into a new cache's first slots.
fn quantized(stream: &Stream, model: Model, dtype: DType, states: &HostTensor) -> Stored {
    let mut cache = StateCache::new(stream, &config(model, 1, states.shape[0], dtype)).unwrap();
    let (slots, states) = (
        vector(stream, &Vec::from_iter(0..states.shape[0] as i32)),
        states.upload(stream).unwrap(),
    );
    QuantizeStates::new(states.view(), slots.view(), cache.layer_mut(0).unwrap())
        .plan(stream)
        .unwrap()
        .launch()
        .unwrap();
    Stored::download(stream, cache.layer(0).unwrap()).unwrap()
}

#[test]
fn quantize_is_exact_on_zero_tiny_huge_and_tied_rows() {
    for (dtype, model, input) in CODED.into_iter().flat_map(|dtype| {
        [(dtype, SMALL, DType::F32), (dtype, SMALL, DType::BF16), (dtype, ODD, DType::F32)]
    }) {
        let (normal, dstate) =
            (Random::new(0).normal(DType::F32, &shape(model, 2), 0.0, 1.0), model.dstate);
        let states =
            HostTensor::from_fn(input, &normal.shape, |i| match (i / dstate, i % dstate) {
                (0, _) => 0.0,
                (1, _) => normal.get(i) * 1e-38,
                (2, _) => normal.get(i) * 1e37,
                (3, 0) => {
                    if dtype == DType::I8 {
                        -127.0
                    } else {
                        448.0
                    }
                }
                (3, column) => column as f32 - 0.5,
                _ => normal.get(i),
            });
        let result = quantized(&stream(), model, dtype, &states);
        assert_eq!(result, Stored::round(&states, dtype));
        let scales = result.scales.unwrap();
        assert_eq!([scales.get(0), scales.get(3)], [1.0, 1.0]);
        if dtype == DType::I8 {
            assert!(
                result.states.values(3 * dstate..3 * dstate + 5).eq([-127.0, 0.0, 2.0, 2.0, 4.0])
            );
        }
    }
}

#[test]
fn sources_flags_and_padding_pick_the_rows() {
    let stream = stream();
    for (dtype, model) in CODED.into_iter().flat_map(|dtype| [(dtype, SMALL), (dtype, ODD)]) {
        let mut cache = StateCache::new(&stream, &config(model, 1, 4, dtype).null_slot(0)).unwrap();
        let before =
            Stored::round(&Random::new(1).normal(DType::F32, &shape(model, 4), 0.0, 1.0), dtype);
        before.write_to(&stream, cache.layer_mut(0).unwrap()).unwrap();
        let states = Random::new(2).normal(DType::F16, &shape(model, 2), 0.0, 1.0);
        let (dense, slots, sources) = (
            states.upload(&stream).unwrap(),
            vector(&stream, &[3, 0, -1, 2, 1]),
            vector(&stream, &[1, -1, 7, 2, 0]),
        );
        let op = QuantizeStates::new(dense.view(), slots.view(), cache.layer_mut(0).unwrap());
        op.source_indices(sources.view()).plan(&stream).unwrap().launch().unwrap();
        assert!(matches!(
            stream.synchronize(),
            Err(Error::SkippedRow { row: 3, fault: Fault::IndexOutOfRange, .. })
        ));
        let (after, rounded) = (
            Stored::download(&stream, cache.layer(0).unwrap()).unwrap(),
            Stored::round(&states, dtype),
        );
        assert_eq!(
            [0, 1, 2, 3].map(|slot| after.slot(slot)),
            [before.slot(0), rounded.slot(0), before.slot(2), rounded.slot(1)]
        );

        let mut out = HostTensor::poisoned(DType::F32, &shape(model, 5)).upload(&stream).unwrap();
        let flags = Tensor::from_slice(&stream, &[5], &[1u8, 1, 1, 0, 1]).unwrap();
        let op = DequantizeStates::new(cache.layer(0).unwrap(), slots.view(), out.view_mut());
        op.has_initial_states(flags.view()).plan(&stream).unwrap().launch().unwrap();
        let out = HostTensor::download(&stream, out.view()).unwrap();
        assert_eq!([out.rows(0..1), out.rows(4..5)], [3, 1].map(|slot| after.slot(slot).values()));
        assert!(out.rows(1..4).bytes.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn each_conversion_refuses_the_others_state_types() {
    let stream = stream();
    let (mut dense, slots) =
        (Tensor::zeros(&stream, DType::F32, &shape(ODD, 1)).unwrap(), vector(&stream, &[0]));
    let [mut floats, codes] = [DType::BF16, DType::I8]
        .map(|dtype| StateCache::new(&stream, &config(ODD, 1, 1, dtype)).unwrap());
    assert_invalid(
        QuantizeStates::new(dense.view(), slots.view(), floats.layer_mut(0).unwrap()).plan(&stream),
        "layer",
        "BF16",
    );
    assert_invalid(
        DequantizeStates::new(floats.layer(0).unwrap(), slots.view(), dense.view_mut())
            .plan(&stream),
        "layer",
        "BF16",
    );
    assert_invalid(
        Gather::new(codes.layer(0).unwrap(), slots.view(), dense.view_mut()).plan(&stream),
        "layer",
        "DequantizeStates",
    );
    assert_invalid(StateCache::new(&stream, &config(ODD, 1, 1, DType::U8)), "dtype", "U8");
}

#[test]
fn prefill_gives_the_bits_of_dequantize_scan_quantize() {
    let stream = stream();
    for (dtype, tier) in CODED.into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier))) {
        let mut case = Case {
            state_indices: vec![0, 1],
            snapshots: Some(vec![vec![(20, 2)], vec![]]),
            ..Case::random(TUNED, &[70, 3], 1, 0)
        };
        let stored = Stored::round(&case.pool, dtype);
        case.pool = stored.values();
        let in_f32 = case.run(&stream, Placement::default(), Some(tier)).unwrap();

        let mut cache = StateCache::new(&stream, &case.cache_config().dtype(dtype)).unwrap();
        stored.write_to(&stream, cache.layer_mut(0).unwrap()).unwrap();
        let mut operands = case.upload_operands(&stream, Placement::default()).unwrap();
        operands
            .prefill(cache.layer_mut(0).unwrap())
            .unwrap()
            .tier(tier)
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!(operands.out(&stream).unwrap(), in_f32.out);
        assert_eq!(
            Stored::download(&stream, cache.layer(0).unwrap()).unwrap(),
            quantized(&stream, TUNED, dtype, &in_f32.pool)
        );
    }
}

/// Asserts that row 5 of `harmed` has nothing finite, and that the others are those of `clean`.
#[track_caller]
fn assert_only_row_5(harmed: &HostTensor, clean: &HostTensor, row_len: usize) {
    let mut mended = harmed.clone();
    for i in 5 * row_len..6 * row_len {
        assert!(!harmed.get(i).is_finite());
        mended.set(i, clean.get(i));
    }
    verify_exact("the other rows", &mended, clean).unwrap();
}

#[test]
fn a_row_with_nan_or_infinity_stays_so_and_harms_no_other() {
    for (dtype, bad) in
        CODED.into_iter().flat_map(|dtype| [(dtype, f32::NAN), (dtype, f32::INFINITY)])
    {
        let clean = Random::new(0).normal(DType::F32, &shape(SMALL, 1), 0.0, 1.0);
        let mut harmed = clean.clone();
        harmed.set(5 * 128 + 77, bad);
        let pools = [&harmed, &clean].map(|states| quantized(&stream(), SMALL, dtype, states));
        assert_only_row_5(&pools[0].values(), &pools[1].values(), 128);

        // And on through a step, a flush and a prefill.
        for tier in TIERS {
            let [harmed, clean] = pools.each_ref().map(|pool| {
                let mut rig =
                    Rig::new(stream(), SMALL, &with_ring(SMALL, 1, dtype, [1, 1]), Some(tier));
                pool.write_to(&rig.stream, rig.cache.layer_mut(0).unwrap()).unwrap();
                let mut operands = rig
                    .case(0, &[(0, 1)])
                    .upload_operands(&rig.stream, Placement::default())
                    .unwrap();
                for _ in 0..3 {
                    let op =
                        operands.replay(rig.cache.layer_mut(0).unwrap()).unwrap().accept_all(true);
                    op.tier(tier).plan(&rig.stream).unwrap().launch().unwrap();
                }
                let out = operands.out(&rig.stream).unwrap();
                operands
                    .prefill(rig.cache.layer_mut(0).unwrap())
                    .unwrap()
                    .tier(tier)
                    .plan(&rig.stream)
                    .unwrap()
                    .launch()
                    .unwrap();
                (out, Stored::download(&rig.stream, rig.cache.layer(0).unwrap()).unwrap().values())
            });
            assert_only_row_5(&harmed.0, &clean.0, 1);
            assert_only_row_5(&harmed.1, &clean.1, 128);
        }
    }
}
