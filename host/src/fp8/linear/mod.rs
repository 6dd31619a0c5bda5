//! The linear layer.

mod config;
pub mod kernel;
pub mod kernels;
mod weights;

use std::fmt;

pub use config::{LinearConfig, WeightScaling};
use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::gemm::narrow::Source;
use ferromamba_kernels::ops::{fp8, gemm};
use kernel::{LinearCall, LinearKernel};
use kernels::{FasterKernel, GeneralKernel};
pub use weights::{LinearParams, Weights};

use super::quantize::op::{bind_scales, from_row};
use super::{Quantize, Quantized, QuantizedMut, Scaling};
use crate::norm::GatedNorm;
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{
    ACTIVATIONS, CODES, FLOATS, Planner, SCALES, extents, has_aligned_rows,
};
use crate::runtime::tensor::Layout;
use crate::{DType, Device, Error, Plan, Result, Stream, View, ViewMut};

/// The parts of a workspace start on multiples of this.
const PART_ALIGN_BYTES: usize = 256;

/// `out = x · weightᵀ + bias`, with both operands in FP8, or only the weight. It holds the layer's choice of kernels
/// but no weights, so layers of one shape can share it.
pub struct Linear {
    config: LinearConfig,
    /// Those that can run the layer, in order of preference.
    kernels: Vec<Box<dyn LinearKernel>>,
    /// Why the kernels before the first of those cannot.
    refusals: Vec<String>,
}

impl Linear {
    /// The layer with the built-in kernels: whichever of the card's tuned ones should be faster for a call, and
    /// [`GeneralKernel`] for what those cannot take.
    pub fn new(device: &Device, config: LinearConfig) -> Result<Self> {
        Self::with_kernels(
            device,
            config,
            vec![Box::new(FasterKernel), Box::new(GeneralKernel::default())],
        )
    }

    /// The layer with the first of `kernels` that the device supports and that can implement it.
    /// Later ones that can too take the calls which it declines. If none can, the error has every
    /// reason.
    pub fn with_kernels(
        device: &Device,
        config: LinearConfig,
        kernels: Vec<Box<dyn LinearKernel>>,
    ) -> Result<Self> {
        config.check()?;
        require!(!kernels.is_empty(), "kernels", 0, "number at least one");
        let mut layer = Self { config, kernels: Vec::new(), refusals: Vec::new() };
        for kernel in kernels {
            let is_supported = kernel.is_supported(Some(device.info().compute_capability));
            match is_supported.and_then(|()| kernel.can_implement(&layer.config)) {
                Ok(()) => layer.kernels.push(kernel),
                Err(why) if layer.kernels.is_empty() => {
                    layer.refusals.push(format!("{}: {why}", kernel.name()))
                }
                Err(_) => {}
            }
        }
        if layer.kernels.is_empty() { Err(no_kernel(&layer.refusals)) } else { Ok(layer) }
    }

    /// What it was made with.
    pub fn config(&self) -> &LinearConfig {
        &self.config
    }

    /// The workspace that [`Self::plan`] needs for up to `tokens` rows.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        if self.config.weight_only {
            return Ok(0);
        }
        Ok(self.workspace_parts(tokens)?.1 + self.config.quant().workspace_bytes())
    }

    /// The layout and offset of the codes and of the scales, and where they end.
    fn workspace_parts(&self, tokens: usize) -> Result<([(Layout, usize); 2], usize)> {
        let k = self.config.k;
        let codes = Layout::dense(DType::F8E4M3, &[tokens, k])?;
        let (scales, scales_len) = self.config.quant().scales(tokens, k)?;
        let scales_start = codes.len().next_multiple_of(PART_ALIGN_BYTES);
        let end = (scales_start + scales_len * size_of::<f32>()).next_multiple_of(PART_ALIGN_BYTES);
        Ok(([(codes, 0), (scales, scales_start)], end))
    }

    /// Plans quantising `x`, which is `[.., k]`, and multiplying it into `out`, which is `[.., n]`.
    /// `workspace` is a u8 vector of at least [`Self::workspace_bytes`].
    pub fn plan<'a>(
        &self,
        weights: Weights<'a>,
        x: View<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (mut planner, config) = (Planner::new(stream), &self.config);
        let x = x.as_matrix("x")?;
        let [m, _] = extents("x", &x, ["tokens", "k"])?;
        let unquantized = planner.array("x", x, [m, config.k as u32], &[config.input_dtype])?;
        if config.weight_only {
            let problem = self.bind_rest(&mut planner, weights, (unquantized, m), out)?;
            return self.dispatch(LinearCall {
                config: config.clone(),
                planner,
                problem,
                unquantized: None,
            });
        }
        let is_fusable =
            ACTIVATIONS.contains(&unquantized.dtype) && has_aligned_rows(&unquantized, 16);
        let source =
            is_fusable.then_some(Source { x: unquantized, ue8m0: config.ue8m0, ..Source::ABSENT });
        let producer = |out| Quantize::new(config.quant(), x, out);
        let (quantized, launches) =
            self.quantize(&mut planner, weights, m as usize, workspace, producer)?;
        self.plan_after(planner, weights, (source, launches), quantized, out)
    }

    /// The product of what some launches leave in the workspace, or of their source if a kernel can take that.
    fn plan_after<'a>(
        &self,
        mut planner: Planner<'a>,
        weights: Weights<'a>,
        (source, launches): (Option<Source>, Vec<Launch>),
        quantized: Quantized<'a>,
        out: ViewMut<'a>,
    ) -> Result<Plan<'a>> {
        // The workspace's scales are evenly spaced.
        let problem = self.bind(&mut planner, weights, quantized, out)?.remove(0);
        // A kernel that quantises for itself does so by groups, with no bound.
        let is_usual = matches!(self.config.activation_scaling, Scaling::PerGroup(_))
            && weights.input_scale_ub.is_none();
        let unquantized = Some((source.filter(|_| is_usual), launches));
        self.dispatch(LinearCall { config: self.config.clone(), planner, problem, unquantized })
    }

    /// As [`Self::plan`], for the result of a gated norm. `out` must be a matrix.
    pub(crate) fn plan_gated<'a>(
        &self,
        weights: Weights<'a>,
        norm: GatedNorm<'a>,
        out: ViewMut<'a>,
        workspace: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (mut planner, tokens) = (Planner::new(stream), out.view().shape()[0]);
        let source = crate::gemm::normed(&norm.clone().bind(&mut planner)?, self.config.ue8m0);
        let producer = |out| Quantize::gated_norm(self.config.quant(), norm, out);
        let (quantized, launches) =
            self.quantize(&mut planner, weights, tokens, workspace, producer)?;
        self.plan_after(planner, weights, (source, launches), quantized, out)
    }

    /// The launches with which `producer` fills the workspace, and what they leave there.
    fn quantize<'a>(
        &self,
        planner: &mut Planner<'a>,
        weights: Weights<'a>,
        tokens: usize,
        workspace: ViewMut<'a>,
        producer: impl FnOnce(QuantizedMut<'a>) -> Quantize<'a>,
    ) -> Result<(Quantized<'a>, Vec<Launch>)> {
        let workspace = planner.workspace(workspace, self.workspace_bytes(tokens)?)?;
        let from = |start| workspace.narrow(0, start..workspace.shape()[0]);
        let (parts, end) = self.workspace_parts(tokens)?;
        let [codes, scales] = parts.map(|(layout, start)| Ok(from(start)?.bytes_as(layout)));
        let (codes, scales): (View<'_>, View<'_>) = (codes?, scales?);

        let quantize =
            producer(QuantizedMut { codes: ViewMut::new(codes), scales: ViewMut::new(scales) });
        let quantize =
            match (self.config.activation_scaling, weights.input_scale, weights.input_scale_ub) {
                (Scaling::Static, None, _) => {
                    let rule = "be given for static activations";
                    return Err(Error::invalid("input_scale", rule, format_args!("none")));
                }
                (Scaling::Static, Some(scale), _) => quantize.scale(scale),
                (Scaling::PerToken | Scaling::PerGroup(_), _, Some(bound)) => {
                    quantize.scale_ub(bound)
                }
                (Scaling::PerTensor, ..) => quantize.workspace(ViewMut::new(from(end)?)),
                _ => quantize,
            };
        Ok((Quantized { codes, scales }, quantize.launches(planner)?))
    }

    /// Plans multiplying activations that are already quantised, with the layer's scaling, as by a
    /// fused producer. Their scales may have any layout. It needs no workspace.
    pub fn plan_quantized<'a>(
        &self,
        weights: Weights<'a>,
        x: Quantized<'a>,
        out: ViewMut<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        require!(
            !self.config.weight_only,
            "x",
            format_args!("codes"),
            "not be quantised for a weight-only layer"
        );
        let mut planner = Planner::new(stream);
        let problems = self.bind(&mut planner, weights, x, out)?;
        let mut plans = problems.into_iter().map(|problem| {
            self.dispatch(LinearCall {
                config: self.config.clone(),
                planner: planner.clone(),
                problem,
                unquantized: None,
            })
        });
        let first = plans.next().expect("there is a range of rows")?;
        plans.try_fold(first, |plan, next| Ok(plan.then(next?)))
    }

    /// The product for each range of rows whose scales are evenly spaced.
    fn bind<'a>(
        &self,
        planner: &mut Planner<'a>,
        weights: Weights<'a>,
        x: Quantized<'a>,
        out: ViewMut<'a>,
    ) -> Result<Vec<gemm::Problem>> {
        let codes = x.codes.as_matrix("x.codes")?;
        let shape @ [m, _] =
            [extents("x.codes", &codes, ["tokens", "k"])?[0], self.config.k as u32];
        let activations = planner.array("x.codes", codes, shape, CODES)?;
        let whole = self.bind_rest(planner, weights, (activations, m), out)?;
        let ranges =
            bind_scales(planner, "x.scales", x.scales, self.config.activation_scaling, shape)?;
        let of_range = |(rows, activation_scales): (std::ops::Range<u32>, _)| {
            let [activations, out] =
                [whole.activations, whole.out].map(|all| from_row(all, rows.start));
            gemm::Problem { activations, activation_scales, out, m: rows.end - rows.start, ..whole }
        };
        Ok(ranges.into_iter().map(of_range).collect())
    }

    /// The product of `m` rows of activations, with no scales for them.
    fn bind_rest<'a>(
        &self,
        planner: &mut Planner<'a>,
        weights: Weights<'a>,
        (activations, m): (Array<2>, u32),
        out: ViewMut<'a>,
    ) -> Result<gemm::Problem> {
        let LinearConfig { activation_scaling, output_dtype, weight_only, .. } = self.config;
        let is_stray = weights.input_scale.is_some() && activation_scaling != Scaling::Static;
        require!(!is_stray, "input_scale", activation_scaling, "go with static activations");
        require!(
            !weight_only || weights.input_scale_ub.is_none(),
            "input_scale_ub",
            format_args!("one"),
            "be absent in a weight-only layer"
        );
        let takes_bound = matches!(activation_scaling, Scaling::PerToken | Scaling::PerGroup(_));
        require!(
            weights.input_scale_ub.is_none() || takes_bound,
            "input_scale_ub",
            activation_scaling,
            "go with per-token or per-group activations"
        );
        let (n, k) = (self.config.n as u32, self.config.k as u32);
        let (block_scales, channel_scales) =
            self.bind_weight_scales(planner, weights.weight.scales)?;
        Ok(gemm::Problem {
            activations,
            activation_scales: Array::ABSENT,
            weights: planner.array("weight.codes", weights.weight.codes, [n, k], CODES)?,
            block_scales,
            channel_scales,
            bias: planner.optional("bias", weights.bias, [n], FLOATS)?,
            out: planner.array(
                "out",
                out.into_view().as_matrix("out")?,
                [m, n],
                &[output_dtype],
            )?,
            m,
            n,
            k,
        })
    }

    /// The scales by block and by channel, of which one is absent.
    fn bind_weight_scales<'a>(
        &self,
        planner: &mut Planner<'a>,
        scales: View<'a>,
    ) -> Result<(Array<2>, Array<1>)> {
        const ARGUMENT: &str = "weight.scales";
        let shape = [self.config.n as u32, self.config.k as u32];
        Ok(match self.config.weight_scaling {
            WeightScaling::Block => {
                let blocks = shape.map(|extent| extent.div_ceil(fp8::BLOCK));
                (planner.array(ARGUMENT, scales, blocks, SCALES)?, Array::ABSENT)
            }
            WeightScaling::PerTensor => (
                bind_scales(planner, ARGUMENT, scales, Scaling::PerTensor, shape)?[0].1,
                Array::ABSENT,
            ),
            WeightScaling::PerChannel => {
                let scales =
                    if let [_, 1] = scales.shape() { scales.select(1, 0)? } else { scales };
                (Array::ABSENT, planner.array(ARGUMENT, scales, [shape[0]], SCALES)?)
            }
        })
    }

    fn dispatch<'a>(&self, mut call: LinearCall<'a>) -> Result<Plan<'a>> {
        if call.tokens() == 0 {
            // SAFETY: there is nothing to launch.
            return Ok(unsafe { call.planner.finish(Vec::new()) });
        }
        let mut refusals = self.refusals.clone();
        for kernel in &self.kernels {
            if !refusals.is_empty() {
                call.planner.note_declined(refusals.join("; "));
            }
            match kernel.plan(&call) {
                Err(Error::Unsupported { subject, reason }) => {
                    refusals.push(format!("{subject}: {reason}"))
                }
                result => return result,
            }
        }
        Err(no_kernel(&refusals))
    }
}

fn no_kernel(refusals: &[String]) -> Error {
    Error::unsupported("each of the layer's kernels", refusals.join("; "))
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels: Vec<_> = self.kernels.iter().map(|kernel| kernel.name()).collect();
        f.debug_struct("Linear").field("config", &self.config).field("kernels", &kernels).finish()
    }
}
