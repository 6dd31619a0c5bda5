//! The linear layer's results.

use ferromamba::fp8::{
    Linear, LinearConfig, LinearParams, Quantize, Quantized, QuantizedMut, QuantizedTensor,
    Scaling, WeightScaling, Weights,
};
use ferromamba::harness::fp8::{HostQuantized, LinearCase, kernel_variants};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Stream, Tensor, ViewMut};
use proptest::prelude::*;
use proptest::sample::select;

use super::normal;
use crate::support::{
    FAMILIES, assert_invalid, cases, download, seeded_stream_of, sm, stream, stream_of,
};

/// The layer with each kernel variant forced, and its name.
pub fn variants(stream: &Stream, config: &LinearConfig) -> Vec<(String, Linear)> {
    let forced = |kernel: Box<dyn ferromamba::fp8::LinearKernel>| {
        (
            kernel.name(),
            Linear::with_kernels(stream.device(), config.clone(), vec![kernel]).unwrap(),
        )
    };
    kernel_variants(stream.device(), config).into_iter().map(forced).collect()
}

/// The same for every family, with its stream.
fn all_variants(config: &LinearConfig) -> Vec<(Stream, String, Linear)> {
    let of_family = |stream: Stream| {
        variants(&stream, config)
            .into_iter()
            .map(move |(name, layer)| (stream.clone(), name, layer))
    };
    FAMILIES.map(stream_of).into_iter().flat_map(of_family).collect()
}

#[track_caller]
pub fn verified(stream: &Stream, case: &LinearCase) -> HostTensor {
    let out =
        case.run(stream, &Linear::new(stream.device(), case.config.clone()).unwrap(), 0).unwrap();
    case.verify(&out)
        .unwrap_or_else(|error| panic!("{} tokens, {:?}: {error}", case.tokens(), case.config));
    out
}

#[test]
fn every_variant_is_right_on_ragged_tiles() {
    for [m, n, k] in [
        [5, 200, 1168],
        [13, 72, 400],
        [30, 64, 16],
        [300, 392, 272],
        [500, 136, 144],
        [9, 138, 400],
        [140, 198, 144],
    ] {
        let random = LinearCase::random(LinearConfig::new(n, k), m, 0).unwrap();
        let case = LinearCase { bias: Some(normal(&[n])), ..random };
        for (stream, name, layer) in all_variants(&case.config) {
            // Splitting is covered by the small batches.
            let most = if name.contains("streaming") { 40 } else { 200 };
            if m < most || !name.contains("split") || name.contains("128x") {
                let out =
                    case.run(&stream, &layer, 8).unwrap_or_else(|error| panic!("{name}: {error}"));
                case.verify(&out).unwrap_or_else(|error| panic!("{name} at {m}: {error}"));
            }
        }
    }
}

#[test]
fn a_batch_of_matrices_may_each_have_column_major_scales() {
    let (stream, case) = (stream(), LinearCase::random(LinearConfig::new(64, 384), 10, 0).unwrap());
    let [x, codes, scales] =
        [&case.x, &case.weight.codes, &case.weight.scales].map(|all| all.upload(&stream).unwrap());
    let params = LinearParams::new(QuantizedTensor { codes, scales }, WeightScaling::Block);
    let [mut codes, scales, mut out] =
        [(DType::F8E4M3, [2, 5, 384]), (DType::F32, [2, 3, 8]), (DType::BF16, [2, 5, 64])]
            .map(|(dtype, shape)| Tensor::zeros(&stream, dtype, &shape).unwrap());
    // SAFETY: each matrix has three columns of eight, which outlive the downloads.
    let mut columns =
        unsafe { ViewMut::from_raw(scales.view().address(), DType::F32, &[2, 5, 3], &[24, 1, 8]) }
            .unwrap();
    let (x, to) = (
        x.view().unflatten(0, &[2, 5]).unwrap(),
        QuantizedMut { codes: codes.view_mut(), scales: columns.reborrow() },
    );
    Quantize::new(case.config.quant(), x, to).plan(&stream).unwrap().launch().unwrap();
    assert_eq!(columns.view().to_vec::<f32>(&stream).unwrap(), case.activations.scales.to_f32());

    let (layer, x) = (
        Linear::new(stream.device(), params.config()).unwrap(),
        Quantized { codes: codes.view(), scales: columns.view() },
    );
    layer.plan_quantized(params.weights(), x, out.view_mut(), &stream).unwrap().launch().unwrap();
    case.verify(&HostTensor { shape: vec![10, 64], ..download(&stream, &out) }).unwrap();
}

#[test]
fn every_variant_takes_each_tiles_own_scales_as_its_ring_goes_round() {
    // One team has more blocks of K than the other, and tiles start at every place in a block of scales.
    for [m, n, k] in [[70, 136, 27 * 128 - 16], [50, 5 * 160 - 8, 400]] {
        let random = LinearCase::random(LinearConfig::new(n, k), m, 0).unwrap();
        let case = LinearCase { bias: Some(normal(&[n])), ..random };
        for (stream, name, layer) in all_variants(&case.config) {
            let mut call = case.upload(&stream, &layer, 8).unwrap();
            let plan = call.plan(&stream, &layer, true).unwrap();
            let kernel: String = plan.kernels().collect();
            assert!(name.starts_with(&kernel) || kernel == "gemm_general", "{name}: {kernel}");
            plan.launch().unwrap();
            let out = call.outcome(&stream).unwrap();
            case.verify(&out).unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }
}

#[test]
fn row_major_and_column_major_scales_give_the_exact_product() {
    let (stream, config) = (stream(), LinearConfig::new(8, 256));
    let ones =
        |rows| HostTensor::from_fn(DType::F8E4M3, &[rows, 256], |_| 1.0).upload(&stream).unwrap();
    let (codes, weight) = (ones(2), ones(8));
    let weight_scales = Tensor::from_slice(&stream, &[1, 2], &[1f32, 0.125]).unwrap();
    let weights = Weights::new(Quantized { codes: weight.view(), scales: weight_scales.view() });
    let by_row = Tensor::from_slice(&stream, &[2, 2], &[1f32, 16.0, 256.0, 4096.0]).unwrap();
    let by_column = Tensor::from_slice(&stream, &[4], &[1f32, 256.0, 16.0, 4096.0]).unwrap();
    // SAFETY: the four elements are the tensor's, which outlives the view.
    let by_column = unsafe {
        ferromamba::View::from_raw(by_column.view().address(), DType::F32, &[2, 2], &[1, 2])
    };

    for (name, layer) in variants(&stream, &config) {
        for scales in [by_row.view(), by_column.clone().unwrap()] {
            let mut out = Tensor::zeros(&stream, DType::BF16, &[2, 8]).unwrap();
            let x = Quantized { codes: codes.view(), scales };
            layer.plan_quantized(weights, x, out.view_mut(), &stream).unwrap().launch().unwrap();
            let expected = [[128.0 * 3.0; 8], [128.0 * 768.0; 8]].concat();
            assert_eq!(
                HostTensor::download(&stream, out.view()).unwrap().to_f32(),
                expected,
                "{name}"
            );
        }
    }
}

#[test]
fn only_the_last_block_is_short() {
    let stream = stream();
    for (n, k) in [16, 576, 2112].into_iter().flat_map(|n| [(n, 192), (n, 10944)]) {
        for m in [1, 3] {
            verified(&stream, &LinearCase::random(LinearConfig::new(n, k), m, 0).unwrap());
        }
    }
}

#[test]
fn in_batch_invariant_mode_a_row_has_the_same_bits_in_any_batch() {
    [sm(), 80].map(stream_of).into_iter().for_each(assert_batch_invariant);
}

fn assert_batch_invariant(stream: Stream) {
    let all =
        LinearCase::random(LinearConfig::new(384, 1024).batch_invariant(true), 256, 0).unwrap();
    let expected = verified(&stream, &all);
    for m in [1, 31, 32] {
        let some = LinearCase::new(all.config.clone(), all.x.rows(0..m), all.weight.clone(), None)
            .unwrap();
        assert_eq!(verified(&stream, &some), expected.rows(0..m));
    }
    for (name, layer) in variants(&stream, &all.config)
        .into_iter()
        .filter(|(name, _)| name.contains("wide") || name.contains("tiled"))
    {
        assert_eq!(all.run(&stream, &layer, 0).unwrap(), expected, "{name}");
    }
}

#[test]
fn a_nan_in_one_token_stays_in_its_row() {
    for m in [3, 40, 200] {
        let mut case = LinearCase::random(LinearConfig::new(64, 256), m, 0).unwrap();
        case.x.set(256 + 7, f32::NAN);
        let case = LinearCase::new(case.config, case.x, case.weight, None).unwrap();
        assert_eq!(verified(&stream(), &case).to_f32().iter().filter(|y| y.is_nan()).count(), 64);
    }
}

#[test]
fn the_layer_is_close_to_the_unquantised_product() {
    let (stream, [m, n, k]) = (stream(), [24, 256, 512]);
    let (x, weight) = (normal(&[m, k]), Random::new(1).normal(DType::BF16, &[n, k], 0.0, 1.0));
    let params = LinearParams::quantize(&stream, weight.upload(&stream).unwrap().view()).unwrap();
    let quantized = HostQuantized::download(&stream, params.weight.view()).unwrap();
    let out =
        verified(&stream, &LinearCase::new(params.config(), x.clone(), quantized, None).unwrap());

    let (mut product, mut squares) = (0.0, 0.0);
    for i in 0..m * n {
        let exact: f64 =
            (0..k).map(|j| f64::from(x.get(i / n * k + j) * weight.get(i % n * k + j))).sum();
        product += f64::from(out.get(i)) * exact;
        squares += f64::from(out.get(i)).powi(2) + exact * exact;
    }
    assert!(1.0 - 2.0 * product / squares < 1e-3);
}

#[test]
fn no_tokens_is_a_success_and_a_graph_replays_the_layer() {
    let stream = stream();
    assert!(
        verified(&stream, &LinearCase::random(LinearConfig::new(64, 128), 0, 0).unwrap())
            .is_empty()
    );

    let case = LinearCase::random(LinearConfig::new(64, 256), 40, 0).unwrap();
    let layer = Linear::new(stream.device(), case.config.clone()).unwrap();
    let mut call = case.upload(&stream, &layer, 0).unwrap();
    let graph = stream
        .capture(|| (0..3).try_for_each(|_| call.plan(&stream, &layer, false)?.launch()))
        .unwrap();
    graph.replay().unwrap();
    case.verify(&call.outcome(&stream).unwrap()).unwrap();
}

#[test]
fn bad_layers_and_calls_are_refused() {
    let stream = stream();
    let good = || LinearConfig::new(16, 256);
    let new = |config| Linear::new(stream.device(), config);
    assert_invalid(new(LinearConfig::new(0, 8)), "n", "got 0");
    assert_invalid(new(good().dtype(DType::F32)), "output_dtype", "F32");
    assert_invalid(
        new(good().scaling(WeightScaling::Block, Scaling::Static)),
        "activation_scaling",
        "dynamic",
    );
    let per_tensor = good().scaling(WeightScaling::PerTensor, Scaling::PerTensor);
    assert_invalid(new(per_tensor.batch_invariant(true)), "activation_scaling", "batch-invariant");

    let case = LinearCase::random(good(), 2, 0).unwrap();
    let plan = |case: LinearCase| {
        let layer = new(case.config.clone()).unwrap();
        case.upload(&stream, &layer, 0).unwrap().plan(&stream, &layer, false).map(drop)
    };
    assert_invalid(
        plan(LinearCase { input_scale: Some(1.0), ..case.clone() }),
        "input_scale",
        "static",
    );
    assert_invalid(plan(LinearCase { bias: Some(normal(&[15])), ..case.clone() }), "bias", "[16]");
    assert_invalid(plan(LinearCase { x: normal(&[2, 128]), ..case.clone() }), "x", "[2, 256]");
    let weight =
        HostQuantized { scales: HostTensor::new(&[2, 1], &[1f32; 2]), ..case.weight.clone() };
    assert_invalid(plan(LinearCase { weight, ..case.clone() }), "weight.scales", "[1, 2]");
    let fixed = LinearCase::random(good().scaling(WeightScaling::PerTensor, Scaling::Static), 2, 0)
        .unwrap();
    assert_invalid(plan(LinearCase { input_scale: None, ..fixed }), "input_scale", "be given");

    let layer = new(good()).unwrap();
    let (call, x) = (case.upload(&stream, &layer, 0).unwrap(), case.x.upload(&stream).unwrap());
    let mut out = Tensor::zeros(&stream, DType::BF16, &[2, 16]).unwrap();
    let mut short =
        Tensor::zeros(&stream, DType::U8, &[layer.workspace_bytes(2).unwrap() - 1]).unwrap();
    let refused =
        layer.plan(call.params.weights(), x.view(), out.view_mut(), short.view_mut(), &stream);
    assert_invalid(refused, "workspace", "at least");
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "too slow for the emulator")]
fn real_sizes_on_every_variant() {
    let stream = stream();
    for shape in [[7, 2112, 7168], [100, 4096, 2048], [2500, 2112, 1536]] {
        let case =
            LinearCase::normal(&stream, LinearConfig::new(shape[1], shape[2]), shape[0]).unwrap();
        for (name, layer) in variants(&stream, &case.config) {
            let out = case.run(&stream, &layer, 0).unwrap();
            case.verify_sample(&out).unwrap_or_else(|error| panic!("{name} at {shape:?}: {error}"));
        }
    }
}

proptest! {
    #![proptest_config(cases(60))]

    #[test]
    fn any_size_type_and_scaling_is_right_and_repeatable(
        m in prop_oneof![1..20usize, 20..140usize, 140..400usize],
        (n, k) in prop_oneof![3 => (4..50usize, 1..40usize).prop_map(|(n, k)| (8 * n, 16 * k)), 1 => (30..150usize, 1..300usize)],
        weights in select(&[WeightScaling::Block, WeightScaling::PerChannel, WeightScaling::PerTensor]),
        activations in select(&[Scaling::PerGroup(128), Scaling::PerGroup(128), Scaling::PerToken, Scaling::PerTensor, Scaling::Static]),
        (dtype, bias_type) in (select(&[DType::BF16, DType::F16]), select(&[None, Some(DType::F32), Some(DType::BF16)])),
        (ue8m0, has_bound, margin, seed) in (any::<bool>(), any::<bool>(), select(&[0, 0, 8, 3]), any::<u64>()),
    ) {
        prop_assume!((weights, activations) != (WeightScaling::Block, Scaling::Static));
        let config = LinearConfig::new(n, k).dtype(dtype).scaling(weights, activations);
        let random = LinearCase::random(config.ue8m0(ue8m0 && activations == Scaling::PerGroup(128)), m, seed)?;
        let takes_bound = matches!(random.config.activation_scaling, Scaling::PerToken | Scaling::PerGroup(_));
        let bound = (has_bound && takes_bound).then_some(3.0);
        let case = LinearCase {
            bias: bias_type.map(|dtype| normal(&[n]).cast(dtype)),
            ..LinearCase::new(random.config, random.x, random.weight, bound)?
        };
        let stream = seeded_stream_of([sm(), sm(), 89, 86][seed as usize % 4], seed);
        let checked = case.run(&stream, &Linear::new(stream.device(), case.config.clone())?, margin).and_then(|out| case.verify(&out));
        checked.map_err(|error| TestCaseError::fail(error.to_string()))?;
    }
}
