//! Turns a row of the batch into checked chunks of work. Whole warps run this together.

use core::ops::Range;

use super::Problem;
use crate::abi::{Fault, Lookup};
use crate::isa::thread::{self, WARP};
use crate::isa::warp;

/// What a row of the batch needs.
pub enum Row {
    /// The recurrence.
    Scan(Sequence),
    /// Zeros for these tokens' outputs: padding, a skipped row, or the buffer's unused end.
    Zero(Range<u32>),
}

/// A sequence whose tokens and slots are all in range.
pub struct Sequence {
    /// The slot that it starts from, if not from zero.
    pub source: Option<u32>,
    destination: u32,
    start: u32,
    len: u32,
    snapshots: Range<u32>,
    done: u32,
    finished: bool,
}

/// Consecutive tokens of one sequence, possibly none.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: u32,
    pub len: u32,
    /// The slot that gets the state after these tokens.
    pub store: Option<u32>,
}

impl Row {
    /// Reads one row's layout, and reports it if it is bad.
    ///
    /// # Safety
    /// `problem` must be as its fields say, and `row` below its `rows()`.
    #[inline(always)]
    pub unsafe fn read(problem: &Problem, row: u32) -> Self {
        if row == problem.sizes.batch {
            // SAFETY: the caller's promise.
            return Self::Zero(unsafe { first_unused_token(problem) }..problem.sizes.tokens);
        }
        // SAFETY: `row` is below `batch`. All loads come before the first use, to wait only once.
        let (bounds, source, destination, has_initial_state, snapshots) = unsafe {
            (
                [problem.cu_seqlens.integer([row]), problem.cu_seqlens.integer([row + 1])],
                problem.sources.integer([row]),
                problem.destinations.integer([row]),
                problem.has_initial_states.flag([row]),
                [problem.cu_snapshots.integer([row]), problem.cu_snapshots.integer([row + 1])],
            )
        };
        let skip = |fault: Fault, tokens: Range<u32>| {
            if thread::lane() == 0 {
                // SAFETY: the caller's promise covers the status word.
                unsafe { problem.status.report(fault, row) };
            }
            Self::Zero(tokens)
        };

        let Some(tokens) = range_within(bounds, problem.sizes.tokens) else {
            return skip(Fault::BadSequenceBounds, 0..0);
        };
        let (source, destination) =
            match (problem.pool.lookup(source), problem.pool.lookup(destination)) {
                (Lookup::Slot(source), Lookup::Slot(destination)) => (source, destination),
                (Lookup::Padding, _) | (_, Lookup::Padding) => return Self::Zero(tokens),
                _ => return skip(Fault::SlotOutOfRange, tokens),
            };
        let Some(snapshots) = range_within(snapshots, problem.sizes.snapshots) else {
            return skip(Fault::BadSnapshots, tokens);
        };
        let len = tokens.end - tokens.start;
        // SAFETY: the range was just checked.
        if let Some(fault) = unsafe { check_snapshots(problem, snapshots.clone(), len) } {
            return skip(fault, tokens);
        }
        Self::Scan(Sequence {
            source: has_initial_state.then_some(source),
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
    /// The next chunk. Chunks end at each snapshot and at each multiple of `SIZE` tokens, so a
    /// snapshot moves no later boundary. The last one stores the final state.
    ///
    /// # Safety
    /// `problem` must be the one that the sequence was read from.
    #[inline(always)]
    pub unsafe fn next_chunk<const SIZE: u32>(&mut self, problem: &Problem) -> Option<Chunk> {
        if self.finished {
            return None;
        }
        let mut end = self.len.min((self.done / SIZE + 1) * SIZE);
        let mut store = None;
        while !self.snapshots.is_empty() && store.is_none() {
            // SAFETY: `Row::read` checked the range.
            match unsafe { snapshot(problem, self.snapshots.start) } {
                Some((offset, _)) if offset > i64::from(end) => break,
                Some((offset, Lookup::Slot(slot))) => {
                    end = self.done.max(offset as u32);
                    store = Some(slot);
                }
                _ => {}
            }
            self.snapshots.start += 1;
        }
        if store.is_none() && end == self.len {
            store = Some(self.destination);
            self.finished = true;
        }
        let chunk = Chunk { start: self.start + self.done, len: end - self.done, store };
        self.done = end;
        Some(chunk)
    }
}

#[inline(always)]
fn range_within([start, end]: [i64; 2], limit: u32) -> Option<Range<u32>> {
    (0 <= start && start <= end && end <= i64::from(limit)).then_some(start as u32..end as u32)
}

/// The largest valid entry of `cu_seqlens`. If the last entry were trusted, a bad one would have a
/// good row's outputs zeroed.
///
/// # Safety
/// `problem` must be as its fields say.
#[inline(always)]
unsafe fn first_unused_token(problem: &Problem) -> u32 {
    let mut largest = 0;
    let mut entry = thread::lane();
    while entry <= problem.sizes.batch {
        // SAFETY: `cu_seqlens` has `batch + 1` entries.
        let bound = unsafe { problem.cu_seqlens.integer([entry]) };
        if let Some(used) = range_within([0, bound], problem.sizes.tokens) {
            largest = largest.max(used.end);
        }
        entry += WARP;
    }
    warp::max(largest)
}

/// A snapshot's offset and slot, unless the entry is padding.
///
/// # Safety
/// `problem` must be as its fields say, and `entry` below its `snapshots`.
#[inline(always)]
unsafe fn snapshot(problem: &Problem, entry: u32) -> Option<(i64, Lookup)> {
    // SAFETY: the caller's promise.
    let (offset, slot) = unsafe {
        (problem.snapshot_offsets.integer([entry]), problem.snapshot_slots.integer([entry]))
    };
    let slot = problem.pool.lookup(slot);
    (offset > 0 && slot != Lookup::Padding).then_some((offset, slot))
}

/// What is wrong with a sequence's snapshots, if anything. Each lane takes a run of them.
///
/// # Safety
/// `problem` must be as its fields say, and `entries` within its `snapshots`.
#[inline(always)]
unsafe fn check_snapshots(problem: &Problem, entries: Range<u32>, len: u32) -> Option<Fault> {
    if entries.is_empty() {
        return None;
    }
    let run = (entries.end - entries.start).div_ceil(WARP);
    let run_start = entries.start + thread::lane() * run;
    let (mut earliest, mut latest) = (u32::MAX, 0);
    let (mut bad_slot, mut bad_offset) = (false, false);
    for entry in run_start..entries.end.min(run_start + run) {
        // SAFETY: the caller's promise.
        if let Some((offset, slot)) = unsafe { snapshot(problem, entry) } {
            bad_slot |= slot == Lookup::OutOfRange;
            bad_offset |= offset < i64::from(latest) || offset > i64::from(len);
            latest = offset as u32;
            earliest = earliest.min(latest);
        }
    }
    for lane in 0..WARP {
        let theirs = warp::shuffle(latest, lane);
        bad_offset |= lane < thread::lane() && theirs > earliest;
    }
    if warp::max(bad_offset.into()) != 0 {
        Some(Fault::BadSnapshots)
    } else if warp::max(bad_slot.into()) != 0 {
        Some(Fault::SlotOutOfRange)
    } else {
        None
    }
}
