//! The decode op in its three forms.

use ferromamba_kernels::entry::DELTA_STEP_GENERAL;
use ferromamba_kernels::ops::delta::Step;
use ferromamba_kernels::recurrence::step::Form;

use super::call::{Call, call_options};
use super::{Inputs, kernels};
use crate::cache::{Layer, LayerMut};
use crate::recurrence::Records;
use crate::recurrence::packing::{Rows, decode_options};
use crate::recurrence::step::{Stepping, step_options};
use crate::runtime::plan::Planner;
use crate::{Plan, Result, Stream, View, ViewMut};

/// Runs the [rule](super) for 1 to 16 tokens of each row, from its slot. The forms, the options and the
/// treatment of rows are those of [`ssd::Decode`](crate::ssd::Decode).
#[derive(Debug)]
#[must_use]
pub struct Decode<'a> {
    call: Call<'a>,
    stepping: Stepping<'a>,
}

impl<'a> Decode<'a> {
    /// The plain step, which reads and stores the whole state. `out` has the shape of `v`, and its type or f32.
    pub fn new(
        inputs: Inputs<'a>,
        state_indices: View<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        let call = Call::new(inputs, Rows::decode(state_indices), layer.0, out.into_view());
        Self { call, stepping: Stepping::new(Form::Plain) }
    }

    /// ReplaySSM's step, for a cache with a ring.
    pub fn replay(
        inputs: Inputs<'a>,
        state_indices: View<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self {
            stepping: Stepping::new(Form::Replay),
            ..Self::new(inputs, state_indices, layer, out)
        }
    }

    /// RecoverSSM's step, which leaves in `records` what [`Commit::delta`](crate::ssd::Commit::delta) needs.
    pub fn verify(
        inputs: Inputs<'a>,
        state_indices: View<'a>,
        layer: Layer<'a>,
        records: &'a mut Records,
        out: ViewMut<'a>,
    ) -> Self {
        let call = Call::new(inputs, Rows::decode(state_indices), layer, out.into_view());
        Self { call, stepping: Stepping::verify(records) }
    }

    decode_options!('a, call.target.rows);
    step_options!('a);
    call_options!();

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, call) = (Planner::new(stream), &self.call);
        let (step, next_dither) =
            self.stepping
                .bind(&mut planner, &call.target, |planner, room| call.bind(planner, room))?;
        let params = |warp_rows| Step { warp_rows, ..step };
        let launch = match planner
            .choose(call.tier, || kernels::for_step(stream.device(), &step))?
        {
            Some(kernel) => kernels::step(stream.device(), kernel, step),
            None => kernels::general(stream.device(), &DELTA_STEP_GENERAL, &step.problem, params),
        }?;
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted the call. `out`,
        // and the layer or the records, are borrowed mutably.
        Ok(unsafe { planner.finish([launch].into_iter().chain(next_dither).collect()) })
    }
}
