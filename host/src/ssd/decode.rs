//! The decode op in its three forms, and its choice of kernel.

use ferromamba_kernels::abi::{Array, Pages};
use ferromamba_kernels::entry::{self, Kernel};
use ferromamba_kernels::ops::ssd::Problem;
use ferromamba_kernels::ops::ssd::decode::{Form, PASS_TOKENS, Step, plain};
use ferromamba_kernels::recurrence::Sizes;
use ferromamba_kernels::recurrence::dither::Key;
use ferromamba_kernels::recurrence::schedule::Packing;
use ferromamba_kernels::recurrence::{LANE_ROWS, MAX_TOKENS, SLABS, STRIP, WARPS};

use super::options::{Recurrence, recurrence_options};
use super::{Inputs, Records, TUNED_PARTS, for_state, is_bf16, tuned_kernel, warp_grid};
use crate::cache::{Cursors, Layer, LayerMut, needs_aligned_parts};
use crate::recurrence::packing::{Rows, decode_options};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{FLOATS, INDICES, Planner, Verdict, needs_aligned_rows};
use crate::{DType, Device, Plan, Result, Stream, View, ViewMut};

/// How many warps of the tuned kernels an SM holds.
const WARPS_PER_MULTIPROCESSOR: usize = 16;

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
    recurrence: Recurrence<'a>,
    form: Form,
    records: Option<&'a Records>,
    token_slots: Option<[View<'a>; 2]>,
    accept_all: bool,
    positions: Option<[View<'a>; 2]>,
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
        Self::of(
            Form::Plain,
            Recurrence::new(inputs, Rows::decode(state_indices), layer.0, out.into_view()),
        )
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
        Self { form: Form::Replay, ..Self::new(inputs, state_indices, layer, out) }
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
        Self {
            records: Some(records),
            ..Self::of(
                Form::Verify,
                Recurrence::new(inputs, Rows::decode(state_indices), layer, out.into_view()),
            )
        }
    }

    fn of(form: Form, recurrence: Recurrence<'a>) -> Self {
        Self {
            recurrence,
            form,
            records: None,
            token_slots: None,
            accept_all: false,
            positions: None,
        }
    }

    decode_options!('a, recurrence.rows);

    /// In the replay form, makes the tokens live at once, so that no `Accept` is needed.
    pub fn accept_all(self, accept_all: bool) -> Self {
        Self { accept_all, ..self }
    }

    /// For a [linear](Cursors::Linear) ring, dense `[batch]`s: the row that each token goes to, as i32 or u32,
    /// and as u8 or i8 whether to flush. A flush includes the token, and the ring's last row always flushes.
    pub fn positions(self, positions: View<'a>, flushes: View<'a>) -> Self {
        Self { positions: Some([positions, flushes]), ..self }
    }

    /// In the plain form, `[batch]`: stores the states in these slots instead. A row is padding if
    /// either of its indices is.
    pub fn destination_indices(mut self, indices: View<'a>) -> Self {
        self.recurrence.rows.destination_indices = Some(indices);
        self
    }

    /// In the plain form, speculates with a slot for each token. `slots` is `[batch, tokens]`, and
    /// the state after token `t` goes to column `t`, unless that is padding. `accepted` is
    /// `[batch]`, from the step before: a row starts from column `max(accepted, 1) - 1`. They take
    /// the place of the other indices.
    pub fn token_slots(self, slots: View<'a>, accepted: View<'a>) -> Self {
        Self { token_slots: Some([slots, accepted]), ..self }
    }

    recurrence_options!('a);

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let (mut step, next_dither) = self.bind(&mut planner)?;
        let (Sizes { heads, headdim, .. }, rows) =
            (step.problem.sizes, step.problem.packing.rows());
        let multiprocessors = stream.device().info().multiprocessors;
        let mut launches = match planner
            .choose(self.recurrence.tier, || tuned(stream.device(), &step))?
        {
            None => {
                vec![Launch::new(&entry::DECODE_GENERAL, warp_grid(&[rows, heads])?, step)]
            }
            Some(kernel) => {
                let warps = if self.form == Form::Plain {
                    step.warp_rows = warp_rows(&step, multiprocessors);
                    headdim / step.warp_rows
                } else {
                    let strips = headdim.div_ceil(STRIP);
                    let all = rows as usize * heads as usize * strips as usize;
                    step.splits_strips = all * SLABS <= multiprocessors * WARPS_PER_MULTIPROCESSOR;
                    strips * if step.splits_strips { SLABS as u32 } else { 1 }
                };
                step.early_blocks = early_blocks(&step, warps);
                let blocks = warp_grid(&[rows, heads, warps])?;
                let pass_tokens = if self.form == Form::Plain { MAX_TOKENS } else { PASS_TOKENS };
                let pass =
                    |first_token| Launch::new(kernel, blocks, Step { first_token, ..step }).early();
                (0..step.problem.packing.max_tokens)
                    .step_by(pass_tokens as usize)
                    .map(pass)
                    .collect()
            }
        };
        launches.extend(next_dither);
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted
        // the call. `out`, and the layer or the records, are borrowed mutably.
        Ok(unsafe { planner.finish(launches) })
    }

    /// The most tokens that this form has room for in a row.
    fn check_form(&self) -> Result<usize> {
        let (form, config) = (self.form, self.recurrence.layer.config());
        let is_plain = form == Form::Plain;
        require!(
            is_plain || self.token_slots.is_none(),
            "token_slots",
            form,
            "go with the plain form"
        );
        let has_destinations = self.recurrence.rows.destination_indices.is_some();
        require!(
            !has_destinations || is_plain && self.token_slots.is_none(),
            "destination_indices",
            form,
            "go with the plain form, and no `token_slots`"
        );
        require!(
            !self.accept_all || form == Form::Replay && config.cursors() == Cursors::Own,
            "accept_all",
            form,
            "go with the replay form, and a ring's own cursors"
        );
        let cursors = config.cursors();
        require!(
            self.positions.is_some() == (cursors == Cursors::Linear),
            "positions",
            cursors,
            "be given for a linear ring, and for no other"
        );
        let has_ring = config.replay.is_some();
        require!(
            has_ring == (form == Form::Replay),
            "layer",
            config.replay,
            "have a ring for the replay form, and for no other"
        );
        require!(
            !is_plain || FLOATS.contains(&config.dtype),
            "layer",
            config.dtype,
            "hold floats for the plain form"
        );
        let entries = self.records.map(Records::entries).or(config.replay.as_ref());
        Ok(entries.map_or(MAX_TOKENS as usize, |entries| entries.max_tokens))
    }

    fn bind_appended(&self, planner: &mut Planner<'a>, problem: &Problem) -> Result<Pages> {
        let (layer, pages, batch) =
            (self.recurrence.layer, problem.pool.pages, problem.packing.batch);
        if let Some(records) = self.records {
            return records.bind(planner, layer.index);
        }
        let Some(([positions, flushes], ring)) = self.positions.zip(layer.config().replay.as_ref())
        else {
            return Ok(pages);
        };
        let mut dense = |argument, view: View<'a>, dtypes| {
            require!(view.layout.dense_from() == 0, argument, view.strides(), "be dense");
            planner.array(argument, view, [batch], dtypes).map(|array| array.address)
        };
        Ok(Pages {
            lives: dense("positions", positions, &[DType::I32, DType::U32])?,
            starts: dense("flushes", flushes, &[DType::U8, DType::I8])?,
            cursor_bytes: 4,
            ring_rows: ring.window as u32,
            // The last row is for the token that fills the ring, which is never left live.
            window: ring.window as u32 - 1,
            ..pages
        })
    }

    fn bind(&self, planner: &mut Planner<'a>) -> Result<(Step, Option<Launch>)> {
        let (problem, layer) =
            (self.recurrence.bind(planner, self.check_form()?)?, self.recurrence.layer);
        let Packing { batch, max_tokens, .. } = problem.packing;
        if let Some(records) = self.records {
            records.check_fit(layer.config(), batch as usize)?;
            self.recurrence.check_entries("the records", records.entries())?;
        }
        let (dither, next_dither) = match self.form {
            Form::Verify => (Key::NONE, None),
            _ => layer.rounding(),
        };
        let step = Step {
            problem,
            token_slots: planner.optional(
                "token_slots",
                self.token_slots.map(|[slots, _]| slots),
                [batch, max_tokens],
                INDICES,
            )?,
            accepted: planner.optional(
                "accepted",
                self.token_slots.map(|[_, accepted]| accepted),
                [batch],
                INDICES,
            )?,
            appended: self.bind_appended(planner, &problem)?,
            dither,
            form: self.form,
            accepts_all: self.accept_all,
            warp_rows: 0,
            splits_strips: false,
            first_token: 0,
            early_blocks: 0,
        };
        Ok((step, next_dither))
    }
}

fn tuned(device: &Device, step: &Step) -> Verdict<&'static Kernel<Step>> {
    let Problem { x, b, c, z, out, pool, sizes, .. } = &step.problem;
    needs_aligned_rows("layer", &pool.states, 16)?;
    if step.form == Form::Plain {
        let kernels = entry::DECODE.iter().map(|&(row, kernel)| (row.dstate, kernel));
        let kernel = tuned_kernel(device, kernels, sizes, plain::ELEMENTS.div_ceil(sizes.dstate))?;
        return needs_aligned_rows("b", b, 8).and(needs_aligned_rows("c", c, 8)).and(Ok(kernel));
    }
    let kernel =
        tuned_kernel(device, for_state(entry::REPLAY, pool.states.dtype), sizes, LANE_ROWS)?;
    is_bf16(&step.problem)?;
    needs_aligned_parts(&pool.pages, TUNED_PARTS)?;
    let arrays: [(&str, &Array<3>); 5] = [("x", x), ("b", b), ("c", c), ("z", z), ("out", out)];
    arrays.into_iter().try_for_each(|(argument, array)| needs_aligned_rows(argument, array, 16))?;
    Ok(kernel)
}

/// More rows for a warp spread the cost of its start, as long as the grid still fills the device.
fn warp_rows(step: &Step, multiprocessors: usize) -> u32 {
    const MOST_BYTES: usize = 8192;
    let Sizes { heads, headdim, dstate, .. } = step.problem.sizes;
    let (part, all) = (
        plain::ELEMENTS / dstate,
        step.problem.packing.batch as usize * heads as usize * headdim as usize,
    );
    let most = all / (multiprocessors * WARPS_PER_MULTIPROCESSOR);
    let fits = |rows: &u32| headdim.is_multiple_of(*rows) && *rows as usize <= most;
    let part_bytes = plain::ELEMENTS as usize * step.problem.pool.states.dtype.size_bytes();
    (1..=(MOST_BYTES / part_bytes) as u32)
        .rev()
        .map(|parts| parts * part)
        .find(fits)
        .unwrap_or(part)
}

/// How many blocks prefetch their states, given the warps that a head has.
fn early_blocks(step: &Step, warps: u32) -> u32 {
    let Problem { sizes, pool, .. } = &step.problem;
    let element_bytes = pool.states.dtype.size_bytes();
    // More than this slows the prior kernel by as much as it saves. Measured on an H100 and an H200.
    let early_bytes = if element_bytes == 4 { 4 << 20 } else { 8 << 20 };
    let head_bytes = (sizes.headdim * sizes.dstate) as usize * element_bytes;
    (early_bytes * warps as usize / (head_bytes * WARPS as usize)) as u32
}
