//! Calls of the linear layer, and their reference.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{HostQuantized, Producer, QuantizeCase};
use crate::fp8::{
    ForcedKernel, GeneralKernel, Linear, LinearConfig, LinearKernel, LinearParams, QuantizedTensor,
    Scaling, WeightScaling,
};
use crate::harness::accuracy::{Bound, Comparison, Measured};
use crate::harness::host_tensor::round_to;
use crate::harness::plans::{Choice, every_kernel};
use crate::harness::{HostTensor, Random};
use crate::{DType, Device, Plan, Stream, Tensor};

/// A kernel that makes one choice, whatever the call.
pub fn forced_kernel(choice: Choice) -> Box<dyn LinearKernel> {
    Box::new(ForcedKernel(choice))
}

/// Every built-in kernel that a device has for a layer, forced.
pub fn kernel_variants(device: &Device, config: &LinearConfig) -> Vec<Box<dyn LinearKernel>> {
    let general: Box<dyn LinearKernel> = Box::new(GeneralKernel::default());
    let activations = if config.weight_only { config.input_dtype } else { DType::F8E4M3 };
    every_kernel(device, [activations, DType::F8E4M3])
        .into_iter()
        .map(forced_kernel)
        .chain([general])
        .collect()
}

#[derive(Clone, Debug)]
pub struct LinearCase {
    pub config: LinearConfig,
    pub x: HostTensor,
    /// `x` as the layer must quantise it.
    pub activations: HostQuantized,
    pub weight: HostQuantized,
    pub bias: Option<HostTensor>,
    pub input_scale: Option<f32>,
    pub input_scale_ub: Option<f32>,
}

pub struct LinearOnDevice {
    pub params: LinearParams,
    x: Tensor,
    pub activations: QuantizedTensor,
    workspace: Tensor,
    /// With a poisoned row after the last, and `margin` poisoned columns before each.
    out: Tensor,
    margin: usize,
}

impl LinearCase {
    /// A call on `x`, which is quantised here on the CPU.
    pub fn new(
        config: LinearConfig,
        x: HostTensor,
        weight: HostQuantized,
        input_scale_ub: Option<f32>,
    ) -> crate::Result<Self> {
        let scaling = config.activation_scaling;
        let quantize = QuantizeCase {
            scale: (scaling == Scaling::Static).then_some(0.05),
            scale_ub: input_scale_ub,
            ..QuantizeCase::new(config.quant(), Producer::Plain, x)
        };
        let mut activations = quantize.quantize_on_cpu(&quantize.x.to_f32())?;
        if let Scaling::PerToken | Scaling::PerGroup(_) = scaling {
            let rows = quantize.x.shape[0];
            let groups =
                if let Scaling::PerGroup(size) = scaling { config.k.div_ceil(size) } else { 1 };
            activations.scales.shape = vec![rows, groups];
        }
        Ok(Self {
            config,
            x: quantize.x,
            activations,
            weight,
            bias: None,
            input_scale: quantize.scale,
            input_scale_ub,
        })
    }

    /// A call whose scales differ widely between tokens and between blocks, so that a wrong one shows.
    pub fn random(config: LinearConfig, tokens: usize, seed: u64) -> crate::Result<Self> {
        let (LinearConfig { n, k, .. }, mut random) = (&config, Random::new(seed));
        let scales_shape = match config.weight_scaling {
            WeightScaling::Block => vec![n.div_ceil(128), k.div_ceil(128)],
            WeightScaling::PerChannel => vec![*n, 1],
            _ => vec![1],
        };
        let weight = HostQuantized {
            codes: random.normal(DType::F8E4M3, &[*n, *k], 0.0, 100.0),
            scales: random.uniform(DType::F32, &scales_shape, |u| 1e-3 * 8f32.powf(u)),
        };
        let groups = k.div_ceil(128);
        let spread = random.uniform(DType::F32, &[tokens, groups], |u| 0.5 * 8f32.powf(u));
        let normal = random.normal(DType::F32, &[tokens, *k], 0.0, 1.0);
        let value = |i: usize| normal.get(i) * spread.get(i / k * groups + i % k / 128);
        let x = HostTensor::from_fn(config.input_dtype, &[tokens, *k], value);
        Self::new(config.clone(), x, weight, None)
    }

    /// A block-scaled call on standard normal values, as the peers' benchmark has.
    pub fn normal(stream: &Stream, config: LinearConfig, m: usize) -> crate::Result<Self> {
        let (&LinearConfig { n, k, input_dtype, .. }, mut random) = (&config, Random::new(0));
        let weight = random.normal(DType::BF16, &[n, k], 0.0, 1.0).upload(stream)?;
        let weight = HostQuantized::download(
            stream,
            LinearParams::quantize(stream, weight.view())?.weight.view(),
        )?;
        let quantize = QuantizeCase::new(
            config.quant(),
            Producer::Plain,
            random.normal(input_dtype, &[m, k], 0.0, 1.0),
        );
        let (activations, _) = quantize.run(stream, 0, None)?;
        Ok(Self {
            config,
            x: quantize.x,
            activations,
            weight,
            bias: None,
            input_scale: None,
            input_scale_ub: None,
        })
    }

    pub fn tokens(&self) -> usize {
        self.x.shape[0]
    }

    /// Bytes of the quantised operands.
    pub fn input_bytes(&self) -> usize {
        [&self.activations, &self.weight]
            .iter()
            .map(|all| all.codes.bytes.len() + all.scales.bytes.len())
            .sum()
    }

    /// Uploads the case, with the activations' scales in the layout that the layer itself uses.
    pub fn upload(
        &self,
        stream: &Stream,
        layer: &Linear,
        margin: usize,
    ) -> crate::Result<LinearOnDevice> {
        let scalar = |value: Option<f32>| {
            value.map(|value| Tensor::from_slice(stream, &[1], &[value])).transpose()
        };
        let (tokens, scales) = (self.tokens(), &self.activations.scales);
        let mut activations = self.config.quant().allocate(stream, [tokens, self.config.k])?;
        self.activations.codes.write_to(stream, activations.codes.view_mut())?;
        if let [_, groups] = scales.shape[..] {
            for group in 0..groups {
                let column: Vec<_> =
                    (0..tokens).map(|token| scales.get(token * groups + group)).collect();
                activations.scales.view_mut().select(1, group)?.copy_from_slice(stream, &column)?;
            }
        } else {
            scales.write_to(stream, activations.scales.view_mut())?;
        }
        Ok(LinearOnDevice {
            params: LinearParams {
                ue8m0: self.config.ue8m0,
                weight_only: self.config.weight_only,
                weight: self.weight.upload(stream)?,
                weight_scaling: self.config.weight_scaling,
                bias: self.bias.as_ref().map(|bias| bias.upload(stream)).transpose()?,
                input_scale: scalar(self.input_scale)?,
                input_scale_ub: scalar(self.input_scale_ub)?,
            },
            x: self.x.upload(stream)?,
            activations,
            workspace: HostTensor::poisoned(DType::U8, &[layer.workspace_bytes(tokens)?])
                .upload(stream)?,
            out: HostTensor::poisoned(
                self.config.output_dtype,
                &[tokens + 1, margin + self.config.n],
            )
            .upload(stream)?,
            margin,
        })
    }

    /// Runs the layer on `x`, and checks that quantised activations give the same bits.
    pub fn run(&self, stream: &Stream, layer: &Linear, margin: usize) -> Result<HostTensor> {
        let run = |is_quantized| {
            let mut call = self.upload(stream, layer, margin)?;
            call.plan(stream, layer, is_quantized)?.launch()?;
            call.outcome(stream)
        };
        let whole = run(false)?;
        if !self.config.weight_only {
            super::verify_exact("the output from quantised activations", &run(true)?, &whole)?;
        }
        Ok(whole)
    }

    /// The f64 product of the dequantised operands, plus the bias, for some rows.
    pub fn reference(&self, rows: &[usize]) -> Vec<Vec<f32>> {
        let LinearConfig { n, k, weight_scaling, activation_scaling, .. } = self.config;
        let activations: Vec<Vec<f64>> = rows
            .iter()
            .map(|&row| match self.config.weight_only {
                true => self.x.values(row * k..(row + 1) * k).map(f64::from).collect(),
                false => self.activations.row(activation_scaling, row).collect(),
            })
            .collect();
        let values: Vec<f64> =
            (0..=255).map(|code| crate::F8E4M3::from_bits(code).to_f64()).collect();
        let column = |feature: usize| {
            let scale = |index: usize| match weight_scaling {
                WeightScaling::Block => {
                    self.weight.scales.get(feature / 128 * k.div_ceil(128) + index / 128)
                }
                WeightScaling::PerChannel => self.weight.scales.get(feature),
                _ => self.weight.scales.get(0),
            };
            let codes = self.weight.codes.row(feature).iter().enumerate();
            let weights: Vec<_> =
                codes.map(|(i, &code)| values[usize::from(code)] * f64::from(scale(i))).collect();
            let bias = self.bias.as_ref().map_or(0.0, |bias| f64::from(bias.get(feature)));
            let dot = |row: &Vec<f64>| {
                (row.iter().zip(&weights).map(|(a, w)| a * w).sum::<f64>() + bias) as f32
            };
            activations.iter().map(dot).collect()
        };
        let columns: Vec<Vec<f32>> = (0..n).into_par_iter().map(column).collect();
        (0..rows.len()).map(|row| columns.iter().map(|column| column[row]).collect()).collect()
    }

    /// Checks every output.
    pub fn verify(&self, out: &HostTensor) -> Result<Vec<Measured>> {
        let rows: Vec<_> = (0..self.tokens()).collect();
        verify_rows(out, &rows, &self.reference(&rows))
    }

    /// Checks up to 32 rows, spread out and including the last. The others need only be finite.
    pub fn verify_sample(&self, out: &HostTensor) -> Result<Vec<Measured>> {
        ensure!(
            (0..out.len()).into_par_iter().all(|i| out.get(i).is_finite()),
            "out is unwritten or not finite"
        );
        let rows: Vec<_> = (0..self.tokens()).rev().step_by((self.tokens() / 32 + 1) | 1).collect();
        verify_rows(out, &rows, &self.reference(&rows))
    }
}

/// Holds some rows of `out` to their unrounded reference.
pub(super) fn verify_rows(
    out: &HostTensor,
    rows: &[usize],
    reference: &[Vec<f32>],
) -> Result<Vec<Measured>> {
    let mut comparison = Comparison::default();
    let (mut difference, mut magnitude) = (0.0, 0.0);
    for (&row, expected) in rows.iter().zip(reference) {
        let pairs = || {
            out.values(row * expected.len()..(row + 1) * expected.len())
                .zip(expected.iter().copied())
        };
        comparison.add(&[("row", row)], pairs());
        for (result, expected) in pairs().filter(|(_, expected)| expected.is_finite()) {
            difference += f64::from((result - round_to(out.dtype, expected)).abs());
            magnitude += f64::from(expected.abs());
        }
    }
    let whole = if out.dtype == DType::F16 { 5e-4 } else { 3e-3 };
    let measured = comparison.check("out", Bound { whole, slice: 1e-2 }, None)?;
    ensure!(
        difference <= 1e-3 * magnitude,
        "out is off by {:.2e} in the mean, and the bound is 1e-3",
        difference / magnitude
    );
    Ok(vec![measured])
}

impl LinearOnDevice {
    /// The product alone, or the whole layer.
    pub fn plan<'a>(
        &'a mut self,
        stream: &'a Stream,
        layer: &Linear,
        is_quantized: bool,
    ) -> crate::Result<Plan<'a>> {
        let (tokens, n) = (self.x.view().shape()[0], layer.config().n);
        let out =
            self.out.view_mut().narrow(0, 0..tokens)?.narrow(1, self.margin..self.margin + n)?;
        match is_quantized {
            true => {
                layer.plan_quantized(self.params.weights(), self.activations.view(), out, stream)
            }
            false => layer.plan(
                self.params.weights(),
                self.x.view(),
                out,
                self.workspace.view_mut(),
                stream,
            ),
        }
    }

    /// Synchronises, and downloads the output. Fails if anything around it was written.
    pub fn outcome(&self, stream: &Stream) -> Result<HostTensor> {
        let all = HostTensor::download(stream, self.out.view())?;
        let (tokens, margin_bytes) = (all.shape[0] - 1, 2 * self.margin);
        let margins = (0..tokens).flat_map(|token| &all.row(token)[..margin_bytes]);
        ensure!(margins.chain(all.row(tokens)).all(|&byte| byte == 0xff), "written outside out");
        let rows: Vec<_> = (0..tokens).map(|token| &all.row(token)[margin_bytes..]).collect();
        Ok(HostTensor {
            dtype: all.dtype,
            shape: vec![tokens, all.shape[1] - self.margin],
            bytes: rows.concat(),
        })
    }
}
