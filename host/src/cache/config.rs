//! The shape of a cache.

use ferromamba_kernels::abi::Header;

use super::{ConvConfig, Cursors, Part, Recurrence, ReplayConfig, not_dense};
use crate::runtime::error::require;
use crate::runtime::plan::{CODED, MAX_COUNT, STATES};
use crate::runtime::tensor::Layout;
use crate::{DType, Result, ViewMut};

/// Slots start on multiples of this, unless the stride is given.
const SLOT_ALIGN_BYTES: usize = 256;
/// More slots than any device has memory for, at the size of a real model's.
const MAX_SLOTS: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 16;

/// Every part, in the order of their discriminants.
pub(super) const PARTS: [Part; 8] = [
    Part::Header,
    Part::RingSteps,
    Part::RingX,
    Part::RingB,
    Part::Scales,
    Part::Conv,
    Part::State,
    Part::RoundingCounter,
];

/// What a [`StateCache`](super::StateCache) holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheConfig {
    /// How many layers have a state in each slot, up to 65,536.
    pub layers: usize,
    /// How many slots there are, the null slot included, up to 16,777,216.
    pub slots: usize,
    /// One state: `[heads, headdim, dstate]`.
    pub state_shape: [usize; 3],
    /// Whose states they are. An op takes only its own.
    pub recurrence: Recurrence,
    /// How states are stored.
    pub dtype: DType,
    /// The distance between a layer's slots, if it is not left to the cache.
    pub slot_stride_bytes: Option<usize>,
    /// A slot that is never handed out, and whose index means padding.
    pub null_slot: Option<usize>,
    /// The seed of stochastic rounding, if that is on.
    pub stochastic_rounding: Option<u64>,
    /// Each slot's ring, if it has one.
    pub replay: Option<ReplayConfig>,
    /// Each slot's conv state, if it has one.
    pub conv: Option<ConvConfig>,
    /// The name of the model whose states it holds, if it has been given one.
    pub model: Option<String>,
}

impl CacheConfig {
    /// A cache of f32 Mamba2 states of `[heads, headdim, dstate]`, with no null slot.
    pub fn new(layers: usize, slots: usize, state_shape: [usize; 3]) -> Self {
        Self {
            layers,
            slots,
            state_shape,
            recurrence: Recurrence::Mamba2,
            dtype: DType::F32,
            slot_stride_bytes: None,
            null_slot: None,
            stochastic_rounding: None,
            replay: None,
            conv: None,
            model: None,
        }
    }

    /// Holds another recurrence's states. A [delta rule](crate::delta)'s are `[heads, value_dim, key_dim]`.
    pub fn recurrence(self, recurrence: Recurrence) -> Self {
        Self { recurrence, ..self }
    }

    /// Stores states as f32, bf16 or f16, or as INT8 or e4m3 with a scale for each row of `dstate`.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Sets the distance between a layer's slots.
    pub fn slot_stride_bytes(self, bytes: usize) -> Self {
        Self { slot_stride_bytes: Some(bytes), ..self }
    }

    /// Reserves a slot whose index means padding. vLLM's is 0.
    pub fn null_slot(self, index: usize) -> Self {
        Self { null_slot: Some(index), ..self }
    }

    /// Makes decode, materialize and commit round f16, INT8 and e4m3 states up or down at random,
    /// without bias. Prefill and the copying ops still round to nearest.
    pub fn stochastic_rounding(self, seed: u64) -> Self {
        Self { stochastic_rounding: Some(seed), ..self }
    }

    /// Gives each slot a ring, for ReplaySSM.
    pub fn replay(self, replay: ReplayConfig) -> Self {
        Self { replay: Some(replay), ..self }
    }

    /// Gives each slot a conv state.
    pub fn conv(self, conv: ConvConfig) -> Self {
        Self { conv: Some(conv), ..self }
    }

    /// Names the model, so that slots exported under another name are refused.
    pub fn model(self, name: impl Into<String>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// The parts that each layer has, with their types and shapes: what [`LayerMut::over`](super::LayerMut::over) takes.
    pub fn parts(&self) -> Result<Vec<(Part, DType, Vec<usize>)>> {
        self.check()?;
        let describe = |part| self.shape_of(part).map(|(dtype, shape)| (part, dtype, shape));
        Ok(PARTS.into_iter().filter_map(describe).collect())
    }

    pub(super) fn shape_of(&self, part: Part) -> Option<(DType, Vec<usize>)> {
        let (slots, [heads, headdim, dstate], ring) =
            (self.slots, self.state_shape, self.replay.as_ref());
        match part {
            Part::Header => (self.cursors() == Cursors::Own)
                .then(|| (DType::I64, vec![slots, size_of::<Header>() / 8])),
            Part::RingSteps => ring.map(|ring| match self.recurrence {
                Recurrence::Kda => (DType::F32, vec![slots, heads, ring.rows(), dstate]),
                _ => (DType::F32, vec![slots, heads, ring.rows()]),
            }),
            Part::RingX => ring.map(|ring| {
                let dtype = if self.recurrence.is_delta() { DType::F32 } else { ring.dtype };
                (dtype, vec![slots, heads, ring.rows(), headdim])
            }),
            Part::RingB => {
                ring.map(|ring| (ring.dtype, vec![slots, ring.groups, ring.rows(), dstate]))
            }
            Part::Scales => {
                CODED.contains(&self.dtype).then(|| (DType::F32, vec![slots, heads, headdim]))
            }
            Part::Conv => self
                .conv
                .as_ref()
                .map(|conv| (conv.dtype, vec![slots, conv.columns(), conv.channels])),
            Part::State => Some((self.dtype, vec![slots, heads, headdim, dstate])),
            _ => self.stochastic_rounding.map(|_| (DType::I64, vec![1])),
        }
    }

    pub(crate) fn cursors(&self) -> Cursors {
        self.replay.as_ref().map_or(Cursors::Own, |ring| ring.cursors)
    }

    pub(super) fn state_bytes(&self) -> usize {
        self.state_shape.iter().product::<usize>() * self.dtype.size_bytes()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { layers, slots, state_shape, dtype, null_slot, .. } = *self;
        let counts = 1..=MAX_COUNT;
        require!((1..=MAX_LAYERS).contains(&layers), "layers", layers, "be in 1..={MAX_LAYERS}");
        require!((1..=MAX_SLOTS).contains(&slots), "slots", slots, "be in 1..={MAX_SLOTS}");
        let elements = state_shape.into_iter().fold(1, usize::saturating_mul);
        require!(
            counts.contains(&elements),
            "state_shape",
            state_shape,
            "have {counts:?} elements"
        );
        require!(STATES.contains(&dtype), "dtype", dtype, "be one of {STATES:?}");
        let can_round =
            self.stochastic_rounding.is_none() || !matches!(dtype, DType::F32 | DType::BF16);
        require!(can_round, "dtype", dtype, "be F16, I8 or F8E4M3 for stochastic rounding");
        self.replay.iter().try_for_each(|replay| replay.check(state_shape[0]))?;
        self.conv.iter().try_for_each(ConvConfig::check)?;
        if let (Some(replay), Some(conv), Cursors::Own) = (&self.replay, &self.conv, self.cursors())
        {
            require!(
                !conv.drops_oldest,
                "conv",
                conv,
                "keep its whole history, since `Accept` may keep no token"
            );
            let step = replay.max_tokens;
            require!(
                conv.max_tokens >= step,
                "conv",
                conv.max_tokens,
                "have room for the ring's {step} tokens a step"
            );
        }
        require!(null_slot < Some(slots), "null_slot", null_slot, "be below the {slots} slots");
        if let Some(stride) = self.slot_stride_bytes {
            let (state, element) = (self.state_bytes(), dtype.size_bytes());
            require!(
                stride >= state && stride.is_multiple_of(element),
                "slot_stride_bytes",
                stride,
                "be a multiple of {element} and at least a state's {state}"
            );
        }
        Ok(())
    }

    /// `[layers, slots, heads, headdim, dstate]`, as a cache that owns its memory lays it out.
    pub(super) fn owned_layout(&self) -> Result<Layout> {
        self.check()?;
        let padded = self.state_bytes().next_multiple_of(SLOT_ALIGN_BYTES);
        let slot = self.slot_stride_bytes.unwrap_or(padded) / self.dtype.size_bytes();
        let [heads, headdim, dstate] = self.state_shape;
        Layout::strided(
            self.dtype,
            &[self.layers, self.slots, heads, headdim, dstate],
            &[slot.saturating_mul(self.slots), slot, headdim * dstate, dstate, 1],
        )
    }

    /// Checks that a caller's memory is what this describes.
    pub(super) fn check_layers(&self, layers: &[ViewMut<'_>]) -> Result<()> {
        self.check()?;
        require!(
            !CODED.contains(&self.dtype),
            "dtype",
            self.dtype,
            "have no scales, which these layers have no room for: use `over_layers`"
        );
        require!(layers.len() == self.layers, "layers", layers.len(), "number {}", self.layers);
        let [heads, headdim, dstate] = self.state_shape;
        let (shape, dtype) = ([self.slots, heads, headdim, dstate], self.dtype);
        let mut expected_stride = self.slot_stride_bytes;
        for layer in layers.iter().map(ViewMut::view) {
            require!(layer.shape() == shape, "layers", layer.shape(), "have the shape {shape:?}");
            require!(layer.dtype() == dtype, "layers", layer.dtype(), "have the type {dtype:?}");
            if layer.layout.dense_from() > 1 {
                return Err(not_dense("layers", &layer));
            }
            let stride = layer.strides()[0] * dtype.size_bytes();
            let expected = *expected_stride.get_or_insert(stride);
            require!(
                stride == expected,
                "layers",
                stride,
                "have a slot stride of {expected} bytes"
            );
        }
        Ok(())
    }
}
