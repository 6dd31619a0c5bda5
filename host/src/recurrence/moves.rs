//! What follows a step: which of its entries each row keeps, and in which slots.

use ferromamba_kernels::abi::{Array, Pages, Part};
use ferromamba_kernels::entry::{CONV_COMMIT, SETTLE};
use ferromamba_kernels::ops::conv;
use ferromamba_kernels::recurrence::THREADS;
use ferromamba_kernels::recurrence::moves::{Rows, SettleParams};

use super::{Blocks, Records};
use crate::cache::{Cursors, ReplayConfig, Stack, StateCache, needs_aligned_parts};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{INDICES, Planner, extents, grid};
use crate::{Error, Result, View};

#[derive(Clone, Copy)]
pub struct Moves<'a> {
    pub cache: &'a StateCache<'a>,
    pub entries: &'a ReplayConfig,
    /// Where the entries are, if not in the slots' rings.
    pub records: Option<&'a Records>,
    pub state_indices: View<'a>,
    pub destination_indices: Option<View<'a>>,
    pub counts: Option<View<'a>>,
    pub request_indices: Option<View<'a>>,
    pub blocks: Option<Blocks<'a>>,
}

impl<'a> Moves<'a> {
    pub fn new(
        cache: &'a StateCache<'a>,
        entries: &'a ReplayConfig,
        state_indices: View<'a>,
    ) -> Self {
        Self {
            cache,
            entries,
            records: None,
            state_indices,
            destination_indices: None,
            counts: None,
            request_indices: None,
            blocks: None,
        }
    }

    /// The rows, in each stack of the cache's layers.
    pub fn bind(&self, planner: &mut Planner<'a>) -> Result<Vec<(Stack<'a>, Rows)>> {
        let (config, cursors) = (self.cache.config(), self.entries.cursors);
        self.cache.layer(0)?.check_not_linear()?;
        require!(
            cursors == Cursors::Own || self.counts.is_none(),
            "cache",
            cursors,
            "have its own cursors, to accept tokens"
        );
        let drops_oldest = config.conv.as_ref().is_some_and(|conv| conv.drops_oldest);
        require!(
            !drops_oldest,
            "cache",
            config.conv,
            "have conv states that keep their whole history"
        );
        let with_rows = |stack: Stack<'a>, planner: &mut _| {
            self.rows(&stack, planner).map(|rows| (stack, rows))
        };
        self.cache.stacks(planner)?.into_iter().map(|stack| with_rows(stack, planner)).collect()
    }

    fn rows(&self, stack: &Stack<'a>, planner: &mut Planner<'a>) -> Result<Rows> {
        let [batch] = extents("state_indices", &self.state_indices, ["batch"])?;
        let requests = match (self.records, self.counts) {
            (Some(records), Some(counts)) => {
                records.check_fit(self.cache.config(), batch as usize)?;
                let [requests] = extents("counts", &counts, ["requests"])?;
                if self.request_indices.is_some() { requests } else { requests.max(batch) }
            }
            _ => batch,
        };
        let (block_table, computed, [table_width, block_size]) = match self.blocks {
            Some(blocks) => blocks.bind(planner, requests, self.entries.max_tokens)?,
            None => (Array::ABSENT, Array::ABSENT, [0; 2]),
        };
        let destinations = self.destination_indices.unwrap_or(self.state_indices);
        Ok(Rows {
            pool: stack.pool,
            records: self
                .records
                .map_or(Ok(Pages::default()), |records| records.bind(planner, stack.first.index))?,
            sources: planner.array("state_indices", self.state_indices, [batch], INDICES)?,
            destinations: planner.array("destination_indices", destinations, [batch], INDICES)?,
            counts: planner.optional("counts", self.counts, [requests], INDICES)?,
            request_indices: planner.optional(
                "request_indices",
                self.request_indices,
                [batch],
                INDICES,
            )?,
            block_table,
            computed,
            status: planner.stream().status(),
            batch,
            layer_count: stack.count,
            requests,
            table_width,
            block_size,
        })
    }
}

/// The launch that does to the conv states what the fold does to the others, if there are any.
pub fn move_conv_states(stack: &Stack<'_>, rows: Rows) -> Result<Option<Launch>> {
    let Some(states) = stack.first.bind_conv() else { return Ok(None) };
    let are_aligned =
        states.is_whole_lanes() && needs_aligned_parts(&rows.pool.pages, &[Part::Conv]).is_ok();
    let params = conv::commit::Params { rows, states, are_aligned };
    let blocks = grid("state_indices", &[rows.layer_count, rows.batch, params.blocks_per_row()])?;
    Ok(Some(Launch::new(&CONV_COMMIT, blocks, params)))
}

/// The launch that moves the cursors, after all those that read them.
pub fn settle(rows: Rows, are_folded: bool) -> Result<Launch> {
    let blocks = grid("state_indices", &[rows.batch, rows.layer_count])?.div_ceil(THREADS);
    let params = SettleParams { rows, are_folded };
    Ok(Launch::new(&SETTLE, blocks, params).early())
}

pub fn ring_of<'a>(cache: &'a StateCache<'_>) -> Result<&'a ReplayConfig> {
    (cache.config().replay.as_ref())
        .ok_or_else(|| Error::invalid("cache", "have a ring", format_args!("none")))
}
