//! The shape of a cache.

use super::not_dense;
use crate::error::require;
use crate::plan::{FLOATS, MAX_COUNT};
use crate::tensor::Layout;
use crate::{DType, Result, ViewMut};

/// Slots start on multiples of this, unless the stride is given.
const SLOT_ALIGN_BYTES: usize = 256;

/// What a [`StateCache`](super::StateCache) holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheConfig {
    /// How many layers have a state in each slot.
    pub layers: usize,
    /// How many slots there are, the null slot included.
    pub slots: usize,
    /// One state: `[heads, headdim, dstate]`.
    pub state_shape: [usize; 3],
    /// How states are stored.
    pub dtype: DType,
    /// The distance between a layer's slots, if it is not left to the cache.
    pub slot_stride_bytes: Option<usize>,
    /// A slot that is never handed out, and whose index means padding.
    pub null_slot: Option<usize>,
}

impl CacheConfig {
    /// A cache of f32 states of `[heads, headdim, dstate]`, with no null slot.
    pub fn new(layers: usize, slots: usize, state_shape: [usize; 3]) -> Self {
        Self {
            layers,
            slots,
            state_shape,
            dtype: DType::F32,
            slot_stride_bytes: None,
            null_slot: None,
        }
    }

    /// Stores states as f32, bf16 or f16.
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

    pub(super) fn state_bytes(&self) -> usize {
        self.state_shape.iter().product::<usize>() * self.dtype.size_bytes()
    }

    fn check(&self) -> Result<()> {
        let Self { layers, slots, state_shape, dtype, null_slot, .. } = *self;
        let counts = 1..=MAX_COUNT;
        require!(counts.contains(&layers), "layers", layers, "be in {counts:?}");
        require!(counts.contains(&slots), "slots", slots, "be in {counts:?}");
        let elements = state_shape.into_iter().fold(1, usize::saturating_mul);
        require!(
            counts.contains(&elements),
            "state_shape",
            state_shape,
            "have {counts:?} elements"
        );
        require!(FLOATS.contains(&dtype), "dtype", dtype, "be one of {FLOATS:?}");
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
