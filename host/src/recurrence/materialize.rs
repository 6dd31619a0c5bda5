//! Folding ReplaySSM's rings, for all layers at once.

use super::fold;
use super::moves::{Moves, ring_of};
use crate::cache::StateCache;
use crate::{Plan, Result, Stream, Tier, View};

/// Folds each slot's live entries into its base state, which is then the true state. Shared cursors
/// are left for the caller to zero.
#[derive(Debug)]
#[must_use]
pub struct Materialize<'a> {
    cache: &'a StateCache<'a>,
    a: Option<View<'a>>,
    state_indices: View<'a>,
    destination_indices: Option<View<'a>>,
    accepted: Option<View<'a>>,
    tier: Option<Tier>,
}

impl<'a> Materialize<'a> {
    /// Describes the call for Mamba2. `a` is `[layers, heads]` of any float type, and `state_indices` is
    /// `[batch]`, i32, u32 or i64.
    pub fn new(cache: &'a mut StateCache<'_>, a: View<'a>, state_indices: View<'a>) -> Self {
        Self { a: Some(a), ..Self::delta(cache, state_indices) }
    }

    /// The same for a [delta rule](crate::delta), whose entries have their own decays.
    pub fn delta(cache: &'a mut StateCache<'_>, state_indices: View<'a>) -> Self {
        Self {
            cache,
            a: None,
            state_indices,
            destination_indices: None,
            accepted: None,
            tier: None,
        }
    }

    /// `[batch]`: stores the states in these slots, with empty rings, and leaves the sources as they
    /// are. With nothing to fold, the bits are copied. A row is padding if either index is.
    pub fn destination_indices(self, indices: View<'a>) -> Self {
        Self { destination_indices: Some(indices), ..self }
    }

    /// `[batch]`: also folds this many pending tokens, counted as in [`Accept`](super::Accept). That is how to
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
        let moves = Moves {
            destination_indices: self.destination_indices,
            counts: self.accepted,
            ..Moves::new(self.cache, ring_of(self.cache)?, self.state_indices)
        };
        // SAFETY: the cache is borrowed mutably.
        unsafe { fold::plan(moves, self.a, self.tier, stream) }
    }
}
