//! RecoverSSM's post-process, with a thread for each row.

use crate::abi::{Array, Fault, Status};
use crate::isa::{memory, thread};
use crate::recurrence::THREADS;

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
            params.status.report(Fault::IndexOutOfRange, row);
        }
        (0..limit.into()).contains(&index)
    };
    // SAFETY: the row was checked against the rows.
    let request = unsafe { params.request_indices.integer_or([row], row.into()) };
    if !is_below(request, params.requests) {
        return;
    }
    let at = [request as u32];
    // SAFETY: the request was checked against its tables.
    let output = unsafe { params.idx_mapping.integer(at) };
    if is_below(output, params.outputs) {
        // SAFETY: the same request.
        let end = unsafe { params.computed.integer(at) }
            .saturating_add(unsafe { params.sampled.integer(at) });
        let column =
            ((end.max(1) - 1) / i64::from(params.block_size)).min((params.table_width - 1).into());
        // SAFETY: the output was checked against its tables.
        unsafe {
            memory::store(params.columns.at([output as u32]), column as i32);
            memory::store(params.accepted.at([output as u32]), 1i32);
        }
    }
}
