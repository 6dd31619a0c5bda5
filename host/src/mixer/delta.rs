//! A whole layer of either delta rule:
//!
//! ```text
//! z, q, k, v = in_proj(input)
//! gate, beta = gates_proj(input)
//! q, k, v    = silu(conv(q, k, v))
//! output     = out_proj(norm(rule(q, k, v, gate, beta)) * activation(z))
//! ```
//!
//! KDA's gate is *narrow*, `key_dim` wide, until a projection of its own widens it. Its z may be too.

use std::ops::Range;

use super::launch::set;
use super::projection::Projector;
use super::stack::{Outline, Stackable};
use super::step::Activations;
use super::{Batcher, DeltaCore, DeltaInputs, Mixer, MixerConfig, Projection};
use crate::cache::{CacheConfig, LayerMut, Recurrence};
use crate::delta::Prefill;
use crate::norm::{Gate, GatedNorm};
use crate::{Device, Plan, Result, Stream, Tensor, View, ViewMut};

/// A mixer's sizes and options.
#[derive(Clone, Debug)]
pub struct DeltaConfig {
    /// With key heads for groups. The options of the step size and of the norm's groups go unused.
    pub common: MixerConfig,
    pub recurrence: Recurrence,
    pub lower_bound: Option<f32>,
    pub beta_scale: f32,
    pub activation: Gate,
    pub has_narrow_z: bool,
}

/// A mixer's parameters. The projections before the conv are those of [`Columns::projections`], in order.
#[derive(Debug)]
pub struct DeltaWeights {
    pub projections: Vec<Projection>,
    /// `[channels, conv_width]`.
    pub conv_weight: Tensor,
    /// `[heads]`.
    pub a_log: Tensor,
    /// One for each of a token's gates.
    pub dt_bias: Tensor,
    /// `[value_dim]` of the activations' type.
    pub norm_weight: Tensor,
    /// `[hidden, heads * value_dim]`.
    pub out_proj: Projection,
}

/// Where each part is among a token's projected values.
#[derive(Debug)]
struct Columns {
    z: Range<usize>,
    qkv: Range<usize>,
    gate: Range<usize>,
    beta: Range<usize>,
    /// What each projection reads, if not the layer's input, and what it writes: `in_proj`, `gates_proj`,
    /// and then those that widen the gate and z.
    projections: Vec<(Option<Range<usize>>, Range<usize>)>,
}

impl Columns {
    /// β comes last, so that the rest is aligned whatever the number of heads.
    fn new(config: &DeltaConfig) -> Self {
        let (common, is_kda) = (&config.common, config.recurrence == Recurrence::Kda);
        let ([heads, _, key_dim], mut end) = (common.state_shape, 0);
        let [z, qkv, wide_gate, first_gate, narrow_z, beta] = [
            common.inner(),
            common.conv_channels(),
            if is_kda { heads * key_dim } else { 0 },
            if is_kda { key_dim } else { heads },
            if config.has_narrow_z { key_dim } else { 0 },
            heads,
        ]
        .map(|width| {
            end += width;
            end - width..end
        });
        let first = if config.has_narrow_z { qkv.start } else { z.start };
        let mut projections = vec![(None, first..qkv.end), (None, first_gate.start..beta.end)];
        projections.extend(is_kda.then(|| (Some(first_gate.clone()), wide_gate.clone())));
        projections.extend(config.has_narrow_z.then(|| (Some(narrow_z), z.clone())));
        Self { z, qkv, gate: if is_kda { wide_gate } else { first_gate }, beta, projections }
    }
}

/// One layer of Gated DeltaNet or Kimi Delta Attention with its weights, from
/// [`Checkpoint::delta_mixer`](crate::checkpoint::Checkpoint::delta_mixer). Decode is by ReplaySSM.
#[derive(Debug)]
pub struct DeltaMixer {
    outline: Outline,
    config: DeltaConfig,
    columns: Columns,
    weights: DeltaWeights,
    projectors: Vec<Projector>,
    out_proj: Projector,
}

impl DeltaMixer {
    pub(crate) fn new(device: &Device, config: DeltaConfig, weights: DeltaWeights) -> Result<Self> {
        let (common, columns) = (&config.common, Columns::new(&config));
        let projector = |argument, projection, shape| {
            Projector::new(device, argument, projection, shape, common)
        };
        let projectors =
            columns.projections.iter().zip(&weights.projections).map(|((from, to), projection)| {
                projector(
                    "projections",
                    projection,
                    [to.len(), from.as_ref().map_or(common.hidden, Range::len)],
                )
            });
        let outline = Outline::new(common.clone(), config.recurrence, columns.beta.end);
        let spare_bytes = if common.batch_invariant { 0 } else { Prefill::workspace_bytes(device) };
        Ok(Self {
            outline: Outline { spare_bytes, ..outline },
            projectors: projectors.collect::<Result<_>>()?,
            out_proj: projector("out_proj", &weights.out_proj, [common.hidden, common.inner()])?,
            config,
            columns,
            weights,
        })
    }

    /// Features that go in and come out.
    pub fn hidden(&self) -> usize {
        self.config.common.hidden
    }

    /// A cache of f32 states for `layers` such mixers, whose decode rows have up to `max_tokens`.
    pub fn cache_config(&self, layers: usize, slots: usize, max_tokens: usize) -> CacheConfig {
        self.outline.cache_config(layers, slots, max_tokens)
    }

    /// As [`Mamba2Mixer::plan`](super::Mamba2Mixer::plan).
    pub fn plan<'a>(
        &'a self,
        x: View<'a>,
        out: ViewMut<'a>,
        batcher: &'a mut Batcher<'_>,
        layer: usize,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        // The batcher is borrowed mutably, and each stage writes what only later ones read.
        let (step, Activations { projected, core, workspace }, mut plan) =
            batcher.current(&self.outline, layer, stream)?;
        let (common, weights, tokens) = (&self.config.common, &self.weights, projected.shape()[0]);
        self.outline.check_shape("x", x, tokens)?;
        self.outline.check_shape("out", out.view(), tokens)?;
        let part = |columns: &Range<usize>| projected.narrow(1, columns.clone());
        for (index, (from, to)) in self.columns.projections.iter().enumerate() {
            let (input, [output, workspace]) =
                (from.as_ref().map_or(Ok(x), part)?, [part(to)?, workspace].map(ViewMut::new));
            plan = plan.then(self.projectors[index].plan(
                &weights.projections[index],
                input,
                output,
                workspace,
                stream,
            )?);
        }
        let [heads, _, key_dim] = common.state_shape;
        let gates =
            &[heads, key_dim][..if self.config.recurrence == Recurrence::Kda { 2 } else { 1 }];
        let inputs = DeltaInputs {
            qkv: part(&self.columns.qkv)?,
            conv_weight: weights.conv_weight.view(),
            gate: part(&self.columns.gate)?.unflatten(1, gates)?,
            beta: part(&self.columns.beta)?,
            a_log: weights.a_log.view(),
            dt_bias: weights.dt_bias.view().unflatten(0, gates)?,
        };
        // With no norm of its own, the core leaves this part of its workspace alone.
        let [_, scanned] = common.matrices(core, common.dtype, tokens, stream)?;
        let core = DeltaCore::new(
            common,
            inputs,
            LayerMut(batcher.cache().layer(layer)?),
            ViewMut::new(core),
        )
        .lower_bound(self.config.lower_bound)
        .beta_scale(self.config.beta_scale);
        let core = set(core, step.decode(), |core, (tokens, rows)| core.decode(tokens, rows));
        let core = set(core, step.prefill(), |core, (tokens, rows)| core.prefill(tokens, rows));
        plan = plan.then(core.plan(ViewMut::new(scanned), stream)?);
        let norm = GatedNorm::new(
            scanned,
            part(&self.columns.z)?,
            weights.norm_weight.view(),
            common.epsilon,
        );
        let norm = norm.gate_last(self.config.activation);
        Ok(plan.then(self.out_proj.plan_after(
            &weights.out_proj,
            norm,
            out,
            ViewMut::new(workspace),
            stream,
        )?))
    }
}

impl Mixer for DeltaMixer {}

impl Stackable for DeltaMixer {
    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn a(&self) -> Option<&Tensor> {
        None
    }

    fn projections_bytes(&self, tokens: usize) -> Result<usize> {
        let first = self.out_proj.workspace_bytes(tokens)?;
        self.projectors
            .iter()
            .try_fold(first, |most, own| Ok(own.workspace_bytes(tokens)?.max(most)))
    }

    fn identity(&self) -> (Vec<u8>, Vec<&Tensor>) {
        let DeltaConfig { common, lower_bound, beta_scale, activation, .. } = &self.config;
        let options = [
            common.epsilon,
            lower_bound.unwrap_or(0.0),
            *beta_scale,
            (*activation == Gate::Sigmoid).into(),
        ];
        let DeltaWeights { projections, conv_weight, a_log, dt_bias, norm_weight, out_proj } =
            &self.weights;
        let linear = projections.iter().chain([out_proj]).flat_map(Projection::tensors);
        (
            bytemuck::bytes_of(&options).into(),
            [conv_weight, a_log, dt_bias, norm_weight].into_iter().chain(linear).collect(),
        )
    }
}
