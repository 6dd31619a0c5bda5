//! What prefill and decode share: the rule's options, and the checks of its arguments.

use ferromamba_kernels::ops::delta::Problem;
use ferromamba_kernels::recurrence::Sizes;

use super::Inputs;
use crate::cache::{Layer, Recurrence};
use crate::recurrence::packing::Rows;
use crate::recurrence::target::{Factors, Target};
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, FLOATS, Planner};
use crate::{DType, Result, Tier, View};

/// One layer's rule over some rows.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    inputs: Inputs<'a>,
    out: View<'a>,
    pub target: Target<'a>,
    pub scale: Option<f32>,
    pub beta_scale: f32,
    /// Whether one was given, and what.
    pub lower_bound: Option<Option<f32>>,
    pub tier: Option<Tier>,
}

/// The builder methods of an op that has a `call`.
macro_rules! call_options {
    () => {
        /// With a bound, which is negative, the gate is another function:
        /// `g = bound sigmoid(exp(a_log) (gate + dt_bias))`. KDA's models have both, so there it must be given.
        pub fn lower_bound(mut self, bound: Option<f32>) -> Self {
            self.call.lower_bound = Some(bound);
            self
        }

        /// Multiplies `sigmoid(beta)`: by 2 in a model that allows negative eigenvalues.
        pub fn beta_scale(mut self, beta_scale: f32) -> Self {
            self.call.beta_scale = beta_scale;
            self
        }

        /// Multiplies the queries by this, instead of `1 / sqrt(key_dim)`.
        pub fn scale(mut self, scale: f32) -> Self {
            self.call.scale = Some(scale);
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
        let target =
            Target { factors: Factors { x: ("v", inputs.v), b: ("k", inputs.k) }, rows, layer };
        Self { inputs, out, target, scale: None, beta_scale: 1.0, lower_bound: None, tier: None }
    }

    /// The bound as a kernel takes it.
    fn lower_bound(&self, recurrence: Recurrence) -> Result<f32> {
        require!(
            self.lower_bound.is_some() || recurrence != Recurrence::Kda,
            "lower_bound",
            format_args!("nothing"),
            "be given for KDA: the model's `gate_lower_bound`, or `None` if it has none"
        );
        let bound = self.lower_bound.flatten();
        let is_valid = bound.is_none_or(|bound| bound < 0.0 && bound.is_normal());
        require!(is_valid, "lower_bound", bound, "be finite and negative");
        Ok(bound.unwrap_or(0.0))
    }

    /// `room` is the most tokens that a row of decode may be given.
    pub fn bind(&self, planner: &mut Planner<'a>, room: usize) -> Result<Problem> {
        let recurrence = self.target.layer.config().recurrence;
        require!(recurrence.is_delta(), "layer", recurrence, "hold the states of GDN or KDA");
        let sizes @ Sizes { heads, headdim, dstate, .. } = self.target.sizes()?;
        let (scale, beta_scale) =
            (self.scale.unwrap_or((dstate as f32).sqrt().recip()), self.beta_scale);
        require!(scale.is_finite(), "scale", scale, "be finite");
        require!((0.0..=2.0).contains(&beta_scale), "beta_scale", beta_scale, "be in 0..=2");

        let (packing, pool) = self.target.bind(planner, room)?;
        let (Inputs { q, k, v, gate, beta, a_log, dt_bias }, tokens) =
            (self.inputs, packing.tokens);
        let (gate, dt_bias) = match recurrence {
            Recurrence::Kda => (
                planner.array("gate", gate, [tokens, heads, dstate], FLOATS)?,
                planner.array("dt_bias", dt_bias, [heads, dstate], FLOATS)?,
            ),
            _ => (
                planner.array("gate", gate, [tokens, heads], FLOATS)?.repeated(),
                planner.array("dt_bias", dt_bias, [heads], FLOATS)?.repeated(),
            ),
        };
        let (by_head, by_group) =
            ([tokens, heads, headdim], [tokens, heads / sizes.heads_per_group, dstate]);
        Ok(Problem {
            v: planner.array("v", v, by_head, ACTIVATIONS)?,
            q: planner.array("q", q, by_group, &[v.dtype()])?,
            k: planner.array("k", k, by_group, &[v.dtype()])?,
            out: planner.array("out", self.out, by_head, &[v.dtype(), DType::F32])?,
            gate,
            beta: planner.array("beta", beta, [tokens, heads], FLOATS)?,
            a_log: planner.array("a_log", a_log, [heads], FLOATS)?,
            dt_bias,
            packing,
            pool,
            sizes,
            recurrence,
            scale,
            beta_scale,
            lower_bound: self.lower_bound(recurrence)?,
        })
    }
}
