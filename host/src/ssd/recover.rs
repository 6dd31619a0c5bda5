//! RecoverSSM's commit, and the metadata that a coordinator commits by.

use super::fold;
use crate::cache::StateCache;
use crate::recurrence::moves::Moves;
use crate::recurrence::{Records, Recoverable, VerifiedRows};
use crate::{Error, Plan, Result, Stream, Tensor, Tier, View};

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
    a: View<'a>,
    rows: VerifiedRows<'a>,
    counts: View<'a>,
    tier: Option<Tier>,
}

impl<'a> Commit<'a> {
    /// Describes the call. `a` is `[layers, heads]` of any float type, and `counts` is `[requests]`,
    /// i32, u32 or i64.
    pub fn new(
        cache: &'a mut StateCache<'_>,
        records: &'a Records,
        a: View<'a>,
        rows: VerifiedRows<'a>,
        counts: View<'a>,
    ) -> Self {
        Self { cache, records, a, rows, counts, tier: None }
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

/// The Mamba2 layers that share a cache.
#[derive(Debug)]
pub struct Mamba2Group<'m> {
    /// Their states.
    pub cache: StateCache<'m>,
    /// What their last verified step left.
    pub records: Records,
    /// `[layers, heads]`.
    pub a: Tensor,
}

/// One step's metadata for a [`Mamba2Group`].
#[derive(Clone, Copy, Debug)]
pub struct Mamba2Step<'a> {
    /// Which of the groups it is for.
    pub group: usize,
    /// The step's speculative rows, if it has any.
    pub rows: Option<VerifiedRows<'a>>,
}

impl Recoverable<[Mamba2Group<'_>]> for Mamba2Step<'_> {
    fn commit(
        &self,
        groups: &mut [Mamba2Group<'_>],
        num_sampled: View<'_>,
        stream: &Stream,
    ) -> Result<Option<VerifiedRows<'_>>> {
        let Some(rows) = self.rows else { return Ok(None) };
        let rule = format!("be below the {} groups", groups.len());
        let Mamba2Group { cache, records, a } =
            groups.get_mut(self.group).ok_or_else(|| Error::invalid("group", rule, self.group))?;
        Commit::new(cache, records, a.view(), rows, num_sampled).plan(stream)?.launch()?;
        Ok(rows.blocks.map(|_| rows))
    }
}
