//! A whole Mamba2 layer.

use super::launch::set;
use super::projection::Projector;
use super::stack::{Outline, Stackable};
use super::step::Activations;
use super::{Batcher, Core, CoreWeights, Mixer, MixerConfig, Projection};
use crate::cache::{LayerMut, Recurrence};
use crate::runtime::error::require;
use crate::runtime::plan::FLOATS;
use crate::{DType, Device, Error, Plan, Result, Stream, Tensor, View, ViewMut};

/// A mixer's parameters, under their names in `transformers`. With `inner = heads * headdim` and
/// `channels = inner + 2 * groups * dstate`:
#[derive(Debug)]
pub struct MixerWeights {
    /// `[inner + channels + heads, hidden]`.
    pub in_proj: Projection,
    /// `[channels, conv_width]`, fastest in the activations' type.
    pub conv_weight: Tensor,
    /// `[channels]`, fastest in the activations' type.
    pub conv_bias: Option<Tensor>,
    /// `[heads]` of f32: `-exp(A_log)`.
    pub a: Tensor,
    /// `[heads]`.
    pub d: Tensor,
    /// `[heads]`.
    pub dt_bias: Tensor,
    /// `[inner]` of that type. With none, the outputs are gated and not normalised.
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

/// One Mamba2 layer with its weights. Decode is by ReplaySSM.
#[derive(Debug)]
pub struct Mamba2Mixer {
    outline: Outline,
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
            ("norm_weight", norm_weight.as_ref(), &[inner], &[config.dtype]),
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
            &config,
        )?;
        let out_proj =
            Projector::new(device, "out_proj", out_proj, [config.hidden, inner], &config)?;
        let projected = config.projected();
        Ok(Self {
            outline: Outline::new(config, Recurrence::Mamba2, projected),
            weights,
            in_proj,
            out_proj,
        })
    }

    /// What it was made with.
    pub fn config(&self) -> &MixerConfig {
        &self.outline.config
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
    /// A graph that captures the launch serves every later step of the same [`StepShape`](super::StepShape).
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
        let (step, buffers, turn) = batcher.current(&self.outline, layer, stream)?;
        let layer = LayerMut(batcher.cache().layer(layer)?);
        let core = Core::new(
            self.config(),
            self.weights.core(),
            buffers.projected,
            layer,
            ViewMut::new(buffers.core),
        );
        let core = set(core, step.decode(), |core, (tokens, rows)| core.decode(tokens, rows));
        let core = set(core, step.prefill(), |core, (tokens, rows)| core.prefill(tokens, rows));
        Ok((core, buffers, turn))
    }

    fn plan_in_proj<'a>(
        &'a self,
        x: View<'a>,
        buffers: &Activations<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        self.outline.check_shape("x", x, buffers.projected.shape()[0])?;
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
        self.outline.check_shape("out", out.view(), scanned.shape()[0])?;
        match core.norm(scanned, squares)? {
            Some(norm) => self.out_proj.plan_after(weights, norm, out, workspace, stream),
            None => self.out_proj.plan(weights, scanned, out, workspace, stream),
        }
    }
}

impl Mixer for Mamba2Mixer {}

impl Stackable for Mamba2Mixer {
    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn a(&self) -> Option<&Tensor> {
        Some(&self.weights.a)
    }

    fn projections_bytes(&self, tokens: usize) -> Result<usize> {
        Ok(self.in_proj.workspace_bytes(tokens)?.max(self.out_proj.workspace_bytes(tokens)?))
    }

    #[cfg(feature = "checkpoint")]
    fn identity(&self) -> (Vec<u8>, Vec<&Tensor>) {
        let &MixerConfig { epsilon, norm_groups, prefill_dt_limit, decode_dt_limit, .. } =
            self.config();
        let limits = [prefill_dt_limit, decode_dt_limit];
        let options = [
            &(norm_groups as u64).to_le_bytes()[..],
            &epsilon.to_le_bytes(),
            bytemuck::bytes_of(&limits),
        ];
        let MixerWeights { in_proj, conv_weight, conv_bias, a, d, dt_bias, norm_weight, out_proj } =
            &self.weights;
        let own = [conv_weight, a, d, dt_bias].into_iter().chain(norm_weight).chain(conv_bias);
        (options.concat(), own.chain(in_proj.tensors()).chain(out_proj.tensors()).collect())
    }
}
