//! The linear layer for weights that are not quantised.

use std::collections::BTreeSet;

use ferromamba::dense::DenseLinear;
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Tensor};

use crate::support::{assert_invalid, stream};

/// Checks a call on the first `m` of some fixed rows, and gives its kernel and first row.
fn run(dtype: DType, [m, n, k]: [usize; 3], batch_invariant: bool) -> (String, HostTensor) {
    let (stream, mut random) = (stream(), Random::new(0));
    let (weight, bias) =
        (random.normal(dtype, &[n, k], 0.0, 1.0), random.normal(DType::F32, &[n], 0.0, 4.0));
    let (x, has_bias) = (random.normal(dtype, &[m, k], 0.0, 1.0), n % 16 != 0);
    let [on_device, weights, biases, mut out] =
        [&x, &weight, &bias, &HostTensor::poisoned(dtype, &[m, n])]
            .map(|all| all.upload(&stream).unwrap());
    let op = DenseLinear::new(on_device.view(), weights.view(), out.view_mut())
        .batch_invariant(batch_invariant);
    let plan = if has_bias { op.bias(biases.view()) } else { op }.plan(&stream).unwrap();
    plan.launch().unwrap();
    let kernel = plan.kernels().collect();

    let (x, weight) = (x.to_f32(), weight.to_f32());
    let expected = HostTensor::from_fn(DType::F32, &[m, n], |i| {
        let terms = x[i / n * k..][..k]
            .iter()
            .zip(&weight[i % n * k..])
            .map(|(&x, &w)| f64::from(x) * f64::from(w));
        terms.sum::<f64>() as f32 + if has_bias { bias.get(i % n) } else { 0.0 }
    });
    let out = HostTensor::download(&stream, out.view()).unwrap();
    Comparison::by_row(&out, &expected)
        .check("out", Bound::SSM, None)
        .unwrap_or_else(|error| panic!("{kernel}: {error}"));
    (kernel, out.rows(0..m.min(1)))
}

#[test]
fn every_kernel_matches_the_f64_product() {
    // Each tile size is the cheapest when its tiles just fill the device.
    let half = stream().device().info().multiprocessors / 2;
    let wide = [[256, 64], [256, 128], [256, 192], [512, 128]]
        .map(|[m, features]| [m - 3, half * features - 8, 200]);
    let narrow = [
        [1, 72, 1096],
        [13, 64, 64],
        [30, 136, 520],
        [64, 128, 8],
        [40, 128 * half + 8, 72],
        [50, 256 * half + 8, 72],
    ];
    let mut kernels: BTreeSet<_> =
        wide.into_iter().chain(narrow).map(|shape| run(DType::BF16, shape, false).0).collect();
    kernels.extend(
        [(DType::BF16, [70, 67, 131]), (DType::F16, [5, 64, 64])]
            .map(|(dtype, shape)| run(dtype, shape, false).0),
    );
    assert_eq!(kernels.len(), 11, "{kernels:?}");
    assert_eq!(run(DType::BF16, [0, 64, 64], false).0, "");
}

#[test]
fn a_shards_rows_of_4_bytes_stay_on_the_tuned_kernels() {
    for (m, expected) in [(1, "gemm_narrow"), (50, "gemm_narrow"), (300, "gemm_wide")] {
        for n in [138, 260] {
            let (kernel, _) = run(DType::BF16, [m, n, 136], false);
            assert!(kernel.starts_with(expected), "{kernel}");
        }
    }
}

#[test]
fn in_batch_invariant_mode_a_row_has_the_same_bits_in_any_batch() {
    let rows = [1, 31, 300].map(|m| run(DType::BF16, [m, 128, 1024], true).1);
    assert!(rows[0] == rows[1] && rows[1] == rows[2]);
}

#[test]
fn shapes_and_types_must_agree() {
    let stream = stream();
    let [x, narrow, wide, mut out] =
        [(DType::BF16, [2, 8]), (DType::BF16, [8, 4]), (DType::F32, [8, 8]), (DType::BF16, [2, 8])]
            .map(|(dtype, shape)| Tensor::zeros(&stream, dtype, &shape).unwrap());
    assert_invalid(
        DenseLinear::new(x.view(), narrow.view(), out.view_mut()).plan(&stream),
        "x",
        "[2, 4]",
    );
    assert_invalid(
        DenseLinear::new(x.view(), wide.view(), out.view_mut()).plan(&stream),
        "weight",
        "F32",
    );
}
