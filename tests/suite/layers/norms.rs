//! The gated norm, the f32 residual, and the two ends of a language model.

use ferromamba::fp8::{QuantFp8, Quantize, Scaling};
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::fp8::HostQuantized;
use ferromamba::harness::gated_norm::NormCase;
use ferromamba::harness::{HostTensor, Random};
use ferromamba::norm::{Gate, RmsNorm};
use ferromamba::tokens::{Argmax, PickRows};
use ferromamba::{DType, Error, Fault, Tensor, Tier};

use crate::support::{TIERS, assert_invalid, faults, stream, vector};

/// Holds three rows to the reference, and the fused quantisers to the bits of the separate ones.
fn assert_right_and_fusable(case: &NormCase, tier: Tier, scalings: &[Scaling]) {
    let stream = stream();
    let scale = Tensor::from_slice(&stream, &[1], &[0.02f32]).unwrap();
    let (dtype, columns) = (case.x.dtype, case.x.shape[1]);
    let (call, mut out) = (
        case.upload(&stream).unwrap(),
        HostTensor::poisoned(dtype, &[3, columns]).upload(&stream).unwrap(),
    );
    call.op().tier(tier).plan(out.view_mut(), &stream).unwrap().launch().unwrap();
    case.verify(&HostTensor::download(&stream, out.view()).unwrap(), 1).unwrap();
    for &scaling in scalings {
        let quant = QuantFp8::new(scaling);
        let [fused, apart] = [true, false].map(|is_fused| {
            let mut codes = quant.allocate(&stream, [3, columns]).unwrap();
            let op = if is_fused {
                Quantize::gated_norm(quant, call.op().tier(tier), codes.view_mut())
            } else {
                Quantize::new(quant, out.view(), codes.view_mut())
            };
            if scaling == Scaling::Static { op.scale(scale.view()) } else { op }
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
            HostQuantized::download(&stream, codes.view()).unwrap()
        });
        fused.verify_exact(&apart).unwrap_or_else(|error| panic!("{tier:?}, {scaling:?}: {error}"));
    }
}

#[test]
fn a_gate_after_the_norm_is_right_with_one_weight_for_all_heads() {
    for (tier, dtype, gate, heads, headdim) in [
        (Tier::Tuned, DType::BF16, Gate::Silu, 3, 128),
        (Tier::Tuned, DType::F16, Gate::Sigmoid, 97, 128),
        (Tier::General, DType::BF16, Gate::Silu, 3, 128),
        (Tier::General, DType::BF16, Gate::Sigmoid, 3, 37),
    ] {
        let case = NormCase::random(dtype, [3, heads * headdim], headdim, 0);
        // Values so small that epsilon matters, as the delta rule's outputs are.
        let x = HostTensor::from_fn(dtype, &case.x.shape, |i| case.x.get(i) / 256.0);
        let case =
            NormCase { x, weight: case.weight.rows(0..headdim), gate_last: Some(gate), ..case };
        assert_right_and_fusable(&case, tier, &[Scaling::PerGroup(128), Scaling::PerToken]);

        let stream = stream();
        let plan = |case: NormCase| case.upload(&stream).unwrap().plan(&stream).map(drop);
        assert_invalid(
            plan(NormCase { group_size: 1, ..case.clone() }),
            "group_size",
            "the weight's",
        );
        assert_invalid(
            plan(NormCase { group_size: 5, weight: case.weight.rows(0..5), ..case }),
            "weight",
            "divide",
        );
    }
}

#[test]
fn the_gated_norm_is_right_and_fusing_the_quantiser_changes_no_bit() {
    for (tier, dtype, columns, group, scalings) in [
        (Tier::Tuned, DType::BF16, 2560, 1280, &[Scaling::PerGroup(128), Scaling::Static][..]),
        (Tier::Tuned, DType::F16, 1096, 1096, &[Scaling::PerGroup(128), Scaling::PerToken]),
        (Tier::Tuned, DType::BF16, 72, 24, &[Scaling::Static]),
        (
            Tier::General,
            DType::BF16,
            777,
            37,
            &[Scaling::PerGroup(128), Scaling::PerToken, Scaling::Static],
        ),
        (Tier::General, DType::F32, 9, 1, &[Scaling::PerGroup(4)]),
    ] {
        assert_right_and_fusable(&NormCase::random(dtype, [3, columns], group, 0), tier, scalings);
    }
}

#[test]
fn a_group_size_must_divide_the_row() {
    let stream = stream();
    for size in [0, 5, 24] {
        assert_invalid(
            NormCase::random(DType::BF16, [1, 12], size, 0).upload(&stream).unwrap().plan(&stream),
            "group_size",
            "12 columns",
        );
    }
}

#[test]
fn an_f32_residual_is_never_rounded() {
    let (stream, mut random, shape) = (stream(), Random::new(0), [3, 1048]);
    let (x, before) =
        (random.normal(DType::BF16, &shape, 0.0, 1.0), random.normal(DType::F32, &shape, 0.0, 9.0));
    let sums = HostTensor::from_fn(DType::F32, &shape, |i| x.get(i) + before.get(i));
    let rms = |row: usize| {
        (sums.rows(row..row + 1).to_f32().iter().map(|h| h * h).sum::<f32>() / 1048.0).sqrt()
    };
    let rms = [0, 1, 2].map(rms);
    let expected = HostTensor::from_fn(DType::F32, &shape, |i| 2.0 * sums.get(i) / rms[i / 1048]);
    for tier in TIERS {
        let [x, mut out, mut residual, weight] =
            [&x, &x, &before, &HostTensor::from_fn(DType::BF16, &shape[1..], |_| 2.0)]
                .map(|all| all.upload(&stream).unwrap());
        RmsNorm::new(x.view(), weight.view(), 0.0)
            .residual(residual.view_mut())
            .tier(tier)
            .plan(out.view_mut(), &stream)
            .unwrap()
            .launch()
            .unwrap();
        assert_eq!(HostTensor::download(&stream, residual.view()).unwrap(), sums);
        Comparison::by_row(&HostTensor::download(&stream, out.view()).unwrap(), &expected)
            .check("out", Bound::SSM, None)
            .unwrap();
    }
}

#[test]
fn rows_are_picked_and_a_bad_index_gives_zeros() {
    let stream = stream();
    let table = Random::new(0).normal(DType::BF16, &[3, 1100], 0.0, 1.0);
    let (uploaded, indices) = (table.upload(&stream).unwrap(), vector(&stream, &[2, -1, 3, 0]));
    let mut out = HostTensor::poisoned(DType::F32, &[4, 1100]).upload(&stream).unwrap();
    PickRows::new(uploaded.view(), indices.view(), out.view_mut())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    assert!(matches!(
        stream.synchronize(),
        Err(Error::SkippedRow { row: 2, fault: Fault::IndexOutOfRange, .. })
    ));
    let zeros = HostTensor::from_fn(DType::BF16, &[2, 1100], |_| 0.0);
    assert_eq!(
        HostTensor::download(&stream, out.view()).unwrap(),
        HostTensor::stack(&[table.rows(2..3), zeros, table.rows(0..1)]).cast(DType::F32)
    );
}

#[test]
fn argmax_gives_the_first_of_the_largest_if_that_is_finite() {
    const COLUMNS: usize = 9001;
    let stream = stream();
    let rows: [(f32, &[(usize, f32)]); 7] = [
        (-3.0, &[(9000, -2.0)]),
        (1.0, &[(8200, 5.0), (1030, 5.0), (2050, 5.0)]),
        (f32::NEG_INFINITY, &[]),
        (-1.0, &[(7, -0.0), (9, 0.0)]),
        (1.0, &[(40, f32::NAN)]),
        (1.0, &[(3, f32::INFINITY)]),
        (f32::NEG_INFINITY, &[(3, -9.0)]),
    ];
    let value = |i: usize| {
        rows[i / COLUMNS]
            .1
            .iter()
            .find(|entry| entry.0 == i % COLUMNS)
            .map_or(rows[i / COLUMNS].0, |entry| entry.1)
    };
    let (logits, mut out) = (
        HostTensor::from_fn(DType::BF16, &[7, COLUMNS], value).upload(&stream).unwrap(),
        vector(&stream, &[-2; 7]),
    );
    Argmax::new(logits.view(), out.view_mut()).plan(&stream).unwrap().launch().unwrap();
    assert_eq!(faults(&stream), [2, 4, 5].map(|row| (row, ferromamba::Fault::NotFinite)));
    assert_eq!(out.view().to_vec::<i32>(&stream).unwrap(), [9000, 1030, -1, 7, -1, -1, 3]);
}
