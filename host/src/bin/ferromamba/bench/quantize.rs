//! The quantisers' benchmarks: the shapes and values of `peers/fp8_peers.py`.

use anyhow::Result;
use ferromamba::Stream;
use ferromamba::fp8::{QuantFp8, ScaleLayout, Scaling};
use ferromamba::harness::fp8::{Producer, QuantizeCase};
use ferromamba::harness::{Random, timing};

use super::{Measure, Timed, shape};

#[derive(Clone, Copy)]
enum Values {
    Plain,
    RmsNorm,
    SiluMul,
}

fn ops() -> [(&'static str, QuantFp8, Values); 6] {
    let groups = QuantFp8::new(Scaling::PerGroup(128));
    [
        ("quant_tensor", QuantFp8::new(Scaling::PerTensor), Values::Plain),
        ("quant_token", QuantFp8::new(Scaling::PerToken), Values::Plain),
        ("quant_group", groups, Values::Plain),
        ("quant_group_colmajor", groups.scale_layout(ScaleLayout::TmaAligned), Values::Plain),
        ("rmsnorm_quant_group", groups.scale_layout(ScaleLayout::ColumnMajor), Values::RmsNorm),
        ("silu_mul_quant_group", groups.scale_layout(ScaleLayout::ColumnMajor), Values::SiluMul),
    ]
}

pub fn names(small: bool) -> Vec<String> {
    let shapes: &[_] =
        if small { &["4x256"] } else { &["1x7168", "64x7168", "4096x7168", "16384x7168"] };
    ops()
        .iter()
        .flat_map(|(op, ..)| shapes.iter().map(move |shape| format!("{op}/{shape}")))
        .collect()
}

pub fn parse(op: &str, text: &str) -> Result<Measure> {
    let (_, quant, values) =
        ops().into_iter().find(|own| own.0 == op).expect("it is one of `names`");
    let [m, k] = shape::sizes(text, "{rows}x{columns}")?;
    shape::limit(&[m, k])?;
    let measure = move |stream: &Stream, dtype| {
        let mut random = Random::new(0);
        let (producer, width, weight_bytes) = match values {
            Values::Plain => (Producer::Plain, k, 0),
            Values::SiluMul => (Producer::SiluMul, 2 * k, 0),
            Values::RmsNorm => {
                let weight = random.normal(dtype, &[k], 1.0, 0.125);
                (Producer::RmsNorm { weight, epsilon: 1e-6, residual: None }, k, 2 * k)
            }
        };
        let case = QuantizeCase::new(quant, producer, random.normal(dtype, &[m, width], 0.0, 1.0));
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
    Ok(Box::new(measure))
}
