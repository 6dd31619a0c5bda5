//! A *step* runs a recurrence for a few tokens of each row, in one of three forms:
//!
//! - **plain** reads the state, advances it and stores it;
//! - **replay** keeps a base state and a ring of the tokens since. A step reads both and appends to
//!   the ring. Only if the new tokens might overfill the window does it *flush*: fold the ring's
//!   live entries, which exclude the new tokens, into the base state.
//!   A linear ring is the exception: it folds its one new token too, and also when it is told to;
//! - **verify** changes no state, and leaves records in the same form as a ring for [`commit`](crate::ops::commit).

mod page;

use core::ops::Range;

use super::Sizes;
use super::dither::{Dither, Key};
use super::moves::NO_TOKENS;
use super::schedule::{Packing, first_unused_token, range_within};
use crate::abi::{Array, Fault, Lookup, Mark, Marked, Pages, Pool};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};

/// What a step needs of a recurrence's arguments.
pub trait OverSlots {
    /// The rows.
    fn packing(&self) -> &Packing;
    /// The states.
    fn pool(&self) -> &Pool;
    /// Their extents.
    fn sizes(&self) -> &Sizes;
    /// `[tokens, heads, headdim]`, written.
    fn out(&self) -> &Array<3>;
}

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
pub struct Step<P> {
    /// The call, with no snapshots.
    pub problem: P,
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
    /// Rows of one head's state that a warp takes, in a kernel where that varies. In the tuned plain
    /// one they are whole parts, which divide the headdim.
    pub warp_rows: u32,
    /// In the other tuned kernels, each slab of a strip has a warp to itself.
    pub splits_strips: bool,
    /// Tokens of each row that an earlier pass has run.
    pub first_token: u32,
    /// Blocks of a tuned kernel that ask L2 for their states while they wait for the prior kernels.
    pub early_blocks: u32,
}

/// A row whose tokens and slots are all in range, and which has at least one token.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub row: u32,
    pub start: u32,
    pub len: u32,
    pub source: u32,
    pub destination: u32,
}

impl<P: OverSlots> Step<P> {
    /// The slot that a row will likely start from, if the block is one of the early ones.
    #[inline(always)]
    pub(crate) fn likely_source(&self, row: u32) -> Option<u32> {
        let packing = self.problem.packing();
        if thread::block() >= self.early_blocks || row >= packing.batch {
            return None;
        }
        memory::prefetch_parameter(self);
        // SAFETY: the row is in the batch. An i64's first word is its low one.
        let slot = warp::uniform(unsafe { memory::peek(packing.sources.at([row])) });
        (slot < self.problem.pool().slots).then_some(slot)
    }

    /// Reads and checks one row. If it has nothing to run, this zeroes its outputs in `columns` of
    /// `head`, and leaves it no records. A whole warp calls this. Only if the form may be `PLAIN` does
    /// it look for other slots than the source.
    ///
    /// # Safety
    /// The step must be as its fields say, with `head` and `columns` in range.
    #[inline(always)]
    pub(crate) unsafe fn work<const PLAIN: bool>(
        &self,
        row: u32,
        head: u32,
        columns: Range<u32>,
    ) -> Option<Work> {
        let problem = &self.problem;
        let tokens = if row < problem.packing().batch {
            // SAFETY: the row is in the batch.
            match unsafe { self.read_row::<PLAIN>(row) } {
                Ok(work) => return Some(work),
                Err((fault, tokens)) => {
                    if let (Some(fault), 0) = (fault, thread::lane()) {
                        problem.packing().status.report(fault, row);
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
        } else if row < problem.packing().rows() {
            first_unused_token(problem.packing())..problem.packing().tokens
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
                unsafe { self.problem.out().set_float([token, head, column], 0.0) };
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
                problem.packing().bounds(row),
                problem.packing().sources.integer([row]),
                PLAIN.then(|| problem.packing().destinations.integer([row])),
            )
        };
        let mut destination = destination.unwrap_or(source);
        let tokens = range_within(bounds, problem.packing().tokens)
            .ok_or((Some(Fault::BadSequenceBounds), 0..0))?;
        let len = tokens.end - tokens.start;
        if PLAIN && self.token_slots.is_present() {
            // SAFETY: the row is in the batch, and both columns are clamped.
            unsafe {
                let column = (self.accepted.integer([row]).max(1) - 1)
                    .min((problem.packing().max_tokens - 1).into());
                source = self.token_slots.integer([row, column as u32]);
                let own = self.token_slots.integer([
                    row,
                    thread::lane().min(len.clamp(1, problem.packing().max_tokens) - 1),
                ]);
                let any_is_bad = warp::any(problem.pool().lookup(own) == Lookup::OutOfRange);
                destination = if any_is_bad { i64::MAX } else { source };
            }
        }
        match (problem.pool().lookup(source), problem.pool().lookup(destination)) {
            (Lookup::Padding, _) | (_, Lookup::Padding) => Err((None, tokens)),
            (Lookup::Slot(_), Lookup::Slot(_)) if len > problem.packing().max_tokens => {
                Err((Some(Fault::TooManyTokens), tokens))
            }
            (Lookup::Slot(_), Lookup::Slot(_)) if len == 0 => Err((None, tokens)),
            (Lookup::Slot(source), Lookup::Slot(destination)) => {
                problem.pool().pages.claim(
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
    pub(crate) unsafe fn slot_after(&self, work: Work, t: u32) -> Option<u32> {
        if !self.token_slots.is_present() {
            return (t == work.len - 1).then_some(work.destination);
        }
        // SAFETY: the work's row is in the batch, and the table has a column for each of its
        // tokens.
        self.problem.pool().lookup(unsafe { self.token_slots.integer([work.row, t]) }).slot()
    }

    /// In the plain form, marks the slots that get a state. One whole warp of each row calls this.
    #[inline(always)]
    pub(crate) fn mark_stored(&self, work: Work) {
        // SAFETY: the token is clamped to the row, and `slot_after` checks the slot.
        unsafe {
            if let Some(slot) = self.slot_after(work, thread::lane().min(work.len - 1)) {
                self.problem.pool().pages.claim(work.row, None, Some(slot));
                self.problem.pool().pages.set_mark(slot, Marked::State, Mark::STORED);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn dither_for(&self, slot: u32) -> Dither {
        Dither::new(self.dither, self.problem.pool().layer, slot)
    }
}
