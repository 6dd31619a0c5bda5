//! The f64 reference of a whole mixer, for a few tokens from an empty slot.

use anyhow::Result;
use rayon::prelude::*;

use super::HostTensor;
use super::accuracy::{Bound, Comparison, Measured};
use super::fp8::HostQuantized;
use super::host_tensor::round_to;
use crate::fp8::BLOCK;
use crate::mixer::{Mamba2Mixer, Projection};
use crate::{DType, Stream, Tensor};

type Rows = Vec<Vec<f64>>;

fn silu(value: f64) -> f64 {
    value / (1.0 + (-value).exp())
}

/// The values that a row has once it is quantised by groups.
fn quantized(row: &[f64]) -> Vec<f64> {
    let group = |values: &[f64]| -> Vec<_> {
        let scale =
            values.iter().fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs())) / 448.0;
        let code = |value: &f64| f64::from(round_to(DType::F8E4M3, (value / scale) as f32));
        values.iter().map(|value| code(value) * scale).collect()
    };
    row.chunks(BLOCK).flat_map(group).collect()
}

fn project(stream: &Stream, projection: &Projection, rows: Rows) -> Result<Rows> {
    let k = rows[0].len();
    let weight = match projection {
        Projection::Dense(weight, _) => HostTensor::download(stream, weight.view())?.to_f32(),
        Projection::Fp8(params) => {
            let HostQuantized { codes, scales } =
                HostQuantized::download(stream, params.weight.view())?;
            let scale = |i: usize| scales.get(i / k / BLOCK * k.div_ceil(BLOCK) + i % k / BLOCK);
            (0..codes.len()).into_par_iter().map(|i| codes.get(i) * scale(i)).collect()
        }
    };
    let times = |row: &Vec<f64>| {
        let dot = |weights: &[f32]| row.iter().zip(weights).map(|(x, &w)| x * f64::from(w)).sum();
        weight.par_chunks(k).map(dot).collect()
    };
    Ok(rows.iter().map(times).collect())
}

/// The outputs of a [`random_mixer`](super::layers::random_mixer) for one sequence's rows.
fn reference(stream: &Stream, mixer: &Mamba2Mixer, x: Rows) -> Result<Rows> {
    let (config, weights) = (mixer.config(), mixer.weights());
    let values = |tensor: Option<&Tensor>| -> Result<Vec<f64>> {
        let tensor = HostTensor::download(stream, tensor.expect("a random mixer has it").view())?;
        Ok(tensor.to_f32().into_iter().map(f64::from).collect())
    };
    let [filter, a, d, dt_bias] = [&weights.conv_weight, &weights.a, &weights.d, &weights.dt_bias]
        .map(|all| values(Some(all)));
    let (filter, a, d, dt_bias) = (filter?, a?, d?, dt_bias?);
    let (bias, norm) = (values(weights.conv_bias.as_ref())?, values(weights.norm_weight.as_ref())?);
    let ([heads, headdim, dstate], inner) = (config.state_shape, config.inner());
    let (channels, width) = (config.conv_channels(), config.conv_width);

    // Only the input is quantised here. The norm's result has bf16's errors, which would change its codes.
    let is_fp8 = matches!(weights.in_proj, Projection::Fp8(_));
    let x = if is_fp8 { x.iter().map(|row| quantized(row)).collect() } else { x };
    let projected = project(stream, &weights.in_proj, x)?;
    let (mut state, mut normed) = (vec![0.0; inner * dstate], Rows::new());
    for (t, row) in projected.iter().enumerate() {
        let convolve = |channel: usize| {
            let taps =
                filter[channel * width..][..width].iter().rev().zip(projected[..=t].iter().rev());
            silu(bias[channel] + taps.map(|(tap, row)| tap * row[inner + channel]).sum::<f64>())
        };
        let xbc: Vec<f64> = (0..channels).map(convolve).collect();
        let advance = |(i, state): (usize, &mut [f64])| {
            let (head, x) = (i / headdim, xbc[i]);
            let step = (row[inner + channels + head] + dt_bias[head]).exp().ln_1p();
            let group = head / (heads / config.groups);
            let [b, c] = [0, config.groups].map(|before| &xbc[inner + (before + group) * dstate..]);
            let mut y = d[head] * x;
            for n in 0..dstate {
                state[n] = (a[head] * step).exp() * state[n] + step * x * b[n];
                y += state[n] * c[n];
            }
            y * silu(row[i])
        };
        let mut gated: Vec<f64> = state.par_chunks_mut(dstate).enumerate().map(advance).collect();
        for group in gated.chunks_mut(inner / config.norm_groups) {
            let mean = group.iter().map(|value| value * value).sum::<f64>() / group.len() as f64;
            group.iter_mut().for_each(|value| *value /= (mean + f64::from(config.epsilon)).sqrt());
        }
        normed.push(gated.iter().zip(&norm).map(|(value, weight)| value * weight).collect());
    }
    project(stream, &weights.out_proj, normed)
}

/// Holds `out` to the reference for `x`, which starts a sequence.
pub fn verify(
    stream: &Stream,
    mixer: &Mamba2Mixer,
    x: &HostTensor,
    out: &HostTensor,
) -> Result<Measured> {
    let rows = |all: &HostTensor| -> Rows {
        let values = all.to_f32();
        values
            .chunks(all.shape[1])
            .map(|row| row.iter().map(|&value| value.into()).collect())
            .collect()
    };
    let expected = reference(stream, mixer, rows(x))?.concat();
    let expected = HostTensor::from_fn(DType::F32, &out.shape, |i| expected[i] as f32);
    // Rounding the norm's result to e4m3 adds 2.6%.
    let is_fp8 = matches!(mixer.weights().out_proj, Projection::Fp8(_));
    let whole = if is_fp8 { 4e-2 } else { 2e-2 };
    Comparison::by_row(out, &expected).check("out", Bound { whole, slice: 2.0 * whole }, None)
}
