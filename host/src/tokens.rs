//! The two ends of a language model: from token ids to rows, and from logits to token ids.

use ferromamba_kernels::entry::{ARGMAX, PICK_ROWS};
use ferromamba_kernels::ops::tokens::{ArgmaxParams, PickParams};

use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{FLOATS, INDICES, Planner, extents};
use crate::{DType, Plan, Result, Stream, View, ViewMut};

/// `out[row] = table[indices[row]]`, rounded to the type of `out`: an embedding, or each request's
/// last token. A negative index gives zeros, and so does one past the end, which is reported too.
#[derive(Debug)]
#[must_use]
pub struct PickRows<'a> {
    table: View<'a>,
    indices: View<'a>,
    out: View<'a>,
}

impl<'a> PickRows<'a> {
    /// Describes the call. `table` and `out` are matrices of any float types, and `indices` is
    /// `[rows]`, i32, u32 or i64.
    pub fn new(table: View<'a>, indices: View<'a>, out: ViewMut<'a>) -> Self {
        Self { table, indices, out: out.into_view() }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let ([table_rows, columns], [rows]) = (
            extents("table", &self.table, ["rows", "columns"])?,
            extents("indices", &self.indices, ["rows"])?,
        );
        let params = PickParams {
            table: planner.array("table", self.table, [table_rows, columns], FLOATS)?,
            indices: planner.array("indices", self.indices, [rows], INDICES)?,
            out: planner.array("out", self.out, [rows, columns], FLOATS)?,
            status: stream.status(),
            table_rows,
            columns,
        };
        // SAFETY: every array was checked, and `out` is borrowed mutably.
        Ok(unsafe { planner.finish(vec![Launch::new(&PICK_ROWS, rows, params)]) })
    }
}

/// Greedy sampling: the first column of each row's largest value. A row that holds NaN or +∞, or
/// only -∞, gets -1 and is reported.
#[derive(Debug)]
#[must_use]
pub struct Argmax<'a> {
    logits: View<'a>,
    out: View<'a>,
}

impl<'a> Argmax<'a> {
    /// Describes the call. `logits` is `[rows, columns]` of any float type, and `out` is `[rows]` of i32.
    pub fn new(logits: View<'a>, out: ViewMut<'a>) -> Self {
        Self { logits, out: out.into_view() }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, shape @ [rows, columns]) =
            (Planner::new(stream), extents("logits", &self.logits, ["rows", "columns"])?);
        require!(columns > 0, "logits", shape, "have a column");
        let params = ArgmaxParams {
            logits: planner.array("logits", self.logits, shape, FLOATS)?,
            out: planner.array("out", self.out, [rows], &[DType::I32])?,
            status: stream.status(),
            columns,
        };
        // SAFETY: every array was checked, and `out` is borrowed mutably.
        Ok(unsafe { planner.finish(vec![Launch::new(&ARGMAX, rows, params)]) })
    }
}
