//! The decode op in its three forms, and its choice of kernel.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{self, Kernel, Replay};
use ferromamba_kernels::ops::ssd::Problem;
use ferromamba_kernels::ops::ssd::decode::{PASS_TOKENS, Step};
use ferromamba_kernels::recurrence::step::Form;
use ferromamba_kernels::recurrence::{LANE_ROWS, sweeps};

use super::options::{Call, call_options};
use super::{Inputs, Records, gives_activations};
use crate::cache::{Layer, LayerMut, needs_aligned_parts};
use crate::recurrence::kernels::{TUNED_PARTS, in_shares, in_sweeps, tuned_kernel, warp_grid};
use crate::recurrence::packing::{Rows, decode_options};
use crate::recurrence::step::{Stepping, step_options};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{Planner, Verdict, decline_unless, needs_aligned_rows};
use crate::{Device, Plan, Result, Stream, View, ViewMut};

/// Runs the [recurrence](super) for 1 to 16 tokens of each row, from its slot.
///
/// `state_indices` is `[batch]`, i32, u32 or i64, and `out` has the shape of `x`, and its type or f32.
/// Each row has one token, unless [`tokens`](Self::tokens) says otherwise. A row with no tokens does nothing.
///
/// A row whose bounds or slots are out of range is skipped: it changes nothing, and the next
/// synchronisation reports [`Error::SkippedRow`](crate::Error::SkippedRow).
#[derive(Debug)]
#[must_use]
pub struct Decode<'a> {
    call: Call<'a>,
    stepping: Stepping<'a>,
}

impl<'a> Decode<'a> {
    /// The plain step, which reads and stores the whole state. The cache must hold floats, and have
    /// no ring.
    pub fn new(
        inputs: Inputs<'a>,
        state_indices: View<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        let call = Call::new(inputs, Rows::decode(state_indices), layer.0, out.into_view());
        Self { call, stepping: Stepping::new(Form::Plain) }
    }

    /// ReplaySSM's step, for a cache with a [ring](crate::cache::ReplayConfig). It reads the
    /// base state, and stores it only if the tokens would overfill the window. They are left
    /// *pending* until [`Accept`](super::Accept). A row whose slot still has some is skipped.
    /// With cursors that are the caller's, it is the caller who moves them.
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

    /// RecoverSSM's step, for a cache with no ring. It changes no state, and leaves in `records`
    /// what [`Commit`](super::Commit) needs.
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
    call_options!('a);

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let (mut step, next_dither) =
            self.stepping.bind(&mut planner, &self.call.target, |planner, room| {
                self.call.bind(planner, room)
            })?;
        let (heads, rows) = (step.problem.sizes.heads, step.problem.packing.rows());
        let mut launches = match planner.choose(self.call.tier, || tuned(stream.device(), &step))? {
            None => {
                vec![Launch::new(&entry::DECODE_GENERAL, warp_grid(&[rows, heads])?, step)]
            }
            Some(kernel) if step.form == Form::Plain => {
                vec![in_sweeps(stream.device(), kernel, step)?]
            }
            Some(kernel) => {
                let blocks = in_shares(stream.device(), &mut step)?;
                let pass =
                    |first_token| Launch::new(kernel, blocks, Step { first_token, ..step }).early();
                (0..step.problem.packing.max_tokens)
                    .step_by(PASS_TOKENS as usize)
                    .map(pass)
                    .collect()
            }
        };
        launches.extend(next_dither);
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted
        // the call. `out`, and the layer or the records, are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }
}

fn tuned(device: &Device, step: &Step) -> Verdict<&'static Kernel<Step>> {
    let Problem { x, b, c, z, out, pool, sizes, .. } = &step.problem;
    needs_aligned_rows("layer", &pool.states, 16)?;
    if step.form == Form::Plain {
        let kernels = entry::DECODE.iter().map(|&(row, kernel)| (row.dstate, kernel));
        let kernel = tuned_kernel(device, kernels, sizes, sweeps::ELEMENTS.div_ceil(sizes.dstate))?;
        return needs_aligned_rows("b", b, 8).and(needs_aligned_rows("c", c, 8)).and(Ok(kernel));
    }
    let state = pool.states.dtype;
    let is_like = |(row, _): &&(Replay, _)| (row.0, row.1.state) == (x.dtype, state);
    let kernels = entry::REPLAY.iter().filter(is_like).map(|&(row, kernel)| (row.1.dstate, kernel));
    decline_unless!(
        kernels.clone().next().is_some(),
        "it takes no {state} state with `x` in {}",
        x.dtype
    );
    let kernel = tuned_kernel(device, kernels, sizes, LANE_ROWS)?;
    gives_activations(&step.problem)?;
    needs_aligned_parts(&pool.pages, TUNED_PARTS)?;
    let arrays: [(&str, &Array<3>); 5] = [("x", x), ("b", b), ("c", c), ("z", z), ("out", out)];
    arrays.into_iter().try_for_each(|(argument, array)| needs_aligned_rows(argument, array, 16))?;
    Ok(kernel)
}
