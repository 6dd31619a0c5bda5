//! Keeping some of a step's pending tokens, for all layers at once.

use super::moves::{Moves, move_conv_states, ring_of, settle};
use crate::cache::StateCache;
use crate::runtime::plan::Planner;
use crate::{Plan, Result, Stream, View};

/// Makes the first few of each slot's pending tokens live, and drops the others, by moving its
/// cursors. A conv state moves on with them.
///
/// A count of 0 or less keeps nothing of the step, and one above the row's length keeps all of it.
/// If the step's conv was not speculative, a row that keeps less than all is skipped and reported.
#[derive(Debug)]
#[must_use]
pub struct Accept<'a> {
    cache: &'a StateCache<'a>,
    state_indices: View<'a>,
    counts: View<'a>,
}

impl<'a> Accept<'a> {
    /// Describes the call. `state_indices` and `counts` are `[batch]`, i32, u32 or i64.
    pub fn new(cache: &'a mut StateCache<'_>, state_indices: View<'a>, counts: View<'a>) -> Self {
        Self { cache, state_indices, counts }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let moves = Moves {
            counts: Some(self.counts),
            ..Moves::new(self.cache, ring_of(self.cache)?, self.state_indices)
        };
        let mut launches = Vec::new();
        for (stack, rows) in moves.bind(&mut planner)? {
            launches.extend(move_conv_states(&stack, rows)?);
            launches.push(settle(rows, false)?);
        }
        // SAFETY: the arrays were checked, and the cache, which has rings, is borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }
}
