//! The linear layer for weights that are not quantised.

use ferromamba::dense::DenseLinear;
use ferromamba::harness::HostTensor;
use ferromamba::harness::dense::DenseCase;
use ferromamba::harness::plans::{Choice, every_kernel};
use ferromamba::{DType, Stream, Tensor};

use crate::support::{assert_invalid, sm, stream, stream_of};

/// Checks a call on the first `m` of some fixed rows, and gives its kernel and first row.
fn run(dtype: DType, shape: [usize; 3], batch_invariant: bool) -> (String, HostTensor) {
    run_on(
        &stream(),
        None,
        &DenseCase::random(dtype, shape, !shape[1].is_multiple_of(16)),
        batch_invariant,
    )
}

fn run_on(
    stream: &Stream,
    forced: Option<Choice>,
    case: &DenseCase,
    batch_invariant: bool,
) -> (String, HostTensor) {
    let mut call = case.upload(stream).unwrap();
    let plan = call.op(forced).batch_invariant(batch_invariant).plan(stream).unwrap();
    plan.launch().unwrap();
    let kernel = plan.kernels().collect();
    let out = HostTensor::download(stream, call.out.view()).unwrap();
    case.verify(&out, 1).unwrap_or_else(|error| panic!("{kernel}, {forced:?}: {error}"));
    (kernel, out.rows(0..out.shape[0].min(1)))
}

#[test]
fn every_tuned_kernel_matches_the_f64_product() {
    let of_family = |(sm, dtype)| {
        every_kernel(stream_of(sm).device(), [dtype; 2])
            .into_iter()
            .map(move |choice| (stream_of(sm), dtype, choice))
    };
    let families = [(90, DType::BF16), (90, DType::F16), (86, DType::BF16), (120, DType::F16)];
    for (stream, dtype, choice) in families.into_iter().flat_map(of_family) {
        // The rings go round, a block has several tiles or none, and outputs leave by TMA or in pairs.
        let shapes: &[_] = match choice {
            Choice::Narrow { row, .. } => {
                &[[row.tokens + 3, row.features + 8, 64 * row.stages + 72]]
            }
            Choice::Wide { row, .. } => &[
                [2 * row.tokens - 3, 3 * row.features - 16, 200],
                [70, row.features + 10, 64 * row.stages + 8],
                [5, row.features + 40, 8],
            ],
            Choice::Streaming { row, split, .. } => &[[
                row.tokens + 3,
                8 * row.features / split as usize + 6,
                64 * 2 * split as usize + 72,
            ]],
            Choice::Tiled { row, .. } => {
                &[[9 * row.tokens - 3, 144, 8], [70, 138, 64 * row.stages + 72]]
            }
        };
        for &shape in shapes {
            let case = DenseCase::random(dtype, shape, !shape[1].is_multiple_of(16));
            assert!(choice.to_string().starts_with(&run_on(&stream, Some(choice), &case, false).0));
        }
    }
}

#[test]
fn the_general_kernel_takes_other_sizes() {
    assert_eq!(run(DType::BF16, [70, 67, 131], false).0, "gemm_general");
    assert_eq!(run(DType::F16, [5, 64, 60], false).0, "gemm_general");
    assert_eq!(run(DType::BF16, [0, 64, 64], false).0, "");
}

#[test]
fn a_shards_rows_of_4_bytes_stay_on_the_tuned_kernels() {
    let [few, many] =
        if sm() == 90 { ["gemm_narrow", "gemm_wide"] } else { ["gemm_streaming", "gemm_tiled"] };
    for (m, expected) in [(1, few), (30, few), (2100, many)] {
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
    let case = DenseCase::random(DType::BF16, [1, 128, 1024], false);
    for choice in every_kernel(stream().device(), [DType::BF16; 2])
        .into_iter()
        .filter(|choice| choice.is_batch_invariant())
    {
        assert_eq!(run_on(&stream(), Some(choice), &case, true).1, rows[0], "{choice}");
    }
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
