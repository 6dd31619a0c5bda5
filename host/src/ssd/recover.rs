//! The metadata that a coordinator commits Mamba2's layers by.

use crate::cache::StateCache;
use crate::recurrence::{Commit, Records, Recoverable, VerifiedRows};
use crate::{Error, Result, Stream, Tensor, View};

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
