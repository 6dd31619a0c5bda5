//! The prefill op: its options, and their validation.

use ferromamba_kernels::abi::Marked;
use ferromamba_kernels::entry::FOLD_FOR_PREFILL;

use super::options::{Recurrence, recurrence_options};
use super::{Batch, Inputs, kernels, warp_grid};
use crate::cache::LayerMut;
use crate::recurrence::packing::{Rows, note_marks, prefill_options};
use crate::runtime::driver::Launch;
use crate::runtime::plan::Planner;
use crate::{Plan, Result, Stream, View, ViewMut};

/// Runs the [recurrence](super) over packed sequences in one launch, with no workspace.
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
    recurrence: Recurrence<'a>,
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
        let recurrence = Recurrence::new(inputs, Rows::prefill(batch), layer.0, out.into_view());
        Self { recurrence, batch_invariant: true }
    }

    prefill_options!('a, recurrence.rows);
    recurrence_options!('a);

    /// Whether a row's bits must not depend on the rest of the batch, as by default they do not. Giving
    /// that up lets more SMs share a long prompt on few heads.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Makes a snapshot whose slot is padding round the outputs as any other does.
    pub(crate) fn cuts_at_padding(mut self, cuts: bool) -> Self {
        self.recurrence.rows.cuts_at_padding = cuts;
        self
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let mut problem = self.recurrence.bind(&mut planner, 0)?;
        let mut launches =
            Vec::from_iter(note_marks(&problem.packing, problem.pool, Marked::State)?);
        if problem.pool.pages.ring_rows > 0 && problem.packing.has_initial_states.is_present() {
            let blocks = warp_grid(&[problem.packing.batch, problem.sizes.heads])?;
            launches.push(Launch::new(&FOLD_FOR_PREFILL, blocks, problem));
            problem.packing.starts_in_destination = true;
        }
        let tuned = planner.choose(self.recurrence.tier, || {
            kernels::hopper(stream.device(), problem, self.batch_invariant)
        })?;
        launches.push(tuned.map_or_else(|| kernels::general(stream.device(), problem), Ok)?);
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted
        // the call. `out` and the layer, which are all that is written, are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }
}
