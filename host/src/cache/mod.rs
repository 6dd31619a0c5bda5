//! The recurrent states of running requests: a pool of slots, each with a state in every layer.
//!
//! Ops find slots through a tensor of indices on the device. A negative index is padding, and so is
//! the cache's null slot, if it has one. No two rows of a call may write one slot, nor may one read
//! what another writes. [`StateCache::indices`] rules that out; with indices of your own, breaking
//! the rule gives wrong values in those slots only, and on the emulator an error.

mod config;
mod convert;
mod extras;
#[cfg(feature = "checkpoint")]
mod file;
mod layer;
pub(crate) mod pages;
mod slots;
mod transfer;

use std::sync::Arc;

pub use config::CacheConfig;
pub use convert::{DequantizeStates, QuantizeStates};
pub use extras::{ConvConfig, ReplayConfig};
use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::COPY_SLOT;
use ferromamba_kernels::ops::slots::{COPY_BLOCK_BYTES, CopyParams};
pub use layer::{Layer, LayerMut};
use pages::PageStore;
pub use slots::Slot;
use slots::Slots;
pub(crate) use slots::{Note, Origin};
pub use transfer::{Gather, Scatter};

use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::memory::Allocation;
use crate::runtime::plan::{INDICES, Planner, grid};
use crate::runtime::tensor::Layout;
use crate::{Error, Result, Stream, Tensor, View, ViewMut};

/// A pool of slots for many layers. `'m` is the life of the caller's memory, if it lies in that.
#[derive(Debug)]
pub struct StateCache<'m> {
    config: CacheConfig,
    storage: Storage<'m>,
    pages: PageStore,
    /// `[2, layers]`: the address of each layer's states and pages, for kernels that cover all layers.
    layer_addresses: Tensor,
    rounding_key: Option<Tensor>,
    slots: Slots,
    /// What its files say that their model is.
    #[cfg(feature = "checkpoint")]
    pub(crate) model: Option<String>,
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
    /// which may be longer than a state: the bytes in between are never touched. Scales, rings and
    /// conv states are still the cache's own.
    pub fn over(stream: &Stream, config: &CacheConfig, layers: Vec<ViewMut<'m>>) -> Result<Self> {
        config.check_layers(&layers)?;
        layers.iter().try_for_each(|layer| layer.view().check_device("layers", stream))?;
        Self::with_storage(stream, config, Storage::Borrowed(layers))
    }

    fn with_storage(stream: &Stream, config: &CacheConfig, storage: Storage<'m>) -> Result<Self> {
        let pages = PageStore::for_slots(stream, config)?;
        let states = (0..config.layers).map(|layer| storage.states(layer));
        let views = states.chain((0..config.layers).map(|layer| pages.bytes().select(0, layer)));
        let addresses = views.map(|view| Ok(view?.address() as i64)).collect::<Result<Vec<_>>>()?;
        let key = |seed| Tensor::from_slice(stream, &[2], &[seed as i64, 0]);
        Ok(Self {
            config: config.clone(),
            layer_addresses: Tensor::from_slice(stream, &[2, config.layers], &addresses)?,
            rounding_key: config.stochastic_rounding.map(key).transpose()?,
            storage,
            pages,
            slots: Slots::new(config.slots, config.null_slot),
            #[cfg(feature = "checkpoint")]
            model: config.model.clone(),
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

    /// Takes a free slot and zeroes it. This waits for the streams that have used the cache, so that
    /// any stream can use the slot next.
    pub fn allocate(&mut self) -> Result<Slot> {
        self.allocate_with(|cache, slot| {
            let index = cache.slots.index(slot)?;
            cache.pages.wait_for_users("allocate a slot")?;
            let (mut states, mut pages) = (Vec::new(), Vec::new());
            for layer in 0..cache.config.layers {
                states.push(cache.storage.states(layer)?.select(0, index)?.address());
                pages.push(cache.pages.bytes().select(0, layer)?.select(0, index)?.address());
            }
            let queue = cache.pages.device().spare_queue();
            // SAFETY: those are the slot's states and pages, and the cache is borrowed mutably.
            unsafe {
                queue.zero(&states, cache.config.state_bytes())?;
                queue.zero(&pages, cache.pages.page_bytes())
            }
        })
    }

    /// As [`Self::allocate`], but it only enqueues the zeroing, and does not wait.
    pub fn allocate_on(&mut self, stream: &Stream) -> Result<Slot> {
        // A graph would zero the slot again at every replay, and not now.
        stream.idle_queue("allocate a slot")?;
        self.allocate_with(|cache, slot| cache.reset(stream, slot))
    }

    /// Takes a free slot, unless `fill` fails. That must see to it that all of the slot is written.
    pub(crate) fn allocate_with(
        &mut self,
        fill: impl FnOnce(&mut Self, Slot) -> Result<()>,
    ) -> Result<Slot> {
        let slot = self.slots.allocate()?;
        fill(self, slot).map(|()| slot).inspect_err(|_| drop(self.free(slot)))
    }

    pub(crate) fn set_note(&mut self, slot: Slot, note: Note) -> Result<()> {
        self.slots.set_note(slot, note)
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

    /// Enqueues zeroing all that a slot holds, in every layer.
    pub fn reset(&mut self, stream: &Stream, slot: Slot) -> Result<()> {
        self.fill(stream, None, self.slots.index(slot)?)
    }

    /// Enqueues copying all that a slot holds over another, in every layer.
    pub fn copy(&mut self, stream: &Stream, from: Slot, to: Slot) -> Result<()> {
        let (from, to) = (self.slots.index(from)?, self.slots.index(to)?);
        if from == to { Ok(()) } else { self.fill(stream, Some(from), to) }
    }

    fn fill(&mut self, stream: &Stream, from: Option<usize>, to: usize) -> Result<()> {
        let mut planner = Planner::new(stream);
        let (states, are_aligned) = self.bind_layers(&mut planner)?;
        let pages = self.layer_addresses.view().select(0, 1)?;
        let pages = planner.array("cache", pages, [self.config.layers as u32], INDICES)?;
        planner.keep("cache", self.pages.bytes())?;
        let copy = |layers, bytes: usize, stride_bytes: usize, aligned| {
            let params = CopyParams {
                layers,
                from_bytes: (from.unwrap_or(0) * stride_bytes) as u64,
                to_bytes: (to * stride_bytes) as u64,
                state_bytes: bytes as u64,
                blocks_per_layer: (bytes as u64).div_ceil(COPY_BLOCK_BYTES) as u32,
                zero: from.is_none(),
                aligned,
            };
            let blocks = grid("cache", &[self.config.layers as u32, params.blocks_per_layer])?;
            Ok(Launch::new(&COPY_SLOT, blocks, params))
        };
        let page_bytes = self.pages.page_bytes();
        let launches = vec![
            copy(states, self.config.state_bytes(), self.slot_stride_bytes()?, are_aligned)?,
            copy(pages, page_bytes, page_bytes, true)?,
        ];
        // SAFETY: both slots are the cache's, which is borrowed mutably.
        unsafe { planner.finish(launches) }.launch()
    }

    fn slot_stride_bytes(&self) -> Result<usize> {
        Ok(self.storage.states(0)?.strides()[0] * self.config.dtype.size_bytes())
    }

    /// The address of each layer's states, and whether all states are whole runs of 16 bytes.
    pub(crate) fn bind_layers<'a>(&'a self, planner: &mut Planner<'a>) -> Result<(Array<1>, bool)> {
        let mut address_bits = (self.config.state_bytes() | self.slot_stride_bytes()?) as u64;
        for layer in 0..self.config.layers {
            let states = self.storage.states(layer)?;
            planner.keep("cache", states)?;
            address_bits |= states.address();
        }
        let (table, layers) =
            (self.layer_addresses.view().select(0, 0)?, self.config.layers as u32);
        Ok((planner.array("cache", table, [layers], INDICES)?, address_bits.is_multiple_of(16)))
    }

    /// Stochastic rounding's seed and counter, as two i64. Each op that may round moves the counter
    /// on, so putting both back repeats a run.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn rounding_key(&mut self) -> Option<ViewMut<'_>> {
        self.rounding_key.as_mut().map(Tensor::view_mut)
    }

    /// One layer, for an op that reads it.
    pub fn layer(&self, index: usize) -> Result<Layer<'_>> {
        let layers = self.config.layers;
        require!(index < layers, "layer", index, "be below the cache's {layers} layers");
        Ok(Layer { cache: self, states: self.storage.states(index)?, index })
    }

    /// One layer, for an op that writes it.
    pub fn layer_mut(&mut self, index: usize) -> Result<LayerMut<'_>> {
        self.layer(index).map(LayerMut)
    }
}

fn not_dense(argument: &'static str, view: &View<'_>) -> Error {
    let value = format_args!("the strides {:?} for the shape {:?}", view.strides(), view.shape());
    Error::invalid(argument, "hold each state densely", value)
}
