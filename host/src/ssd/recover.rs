//! RecoverSSM: the records that a verified step leaves, and their commit.

use ferromamba_kernels::abi::{Array, Pages};
use ferromamba_kernels::entry::ALIGN;
use ferromamba_kernels::ops::ssd::decode::{THREADS, align::AlignParams};

use super::fold::Fold;
use crate::cache::pages::PageStore;
use crate::cache::{CacheConfig, ReplayConfig, StateCache};
use crate::driver::Launch;
use crate::error::require;
use crate::plan::{INDICES, MAX_COUNT, Planner, extents};
use crate::{DType, Plan, Result, Stream, Tier, View, ViewMut};

/// One step's x, B and step sizes for every layer of a cache, by row of the step's batch.
#[derive(Debug)]
pub struct Records {
    pages: PageStore,
    entries: ReplayConfig,
    /// Layers, and a state's shape.
    cache: (usize, [usize; 3]),
    rows: usize,
}

impl Records {
    /// Allocates records for up to `rows` rows of up to `max_tokens` tokens, whose B has `groups`
    /// and whose x and B have `dtype`.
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
        Ok(Self { pages, entries, cache: (cache.layers, cache.state_shape), rows })
    }

    pub(super) fn entries(&self) -> &ReplayConfig {
        &self.entries
    }

    pub(super) fn check_fit(&self, cache: &CacheConfig, batch: usize) -> Result<()> {
        let expected = (cache.layers, cache.state_shape);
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

    pub(super) fn bind<'a>(&'a self, planner: &mut Planner<'a>, layer: usize) -> Result<Pages> {
        self.pages.bind(planner, "records", layer)
    }
}

/// Where a prefix cache keeps each request's states. The tensors are i32 or i64.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    /// `[requests, width]`: column `j` is the slot for tokens `j * block_size..(j + 1) * block_size`.
    pub table: View<'a>,
    /// `[requests]`: how many tokens each state held before the step.
    pub computed: View<'a>,
    /// Tokens in a block: at least a step's.
    pub block_size: usize,
}

impl<'a> Blocks<'a> {
    /// The table, the counts, and the table's width and the block size.
    pub(super) fn bind(
        self,
        planner: &mut Planner<'a>,
        requests: u32,
        max_tokens: usize,
    ) -> Result<(Array<2>, Array<1>, [u32; 2])> {
        let [_, width] = extents("blocks.table", &self.table, ["requests", "width"])?;
        require!(width > 0, "blocks.table", self.table.shape(), "have a column");
        let sizes = max_tokens..=MAX_COUNT;
        require!(
            sizes.contains(&self.block_size),
            "blocks.block_size",
            self.block_size,
            "be in {sizes:?}"
        );
        Ok((
            planner.array("blocks.table", self.table, [requests, width], INDICES)?,
            planner.array("blocks.computed", self.computed, [requests], INDICES)?,
            [width, self.block_size as u32],
        ))
    }
}

/// The rows that a step verified. A *request* is a row of the engine's whole batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct VerifiedRows<'a> {
    /// `[rows]`, i32 or i64: as the step had them.
    pub state_indices: View<'a>,
    /// `[rows]`, i32 or i64: each row's request, if that is not its own index. Negative is padding.
    pub request_indices: Option<View<'a>>,
    /// For align mode.
    pub blocks: Option<Blocks<'a>>,
}

impl<'a> VerifiedRows<'a> {
    /// Rows that are the first requests, and are committed in place.
    pub fn new(state_indices: View<'a>) -> Self {
        Self { state_indices, request_indices: None, blocks: None }
    }

    /// Sets each row's request.
    pub fn request_indices(self, indices: View<'a>) -> Self {
        Self { request_indices: Some(indices), ..self }
    }

    /// Turns align mode on. A row's new state goes to the block of its last accepted token. If
    /// it passes the end of a block, the state at that end goes to that block.
    pub fn aligned(self, blocks: Blocks<'a>) -> Self {
        Self { blocks: Some(blocks), ..self }
    }
}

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
    /// i32 or i64.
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
        let fold = Fold {
            records: Some(self.records),
            counts: Some(self.counts),
            request_indices: self.rows.request_indices,
            blocks: self.rows.blocks,
            ..Fold::new(self.cache, &self.records.entries, self.rows.state_indices)
        };
        // SAFETY: the cache is borrowed mutably.
        unsafe { fold.plan(self.a, self.tier, stream) }
    }
}

/// After a commit in align mode, points each request at the block that holds its state.
///
/// For each row, with `r` its request and `q = idx_mapping[r]`, unless either is negative:
///
/// ```text
/// columns[q]  = min(max(computed[r] + counts[r] - 1, 0) / block_size, width - 1)
/// accepted[q] = 1
/// ```
#[derive(Debug)]
#[must_use]
pub struct Align<'a> {
    rows: VerifiedRows<'a>,
    counts: View<'a>,
    idx_mapping: View<'a>,
    columns: ViewMut<'a>,
    accepted: ViewMut<'a>,
}

impl<'a> Align<'a> {
    /// Describes the call. `counts` and `idx_mapping` are `[requests]`, i32 or i64. The two outputs
    /// are i32 vectors of one length.
    pub fn new(
        rows: VerifiedRows<'a>,
        counts: View<'a>,
        idx_mapping: View<'a>,
        columns: ViewMut<'a>,
        accepted: ViewMut<'a>,
    ) -> Self {
        Self { rows, counts, idx_mapping, columns, accepted }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let Some(blocks) = self.rows.blocks else {
            return Err(crate::Error::invalid(
                "rows",
                "be in align mode",
                format_args!("no blocks"),
            ));
        };
        let [rows] = extents("state_indices", &self.rows.state_indices, ["rows"])?;
        let [requests] = extents("counts", &self.counts, ["requests"])?;
        let [outputs] = extents("columns", &self.columns.view(), ["outputs"])?;
        let (_, computed, [table_width, block_size]) = blocks.bind(&mut planner, requests, 1)?;
        let params = AlignParams {
            request_indices: planner.optional(
                "request_indices",
                self.rows.request_indices,
                [rows],
                INDICES,
            )?,
            idx_mapping: planner.array("idx_mapping", self.idx_mapping, [requests], INDICES)?,
            computed,
            sampled: planner.array("counts", self.counts, [requests], INDICES)?,
            columns: planner.array(
                "columns",
                self.columns.into_view(),
                [outputs],
                &[DType::I32],
            )?,
            accepted: planner.array(
                "accepted",
                self.accepted.into_view(),
                [outputs],
                &[DType::I32],
            )?,
            status: stream.status(),
            rows,
            requests,
            outputs,
            table_width,
            block_size,
        };
        // SAFETY: the arrays were checked, and the two that are written are borrowed mutably.
        Ok(unsafe { planner.finish(vec![Launch::new(&ALIGN, rows.div_ceil(THREADS), params)]) })
    }
}
