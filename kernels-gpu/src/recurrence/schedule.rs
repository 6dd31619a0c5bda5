//! Turns a row of the batch into checked chunks of work. Whole warps run this together.

use core::ops::Range;

use crate::abi::{Array, Fault, Lookup, Mark, Marked, Pool, Status};
use crate::isa::thread::{self, WARP};
use crate::isa::warp;

/// How tokens are packed into rows, and where the rows' states are.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    /// `[batch + 1]`. Without it, every row has `max_tokens`.
    pub cu_seqlens: Array<1>,
    /// `[batch]`: the slots that initial states come from.
    pub sources: Array<1>,
    /// `[batch]`: the slots that final states go to.
    pub destinations: Array<1>,
    /// `[batch]`, optional. In decode every row has one. A prefill without this takes only empty
    /// slots, and must follow [`note_marks`](crate::ops::slots::note_marks).
    pub has_initial_states: Array<1>,
    /// `[batch + 1]`, optional: each sequence's range of the next two.
    pub cu_snapshots: Array<1>,
    /// `[snapshots]`: after how many of its sequence's tokens each is taken.
    pub snapshot_offsets: Array<1>,
    /// `[snapshots]`.
    pub snapshot_slots: Array<1>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Tokens in the buffers.
    pub tokens: u32,
    /// Rows.
    pub batch: u32,
    /// Entries of the snapshots' tables.
    pub snapshots: u32,
    /// The most tokens in a row of decode, or 0 for prefill.
    pub max_tokens: u32,
    /// Initial states are in their destinations, where an earlier kernel has put them.
    pub starts_in_destination: bool,
    /// A snapshot whose slot is padding still ends a chunk.
    pub cuts_at_padding: bool,
}

impl Packing {
    /// Rows that the kernels visit: the batch, and then any tokens that follow its last row.
    #[inline(always)]
    pub fn rows(&self) -> u32 {
        self.batch + u32::from(self.cu_seqlens.is_present())
    }

    #[inline(always)]
    pub(crate) fn is_decode(&self) -> bool {
        self.max_tokens > 0
    }

    /// Asks L2 for the first rows' entries in every table. A whole warp calls this.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        let row = 8 * thread::lane();
        if row < self.batch {
            // SAFETY: the row is in the batch.
            unsafe {
                self.cu_seqlens.prefetch([row]);
                self.sources.prefetch([row]);
                self.destinations.prefetch([row]);
                self.has_initial_states.prefetch([row]);
                self.cu_snapshots.prefetch([row]);
            }
        }
    }

    /// Where a row's tokens start and end, unchecked.
    ///
    /// # Safety
    /// This must be as its fields say, and `row` below the batch.
    #[inline(always)]
    pub(crate) unsafe fn bounds(&self, row: u32) -> [i64; 2] {
        // SAFETY: `cu_seqlens` has an entry for each row, and one more.
        let bound =
            |row| unsafe { self.cu_seqlens.integer_or([row], (row * self.max_tokens).into()) };
        [bound(row), bound(row + 1)]
    }
}

/// What a row of the batch needs.
pub(crate) enum Row {
    /// The recurrence.
    Scan(Sequence),
    /// Zeros for these tokens' outputs: padding, a skipped row, a row with nothing to do, or the
    /// buffer's unused end.
    Zero(Range<u32>),
}

/// A sequence whose tokens and slots are all in range.
pub(crate) struct Sequence {
    pub row: u32,
    /// The slot that it starts from, if not from zero.
    pub source: Option<u32>,
    pub destination: u32,
    start: u32,
    len: u32,
    snapshots: Range<u32>,
    done: u32,
    finished: bool,
}

/// Consecutive tokens of one sequence, possibly none.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    pub start: u32,
    pub len: u32,
    /// The slot that gets the state after these tokens.
    pub store: Option<u32>,
    /// It ends at a snapshot, so the next may have no tokens.
    pub is_cut: bool,
}

impl Row {
    /// Reads one row's layout, and reports it if it is bad.
    ///
    /// # Safety
    /// `packing` must be as its fields say, and `row` below its `rows()`.
    #[inline(always)]
    pub unsafe fn read(packing: &Packing, pool: &Pool, row: u32) -> Self {
        if row == packing.batch {
            return Self::Zero(first_unused_token(packing)..packing.tokens);
        }
        // SAFETY: `row` is below `batch`. All loads come before the first use, to wait only once.
        let (bounds, source, destination, has_initial_state, snapshots) = unsafe {
            (
                packing.bounds(row),
                packing.sources.integer([row]),
                packing.destinations.integer([row]),
                packing.has_initial_states.flag([row]) || packing.is_decode(),
                [packing.cu_snapshots.integer([row]), packing.cu_snapshots.integer([row + 1])],
            )
        };
        let skip = |fault: Fault, tokens: Range<u32>| {
            if thread::lane() == 0 {
                packing.status.report(fault, row);
            }
            Self::Zero(tokens)
        };

        let Some(tokens) = range_within(bounds, packing.tokens) else {
            return skip(Fault::BadSequenceBounds, 0..0);
        };
        let (source, destination) = match (pool.lookup(source), pool.lookup(destination)) {
            (Lookup::Slot(source), Lookup::Slot(destination)) => (source, destination),
            (Lookup::Padding, _) | (_, Lookup::Padding) => return Self::Zero(tokens),
            _ => return skip(Fault::SlotOutOfRange, tokens),
        };
        let Some(snapshots) = range_within(snapshots, packing.snapshots) else {
            return skip(Fault::BadSnapshots, tokens);
        };
        let len = tokens.end - tokens.start;
        if packing.is_decode() && len > packing.max_tokens {
            return skip(Fault::TooManyTokens, tokens);
        }
        // SAFETY: the range was just checked.
        if let Some(fault) = unsafe { check_snapshots(packing, pool, row, snapshots.clone(), len) }
        {
            return skip(fault, tokens);
        }
        if len == 0 && (!has_initial_state || packing.is_decode()) {
            return Self::Zero(tokens);
        }
        // SAFETY: the slot was checked.
        if let Some(fault) = unsafe { check_order(packing, pool, source, has_initial_state) } {
            return skip(fault, tokens);
        }
        pool.pages.claim(row, has_initial_state.then_some(source), Some(destination));
        Self::Scan(Sequence {
            row,
            source: has_initial_state.then_some(if packing.starts_in_destination {
                destination
            } else {
                source
            }),
            destination,
            start: tokens.start,
            len,
            snapshots,
            done: 0,
            finished: false,
        })
    }
}

impl Sequence {
    /// All of its tokens.
    #[inline(always)]
    pub fn tokens(&self) -> Range<u32> {
        self.start..self.start + self.len
    }

    /// Where its next chunk starts.
    #[inline(always)]
    pub fn next_token(&self) -> u32 {
        self.start + self.done
    }

    /// Whether its last chunk has been taken.
    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Passes over `count` chunks, if they are whole and store nothing. Says whether it did.
    #[inline(always)]
    pub fn skip_chunks<const SIZE: u32>(&mut self, count: u32) -> bool {
        let end = self.done + count * SIZE;
        let are_plain = self.snapshots.is_empty() && end < self.len;
        if are_plain {
            self.done = end;
        }
        are_plain
    }

    /// Passes over the chunks that start before `token`, which must be one of its own.
    #[inline(always)]
    pub fn skip_to<const SIZE: u32>(&mut self, packing: &Packing, pool: &Pool, token: u32) {
        while self.start + self.done < token {
            self.skip_plain::<SIZE>(packing, pool, token);
            self.next_chunk::<SIZE>(packing, pool);
        }
    }

    /// Passes over the whole chunks that end before both the next snapshot and `token`, which must not be beyond its end.
    #[inline(always)]
    pub fn skip_plain<const SIZE: u32>(&mut self, packing: &Packing, pool: &Pool, token: u32) {
        let next = if self.snapshots.is_empty() {
            i64::MAX
        } else {
            // Padding's offset says nothing of the entries after it.
            // SAFETY: `Row::read` checked the range.
            unsafe { snapshot(packing, pool, self.snapshots.start) }.map_or(0, |(offset, _)| offset)
        };
        let limit = next.min((token - self.start).into()).max(i64::from(self.done) + 1) as u32;
        self.done += (limit - self.done - 1) / SIZE * SIZE;
    }

    /// The next chunk. It ends at a snapshot or after `SIZE` tokens, so a sequence that continues from
    /// a snapshot has the same chunks as the one that took it. The last stores the final state.
    #[inline(always)]
    pub fn next_chunk<const SIZE: u32>(&mut self, packing: &Packing, pool: &Pool) -> Option<Chunk> {
        if self.finished {
            return None;
        }
        let mut end = self.len.min(self.done + SIZE);
        let mut store = None;
        let mut is_cut = false;
        while !self.snapshots.is_empty() && !is_cut {
            // SAFETY: `Row::read` checked the range.
            match unsafe { snapshot(packing, pool, self.snapshots.start) } {
                Some((offset, _)) if offset > i64::from(end) => break,
                Some((offset, slot)) => {
                    (end, is_cut) = (self.done.max(offset as u32), true);
                    store = slot.slot();
                }
                None => {}
            }
            self.snapshots.start += 1;
        }
        if store.is_none() && end == self.len {
            store = Some(self.destination);
            self.finished = true;
        }
        let chunk = Chunk { start: self.start + self.done, len: end - self.done, store, is_cut };
        self.done = end;
        Some(chunk)
    }
}

#[inline(always)]
pub(crate) fn range_within([start, end]: [i64; 2], limit: u32) -> Option<Range<u32>> {
    (0 <= start && start <= end && end <= i64::from(limit)).then_some(start as u32..end as u32)
}

/// The largest valid entry of `cu_seqlens`. If the last entry were trusted, a bad one would have a
/// good row's outputs zeroed.
#[inline(always)]
pub(crate) fn first_unused_token(packing: &Packing) -> u32 {
    let mut largest = 0;
    let mut entry = thread::lane();
    while entry <= packing.batch {
        // SAFETY: `cu_seqlens` has `batch + 1` entries.
        let bound = unsafe { packing.cu_seqlens.integer([entry]) };
        if let Some(used) = range_within([0, bound], packing.tokens) {
            largest = largest.max(used.end);
        }
        entry += WARP;
    }
    warp::max(largest)
}

/// Why a row may not start from, or restart, its slot. Nothing that this reads changes during a call.
///
/// # Safety
/// `packing` must be as its fields say, and the slot in range.
#[inline(always)]
unsafe fn check_order(packing: &Packing, pool: &Pool, slot: u32, continues: bool) -> Option<Fault> {
    // SAFETY: the slot is in range.
    unsafe {
        if continues {
            pool.pages.has_pending(slot).then_some(Fault::NotAccepted)
        } else {
            let is_unasked = !packing.has_initial_states.is_present()
                && pool.pages.mark(slot, Marked::BeforePrefill) != Mark::EMPTY;
            is_unasked.then_some(Fault::SlotInUse)
        }
    }
}

/// A snapshot's offset and slot, unless the entry is padding.
///
/// # Safety
/// `packing` must be as its fields say, and `entry` below its `snapshots`.
#[inline(always)]
unsafe fn snapshot(packing: &Packing, pool: &Pool, entry: u32) -> Option<(i64, Lookup)> {
    // SAFETY: the entry is below the snapshots.
    let (offset, slot) = unsafe {
        (packing.snapshot_offsets.integer([entry]), packing.snapshot_slots.integer([entry]))
    };
    let slot = pool.lookup(slot);
    (offset > 0 && (slot != Lookup::Padding || packing.cuts_at_padding)).then_some((offset, slot))
}

/// What is wrong with a sequence's snapshots, if anything. Each lane takes a range of them.
///
/// # Safety
/// `packing` must be as its fields say, and `entries` within its `snapshots`.
#[inline(always)]
unsafe fn check_snapshots(
    packing: &Packing,
    pool: &Pool,
    row: u32,
    entries: Range<u32>,
    len: u32,
) -> Option<Fault> {
    if entries.is_empty() {
        return None;
    }
    let each = (entries.end - entries.start).div_ceil(WARP);
    let first = entries.start + thread::lane() * each;
    let (mut earliest, mut latest) = (u32::MAX, 0);
    let (mut bad_slot, mut bad_offset) = (false, false);
    for entry in first..entries.end.min(first + each) {
        // SAFETY: the entry is in the range, which is within the snapshots.
        if let Some((offset, slot)) = unsafe { snapshot(packing, pool, entry) } {
            bad_slot |= slot == Lookup::OutOfRange;
            pool.pages.claim(row, None, slot.slot());
            bad_offset |= offset < i64::from(latest) || offset > i64::from(len);
            latest = offset as u32;
            earliest = earliest.min(latest);
        }
    }
    for lane in 0..WARP {
        let theirs = warp::shuffle(latest, lane);
        bad_offset |= lane < thread::lane() && theirs > earliest;
    }
    if warp::any(bad_offset) {
        Some(Fault::BadSnapshots)
    } else if warp::any(bad_slot) {
        Some(Fault::SlotOutOfRange)
    } else {
        None
    }
}
