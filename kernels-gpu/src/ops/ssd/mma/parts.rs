//! Cuts sequences into *parts*, when their items are too few to fill the card. As on Hopper, a block runs silently
//! through the tokens before its part, so the bits are those of a whole sequence.
//!
//! The slot that one part stores to may be the one that another starts from, and without clusters no block can wait
//! for another. So an earlier launch *stashes* the initial state for each part, where that part's outputs will go.

use crate::abi::Array;
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};
use crate::ops::ssd::hopper::MAX_PARTS;
use crate::recurrence::accumulator::each_pair;
use crate::recurrence::conveyor::{CHUNK, Order, Task};
use crate::recurrence::schedule::{Packing, Sequence};

/// The most rows in a batch that is cut.
pub const MAX_SPLIT_ROWS: u32 = WARP;

/// A stash is in f32, and follows a chunk's worth of tokens that the part before may reach into.
#[inline(always)]
pub const fn least_part_tokens(dstate: u32) -> u32 {
    CHUNK + 2 * dstate
}

/// How every sequence of a call is cut.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    /// At most [`MAX_PARTS`].
    pub count: u32,
    /// Where each starts, in 65,536ths of the sequence.
    pub starts: [u32; MAX_PARTS],
    /// Whether this is the launch that only stashes. It must come first if any row may have an initial state.
    pub stashes: bool,
}

impl Parts {
    /// What one of them does with a sequence, if anything. Its stash is at its `silent_until`.
    #[inline(always)]
    pub(super) fn task(
        &self,
        part: u32,
        sequence: &Sequence,
        (packing, dstate): (&Packing, u32),
    ) -> Option<Task> {
        let (tokens, whole) = (sequence.tokens(), Task::whole(sequence));
        let start = |part: u32| {
            let share = u64::from(tokens.end - tokens.start)
                * u64::from(self.starts[part as usize % MAX_PARTS]);
            tokens.start + (share >> 16) as u32 / CHUNK * CHUNK
        };
        let checked = thread::lane().min(self.count - 1);
        let len =
            if checked + 1 < self.count { start(checked + 1) } else { tokens.end } - start(checked);
        let is_cut =
            self.count > 1 && !warp::any(len < least_part_tokens(dstate)) && are_in_order(packing);
        let end = if part + 1 < self.count { start(part + 1) } else { whole.end };
        let own = Task { end, silent_until: start(part), ..whole };
        match (is_cut, self.stashes, sequence.source) {
            (false, false, _) => (part == 0).then_some(whole),
            (true, false, None) => Some(own),
            (true, false, Some(_)) => Some(Task { source: Order::ASIDE, ..own }),
            (true, true, Some(_)) => Some(Task { result: Order::ASIDE, ..own }),
            (_, true, _) => None,
        }
    }
}

/// Rows whose tokens overlap would write their outputs over one another's stashes.
#[inline(always)]
fn are_in_order(packing: &Packing) -> bool {
    // SAFETY: the row is clamped to the batch, which has a sequence.
    let [start, end] = unsafe { packing.bounds(thread::lane().min(packing.batch - 1)) };
    !warp::any(start > end)
}

/// A carrier's share of a stash: its own 16 columns of the outputs, so that no other warp writes there.
pub(super) struct Stash {
    first: u64,
    stride_bytes: u64,
}

#[allow(clippy::missing_safety_doc, reason = "`new` says what each needs")]
impl Stash {
    /// The outputs must have these columns, and a part's tokens from `start`.
    #[inline(always)]
    pub fn new(out: &Array<3>, [start, head, first_column]: [u32; 3]) -> Self {
        let (token, column) =
            (start + CHUNK + thread::lane() / 4, first_column + thread::lane() % 4 * 4);
        Self {
            first: out.at([token, head, column]),
            stride_bytes: u64::from(WARP / 4) * out.stride_bytes[0],
        }
    }

    #[inline(always)]
    pub unsafe fn store<const STATE: usize>(mut self, state: &[f32; STATE]) {
        each_pair::<STATE>(|pair| {
            // SAFETY: the part has a token for each, and the columns are aligned.
            unsafe { memory::store(self.first, [state[2 * pair], state[2 * pair + 1]]) };
            self.first += self.stride_bytes;
        });
    }

    #[inline(always)]
    pub unsafe fn load<const STATE: usize>(mut self, state: &mut [f32; STATE]) {
        each_pair::<STATE>(|pair| {
            // SAFETY: as for the store.
            [state[2 * pair], state[2 * pair + 1]] =
                unsafe { memory::load::<[f32; 2]>(self.first) };
            self.first += self.stride_bytes;
        });
    }
}
