//! The two ends of a language model: from token ids to rows, and from logits to token ids.

use crate::abi::{Array, Fault, Status};
use crate::isa::{math, memory, thread, warp};
use crate::tile::{Smem, reduce, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = 1024;

/// The parameter of [`pick_rows`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PickParams {
    /// `[table_rows, columns]`.
    pub table: Array<2>,
    /// `[rows]`, optional. A negative one, and all if there are none, picks zeros.
    pub indices: Array<1>,
    /// `[rows, columns]`, written.
    pub out: Array<2>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Rows of the table.
    pub table_rows: u32,
    /// Columns.
    pub columns: u32,
}

/// `out[row] = table[indices[row]]`, between any float types. The grid has a block for each row.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn pick_rows(params: &PickParams) {
    let row = thread::block();
    // SAFETY: the grid has a block for each row.
    let index = unsafe { params.indices.integer_or([row], -1) };
    if index >= params.table_rows.into() && thread::index() == 0 {
        params.status.report(Fault::IndexOutOfRange, row);
    }
    let exists = (0..params.table_rows.into()).contains(&index);
    for column in (thread::index()..params.columns).step_by(THREADS as usize) {
        // SAFETY: the column is in range, and only a row of the table is read.
        unsafe {
            params.out.set_float(
                [row, column],
                params.table.fetch_if(exists, [index as u32, column]).get(),
            )
        };
    }
}

/// The parameter of [`argmax`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ArgmaxParams {
    /// `[rows, columns]`.
    pub logits: Array<2>,
    /// `[rows]` of i32, written.
    pub out: Array<1>,
    /// Where rows with no finite maximum are reported.
    pub status: Status,
    /// Columns, at least one.
    pub columns: u32,
}

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// For the largest value.
        values: reduce::Scratch,
        /// For its first column.
        columns: reduce::Scratch,
    }
}

/// The first column of each row's largest value, or -1 if that is not finite. NaN is the largest. The
/// grid has a block for each row.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn argmax(params: &ArgmaxParams) {
    const IN_FLIGHT: u32 = 8;
    let (row, shared) = (thread::block(), Smem::<Shared>::whole());
    let (mut best, mut best_column) = (0, u32::MAX);
    for first in (thread::index()..params.columns).step_by((IN_FLIGHT * THREADS) as usize) {
        let column = |i: usize| (first + i as u32 * THREADS).min(params.columns - 1);
        // SAFETY: the grid has a block for each row, and the column is clamped.
        let fetched: [_; IN_FLIGHT as usize] =
            core::array::from_fn(|i| unsafe { params.logits.fetch_if(true, [row, column(i)]) });
        for i in 0..IN_FLIGHT as usize {
            let rank = rank_of(fetched[i].get());
            (best, best_column) = if rank > best { (rank, column(i)) } else { (best, best_column) };
        }
    }
    let largest = |scratch, bits: u32| {
        let over_warp = |value: f32| f32::from_bits(warp::max(value.to_bits()));
        reduce::over_block(scratch, f32::from_bits(bits), over_warp).to_bits()
    };
    let overall = largest(shared.values(), best);
    let column = !largest(shared.columns(), if best == overall { !best_column } else { 0 });
    let is_finite = (rank_of(f32::MIN)..=rank_of(f32::MAX)).contains(&overall);
    if thread::index() == 0 {
        // SAFETY: the output has an element for each row.
        unsafe {
            memory::store(params.out.at([row]), if is_finite { column } else { u32::MAX });
            if !is_finite {
                params.status.report(Fault::NotFinite, row);
            }
        }
    }
}

/// A number above 0 that orders as the value does.
#[inline(always)]
fn rank_of(value: f32) -> u32 {
    // Adding 0 makes -0 equal to 0.
    let bits = math::fma(value, 1.0, 0.0).to_bits();
    match (value.is_nan(), bits >> 31) {
        (true, _) => u32::MAX,
        (false, 0) => bits | 1 << 31,
        (false, _) => !bits,
    }
}
