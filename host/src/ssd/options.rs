//! What prefill and decode share: the recurrence's options, and the checks of its arguments.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::ssd::Problem;
use ferromamba_kernels::recurrence::Sizes;

use super::Inputs;
use crate::cache::{Layer, ReplayConfig};
use crate::recurrence::packing::Rows;
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, FLOATS, Planner, extents};
use crate::{DType, Error, Result, Tier, View};

/// One layer's recurrence over some rows.
#[derive(Clone, Copy, Debug)]
pub struct Recurrence<'a> {
    pub inputs: Inputs<'a>,
    pub rows: Rows<'a>,
    pub layer: Layer<'a>,
    pub out: View<'a>,
    pub d: Option<View<'a>>,
    pub z: Option<View<'a>>,
    pub dt_bias: Option<View<'a>>,
    pub dt_softplus: Option<bool>,
    pub dt_limit: [f32; 2],
    pub tier: Option<Tier>,
}

/// The builder methods of an op that has a `recurrence`.
macro_rules! recurrence_options {
    ($a:lifetime) => {
        /// Adds the skip term. `d` is `[heads]` or `[heads, headdim]`, of any float type.
        pub fn d(mut self, d: View<$a>) -> Self {
            self.recurrence.d = Some(d);
            self
        }

        /// Gates the outputs. `z` has the shape and type of `x`.
        pub fn z(mut self, z: View<$a>) -> Self {
            self.recurrence.z = Some(z);
            self
        }

        /// Adds `[heads]` of any float type to `dt`.
        pub fn dt_bias(mut self, dt_bias: View<$a>) -> Self {
            self.recurrence.dt_bias = Some(dt_bias);
            self
        }

        /// Whether the step size goes through softplus, as it does in every Mamba2 model. It must
        /// be given.
        pub fn dt_softplus(mut self, dt_softplus: bool) -> Self {
            self.recurrence.dt_softplus = Some(dt_softplus);
            self
        }

        /// Clamps the step size, with or without softplus. The default is 0 to infinity.
        pub fn dt_limit(mut self, min: f32, max: f32) -> Self {
            self.recurrence.dt_limit = [min, max];
            self
        }

        /// Uses this kernel or fails, instead of choosing.
        pub fn tier(mut self, tier: $crate::Tier) -> Self {
            self.recurrence.tier = Some(tier);
            self
        }
    };
}

pub(super) use recurrence_options;

impl<'a> Recurrence<'a> {
    pub fn new(inputs: Inputs<'a>, rows: Rows<'a>, layer: Layer<'a>, out: View<'a>) -> Self {
        Self {
            inputs,
            rows,
            layer,
            out,
            d: None,
            z: None,
            dt_bias: None,
            dt_softplus: None,
            dt_limit: [0.0, f32::INFINITY],
            tier: None,
        }
    }

    fn sizes(&self) -> Result<Sizes> {
        let [_, heads, headdim] = extents("x", &self.inputs.x, ["tokens", "heads", "headdim"])?;
        let [_, groups, dstate] = extents("b", &self.inputs.b, ["tokens", "groups", "dstate"])?;
        let (state, cached) = ([heads, headdim, dstate], self.layer.state_shape());
        require!(
            cached == state,
            "layer",
            cached,
            "hold states of {state:?}, to match `x` and `b`"
        );
        let divides = groups > 0 && heads.is_multiple_of(groups);
        require!(divides, "b", groups, "have a number of groups that divides the {heads} heads");
        if let Some(ring) = &self.layer.config().replay {
            self.check_entries("the cache's ring", ring)?;
        }
        Ok(Sizes { heads, heads_per_group: heads / groups, headdim, dstate })
    }

    /// Checks that the tokens are like the entries of a ring or of records. The shapes must be valid.
    pub fn check_entries(&self, holder: &str, entries: &ReplayConfig) -> Result<()> {
        let (dtype, groups) = (self.inputs.x.dtype(), self.inputs.b.shape()[1]);
        require!(
            dtype == entries.dtype,
            "x",
            dtype,
            "have the type of {holder}, {:?}",
            entries.dtype
        );
        require!(
            groups == entries.groups,
            "b",
            groups,
            "have the {} groups of {holder}",
            entries.groups
        );
        Ok(())
    }

    /// `room` is the most tokens that a row of decode may be given.
    pub fn bind(&self, planner: &mut Planner<'a>, room: usize) -> Result<Problem> {
        let sizes @ Sizes { heads, headdim, dstate, .. } = self.sizes()?;
        let tokens = self.inputs.x.shape()[0] as u32;
        let [min, max] = self.dt_limit;
        require!(
            min <= max,
            "dt_limit",
            self.dt_limit,
            "be a minimum and a maximum, in that order"
        );

        let Inputs { x, dt, a, b, c } = self.inputs;
        let by_head = [tokens, heads, headdim];
        let by_group = [tokens, heads / sizes.heads_per_group, dstate];
        let like_x = &[x.dtype()];
        Ok(Problem {
            x: planner.array("x", x, by_head, ACTIVATIONS)?,
            z: planner.optional("z", self.z, by_head, like_x)?,
            out: planner.array("out", self.out, by_head, &[x.dtype(), DType::F32])?,
            b: planner.array("b", b, by_group, like_x)?,
            c: planner.array("c", c, by_group, like_x)?,
            dt: planner.array("dt", dt, [tokens, heads], FLOATS)?,
            a: planner.array("a", a, [heads], FLOATS)?,
            dt_bias: planner.optional("dt_bias", self.dt_bias, [heads], FLOATS)?,
            d: bind_skip(planner, self.d, heads, headdim)?,
            packing: self.rows.bind(planner, tokens, room)?,
            pool: self.layer.bind(planner)?,
            sizes,
            dt_limit: self.dt_limit,
            softplus: self.dt_softplus.ok_or_else(|| {
                Error::invalid(
                    "dt_softplus",
                    "be given: true for every Mamba2 model",
                    format_args!("none"),
                )
            })?,
        })
    }
}

/// D as `[heads, headdim]`: one value a head is repeated by a stride of 0.
fn bind_skip<'a>(
    planner: &mut Planner<'a>,
    d: Option<View<'a>>,
    heads: u32,
    headdim: u32,
) -> Result<Array<2>> {
    match d {
        Some(d) if d.shape().len() == 1 => {
            let Array { address, stride_bytes: [stride], dtype } =
                planner.array("d", d, [heads], FLOATS)?;
            Ok(Array { address, stride_bytes: [stride, 0], dtype })
        }
        d => planner.optional("d", d, [heads, headdim], FLOATS),
    }
}
