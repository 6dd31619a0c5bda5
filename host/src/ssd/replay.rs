//! What follows ReplaySSM's steps, for all layers at once.

use super::fold::{Fold, settle};
use crate::cache::{ReplayConfig, StateCache};
use crate::plan::Planner;
use crate::{Error, Plan, Result, Stream, Tier, View};

fn ring_of<'a>(cache: &'a StateCache<'_>) -> Result<&'a ReplayConfig> {
    (cache.config().replay.as_ref())
        .ok_or_else(|| Error::invalid("cache", "have a ring", format_args!("none")))
}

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
    /// Describes the call. `state_indices` and `counts` are `[batch]`, i32 or i64.
    pub fn new(cache: &'a mut StateCache<'_>, state_indices: View<'a>, counts: View<'a>) -> Self {
        Self { cache, state_indices, counts }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let fold = Fold {
            counts: Some(self.counts),
            ..Fold::new(self.cache, ring_of(self.cache)?, self.state_indices)
        };
        let rows = fold.bind(&mut planner)?;
        let launches =
            fold.move_conv_states(rows)?.into_iter().chain([settle(rows, false, Tier::General)?]);
        // SAFETY: the arrays were checked, and the cache, which has rings, is borrowed mutably.
        Ok(unsafe { planner.finish(launches.collect()) })
    }
}

/// Folds each slot's live entries into its checkpoint, which is then the true state.
#[derive(Debug)]
#[must_use]
pub struct Materialize<'a> {
    cache: &'a StateCache<'a>,
    a: View<'a>,
    state_indices: View<'a>,
    destination_indices: Option<View<'a>>,
    accepted: Option<View<'a>>,
    tier: Option<Tier>,
}

impl<'a> Materialize<'a> {
    /// Describes the call. `a` is `[layers, heads]` of any float type, and `state_indices` is
    /// `[batch]`, i32 or i64.
    pub fn new(cache: &'a mut StateCache<'_>, a: View<'a>, state_indices: View<'a>) -> Self {
        Self { cache, a, state_indices, destination_indices: None, accepted: None, tier: None }
    }

    /// `[batch]`: stores the states in these slots, with empty rings, and leaves the sources as they
    /// are. With nothing to fold, the bits are copied. A row is padding if either index is.
    pub fn destination_indices(self, indices: View<'a>) -> Self {
        Self { destination_indices: Some(indices), ..self }
    }

    /// `[batch]`: also folds this many pending tokens, counted as in [`Accept`]. That is how to
    /// keep the state at a block's boundary inside a step. In place, it drops the other pending ones.
    pub fn accepted(self, counts: View<'a>) -> Self {
        Self { accepted: Some(counts), ..self }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let fold = Fold {
            destination_indices: self.destination_indices,
            counts: self.accepted,
            ..Fold::new(self.cache, ring_of(self.cache)?, self.state_indices)
        };
        // SAFETY: the cache is borrowed mutably.
        unsafe { fold.plan(self.a, self.tier, stream) }
    }
}
