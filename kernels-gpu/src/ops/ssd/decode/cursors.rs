//! The bookkeeping after sampling, with a thread for each row.

use super::THREADS;
use crate::abi::{Array, Fault, Lookup, Pool, Status};
use crate::isa::{memory, thread};

/// The parameter of [`accept`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AcceptParams {
    /// The cache's first layer.
    pub pool: Pool,
    /// `[batch]`.
    pub slots: Array<1>,
    /// `[batch]`: how many of its pending entries each slot keeps.
    pub counts: Array<1>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Rows.
    pub batch: u32,
    /// Layers of the cache.
    pub layers: u32,
}

/// Makes a prefix of each slot's pending entries live in every layer, and drops the rest.
///
/// # Safety
/// The parameter must be as its fields say, and the pool have rings.
#[inline(always)]
pub unsafe fn accept(params: &AcceptParams) {
    let item = thread::block() * THREADS + thread::index();
    let (row, layer) = (item % params.batch, item / params.batch);
    if layer >= params.layers {
        return;
    }
    let pages = params.pool.pages.skip_layers(layer);
    // SAFETY: the caller's promise; the slot is checked before use.
    unsafe {
        let (index, count) = (params.slots.integer([row]), params.counts.integer([row]));
        match params.pool.lookup(index) {
            Lookup::Slot(slot) => {
                let cursor = pages.cursor(slot);
                let kept = count.clamp(0, cursor.pending.into()) as u32;
                pages.set_cursor(slot, cursor.start, cursor.live + kept, 0);
            }
            Lookup::OutOfRange => params.status.report(Fault::SlotOutOfRange, row),
            Lookup::Padding => {}
        }
    }
}

/// The parameter of [`align`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AlignParams {
    /// `[rows]`, optional: each speculative row's request.
    pub request_indices: Array<1>,
    /// `[requests]`: where each request is in the two outputs, or negative.
    pub idx_mapping: Array<1>,
    /// `[requests]`.
    pub computed: Array<1>,
    /// `[requests]`.
    pub sampled: Array<1>,
    /// `[outputs]` of i32, written: the block-table column that holds the running state.
    pub columns: Array<1>,
    /// `[outputs]` of i32, written: 1, since the commit left nothing to shift.
    pub accepted: Array<1>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Speculative rows.
    pub rows: u32,
    /// Extent of the tables by request.
    pub requests: u32,
    /// Extent of the two outputs.
    pub outputs: u32,
    /// Columns of the block table.
    pub table_width: u32,
    /// Tokens in a block.
    pub block_size: u32,
}

/// Points each request at the block in which its commit ended.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn align(params: &AlignParams) {
    let row = thread::block() * THREADS + thread::index();
    if row >= params.rows {
        return;
    }
    // Whether an index can be used. A negative one is padding, and a large one a fault.
    let is_below = |index: i64, limit: u32| {
        if index >= limit.into() {
            // SAFETY: the caller's promise.
            unsafe { params.status.report(Fault::IndexOutOfRange, row) };
        }
        (0..limit.into()).contains(&index)
    };
    // SAFETY: the caller's promise; each index is checked before use.
    unsafe {
        let request = params.request_indices.integer_or([row], row.into());
        if !is_below(request, params.requests) {
            return;
        }
        let at = [request as u32];
        let output = params.idx_mapping.integer(at);
        if is_below(output, params.outputs) {
            let end = params.computed.integer(at).saturating_add(params.sampled.integer(at));
            let column = ((end.max(1) - 1) / i64::from(params.block_size))
                .min((params.table_width - 1).into());
            memory::store(params.columns.at([output as u32]), column as i32);
            memory::store(params.accepted.at([output as u32]), 1i32);
        }
    }
}
