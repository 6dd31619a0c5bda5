//! What lies between a delta-rule layer's projections.

use std::ops::Range;

use super::launch::{decode_of, prefill_of, set, tokens_of};
use super::{DecodeRows, MixerConfig, PrefillRows};
use crate::cache::{Layer, LayerMut};
use crate::conv::Filter;
use crate::delta::{Decode, Inputs, Prefill};
use crate::norm::{Gate, GatedNorm};
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, Planner};
use crate::{Plan, Result, Stream, View, ViewMut};

/// The projections' results, for the decode rows' tokens and then the prefill rows', and the weights that go
/// with them. The last four are those of [`delta::Inputs`](Inputs).
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "`delta::Inputs` gives the others' shapes")]
pub struct DeltaInputs<'a> {
    /// `[tokens, channels]` of bf16 or f16: q, k and v before the conv.
    pub qkv: View<'a>,
    /// `[channels, conv_width]`.
    pub conv_weight: View<'a>,
    pub gate: View<'a>,
    pub beta: View<'a>,
    pub a_log: View<'a>,
    pub dt_bias: View<'a>,
}

/// As [`Core`](super::Core), for either delta rule. The config's groups are the key heads.
#[derive(Debug)]
#[must_use]
pub struct DeltaCore<'a> {
    config: &'a MixerConfig,
    inputs: DeltaInputs<'a>,
    layer: Layer<'a>,
    workspace: View<'a>,
    lower_bound: Option<Option<f32>>,
    beta_scale: f32,
    norm: Option<(View<'a>, View<'a>, Gate)>,
    decode: Option<(usize, DecodeRows<'a>)>,
    prefill: Option<(usize, PrefillRows<'a>)>,
}

impl<'a> DeltaCore<'a> {
    /// Describes the call, with no rows yet. Unless the config is batch-invariant, any of `workspace` beyond
    /// [`MixerConfig::workspace_bytes`] becomes the [prefill's](Prefill::workspace).
    pub fn new(
        config: &'a MixerConfig,
        inputs: DeltaInputs<'a>,
        layer: LayerMut<'a>,
        workspace: ViewMut<'a>,
    ) -> Self {
        Self {
            config,
            inputs,
            layer: layer.0,
            workspace: workspace.into_view(),
            lower_bound: None,
            beta_scale: 1.0,
            norm: None,
            decode: None,
            prefill: None,
        }
    }

    /// As [`Prefill::lower_bound`].
    pub fn lower_bound(self, bound: Option<f32>) -> Self {
        Self { lower_bound: Some(bound), ..self }
    }

    /// As [`Prefill::beta_scale`].
    pub fn beta_scale(self, beta_scale: f32) -> Self {
        Self { beta_scale, ..self }
    }

    /// Ends with [the norm and the gate](GatedNorm::gate_last). `z` is like the output.
    pub fn norm(self, z: View<'a>, weight: View<'a>, gate: Gate) -> Self {
        Self { norm: Some((z, weight, gate)), ..self }
    }

    /// Gives the first `tokens` to these rows.
    pub fn decode(self, tokens: usize, rows: DecodeRows<'a>) -> Self {
        Self { decode: Some((tokens, rows)), ..self }
    }

    /// Gives the last `tokens` to these rows.
    pub fn prefill(self, tokens: usize, rows: PrefillRows<'a>) -> Self {
        Self { prefill: Some((tokens, rows)), ..self }
    }

    /// Checks the call. `out` is `[tokens, heads * value_dim]`.
    pub fn plan(self, out: ViewMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
        let (config, DeltaInputs { qkv, gate, beta, .. }) = (self.config, self.inputs);
        config.check()?;
        let tokens = tokens_of(self.decode).saturating_add(tokens_of(self.prefill));
        let (shape, found) = ([tokens, config.conv_channels()], (qkv.dtype(), qkv.shape()));
        let fits = found.1 == shape && ACTIVATIONS.contains(&found.0);
        require!(fits, "qkv", found, "be bf16 or f16 of {shape:?}, for these rows");
        for (argument, view) in [("gate", gate), ("beta", beta)] {
            let fits = view.shape().first() == Some(&tokens);
            require!(fits, argument, view.shape(), "have the {tokens} tokens of these rows");
        }
        let (shape, out) = ([tokens, config.inner()], out.into_view());
        require!(out.shape() == shape, "out", out.shape(), "have the shape {shape:?}");

        let [convolved, scanned] = config.matrices(self.workspace, qkv.dtype(), tokens, stream)?;
        let Some((z, weight, gate)) = self.norm else {
            return self.plan_rows([convolved, out], stream);
        };
        let norm = GatedNorm::new(scanned, z, weight, config.epsilon).gate_last(gate);
        let plan = self.plan_rows([convolved, scanned], stream)?;
        Ok(plan.then(norm.plan(ViewMut::new(out), stream)?))
    }

    // The conv writes what only the rule reads, and `new` took the layer and the workspace mutably.
    fn plan_rows(&self, matrices: [View<'a>; 2], stream: &'a Stream) -> Result<Plan<'a>> {
        let filter = Filter { weight: self.inputs.conv_weight, bias: None, silu: true };
        let (layer, decoded) = (self.layer, tokens_of(self.decode));
        // SAFETY: there is nothing to launch.
        let mut plan = unsafe { Planner::new(stream).finish(Vec::new()) };
        if let Some((_, rows)) = self.decode {
            let ([qkv, convolved, scanned], inputs) = self.region(matrices, 0..decoded)?;
            let op = decode_of!(Decode, rows, inputs, layer, scanned).beta_scale(self.beta_scale);
            let op = set(op, self.lower_bound, Decode::lower_bound);
            plan = rows.plan_conv(qkv, filter, layer, convolved, stream)?.then(op.plan(stream)?);
        }
        if let Some((tokens, rows)) = self.prefill {
            let (end, is_invariant) = (decoded + tokens, self.config.batch_invariant);
            let ([qkv, convolved, scanned], inputs) = self.region(matrices, decoded..end)?;
            let spare = self.config.workspace_bytes(end)..self.workspace.shape()[0];
            let spare = (!is_invariant).then(|| self.workspace.narrow(0, spare)).transpose()?;
            let op = prefill_of!(Prefill, rows, inputs, layer, scanned).beta_scale(self.beta_scale);
            let op = set(op, spare.map(ViewMut::new), Prefill::workspace);
            let op = set(op, self.lower_bound, Prefill::lower_bound).cuts_at_padding(is_invariant);
            let conv = rows.plan_conv(qkv, filter, layer, convolved, stream)?;
            plan = plan.then(conv).then(op.plan(stream)?);
        }
        Ok(plan)
    }

    /// For some tokens: the conv's input and output and the rule's output, and then the rule's inputs.
    fn region(
        &self,
        [convolved, scanned]: [View<'a>; 2],
        tokens: Range<usize>,
    ) -> Result<([View<'a>; 3], Inputs<'a>)> {
        let DeltaInputs { qkv, gate, beta, a_log, dt_bias, .. } = self.inputs;
        let (key_heads, [heads, value_dim, key_dim]) =
            (self.config.groups, self.config.state_shape);
        let own = |all: View<'a>| all.narrow(0, tokens.clone());
        let part = |start: usize, extents: [usize; 2]| {
            own(convolved)?
                .narrow(1, start..start + extents[0] * extents[1])?
                .unflatten(1, &extents)
        };
        let inputs = Inputs {
            q: part(0, [key_heads, key_dim])?,
            k: part(key_heads * key_dim, [key_heads, key_dim])?,
            v: part(2 * key_heads * key_dim, [heads, value_dim])?,
            gate: own(gate)?,
            beta: own(beta)?,
            a_log,
            dt_bias,
        };
        Ok(([own(qkv)?, own(convolved)?, own(scanned)?.unflatten(1, &[heads, value_dim])?], inputs))
    }
}
