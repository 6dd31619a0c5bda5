//! A layer's slots out of tensors, and the ops that convert their states.

use ferromamba::cache::{
    CacheConfig, ConvConfig, Cursors, DequantizeStates, LayerMut, Part, QuantizeStates, Recurrence,
    ReplayConfig,
};
use ferromamba::{View, ViewMut};

use crate::argument::{as_mut, extents};
use crate::call::{Optionally, launch, ops};
use crate::error::{Result, invalid};

/// A layer's parts, and the config that their shapes imply.
pub struct Slots<'a> {
    config: CacheConfig,
    parts: Vec<(Part, ViewMut<'a>)>,
}

/// A ring's x, B and step sizes.
pub type Ring<'a> = [ViewMut<'a>; 3];

impl<'a> Slots<'a> {
    /// A negative `null_slot` is none, since every negative index is padding.
    pub fn new(state: ViewMut<'a>, scales: Option<ViewMut<'a>>, null_slot: i64) -> Result<Self> {
        let view = state.view();
        let [slots, heads, headdim, dstate] =
            extents("state", &view, ["slots", "heads", "headdim", "dstate"])?;
        let null_slot = usize::try_from(null_slot).ok().filter(|&slot| slot < slots);
        let config = CacheConfig::new(1, slots, [heads, headdim, dstate]).dtype(view.dtype());
        let config = config.with(null_slot, CacheConfig::null_slot);
        Ok(Self { config, parts: vec![(Part::State, state)] }.part(Part::Scales, scales))
    }

    /// Makes them a delta rule's: GDN's if `gates` has this rank, and otherwise KDA's.
    pub fn delta(mut self, gates: &View<'_>, gdn_rank: usize) -> Self {
        let is_gdn = gates.shape().len() == gdn_rank;
        self.config.recurrence = if is_gdn { Recurrence::Gdn } else { Recurrence::Kda };
        self
    }

    pub fn part(mut self, part: Part, view: Option<ViewMut<'a>>) -> Self {
        self.parts.extend(view.map(|view| (part, view)));
        self
    }

    /// Rounds at random, by a key that each step adds 1 to.
    pub fn rounding(mut self, key: Option<ViewMut<'a>>) -> Self {
        self.config.stochastic_rounding = key.as_ref().map(|_| 0);
        self.part(Part::RoundingCounter, key)
    }

    /// Adds `[slots, columns, channels]`, where any columns beyond the history are for drafts.
    pub fn conv(mut self, state: ViewMut<'a>, weight: &View<'_>) -> Result<Self> {
        let [_, width] = extents("weight", weight, ["channels", "width"])?;
        let [_, columns, channels] =
            extents("conv_state", &state.view(), ["slots", "channels", "columns"])?;
        let short = || invalid("conv_state", "have a column for each tap but the last", columns);
        let drafts = (columns + 1).checked_sub(width).ok_or_else(short)?;
        let config = ConvConfig::new(channels, width).dtype(state.view().dtype());
        self.config.conv = Some(config.max_tokens(drafts + 1).drops_oldest(true));
        Ok(self.part(Part::Conv, Some(state)))
    }

    /// Adds a ring, for rows of up to `row_tokens`.
    pub fn ring(
        mut self,
        [x, b, steps]: Ring<'a>,
        cursors: Cursors,
        row_tokens: usize,
    ) -> Result<Self> {
        let [_, groups, rows, _] =
            extents("B_cache", &b.view(), ["slots", "groups", "rows", "dstate"])?;
        let window =
            if cursors == Cursors::Linear { rows } else { rows.saturating_sub(row_tokens) };
        let config = ReplayConfig::new(groups).window(window).max_tokens(row_tokens);
        self.config.replay = Some(config.dtype(b.view().dtype()).cursors(cursors));
        if let (Some(conv), Cursors::Own) = (&mut self.config.conv, cursors) {
            // With these cursors, the same columns hold the whole history and one token fewer.
            (conv.max_tokens, conv.drops_oldest) = (conv.max_tokens - 1, false);
        }
        self.parts.extend([(Part::RingX, x), (Part::RingB, b), (Part::RingSteps, steps)]);
        Ok(self)
    }

    /// Leaves the ring out from now on.
    pub fn forget_ring(&mut self) {
        self.config.replay = None;
        self.parts.retain(|(part, _)| !matches!(part, Part::RingX | Part::RingB | Part::RingSteps));
    }

    pub fn state_shape(&self) -> [usize; 3] {
        self.config.state_shape
    }

    pub fn layer(&mut self) -> Result<LayerMut<'_>> {
        let parts = self.parts.iter_mut().map(|(part, view)| (*part, view.reborrow()));
        Ok(LayerMut::over(&self.config, 0, parts)?)
    }
}

ops! {
    fn quantize_ssm_state(
        call,
        states: View<'_>,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        state_scale as "Scales": ViewMut<'_>,
        state_indices: View<'_>,
        source_indices: Option<View<'_>>,
        null_block_id: i64,
    ) {
        let mut slots = Slots::new(state, Some(state_scale), null_block_id)?;
        let op = QuantizeStates::new(states, state_indices, slots.layer()?);
        launch(op.with(source_indices, QuantizeStates::source_indices).plan(call.stream()))
    }

    fn dequantize_ssm_state(
        call,
        state as "layer" | "dtype" | "State": View<'_>,
        state_scale as "Scales": View<'_>,
        state_indices: View<'_>,
        has_initial as "has_initial_states": View<'_>,
        out as "states": ViewMut<'_>,
    ) {
        extents("state", &state, ["slots", "heads", "headdim", "dstate"])?;
        extents("state_scale", &state_scale, ["slots", "heads", "headdim"])?;
        // SAFETY: the op takes the layer only to read it.
        let (state, scales) = unsafe { (as_mut(state)?, as_mut(state_scale)?) };
        let mut slots = Slots::new(state, Some(scales), -1)?;
        let layer = slots.layer()?;
        let op = DequantizeStates::new(layer.layer(), state_indices, out);
        launch(op.has_initial_states(has_initial).plan(call.stream()))
    }
}
