//! One step on the device: its tables, and the activations that its layers share.

use std::ops::Range;

use super::stack::Outline;
use super::{DecodeRows, Mixer, PrefillRows};
use crate::runtime::tensor::{Layout, staging};
use crate::ssd::{Batch, Snapshots};
use crate::{DType, Result, Stream, Tensor, View};

/// All that a step's launches depend on. Decode rows' tokens come first, and then prefill rows'.
/// Each count may be more than the step needs: the rest is padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[must_use]
pub struct StepShape {
    /// Decode rows.
    pub decode_rows: usize,
    /// Their tokens together.
    pub decode_tokens: usize,
    /// The most tokens in one of them.
    pub row_tokens: usize,
    /// Prefill rows.
    pub prefill_rows: usize,
    /// Their tokens together.
    pub prefill_tokens: usize,
}

impl StepShape {
    /// Makes room for `rows` decode rows of `row_tokens` each.
    pub fn decode(self, rows: usize, row_tokens: usize) -> Self {
        Self {
            decode_rows: rows,
            decode_tokens: rows.saturating_mul(row_tokens),
            row_tokens,
            ..self
        }
    }

    /// Makes room for `rows` prefill rows of `tokens` together.
    pub fn prefill(self, rows: usize, tokens: usize) -> Self {
        Self { prefill_rows: rows, prefill_tokens: tokens, ..self }
    }

    /// Rows of the activations.
    pub fn tokens(&self) -> usize {
        self.decode_tokens.saturating_add(self.prefill_tokens)
    }

    /// Whether decode rows' tokens are left pending. A single one is always kept.
    pub(super) fn speculates(&self) -> bool {
        self.row_tokens > 1
    }

    pub(super) fn holds(&self, other: &Self) -> bool {
        let counts = |shape: &Self| {
            [
                shape.decode_rows,
                shape.decode_tokens,
                shape.row_tokens,
                shape.prefill_rows,
                shape.prefill_tokens,
            ]
        };
        counts(self).into_iter().zip(counts(other)).all(|(room, needed)| room >= needed)
    }
}

/// Where a step's rows are in its activations, which is not the order that they were given in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the step says in which order its tokens must be embedded"]
pub struct Step {
    /// Its shape.
    pub shape: StepShape,
    /// The tokens of each row, in the order that they were given.
    pub rows: Vec<Range<usize>>,
    /// The token that each row of the activations is for, or 0 if it is padding.
    pub tokens: Vec<u32>,
}

/// A step's columns of i32.
#[derive(Clone, Copy)]
pub(super) enum Table {
    DecodeSlots,
    DecodeBounds,
    PrefillSlots,
    PrefillBounds,
    Continues,
    SnapshotBounds,
    SnapshotOffsets,
    SnapshotSlots,
}

/// The contents of each [`Table`].
#[derive(Default)]
pub(super) struct Tables([Vec<i32>; TABLES]);

const TABLES: usize = 8;

impl Tables {
    pub fn push(&mut self, table: Table, value: i32) {
        self.0[table as usize].push(value);
    }

    /// Ends a row of a table of bounds, `len` after the last. Gives its start.
    pub fn push_bound(&mut self, table: Table, len: usize) -> usize {
        let start = self.0[table as usize].last().map_or(0, |&end| end as usize);
        self.push(table, (start + len) as i32);
        start
    }

    /// One table as `len` values, whose extra rows are padding.
    fn padded(&self, table: usize, len: usize) -> impl Iterator<Item = i32> {
        let is_bounds = [Table::DecodeBounds, Table::PrefillBounds, Table::SnapshotBounds]
            .iter()
            .any(|&bounds| bounds as usize == table);
        let padding = if is_bounds { self.0[table].last().copied().unwrap_or(0) } else { -1 };
        is_bounds
            .then_some(0)
            .into_iter()
            .chain(self.0[table].iter().copied())
            .chain(std::iter::repeat(padding))
            .take(len)
    }
}

/// A step's tables, as the ops take them.
pub(super) struct Views<'a> {
    shape: StepShape,
    decode: Batch<'a>,
    prefill: Batch<'a>,
    continues: View<'a>,
    snapshots: Snapshots<'a>,
}

impl<'a> Views<'a> {
    /// The decode rows, if there are any, and how many tokens they have.
    pub fn decode(&self) -> Option<(usize, DecodeRows<'a>)> {
        let (shape, Batch { cu_seqlens, state_indices }) = (self.shape, self.decode);
        let rows =
            DecodeRows::new(state_indices).tokens(shape.row_tokens).pending(shape.speculates());
        // Rows of one token need no bounds, and are faster without.
        let is_dense = shape.row_tokens == 1 && shape.decode_tokens == shape.decode_rows;
        let rows = if is_dense { rows } else { rows.cu_seqlens(cu_seqlens) };
        (shape.decode_rows > 0).then_some((shape.decode_tokens, rows))
    }

    /// The same for prefill.
    pub fn prefill(&self) -> Option<(usize, PrefillRows<'a>)> {
        let rows = PrefillRows::new(self.prefill, self.continues).snapshots(self.snapshots);
        (self.shape.prefill_rows > 0).then_some((self.shape.prefill_tokens, rows))
    }
}

/// What passes between a layer's ops, with a row for each of a step's tokens.
pub(super) struct Activations<'a> {
    pub projected: View<'a>,
    /// Bytes for the core.
    pub core: View<'a>,
    /// Bytes for any projection.
    pub workspace: View<'a>,
}

/// Memory for the largest step. It never moves, so that a graph sees each new step.
#[derive(Debug)]
pub(super) struct Buffers {
    /// `[TABLES, len]`.
    tables: Tensor,
    projected: Tensor,
    core: Tensor,
    workspace: Tensor,
}

impl Buffers {
    pub fn new(
        stream: &Stream,
        mixers: &[impl Mixer],
        table_len: usize,
        tokens: usize,
    ) -> Result<Self> {
        let config = &mixers[0].outline().config;
        // Rows start on 128 bytes, whatever the number of heads.
        let width = mixers
            .iter()
            .fold(0, |most, mixer| mixer.outline().projected.max(most))
            .next_multiple_of(64);
        let spare = mixers.iter().fold(0, |most, mixer| mixer.outline().spare_bytes.max(most));
        let bytes = mixers.iter().try_fold(0, |most, mixer| {
            mixer.projections_bytes(tokens).map(|bytes| bytes.max(most))
        })?;
        Ok(Self {
            tables: Tensor::zeros(stream, DType::I32, &[TABLES, table_len + 1])?,
            projected: Tensor::zeros(stream, config.dtype, &[tokens, width])?,
            core: Tensor::zeros(stream, DType::U8, &[config.workspace_bytes(tokens) + spare])?,
            workspace: Tensor::zeros(stream, DType::U8, &[bytes])?,
        })
    }

    /// The most snapshots that a step can have.
    fn table_len(&self) -> usize {
        self.tables.view().shape()[1] - 1
    }

    pub fn upload(&mut self, stream: &Stream, tables: &Tables) -> Result<()> {
        let values: Vec<_> =
            (0..TABLES).flat_map(|table| tables.padded(table, self.table_len() + 1)).collect();
        staging::upload(stream, &[self.tables.view()], bytemuck::cast_slice(&values))
    }

    pub fn views(&self, shape: StepShape) -> Result<Views<'_>> {
        let table =
            |table: Table, len| self.tables.view().select(0, table as usize)?.narrow(0, 0..len);
        let batch = |bounds, slots, rows| {
            Ok(Batch { cu_seqlens: table(bounds, rows + 1)?, state_indices: table(slots, rows)? })
        };
        let low_bytes = Layout::strided(DType::U8, &[shape.prefill_rows], &[size_of::<i32>()])?;
        Ok(Views {
            shape,
            decode: batch(Table::DecodeBounds, Table::DecodeSlots, shape.decode_rows)?,
            prefill: batch(Table::PrefillBounds, Table::PrefillSlots, shape.prefill_rows)?,
            continues: table(Table::Continues, shape.prefill_rows)?.bytes_as(low_bytes),
            snapshots: Snapshots {
                cu_snapshots: table(Table::SnapshotBounds, shape.prefill_rows + 1)?,
                offsets: table(Table::SnapshotOffsets, self.table_len())?,
                slots: table(Table::SnapshotSlots, self.table_len())?,
            },
        })
    }

    pub fn activations(&self, mixer: &Outline, tokens: usize) -> Result<Activations<'_>> {
        Ok(Activations {
            projected: self.projected.view().narrow(0, 0..tokens)?.narrow(1, 0..mixer.projected)?,
            core: self.core.view(),
            workspace: self.workspace.view(),
        })
    }
}
