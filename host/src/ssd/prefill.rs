//! The prefill op: its options, and their validation.

use super::options::{Call, call_options};
use super::{Batch, Inputs, kernels};
use crate::cache::LayerMut;
use crate::recurrence::fold::before_prefill;
use crate::recurrence::packing::{Rows, prefill_options};
use crate::runtime::plan::Planner;
use crate::{Plan, Result, Stream, View, ViewMut};

/// Runs the [recurrence](super) over packed sequences in one pass, with no workspace.
///
/// Each sequence starts from zero or from its slot, and its last state is stored there. An empty
/// sequence with no initial state does nothing. A slot that is stored to is left with an empty
/// ring; if sequences continue from slots with rings, one more launch first folds their live entries.
/// Cursors that are the caller's are left for it to zero, and a linear ring must be empty already.
///
/// A row whose bounds, slots or snapshots are out of range, or that continues from a slot with pending
/// tokens, is skipped: it changes no state, and the next synchronisation reports
/// [`Error::SkippedRow`](crate::Error::SkippedRow).
#[derive(Debug)]
#[must_use]
pub struct Prefill<'a> {
    call: Call<'a>,
    batch_invariant: bool,
}

impl<'a> Prefill<'a> {
    /// Describes the call. `out` has the shape of `x`, and its type or f32.
    pub fn new(
        inputs: Inputs<'a>,
        batch: Batch<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        let call = Call::new(inputs, Rows::prefill(batch), layer.0, out.into_view());
        Self { call, batch_invariant: true }
    }

    prefill_options!('a, call.target.rows);
    call_options!('a);

    /// Whether a row's bits must not depend on the rest of the batch, as by default they do not. Giving
    /// that up lets more SMs share a long prompt on few heads.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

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
        let mut launches = before_prefill(&mut problem.packing, layer, problem.sizes, problem.a)?;
        let tuned = planner.choose(self.call.tier, || {
            kernels::tuned(stream.device(), problem, self.batch_invariant)
        })?;
        let general = || kernels::general(stream.device(), problem).map(|launch| vec![launch]);
        launches.extend(tuned.map_or_else(general, Ok)?);
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted
        // the call. `out` and the layer, which are all that is written, are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }
}
