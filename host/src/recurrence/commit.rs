//! RecoverSSM's commit.

use super::moves::Moves;
use super::{Records, VerifiedRows, fold};
use crate::cache::StateCache;
use crate::{Plan, Result, Stream, Tier, View};

/// Advances each verified row's state by its accepted tokens, in every layer, and its conv state
/// too. It uses the records up. A row is skipped and reported if its records were committed before, or
/// verified from another slot, or if the slot has been written since.
///
/// A count of 0 or less writes nothing, and one above the row's length commits all of it.
#[derive(Debug)]
#[must_use]
pub struct Commit<'a> {
    cache: &'a StateCache<'a>,
    records: &'a Records,
    a: Option<View<'a>>,
    rows: VerifiedRows<'a>,
    counts: View<'a>,
    tier: Option<Tier>,
}

impl<'a> Commit<'a> {
    /// Describes the call for Mamba2. `a` is `[layers, heads]` of any float type, and `counts` is `[requests]`,
    /// i32, u32 or i64.
    pub fn new(
        cache: &'a mut StateCache<'_>,
        records: &'a Records,
        a: View<'a>,
        rows: VerifiedRows<'a>,
        counts: View<'a>,
    ) -> Self {
        Self { a: Some(a), ..Self::delta(cache, records, rows, counts) }
    }

    /// The same for a [delta rule](crate::delta), whose records have their own decays.
    pub fn delta(
        cache: &'a mut StateCache<'_>,
        records: &'a Records,
        rows: VerifiedRows<'a>,
        counts: View<'a>,
    ) -> Self {
        Self { cache, records, a: None, rows, counts, tier: None }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let moves = Moves {
            records: Some(self.records),
            counts: Some(self.counts),
            request_indices: self.rows.request_indices,
            blocks: self.rows.blocks,
            ..Moves::new(self.cache, self.records.entries(), self.rows.state_indices)
        };
        // SAFETY: the cache is borrowed mutably.
        unsafe { fold::plan(moves, self.a, self.tier, stream) }
    }
}
