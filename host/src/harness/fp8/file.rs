//! Case files whose op is `quant`, `rmsnorm`, `silu_mul` or `linear`.

use anyhow::{Context, Result, bail, ensure};

use super::linear::verify_rows;
use super::{HostQuantized, LinearCase, Producer, QuantizeCase};
use crate::Stream;
use crate::fp8::{Linear, LinearConfig, QuantFp8, ScaleLayout, Scaling};
use crate::harness::accuracy::Measured;
use crate::harness::case_file::CaseFile;

fn scalar(file: &CaseFile, name: &str) -> Result<Option<f32>> {
    let Some(tensor) = file.optional(name)? else { return Ok(None) };
    ensure!(tensor.len() == 1, "`{name}` must have one element, not {:?}", tensor.shape);
    Ok(Some(tensor.get(0)))
}

fn quant(file: &CaseFile) -> Result<QuantFp8> {
    let scaling = match file.text("mode")? {
        "static" => Scaling::Static,
        "tensor" => Scaling::PerTensor,
        "token" => Scaling::PerToken,
        "group" => {
            Scaling::PerGroup(file.json("group_size")?.context("the metadata has no `group_size`")?)
        }
        other => bail!("`mode` must be static, tensor, token or group, not {other}"),
    };
    let layout = match file.text("layout").unwrap_or("row") {
        "row" => ScaleLayout::RowMajor,
        "column" => ScaleLayout::ColumnMajor,
        "tma" => ScaleLayout::TmaAligned,
        other => bail!("`layout` must be row, column or tma, not {other}"),
    };
    Ok(QuantFp8::new(scaling)
        .scale_layout(layout)
        .ue8m0(file.json("ue8m0")?.unwrap_or(false))
        .token_padding(file.json("num_token_padding")?.unwrap_or(0)))
}

pub fn check_quantize_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let x = file.of_rank("x", 2)?;
    let (producer, source) = match file.text("op")? {
        "rmsnorm" => {
            let epsilon = file.json("epsilon")?.context("the metadata has no `epsilon`")?;
            (
                Producer::RmsNorm {
                    weight: file.tensor("weight")?,
                    epsilon,
                    residual: file.optional("residual")?,
                },
                "cuda",
            )
        }
        "silu_mul" => (Producer::SiluMul, "cuda"),
        _ => (Producer::Plain, "ref"),
    };
    let case = QuantizeCase {
        quant: quant(file)?,
        producer,
        x,
        scale: scalar(file, "scale")?,
        scale_ub: scalar(file, "scale_ub")?,
    };
    let expected = HostQuantized {
        codes: file.of_rank(&format!("{source}.q"), 2)?,
        scales: file.tensor(&format!("{source}.scale"))?,
    };
    let outcome = case.run(stream, 0, None)?;
    let residual = outcome.1.as_ref().map(|_| file.tensor("cuda.residual")).transpose()?;
    if let Producer::Plain = case.producer {
        case.quantize_on_cpu(&case.x.to_f32())?.verify_exact(&expected).context("on the CPU")?;
    }
    case.verify_against(&outcome, &expected, residual.as_ref())
}

pub fn check_linear_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let (x, codes) = (file.of_rank("x", 2)?, file.of_rank("weight", 2)?);
    let (m, n, k) = (x.shape[0], codes.shape[0], codes.shape[1]);
    let config = LinearConfig::new(n, k).dtype(x.dtype).ue8m0(file.json("ue8m0")?.unwrap_or(false));
    let layer = Linear::new(stream.device(), config.clone())?;
    let case = LinearCase {
        config,
        x,
        activations: HostQuantized {
            codes: file.of_shape("x_q", &[m, k])?,
            scales: file.of_shape("x_scale", &[m, k.div_ceil(128)])?,
        },
        weight: HostQuantized { codes, scales: file.tensor(file.text("scale_name")?)? },
        bias: file.optional("bias")?,
        input_scale: None,
        input_scale_ub: None,
    };
    let expected: Vec<_> =
        file.of_shape("ref.y", &[m, n])?.to_f32().chunks(n).map(<[f32]>::to_vec).collect();
    verify_rows(&case.run(stream, &layer, 0)?, &(0..m).collect::<Vec<_>>(), &expected)
}
