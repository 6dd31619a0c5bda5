//! RMSNorm and SiLU-mul.

use ferromamba::fp8::{QuantFp8, Scaling};
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::fp8::{Producer, QuantizeCase};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::norm::RmsNorm;
use ferromamba::{DType, Stream, Tensor, Tier};
use proptest::prelude::*;
use proptest::sample::select;

use super::{LAYOUTS, groups, inputs, normal};
use crate::support::{TIERS, assert_invalid, cases, seeded_stream, stream};

fn rms_norm(random: &mut Random, dtype: DType, shape: [usize; 2], has_residual: bool) -> Producer {
    Producer::RmsNorm {
        weight: random.normal(dtype, &shape[1..], 1.0, 0.2),
        epsilon: 1e-6,
        residual: has_residual.then(|| random.normal(dtype, &shape, 0.0, 1.0)),
    }
}

/// A case's norm without quantisation, and its new residual.
fn unquantized(
    stream: &Stream,
    case: &QuantizeCase,
    tier: Tier,
) -> (HostTensor, Option<HostTensor>) {
    let Producer::RmsNorm { weight, epsilon, residual } = &case.producer else {
        panic!("not a norm")
    };
    let [x, weight, mut out] =
        [&case.x, weight, &case.x].map(|tensor| tensor.upload(stream).unwrap());
    let mut residual = residual.as_ref().map(|residual| residual.upload(stream).unwrap());
    let mut op = RmsNorm::new(x.view(), weight.view(), *epsilon).tier(tier);
    if let Some(residual) = &mut residual {
        op = op.residual(residual.view_mut());
    }
    op.plan(out.view_mut(), stream).unwrap().launch().unwrap();
    let download = |tensor: &Tensor| HostTensor::download(stream, tensor.view()).unwrap();
    (download(&out), residual.as_ref().map(download))
}

#[test]
fn a_norm_worked_by_hand() {
    // h alternates 1 and 7, so its mean square is 25, and with ε = 39 it is divided by 8.
    let alternating = |even: f32, odd: f32, shape: &[usize]| {
        HostTensor::from_fn(DType::BF16, shape, |i| [even, odd][i % 2])
    };
    let residual = Some(alternating(-1.0, 3.0, &[1, 8]));
    let producer =
        Producer::RmsNorm { weight: alternating(2.0, -4.0, &[8]), epsilon: 39.0, residual };
    let case = QuantizeCase::new(groups(8), producer, alternating(2.0, 4.0, &[1, 8]));
    for tier in TIERS {
        let expected = (alternating(0.25, -3.5, &[1, 8]), Some(alternating(1.0, 7.0, &[1, 8])));
        assert_eq!(unquantized(&stream(), &case, tier), expected);
    }
}

#[test]
fn a_rows_norm_does_not_depend_on_the_batch() {
    let rows = if cfg!(feature = "gpu") { 600 } else { 20 };
    let producer = rms_norm(&mut Random::new(1), DType::F16, [rows, 4096], false);
    let all = QuantizeCase::new(groups(128), producer, normal(&[rows, 4096]).cast(DType::F16));
    let few = QuantizeCase { x: all.x.rows(0..4), ..all.clone() };
    for tier in TIERS {
        assert_eq!(
            unquantized(&stream(), &all, tier).0.rows(0..4),
            unquantized(&stream(), &few, tier).0
        );
    }
}

#[test]
fn bad_fused_calls_are_refused() {
    let run = |quant, producer, shape: [usize; 2]| {
        QuantizeCase::new(quant, producer, normal(&shape)).run(&stream(), 0, None)
    };
    let norm = |weight, epsilon, residual| Producer::RmsNorm { weight, epsilon, residual };
    assert_invalid(run(groups(8), Producer::SiluMul, [2, 17]), "x", "even number");
    assert_invalid(
        run(QuantFp8::new(Scaling::PerTensor), Producer::SiluMul, [2, 16]),
        "scaling",
        "when fused",
    );
    assert_invalid(run(groups(8), norm(normal(&[7]), 1e-6, None), [2, 8]), "weight", "[8]");
    assert_invalid(
        run(groups(8), norm(normal(&[8]).cast(DType::F16), 1e-6, None), [2, 8]),
        "weight",
        "F16",
    );
    assert_invalid(run(groups(8), norm(normal(&[8]), -1.0, None), [2, 8]), "epsilon", "-1");
    assert_invalid(
        run(groups(8), norm(normal(&[8]), 1e-6, Some(normal(&[1, 8]))), [2, 8]),
        "residual",
        "[2, 8]",
    );
}

#[test]
fn the_checker_sees_a_wrong_code_or_scale() {
    let case = QuantizeCase::new(groups(128), Producer::SiluMul, normal(&[2, 512]));
    let right = case.run(&stream(), 0, None).unwrap();
    case.verify(&right).unwrap();
    let (mut wrong_code, mut wrong_scale) = (right.clone(), right.clone());
    wrong_code.0.codes.bytes[9] ^= 2;
    wrong_scale.0.scales.set(1, right.0.scales.get(1) * 1.01);
    assert!(case.verify(&wrong_code).is_err() && case.verify(&wrong_scale).is_err());
}

proptest! {
    #![proptest_config(cases(60))]

    #[test]
    fn producers_are_within_tolerance(
        input in inputs(),
        (is_norm, has_residual, has_bound, mode) in (any::<bool>(), any::<bool>(), any::<bool>(), 0..3usize),
        (layout, seed) in (select(&LAYOUTS), any::<u64>()),
    ) {
        // The tolerance is statistical, so it needs long rows; vLLM's has whole groups too.
        let (mut random, group) = (Random::new(seed), [64, 128][input.group % 2]);
        let [rows, columns] = [input.shape[0], (input.shape[1] + 1024).next_multiple_of(group)];
        let (producer, width) = match is_norm {
            true => (rms_norm(&mut random, input.dtype, [rows, columns], has_residual), columns),
            false => (Producer::SiluMul, 2 * columns),
        };
        let quants = [QuantFp8::new(Scaling::Static), QuantFp8::new(Scaling::PerToken), groups(group).scale_layout(layout)];
        let case = QuantizeCase {
            scale: (mode == 0).then_some(0.021),
            scale_ub: (mode > 0 && has_bound).then_some(if is_norm { 2.3 } else { 0.0041 }),
            ..QuantizeCase::new(quants[mode].token_padding(3), producer, random.normal(input.dtype, &[rows, width], 0.0, 1.0))
        };
        let outcome = case.run(&seeded_stream(seed), input.margin, Some(input.tier))?;
        case.verify(&outcome).map_err(|error| TestCaseError::fail(error.to_string()))?;
    }

    #[test]
    fn the_norm_is_right_and_fusing_it_changes_no_bit(
        input in inputs(),
        (has_residual, ue8m0, seed) in (any::<bool>(), any::<bool>(), any::<u64>()),
    ) {
        let (stream, mut random) = (seeded_stream(seed), Random::new(seed));
        let producer = rms_norm(&mut random, input.dtype, input.shape, has_residual);
        let x = random.normal(input.dtype, &input.shape, 0.0, 2.0);
        let case = QuantizeCase::new(groups(input.group).ue8m0(ue8m0), producer, x);
        let (out, residual) = unquantized(&stream, &case, input.tier);

        let (expected, expected_residual) = case.values();
        prop_assert_eq!(&residual, &expected_residual);
        let mut comparison = Comparison::default();
        for (row, (out, expected)) in out.to_f32().chunks(input.shape[1]).zip(expected.chunks(input.shape[1])).enumerate() {
            comparison.add(&[("row", row)], out.iter().copied().zip(expected.iter().copied()));
        }
        comparison.check("out", Bound { whole: 1e-3, slice: 1e-2 }, None).unwrap();

        let (fused, fused_residual) = case.run(&stream, input.margin, Some(input.tier))?;
        fused.verify_exact(&case.quantize_on_cpu(&out.to_f32())?).unwrap();
        prop_assert_eq!(fused_residual, residual);
    }
}
