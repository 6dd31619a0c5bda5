//! FP8 quantisation, its fused producers, the linear layer and its checkpoints.

mod checkpoint;
mod fused;
mod linear;
mod quantize;
mod schemes;
mod selection;
mod weight_only;

use ferromamba::fp8::{QuantFp8, ScaleLayout, Scaling};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Tier};
use proptest::prelude::*;
use proptest::sample::select;

const LAYOUTS: [ScaleLayout; 3] =
    [ScaleLayout::RowMajor, ScaleLayout::ColumnMajor, ScaleLayout::TmaAligned];

fn groups(size: usize) -> QuantFp8 {
    QuantFp8::new(Scaling::PerGroup(size))
}

fn normal(shape: &[usize]) -> HostTensor {
    Random::new(0).normal(DType::BF16, shape, 0.0, 1.0)
}

/// An input that a tier takes.
#[derive(Clone, Copy, Debug)]
struct Input {
    tier: Tier,
    dtype: DType,
    shape: [usize; 2],
    margin: usize,
    group: usize,
}

fn inputs() -> impl Strategy<Value = Input> {
    let units = prop_oneof![4 => 1..140usize, 1 => 1000..1200usize];
    let tuned = (
        select(&[DType::BF16, DType::F16]),
        1..9usize,
        units,
        0..3usize,
        select(&[32, 64, 128, 256]),
    )
        .prop_map(|(dtype, rows, units, margin, group)| Input {
            tier: Tier::Tuned,
            dtype,
            shape: [rows, 8 * units],
            margin: 8 * margin,
            group,
        });
    let general = (
        select(&[DType::BF16, DType::F16, DType::F32]),
        1..7usize,
        1..700usize,
        0..3usize,
        select(&[1, 7, 100, 128, 512, 5000]),
    )
        .prop_map(|(dtype, rows, columns, margin, group)| Input {
            tier: Tier::General,
            dtype,
            shape: [rows, columns],
            margin,
            group,
        });
    prop_oneof![tuned, general]
}
