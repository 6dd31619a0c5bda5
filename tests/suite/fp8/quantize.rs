//! The plain quantiser, which is exact.

use ferromamba::fp8::{CpuQuantize, LinearParams, QuantFp8, Quantize, ScaleLayout, Scaling};
use ferromamba::harness::fp8::{HostQuantized, Producer, QuantizeCase};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Error, F8E4M3, Tensor, Tier, View};
use proptest::prelude::*;
use proptest::sample::select;

use super::{LAYOUTS, groups, inputs, normal};
use crate::support::{TIERS, assert_invalid, cases, seeded_stream, stream};

fn plain(quant: QuantFp8, x: HostTensor) -> QuantizeCase {
    QuantizeCase::new(quant, Producer::Plain, x)
}

/// Runs a case on each kernel, and holds both to the CPU's bits.
#[track_caller]
fn verified(case: &QuantizeCase, margin: usize) -> HostQuantized {
    let [tuned, _] = TIERS.map(|tier| {
        let outcome = case.run(&stream(), margin, Some(tier)).unwrap();
        case.verify(&outcome).unwrap_or_else(|error| panic!("{tier:?}: {error}"));
        outcome.0
    });
    tuned
}

/// The nearest e4m3 value by search, with ties going to the even code.
fn nearest(value: f32) -> f32 {
    let magnitude = |code: i32| {
        f64::from(code % 8 + if code < 8 { 0 } else { 8 }) * 2f64.powi((code / 8).max(1) - 10)
    };
    let distance = |code: &i32| (magnitude(*code) - f64::from(value.abs().min(448.0))).abs();
    let code =
        (0..127).min_by(|a, b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2))));
    (magnitude(code.unwrap()) as f32).copysign(value)
}

#[test]
fn every_16_bit_value_gets_its_nearest_code() {
    for dtype in [DType::BF16, DType::F16] {
        let x = HostTensor {
            dtype,
            shape: vec![16, 4096],
            bytes: (0..=u16::MAX).flat_map(u16::to_le_bytes).collect(),
        };
        let case = QuantizeCase { scale: Some(1.0), ..plain(QuantFp8::new(Scaling::Static), x) };
        for (value, code) in case.x.to_f32().into_iter().zip(verified(&case, 0).codes.to_f32()) {
            match value.is_nan() {
                true => assert!(code.is_nan()),
                false => {
                    assert_eq!(code.to_bits(), nearest(value).to_bits(), "{value:e} gave {code}")
                }
            }
        }
    }
}

#[test]
fn zero_and_tiny_groups_get_the_floor_on_every_path() {
    let x = HostTensor::from_fn(DType::BF16, &[3, 256], |i| if i % 256 < 128 { 0.0 } else { 1e-9 });
    for (layout, (ue8m0, floor)) in LAYOUTS
        .into_iter()
        .flat_map(|l| [(l, (false, f32::from_bits(0x3692_4925))), (l, (true, 2f32.powi(-17)))])
    {
        let result = verified(&plain(groups(128).scale_layout(layout).ue8m0(ue8m0), x.clone()), 0);
        assert_eq!(result.scales.to_f32(), [floor; 6]);
        assert!(result.codes.bytes.iter().all(|&code| code == 0));
    }
}

#[test]
fn a_power_of_two_stays_and_the_next_f32_goes_up() {
    let x = HostTensor::new(&[2, 1], &[448f32, 448f32.next_up().next_up()]);
    let case = plain(groups(1).ue8m0(true), x);
    let outcome = case.run(&stream(), 0, None).unwrap();
    case.verify(&outcome).unwrap();
    assert_eq!(outcome.0.scales.to_f32(), [1.0, 2.0]);
}

#[test]
fn nan_and_infinity_spoil_only_what_shares_their_scale() {
    let mut x = normal(&[3, 256]);
    x.set(5, f32::NAN);
    x.set(256 + 130, f32::NEG_INFINITY);
    for quant in [groups(128), groups(128).ue8m0(true)] {
        let result = verified(&plain(quant, x.clone()), 0);
        let scales = result.scales.to_f32();
        assert!(scales[0].is_nan() && scales[3] == f32::INFINITY);
        assert_eq!(result.codes.to_f32().iter().filter(|code| code.is_nan()).count(), 128 + 1);
    }
    let bounded = verified(
        &QuantizeCase { scale_ub: Some(2.0), ..plain(QuantFp8::new(Scaling::PerToken), x.clone()) },
        0,
    );
    assert_eq!(bounded.codes.get(256 + 130), -448.0);
    let padded = verified(&plain(QuantFp8::new(Scaling::PerTensor).token_padding(4), x), 0);
    assert!(padded.scales.get(0).is_nan() && padded.codes.row(3) == [0; 256]);
}

#[test]
fn a_strided_view_gives_the_bits_of_a_packed_copy() {
    let case = plain(groups(128), normal(&[2, 128]));
    assert_eq!(verified(&case, 64), verified(&case, 0));

    let wide = HostTensor::side_by_side(&[&case.x], 0, 64).to_vec::<ferromamba::bf16>();
    let on_cpu = CpuQuantize::new(case.quant, &wide, [2, 128]).row_stride(192).run().unwrap();
    assert_eq!(HostTensor::new(&[2, 128], &on_cpu.codes), verified(&case, 0).codes);
}

#[test]
fn scales_lie_where_their_layout_says() {
    let (stream, x) = (stream(), [448f32, 896.0, 1344.0, 1792.0, 2240.0, 2688.0]);
    let expected: [&[f32]; 3] =
        [&[1., 2., 3., 4., 5., 6.], &[1., 3., 5., 2., 4., 6.], &[1., 3., 5., 0., 2., 4., 6., 0.]];
    for (layout, expected) in LAYOUTS.into_iter().zip(expected) {
        let quant = groups(1).scale_layout(layout);
        assert_eq!(CpuQuantize::new(quant, &x, [3, 2]).run().unwrap().scales, expected);

        // The leading axes fold into rows.
        let (x, mut out) = (
            Tensor::from_slice(&stream, &[3, 1, 2], &x).unwrap(),
            quant.allocate(&stream, [3, 2]).unwrap(),
        );
        Quantize::new(quant, x.view(), out.view_mut()).plan(&stream).unwrap().launch().unwrap();
        // SAFETY: the layout's buffer has this length.
        let buffer = unsafe {
            View::from_raw(out.scales.view().address(), DType::F32, &[expected.len()], &[1])
        };
        assert_eq!(buffer.unwrap().to_vec::<f32>(&stream).unwrap(), expected);
    }
}

#[test]
fn no_rows_is_a_success_that_still_pads() {
    let stream = stream();
    let (result, _) = plain(QuantFp8::new(Scaling::PerTensor).token_padding(2), normal(&[0, 8]))
        .run(&stream, 0, None)
        .unwrap();
    assert_eq!((result.codes.bytes, result.scales.get(0).to_bits()), (vec![0; 16], 0x3692_4925));
    assert!(plain(groups(128), normal(&[0, 8])).run(&stream, 0, None).unwrap().0.codes.is_empty());
}

#[test]
fn each_invalid_combination_is_refused_on_the_device_and_on_the_cpu() {
    let [fixed, tensor, token] =
        [Scaling::Static, Scaling::PerTensor, Scaling::PerToken].map(QuantFp8::new);
    let refusals = [
        (fixed, None, None, "scale"),
        (token, Some(1.0), None, "scale"),
        (groups(8), Some(1.0), None, "scale"),
        (fixed, Some(1.0), Some(1.0), "scale_ub"),
        (tensor, None, Some(1.0), "scale_ub"),
        (groups(0), None, None, "scaling"),
        (token.ue8m0(true), None, None, "ue8m0"),
        (token.scale_layout(ScaleLayout::ColumnMajor), None, None, "scale_layout"),
    ];
    for (quant, scale, scale_ub, argument) in refusals {
        let case = QuantizeCase { scale, scale_ub, ..plain(quant, normal(&[2, 8])) };
        assert_invalid(case.run(&stream(), 0, None), argument, "");
        let on_cpu = CpuQuantize::new(quant, &[0f32; 16], [2, 8]);
        let on_cpu = scale.map_or(on_cpu, |scale| on_cpu.scale(scale));
        assert_invalid(scale_ub.map_or(on_cpu, |bound| on_cpu.scale_ub(bound)).run(), argument, "");
    }
    assert_invalid(CpuQuantize::new(token, &[0f32; 15], [2, 8]).run(), "x", "at least 16");
    assert_invalid(CpuQuantize::new(token, &[0u8; 16], [2, 8]).run(), "x", "U8");
}

#[test]
fn wrong_tensors_are_refused() {
    let stream = stream();
    let [fixed, tensor, token] =
        [Scaling::Static, Scaling::PerTensor, Scaling::PerToken].map(QuantFp8::new);
    let (x, two) = (
        normal(&[2, 8]).upload(&stream).unwrap(),
        Tensor::zeros(&stream, DType::F32, &[2]).unwrap(),
    );
    let out = |quant: QuantFp8, rows| quant.allocate(&stream, [rows, 8]).unwrap();
    let plan = |op: Quantize| op.plan(&stream).map(drop);
    assert_invalid(
        plan(Quantize::new(fixed, x.view(), out(fixed, 2).view_mut()).scale(two.view())),
        "scale",
        "one element",
    );
    assert_invalid(
        plan(Quantize::new(token, x.view(), out(token, 2).view_mut()).scale_ub(two.view())),
        "scale_ub",
        "one element",
    );
    assert_invalid(
        plan(Quantize::new(token.token_padding(17), x.view(), out(token, 2).view_mut())),
        "out.codes",
        "[17, 8]",
    );
    assert_invalid(
        plan(Quantize::new(groups(4), x.view(), out(token, 2).view_mut())),
        "out.scales",
        "[2, 2]",
    );
    let mut small = Tensor::zeros(&stream, DType::U8, &[16]).unwrap();
    assert_invalid(
        plan(
            Quantize::new(tensor, x.view(), out(tensor, 2).view_mut()).workspace(small.view_mut()),
        ),
        "workspace",
        "at least",
    );
    let forced =
        plan(Quantize::new(groups(3), x.view(), out(groups(3), 2).view_mut()).tier(Tier::Tuned));
    assert!(
        matches!(&forced, Err(Error::Unsupported { reason, .. }) if reason.contains("not 3")),
        "{forced:?}"
    );
}

#[test]
fn weights_are_quantised_in_blocks_with_a_floor() {
    let (stream, [n, k]) = (stream(), [200, 300]);
    let noise = normal(&[n, k]);
    let block = |i: usize| i / k / 128 * 3 + i % k / 128;
    let weight = HostTensor::from_fn(DType::BF16, &[n, k], |i| noise.get(i) * block(i) as f32);
    let params = LinearParams::quantize(&stream, weight.upload(&stream).unwrap().view()).unwrap();

    let mut amax = [1e-4f32; 6];
    (0..n * k).for_each(|i| amax[block(i)] = amax[block(i)].max(weight.get(i).abs()));
    let scales = amax.map(|amax| amax / 448.0);
    let codes: Vec<_> =
        (0..n * k).map(|i| F8E4M3::from_f32(weight.get(i) * (1.0 / scales[block(i)]))).collect();
    let expected = HostQuantized {
        codes: HostTensor::new(&[n, k], &codes),
        scales: HostTensor::new(&[2, 3], &scales),
    };
    assert_eq!(HostQuantized::download(&stream, params.weight.view()).unwrap(), expected);
}

/// Checks that the last rows of a huge input get the bits that they get alone.
fn assert_last_rows_are_right(rows: usize, columns: usize, row_stride: usize) {
    let (stream, last) = (stream(), normal(&[3, columns]));
    let mut wide = Tensor::zeros(&stream, DType::BF16, &[rows, row_stride]).unwrap();
    last.write_to(
        &stream,
        wide.view_mut().narrow(0, rows - 3..rows).unwrap().narrow(1, 0..columns).unwrap(),
    )
    .unwrap();
    let x = wide.view().narrow(1, 0..columns).unwrap();
    for quant in [groups(128), QuantFp8::new(Scaling::PerToken), QuantFp8::new(Scaling::PerTensor)]
    {
        for tier in TIERS {
            let mut out = quant.allocate(&stream, [rows, columns]).unwrap();
            Quantize::new(quant, x, out.view_mut())
                .tier(tier)
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
            let mut view = out.view();
            view.codes = view.codes.narrow(0, rows - 3..rows).unwrap();
            if quant.scaling != Scaling::PerTensor {
                view.scales = view.scales.narrow(0, rows - 3..rows).unwrap();
            }
            plain(quant, last.clone())
                .verify(&(HostQuantized::download(&stream, view).unwrap(), None))
                .unwrap();
        }
    }
}

#[test]
fn a_few_rows_gigabytes_apart() {
    assert_last_rows_are_right(6, 256, 1 << 29);
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "gigabytes: needs a GPU")]
fn past_two_billion_elements_and_past_65535_blocks() {
    assert_last_rows_are_right(524_416, 4096, 4096);
    assert_last_rows_are_right(262_141, 128, 128);
}

proptest! {
    #![proptest_config(cases(150))]

    #[test]
    fn every_mode_has_the_cpus_bits(
        input in inputs(),
        mode in 0..5usize,
        (layout, ue8m0, padding) in (select(&LAYOUTS), any::<bool>(), 0..12usize),
        (seed, deviation) in (any::<u64>(), select(&[1e-4f32, 1.0, 300.0])),
    ) {
        let x = Random::new(seed).normal(input.dtype, &input.shape, 0.0, deviation);
        let by_group = groups(input.group).scale_layout(layout).ue8m0(ue8m0);
        let [fixed, tensor, token] = [Scaling::Static, Scaling::PerTensor, Scaling::PerToken].map(QuantFp8::new);
        let case = QuantizeCase {
            scale: (mode == 0).then_some(0.037),
            scale_ub: (mode == 3).then_some(1.5),
            ..plain([fixed, tensor, token, token, by_group][mode].token_padding(padding), x)
        };
        let outcome = case.run(&seeded_stream(seed), input.margin, Some(input.tier))?;
        case.verify(&outcome).map_err(|error| TestCaseError::fail(error.to_string()))?;
    }
}
