//! The FP8 benchmarks: the shapes and values of `peers/fp8_peers.py`.

use anyhow::Result;
use ferromamba::fp8::{Linear, QuantFp8, ScaleLayout, Scaling};
use ferromamba::harness::fp8::{LinearCase, LinearOnDevice, Producer, QuantizeCase};
use ferromamba::harness::{Random, timing};
use ferromamba::{DType, Stream};

use super::{Benchmark, Timed};

const GEMM_M: [usize; 6] = [1, 16, 64, 128, 512, 4096];
const LINEAR_M: [usize; 4] = [1, 16, 128, 4096];
const GEMM_NK: [[usize; 2]; 5] =
    [[4096, 7168], [7168, 2048], [24576, 1536], [7168, 16384], [2112, 7168]];
const QUANT_M: [usize; 4] = [1, 64, 4096, 16384];
const HIDDEN: usize = 7168;

#[derive(Clone, Copy)]
enum Values {
    Plain,
    RmsNorm,
    SiluMul,
}

pub fn benchmarks(small: bool) -> Vec<Benchmark> {
    let layer_shapes = |tokens: &[usize]| -> Vec<_> {
        let all = GEMM_NK.iter().flat_map(|&[n, k]| tokens.iter().map(move |&m| [m, n, k]));
        if small { vec![[16, 128, 256]] } else { all.collect() }
    };
    let quant_shapes = if small { vec![[4, 256]] } else { QUANT_M.map(|m| [m, HIDDEN]).into() };
    let groups = QuantFp8::new(Scaling::PerGroup(128));
    let quantizers = [
        ("quant_tensor", QuantFp8::new(Scaling::PerTensor), Values::Plain),
        ("quant_token", QuantFp8::new(Scaling::PerToken), Values::Plain),
        ("quant_group", groups, Values::Plain),
        ("quant_group_colmajor", groups.scale_layout(ScaleLayout::TmaAligned), Values::Plain),
        ("rmsnorm_quant_group", groups.scale_layout(ScaleLayout::ColumnMajor), Values::RmsNorm),
        ("silu_mul_quant_group", groups.scale_layout(ScaleLayout::ColumnMajor), Values::SiluMul),
    ];
    let mut benchmarks = Vec::new();
    benchmarks.extend(layer_shapes(&GEMM_M).into_iter().map(|shape| layer(shape, true)));
    benchmarks.extend(layer_shapes(&LINEAR_M).into_iter().map(|shape| layer(shape, false)));
    for (op, quant, values) in quantizers {
        benchmarks.extend(quant_shapes.iter().map(|&shape| quantizer(op, quant, values, shape)));
    }
    benchmarks
}

/// The product alone if the activations are quantised already, and else the whole layer.
fn layer(shape @ [m, n, k]: [usize; 3], is_quantized: bool) -> Benchmark {
    let measure = move |stream: &Stream| {
        let case = LinearCase::normal(stream, shape)?;
        let layer = Linear::new(stream.device(), case.config.clone())?;
        let mut call = case.upload(stream, &layer, 0)?;
        call.plan(stream, &layer, is_quantized)?.launch()?;
        case.verify_sample(&call.outcome(stream)?)?;
        let us = time_linear(stream, &layer, &case, call, is_quantized)?;
        let wider_input = if is_quantized { 0 } else { m * k };
        Ok(Timed {
            us,
            bytes: case.input_bytes() + wider_input + 2 * m * n,
            fp8_flops: 2 * m * n * k,
        })
    };
    Benchmark::new(if is_quantized { "gemm" } else { "linear" }, format!("{m}x{n}x{k}"), measure)
}

/// Microseconds for one call of `case`, of which `first` is one copy on the device.
pub fn time_linear(
    stream: &Stream,
    layer: &Linear,
    case: &LinearCase,
    first: LinearOnDevice,
    is_quantized: bool,
) -> Result<f64> {
    let mut sets = vec![first];
    for _ in 1..timing::sustained_set_count(stream, case.input_bytes()) {
        sets.push(case.upload(stream, layer, 0)?);
    }
    Ok(timing::time_sustained(stream, sets.len(), |set| {
        sets[set].plan(stream, layer, is_quantized)?.launch()
    })?)
}

fn quantizer(op: &'static str, quant: QuantFp8, values: Values, [m, k]: [usize; 2]) -> Benchmark {
    let measure = move |stream: &Stream| {
        let mut random = Random::new(0);
        let (producer, width, weight_bytes) = match values {
            Values::Plain => (Producer::Plain, k, 0),
            Values::SiluMul => (Producer::SiluMul, 2 * k, 0),
            Values::RmsNorm => {
                let weight = random.normal(DType::BF16, &[k], 1.0, 0.125);
                (Producer::RmsNorm { weight, epsilon: 1e-6, residual: None }, k, 2 * k)
            }
        };
        let case =
            QuantizeCase::new(quant, producer, random.normal(DType::BF16, &[m, width], 0.0, 1.0));
        let input_bytes = case.x.bytes.len() + weight_bytes;
        let count = timing::sustained_set_count(stream, input_bytes);
        let mut sets = (0..count).map(|_| case.upload(stream, 0)).collect::<Result<Vec<_>, _>>()?;
        let us =
            timing::time_sustained(stream, count, |set| sets[set].op()?.plan(stream)?.launch())?;
        let (result, _) = sets[0].outcome(stream)?;
        case.verify_last_rows(&result)?;
        Ok(Timed {
            us,
            bytes: input_bytes + result.codes.bytes.len() + result.scales.bytes.len(),
            fp8_flops: 0,
        })
    };
    Benchmark::new(op, format!("{m}x{k}"), measure)
}
