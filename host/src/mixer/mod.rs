//! A whole Mamba2 layer, and the bookkeeping that serves requests with a stack of them.
//!
//! ```text
//! z, x, B, C, dt = in_proj(input)
//! x, B, C        = silu(conv(x, B, C))
//! output         = out_proj(gated_norm(recurrence(x, dt, B, C), z))
//! ```
//!
//! A [`Batcher`] turns plain requests into steps. For each: [`Batcher::begin`], every layer's
//! [`Mamba2Mixer::plan`], sampling, and [`Batcher::finish`], or else [`Batcher::abort`].

mod batcher;
mod config;
#[cfg(feature = "checkpoint")]
mod fingerprint;
mod prefixes;
mod progress;
mod projection;
mod request;
mod step;

use std::sync::atomic::{AtomicU64, Ordering};

pub use batcher::Batcher;
pub use config::{BatcherConfig, MixerConfig};
pub use projection::Projection;
use projection::Projector;
pub use request::{Request, Row};
pub use step::{Step, StepShape};

use crate::cache::LayerMut;
use crate::conv::{ConvPrefill, ConvUpdate, Filter};
use crate::norm::GatedNorm;
use crate::runtime::error::require;
use crate::runtime::plan::FLOATS;
use crate::ssd::{Decode, Inputs, Prefill};
use crate::{DType, Device, Plan, Result, Stream, Tensor, View, ViewMut};

/// A mixer's parameters, under their names in `transformers`. With `inner = heads * headdim` and
/// `channels = inner + 2 * groups * dstate`:
#[derive(Debug)]
pub struct MixerWeights {
    /// `[inner + channels + heads, hidden]`.
    pub in_proj: Projection,
    /// `[channels, conv_width]`, fastest in bf16.
    pub conv_weight: Tensor,
    /// `[channels]`, fastest in bf16.
    pub conv_bias: Option<Tensor>,
    /// `[heads]` of f32: `-exp(A_log)`.
    pub a: Tensor,
    /// `[heads]`.
    pub d: Tensor,
    /// `[heads]`.
    pub dt_bias: Tensor,
    /// `[inner]` of bf16.
    pub norm_weight: Tensor,
    /// `[hidden, inner]`.
    pub out_proj: Projection,
}

/// One Mamba2 layer with its weights. Activations are bf16, and decode is by ReplaySSM.
#[derive(Debug)]
pub struct Mamba2Mixer {
    /// No other mixer has it.
    id: u64,
    #[cfg(feature = "checkpoint")]
    fingerprint: std::sync::OnceLock<blake3::Hash>,
    config: MixerConfig,
    in_proj: Projector,
    conv_weight: Tensor,
    conv_bias: Option<Tensor>,
    a: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    out_proj: Projector,
}

/// One region of a step's tokens, on its way from the projection to the norm.
struct Region<'a> {
    xbc: View<'a>,
    convolved: View<'a>,
    inputs: Inputs<'a>,
    scanned: View<'a>,
}

impl Mamba2Mixer {
    /// Checks the weights, and chooses the projections' kernels.
    pub fn new(device: &Device, config: MixerConfig, weights: MixerWeights) -> Result<Self> {
        config.check()?;
        let MixerWeights { in_proj, conv_weight, conv_bias, a, d, dt_bias, norm_weight, out_proj } =
            weights;
        let (heads, channels, inner) =
            (config.state_shape[0], config.conv_channels(), config.inner());
        let expected: [(_, _, &[usize], _); 6] = [
            ("conv_weight", Some(&conv_weight), &[channels, config.conv_width], FLOATS),
            ("conv_bias", conv_bias.as_ref(), &[channels], FLOATS),
            ("a", Some(&a), &[heads], &[DType::F32]),
            ("d", Some(&d), &[heads], FLOATS),
            ("dt_bias", Some(&dt_bias), &[heads], FLOATS),
            ("norm_weight", Some(&norm_weight), &[inner], &[DType::BF16]),
        ];
        for (argument, tensor, shape, dtypes) in expected {
            let Some(view) = tensor.map(Tensor::view) else { continue };
            let found = (view.dtype(), view.shape());
            require!(
                dtypes.contains(&found.0) && found.1 == shape,
                argument,
                found,
                "be one of {dtypes:?}, of {shape:?}"
            );
        }
        let in_proj = Projector::new(
            device,
            "in_proj",
            in_proj,
            [config.projected(), config.hidden],
            config.batch_invariant,
        )?;
        let out_proj = Projector::new(
            device,
            "out_proj",
            out_proj,
            [config.hidden, inner],
            config.batch_invariant,
        )?;
        static MIXERS: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            id: MIXERS.fetch_add(1, Ordering::Relaxed),
            #[cfg(feature = "checkpoint")]
            fingerprint: Default::default(),
            config,
            in_proj,
            conv_weight,
            conv_bias,
            a,
            d,
            dt_bias,
            norm_weight,
            out_proj,
        })
    }

    /// What it was made with.
    pub fn config(&self) -> &MixerConfig {
        &self.config
    }

    /// Plans this layer's part of the step that `batcher` has begun, on the batcher's stream. `layer` is
    /// this mixer's place among those that the batcher was made with. It can run once in each step.
    /// `x` and `out` are `[step's tokens, hidden]`. Rows of `out` that no request has are unspecified.
    ///
    /// A graph that captures the launch serves every later step of the same [`StepShape`].
    pub fn plan<'a>(
        &'a self,
        x: View<'a>,
        out: ViewMut<'a>,
        batcher: &'a mut Batcher<'_>,
        layer: usize,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (config, batcher) = (&self.config, &*batcher);
        let (step, buffers, turn) = batcher.current(self, layer, stream)?;
        let (layer, shape) = (batcher.cache().layer(layer)?, step.shape);
        let expected = [shape.tokens(), config.hidden];
        for (argument, view) in [("x", x), ("out", out.view())] {
            require!(
                view.shape() == expected,
                argument,
                view.shape(),
                "have the step's shape, {expected:?}"
            );
        }
        // Each op below writes what only later ones read, and the batcher is borrowed mutably.
        let write = ViewMut::new;
        let filter = Filter {
            weight: self.conv_weight.view(),
            bias: self.conv_bias.as_ref().map(Tensor::view),
            silu: true,
        };
        let mut plan = turn.then(self.in_proj.plan(
            x,
            write(buffers.projected),
            write(buffers.workspace),
            stream,
        )?);

        if shape.decode_rows > 0 {
            let Region { xbc, convolved, inputs, scanned } =
                self.region(&buffers, 0..shape.decode_tokens)?;
            let (rows, [min, max]) = (step.decode, config.decode_dt_limit);
            let conv =
                ConvUpdate::new(xbc, filter, rows.state_indices, LayerMut(layer), write(convolved));
            let scan = Decode::replay(inputs, rows.state_indices, LayerMut(layer), write(scanned));
            // Rows of one token need no bounds, and are faster without.
            let (conv, scan) =
                match shape.row_tokens == 1 && shape.decode_tokens == shape.decode_rows {
                    true => (conv, scan),
                    false => (conv.cu_seqlens(rows.cu_seqlens), scan.cu_seqlens(rows.cu_seqlens)),
                };
            let conv = conv.tokens(shape.row_tokens).speculative(shape.speculates());
            let scan = scan.tokens(shape.row_tokens).accept_all(!shape.speculates());
            let scan = scan
                .d(self.d.view())
                .dt_bias(self.dt_bias.view())
                .dt_softplus(true)
                .dt_limit(min, max);
            plan = plan.then(conv.plan(stream)?).then(scan.plan(stream)?);
        }
        if shape.prefill_rows > 0 {
            let Region { xbc, convolved, inputs, scanned } =
                self.region(&buffers, shape.decode_tokens..shape.tokens())?;
            let [min, max] = config.prefill_dt_limit;
            let conv =
                ConvPrefill::new(xbc, filter, step.prefill, LayerMut(layer), write(convolved));
            let scan = Prefill::new(inputs, step.prefill, LayerMut(layer), write(scanned));
            let conv = conv.has_initial_states(step.continues).snapshots(step.snapshots);
            let scan = scan
                .has_initial_states(step.continues)
                .snapshots(step.snapshots)
                .cuts_at_padding(config.batch_invariant);
            let scan = scan
                .d(self.d.view())
                .dt_bias(self.dt_bias.view())
                .dt_softplus(true)
                .dt_limit(min, max);
            plan = plan.then(conv.plan(stream)?).then(scan.plan(stream)?);
        }

        let z = buffers.projected.narrow(1, 0..config.inner())?;
        let norm = GatedNorm::new(buffers.scanned, z, self.norm_weight.view(), config.epsilon)
            .group_size(config.inner() / config.norm_groups);
        Ok(plan.then(self.out_proj.plan_after(norm, out, write(buffers.workspace), stream)?))
    }

    fn region<'a>(
        &'a self,
        buffers: &step::Activations<'a>,
        tokens: std::ops::Range<usize>,
    ) -> Result<Region<'a>> {
        let (config, [heads, headdim, dstate]) = (&self.config, self.config.state_shape);
        let (inner, channels, by_group) =
            (config.inner(), config.conv_channels(), [config.groups, dstate]);
        let [projected, convolved, scanned] =
            [buffers.projected, buffers.convolved, buffers.scanned]
                .map(|all| all.narrow(0, tokens.clone()));
        let (projected, convolved) = (projected?, convolved?);
        let part = |start: usize, extents: [usize; 2]| {
            convolved.narrow(1, start..start + extents[0] * extents[1])?.unflatten(1, &extents)
        };
        let inputs = Inputs {
            x: part(0, [heads, headdim])?,
            dt: projected.narrow(1, inner + channels..config.projected())?,
            a: self.a.view(),
            b: part(inner, by_group)?,
            c: part(inner + config.groups * dstate, by_group)?,
        };
        Ok(Region {
            xbc: projected.narrow(1, inner..inner + channels)?,
            convolved,
            inputs,
            scanned: scanned?.unflatten(1, &[heads, headdim])?,
        })
    }
}
