//! The prefill op.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::DELTA_GENERAL;
use ferromamba_kernels::ops::delta::general::Params;

use super::call::{Call, call_options};
use super::{Inputs, kernels, partition};
use crate::cache::LayerMut;
use crate::recurrence::Batch;
use crate::recurrence::fold::before_prefill;
use crate::recurrence::packing::{Rows, prefill_options};
use crate::runtime::plan::Planner;
use crate::{Device, Plan, Result, Stream, View, ViewMut};

/// Runs the [rule](super) over packed sequences. Slots, rings and bad rows are treated as by
/// [`ssd::Prefill`](crate::ssd::Prefill).
#[derive(Debug)]
#[must_use]
pub struct Prefill<'a> {
    call: Call<'a>,
    workspace: Option<ViewMut<'a>>,
}

impl<'a> Prefill<'a> {
    /// Describes the call. `out` has the shape of `v`, and its type or f32.
    pub fn new(
        inputs: Inputs<'a>,
        batch: Batch<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self {
            call: Call::new(inputs, Rows::prefill(batch), layer.0, out.into_view()),
            workspace: None,
        }
    }

    /// Lets a few long prompts fill the card, by cutting them into segments. A row's bits then depend on the
    /// batch. It is a dense u8 vector, aligned to 16 bytes, whose contents do not matter.
    pub fn workspace(self, workspace: ViewMut<'a>) -> Self {
        Self { workspace: Some(workspace), ..self }
    }

    /// The most of a workspace that any call uses. A smaller one allows fewer segments.
    pub fn workspace_bytes(device: &Device) -> usize {
        partition::workspace_bytes(device.info().multiprocessors)
    }

    prefill_options!('a, call.target.rows);
    call_options!();

    /// Makes a snapshot whose slot is padding round the outputs as any other does.
    pub(crate) fn cuts_at_padding(mut self, cuts: bool) -> Self {
        self.call.target.rows.cuts_at_padding = cuts;
        self
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let mut problem = self.call.bind(&mut planner, 0)?;
        let layer = (self.call.target.layer.config(), problem.pool);
        let mut launches =
            before_prefill(&mut problem.packing, layer, problem.sizes, Array::ABSENT)?;
        let params = |rows_per_block| Params { problem, rows_per_block };
        let general = || kernels::general(stream.device(), &DELTA_GENERAL, &problem, params);
        let workspace = self.workspace.map(|view| planner.workspace(view, 0)).transpose()?;
        let workspace =
            workspace.map(|view| view.address()..view.address() + view.shape()[0] as u64);
        let tuned = planner.choose(self.call.tier, || {
            kernels::accepts_prefill(&problem)?;
            partition::launches(stream.device(), problem, workspace.unwrap_or(0..0))
        })?;
        launches.extend(tuned.map_or_else(|| general().map(|launch| vec![launch]), Ok)?);
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted the call. `out`,
        // the layer and the workspace, which are all that is written, are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }
}
