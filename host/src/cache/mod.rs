//! The recurrent states of running requests: a pool of slots, each with a state in every layer.
//!
//! Ops find slots through a tensor of indices on the device. A negative index is padding, and so is
//! the cache's null slot, if it has one. No two rows of a call may write one slot, nor may one read
//! what another writes. [`StateCache::indices`] rules that out; with indices of your own, breaking
//! the rule gives wrong values in those slots only.

mod config;
mod slots;
mod transfer;

use std::sync::Arc;

pub use config::CacheConfig;
use ferromamba_kernels::abi::{Array, Pool};
use ferromamba_kernels::entry::COPY_SLOT;
use ferromamba_kernels::ops::slots::{COPY_BLOCK_BYTES, CopyParams};
pub use slots::Slot;
use slots::Slots;
pub use transfer::{Gather, Scatter};

use crate::device::Allocation;
use crate::driver::Launch;
use crate::error::require;
use crate::plan::{INDICES, Planner, grid};
use crate::tensor::Layout;
use crate::{Error, Result, Stream, Tensor, View, ViewMut};

/// A pool of slots for many layers. `'m` is the life of the caller's memory, if it lies in that.
#[derive(Debug)]
pub struct StateCache<'m> {
    config: CacheConfig,
    storage: Storage<'m>,
    /// The address of each layer's states, for kernels that cover all layers.
    layer_addresses: Tensor,
    slots: Slots,
}

#[derive(Debug)]
enum Storage<'m> {
    /// The layout is `[layers, slots, heads, headdim, dstate]`.
    Owned(Arc<Allocation>, Layout),
    Borrowed(Vec<ViewMut<'m>>),
}

impl Storage<'_> {
    fn states(&self, layer: usize) -> Result<View<'_>> {
        match self {
            Self::Owned(memory, layout) => View::whole(memory, *layout).select(0, layer),
            Self::Borrowed(layers) => Ok(layers[layer].view()),
        }
    }
}

impl StateCache<'static> {
    /// Allocates a cache of zeros.
    pub fn new(stream: &Stream, config: &CacheConfig) -> Result<Self> {
        let layout = config.owned_layout()?;
        let bytes = config.layers * layout.strides()[0] * config.dtype.size_bytes();
        Self::with_storage(stream, config, Storage::Owned(stream.allocate_zeroed(bytes)?, layout))
    }
}

impl<'m> StateCache<'m> {
    /// Lays a cache over the caller's memory, and leaves its contents as they are.
    ///
    /// Each layer is `[slots, heads, headdim, dstate]`, with dense states. All have one slot stride,
    /// which may be longer than a state: the bytes in between are never touched.
    pub fn over(stream: &Stream, config: &CacheConfig, layers: Vec<ViewMut<'m>>) -> Result<Self> {
        config.check_layers(&layers)?;
        layers.iter().try_for_each(|layer| layer.view().check_device("layers", stream))?;
        Self::with_storage(stream, config, Storage::Borrowed(layers))
    }

    fn with_storage(stream: &Stream, config: &CacheConfig, storage: Storage<'m>) -> Result<Self> {
        let address = |layer| Ok(storage.states(layer)?.address() as i64);
        let addresses = (0..config.layers).map(address).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            config: config.clone(),
            layer_addresses: Tensor::from_slice(stream, &[config.layers], &addresses)?,
            storage,
            slots: Slots::new(config.slots, config.null_slot),
        })
    }

    /// What it was made with.
    pub fn config(&self) -> &CacheConfig {
        &self.config
    }

    /// How many more slots can be allocated.
    pub fn available(&self) -> usize {
        self.slots.available()
    }

    /// Takes a free slot. It still holds its last user's state: start from no initial state, or
    /// [`reset`](Self::reset) it.
    pub fn allocate(&mut self) -> Result<Slot> {
        self.slots.allocate()
    }

    /// Gives a slot back. Every copy of the handle becomes stale.
    pub fn free(&mut self, slot: Slot) -> Result<()> {
        self.slots.free(slot)
    }

    /// The indices of live, distinct slots, to upload as an op's `state_indices`. Pass all the
    /// slots of a call together, so that a clash among them is seen.
    pub fn indices(&self, slots: &[Slot]) -> Result<Vec<i32>> {
        self.slots.indices(slots)
    }

    /// Enqueues zeroing a slot in every layer.
    pub fn reset(&mut self, stream: &Stream, slot: Slot) -> Result<()> {
        self.fill(stream, None, self.slots.index(slot)?)
    }

    /// Enqueues copying one slot over another in every layer.
    pub fn copy(&mut self, stream: &Stream, from: Slot, to: Slot) -> Result<()> {
        let (from, to) = (self.slots.index(from)?, self.slots.index(to)?);
        if from == to { Ok(()) } else { self.fill(stream, Some(from), to) }
    }

    fn fill(&mut self, stream: &Stream, from: Option<usize>, to: usize) -> Result<()> {
        let mut planner = Planner::new(stream);
        let layers = self.config.layers as u32;
        let state_bytes = self.config.state_bytes() as u64;
        let stride_bytes =
            (self.storage.states(0)?.strides()[0] * self.config.dtype.size_bytes()) as u64;
        let mut address_bits = state_bytes | stride_bytes;
        for layer in 0..self.config.layers {
            let states = self.storage.states(layer)?;
            planner.keep("cache", states)?;
            address_bits |= states.address();
        }
        let params = CopyParams {
            layers: planner.array("cache", self.layer_addresses.view(), [layers], INDICES)?,
            from_bytes: from.unwrap_or(0) as u64 * stride_bytes,
            to_bytes: to as u64 * stride_bytes,
            state_bytes,
            blocks_per_layer: state_bytes.div_ceil(COPY_BLOCK_BYTES) as u32,
            zero: from.is_none(),
            aligned: address_bits.is_multiple_of(16),
        };
        let blocks = grid("cache", &[layers, params.blocks_per_layer])?;
        // SAFETY: both slots are the cache's, which is borrowed mutably.
        unsafe { planner.finish(vec![Launch::new(&COPY_SLOT, blocks, params)]) }.launch()
    }

    /// One layer, for an op that reads it.
    pub fn layer(&self, index: usize) -> Result<Layer<'_>> {
        let layers = self.config.layers;
        require!(index < layers, "layer", index, "be below the cache's {layers} layers");
        Ok(Layer { states: self.storage.states(index)?, null_slot: self.config.null_slot })
    }

    /// One layer, for an op that writes it.
    pub fn layer_mut(&mut self, index: usize) -> Result<LayerMut<'_>> {
        self.layer(index).map(LayerMut)
    }
}

/// One layer of a [`StateCache`], to read.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    states: View<'a>,
    null_slot: Option<usize>,
}

impl<'a> Layer<'a> {
    /// Every slot's state, as `[slots, heads, headdim, dstate]`.
    pub fn states(self) -> View<'a> {
        self.states
    }

    /// `[heads, headdim, dstate]`.
    pub(crate) fn state_shape(&self) -> [u32; 3] {
        [1, 2, 3].map(|axis| self.states.shape()[axis] as u32)
    }

    pub(crate) fn bind(self, planner: &mut Planner<'a>) -> Result<Pool> {
        planner.keep("cache", self.states)?;
        let dtype = self.states.dtype();
        let stride_bytes = [self.states.strides()[0], 1].map(|s| (s * dtype.size_bytes()) as u64);
        Ok(Pool {
            states: Array { address: self.states.address(), stride_bytes, dtype },
            slots: self.states.shape()[0] as u32,
            null_slot: self.null_slot.map_or(-1, |slot| slot as i32),
        })
    }
}

/// One layer of a [`StateCache`], to write.
#[derive(Debug)]
pub struct LayerMut<'a>(pub(crate) Layer<'a>);

impl<'a> LayerMut<'a> {
    /// Every slot's state, as `[slots, heads, headdim, dstate]`.
    pub fn states(self) -> ViewMut<'a> {
        ViewMut::new(self.0.states)
    }
}

fn not_dense(argument: &'static str, view: &View<'_>) -> Error {
    let value = format_args!("the strides {:?} for the shape {:?}", view.strides(), view.shape());
    Error::invalid(argument, "hold each state densely", value)
}
