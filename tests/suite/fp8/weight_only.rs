//! Layers that quantise only their weights, and codes that are widened before they are multiplied.

use ferromamba::DType;
use ferromamba::fp8::{Linear, LinearConfig, Scaling, WeightScaling};
use ferromamba::harness::HostTensor;
use ferromamba::harness::fp8::LinearCase;

use super::linear::{variants, verified};
use super::normal;
use crate::support::{assert_invalid, stream, stream_of};

fn config(n: usize, k: usize, dtype: DType) -> LinearConfig {
    LinearConfig::new(n, k).dtype(dtype).weight_only(true)
}

#[test]
fn every_variant_is_right_for_each_type_and_scaling() {
    let stream = stream();
    for (dtype, scaling, [m, n, k]) in [
        (DType::BF16, WeightScaling::Block, [70, 138, 656]),
        (DType::F16, WeightScaling::Block, [9, 200, 1168]),
        (DType::BF16, WeightScaling::PerChannel, [3, 72, 16]),
        (DType::F16, WeightScaling::PerTensor, [33, 24, 144]),
    ] {
        let config = LinearConfig::scaling(config(n, k, dtype), scaling, Scaling::PerGroup(128));
        let case =
            LinearCase { bias: Some(normal(&[n])), ..LinearCase::random(config, m, 0).unwrap() };
        for (name, layer) in variants(&stream, &case.config) {
            assert_eq!(layer.workspace_bytes(m).unwrap(), 0);
            case.verify(&case.run(&stream, &layer, 8).unwrap())
                .unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }
}

#[test]
fn every_code_keeps_its_value_and_a_nan_stays_one() {
    let both = LinearConfig::new(256, 16);
    for config in [both, config(256, 16, DType::BF16), config(256, 16, DType::F16)] {
        let mut case = LinearCase::random(config, 16, 0).unwrap();
        for (i, code) in case.weight.codes.bytes.iter_mut().enumerate() {
            *code = if i / 16 % 16 == i % 16 { (i / 16) as u8 } else { 0 };
        }
        case.weight.scales = HostTensor::new(&[2, 1], &[1f32; 2]);
        let x =
            HostTensor::from_fn(
                case.x.dtype,
                &[16, 16],
                |i| if i / 16 == i % 16 { 7.0 } else { 0.0 },
            );
        let (case, stream) =
            (LinearCase::new(case.config, x, case.weight, None).unwrap(), stream_of(80));
        let expected = case.reference(&Vec::from_iter(0..16)).concat();
        assert_eq!(expected.iter().filter(|y| y.is_nan()).count(), 32);
        for (name, layer) in variants(&stream, &case.config) {
            let found = case.run(&stream, &layer, 0).unwrap().to_f32();
            assert!(
                found.iter().zip(&expected).all(|(a, b)| a == b || a.is_nan() && b.is_nan()),
                "{name}"
            );
        }
    }
}

#[test]
fn in_batch_invariant_mode_a_row_has_the_same_bits_in_any_batch() {
    let all =
        LinearCase::random(config(136, 400, DType::BF16).batch_invariant(true), 70, 0).unwrap();
    let one =
        LinearCase::new(all.config.clone(), all.x.rows(0..1), all.weight.clone(), None).unwrap();
    assert_eq!(verified(&stream(), &one), verified(&stream(), &all).rows(0..1));
}

#[test]
fn settings_for_quantised_activations_are_refused() {
    let (stream, good) = (stream(), || config(16, 128, DType::BF16));
    let new = |config| Linear::new(stream.device(), config);
    assert_invalid(new(good().ue8m0(true)), "ue8m0", "weight-only");
    assert_invalid(
        new(good().scaling(WeightScaling::Block, Scaling::PerToken)),
        "activation_scaling",
        "weight-only",
    );
    let (case, layer) = (LinearCase::random(good(), 2, 0).unwrap(), new(good()).unwrap());
    let plan = |case: LinearCase, is_quantized| {
        case.upload(&stream, &layer, 0).unwrap().plan(&stream, &layer, is_quantized).map(drop)
    };
    assert_invalid(plan(case.clone(), true), "x", "weight-only");
    assert_invalid(
        plan(LinearCase { input_scale_ub: Some(1.0), ..case }, false),
        "input_scale_ub",
        "weight-only",
    );
}
