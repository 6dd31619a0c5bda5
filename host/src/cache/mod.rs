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
mod lent;
pub(crate) mod pages;
mod slots;
mod storage;
mod transfer;

pub use config::CacheConfig;
pub use convert::{DequantizeStates, QuantizeStates};
pub use extras::{ConvConfig, ReplayConfig};
pub use ferromamba_kernels::abi::{Cursors, Part, Recurrence};
#[cfg(feature = "checkpoint")]
pub use file::Export;
pub(crate) use layer::needs_aligned_parts;
pub use layer::{Layer, LayerMut};
use slots::Slots;
pub(crate) use slots::{Note, Origin};
pub use slots::{Slot, SlotId};
pub(crate) use storage::Stack;
use storage::{States, Storage};
pub use transfer::{Gather, Scatter};

use crate::runtime::error::require;
use crate::runtime::plan::Planner;
use crate::{Error, Result, Stream, View, ViewMut};

/// A pool of slots for many layers. `'m` is the life of the caller's memory, if it lies in that.
#[derive(Debug)]
pub struct StateCache<'m> {
    config: CacheConfig,
    storage: Storage<'m>,
    slots: Slots,
    /// What its files say that their model is.
    #[cfg(feature = "checkpoint")]
    pub(crate) model: Option<String>,
}

impl StateCache<'static> {
    /// Allocates a cache of zeros.
    pub fn new(stream: &Stream, config: &CacheConfig) -> Result<Self> {
        let layout = config.owned_layout()?;
        let bytes = config.layers * layout.strides()[0] * config.dtype.size_bytes();
        let states = States::Owned(stream.allocate_zeroed(bytes)?, layout);
        Ok(Self::with_storage(config, Storage::paged(stream, config, states)?))
    }
}

impl<'m> StateCache<'m> {
    /// Lays a cache over the caller's memory, and leaves its contents as they are.
    ///
    /// Each layer is `[slots, heads, headdim, dstate]`, with dense states. All have one slot stride,
    /// which may be longer than a state: the bytes in between are never touched. Rings and
    /// conv states are still the cache's own, and the states must not be of 8 bits.
    pub fn over(stream: &Stream, config: &CacheConfig, layers: Vec<ViewMut<'m>>) -> Result<Self> {
        config.check_layers(&layers)?;
        layers.iter().try_for_each(|layer| layer.view().check_device("layers", stream))?;
        Ok(Self::with_storage(config, Storage::paged(stream, config, States::Borrowed(layers))?))
    }

    /// A cache of layers that are wholly [the caller's memory](LayerMut::over): all those of one config, in
    /// order. It does no device work. Ops on all layers take a launch for each.
    pub fn over_layers(layers: Vec<LayerMut<'m>>) -> Result<Self> {
        let config = layers
            .first()
            .map(|layer| layer.0.config)
            .filter(|config| config.layers == layers.len());
        let config = config.ok_or_else(|| {
            Error::invalid("layers", "be as many as their config has", layers.len())
        })?;
        for (index, LayerMut(layer)) in layers.iter().enumerate() {
            require!(
                layer.config == config && layer.index == index,
                "layers",
                layer.index,
                "have one config's layer {index} in that place"
            );
        }
        Ok(Self::with_storage(config, Storage::Lent(layers)))
    }

    fn with_storage(config: &CacheConfig, storage: Storage<'m>) -> Self {
        Self {
            config: config.clone(),
            storage,
            slots: Slots::new(config.slots, config.null_slot),
            #[cfg(feature = "checkpoint")]
            model: config.model.clone(),
        }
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
    /// any stream can use the slot next. A cache [over layers](Self::over_layers) cannot tell which those are.
    pub fn allocate(&mut self) -> Result<Slot> {
        self.allocate_with(|cache, slot| {
            let (index, Storage::Paged(paged)) = (cache.slots.index(slot)?, &cache.storage) else {
                return Err(Error::unsupported(
                    "`allocate`",
                    "the memory is the caller's, so use `allocate_on`",
                ));
            };
            paged.pages.memory.wait_for_users("allocate a slot")?;
            let (mut states, mut pages) = (Vec::new(), Vec::new());
            for layer in 0..cache.config.layers {
                states.push(cache.layer(layer)?.states().select(0, index)?.address());
                pages.push(paged.pages.address(layer) + (index * paged.pages.page.bytes) as u64);
            }
            let queue = paged.pages.memory.block.device.spare_queue();
            // SAFETY: those are the slot's states and pages, and the cache is borrowed mutably.
            unsafe {
                queue.zero(&states, cache.config.state_bytes())?;
                queue.zero(&pages, paged.pages.page.bytes)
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
    pub fn indices(&self, slots: &[impl SlotId]) -> Result<Vec<i32>> {
        self.slots.indices(slots)
    }

    /// Enqueues zeroing all that a slot holds, in every layer.
    pub fn reset(&mut self, stream: &Stream, slot: impl SlotId) -> Result<()> {
        self.fill(stream, None, self.slots.index(slot)?)
    }

    /// Enqueues copying all that a slot holds over another, in every layer. Cursors that are the caller's
    /// are left to it, here and in [`Self::reset`].
    pub fn copy(&mut self, stream: &Stream, from: impl SlotId, to: impl SlotId) -> Result<()> {
        let (from, to) = (self.slots.index(from)?, self.slots.index(to)?);
        if from == to { Ok(()) } else { self.fill(stream, Some(from), to) }
    }

    fn fill(&mut self, stream: &Stream, from: Option<usize>, to: usize) -> Result<()> {
        let mut planner = Planner::new(stream);
        let launches = self.storage.fill(&self.config, &mut planner, from, to)?;
        // SAFETY: both slots are the cache's, which is borrowed mutably.
        unsafe { planner.finish(launches) }.launch()
    }

    /// All its layers, for the ops that cover them.
    pub(crate) fn stacks<'a>(&'a self, planner: &mut Planner<'a>) -> Result<Vec<Stack<'a>>> {
        self.storage.stacks(&self.config, planner)
    }

    /// Stochastic rounding's counter, for tests that repeat a run.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn rounding_counter(&mut self) -> Option<ViewMut<'_>> {
        self.layer(0).ok()?.part(Part::RoundingCounter).map(ViewMut::new)
    }

    /// One layer, for an op that reads it.
    pub fn layer(&self, index: usize) -> Result<Layer<'_>> {
        let layers = self.config.layers;
        require!(index < layers, "layer", index, "be below the cache's {layers} layers");
        self.storage.layer(&self.config, index)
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
