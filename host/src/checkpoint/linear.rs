//! The parameters of FP8 linear layers.

use std::borrow::Cow;

use safetensors::Dtype;

use super::quantization::Scheme;
use super::shard::Stored;
use super::{Checkpoint, Cut, tensor_error};
use crate::fp8::{BLOCK, LinearParams, QuantizedTensor, WeightScaling};
use crate::runtime::error::require;
use crate::{DType, Result, Stream, Tensor};

// Each tensor's names, by quantiser. The first that is there counts.
const WEIGHT_SCALE: [&str; 4] = ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"];
const INPUT_SCALE: [&str; 3] = ["input_scale", "activation_scale", "qscale_act"];
const OTHERS: [&str; 3] = ["weight", "bias", "input_scale_ub"];
/// Stored with a projection, but for attention's cache.
const ATTENTION_SCALES: [&str; 5] = ["q_scale", "k_scale", "v_scale", "kv_scale", "output_scale"];
const ZERO_POINTS: [&str; 2] = ["weight_zero_point", "input_zero_point"];

/// One projection as it is stored.
struct Stacked<'a> {
    weight: Stored<'a>,
    codes: Cow<'a, [u8]>,
    n: usize,
    k: usize,
    scaling: WeightScaling,
    scales: Vec<f32>,
    bias: Option<Vec<f32>>,
    input_scale: Option<f32>,
    input_scale_ub: Option<f32>,
    ue8m0: bool,
    weight_only: bool,
}

impl Stacked<'_> {
    /// Some of its codes as they are, with the cut's factors in their scales.
    fn cut(self, cut: &Cut) -> Result<Self> {
        let ([n, k], rows) = (cut.shape(), Vec::from_iter(cut.each_row()));
        let (scaling, scales) = match self.scaling {
            WeightScaling::Block => {
                let columns = cut.columns.start / BLOCK..cut.columns.end.div_ceil(BLOCK);
                let is_alike = |block: &[(usize, f32)]| {
                    block
                        .iter()
                        .all(|row| (row.0 / BLOCK, row.1) == (block[0].0 / BLOCK, block[0].1))
                };
                if !rows.chunks(BLOCK).all(is_alike) || !cut.columns.start.is_multiple_of(BLOCK) {
                    return Err(self
                        .weight
                        .error(format!("be sharded and multiplied in whole blocks of {BLOCK}")));
                }
                let blocks: Vec<_> = rows
                    .iter()
                    .step_by(BLOCK)
                    .map(|&(row, factor)| (row / BLOCK..row / BLOCK + 1, factor))
                    .collect();
                let cut = Cut {
                    whole: cut.whole.map(|extent| extent.div_ceil(BLOCK)),
                    rows: blocks,
                    columns,
                };
                (WeightScaling::Block, cut.apply(&self.scales, |scale, factor| scale * factor))
            }
            _ => (
                WeightScaling::PerChannel,
                rows.iter()
                    .map(|&(row, factor)| self.scales[row % self.scales.len()] * factor)
                    .collect(),
            ),
        };
        Ok(Self {
            codes: cut.apply(&self.codes, |code, _| code).into(),
            n,
            k,
            scaling,
            scales,
            ..self
        })
    }
}

impl Checkpoint {
    /// Whether a layer such as `model.layers.0.mlp.up_proj` is stored in FP8. One that is not can be
    /// read with [`Self::tensor`] and passed to [`LinearParams::quantize`].
    pub fn is_quantized(&self, layer: &str) -> bool {
        let scheme = self.quantization().and_then(|quantization| quantization.scheme(layer));
        let weight = self.get(&format!("{layer}.weight"));
        !matches!(scheme, Ok(None)) && weight.is_ok_and(|weight| weight.stored_as == Dtype::F8_E4M3)
    }

    /// Uploads one FP8 layer, or several stacked along their outputs, such as q, k and v.
    ///
    /// Nothing is requantised: stacked per-tensor scales become per-channel ones.
    /// A part with no bias gets zeros, and of several input scales or bounds the largest is kept.
    pub fn linear(&self, stream: &Stream, layers: &[&str]) -> Result<LinearParams> {
        require!(!layers.is_empty(), "layers", layers, "name at least one layer");
        let parts = layers.iter().map(|layer| self.part(layer)).collect::<Result<Vec<_>>>()?;
        self.check_stacking(layers, &parts)?;
        Self::upload(stream, &parts)
    }

    /// Uploads parts of FP8 layers, stacked and without their biases. They multiply their inputs by
    /// `input_factor`, which is among the cuts' factors.
    pub(super) fn cut_linear(
        &self,
        stream: &Stream,
        cuts: &[(String, Cut)],
        input_factor: f32,
    ) -> Result<LinearParams> {
        let (mut layers, mut parts) = (Vec::new(), Vec::new());
        for (layer, cut) in cuts {
            let mut part = Stacked { bias: None, ..self.part(layer)? };
            [part.input_scale, part.input_scale_ub] = [part.input_scale, part.input_scale_ub]
                .map(|value| Some(value? / input_factor.abs()));
            layers.push(layer.as_str());
            parts.push(if cut.is_whole() { part } else { part.cut(cut)? });
        }
        self.check_stacking(&layers, &parts)?;
        Self::upload(stream, &parts)
    }

    fn upload(stream: &Stream, parts: &[Stacked<'_>]) -> Result<LinearParams> {
        let (n, k) = (parts.iter().map(|part| part.n).sum::<usize>(), parts[0].k);

        let mut codes = Tensor::zeros(stream, DType::F8E4M3, &[n, k])?;
        let mut start = 0;
        for part in parts {
            codes.view_mut().narrow(0, start..start + part.n)?.write_bytes(stream, &part.codes)?;
            start += part.n;
        }
        let (weight_scaling, scales_shape) = match (parts[0].scaling, parts.len()) {
            (WeightScaling::Block, _) => {
                (WeightScaling::Block, vec![n.div_ceil(BLOCK), k.div_ceil(BLOCK)])
            }
            (WeightScaling::PerTensor, 1) => (WeightScaling::PerTensor, vec![1]),
            _ => (WeightScaling::PerChannel, vec![n]),
        };
        let scales_of = |part: &Stacked<'_>| match (part.scaling, weight_scaling) {
            (WeightScaling::PerTensor, WeightScaling::PerChannel) => part.scales.repeat(part.n),
            _ => part.scales.clone(),
        };
        let scales: Vec<_> = parts.iter().flat_map(scales_of).collect();
        let bias = parts.iter().any(|part| part.bias.is_some()).then(|| {
            let of_part =
                |part: &Stacked<'_>| part.bias.clone().unwrap_or_else(|| vec![0.0; part.n]);
            Tensor::from_slice(stream, &[n], &parts.iter().flat_map(of_part).collect::<Vec<_>>())
        });
        let largest = |of: fn(&Stacked<'_>) -> Option<f32>| {
            let value = parts.iter().filter_map(of).reduce(f32::max);
            value.map(|value| Tensor::from_slice(stream, &[1], &[value])).transpose()
        };
        Ok(LinearParams {
            weight: QuantizedTensor {
                codes,
                scales: Tensor::from_slice(stream, &scales_shape, &scales)?,
            },
            weight_scaling,
            bias: bias.transpose()?,
            input_scale: largest(|part| part.input_scale)?,
            input_scale_ub: largest(|part| part.input_scale_ub)?,
            ue8m0: parts[0].ue8m0,
            weight_only: parts[0].weight_only,
        })
    }

    fn check_stacking(&self, layers: &[&str], parts: &[Stacked<'_>]) -> Result<()> {
        let (first, is_block) =
            (&parts[0], |part: &Stacked<'_>| part.scaling == WeightScaling::Block);
        let kind = |part: &Stacked<'_>| (is_block(part), part.ue8m0, part.weight_only);
        for (index, (layer, part)) in layers.iter().zip(parts).enumerate() {
            if part.k != first.k {
                return Err(part
                    .weight
                    .error(format!("have {} columns, to stack with `{}`", first.k, layers[0])));
            }
            if kind(part) != kind(first) {
                return Err(part
                    .weight
                    .error(format!("have the kind of scales that `{}` has", layers[0])));
            }
            if is_block(part) && index + 1 < parts.len() && !part.n.is_multiple_of(BLOCK) {
                return Err(part
                    .weight
                    .error(format!("have a multiple of {BLOCK} rows, to be stacked")));
            }
            let optional: [(_, fn(&Stacked<'_>) -> _); 2] = [
                ("input_scale", |part| part.input_scale),
                ("input_scale_ub", |part| part.input_scale_ub),
            ];
            for (name, of) in optional {
                if of(part).is_none() && parts.iter().any(|other| of(other).is_some()) {
                    let rule = "be there, as it is for the layers stacked with it";
                    return Err(tensor_error(
                        &self.path,
                        &format!("{layer}.{name}"),
                        rule,
                        "it is missing",
                    ));
                }
            }
        }
        Ok(())
    }

    fn part(&self, layer: &str) -> Result<Stacked<'_>> {
        let scheme = self.quantization()?.scheme(layer)?.unwrap_or_default();
        let find = |names: &[&str]| {
            names
                .iter()
                .find_map(|name| self.find(&format!("{layer}.{name}")).transpose())
                .transpose()
        };
        let missing = |name: &str, rule| {
            tensor_error(&self.path, &format!("{layer}.{name}"), rule, "it is missing")
        };
        let weight = self.get(&format!("{layer}.weight"))?;
        let (Dtype::F8_E4M3, &[n @ (1..), k @ (1..)]) = (weight.stored_as, weight.shape) else {
            return Err(weight.error("be a matrix of F8_E4M3"));
        };
        self.check_all_used(&format!("{layer}."), |name| {
            let is_zero = || {
                find(&[name])
                    .is_ok_and(|all| all.is_some_and(|all| all.bytes.iter().all(|&byte| byte == 0)))
            };
            [&WEIGHT_SCALE[..], &INPUT_SCALE, &OTHERS, &ATTENTION_SCALES].concat().contains(&name)
                || ZERO_POINTS.contains(&name) && is_zero()
        })?;
        let scales = find(&WEIGHT_SCALE)?
            .ok_or_else(|| missing(WEIGHT_SCALE[0], "be there, or else `weight_scale`"))?;
        let input_scale = find(&INPUT_SCALE)?;
        let prefers_blocks = self.contains(&format!("{layer}.{}", WEIGHT_SCALE[0]))
            && scheme.has_static_activations != Some(true);
        let scaling = weight_scaling(scales, [n, k], scheme.weights, prefers_blocks)?;

        if let Some(stray) =
            input_scale.or(find(&["input_scale_ub"])?).filter(|_| scheme.weight_only)
        {
            return Err(stray.error("be absent, since this layer's activations are not quantised"));
        }
        let is_dynamic =
            scaling == WeightScaling::Block || scheme.has_static_activations == Some(false);
        match input_scale {
            Some(stray) if is_dynamic => {
                return Err(stray.error("be absent, since this layer's activations are dynamic"));
            }
            None if scheme.has_static_activations == Some(true) => {
                return Err(missing(INPUT_SCALE[0], "be there"));
            }
            _ if scheme.ue8m0 && scaling != WeightScaling::Block => {
                return Err(scales.error("be by blocks, for a `scale_fmt` of ue8m0"));
            }
            _ => {}
        }
        let input_scale_ub = bound(find(&["input_scale_ub"])?, &scheme)?;
        if let (Some(scale), Some(_)) = (input_scale, input_scale_ub) {
            return Err(scale.error("be absent, since only dynamic activations can have a bound"));
        }
        let bias = find(&["bias"])?.map(|bias| match bias.shape == [n] {
            true => bias.floats(),
            false => Err(bias.error(format!("have the shape [{n}]"))),
        });
        Ok(Stacked {
            weight,
            codes: weight.bytes.into(),
            n,
            k,
            scaling,
            scales: scales.floats()?,
            bias: bias.transpose()?,
            input_scale: input_scale.map(scalar).transpose()?,
            input_scale_ub,
            ue8m0: scheme.ue8m0,
            weight_only: scheme.weight_only,
        })
    }
}

/// What the scales' shape says, which must be what is `stated`. A small weight's may fit several.
fn weight_scaling(
    scales: Stored<'_>,
    [n, k]: [usize; 2],
    stated: Option<WeightScaling>,
    prefers_blocks: bool,
) -> Result<WeightScaling> {
    use WeightScaling::{Block, PerChannel, PerTensor};
    let blocks @ [rows, columns] = [n.div_ceil(BLOCK), k.div_ceil(BLOCK)];
    let fits = |scaling: &WeightScaling| match scaling {
        Block => scales.shape == blocks || scales.shape == [rows, 1, columns, 1],
        PerChannel => scales.shape == [n] || scales.shape == [n, 1],
        PerTensor => scales.shape.iter().all(|&extent| extent == 1),
    };
    let all = if prefers_blocks {
        [Block, PerTensor, PerChannel]
    } else {
        [PerTensor, Block, PerChannel]
    };
    let allowed: Vec<_> =
        all.into_iter().filter(|&scaling| stated.is_none_or(|stated| stated == scaling)).collect();
    allowed.iter().copied().find(fits).ok_or_else(|| {
        let shape = |scaling: &_| match scaling {
            Block => format!("{blocks:?}"),
            PerChannel => format!("[{n}, 1]"),
            PerTensor => "[1]".into(),
        };
        let shapes: Vec<_> = allowed.iter().map(shape).collect();
        scales.error(format!("have the shape {}, for a weight of [{n}, {k}]", shapes.join(" or ")))
    })
}

fn bound(stored: Option<Stored<'_>>, scheme: &Scheme) -> Result<Option<f32>> {
    let Some(stored) = stored else { return Ok(scheme.activation_bound.or(scheme.default_bound)) };
    match (scalar(stored)?, scheme.activation_bound) {
        (value, Some(stated)) if value != stated => {
            Err(stored.error(format!("hold {stated}, the `activation_scale_ub`, and not {value}")))
        }
        (value, _) => Ok(Some(value)),
    }
}

fn scalar(stored: Stored<'_>) -> Result<f32> {
    match stored.floats()?[..] {
        [value] => Ok(value),
        _ => Err(stored.error("have one element")),
    }
}
