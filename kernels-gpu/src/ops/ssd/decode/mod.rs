//! The recurrence for a few tokens of each row, in three forms:
//!
//! - **plain** reads the state, advances it and stores it;
//! - **replay** keeps a checkpoint and a ring of the tokens since. A step reads both and appends to
//!   the ring. Only if the new tokens might overfill the window does it *flush*: fold the ring's
//!   live entries, which exclude the new tokens, into the checkpoint;
//! - **verify** changes no state, and leaves records in the same form as a ring for [`commit`].
//!
//! Warps work alone, with no barrier. [`plain`] and [`replay`] are tuned, and [`general`] takes any
//! shape.

mod checkpoint;
pub mod commit;
pub mod cursors;
mod fold;
pub mod general;
mod lanes;
mod outputs;
pub mod plain;
pub mod replay;
mod ring;

use core::ops::Range;

pub use lanes::SLABS;

use super::Problem;
use crate::abi::{Array, Cursor, Fault, Lookup, Pages};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};
use crate::ops::schedule::{first_unused_token, range_within};
use crate::ops::state::dither::{Dither, Key};
use crate::tile::global::Fetched;

/// Threads in a block, in every kernel here.
pub const THREADS: u32 = WARPS * WARP;
/// Warps in a block.
pub const WARPS: u32 = 4;
/// The most tokens that a row can have in one step.
pub const MAX_TOKENS: u32 = 8;
/// The most live entries that a ring can have.
pub const MAX_WINDOW: u32 = WARP;
/// Rows of the state that a warp of the tuned replay or commit takes.
pub const STRIP: u32 = 64;
/// Rows that a lane of those takes, of which the headdim must be a multiple.
pub const LANE_ROWS: u32 = 8;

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

/// A warp's place among those that read a cursor, in its first lane.
#[derive(Clone, Copy)]
struct Ticket {
    earlier: u32,
    readers: u32,
}

/// The running warp's index in the grid.
#[inline(always)]
fn warp_index() -> u32 {
    thread::block() * WARPS + warp::uniform(thread::index() / WARP)
}

impl Step {
    /// The slot that a row will likely start from, if the block is one of the early ones.
    ///
    /// # Safety
    /// The step must be as its fields say.
    #[inline(always)]
    unsafe fn likely_source(&self, row: u32) -> Option<u32> {
        let Problem { packing, pool, .. } = &self.problem;
        if thread::block() >= self.early_blocks || row >= packing.batch {
            return None;
        }
        memory::prefetch_parameter(self);
        // SAFETY: the caller's promise. An i64's first word is its low one.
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
        let (t, line) = (thread::lane() % MAX_TOKENS, thread::lane() / MAX_TOKENS);
        let token = row * packing.max_tokens + t;
        // SAFETY: the caller's promise, and the bounds here.
        unsafe {
            self.problem.prefetch_head(head);
            if t < packing.max_tokens
                && !packing.cu_seqlens.is_present()
                && 64 * line < sizes.dstate
            {
                let group = head / sizes.heads_per_group;
                self.problem.dt.prefetch([token, head]);
                self.problem.x.prefetch([token, head, column]);
                self.problem.z.prefetch([token, head, column]);
                self.problem.b.prefetch([token, group, 64 * line]);
                self.problem.c.prefetch([token, group, 64 * line]);
            }
        }
    }

    /// Reads and checks one row. If it has nothing to run, this zeroes its outputs in `columns` of
    /// `head`, and leaves it no records. A whole warp calls this.
    ///
    /// # Safety
    /// The step must be as its fields say, with `head` and `columns` in range.
    #[inline(always)]
    unsafe fn work(&self, row: u32, head: u32, columns: Range<u32>) -> Option<Work> {
        let problem = &self.problem;
        // SAFETY: the caller's promise, and each arm's bound on the row.
        unsafe {
            let tokens = if row < problem.packing.batch {
                match self.read_row(row) {
                    Ok(work) => return Some(work),
                    Err((fault, tokens)) => {
                        if let (Some(fault), 0) = (fault, thread::lane()) {
                            problem.packing.status.report(fault, row);
                        }
                        if self.form == Form::Verify && head == 0 && thread::lane() == 0 {
                            self.appended.clear_cursor(row);
                        }
                        tokens
                    }
                }
            } else if row < problem.packing.rows() {
                first_unused_token(&problem.packing)..problem.packing.tokens
            } else {
                0..0
            };
            for token in tokens {
                for column in (columns.start + thread::lane()..columns.end).step_by(WARP as usize) {
                    problem.out.set_float([token, head, column], 0.0);
                }
            }
        }
        None
    }

    /// A row's work, or else what is wrong with it, if anything, and the tokens that it has.
    ///
    /// # Safety
    /// The step must be as its fields say, and `row` below the batch.
    #[inline(always)]
    unsafe fn read_row(&self, row: u32) -> Result<Work, (Option<Fault>, Range<u32>)> {
        let problem = &self.problem;
        // SAFETY: the caller's promise.
        let (bounds, mut source, mut destination) = unsafe {
            (
                problem.packing.bounds(row),
                problem.packing.sources.integer([row]),
                problem.packing.destinations.integer([row]),
            )
        };
        let tokens = range_within(bounds, problem.packing.tokens)
            .ok_or((Some(Fault::BadSequenceBounds), 0..0))?;
        let len = tokens.end - tokens.start;
        if self.token_slots.is_present() {
            // SAFETY: the caller's promise, and both columns are clamped.
            unsafe {
                let column = (self.accepted.integer([row]).max(1) - 1)
                    .min((problem.packing.max_tokens - 1).into());
                source = self.token_slots.integer([row, column as u32]);
                let own = self.token_slots.integer([
                    row,
                    thread::lane().min(len.clamp(1, problem.packing.max_tokens) - 1),
                ]);
                let any_is_bad =
                    warp::max((problem.pool.lookup(own) == Lookup::OutOfRange).into()) != 0;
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
        // SAFETY: the caller's promise.
        match self.problem.pool.lookup(unsafe { self.token_slots.integer([work.row, t]) }) {
            Lookup::Slot(slot) => Some(slot),
            _ => None,
        }
    }

    /// The page that a row appends to, and its cursor as the step finds it.
    ///
    /// # Safety
    /// `work` must be this step's.
    #[inline(always)]
    unsafe fn page(&self, work: Work) -> (u32, Cursor) {
        match self.form {
            // SAFETY: the caller's promise.
            Form::Replay => (work.source, unsafe { self.appended.cursor(work.source) }),
            _ => (work.row, Cursor::default()),
        }
    }

    #[inline(always)]
    fn flushes(&self, work: Work, cursor: Cursor) -> bool {
        self.form == Form::Replay && cursor.live + work.len > self.appended.window
    }

    /// Counts this warp among the `readers` of a row's cursor, once it has used that.
    ///
    /// # Safety
    /// `page` must be from [`Self::page`].
    #[inline(always)]
    unsafe fn count_reader(&self, page: u32, readers: u32) -> Ticket {
        warp::sync();
        let earlier = if thread::lane() == 0 {
            // SAFETY: the caller's promise.
            unsafe { self.appended.count_reader(page, readers) }
        } else {
            readers
        };
        Ticket { earlier, readers }
    }

    /// Moves the cursor past the step, if this warp was the last to read it.
    ///
    /// # Safety
    /// `work` must be this step's, and the rest from [`Self::page`].
    #[inline(always)]
    unsafe fn move_cursor(&self, work: Work, page: u32, cursor: Cursor, ticket: Ticket) {
        if ticket.earlier == ticket.readers - 1 {
            let folded = if self.flushes(work, cursor) { cursor.live } else { 0 };
            let accepted = if self.accepts_all { work.len } else { 0 };
            let live = cursor.live - folded + accepted;
            // SAFETY: the caller's promise.
            unsafe {
                self.appended.set_cursor(page, cursor.start + folded, live, work.len - accepted)
            };
        }
    }

    /// # Safety
    /// The step must be as its fields say.
    #[inline(always)]
    unsafe fn dither_for(&self, slot: u32) -> Dither {
        // SAFETY: the caller's promise.
        unsafe { Dither::new(self.dither, self.problem.pool.layer, slot) }
    }

    /// # Safety
    /// `work` must be this step's, and `head` in range.
    #[inline(always)]
    unsafe fn fetch_rates(&self, work: Work, head: u32) -> Rates {
        let (problem, lane) = (&self.problem, thread::lane());
        // SAFETY: the caller's promise.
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
        (self.a.get(), if thread::lane() < work.len { size } else { 0.0 })
    }
}
