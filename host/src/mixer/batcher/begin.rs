//! From a step's rows to its tables.

use ferromamba_kernels::ops::ssd::hopper::CHUNK;

use super::{Batcher, Running};
use crate::Result;
use crate::cache::{Note, Origin, Slot};
use crate::mixer::step::{Table, Tables};
use crate::mixer::{BatcherConfig, Row, Step, StepShape};
use crate::runtime::error::require;

impl Batcher<'_> {
    /// Begins a step, and enqueues uploading its tables. With `padded_to`, it has that shape, so that a graph
    /// captured for an earlier one can run it.
    pub fn begin(&mut self, rows: &[Row<'_>], padded_to: Option<StepShape>) -> Result<Step> {
        self.check_no_step("rows")?;
        let slots =
            self.cache.indices(&rows.iter().map(|row| row.request.0).collect::<Vec<_>>())?;
        let shape = self.fit(self.shape(rows)?, padded_to)?;
        self.stream.idle_queue("begin a step")?;

        let (mut tables, mut running) = (Tables::default(), Vec::new());
        let mut step = Step { shape, rows: Vec::new(), tokens: vec![0; shape.tokens()] };
        for (row, slot) in rows.iter().zip(slots) {
            let (len, is_decode, mut snapshots) =
                (row.tokens.len(), self.is_decode(row), Vec::new());
            let start = if is_decode {
                tables.push(Table::DecodeSlots, slot);
                tables.push_bound(Table::DecodeBounds, len)
            } else {
                snapshots = self.add_snapshots(&mut tables, row)?;
                tables.push(Table::PrefillSlots, slot);
                tables.push(Table::Continues, (!self.tokens(row.request)?.is_empty()).into());
                shape.decode_tokens + tables.push_bound(Table::PrefillBounds, len)
            };
            step.rows.push(start..start + len);
            step.tokens[start..start + len].copy_from_slice(row.tokens);
            let Row { request, drafts, .. } = *row;
            running.push(Running {
                request,
                tokens: row.tokens.into(),
                drafts,
                is_decode,
                snapshots,
            });
            self.requests.get_mut(&request).expect("it was checked").is_running = true;
            self.cache.set_note(request.0, Note::InStep)?;
        }
        self.step = Some((shape, running));
        self.progress.set_step(Some(shape));
        self.buffers.upload(&self.stream, &tables).inspect_err(|_| drop(self.close_step(false)))?;
        Ok(step)
    }

    fn is_decode(&self, row: &Row<'_>) -> bool {
        let admitted = &self.requests[&row.request];
        // With nothing cached, these tokens would have been part of a prefill.
        let must_prefill =
            self.is_invariant && admitted.rest_of_prompt.is_some() && row.drafts == 0;
        !admitted.text.tokens().is_empty() && row.tokens.len() <= self.row_tokens && !must_prefill
    }

    /// Checks the rows, and gives the least shape that holds their step, to choose a graph by.
    pub fn shape(&self, rows: &[Row<'_>]) -> Result<StepShape> {
        let (mut needed, row_tokens) = (StepShape::default(), self.row_tokens);
        for row @ &Row { tokens, drafts, .. } in rows {
            let (len, admitted) = (tokens.len(), self.admitted(row.request)?);
            require!(drafts < len, "rows", (len, drafts), "each have more tokens than drafts");
            let (rest, cached) = (admitted.rest_of_prompt.as_ref(), admitted.text.tokens().len());
            require!(
                rest.is_none_or(|rest| rest.starts_with(&tokens[..len - drafts])),
                "rows",
                format_args!("{len} other tokens"),
                "go on with the prompt after the {cached} tokens that `admit` found cached"
            );
            if self.is_decode(row) {
                needed.decode_rows += 1;
                needed.decode_tokens += len;
                needed.row_tokens = needed.row_tokens.max(len);
            } else {
                require!(
                    drafts == 0,
                    "rows",
                    len,
                    "have drafts only after a prompt, in at most {row_tokens} tokens"
                );
                needed = needed.prefill(needed.prefill_rows + 1, needed.prefill_tokens + len);
            }
        }
        Ok(needed)
    }

    fn fit(&self, needed: StepShape, padded_to: Option<StepShape>) -> Result<StepShape> {
        let (shape, BatcherConfig { max_rows, max_tokens, .. }) =
            (padded_to.unwrap_or(needed), &self.config);
        require!(shape.holds(&needed), "padded_to", shape, "hold {needed:?}");
        let row_tokens = usize::from(shape.decode_rows > 0)..=self.row_tokens;
        let has_rows = |rows: usize, tokens: usize| rows > 0 || tokens == 0;
        let is_whole = has_rows(shape.decode_rows, shape.decode_tokens)
            && has_rows(shape.prefill_rows, shape.prefill_tokens);
        require!(is_whole, "padded_to", shape, "have a row of each kind that it has tokens of");
        let fits = shape.decode_rows.max(shape.prefill_rows) <= *max_rows
            && shape.tokens() <= *max_tokens
            && row_tokens.contains(&shape.row_tokens);
        require!(
            fits,
            "rows",
            shape,
            "have at most {max_rows} rows of each kind and {max_tokens} tokens, {row_tokens:?} in a decode row"
        );
        Ok(shape)
    }

    /// Whether a row's blocks would have the bits that one prefill of all their tokens gives them.
    pub(super) fn is_canonical(&self, start: usize, is_decode: bool) -> bool {
        let in_block = start % self.config.block_size.unwrap_or(usize::MAX);
        !is_decode && in_block.is_multiple_of(CHUNK as usize)
    }

    /// Finds slots for the blocks that a prefill row finishes. If they are short, later blocks win.
    /// Every block's end is listed, with a slot or not, since batch invariance ends a chunk at each.
    fn add_snapshots(&mut self, tables: &mut Tables, row: &Row<'_>) -> Result<Vec<(Origin, Slot)>> {
        let admitted = &self.requests[&row.request];
        let (start, blocks) = (admitted.text.tokens().len(), admitted.text.blocks_of(row.tokens));
        let shares =
            admitted.shares_blocks && (!self.is_invariant || self.is_canonical(start, false));
        let is_wanted = |block: &Origin| shares && self.prefixes.find(block.digest).is_none();
        let wanted: Vec<_> = blocks.iter().map(is_wanted).collect();
        let reserve =
            |&is_wanted: &bool| is_wanted.then(|| self.prefixes.reserve(&mut self.cache)).flatten();
        let slots: Vec<_> = wanted.iter().rev().map(reserve).collect();

        tables.push_bound(Table::SnapshotBounds, blocks.len());
        let mut snapshots = Vec::new();
        for (block, slot) in blocks.into_iter().zip(slots.into_iter().rev()) {
            tables.push(Table::SnapshotOffsets, (block.tokens as usize - start) as i32);
            tables.push(
                Table::SnapshotSlots,
                slot.map_or(Ok(-1), |slot| Ok(self.cache.indices(&[slot])?[0]))?,
            );
            snapshots.extend(slot.map(|slot| (block, slot)));
        }
        Ok(snapshots)
    }
}
