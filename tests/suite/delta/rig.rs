//! A text of random tokens, and a cache to run parts of it through.

use std::ops::Range;

use ferromamba::cache::{CacheConfig, Recurrence, StateCache};
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::{Model, running_totals};
use ferromamba::harness::states::Stored;
use ferromamba::harness::{HostTensor, Random};
use ferromamba::ssd::{Accept, Batch, Materialize};
use ferromamba::{DType, Stream, Tier};

use crate::support::{stream, vector};

/// Two blocks to a head, the second ragged, and keys that are neither a warp's nor a value's length.
pub const MODEL: Model = Model::new(4, 40, 36, 2);
pub const TUNED: Model = Model::new(2, 128, 128, 1);
pub const SLOTS: usize = 6;

/// It forces the tuned kernels if they take the model.
pub fn random(rule: Recurrence, model: Model, tokens: usize) -> Case {
    let tier = if [model.headdim, model.dstate] == [128; 2] { Tier::Tuned } else { Tier::General };
    Case { tier: Some(tier), ..Case::random(rule, model, tokens, 0) }
}

/// A case for each form of gate.
pub fn gates(model: Model, tokens: usize) -> [Case; 3] {
    let [gdn, kda] = [Recurrence::Gdn, Recurrence::Kda].map(|rule| random(rule, model, tokens));
    // A bounded gate is flat unless its bias is small.
    let dt_bias = Random::new(2).normal(DType::F32, &kda.dt_bias.shape, -0.5, 0.3);
    [Case { beta_scale: 2.0, ..gdn }, kda.clone(), Case { lower_bound: Some(-5.0), dt_bias, ..kda }]
}

/// Those for each tier.
pub fn cases(tokens: usize) -> Vec<Case> {
    [MODEL, TUNED].into_iter().flat_map(|model| gates(model, tokens)).collect()
}

/// Holds outputs or a state to the general prefill's, whose bits every general kernel must have.
#[track_caller]
pub fn assert_agrees(case: &Case, found: &HostTensor, expected: &HostTensor) {
    match case.tier {
        Some(Tier::General) => assert_eq!(found, expected),
        _ => assert_near(found, expected),
    }
}

pub struct Rig {
    pub stream: Stream,
    pub cache: StateCache<'static>,
    /// What the slots held at first.
    pub before: Stored,
    /// The last prefill's.
    pub kernel: String,
}

impl Rig {
    /// Its slots have random states.
    pub fn new(config: &CacheConfig) -> Self {
        let shape = [&[config.slots][..], &config.state_shape].concat();
        Self::holding(config, &Random::new(1).normal(DType::F32, &shape, 0.0, 0.5))
    }

    pub fn holding(config: &CacheConfig, states: &HostTensor) -> Self {
        Self::on(stream(), config, states)
    }

    pub fn on(stream: Stream, config: &CacheConfig, states: &HostTensor) -> Self {
        let before = Stored::round(states, config.dtype);
        let mut cache = StateCache::new(&stream, config).unwrap();
        before.write_to(&stream, cache.layer_mut(0).unwrap()).unwrap();
        Self { stream, cache, before, kernel: String::new() }
    }

    pub fn pool(&self) -> Stored {
        Stored::download(&self.stream, self.cache.layer(0).unwrap()).unwrap()
    }

    /// Continues from each slot by that many of the case's tokens.
    pub fn prefill(&mut self, case: &Case, rows: &[(i32, usize)]) -> HostTensor {
        let (stream, (slots, lengths)) =
            (&self.stream, rows.iter().copied().unzip::<_, _, Vec<_>, Vec<_>>());
        let (slots, cu_seqlens) =
            (vector(stream, &slots), vector(stream, &running_totals(lengths)));
        let flags = HostTensor::vector(&vec![1u8; rows.len()]).upload(stream).unwrap();
        let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: slots.view() };
        let mut operands = case.upload(stream).unwrap();
        let op = operands.prefill(batch, self.cache.layer_mut(0).unwrap()).unwrap();
        let plan = op.has_initial_states(flags.view()).plan(stream).unwrap();
        self.kernel = plan.kernels().last().unwrap().into();
        plan.launch().unwrap();
        operands.out(stream).unwrap()
    }

    /// A plain step from slot 0.
    pub fn decode(&mut self, step: &Case) -> HostTensor {
        let (slot, mut operands) = (vector(&self.stream, &[0]), step.upload(&self.stream).unwrap());
        let op = operands.decode(slot.view(), self.cache.layer_mut(0).unwrap()).unwrap();
        op.tokens(step.tokens()).plan(&self.stream).unwrap().launch().unwrap();
        operands.out(&self.stream).unwrap()
    }

    pub fn launch_replay(&mut self, slot: usize, step: &Case) -> HostTensor {
        let (slot, mut operands) =
            (vector(&self.stream, &[slot as i32]), step.upload(&self.stream).unwrap());
        let op = operands.replay(slot.view(), self.cache.layer_mut(0).unwrap()).unwrap();
        op.tokens(step.tokens()).plan(&self.stream).unwrap().launch().unwrap();
        operands.out(&self.stream).unwrap()
    }

    /// Runs a step, and gives the outputs that it keeps.
    pub fn replay(&mut self, slot: usize, step: &Case, kept: usize) -> HostTensor {
        let out = self.launch_replay(slot, step);
        let [slot, count] = [slot, kept].map(|value| vector(&self.stream, &[value as i32]));
        let op = Accept::new(&mut self.cache, slot.view(), count.view());
        op.plan(&self.stream).unwrap().launch().unwrap();
        out.rows(0..kept)
    }

    pub fn materialize(&mut self, slot: usize) -> Stored {
        let index = vector(&self.stream, &[slot as i32]);
        Materialize::delta(&mut self.cache, index.view())
            .plan(&self.stream)
            .unwrap()
            .launch()
            .unwrap();
        self.pool().slot(slot)
    }

    /// Holds some outputs, and the state in `destination`, to the reference from what `source` first held.
    #[track_caller]
    pub fn assert_right(
        &self,
        case: &Case,
        out: &HostTensor,
        tokens: Range<usize>,
        [source, destination]: [usize; 2],
    ) {
        let (expected, state) = case.reference(tokens.clone(), &self.before.slot(source).values());
        assert_near(&out.rows(tokens), &expected);
        self.pool().slot(destination).verify(&state, self.cache.config()).unwrap();
    }
}

#[track_caller]
pub fn assert_near(out: &HostTensor, expected: &HostTensor) {
    Comparison::by_head("token", out, expected).check("out", Bound::DELTA, None).unwrap();
}

/// Runs a whole case from a random state, and holds it to the reference.
#[track_caller]
pub fn assert_prefill_right(case: &Case) {
    let mut rig = Rig::new(&case.cache_config(1));
    let out = rig.prefill(case, &[(0, case.tokens())]);
    rig.assert_right(case, &out, 0..case.tokens(), [0, 0]);
}

pub fn is_zero(tensor: &HostTensor) -> bool {
    tensor.bytes.iter().all(|&byte| byte == 0)
}
