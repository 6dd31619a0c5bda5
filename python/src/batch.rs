//! An engine's page and rows, as the groups of `ferromamba.vllm.tables` give them.

use std::ops::Range;

use ferromamba::cache::{Cursors, LayerMut, Part};
use ferromamba::mixer::{DecodeRows, PrefillRows};
use ferromamba::ssd::Batch;
use ferromamba::{View, ViewMut};

use crate::argument::groups;
use crate::call::Optionally;
use crate::error::Result;
use crate::slots::Slots;
use crate::tables::{count_rows, first_rows, first_slots, snapshots};

/// vLLM's null block.
const NULL_SLOT: i64 = 0;

groups! {
    pub struct Page<'a> {
        conv_state: ViewMut<'a>,
        state: ViewMut<'a>,
        scales: Option<ViewMut<'a>>,
        header: Option<ViewMut<'a>>,
        ring_x: Option<ViewMut<'a>>,
        ring_b: Option<ViewMut<'a>>,
        ring_steps: Option<ViewMut<'a>>,
        ring_starts: Option<View<'a>>,
        ring_lives: Option<View<'a>>,
        rounding_key: Option<ViewMut<'a>>,
    }

    pub struct Decodes<'a> {
        tokens: usize,
        row_tokens: usize,
        slots: Option<View<'a>>,
        bounds: Option<View<'a>>,
        accepted: Option<View<'a>>,
        positions: Option<View<'a>>,
        flushes: Option<View<'a>>,
    }

    pub struct Prefills<'a> {
        tokens: usize,
        slots: Option<View<'a>>,
        bounds: Option<View<'a>>,
        has_initial_states: Option<View<'a>>,
        snapshot_bounds: Option<View<'a>>,
        snapshot_offsets: Option<View<'a>>,
        snapshot_slots: Option<View<'a>>,
    }
}

/// The rows that one core takes, each kind with its count of tokens.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub decode: Option<(usize, DecodeRows<'a>)>,
    pub prefill: Option<(usize, PrefillRows<'a>)>,
}

/// A layer's slots, and what a step does with them.
pub struct Step<'a> {
    pub slots: Slots<'a>,
    pub tokens: usize,
    rows: Rows<'a>,
    cursors: Option<(View<'a>, View<'a>)>,
}

impl<'a> Step<'a> {
    pub fn new(
        page: Page<'a>,
        conv_weight: &View<'_>,
        decodes: Decodes<'a>,
        prefills: Prefills<'a>,
    ) -> Result<Self> {
        let ring = page.ring_x.zip(page.ring_b).zip(page.ring_steps);
        let (has_ring, cursors) = (ring.is_some(), page.ring_starts.zip(page.ring_lives));
        let kind = match (&page.header, cursors) {
            (Some(_), _) => Cursors::Own,
            (None, Some(_)) => Cursors::Shared,
            (None, None) => Cursors::Linear,
        };
        let slots = Slots::new(page.state, page.scales, NULL_SLOT)?.part(Part::Header, page.header);
        let mut slots = slots.rounding(page.rounding_key).conv(page.conv_state, conv_weight)?;
        if let Some(((x, b), steps)) = ring {
            slots = slots.ring([x, b, steps], kind, decodes.row_tokens)?;
        }
        let tokens = decodes.tokens.saturating_add(prefills.tokens);
        let rows = Rows { decode: decodes.rows(has_ring)?, prefill: prefills.rows() };
        Ok(Self { slots, tokens, rows, cursors })
    }

    pub fn has_prefill(&self) -> bool {
        self.rows.prefill.is_some()
    }

    /// Calls `launch` for all the tokens, at once if it can.
    pub fn run(
        mut self,
        mut launch: impl FnMut(LayerMut<'_>, Range<usize>, Rows<'_>) -> Result,
    ) -> Result {
        let (rows, decoded) = (self.rows, self.rows.decode.map_or(0, |(tokens, _)| tokens));
        let Some((starts, lives)) = self.cursors else {
            return launch(self.slots.layer()?, 0..self.tokens, rows);
        };
        if rows.decode.is_some() {
            let layer = self.slots.layer()?.cursors(starts, lives)?;
            launch(layer, 0..decoded, Rows { prefill: None, ..rows })?;
        }
        if rows.prefill.is_some() {
            // The engine resets its cursors only after a prefill, so they may be another request's.
            self.slots.forget_ring();
            launch(self.slots.layer()?, decoded..self.tokens, Rows { decode: None, ..rows })?;
        }
        Ok(())
    }
}

impl<'a> Decodes<'a> {
    fn rows(self, has_ring: bool) -> Result<Option<(usize, DecodeRows<'a>)>> {
        let Some(table) = self.slots else { return Ok(None) };
        let count = count_rows(self.tokens, self.bounds)?;
        let token_slots = (self.accepted.is_some() && !has_ring).then(|| first_rows(table, count));
        let rows = DecodeRows::new(first_slots(table, count)?)
            .tokens(self.row_tokens)
            .with(self.bounds, DecodeRows::cu_seqlens)
            .with(self.accepted, DecodeRows::accepted)
            .with(token_slots.transpose()?, DecodeRows::token_slots)
            .with(self.positions.zip(self.flushes), |rows, (at, flushes)| {
                rows.positions(at, flushes)
            });
        Ok(Some((self.tokens, rows)))
    }
}

impl<'a> Prefills<'a> {
    fn rows(self) -> Option<(usize, PrefillRows<'a>)> {
        let batch = Batch { cu_seqlens: self.bounds?, state_indices: self.slots? };
        let snapshots =
            snapshots([self.snapshot_bounds, self.snapshot_offsets, self.snapshot_slots]);
        let rows = PrefillRows::new(batch, self.has_initial_states?);
        Some((self.tokens, rows.with(snapshots, PrefillRows::snapshots)))
    }
}
