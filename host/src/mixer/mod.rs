//! A whole Mamba2 layer, and the bookkeeping that serves requests with a stack of them.
//!
//! ```text
//! z, x, B, C, dt = in_proj(input)
//! x, B, C        = silu(conv(x, B, C))
//! output         = out_proj(gated_norm(recurrence(x, dt, B, C), z))
//! ```
//!
//! A [`Batcher`] turns plain requests into steps. For each: [`Batcher::begin`], every layer's
//! [`Mamba2Mixer::plan`], sampling, and [`Batcher::finish`], or else [`Batcher::abort`]. An engine
//! with its own tables runs a [`Core`] between its own projections instead.

mod batcher;
mod config;
mod core;
#[cfg(feature = "checkpoint")]
mod fingerprint;
mod prefixes;
mod progress;
mod projection;
mod request;
mod rows;
mod step;

use std::sync::atomic::{AtomicU64, Ordering};

pub use batcher::Batcher;
pub use config::{BatcherConfig, MixerConfig};
pub use projection::Projection;
use projection::Projector;
pub use request::{Request, Row};
pub use rows::{DecodeRows, PrefillRows};
use step::Activations;
pub use step::{Step, StepShape};

pub use self::core::{Core, CoreWeights};
use crate::cache::LayerMut;
use crate::runtime::error::require;
use crate::runtime::plan::FLOATS;
use crate::{DType, Device, Error, Plan, Result, Stream, Tensor, View, ViewMut};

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
    /// `[inner]` of bf16. With none, the outputs are gated and not normalised.
    pub norm_weight: Option<Tensor>,
    /// `[hidden, inner]`.
    pub out_proj: Projection,
}

impl MixerWeights {
    /// All but the projections.
    pub fn core(&self) -> CoreWeights<'_> {
        CoreWeights {
            conv_weight: self.conv_weight.view(),
            conv_bias: self.conv_bias.as_ref().map(Tensor::view),
            a: self.a.view(),
            d: self.d.view(),
            dt_bias: self.dt_bias.view(),
            norm_weight: self.norm_weight.as_ref().map(Tensor::view),
        }
    }
}

/// One Mamba2 layer with its weights. Activations are bf16, and decode is by ReplaySSM.
#[derive(Debug)]
pub struct Mamba2Mixer {
    /// No other mixer has it.
    id: u64,
    #[cfg(feature = "checkpoint")]
    fingerprint: std::sync::OnceLock<blake3::Hash>,
    config: MixerConfig,
    weights: MixerWeights,
    in_proj: Projector,
    out_proj: Projector,
}

impl Mamba2Mixer {
    /// Checks the weights, and chooses the projections' kernels.
    pub fn new(device: &Device, config: MixerConfig, weights: MixerWeights) -> Result<Self> {
        config.check()?;
        let MixerWeights { in_proj, conv_weight, conv_bias, a, d, dt_bias, norm_weight, out_proj } =
            &weights;
        let (heads, channels, inner) =
            (config.state_shape[0], config.conv_channels(), config.inner());
        let expected: [(_, _, &[usize], _); 6] = [
            ("conv_weight", Some(conv_weight), &[channels, config.conv_width], FLOATS),
            ("conv_bias", conv_bias.as_ref(), &[channels], FLOATS),
            ("a", Some(a), &[heads], &[DType::F32]),
            ("d", Some(d), &[heads], FLOATS),
            ("dt_bias", Some(dt_bias), &[heads], FLOATS),
            ("norm_weight", norm_weight.as_ref(), &[inner], &[DType::BF16]),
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
            weights,
            in_proj,
            out_proj,
        })
    }

    /// What it was made with.
    pub fn config(&self) -> &MixerConfig {
        &self.config
    }

    /// Its weights, for a caller that runs the stages itself.
    pub fn weights(&self) -> &MixerWeights {
        &self.weights
    }

    /// Plans this layer's part of the step that `batcher` has begun, on the batcher's stream. `layer` is
    /// this mixer's place among those that the batcher was made with. It can run once in each step.
    /// `x` and `out` are `[step's tokens, hidden]`. Rows of `out` that no request has are unspecified.
    /// A shard's `out` is its share of a sum over the ranks.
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
        let (core, buffers, turn) = self.core(batcher, layer, stream)?;
        let scanned = core.scanned(stream)?;
        let first = turn.then(self.plan_in_proj(x, &buffers, stream)?);
        let last = self.plan_out_proj(&core, None, out, buffers.workspace, stream)?;
        Ok(first.then(core.plan_scan(ViewMut::new(scanned), stream)?).then(last))
    }

    /// The first half of [`Self::plan`], for a shard whose norm is [shared](MixerConfig::norm_shards). It
    /// leaves in `squares`, `[step's tokens]` of f32, what the ranks must add up.
    pub fn plan_squares<'a>(
        &'a self,
        x: View<'a>,
        squares: ViewMut<'a>,
        batcher: &'a mut Batcher<'_>,
        layer: usize,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (core, buffers, turn) = self.core(batcher, layer, stream)?;
        let (scanned, squares) = (core.scanned(stream)?, squares.into_view());
        let norm = core.norm(scanned, Some(squares))?;
        let norm =
            norm.ok_or_else(|| Error::invalid("mixer", "have a norm", format_args!("none")))?;
        let scan = core.plan_scan(ViewMut::new(scanned), stream)?;
        Ok(turn
            .then(self.plan_in_proj(x, &buffers, stream)?)
            .then(scan)
            .then(norm.plan_squares(ViewMut::new(squares), stream)?))
    }

    /// The second half, given the sum of the ranks' `squares`. It must come before the next layer's first.
    pub fn plan_output<'a>(
        &'a self,
        squares: View<'a>,
        out: ViewMut<'a>,
        batcher: &'a mut Batcher<'_>,
        layer: usize,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (core, buffers, _) = self.core(batcher, layer, stream)?;
        self.plan_out_proj(&core, Some(squares), out, buffers.workspace, stream)
    }

    /// The core for the batcher's step, its buffers, and the plan that the step's launches must follow.
    /// The caller has the batcher mutably, and each stage writes what only later ones read.
    fn core<'a>(
        &'a self,
        batcher: &'a Batcher<'_>,
        layer: usize,
        stream: &'a Stream,
    ) -> Result<(Core<'a>, Activations<'a>, Plan<'a>)> {
        let (step, buffers, turn) = batcher.current(self, layer, stream)?;
        let (layer, shape) = (LayerMut(batcher.cache().layer(layer)?), step.shape);
        let mut core = Core::new(
            &self.config,
            self.weights.core(),
            buffers.projected,
            layer,
            ViewMut::new(buffers.core),
        );
        if shape.decode_rows > 0 {
            let rows = DecodeRows::new(step.decode.state_indices)
                .tokens(shape.row_tokens)
                .pending(shape.speculates());
            // Rows of one token need no bounds, and are faster without.
            let is_dense = shape.row_tokens == 1 && shape.decode_tokens == shape.decode_rows;
            core = core.decode(
                shape.decode_tokens,
                if is_dense { rows } else { rows.cu_seqlens(step.decode.cu_seqlens) },
            );
        }
        if shape.prefill_rows > 0 {
            core = core.prefill(
                shape.prefill_tokens,
                PrefillRows::new(step.prefill, step.continues).snapshots(step.snapshots),
            );
        }
        Ok((core, buffers, turn))
    }

    fn check_shape(&self, argument: &'static str, view: View<'_>, tokens: usize) -> Result<()> {
        let expected = [tokens, self.config.hidden];
        require!(
            view.shape() == expected,
            argument,
            view.shape(),
            "have the step's shape, {expected:?}"
        );
        Ok(())
    }

    fn plan_in_proj<'a>(
        &'a self,
        x: View<'a>,
        buffers: &Activations<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        self.check_shape("x", x, buffers.projected.shape()[0])?;
        let [projected, workspace] = [buffers.projected, buffers.workspace].map(ViewMut::new);
        self.in_proj.plan(&self.weights.in_proj, x, projected, workspace, stream)
    }

    fn plan_out_proj<'a>(
        &'a self,
        core: &Core<'a>,
        squares: Option<View<'a>>,
        out: ViewMut<'a>,
        workspace: View<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (weights, scanned, workspace) =
            (&self.weights.out_proj, core.scanned(stream)?, ViewMut::new(workspace));
        self.check_shape("out", out.view(), scanned.shape()[0])?;
        match core.norm(scanned, squares)? {
            Some(norm) => self.out_proj.plan_after(weights, norm, out, workspace, stream),
            None => self.out_proj.plan(weights, scanned, out, workspace, stream),
        }
    }
}
