//! The rows that a step verified, and where a prefix cache keeps their states.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::ALIGN;
use ferromamba_kernels::ops::align::AlignParams;
use ferromamba_kernels::recurrence::THREADS;

use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{INDICES, MAX_COUNT, Planner, extents};
use crate::{DType, Plan, Result, Stream, View, ViewMut};

/// Where a prefix cache keeps each request's states. The tensors are i32, u32 or i64.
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
    /// `[rows]`, i32, u32 or i64: as the step had them.
    pub state_indices: View<'a>,
    /// `[rows]`, i32, u32 or i64: each row's request, if that is not its own index. Negative is padding.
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
    /// Describes the call. `counts` and `idx_mapping` are `[requests]`, i32, u32 or i64. The two outputs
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
