//! The page that a row appends to: how its warps read the cursor, and how the last of them moves it.

use core::hint::select_unpredictable;
use core::ops::Range;

use super::{Form, OverSlots, Step, Work};
use crate::abi::{Cursor, Cursors, Fault, Mark, Marked, Part};
use crate::isa::{memory, thread, warp};

/// A cursor's `pending` between the two passes.
const BETWEEN_PASSES: u32 = 0xff;

/// The page as the step finds it.
#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub cursor: Cursor,
    /// The conv state speculated, though the step is accepted whole.
    is_conv_pending: bool,
}

/// In a warp's first lane, how many of the row's warps read the cursor before it.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u32);

impl<P: OverSlots> Step<P> {
    /// The page that a row appends to.
    #[inline(always)]
    pub(crate) fn page_index(&self, work: Work) -> u32 {
        if self.form == Form::Replay { work.source } else { work.row }
    }

    /// Starts reading the first byte, which holds any valid value, of the conv state's mark or else of
    /// the caller's cursor: `starts` in the first lane, and `lives` in the others. It is one load with no
    /// branch, since a branch would wait for the state, and there are no registers for more.
    ///
    /// # Safety
    /// The page must exist, or if the ring is linear the row.
    #[inline(always)]
    unsafe fn fetch_byte(&self, index: u32) -> u32 {
        let (pages, is_first_lane) = (&self.appended, thread::lane() == 0);
        let stride = if is_first_lane && self.is_linear() { 1 } else { pages.cursor_bytes };
        let table = select_unpredictable(is_first_lane, pages.starts, pages.lives);
        let lent = table + u64::from(stride) * u64::from(index);
        let (conv, is_own) =
            (pages.at(Part::Header, index) + Marked::Conv as u64, pages.cursors == Cursors::Own);
        let bytes = u32::from(self.accepts_all || !is_own);
        // SAFETY: the caller's tables have this entry, and only a ring with headers accepts a step whole.
        unsafe { memory::load_narrow(select_unpredictable(is_own, conv, lent), bytes) }
    }

    /// Reads that page. Loads that cross a branch are waited for together, so this goes before the state's.
    #[inline(always)]
    pub(crate) fn page(&self, work: Work) -> Page {
        let pages = &self.appended;
        let index = if self.is_linear() { work.row } else { self.page_index(work) };
        let is_own = pages.cursors == Cursors::Own;
        // SAFETY: the work's row and slot exist.
        let byte = unsafe { self.fetch_byte(index) };
        // Records start afresh at each step.
        let is_begun = self.form == Form::Replay || self.first_token > 0;
        // SAFETY: a ring with its own cursors has headers.
        let own = if is_own && is_begun { unsafe { pages.own_cursor_bits(index) } } else { 0 };
        // The first lane is the one that is counted.
        let own = warp::uniform(own);
        let [first, live] = [0, 1].map(|lane| warp::shuffle(byte, lane));
        let (bits, is_conv_pending) = match pages.cursors {
            Cursors::Own => (own, Mark::SPECULATED.starts_with(first)),
            Cursors::Shared => (Cursor { start: first, live, pending: 0 }.to_bits(), false),
            Cursors::Linear => (Cursor { start: 0, live, pending: first }.to_bits(), false),
        };
        let mut cursor = pages.inside_ring(bits);
        if self.first_token > 0 && !is_own {
            // The first pass could not move a cursor that is the caller's.
            let whole = Work { len: self.first_token + work.len, ..work };
            let Cursor { start, live, .. } = self.flushed(whole, cursor);
            let live = live + self.first_token;
            cursor = pages.wrapped(Cursor { start, live, pending: BETWEEN_PASSES });
        }
        Page { cursor, is_conv_pending }
    }

    /// Whether it appends to a linear ring.
    #[inline(always)]
    pub fn is_linear(&self) -> bool {
        self.appended.cursors == Cursors::Linear
    }

    /// Whether the row comes out of order. If so, this reports it, and zeroes its outputs in `columns`
    /// of `head`. A whole warp calls this.
    ///
    /// # Safety
    /// `work` and `page` must be this step's, and the rest in range.
    #[inline(always)]
    pub(crate) unsafe fn refuses(
        &self,
        work: Work,
        page: Page,
        head: u32,
        columns: Range<u32>,
    ) -> bool {
        let expected = if self.first_token > 0 { BETWEEN_PASSES } else { 0 };
        let is_pending = page.cursor.pending != expected && !self.is_linear();
        let is_refused = is_pending || page.is_conv_pending;
        if is_refused {
            // SAFETY: the tokens are the work's, and the head and the columns are in range.
            unsafe {
                if thread::lane() == 0 && self.first_token == 0 {
                    let fault = if is_pending { Fault::NotAccepted } else { Fault::ConvOutOfStep };
                    self.problem.packing().status.report(fault, work.row);
                }
                self.zero_outputs(work.start..work.start + work.len, head, columns);
            }
        }
        is_refused
    }

    #[inline(always)]
    pub(crate) fn flushes(&self, work: Work, cursor: Cursor) -> bool {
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

    #[inline(always)]
    fn is_counted(&self) -> bool {
        thread::lane() == 0 && self.appended.cursors == Cursors::Own
    }

    /// Starts counting this warp among those that have read the cursor.
    #[inline(always)]
    pub(crate) fn count_reader(&self, work: Work) -> Ticket {
        // SAFETY: the work's page exists, and has a header since the cursors are its own.
        Ticket(unsafe { self.appended.count_reader(self.is_counted(), self.page_index(work)) })
    }

    /// Moves the cursor past the `done` tokens that have run, if this warp was the last of its `readers`.
    #[inline(always)]
    pub(crate) fn move_cursor(
        &self,
        work: Work,
        page: Page,
        done: u32,
        (ticket, readers): (Ticket, u32),
    ) {
        // Opaque, or `ptxas` would compare it, and so wait for it, as soon as it is asked for.
        if warp::opaque(ticket.0) != readers - 1 || !self.is_counted() {
            return;
        }
        let (pages, Cursor { start, live, .. }) =
            (&self.problem.pool().pages, self.flushed(work, page.cursor));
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
}
