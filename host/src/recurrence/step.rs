//! The forms of a decode step, with their options and their checks.

use ferromamba_kernels::abi::Pages;
use ferromamba_kernels::recurrence::MAX_TOKENS;
use ferromamba_kernels::recurrence::dither::Key;
use ferromamba_kernels::recurrence::schedule::Packing;
use ferromamba_kernels::recurrence::step::{Form, OverSlots, Step};

use super::Records;
use super::target::Target;
use crate::cache::{Cursors, Layer};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{FLOATS, INDICES, Planner};
use crate::{DType, Result, View};

/// How a step treats its states.
#[derive(Debug)]
pub struct Stepping<'a> {
    form: Form,
    records: Option<&'a Records>,
    pub token_slots: Option<[View<'a>; 2]>,
    pub accept_all: bool,
    pub positions: Option<[View<'a>; 2]>,
}

/// The builder methods of an op that has a `stepping`, and a `call` with a `target`.
macro_rules! step_options {
    ($a:lifetime) => {
        /// In the replay form, makes the tokens live at once, so that no `Accept` is needed.
        pub fn accept_all(mut self, accept_all: bool) -> Self {
            self.stepping.accept_all = accept_all;
            self
        }

        /// For a [linear](crate::cache::Cursors::Linear) ring, dense `[batch]`s: the row that each token goes to, as i32 or u32,
        /// and as u8 or i8 whether to flush. A flush includes the token, and the ring's last row always flushes.
        pub fn positions(mut self, positions: View<$a>, flushes: View<$a>) -> Self {
            self.stepping.positions = Some([positions, flushes]);
            self
        }

        /// In the plain form, `[batch]`: stores the states in these slots instead. A row is padding if
        /// either of its indices is.
        pub fn destination_indices(mut self, indices: View<$a>) -> Self {
            self.call.target.rows.destination_indices = Some(indices);
            self
        }

        /// In the plain form, speculates with a slot for each token. `slots` is `[batch, tokens]`, and
        /// the state after token `t` goes to column `t`, unless that is padding. `accepted` is
        /// `[batch]`, from the step before: a row starts from column `max(accepted, 1) - 1`. They take
        /// the place of the other indices.
        pub fn token_slots(mut self, slots: View<$a>, accepted: View<$a>) -> Self {
            self.stepping.token_slots = Some([slots, accepted]);
            self
        }
    };
}

pub(crate) use step_options;

impl<'a> Stepping<'a> {
    pub fn new(form: Form) -> Self {
        Self { form, records: None, token_slots: None, accept_all: false, positions: None }
    }

    pub fn verify(records: &'a mut Records) -> Self {
        Self { records: Some(records), ..Self::new(Form::Verify) }
    }

    /// The most tokens that this form has room for in a row.
    fn check_form(&self, target: &Target<'a>) -> Result<usize> {
        let (form, config) = (self.form, target.layer.config());
        let is_plain = form == Form::Plain;
        require!(
            is_plain || self.token_slots.is_none(),
            "token_slots",
            form,
            "go with the plain form"
        );
        let has_destinations = target.rows.destination_indices.is_some();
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

    fn bind_appended(
        &self,
        planner: &mut Planner<'a>,
        layer: Layer<'a>,
        problem: &impl OverSlots,
    ) -> Result<Pages> {
        let (pages, batch) = (problem.pool().pages, problem.packing().batch);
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

    /// The step, and the launch that must follow it if it rounds at random. `bind_problem` is given the
    /// most tokens that a row may have.
    pub fn bind<P: OverSlots + Copy>(
        &self,
        planner: &mut Planner<'a>,
        target: &Target<'a>,
        bind_problem: impl FnOnce(&mut Planner<'a>, usize) -> Result<P>,
    ) -> Result<(Step<P>, Option<Launch>)> {
        let (problem, layer) = (bind_problem(planner, self.check_form(target)?)?, target.layer);
        let Packing { batch, max_tokens, .. } = *problem.packing();
        if let Some(records) = self.records {
            records.check_fit(layer.config(), batch as usize)?;
            target.check_entries("the records", records.entries())?;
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
            appended: self.bind_appended(planner, layer, &problem)?,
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
