//! All that lies between a Mamba2 mixer's projections, in one call on an engine's pages and tables.

use std::ops::Range;

use ferromamba::cache::{Cursors, LayerMut, Part};
use ferromamba::mixer::{Core, CoreWeights, DecodeRows, MixerConfig, PrefillRows};
use ferromamba::ssd::Batch;
use ferromamba::{Stream, View, ViewMut};

use crate::argument::extents;
use crate::call::{Optionally, launch, ops};
use crate::error::Result;
use crate::slots::Slots;
use crate::tables::{count_rows, first_rows, first_slots, snapshots};

/// vLLM's null block.
const NULL_SLOT: i64 = 0;

struct Step<'a> {
    config: MixerConfig,
    weights: CoreWeights<'a>,
    projected: View<'a>,
    is_gated: bool,
    out: ViewMut<'a>,
    workspace: ViewMut<'a>,
    stream: &'a Stream,
}

impl Step<'_> {
    fn launch(
        &mut self,
        layer: LayerMut<'_>,
        Range { start, end }: Range<usize>,
        decode: Option<(usize, DecodeRows<'_>)>,
        prefill: Option<(usize, PrefillRows<'_>)>,
    ) -> Result {
        let projected = self.projected.narrow(0, start..end)?;
        let out = self.out.reborrow().narrow(0, start..end)?;
        let core =
            Core::new(&self.config, self.weights, projected, layer, self.workspace.reborrow())
                .with(decode, |core, (tokens, rows)| core.decode(tokens, rows))
                .with(prefill, |core, (tokens, rows)| core.prefill(tokens, rows));
        launch(if self.is_gated {
            core.plan(out, self.stream)
        } else {
            core.plan_scan(out, self.stream)
        })
    }
}

ops! {
    /// The arguments come in the groups of `ferromamba.vllm.tables`. Unless `is_gated`, `projected` may
    /// leave out z, and the gate and the norm are the caller's.
    fn mamba2_core(
        call,
        projected: View<'_>,
        out: ViewMut<'_>,
        is_gated: bool,

        conv_weight: View<'_>,
        conv_bias: Option<View<'_>>,
        a: View<'_>,
        d: View<'_>,
        dt_bias: View<'_>,
        norm_weight: Option<View<'_>>,
        epsilon: f32,
        groups: usize,
        batch_invariant: bool,

        conv_state: ViewMut<'_>,
        state: ViewMut<'_>,
        scales: Option<ViewMut<'_>>,
        header: Option<ViewMut<'_>>,
        ring_x: Option<ViewMut<'_>>,
        ring_b: Option<ViewMut<'_>>,
        ring_steps: Option<ViewMut<'_>>,
        ring_starts: Option<View<'_>>,
        ring_lives: Option<View<'_>>,
        rounding_key: Option<ViewMut<'_>>,

        decode_tokens: usize,
        row_tokens: usize,
        decode_slots: Option<View<'_>>,
        decode_bounds: Option<View<'_>>,
        accepted: Option<View<'_>>,
        positions: Option<View<'_>>,
        flushes: Option<View<'_>>,

        prefill_tokens: usize,
        prefill_slots: Option<View<'_>>,
        prefill_bounds: Option<View<'_>>,
        has_initial_states: Option<View<'_>>,
        snapshot_bounds: Option<View<'_>>,
        snapshot_offsets: Option<View<'_>>,
        snapshot_slots: Option<View<'_>>,
    ) {
        let (ring, shared) = (ring_x.zip(ring_b).zip(ring_steps), ring_starts.zip(ring_lives));
        let (has_ring, has_header) = (ring.is_some(), header.is_some());
        let slots = Slots::new(state, scales, NULL_SLOT)?.part(Part::Header, header);
        let mut slots = slots.rounding(rounding_key).conv(conv_state, &conv_weight)?;
        if let Some(((x, b), steps)) = ring {
            let cursors = match (has_header, shared) {
                (true, _) => Cursors::Own,
                (false, Some(_)) => Cursors::Shared,
                (false, None) => Cursors::Linear,
            };
            slots = slots.ring([x, b, steps], cursors, row_tokens)?;
        }

        let decode = decode_slots.map(|table| -> Result<_> {
            let rows = count_rows(decode_tokens, decode_bounds)?;
            let token_slots = (accepted.is_some() && !has_ring).then(|| first_rows(table, rows));
            let rows = DecodeRows::new(first_slots(table, rows)?)
                .tokens(row_tokens)
                .with(decode_bounds, DecodeRows::cu_seqlens)
                .with(accepted, DecodeRows::accepted)
                .with(token_slots.transpose()?, DecodeRows::token_slots)
                .with(positions.zip(flushes), |rows, (at, flushes)| rows.positions(at, flushes));
            Ok((decode_tokens, rows))
        });
        let prefill = prefill_slots.zip(prefill_bounds).zip(has_initial_states);
        let prefill = prefill.map(|((state_indices, cu_seqlens), flags)| {
            let rows = PrefillRows::new(Batch { cu_seqlens, state_indices }, flags);
            let snapshots = snapshots([snapshot_bounds, snapshot_offsets, snapshot_slots]);
            (prefill_tokens, rows.with(snapshots, PrefillRows::snapshots))
        });

        let ([heads, ..], tokens) = (slots.state_shape(), decode_tokens.saturating_add(prefill_tokens));
        let [channels, width] = extents("conv_weight", &conv_weight, ["channels", "width"])?;
        let [_, columns] = extents("projected", &projected, ["tokens", "columns"])?;
        let first = if is_gated { 0 } else { columns.saturating_sub(channels + heads) };
        // A core never sees the hidden size.
        let (mut config, mut call) = (MixerConfig::new(1, slots.state_shape(), groups), call);
        (config.conv_width, config.epsilon, config.batch_invariant) = (width, epsilon, batch_invariant);
        let mut step = Step {
            workspace: call.workspace(config.workspace_bytes(tokens))?,
            config,
            weights: CoreWeights { conv_weight, conv_bias, a, d, dt_bias, norm_weight },
            projected: projected.narrow(1, first..columns)?,
            is_gated,
            out,
            stream: call.stream(),
        };

        let decode = decode.transpose()?;
        let Some((starts, lives)) = shared else {
            return step.launch(slots.layer()?, 0..tokens, decode, prefill);
        };
        if decode.is_some() {
            step.launch(slots.layer()?.cursors(starts, lives)?, 0..decode_tokens, decode, None)?;
        }
        if prefill.is_some() {
            // The engine resets its cursors only after a prefill, so they may be another request's.
            slots.forget_ring();
            step.launch(slots.layer()?, decode_tokens..tokens, None, prefill)?;
        }
        Ok(())
    }
}
