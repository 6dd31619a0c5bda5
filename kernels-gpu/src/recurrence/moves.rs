//! What follows a step, for all layers at once: which entries each row keeps, and in which slots.

use super::THREADS;
use crate::abi::{Array, Cursor, Fault, Lookup, Mark, Marked, Pages, Part, Pool, Status};
use crate::isa::{sync, thread};

/// What records say that a row with no tokens was verified from. It is no page's id.
pub(crate) const NO_TOKENS: u64 = 1;

/// Which entries each row folds, and into which slots. A *request* is a row of the engine's whole
/// batch.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The first of the layers.
    pub pool: Pool,
    /// The first layer's records, with a page for each row. Without them, slots' own rings are folded.
    pub records: Pages,
    /// `[batch]`.
    pub sources: Array<1>,
    /// `[batch]`.
    pub destinations: Array<1>,
    /// `[requests]`, optional: how many pending entries to fold after the live ones.
    pub counts: Array<1>,
    /// `[batch]`, optional: each row's request.
    pub request_indices: Array<1>,
    /// `[requests, table_width]`, optional: slots by block, which then replace the destinations.
    pub block_table: Array<2>,
    /// `[requests]`, with the block table: tokens in the state before the step.
    pub computed: Array<1>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Rows.
    pub batch: u32,
    /// Layers.
    pub layer_count: u32,
    /// Extent of the tables by request.
    pub requests: u32,
    /// Columns of the block table.
    pub table_width: u32,
    /// Tokens in a block.
    pub block_size: u32,
}

/// A state to store: the source, advanced by `count` entries.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub slot: u32,
    pub count: u32,
}

/// What one row does in one layer. Its slots are in range.
pub(crate) struct Move {
    pub source: u32,
    /// The page that has its entries.
    pub page: u32,
    pub cursor: Cursor,
    /// The source's conv state's mark.
    pub conv: Mark,
    pub last: Target,
    /// The state at a block's boundary.
    boundary: Option<Target>,
}

/// One or two targets.
pub(crate) struct Targets(Option<Target>, Option<Target>);

impl Targets {
    #[inline(always)]
    pub fn next(&mut self) -> Option<Target> {
        core::mem::replace(&mut self.0, self.1.take())
    }
}

impl Move {
    /// Whichever replaces the source comes last.
    #[inline(always)]
    pub fn targets(&self) -> Targets {
        match self.boundary {
            Some(boundary) if boundary.slot != self.source => {
                Targets(Some(boundary), Some(self.last))
            }
            boundary => Targets(Some(self.last), boundary),
        }
    }
}

impl Rows {
    #[inline(always)]
    fn has_records(&self) -> bool {
        self.records.ring_rows > 0
    }

    /// The pages that have a layer's entries.
    #[inline(always)]
    pub fn entries(&self, layer: u32) -> Pages {
        if self.has_records() { self.records } else { self.pool.pages }.skip_layers(layer)
    }

    /// A row's move, or else what is wrong with it, if anything. Only [`settle`] changes what this reads.
    ///
    /// # Safety
    /// This must be as its fields say, with `layer` and `row` in range.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, layer: u32, row: u32) -> Result<Move, Option<Fault>> {
        let (pages, entries) = (self.pool.pages.skip_layers(layer), self.entries(layer));
        // SAFETY: the row is in the batch.
        let (source, destination) =
            unsafe { (self.sources.integer([row]), self.destinations.integer([row])) };
        // SAFETY: the same row.
        let request = unsafe { self.request_indices.integer_or([row], row.into()) };
        let source = self.slot(source)?;
        if !(0..self.requests.into()).contains(&request) {
            return Err((request >= 0).then_some(Fault::IndexOutOfRange));
        }
        let (request, page) = (request as u32, if self.has_records() { row } else { source });
        // SAFETY: the request was checked.
        let (wanted, computed) =
            unsafe { (self.counts.integer([request]), self.computed.integer([request])) };
        // SAFETY: the page is the row's or a checked slot's.
        let (cursor, verified) = unsafe { (entries.cursor(page), entries.verified(page)) };
        // SAFETY: the source was checked.
        let [state, conv] =
            [Marked::State, Marked::Conv].map(|which| unsafe { pages.mark(source, which) });
        let has_changed = pages.has(Part::Header) && state != Mark::SPECULATED;
        if self.has_records() && (verified != pages.id(source) || has_changed) {
            return Err((wanted > 0 && verified != NO_TOKENS).then_some(Fault::StaleRecords));
        }

        let kept = wanted.clamp(0, cursor.pending.min(entries.window - cursor.live).into());
        let count = cursor.live + kept as u32;
        let (last, boundary) = match self.block_table.is_present() && count > 0 {
            // SAFETY: the table is there, and the request was checked.
            true => unsafe { self.blocks(request, computed, count) }?,
            false => (self.slot(destination)?, None),
        };
        // A conv state that is ahead serves only a state that has all the pending tokens.
        let stays_pending = last == source && !self.counts.is_present();
        let is_short = kept < cursor.pending.into() || boundary.is_some();
        if conv == Mark::AHEAD && is_short && !stays_pending {
            return Err(Some(Fault::ConvOutOfStep));
        }
        pages.claim(row, Some(source), (count > 0 || !self.has_records()).then_some(last));
        pages.claim(row, None, boundary.map(|target| target.slot));
        Ok(Move { source, page, cursor, conv, last: Target { slot: last, count }, boundary })
    }

    #[inline(always)]
    fn slot(&self, index: i64) -> Result<u32, Option<Fault>> {
        match self.pool.lookup(index) {
            Lookup::Slot(slot) => Ok(slot),
            Lookup::Padding => Err(None),
            Lookup::OutOfRange => Err(Some(Fault::SlotOutOfRange)),
        }
    }

    /// The slot of the block that `count` more tokens end in, and any block that they finish on the way.
    ///
    /// # Safety
    /// This must be as its fields say, with a block table and the request in range.
    #[inline(always)]
    unsafe fn blocks(
        &self,
        request: u32,
        computed: i64,
        count: u32,
    ) -> Result<(u32, Option<Target>), Option<Fault>> {
        let computed = u32::try_from(computed).ok().filter(|&computed| computed < 1 << 31);
        let computed = computed.ok_or(Some(Fault::IndexOutOfRange))?;
        let of_block = |position: u32| {
            let column = (position / self.block_size).min(self.table_width - 1);
            // SAFETY: the request is in range, and the column is clamped.
            self.slot(unsafe { self.block_table.integer([request, column]) })
        };
        let last = of_block(computed + count - 1)?;
        let to_boundary = self.block_size - computed % self.block_size;
        match of_block(computed) {
            Ok(slot) if count >= to_boundary && slot != last => {
                Ok((last, Some(Target { slot, count: to_boundary })))
            }
            Err(Some(fault)) if count >= to_boundary => Err(Some(fault)),
            _ => Ok((last, None)),
        }
    }
}

/// The parameter of [`settle`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SettleParams {
    /// The rows.
    pub rows: Rows,
    /// Their entries have been folded into their targets. Otherwise they stay in the ring, as live.
    pub are_folded: bool,
}

/// Brings the headers up to date with each row's move, and reports the rows that have none. It comes
/// after the kernels that carry the moves out. The grid has a thread for each row of each layer.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn settle(params: &SettleParams) {
    let (rows, item) = (&params.rows, thread::block() * THREADS + thread::index());
    let (row, layer) = (item % rows.batch, item / rows.batch);
    sync::grid_dependency_wait();
    if layer >= rows.layer_count {
        return;
    }
    let pages = rows.pool.pages.skip_layers(layer);
    // SAFETY: the layer was checked, and the row is a remainder by the batch.
    let found @ Move { source, cursor, conv, last, .. } = match unsafe { rows.read(layer, row) } {
        Ok(found) => found,
        Err(Some(fault)) => return rows.status.report(fault, row),
        Err(None) => return,
    };
    // Counts leave nothing pending in the slot that they are for.
    let is_settled = rows.counts.is_present() && (rows.has_records() || last.slot == source);
    if is_settled && conv != Mark::EMPTY {
        // SAFETY: `read` checked the source.
        unsafe { pages.set_mark(source, Marked::Conv, Mark::STORED) };
    }
    if !params.are_folded {
        // SAFETY: the same slot.
        return unsafe {
            pages.set_cursor(source, Cursor { live: last.count, pending: 0, ..cursor })
        };
    } else if rows.has_records() {
        // SAFETY: the records have a page for each row.
        unsafe { rows.entries(layer).set_verified(row, 0) };
        if last.count == 0 {
            return;
        }
    } else if last.slot == source {
        let (start, pending) =
            (cursor.start + last.count, if is_settled { 0 } else { cursor.pending });
        // SAFETY: `read` checked the source.
        return unsafe { pages.set_cursor(source, Cursor { start, live: 0, pending }) };
    }
    let mut targets = found.targets();
    while let Some(Target { slot, .. }) = targets.next() {
        // SAFETY: `read` checked each target.
        unsafe {
            pages.note_replaced(slot);
            pages.set_mark(
                slot,
                Marked::Conv,
                if conv == Mark::EMPTY { conv } else { Mark::STORED },
            );
        }
    }
}
