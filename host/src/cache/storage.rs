//! Where a cache's layers lie.

use std::sync::Arc;

use ferromamba_kernels::abi::{Array, Pool};
use ferromamba_kernels::entry::COPY_SLOT;
use ferromamba_kernels::ops::slots::{COPY_BLOCK_BYTES, CopyParams};

use super::config::PARTS;
use super::layer::Place;
use super::lent::place_of;
use super::pages::PageStore;
use super::{CacheConfig, Cursors, Layer, LayerMut, Part};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::memory::Allocation;
use crate::runtime::plan::{INDICES, Planner, grid};
use crate::runtime::tensor::Layout;
use crate::{DType, Result, Stream, Tensor, View, ViewMut};

#[derive(Debug)]
pub enum Storage<'m> {
    Paged(Box<Paged<'m>>),
    /// Every part is the caller's.
    Lent(Vec<LayerMut<'m>>),
}

/// Layers whose pages are the library's, and evenly spaced, so that one launch covers them all.
#[derive(Debug)]
pub struct Paged<'m> {
    states: States<'m>,
    pub pages: PageStore,
    /// `[layers]`: the address of each layer's states.
    addresses: Tensor,
    rounding_counter: Option<Tensor>,
}

#[derive(Debug)]
pub enum States<'m> {
    /// The layout is `[layers, slots, heads, headdim, dstate]`.
    Owned(Arc<Allocation>, Layout),
    Borrowed(Vec<ViewMut<'m>>),
}

impl States<'_> {
    fn of(&self, layer: usize) -> Result<View<'_>> {
        match self {
            Self::Owned(memory, layout) => View::whole(memory, *layout).select(0, layer),
            Self::Borrowed(layers) => Ok(layers[layer].view()),
        }
    }
}

/// Layers that one launch covers.
pub struct Stack<'a> {
    pub first: Layer<'a>,
    /// The first's slots, and the distance to the next's pages.
    pub pool: Pool,
    pub count: u32,
    /// `[count]`, unless that is 1: the address of each layer's states.
    pub states: Array<1>,
    /// Every state is whole runs of 16 bytes.
    pub are_states_aligned: bool,
}

impl<'m> Storage<'m> {
    pub fn paged(stream: &Stream, config: &CacheConfig, states: States<'m>) -> Result<Self> {
        let cursors = config.cursors();
        require!(
            cursors == Cursors::Own,
            "config",
            cursors,
            "have its own cursors, or else go to `over_layers`"
        );
        let addresses = (0..config.layers).map(|layer| Ok(states.of(layer)?.address() as i64));
        let counter = |_| Tensor::zeros(stream, DType::I64, &[1]);
        Ok(Self::Paged(Box::new(Paged {
            pages: PageStore::new(stream, config)?,
            addresses: Tensor::from_slice(
                stream,
                &[config.layers],
                &addresses.collect::<Result<Vec<_>>>()?,
            )?,
            rounding_counter: config.stochastic_rounding.map(counter).transpose()?,
            states,
        })))
    }

    /// A layer that is there.
    pub fn layer<'a>(&'a self, config: &'a CacheConfig, index: usize) -> Result<Layer<'a>> {
        let Paged { states, pages, rounding_counter, .. } = match self {
            Self::Paged(paged) => &**paged,
            Self::Lent(layers) => return Ok(layers[index].0),
        };
        let mut places = [None; PARTS.len()];
        for placed in &pages.page.parts {
            let address = pages.address(index) + placed.bytes.start as u64;
            places[placed.part as usize] =
                Some(Place { address, slot_bytes: pages.page.bytes, owner: Some(&pages.memory) });
        }
        places[Part::State as usize] = Some(place_of(&states.of(index)?));
        places[Part::RoundingCounter as usize] =
            rounding_counter.as_ref().map(|counter| place_of(&counter.view()));
        Ok(Layer { config, index, places, cursors: None, is_conv_transposed: false })
    }

    pub fn stacks<'a>(
        &'a self,
        config: &'a CacheConfig,
        planner: &mut Planner<'a>,
    ) -> Result<Vec<Stack<'a>>> {
        let alone = |first: Layer<'a>, planner: &mut Planner<'a>| {
            let pool = first.bind(planner)?;
            let bits =
                pool.states.at([0, 0]) | pool.states.at([1, 0]) | config.state_bytes() as u64;
            Ok(Stack {
                first,
                pool,
                count: 1,
                states: Array::ABSENT,
                are_states_aligned: bits.is_multiple_of(16),
            })
        };
        let paged = match self {
            Self::Paged(paged) => paged,
            Self::Lent(layers) => {
                return layers.iter().map(|layer| alone(layer.0, planner)).collect();
            }
        };
        let mut all = alone(self.layer(config, 0)?, planner)?;
        for layer in 1..config.layers {
            let states = paged.states.of(layer)?;
            planner.keep("cache", states)?;
            all.are_states_aligned &= states.address().is_multiple_of(16);
        }
        (all.count, all.pool.pages.layer_bytes) =
            (config.layers as u32, paged.pages.layer_bytes as u64);
        all.states = planner.array("cache", paged.addresses.view(), [all.count], INDICES)?;
        Ok(vec![all])
    }

    /// The launches that copy one slot over another in every layer, or with no source zero it.
    pub fn fill<'a>(
        &'a self,
        config: &'a CacheConfig,
        planner: &mut Planner<'a>,
        from: Option<usize>,
        to: usize,
    ) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        for Stack { first, pool, count, states, are_states_aligned } in
            self.stacks(config, planner)?
        {
            for (part, place) in PARTS.into_iter().zip(first.places) {
                let (Some(Place { address, slot_bytes, .. }), Some(view)) =
                    (place, first.part(part))
                else {
                    continue;
                };
                let bytes = match (self, part) {
                    (_, Part::RoundingCounter) => continue,
                    // A page starts with its header, and goes whole.
                    (Self::Paged(_), Part::Header) => slot_bytes,
                    (Self::Lent(_), _) | (_, Part::State) => view.layout.bytes() / config.slots,
                    _ => continue,
                } as u64;
                let is_state = part == Part::State;
                let params = CopyParams {
                    layers: if is_state { states } else { Array::ABSENT },
                    address,
                    layer_bytes: pool.pages.layer_bytes,
                    from_bytes: (from.unwrap_or(0) * slot_bytes) as u64,
                    to_bytes: (to * slot_bytes) as u64,
                    state_bytes: bytes,
                    blocks_per_layer: bytes.div_ceil(COPY_BLOCK_BYTES) as u32,
                    zero: from.is_none(),
                    aligned: (address | slot_bytes as u64 | bytes).is_multiple_of(16)
                        && (are_states_aligned || !is_state),
                };
                launches.push(Launch::new(
                    &COPY_SLOT,
                    grid("cache", &[count, params.blocks_per_layer])?,
                    params,
                ));
            }
        }
        Ok(launches)
    }
}
