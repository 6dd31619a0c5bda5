//! The delta rule's tokens described on the host, to run on a device and to check.

mod files;
mod on_device;
mod reference;

use std::ops::Range;

pub use files::{
    check_decode_file, check_prefill_file, check_recover_file, check_replay_file, check_verify_file,
};
pub use on_device::Operands;

use super::ssd::Model;
use super::{HostTensor, Random};
use crate::DType::{BF16, F32};
use crate::cache::{CacheConfig, Recurrence};
use crate::{DType, Tier};

/// Some tokens and the rule that they go through. The names are those of [`crate::delta::Prefill`].
#[derive(Clone, Debug)]
pub struct Case {
    pub q: HostTensor,
    pub k: HostTensor,
    pub v: HostTensor,
    pub gate: HostTensor,
    pub beta: HostTensor,
    pub a_log: HostTensor,
    pub dt_bias: HostTensor,
    pub recurrence: Recurrence,
    pub lower_bound: Option<f32>,
    pub beta_scale: f32,
    pub scale: Option<f32>,
    pub tier: Option<Tier>,
}

impl Case {
    /// Tokens with the decay rates that these models start training with.
    pub fn random(recurrence: Recurrence, model: Model, tokens: usize, seed: u64) -> Self {
        let (Model { heads, headdim, dstate, groups }, mut random) = (model, Random::new(seed));
        let gates = &[heads, dstate][..if recurrence == Recurrence::Kda { 2 } else { 1 }];
        Self {
            q: random.normal(BF16, &[tokens, groups, dstate], 0.0, 1.0),
            k: random.normal(BF16, &[tokens, groups, dstate], 0.0, 1.0),
            v: random.normal(BF16, &[tokens, heads, headdim], 0.0, 1.0),
            gate: random.normal(BF16, &[&[tokens], gates].concat(), 0.0, 0.5),
            beta: random.normal(BF16, &[tokens, heads], 0.0, 1.0),
            a_log: random.uniform(F32, &[heads], |u| (1.0 + 15.0 * u).ln()),
            dt_bias: random.uniform(F32, gates, |u| (1e-3 * 100f32.powf(u)).exp_m1().ln()),
            recurrence,
            lower_bound: None,
            beta_scale: 1.0,
            scale: None,
            tier: None,
        }
    }

    pub fn model(&self) -> Model {
        Model::new(self.v.shape[1], self.v.shape[2], self.k.shape[2], self.k.shape[1])
    }

    pub fn tokens(&self) -> usize {
        self.v.shape[0]
    }

    /// The same with only some of its tokens.
    pub fn with_tokens(&self, tokens: Range<usize>) -> Self {
        let [q, k, v, gate, beta] =
            [&self.q, &self.k, &self.v, &self.gate, &self.beta].map(|all| all.rows(tokens.clone()));
        let (a_log, dt_bias) = (self.a_log.clone(), self.dt_bias.clone());
        Self { q, k, v, gate, beta, a_log, dt_bias, ..*self }
    }

    /// The same with activations of another type.
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.k.dtype {
            return self;
        }
        let [q, k, v, gate, beta] =
            [&self.q, &self.k, &self.v, &self.gate, &self.beta].map(|all| all.cast(dtype));
        Self { q, k, v, gate, beta, ..self }
    }

    /// The same with only one head.
    pub fn with_head(&self, head: usize) -> Self {
        let Model { heads, groups, .. } = self.model();
        let [q, k] = [&self.q, &self.k].map(|all| all.column(head / (heads / groups)));
        let [v, gate, beta] = [&self.v, &self.gate, &self.beta].map(|all| all.column(head));
        let [a_log, dt_bias] = [&self.a_log, &self.dt_bias].map(|all| all.rows(head..head + 1));
        Self { q, k, v, gate, beta, a_log, dt_bias, ..*self }
    }

    /// A cache of one layer for it.
    pub fn cache_config(&self, slots: usize) -> CacheConfig {
        let Model { heads, headdim, dstate, .. } = self.model();
        CacheConfig::new(1, slots, [heads, headdim, dstate]).recurrence(self.recurrence)
    }
}
