//! The causal depthwise convolution that comes before the recurrence:
//!
//! ```text
//! out[t] = silu(bias + Σ_j weight[j] x[t - width + 1 + j])
//! ```
//!
//! Inputs from before the call are in the slot's [conv state](crate::cache::ConvConfig). Padding
//! and bad rows are treated as in [`ssd`](crate::ssd).

use ferromamba_kernels::abi::Marked;
use ferromamba_kernels::entry::{CONV_GENERAL, CONV_PREFILL, CONV_STEP, CONV_UPDATE, Kernel};
use ferromamba_kernels::ops::conv::{Params, States, TUNED_LANE, TUNED_WIDTH, WARPS, step};
use ferromamba_kernels::recurrence::MAX_TOKENS;

use crate::cache::{Cursors, Layer, LayerMut, Part, needs_aligned_parts};
use crate::recurrence::Batch;
use crate::recurrence::packing::{Rows, decode_options, note_marks, prefill_options};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{
    FLOATS, INDICES, Planner, Verdict, decline_unless, extents, first_on, grid, needs_aligned_rows,
};
use crate::{Device, Error, Plan, Result, Stream, Tier, View, ViewMut};

/// The convolution's parameters. Both are fastest when dense, and of the inputs' type.
#[derive(Clone, Copy, Debug)]
pub struct Filter<'a> {
    /// `[channels, width]`, any float type. The last tap meets the current token.
    pub weight: View<'a>,
    /// `[channels]`, any float type.
    pub bias: Option<View<'a>>,
    /// Whether the sum goes through SiLU, as it does in every Mamba2 model.
    pub silu: bool,
}

/// The convolution over packed sequences. Each starts from zeros or from its slot, and its last
/// `width - 1` inputs are stored there.
#[derive(Debug)]
#[must_use]
pub struct ConvPrefill<'a>(Call<'a>);

/// The convolution for 1 to 16 tokens of each row, from its slot.
#[derive(Debug)]
#[must_use]
pub struct ConvUpdate<'a>(Call<'a>);

#[derive(Debug)]
struct Call<'a> {
    x: View<'a>,
    filter: Filter<'a>,
    rows: Rows<'a>,
    layer: Layer<'a>,
    out: View<'a>,
    speculative: bool,
    accepted: Option<View<'a>>,
    tier: Option<Tier>,
}

impl<'a> ConvPrefill<'a> {
    /// Describes the call. `x` and `out` are `[tokens, channels]`, of the conv state's type.
    pub fn new(
        x: View<'a>,
        filter: Filter<'a>,
        batch: Batch<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self(Call::new(x, filter, Rows::prefill(batch), layer, out))
    }

    prefill_options!('a, 0 . rows);

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self(Call { tier: Some(tier), ..self.0 })
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        self.0.plan(stream)
    }
}

impl<'a> ConvUpdate<'a> {
    /// Describes the call, with one token for each row. `x` and `out` are `[tokens, channels]`, of
    /// the conv state's type, and `state_indices` is `[batch]`, i32, u32 or i64.
    pub fn new(
        x: View<'a>,
        filter: Filter<'a>,
        state_indices: View<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self(Call::new(x, filter, Rows::decode(state_indices), layer, out))
    }

    decode_options!('a, 0 . rows);

    /// Leaves the history as it is, and stores the inputs after it as *pending*.
    /// [`Accept`](crate::ssd::Accept) and [`Commit`](crate::ssd::Commit) move the accepted ones in.
    pub fn speculative(self, speculative: bool) -> Self {
        Self(Call { speculative, ..self.0 })
    }

    /// `[batch]`, i32, u32 or i64: first moves this many of the last step's pending inputs into the
    /// history. It is for speculating with neither of those ops. If the state
    /// [drops its oldest input](crate::cache::ConvConfig::drops_oldest), the least count is 1, as after a prefill.
    pub fn accepted(self, counts: View<'a>) -> Self {
        Self(Call { accepted: Some(counts), ..self.0 })
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self(Call { tier: Some(tier), ..self.0 })
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        self.0.plan(stream)
    }
}

impl<'a> Call<'a> {
    fn new(
        x: View<'a>,
        filter: Filter<'a>,
        rows: Rows<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self {
            x,
            filter,
            rows,
            layer: layer.0,
            out: out.into_view(),
            speculative: false,
            accepted: None,
            tier: None,
        }
    }

    fn bind(&self, planner: &mut Planner<'a>) -> Result<Params> {
        let (Some(states), Some(config)) = (self.layer.bind_conv(), &self.layer.config().conv)
        else {
            return Err(Error::invalid("layer", "have a conv state", format_args!("none")));
        };
        let has_room = config.max_tokens > 0 || !self.speculative && self.accepted.is_none();
        require!(has_room, "layer", config, "have room in its conv state to speculate");
        let ring = &self.layer.config().replay;
        require!(
            self.accepted.is_none()
                || ring.as_ref().is_none_or(|ring| ring.cursors != Cursors::Own),
            "accepted",
            ring,
            "go with no ring that has its own cursors, since `Accept` moves a ring's conv state"
        );
        require!(
            !self.speculative || !config.drops_oldest || self.accepted.is_some(),
            "accepted",
            format_args!("none"),
            "be given, since the conv state drops its oldest input"
        );
        let [tokens, _] = extents("x", &self.x, ["tokens", "channels"])?;
        let room = if self.speculative { config.max_tokens } else { MAX_TOKENS as usize };
        let (packing, shape) =
            (self.rows.bind(planner, ("x", tokens), room)?, [tokens, states.channels]);
        Ok(Params {
            x: planner.array("x", self.x, shape, &[config.dtype])?,
            out: planner.array("out", self.out, shape, &[config.dtype])?,
            weight: planner.array(
                "weight",
                self.filter.weight,
                [states.channels, states.width],
                FLOATS,
            )?,
            bias: planner.optional("bias", self.filter.bias, [states.channels], FLOATS)?,
            accepted: planner.optional("accepted", self.accepted, [packing.batch], INDICES)?,
            packing,
            pool: self.layer.bind(planner)?,
            states,
            silu: self.filter.silu,
            speculative: self.speculative,
        })
    }

    fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let params = self.bind(&mut planner)?;
        let blocks = |lane: u32| {
            let bands = params.states.channels.div_ceil(32 * lane);
            Ok(grid("x", &[params.rows() + params.tiles(), bands])?.div_ceil(WARPS))
        };
        let launch = match planner.choose(self.tier, || tuned(stream.device(), &params))? {
            Some(kernel) => Launch::new(kernel, blocks(TUNED_LANE)?, params).early(),
            None => Launch::new(&CONV_GENERAL, blocks(1)?, params),
        };
        let marks = note_marks(&params.packing, params.pool, Marked::Conv)?;
        // SAFETY: `bind` checked every array, and the tuned kernel has accepted the call. `out` and
        // the layer, which are all that is written, are borrowed mutably.
        Ok(unsafe { planner.finish(marks.into_iter().chain([launch]).collect()) })
    }
}

fn tuned(device: &Device, params: &Params) -> Verdict<&'static Kernel<Params>> {
    let States { channels, width, .. } = params.states;
    decline_unless!(width <= TUNED_WIDTH, "it takes at most {TUNED_WIDTH} taps, not {width}");
    decline_unless!(
        channels.is_multiple_of(TUNED_LANE),
        "it takes a multiple of {TUNED_LANE} channels, not {channels}"
    );
    decline_unless!(
        params.states.is_whole_lanes(),
        "it takes a conv state that is dense in its channels"
    );
    needs_aligned_parts(&params.pool.pages, &[Part::Conv])?;
    let family = match params.packing.max_tokens {
        0 => CONV_PREFILL,
        _ if step::takes(params) => CONV_STEP,
        _ => CONV_UPDATE,
    };
    let reaches = |bytes: u32| {
        needs_aligned_rows("x", &params.x, bytes.into()).and(needs_aligned_rows(
            "out",
            &params.out,
            bytes.into(),
        ))
    };
    family.iter().map(|(row, _)| row.row_bytes).min().map_or(Ok(()), reaches)?;
    first_on(
        device,
        family.iter().filter(|(row, _)| reaches(row.row_bytes).is_ok()).map(|&(_, kernel)| kernel),
    )
}
