//! The recurrence for a few tokens of each row, in three forms:
//!
//! - **plain** reads the state, advances it and stores it;
//! - **replay** keeps a base state and a ring of the tokens since. A step reads both and appends to
//!   the ring. Only if the new tokens might overfill the window does it *flush*: fold the ring's
//!   live entries, which exclude the new tokens, into the base state.
//!   A linear ring is the exception: it folds its one new token too, and also when it is told to;
//! - **verify** changes no state, and leaves records in the same form as a ring for [`commit`](crate::ops::commit).
//!
//! Warps work alone, with no barrier. [`plain`] and [`replay`] are tuned, and [`general`] takes any
//! shape.

mod base;
pub mod general;
mod outputs;
pub mod plain;
pub mod replay;

use core::ops::Range;

use super::Problem;
use crate::abi::{Array, Cursor, Cursors, Fault, Lookup, Mark, Marked, Pages};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};
use crate::recurrence::MAX_TOKENS;
use crate::recurrence::dither::{Dither, Key};
use crate::recurrence::moves::NO_TOKENS;
use crate::recurrence::ring::finite_rate;
use crate::recurrence::schedule::{first_unused_token, range_within};
use crate::tile::global::Fetched;

/// Tokens that one launch of the tuned replay takes. A second *pass* takes a longer row's others,
/// with the first's as history.
pub const PASS_TOKENS: u32 = 8;
const _: () = assert!(MAX_TOKENS <= 2 * PASS_TOKENS);
/// A cursor's `pending` between the two passes.
const BETWEEN_PASSES: u32 = 0xff;

/// The form of a step.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the module's comment defines them")]
pub enum Form {
    Plain,
    Replay,
    Verify,
}

/// One step's arguments.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The call, with no snapshots.
    pub problem: Problem,
    /// `[batch, max_tokens]`, optional in the plain form: the slot that gets the state after each
    /// token. It takes the place of the problem's destinations.
    pub token_slots: Array<2>,
    /// `[batch]`, optional with `token_slots`: a row starts from its slot for this many tokens.
    pub accepted: Array<1>,
    /// The pages that tokens are appended to: the pool's, or one for each row.
    pub appended: Pages,
    /// How stores round.
    pub dither: Key,
    /// The form.
    pub form: Form,
    /// In the replay form, the tokens need no accepting.
    pub accepts_all: bool,
    /// Rows of one head's state that a warp of the tuned plain kernel takes: whole parts, which divide
    /// the headdim.
    pub warp_rows: u32,
    /// In the other tuned kernels, a strip has a warp for each of its slabs instead of one.
    pub splits_strips: bool,
    /// Tokens of each row that an earlier pass has run.
    pub first_token: u32,
    /// Blocks of a tuned kernel that ask L2 for their states while they wait for the prior kernels.
    pub early_blocks: u32,
}

/// A row whose tokens and slots are all in range, and which has at least one token.
#[derive(Clone, Copy)]
struct Work {
    row: u32,
    start: u32,
    len: u32,
    source: u32,
    destination: u32,
}

/// The page that a row appends to, as the step finds it.
#[derive(Clone, Copy)]
struct Page {
    cursor: Cursor,
    /// The conv state's mark, if the step is accepted whole.
    conv: Mark,
}

/// A [`Page`] on its way from memory.
#[derive(Clone, Copy)]
struct FetchedPage {
    cursor_bits: u32,
    conv: Mark,
}

/// A warp's place among those that read a cursor, in its first lane.
#[derive(Clone, Copy)]
struct Ticket {
    earlier: u32,
    readers: u32,
}

impl Step {
    /// The slot that a row will likely start from, if the block is one of the early ones.
    #[inline(always)]
    fn likely_source(&self, row: u32) -> Option<u32> {
        let Problem { packing, pool, .. } = &self.problem;
        if thread::block() >= self.early_blocks || row >= packing.batch {
            return None;
        }
        memory::prefetch_parameter(self);
        // SAFETY: the row is in the batch. An i64's first word is its low one.
        let slot = warp::uniform(unsafe { memory::peek(packing.sources.at([row])) });
        (slot < pool.slots).then_some(slot)
    }

    /// Asks L2 for what a head reads of a row's tokens, from `column`, if the rows are equally long.
    /// A whole warp calls this.
    ///
    /// # Safety
    /// The step must be as its fields say, with the row, head and column in range.
    #[inline(always)]
    unsafe fn prefetch_inputs(&self, row: u32, head: u32, column: u32) {
        let Problem { packing, sizes, .. } = &self.problem;
        let (t, line) =
            (self.first_token + thread::lane() % PASS_TOKENS, thread::lane() / PASS_TOKENS);
        let token = row * packing.max_tokens + t;
        // SAFETY: the head is in range.
        unsafe { self.problem.prefetch_head(head) };
        if t < packing.max_tokens && !packing.cu_seqlens.is_present() && 64 * line < sizes.dstate {
            let group = head / sizes.heads_per_group;
            // SAFETY: equally long rows have this token, and the head, the group and the line are
            // in range.
            unsafe {
                self.problem.dt.prefetch([token, head]);
                self.problem.x.prefetch([token, head, column]);
                self.problem.z.prefetch([token, head, column]);
                self.problem.b.prefetch([token, group, 64 * line]);
                self.problem.c.prefetch([token, group, 64 * line]);
            }
        }
    }

    /// Reads and checks one row. If it has nothing to run, this zeroes its outputs in `columns` of
    /// `head`, and leaves it no records. A whole warp calls this. Only if the form may be `PLAIN` does
    /// it look for other slots than the source.
    ///
    /// # Safety
    /// The step must be as its fields say, with `head` and `columns` in range.
    #[inline(always)]
    unsafe fn work<const PLAIN: bool>(
        &self,
        row: u32,
        head: u32,
        columns: Range<u32>,
    ) -> Option<Work> {
        let problem = &self.problem;
        let tokens = if row < problem.packing.batch {
            // SAFETY: the row is in the batch.
            match unsafe { self.read_row::<PLAIN>(row) } {
                Ok(work) => return Some(work),
                Err((fault, tokens)) => {
                    if let (Some(fault), 0) = (fault, thread::lane()) {
                        problem.packing.status.report(fault, row);
                    }
                    if self.form == Form::Verify && head == 0 && thread::lane() == 0 {
                        let is_empty = fault.is_none() && tokens.is_empty();
                        // SAFETY: the records have a page for each row.
                        unsafe {
                            self.appended.set_verified(row, if is_empty { NO_TOKENS } else { 0 })
                        };
                    }
                    tokens
                }
            }
        } else if row < problem.packing.rows() {
            first_unused_token(&problem.packing)..problem.packing.tokens
        } else {
            0..0
        };
        // SAFETY: these tokens were checked, and the head and the columns are in range.
        unsafe { self.zero_outputs(tokens, head, columns) };
        None
    }

    /// A whole warp calls this.
    ///
    /// # Safety
    /// The step must be as its fields say, with the rest in range.
    #[inline(always)]
    unsafe fn zero_outputs(&self, tokens: Range<u32>, head: u32, columns: Range<u32>) {
        for token in tokens {
            for column in (columns.start + thread::lane()..columns.end).step_by(WARP as usize) {
                // SAFETY: the token, the head and the column are in range.
                unsafe { self.problem.out.set_float([token, head, column], 0.0) };
            }
        }
    }

    /// A row's work, or else what is wrong with it, if anything, and the tokens that it has.
    ///
    /// # Safety
    /// The step must be as its fields say, and `row` below the batch.
    #[inline(always)]
    unsafe fn read_row<const PLAIN: bool>(
        &self,
        row: u32,
    ) -> Result<Work, (Option<Fault>, Range<u32>)> {
        let problem = &self.problem;
        // SAFETY: the row is in the batch.
        let (bounds, mut source, destination) = unsafe {
            (
                problem.packing.bounds(row),
                problem.packing.sources.integer([row]),
                PLAIN.then(|| problem.packing.destinations.integer([row])),
            )
        };
        let mut destination = destination.unwrap_or(source);
        let tokens = range_within(bounds, problem.packing.tokens)
            .ok_or((Some(Fault::BadSequenceBounds), 0..0))?;
        let len = tokens.end - tokens.start;
        if PLAIN && self.token_slots.is_present() {
            // SAFETY: the row is in the batch, and both columns are clamped.
            unsafe {
                let column = (self.accepted.integer([row]).max(1) - 1)
                    .min((problem.packing.max_tokens - 1).into());
                source = self.token_slots.integer([row, column as u32]);
                let own = self.token_slots.integer([
                    row,
                    thread::lane().min(len.clamp(1, problem.packing.max_tokens) - 1),
                ]);
                let any_is_bad = warp::any(problem.pool.lookup(own) == Lookup::OutOfRange);
                destination = if any_is_bad { i64::MAX } else { source };
            }
        }
        match (problem.pool.lookup(source), problem.pool.lookup(destination)) {
            (Lookup::Padding, _) | (_, Lookup::Padding) => Err((None, tokens)),
            (Lookup::Slot(_), Lookup::Slot(_)) if len > problem.packing.max_tokens => {
                Err((Some(Fault::TooManyTokens), tokens))
            }
            (Lookup::Slot(_), Lookup::Slot(_)) if len == 0 => Err((None, tokens)),
            (Lookup::Slot(source), Lookup::Slot(destination)) => {
                problem.pool.pages.claim(
                    row,
                    Some(source),
                    (self.form == Form::Replay).then_some(source),
                );
                Ok(Work { row, start: tokens.start, len, source, destination })
            }
            _ => Err((Some(Fault::SlotOutOfRange), tokens)),
        }
    }

    /// In the plain form, the slot that gets the state after the row's token `t`, if any does.
    ///
    /// # Safety
    /// `work` must be this step's, and `t` below its length.
    #[inline(always)]
    unsafe fn slot_after(&self, work: Work, t: u32) -> Option<u32> {
        if !self.token_slots.is_present() {
            return (t == work.len - 1).then_some(work.destination);
        }
        // SAFETY: the work's row is in the batch, and the table has a column for each of its
        // tokens.
        self.problem.pool.lookup(unsafe { self.token_slots.integer([work.row, t]) }).slot()
    }

    /// In the plain form, marks the slots that get a state. One whole warp of each row calls this.
    #[inline(always)]
    fn mark_stored(&self, work: Work) {
        // SAFETY: the token is clamped to the row, and `slot_after` checks the slot.
        unsafe {
            if let Some(slot) = self.slot_after(work, thread::lane().min(work.len - 1)) {
                self.problem.pool.pages.claim(work.row, None, Some(slot));
                self.problem.pool.pages.set_mark(slot, Marked::State, Mark::STORED);
            }
        }
    }

    /// The page that a row appends to.
    #[inline(always)]
    fn page_index(&self, work: Work) -> u32 {
        if self.form == Form::Replay { work.source } else { work.row }
    }

    /// Starts reading that page.
    #[inline(always)]
    fn fetch_page(&self, work: Work) -> FetchedPage {
        let (pages, mut page) = (&self.appended, FetchedPage { cursor_bits: 0, conv: Mark::EMPTY });
        let index = if self.is_linear() { work.row } else { self.page_index(work) };
        if self.form == Form::Replay || self.first_token > 0 {
            // SAFETY: the work's row and slot exist.
            page.cursor_bits = unsafe { pages.fetch_cursor(index) };
        }
        if self.accepts_all {
            // SAFETY: so does the slot of a ring with its own cursors, which alone accepts a step whole.
            page.conv = unsafe { pages.mark(index, Marked::Conv) };
        }
        page
    }

    #[inline(always)]
    fn page(&self, work: Work, FetchedPage { cursor_bits, conv }: FetchedPage) -> Page {
        let cursor = self.appended.inside_ring(cursor_bits);
        if self.first_token == 0 || self.appended.cursors == Cursors::Own {
            return Page { cursor, conv };
        }
        // The first pass could not move a cursor that is the caller's.
        let whole = Work { len: self.first_token + work.len, ..work };
        let Cursor { start, live, .. } = self.flushed(whole, cursor);
        let cursor = Cursor { start, live: live + self.first_token, pending: BETWEEN_PASSES };
        Page { cursor: self.appended.wrapped(cursor), conv }
    }

    #[inline(always)]
    fn is_linear(&self) -> bool {
        self.appended.cursors == Cursors::Linear
    }

    /// Whether the row comes out of order. If so, this reports it, and zeroes its outputs in `columns`
    /// of `head`. A whole warp calls this.
    ///
    /// # Safety
    /// `work` and `page` must be this step's, and the rest in range.
    #[inline(always)]
    unsafe fn refuses(&self, work: Work, page: Page, head: u32, columns: Range<u32>) -> bool {
        let expected = if self.first_token > 0 { BETWEEN_PASSES } else { 0 };
        let is_pending = page.cursor.pending != expected && !self.is_linear();
        let is_refused = is_pending || page.conv == Mark::SPECULATED;
        if is_refused {
            // SAFETY: the tokens are the work's, and the head and the columns are in range.
            unsafe {
                if thread::lane() == 0 && self.first_token == 0 {
                    let fault = if is_pending { Fault::NotAccepted } else { Fault::ConvOutOfStep };
                    self.problem.packing.status.report(fault, work.row);
                }
                self.zero_outputs(work.start..work.start + work.len, head, columns);
            }
        }
        is_refused
    }

    #[inline(always)]
    fn flushes(&self, work: Work, cursor: Cursor) -> bool {
        let is_due =
            cursor.live + work.len > self.appended.window || self.is_linear() && cursor.pending > 0;
        self.form == Form::Replay && is_due
    }

    /// The cursor after any flush.
    #[inline(always)]
    fn flushed(&self, work: Work, cursor: Cursor) -> Cursor {
        let folded = if self.flushes(work, cursor) { cursor.live } else { 0 };
        Cursor { start: cursor.start + folded, live: cursor.live - folded, ..cursor }
    }

    /// Counts this warp among the `readers` of a row's cursor, once it has used that.
    #[inline(always)]
    fn count_reader(&self, work: Work, readers: u32) -> Ticket {
        warp::sync();
        let earlier = if thread::lane() == 0 && self.appended.cursors == Cursors::Own {
            // SAFETY: the work's page exists, and has a header since the cursors are its own.
            unsafe { self.appended.count_reader(self.page_index(work)) }
        } else {
            readers
        };
        Ticket { earlier, readers }
    }

    /// Moves the cursor past the `done` tokens that have run, if this warp was the last to read it.
    #[inline(always)]
    fn move_cursor(&self, work: Work, page: Page, done: u32, ticket: Ticket) {
        if ticket.earlier != ticket.readers - 1 {
            return;
        }
        let (pages, Cursor { start, live, .. }) =
            (&self.problem.pool.pages, self.flushed(work, page.cursor));
        let (live, pending) = match (done < work.len, self.accepts_all) {
            (true, _) => (live + done, BETWEEN_PASSES),
            (false, true) => (live + done, 0),
            (false, false) => (live.saturating_sub(self.first_token), self.first_token + done),
        };
        // SAFETY: the work's page and slot exist.
        unsafe {
            self.appended.set_cursor(self.page_index(work), Cursor { start, live, pending });
            if self.form == Form::Verify {
                self.appended.set_verified(self.page_index(work), pages.id(work.source));
            }
            let mark = if self.accepts_all { Mark::STORED } else { Mark::SPECULATED };
            pages.set_mark(work.source, Marked::State, mark);
        }
    }

    #[inline(always)]
    fn dither_for(&self, slot: u32) -> Dither {
        Dither::new(self.dither, self.problem.pool.layer, slot)
    }

    /// # Safety
    /// `work` must be this step's, and `head` in range.
    #[inline(always)]
    unsafe fn fetch_rates(&self, work: Work, head: u32) -> Rates {
        let (problem, lane) = (&self.problem, thread::lane());
        // SAFETY: the head is in range, and only the row's tokens are read.
        unsafe {
            Rates {
                dt: problem.dt.fetch_if(lane < work.len, [work.start + lane, head]),
                bias: problem.dt_bias.fetch_if(true, [head]),
                a: problem.a.fetch_if(true, [head]),
            }
        }
    }
}

/// A head's A and a row's `dt`, on their way from memory.
#[derive(Clone, Copy)]
struct Rates {
    dt: Fetched,
    bias: Fetched,
    a: Fetched,
}

impl Rates {
    /// A, and in each lane the δ of that token of the row, or 0 past its end.
    #[inline(always)]
    fn get(self, step: &Step, work: Work) -> (f32, f32) {
        let size = step.problem.step_size(self.dt.get() + self.bias.get());
        (finite_rate(self.a.get()), if thread::lane() < work.len { size } else { 0.0 })
    }
}
