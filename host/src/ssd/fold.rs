//! What materialize and commit share: folding entries into the states of all layers.

use ferromamba_kernels::abi::{Array, Pages};
use ferromamba_kernels::entry::{self, COMMIT_GENERAL, CONV_COMMIT, Kernel, SETTLE, SETTLE_EARLY};
use ferromamba_kernels::ops::conv;
use ferromamba_kernels::ops::ssd::Sizes;
use ferromamba_kernels::ops::ssd::decode::commit::Params;
use ferromamba_kernels::ops::ssd::decode::moves::{Rows, SettleParams};
use ferromamba_kernels::ops::ssd::decode::{LANE_ROWS, STRIP, THREADS};

use super::{Blocks, Records, by_dstate, is_tuned_shape, warp_grid};
use crate::cache::{ReplayConfig, StateCache};
use crate::driver::Launch;
use crate::plan::{FLOATS, INDICES, Planner, decline_unless, extents, grid};
use crate::{DType, Plan, Result, Stream, Tier, View};

#[derive(Clone, Copy)]
pub struct Fold<'a> {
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

impl<'a> Fold<'a> {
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

    pub fn bind(&self, planner: &mut Planner<'a>) -> Result<Rows> {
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
            pool: self.cache.layer(0)?.bind(planner)?,
            records: self
                .records
                .map_or(Ok(Pages::default()), |records| records.bind(planner, 0))?,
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
            layer_count: self.cache.config().layers as u32,
            requests,
            table_width,
            block_size,
        })
    }

    /// The launch that does to the conv states what the fold does to the others, if there are any.
    pub fn move_conv_states(&self, rows: Rows) -> Result<Option<Launch>> {
        let Some(states) = crate::conv::states_of(self.cache.layer(0)?) else { return Ok(None) };
        let params = conv::commit::Params { rows, states };
        let blocks =
            grid("state_indices", &[rows.layer_count, rows.batch, params.blocks_per_row()])?;
        Ok(Some(Launch::new(&CONV_COMMIT, blocks, params)))
    }

    /// # Safety
    /// The cache must be borrowed mutably.
    pub unsafe fn plan(
        self,
        a: View<'a>,
        tier: Option<Tier>,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let (mut planner, first_layer) = (Planner::new(stream), self.cache.layer(0)?);
        let (rows, [heads, headdim, dstate]) =
            (self.bind(&mut planner)?, first_layer.state_shape());
        let (layers, are_aligned) = self.cache.bind_layers(&mut planner)?;
        let (dither, next_dither) = first_layer.bind_rounding(&mut planner)?;
        let heads_per_group = heads / self.entries.groups as u32;
        let params = Params {
            rows,
            layers,
            a: planner.array("a", a, [rows.layer_count, heads], FLOATS)?,
            dither,
            sizes: Sizes { heads, heads_per_group, headdim, dstate },
            entry_dtype: self.entries.dtype,
        };
        let tier = planner.choose(tier, || {
            is_tuned_shape(&params.sizes, LANE_ROWS)?;
            decline_unless!(
                params.entry_dtype == DType::BF16,
                "it takes bf16, not {}",
                params.entry_dtype
            );
            decline_unless!(are_aligned, "it needs states that start on multiples of 16 bytes");
            Ok(())
        })?;
        let blocks = |warps| warp_grid(&[rows.layer_count, rows.batch, heads, warps]);
        let fold = match tier {
            Tier::Tuned => {
                Launch::new(hopper_kernel(&params), blocks(headdim.div_ceil(STRIP))?, params)
                    .early()
            }
            Tier::General => Launch::new(&COMMIT_GENERAL, blocks(1)?, params),
        };
        let launches = self
            .move_conv_states(rows)?
            .into_iter()
            .chain([fold, settle(rows, true, tier)?])
            .chain(next_dither);
        // SAFETY: the arrays were checked, the tuned kernel has accepted, and the caller's promise.
        Ok(unsafe { planner.finish(launches.collect()) })
    }
}

/// The launch that moves the cursors, after all those that read them.
pub fn settle(rows: Rows, are_folded: bool, tier: Tier) -> Result<Launch> {
    let blocks = grid("state_indices", &[rows.batch, rows.layer_count])?.div_ceil(THREADS);
    let params = SettleParams { rows, are_folded };
    Ok(match tier {
        Tier::Tuned => Launch::new(&SETTLE_EARLY, blocks, params).early(),
        Tier::General => Launch::new(&SETTLE, blocks, params),
    })
}

fn hopper_kernel(params: &Params) -> &'static Kernel<Params> {
    let kernels = match params.rows.pool.states.dtype {
        DType::F32 => [&entry::COMMIT_64_F32, &entry::COMMIT_128_F32, &entry::COMMIT_256_F32],
        DType::BF16 => [&entry::COMMIT_64_BF16, &entry::COMMIT_128_BF16, &entry::COMMIT_256_BF16],
        DType::F16 => [&entry::COMMIT_64_F16, &entry::COMMIT_128_F16, &entry::COMMIT_256_F16],
        DType::I8 => [&entry::COMMIT_64_I8, &entry::COMMIT_128_I8, &entry::COMMIT_256_I8],
        _ => [&entry::COMMIT_64_E4M3, &entry::COMMIT_128_E4M3, &entry::COMMIT_256_E4M3],
    };
    by_dstate(kernels, &params.sizes)
}
