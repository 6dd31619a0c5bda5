//! Calls of the quantiser, alone or fused, and their reference.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{HostQuantized, verify_exact};
use crate::fp8::{CpuQuantize, QuantFp8, Quantize, QuantizedTensor, ScaleLayout, Scaling};
use crate::harness::HostTensor;
use crate::harness::accuracy::Measured;
use crate::harness::host_tensor::round_to;
use crate::norm::RmsNorm;
use crate::{DType, Stream, Tensor, Tier};

#[derive(Clone, Debug)]
pub enum Producer {
    Plain,
    RmsNorm { weight: HostTensor, epsilon: f32, residual: Option<HostTensor> },
    SiluMul,
}

#[derive(Clone, Debug)]
pub struct QuantizeCase {
    pub quant: QuantFp8,
    pub producer: Producer,
    /// A matrix.
    pub x: HostTensor,
    pub scale: Option<f32>,
    pub scale_ub: Option<f32>,
}

pub struct QuantizeOnDevice {
    quant: QuantFp8,
    /// Poisoned columns before each row of `x`.
    margin: usize,
    x: Tensor,
    norm: Option<(Tensor, f32)>,
    is_silu_mul: bool,
    residual: Option<Tensor>,
    scale: Option<Tensor>,
    scale_ub: Option<Tensor>,
    pub out: QuantizedTensor,
}

impl QuantizeCase {
    pub fn new(quant: QuantFp8, producer: Producer, x: HostTensor) -> Self {
        Self { quant, producer, x, scale: None, scale_ub: None }
    }

    /// The shape of the values.
    pub fn shape(&self) -> [usize; 2] {
        [
            self.x.shape[0],
            self.x.shape[1] / if matches!(self.producer, Producer::SiluMul) { 2 } else { 1 },
        ]
    }

    /// Uploads the case. The codes start as NaN.
    pub fn upload(&self, stream: &Stream, margin: usize) -> crate::Result<QuantizeOnDevice> {
        let scalar = |value: Option<f32>| {
            value.map(|value| Tensor::from_slice(stream, &[1], &[value])).transpose()
        };
        let (norm, residual) = match &self.producer {
            Producer::RmsNorm { weight, epsilon, residual } => (
                Some((weight.upload(stream)?, *epsilon)),
                residual.as_ref().map(|r| r.upload(stream)).transpose()?,
            ),
            _ => (None, None),
        };
        let mut out = self.quant.allocate(stream, self.shape())?;
        HostTensor::poisoned(DType::F8E4M3, out.codes.view().shape())
            .write_to(stream, out.codes.view_mut())?;
        Ok(QuantizeOnDevice {
            quant: self.quant,
            margin,
            x: HostTensor::side_by_side(&[&self.x], margin, 0).upload(stream)?,
            norm,
            is_silu_mul: matches!(self.producer, Producer::SiluMul),
            residual,
            scale: scalar(self.scale)?,
            scale_ub: scalar(self.scale_ub)?,
            out,
        })
    }

    /// Uploads the case and runs it once. Gives the result, and the new residual if there is one.
    pub fn run(
        &self,
        stream: &Stream,
        margin: usize,
        tier: Option<Tier>,
    ) -> crate::Result<(HostQuantized, Option<HostTensor>)> {
        let mut call = self.upload(stream, margin)?;
        let op = call.op()?;
        match tier {
            Some(tier) => op.tier(tier).plan(stream)?.launch()?,
            None => op.plan(stream)?.launch()?,
        }
        call.outcome(stream)
    }

    /// The values to be quantised, from the definition in f64, and the new residual.
    pub fn values(&self) -> (Vec<f32>, Option<HostTensor>) {
        let ([rows, columns], dtype) = (self.shape(), self.x.dtype);
        let round = |value: f64| f64::from(round_to(dtype, value as f32));
        let is_static = self.quant.scaling == Scaling::Static;
        let round_if_static = |value: f64| if is_static { round(value) } else { value };
        let x = |index: usize| f64::from(self.x.get(index));
        match &self.producer {
            Producer::Plain => (self.x.to_f32(), None),
            Producer::SiluMul => {
                let value = |i: usize| {
                    let (gate, up) =
                        (x(i + i / columns * columns), x(i + (i / columns + 1) * columns));
                    round_if_static(round_if_static(gate / (1.0 + (-gate).exp())) * up) as f32
                };
                ((0..rows * columns).map(value).collect(), None)
            }
            Producer::RmsNorm { weight, epsilon, residual } => {
                let sum = |i: usize| {
                    residual
                        .as_ref()
                        .map_or(self.x.get(i), |residual| self.x.get(i) + residual.get(i))
                };
                let mut values = Vec::with_capacity(rows * columns);
                for row in 0..rows {
                    let h: Vec<_> = (0..columns)
                        .map(|i| round_if_static(sum(row * columns + i).into()))
                        .collect();
                    let rms = (h.iter().map(|h| h * h).sum::<f64>() / columns as f64
                        + f64::from(*epsilon))
                    .sqrt();
                    let z = h.iter().map(|h| if is_static { h / rms } else { round(h / rms) });
                    values.extend(
                        z.zip(weight.values(0..columns))
                            .map(|(z, w)| round(z * f64::from(w)) as f32),
                    );
                }
                (values, residual.as_ref().map(|_| HostTensor::from_fn(dtype, &self.x.shape, sum)))
            }
        }
    }

    /// What the CPU quantiser makes of `values`.
    pub fn quantize_on_cpu(&self, values: &[f32]) -> crate::Result<HostQuantized> {
        let (shape @ [_, columns], quant) =
            (self.shape(), self.quant.scale_layout(ScaleLayout::RowMajor));
        let bound = match self.producer {
            Producer::SiluMul => self.scale_ub.map(|bound| bound * 448.0),
            _ => self.scale_ub,
        };
        let op = CpuQuantize::new(quant, values, shape);
        let op = self.scale.map_or(op, |scale| op.scale(scale));
        let result = bound.map_or(op, |bound| op.scale_ub(bound)).run()?;
        let padded_rows = result.codes.len().checked_div(columns).unwrap_or(0);
        Ok(HostQuantized {
            codes: HostTensor::new(&[padded_rows, columns], &result.codes),
            scales: HostTensor::vector(&result.scales),
        })
    }

    /// Holds an outcome to the reference.
    pub fn verify(&self, outcome: &(HostQuantized, Option<HostTensor>)) -> Result<Vec<Measured>> {
        let (values, residual) = self.values();
        self.verify_against(outcome, &self.quantize_on_cpu(&values)?, residual.as_ref())
    }

    /// Holds the last 64 rows of a result with no residual or padding to the reference. The other
    /// rows need only be written.
    pub fn verify_last_rows(&self, result: &HostQuantized) -> Result<()> {
        ensure!(!result.codes.bytes.contains(&0xff), "the codes are unwritten or NaN");
        let rows = self.x.shape[0].saturating_sub(64)..self.x.shape[0];
        let (mut quant, mut scale, mut scales) = (self.quant, self.scale, result.scales.clone());
        match quant.scaling {
            Scaling::Static => {}
            Scaling::PerTensor => {
                let amax = (0..self.x.len())
                    .into_par_iter()
                    .map(|i| self.x.get(i).abs())
                    .reduce(|| 0.0, f32::max);
                (quant.scaling, scale) = (Scaling::Static, Some(amax / 448.0));
            }
            _ => scales = scales.rows(rows.clone()),
        }
        let last = Self {
            quant,
            scale,
            x: self.x.rows(rows.clone()),
            producer: self.producer.clone(),
            ..*self
        };
        last.verify(&(HostQuantized { codes: result.codes.rows(rows), scales }, None)).map(drop)
    }

    pub(super) fn verify_against(
        &self,
        (result, residual): &(HostQuantized, Option<HostTensor>),
        expected: &HostQuantized,
        expected_residual: Option<&HostTensor>,
    ) -> Result<Vec<Measured>> {
        if let Some((residual, expected)) = residual.as_ref().zip(expected_residual) {
            verify_exact("the residual", residual, expected)?;
        }
        Ok(vec![match self.producer {
            Producer::Plain => result
                .verify_exact(expected)
                .map(|()| Measured { tensor: "codes and scales", error: 0.0 })?,
            _ => {
                result.verify_close(expected, self.quant.scaling, self.x.shape[0], self.x.dtype)?
            }
        }])
    }
}

impl QuantizeOnDevice {
    /// The call.
    pub fn op(&mut self) -> crate::Result<Quantize<'_>> {
        let x = self.x.view().narrow(1, self.margin..self.x.view().shape()[1])?;
        let out = self.out.view_mut();
        let mut op = match &self.norm {
            Some((weight, epsilon)) => {
                let mut norm = RmsNorm::new(x, weight.view(), *epsilon);
                if let Some(residual) = &mut self.residual {
                    norm = norm.residual(residual.view_mut());
                }
                Quantize::rms_norm(self.quant, norm, out)
            }
            None if self.is_silu_mul => Quantize::silu_mul(self.quant, x, out),
            None => Quantize::new(self.quant, x, out),
        };
        if let Some(scale) = &self.scale {
            op = op.scale(scale.view());
        }
        if let Some(bound) = &self.scale_ub {
            op = op.scale_ub(bound.view());
        }
        Ok(op)
    }

    /// Synchronises, and downloads the result and the residual.
    pub fn outcome(&self, stream: &Stream) -> crate::Result<(HostQuantized, Option<HostTensor>)> {
        let residual =
            self.residual.as_ref().map(|residual| HostTensor::download(stream, residual.view()));
        Ok((HostQuantized::download(stream, self.out.view())?, residual.transpose()?))
    }
}
