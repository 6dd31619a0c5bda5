//! The prefill op.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::DELTA_GENERAL;
use ferromamba_kernels::ops::delta::general::Params;

use super::Inputs;
use super::call::{Call, call_options, general};
use crate::cache::LayerMut;
use crate::recurrence::Batch;
use crate::recurrence::fold::before_prefill;
use crate::recurrence::packing::{Rows, prefill_options};
use crate::runtime::plan::Planner;
use crate::{Plan, Result, Stream, View, ViewMut};

/// Runs the [rule](super) over packed sequences, with no workspace. Slots, rings and bad rows are treated
/// as by [`ssd::Prefill`](crate::ssd::Prefill).
#[derive(Debug)]
#[must_use]
pub struct Prefill<'a> {
    call: Call<'a>,
}

impl<'a> Prefill<'a> {
    /// Describes the call. `out` has the shape of `v`, and its type or f32.
    pub fn new(
        inputs: Inputs<'a>,
        batch: Batch<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self { call: Call::new(inputs, Rows::prefill(batch), layer.0, out.into_view()) }
    }

    prefill_options!('a, call.target.rows);
    call_options!();

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let mut problem = self.call.bind(&mut planner, 0)?;
        let layer = (self.call.target.layer.config(), problem.pool);
        let mut launches =
            before_prefill(&mut problem.packing, layer, problem.sizes, Array::ABSENT)?;
        let params = |rows_per_block| Params { problem, rows_per_block };
        launches.push(general(&mut planner, &DELTA_GENERAL, &problem, params)?);
        // SAFETY: `bind` checked every array against the sizes. `out` and the layer, which are all that
        // is written, are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }
}
