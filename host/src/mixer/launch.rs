//! From a step's rows to the calls of the conv, and of either recurrence. Whoever calls these must have the
//! layer and the outputs mutably.

use super::{DecodeRows, PrefillRows};
use crate::cache::{Cursors, Layer, LayerMut};
use crate::conv::{ConvPrefill, ConvUpdate, Filter};
use crate::runtime::error::require;
use crate::{Plan, Result, Stream, View, ViewMut};

/// Applies an option, if it is given.
pub fn set<Op, T>(op: Op, value: Option<T>, apply: impl FnOnce(Op, T) -> Op) -> Op {
    match value {
        Some(value) => apply(op, value),
        None => op,
    }
}

/// How many tokens a core has of one kind of row.
pub fn tokens_of<Rows>(rows: Option<(usize, Rows)>) -> usize {
    rows.map_or(0, |(tokens, _)| tokens)
}

/// A recurrence's `$Decode` over some rows, in the form that the layer has.
macro_rules! decode_of {
    ($Decode:ident, $rows:expr, $inputs:expr, $layer:expr, $out:expr) => {{
        use $crate::cache::{Cursors, LayerMut};
        let (rows, layer, out) = ($rows, $layer, $crate::ViewMut::new($out));
        let op = match &layer.config().replay {
            None => $Decode::new($inputs, rows.state_indices, LayerMut(layer), out),
            Some(ring) => $Decode::replay($inputs, rows.state_indices, LayerMut(layer), out)
                .accept_all(ring.cursors == Cursors::Own && !rows.is_pending),
        };
        let op = set(op.tokens(rows.row_tokens), rows.cu_seqlens, $Decode::cu_seqlens);
        let op = set(op, rows.token_slots.zip(rows.accepted), |op, (slots, counts)| {
            op.token_slots(slots, counts)
        });
        set(op, rows.positions, |op, [positions, flushes]| op.positions(positions, flushes))
    }};
}

/// A recurrence's `$Prefill` over some rows.
macro_rules! prefill_of {
    ($Prefill:ident, $rows:expr, $inputs:expr, $layer:expr, $out:expr) => {{
        let (rows, layer) = ($rows, $crate::cache::LayerMut($layer));
        let op = $Prefill::new($inputs, rows.batch, layer, $crate::ViewMut::new($out));
        set(op.has_initial_states(rows.has_initial_states), rows.snapshots, $Prefill::snapshots)
    }};
}

pub(super) use {decode_of, prefill_of};

impl<'a> DecodeRows<'a> {
    /// Checks that the rows suit the layer, and plans their conv.
    pub(super) fn plan_conv(
        self,
        x: View<'a>,
        filter: Filter<'a>,
        layer: Layer<'a>,
        out: View<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let cursors = layer.config().replay.as_ref().map(|ring| ring.cursors);
        require!(
            !self.is_pending || cursors == Some(Cursors::Own),
            "pending",
            cursors,
            "go with a ring that has its own cursors"
        );
        let (has_slots, has_counts) = (self.token_slots.is_some(), self.accepted.is_some());
        require!(
            has_slots == (has_counts && cursors.is_none()),
            "token_slots",
            cursors,
            "come with `accepted`, and be given for it if there is no ring"
        );
        let keeps_all = self.row_tokens == 1 || cursors != Some(Cursors::Shared);
        require!(
            keeps_all || has_counts,
            "accepted",
            format_args!("none"),
            "be given for several tokens with shared cursors"
        );

        let conv =
            ConvUpdate::new(x, filter, self.state_indices, LayerMut(layer), ViewMut::new(out));
        let conv = conv.tokens(self.row_tokens).speculative(self.is_pending || has_counts);
        let conv = set(
            set(conv, self.cu_seqlens, ConvUpdate::cu_seqlens),
            self.accepted,
            ConvUpdate::accepted,
        );
        conv.plan(stream)
    }
}

impl<'a> PrefillRows<'a> {
    pub(super) fn plan_conv(
        self,
        x: View<'a>,
        filter: Filter<'a>,
        layer: Layer<'a>,
        out: View<'a>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let conv = ConvPrefill::new(x, filter, self.batch, LayerMut(layer), ViewMut::new(out));
        set(
            conv.has_initial_states(self.has_initial_states),
            self.snapshots,
            ConvPrefill::snapshots,
        )
        .plan(stream)
    }
}
