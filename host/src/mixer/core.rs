//! What lies between a mixer's two projections.

use std::ops::Range;

use super::launch::{decode_of, prefill_of, set, tokens_of};
use super::{DecodeRows, MixerConfig, PrefillRows};
use crate::cache::{Layer, LayerMut};
use crate::conv::Filter;
use crate::norm::GatedNorm;
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, Planner};
use crate::runtime::tensor::Layout;
use crate::ssd::{Decode, Inputs, Prefill};
use crate::{DType, Plan, Result, Stream, View, ViewMut};

/// The rows of the workspace's matrices start on 128 bytes, whatever the number of heads.
const ROW_UNIT: usize = 64;

/// The parameters of a [`Core`], as in [`MixerWeights`](super::MixerWeights).
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "`MixerWeights` gives each one's shape")]
pub struct CoreWeights<'a> {
    pub conv_weight: View<'a>,
    pub conv_bias: Option<View<'a>>,
    pub a: View<'a>,
    pub d: View<'a>,
    pub dt_bias: View<'a>,
    pub norm_weight: Option<View<'a>>,
}

/// A mixed batch's conv, prefill, decode and gated norm, in one call on borrowed memory.
#[derive(Debug)]
#[must_use]
pub struct Core<'a> {
    config: &'a MixerConfig,
    weights: CoreWeights<'a>,
    projected: View<'a>,
    layer: Layer<'a>,
    workspace: View<'a>,
    decode: Option<(usize, DecodeRows<'a>)>,
    prefill: Option<(usize, PrefillRows<'a>)>,
}

/// One kind of rows' tokens, on their way from the projection to the norm.
struct Region<'a> {
    xbc: View<'a>,
    convolved: View<'a>,
    inputs: Inputs<'a>,
    /// If there is no norm to apply it.
    gate: Option<View<'a>>,
    scanned: View<'a>,
}

/// Gives a prefill or a decode the mixer's options.
macro_rules! with_options {
    ($op:expr, $weights:expr, $gate:expr, $limit:expr) => {{
        let op = $op
            .d($weights.d)
            .dt_bias($weights.dt_bias)
            .dt_softplus(true)
            .dt_limit($limit[0], $limit[1]);
        set(op, $gate, |op, z| op.z(z))
    }};
}

impl MixerConfig {
    /// The u8 workspace that a [`Core`] needs for up to `tokens` tokens.
    pub fn workspace_bytes(&self, tokens: usize) -> usize {
        let width = |columns: usize| columns.div_ceil(ROW_UNIT).saturating_mul(2 * ROW_UNIT);
        width(self.conv_channels()).saturating_add(width(self.inner())).saturating_mul(tokens)
    }

    /// That workspace's room for the conv's outputs and for the scan's.
    pub(super) fn matrices<'a>(
        &self,
        workspace: View<'a>,
        dtype: DType,
        tokens: usize,
        stream: &'a Stream,
    ) -> Result<[View<'a>; 2]> {
        let workspace = Planner::new(stream)
            .workspace(ViewMut::new(workspace), self.workspace_bytes(tokens))?;
        let matrix = |start: usize, columns: usize| {
            let layout = Layout::strided(
                dtype,
                &[tokens, columns],
                &[columns.next_multiple_of(ROW_UNIT), 1],
            )?;
            Ok(workspace.narrow(0, start..workspace.shape()[0])?.bytes_as(layout))
        };
        let first_bytes =
            tokens * self.conv_channels().next_multiple_of(ROW_UNIT) * DType::BF16.size_bytes();
        Ok([matrix(0, self.conv_channels())?, matrix(first_bytes, self.inner())?])
    }
}

impl<'a> Core<'a> {
    /// Describes the call, with no rows yet. `projected` is the input projection's result: for each of the
    /// decode rows' tokens and then the prefill rows', z, x, B, C and dt, in bf16 or f16.
    pub fn new(
        config: &'a MixerConfig,
        weights: CoreWeights<'a>,
        projected: View<'a>,
        layer: LayerMut<'a>,
        workspace: ViewMut<'a>,
    ) -> Self {
        Self {
            config,
            weights,
            projected,
            layer: layer.0,
            workspace: workspace.into_view(),
            decode: None,
            prefill: None,
        }
    }

    /// Gives the first `tokens` to these rows.
    pub fn decode(self, tokens: usize, rows: DecodeRows<'a>) -> Self {
        Self { decode: Some((tokens, rows)), ..self }
    }

    /// Gives the last `tokens` to these rows.
    pub fn prefill(self, tokens: usize, rows: PrefillRows<'a>) -> Self {
        Self { prefill: Some((tokens, rows)), ..self }
    }

    /// Checks the call. `out` is `[tokens, heads * headdim]`: the output projection's input.
    pub fn plan(self, out: ViewMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
        let scanned = self.scanned(stream)?;
        require!(self.has_gate(), "projected", self.projected.shape(), "start with z, to be gated");
        match self.norm(scanned, None)? {
            Some(norm) => {
                Ok(self.plan_scan(ViewMut::new(scanned), stream)?.then(norm.plan(out, stream)?))
            }
            None => self.plan_scan(out, stream),
        }
    }

    /// As [`Self::plan`], but it stops before the norm, for a caller that runs a [`GatedNorm`] itself: in
    /// two phases, or into FP8. A mixer with no norm has been gated by then. For this call `projected` may
    /// leave out z, and then nothing is gated.
    pub fn plan_scan(self, out: ViewMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
        let ([convolved, _], out) = (self.matrices(stream)?, out.into_view());
        let (tokens, decoded) = (convolved.shape()[0], tokens_of(self.decode));
        let shape = [tokens, self.config.inner()];
        require!(out.shape() == shape, "out", out.shape(), "have the shape {shape:?}");
        // SAFETY: there is nothing to launch.
        let mut plan = unsafe { Planner::new(stream).finish(Vec::new()) };
        if let Some((_, rows)) = self.decode {
            plan = plan.then(self.plan_decode(
                rows,
                self.region(convolved, out, 0..decoded)?,
                stream,
            )?);
        }
        if let Some((_, rows)) = self.prefill {
            plan = plan.then(self.plan_prefill(
                rows,
                self.region(convolved, out, decoded..tokens)?,
                stream,
            )?);
        }
        Ok(plan)
    }

    fn has_gate(&self) -> bool {
        self.projected.shape().last() == Some(&self.config.projected())
    }

    /// Where the workspace has room for the scan's outputs.
    pub(super) fn scanned(&self, stream: &'a Stream) -> Result<View<'a>> {
        self.matrices(stream).map(|[_, scanned]| scanned)
    }

    /// The norm of the scan's outputs, if there is one. One that shards share needs their `squares`.
    pub(super) fn norm(
        &self,
        scanned: View<'a>,
        squares: Option<View<'a>>,
    ) -> Result<Option<GatedNorm<'a>>> {
        let (config, Some(weight)) = (self.config, self.weights.norm_weight) else {
            return Ok(None);
        };
        let shards = config.norm_shards;
        require!(
            shards == 1 || squares.is_some(),
            "norm_shards",
            shards,
            "be 1 for a norm in one phase: this one needs a sum over the shards"
        );
        let z = self.projected.narrow(1, 0..config.inner())?;
        let norm = GatedNorm::new(scanned, z, weight, config.epsilon)
            .group_size(config.inner() / config.norm_groups);
        Ok(Some(set(norm, squares, |norm, squares| norm.squares(squares, shards * config.inner()))))
    }

    /// Checks the sizes, and gives the workspace's room for the conv's outputs and for the scan's.
    fn matrices(&self, stream: &'a Stream) -> Result<[View<'a>; 2]> {
        let (config, dtype) = (self.config, self.projected.dtype());
        config.check()?;
        let tokens = tokens_of(self.decode).saturating_add(tokens_of(self.prefill));
        let (shape, found) = ([tokens, config.projected()], (dtype, self.projected.shape()));
        require!(
            (found.1 == shape || found.1 == [tokens, shape[1] - config.inner()])
                && ACTIVATIONS.contains(&dtype),
            "projected",
            found,
            "be bf16 or f16 of {shape:?}, for these rows"
        );
        config.matrices(self.workspace, dtype, tokens, stream)
    }

    fn region(
        &self,
        convolved: View<'a>,
        scanned: View<'a>,
        tokens: Range<usize>,
    ) -> Result<Region<'a>> {
        let (config, [heads, headdim, dstate]) = (self.config, self.config.state_shape);
        let (inner, channels, by_group) =
            (config.inner(), config.conv_channels(), [config.groups, dstate]);
        let start = if self.has_gate() { inner } else { 0 };
        let [projected, convolved, scanned] =
            [self.projected, convolved, scanned].map(|all| all.narrow(0, tokens.clone()));
        let (projected, convolved) = (projected?, convolved?);
        let part = |all: View<'a>, start: usize, extents: [usize; 2]| {
            all.narrow(1, start..start + extents[0] * extents[1])?.unflatten(1, &extents)
        };
        let inputs = Inputs {
            x: part(convolved, 0, [heads, headdim])?,
            dt: projected.narrow(1, start + channels..start + channels + heads)?,
            a: self.weights.a,
            b: part(convolved, inner, by_group)?,
            c: part(convolved, inner + config.groups * dstate, by_group)?,
        };
        Ok(Region {
            xbc: projected.narrow(1, start..start + channels)?,
            convolved,
            inputs,
            gate: (self.has_gate() && self.weights.norm_weight.is_none())
                .then(|| part(projected, 0, [heads, headdim]))
                .transpose()?,
            scanned: part(scanned?, 0, [heads, headdim])?,
        })
    }

    fn filter(&self) -> Filter<'a> {
        Filter { weight: self.weights.conv_weight, bias: self.weights.conv_bias, silu: true }
    }

    // In both of these the conv writes what only the scan reads, and `new` took the layer and the workspace
    // mutably.
    fn plan_decode(
        &self,
        rows: DecodeRows<'a>,
        region: Region<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let Region { xbc, convolved, inputs, gate, scanned } = region;
        let layer = self.layer;
        let conv = rows.plan_conv(xbc, self.filter(), layer, convolved, stream)?;
        let scan = decode_of!(Decode, rows, inputs, layer, scanned);
        let scan = with_options!(scan, self.weights, gate, self.config.decode_dt_limit);
        Ok(conv.then(scan.plan(stream)?))
    }

    fn plan_prefill(
        &self,
        rows: PrefillRows<'a>,
        region: Region<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let Region { xbc, convolved, inputs, gate, scanned } = region;
        let conv = rows.plan_conv(xbc, self.filter(), self.layer, convolved, stream)?;
        let scan = prefill_of!(Prefill, rows, inputs, self.layer, scanned);
        let is_invariant = self.config.batch_invariant;
        let scan = scan.batch_invariant(is_invariant).cuts_at_padding(is_invariant);
        let scan = with_options!(scan, self.weights, gate, self.config.prefill_dt_limit);
        Ok(conv.then(scan.plan(stream)?))
    }
}
