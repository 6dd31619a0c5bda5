//! What prefill and decode share: the recurrence's options, and the checks of its arguments.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::ssd::Problem;
use ferromamba_kernels::recurrence::Sizes;

use super::Inputs;
use crate::cache::Layer;
use crate::recurrence::packing::Rows;
use crate::recurrence::target::{Factors, Target};
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, FLOATS, Planner};
use crate::{DType, Error, Result, Tier, View};

/// One layer's recurrence over some rows.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub inputs: Inputs<'a>,
    pub target: Target<'a>,
    pub out: View<'a>,
    pub d: Option<View<'a>>,
    pub z: Option<View<'a>>,
    pub dt_bias: Option<View<'a>>,
    pub dt_softplus: Option<bool>,
    pub dt_limit: [f32; 2],
    pub tier: Option<Tier>,
}

/// The builder methods of an op that has a `call`.
macro_rules! call_options {
    ($a:lifetime) => {
        /// Adds the skip term. `d` is `[heads]` or `[heads, headdim]`, of any float type.
        pub fn d(mut self, d: View<$a>) -> Self {
            self.call.d = Some(d);
            self
        }

        /// Gates the outputs. `z` has the shape and type of `x`.
        pub fn z(mut self, z: View<$a>) -> Self {
            self.call.z = Some(z);
            self
        }

        /// Adds `[heads]` of any float type to `dt`.
        pub fn dt_bias(mut self, dt_bias: View<$a>) -> Self {
            self.call.dt_bias = Some(dt_bias);
            self
        }

        /// Whether the step size goes through softplus, as it does in every Mamba2 model. It must
        /// be given.
        pub fn dt_softplus(mut self, dt_softplus: bool) -> Self {
            self.call.dt_softplus = Some(dt_softplus);
            self
        }

        /// Clamps the step size, with or without softplus. The default is 0 to infinity.
        pub fn dt_limit(mut self, min: f32, max: f32) -> Self {
            self.call.dt_limit = [min, max];
            self
        }

        /// Uses this kernel or fails, instead of choosing.
        pub fn tier(mut self, tier: $crate::Tier) -> Self {
            self.call.tier = Some(tier);
            self
        }
    };
}

pub(super) use call_options;

impl<'a> Call<'a> {
    pub fn new(inputs: Inputs<'a>, rows: Rows<'a>, layer: Layer<'a>, out: View<'a>) -> Self {
        Self {
            inputs,
            target: Target {
                factors: Factors { x: ("x", inputs.x), b: ("b", inputs.b) },
                rows,
                layer,
            },
            out,
            d: None,
            z: None,
            dt_bias: None,
            dt_softplus: None,
            dt_limit: [0.0, f32::INFINITY],
            tier: None,
        }
    }

    /// `room` is the most tokens that a row of decode may be given.
    pub fn bind(&self, planner: &mut Planner<'a>, room: usize) -> Result<Problem> {
        let recurrence = self.target.layer.config().recurrence;
        require!(!recurrence.is_delta(), "layer", recurrence, "hold Mamba2's states");
        let sizes @ Sizes { heads, headdim, dstate, .. } = self.target.sizes()?;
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
        let (packing, pool) = self.target.bind(planner, room)?;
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
            packing,
            pool,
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
        Some(d) if d.shape().len() == 1 => Ok(planner.array("d", d, [heads], FLOATS)?.repeated()),
        d => planner.optional("d", d, [heads, headdim], FLOATS),
    }
}
