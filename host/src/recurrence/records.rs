//! What a verified step leaves for its commit.

use ferromamba_kernels::abi::Pages;

use crate::cache::pages::PageStore;
use crate::cache::{CacheConfig, Recurrence, ReplayConfig};
use crate::runtime::error::require;
use crate::runtime::plan::{MAX_COUNT, Planner};
use crate::{DType, Result, Stream};

/// One step's entries, as a ring would hold them, for every layer of a cache, by row of the step's batch.
#[derive(Debug)]
pub struct Records {
    pages: PageStore,
    entries: ReplayConfig,
    /// Layers, a state's shape and its recurrence.
    cache: (usize, [usize; 3], Recurrence),
    rows: usize,
}

impl Records {
    /// Allocates records for up to `rows` rows of up to `max_tokens` tokens, whose B has `groups`
    /// and whose x and B have `dtype`. For the delta rule those are the keys' heads and type.
    pub fn new(
        stream: &Stream,
        cache: &CacheConfig,
        rows: usize,
        max_tokens: usize,
        groups: usize,
        dtype: DType,
    ) -> Result<Self> {
        let entries = ReplayConfig::new(groups).max_tokens(max_tokens).dtype(dtype);
        cache.check()?;
        entries.check(cache.state_shape[0])?;
        require!(rows <= MAX_COUNT, "rows", rows, "be at most {MAX_COUNT}");
        let pages = PageStore::for_records(stream, cache, rows, &entries)?;
        Ok(Self {
            pages,
            entries,
            cache: (cache.layers, cache.state_shape, cache.recurrence),
            rows,
        })
    }

    pub(crate) fn entries(&self) -> &ReplayConfig {
        &self.entries
    }

    pub(crate) fn check_fit(&self, cache: &CacheConfig, batch: usize) -> Result<()> {
        let expected = (cache.layers, cache.state_shape, cache.recurrence);
        require!(
            self.cache == expected,
            "records",
            self.cache,
            "be for the cache's layers and states, {expected:?}"
        );
        require!(batch <= self.rows, "records", self.rows, "have room for {batch} rows");
        require!(
            cache.replay.is_none(),
            "records",
            cache.replay,
            "go with a cache that has no ring"
        );
        let conv_room = cache.conv.as_ref().map_or(usize::MAX, |conv| conv.max_tokens);
        require!(
            self.entries.max_tokens <= conv_room,
            "records",
            self.entries.max_tokens,
            "have at most the conv state's {conv_room} tokens"
        );
        Ok(())
    }

    pub(crate) fn bind<'a>(&'a self, planner: &mut Planner<'a>, layer: usize) -> Result<Pages> {
        self.pages.bind_records(planner, layer, self.entries.max_tokens as u32)
    }
}
