//! The parameters of FP8 linear layers.

use safetensors::Dtype;

use super::shard::Stored;
use super::{Checkpoint, Quantization, file_error, tensor_error};
use crate::error::require;
use crate::fp8::{LinearParams, QuantizedTensor, WeightScaling};
use crate::{DType, Result, Stream, Tensor};

const BLOCK: usize = ferromamba_kernels::ops::fp8::BLOCK as usize;

/// One projection as it is stored.
struct Part<'a> {
    weight: Stored<'a>,
    n: usize,
    k: usize,
    scaling: WeightScaling,
    scales: Vec<f32>,
    bias: Option<Vec<f32>>,
    input_scale: Option<f32>,
    input_scale_ub: Option<f32>,
}

impl Checkpoint {
    /// Whether a layer such as `model.layers.0.mlp.up_proj` is stored in FP8. One that is not can be
    /// read with [`Self::tensor`] and passed to [`LinearParams::quantize`].
    pub fn is_quantized(&self, layer: &str) -> bool {
        let Quantization { ignored_layers, modules_to_not_convert, .. } = &self.quantization;
        let mut ignored = ignored_layers.iter().chain(modules_to_not_convert).flatten();
        let weight = self.get(&format!("{layer}.weight"));
        !ignored.any(|part| format!(".{layer}.").contains(&format!(".{part}.")))
            && weight.is_ok_and(|weight| weight.stored_as == Dtype::F8_E4M3)
    }

    /// Uploads one FP8 layer, or several stacked along their outputs, such as q, k and v.
    ///
    /// The scales are `weight_scale_inv` (which multiplies, despite its name), or else
    /// `weight_scale`. Nothing is requantised: stacked per-tensor scales become per-channel ones.
    /// A part with no bias gets zeros, and of several input scales or bounds the largest is kept.
    pub fn linear(&self, stream: &Stream, layers: &[&str]) -> Result<LinearParams> {
        require!(!layers.is_empty(), "layers", layers, "name at least one layer");
        let parts = layers.iter().map(|layer| self.part(layer)).collect::<Result<Vec<_>>>()?;
        self.check_stacking(layers, &parts)?;
        let (n, k) = (parts.iter().map(|part| part.n).sum::<usize>(), parts[0].k);

        let mut codes = Tensor::zeros(stream, DType::F8E4M3, &[n, k])?;
        let mut start = 0;
        for part in &parts {
            codes
                .view_mut()
                .narrow(0, start..start + part.n)?
                .write_bytes(stream, part.weight.bytes)?;
            start += part.n;
        }
        let (weight_scaling, scales_shape) = match (parts[0].scaling, parts.len()) {
            (WeightScaling::Block, _) => {
                (WeightScaling::Block, vec![n.div_ceil(BLOCK), k.div_ceil(BLOCK)])
            }
            (WeightScaling::PerTensor, 1) => (WeightScaling::PerTensor, vec![1]),
            _ => (WeightScaling::PerChannel, vec![n]),
        };
        let scales_of = |part: &Part<'_>| match (part.scaling, weight_scaling) {
            (WeightScaling::PerTensor, WeightScaling::PerChannel) => part.scales.repeat(part.n),
            _ => part.scales.clone(),
        };
        let scales: Vec<_> = parts.iter().flat_map(scales_of).collect();
        let bias = parts.iter().any(|part| part.bias.is_some()).then(|| {
            let of_part = |part: &Part<'_>| part.bias.clone().unwrap_or_else(|| vec![0.0; part.n]);
            Tensor::from_slice(stream, &[n], &parts.iter().flat_map(of_part).collect::<Vec<_>>())
        });
        let largest = |of: fn(&Part<'_>) -> Option<f32>| {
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
        })
    }

    fn check_stacking(&self, layers: &[&str], parts: &[Part<'_>]) -> Result<()> {
        let (first, is_block) = (&parts[0], |part: &Part<'_>| part.scaling == WeightScaling::Block);
        for (index, (layer, part)) in layers.iter().zip(parts).enumerate() {
            if part.k != first.k {
                return Err(part
                    .weight
                    .error(format!("have {} columns, to stack with `{}`", first.k, layers[0])));
            }
            if is_block(part) != is_block(first) {
                return Err(part
                    .weight
                    .error(format!("have the kind of scales that `{}` has", layers[0])));
            }
            if is_block(part) && index + 1 < parts.len() && !part.n.is_multiple_of(BLOCK) {
                return Err(part
                    .weight
                    .error(format!("have a multiple of {BLOCK} rows, to be stacked")));
            }
            if part.input_scale.is_none() && parts.iter().any(|other| other.input_scale.is_some()) {
                let rule = "be there, as it is for the layers stacked with it";
                return Err(tensor_error(
                    &self.path,
                    &format!("{layer}.input_scale"),
                    rule,
                    "it is missing",
                ));
            }
        }
        Ok(())
    }

    fn part(&self, layer: &str) -> Result<Part<'_>> {
        let find = |suffix: &str| self.find(&format!("{layer}.{suffix}"));
        let weight = self.get(&format!("{layer}.weight"))?;
        let (Dtype::F8_E4M3, &[n @ (1..), k @ (1..)]) = (weight.stored_as, weight.shape) else {
            return Err(weight.error("be a matrix of F8_E4M3"));
        };
        let (scales, must_be_blocks) = match (find("weight_scale_inv")?, find("weight_scale")?) {
            (Some(scales), _) => (scales, true),
            (None, Some(scales)) => (scales, self.quantization.weight_block_size.is_some()),
            (None, None) => {
                let (name, rule) =
                    (format!("{layer}.weight_scale_inv"), "be there, or else `weight_scale`");
                return Err(tensor_error(&self.path, &name, rule, "both are missing"));
            }
        };
        self.check_config()?;
        let blocks = [n.div_ceil(BLOCK), k.div_ceil(BLOCK)];
        let scaling = match *scales.shape {
            _ if must_be_blocks && scales.shape != blocks => {
                return Err(
                    scales.error(format!("have the shape {blocks:?}, for a weight of [{n}, {k}]"))
                );
            }
            [] | [1] | [1, 1] if !must_be_blocks => WeightScaling::PerTensor,
            _ if scales.shape == blocks => WeightScaling::Block,
            [rows] | [rows, 1] if rows == n => WeightScaling::PerChannel,
            _ => return Err(scales.error(format!("have the shape {blocks:?}, [{n}, 1] or [1]"))),
        };

        let input_scale = find("input_scale")?;
        let is_dynamic = self.quantization.activation_scheme.as_deref() == Some("dynamic");
        if let Some(stray) = input_scale.filter(|_| scaling == WeightScaling::Block || is_dynamic) {
            return Err(stray.error("be absent, since this layer's activations are dynamic"));
        }
        let input_scale = if self.is_static() {
            Some(self.get(&format!("{layer}.input_scale"))?)
        } else {
            input_scale
        };
        let bias = find("bias")?.map(|bias| match bias.shape == [n] {
            true => bias.floats(),
            false => Err(bias.error(format!("have the shape [{n}]"))),
        });
        Ok(Part {
            weight,
            n,
            k,
            scaling,
            scales: scales.floats()?,
            bias: bias.transpose()?,
            input_scale: input_scale.map(scalar).transpose()?,
            input_scale_ub: find("input_scale_ub")?.map(scalar).transpose()?,
        })
    }

    fn is_static(&self) -> bool {
        self.quantization.activation_scheme.as_deref() == Some("static")
    }

    fn check_config(&self) -> Result<()> {
        let Quantization { weight_block_size, activation_scheme, .. } = &self.quantization;
        let problem = match (weight_block_size, activation_scheme.as_deref()) {
            (Some(size), _) if *size != [BLOCK; 2] => {
                format!("weight_block_size must be [{BLOCK}, {BLOCK}], not {size:?}")
            }
            (Some(_), Some("static")) => {
                "activation_scheme must be \"dynamic\" for block-scaled weights".into()
            }
            (_, None | Some("static" | "dynamic")) => return Ok(()),
            (_, Some(other)) => {
                format!("activation_scheme must be \"static\" or \"dynamic\", not {other:?}")
            }
        };
        Err(file_error(&self.config_path(), problem))
    }
}

fn scalar(stored: Stored<'_>) -> Result<f32> {
    match stored.floats()?[..] {
        [value] => Ok(value),
        _ => Err(stored.error("have one element")),
    }
}
