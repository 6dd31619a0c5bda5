//! One layer's slots, as ops take them, wherever their parts lie.

use std::sync::Arc;

use ferromamba_kernels::abi::{Array, Pages, Pool};
use ferromamba_kernels::entry::COUNT;
use ferromamba_kernels::ops::conv;
use ferromamba_kernels::recurrence::dither::Key;

use super::config::PARTS;
use super::{CacheConfig, Cursors, Part};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::memory::Allocation;
use crate::runtime::plan::{Planner, Verdict, decline_unless};
use crate::runtime::tensor::Layout;
use crate::{DType, Error, Result, View, ViewMut};

/// Where one part of a layer is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place<'a> {
    pub address: u64,
    pub slot_bytes: usize,
    pub owner: Option<&'a Arc<Allocation>>,
}

/// One layer's slots, to read.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    pub(super) config: &'a CacheConfig,
    pub(crate) index: usize,
    /// By [`Part`].
    pub(super) places: [Option<Place<'a>>; PARTS.len()],
    /// The starts and the counts of shared cursors.
    pub(super) cursors: Option<[Place<'a>; 2]>,
    /// A conv state is dense in its columns, and not in its channels.
    pub(super) is_conv_transposed: bool,
}

impl<'a> Layer<'a> {
    /// Every slot's state, as `[slots, heads, headdim, dstate]`. Those of 8 bits are codes, and
    /// those with a ring are base states.
    pub fn states(self) -> View<'a> {
        self.part(Part::State).expect("every layer has states")
    }

    /// What each row of an 8-bit state is multiplied by, as `[slots, heads, headdim]` of f32.
    pub fn scales(self) -> Option<View<'a>> {
        self.part(Part::Scales)
    }

    /// The convolution's states, as `[slots, columns, channels]`.
    pub fn conv_states(self) -> Option<View<'a>> {
        self.part(Part::Conv)
    }

    pub(crate) fn part(&self, part: Part) -> Option<View<'a>> {
        let (place, (dtype, shape)) = (self.places[part as usize]?, self.config.shape_of(part)?);
        let mut strides = Layout::dense(dtype, &shape).ok()?.strides().to_vec();
        strides[0] = place.slot_bytes / dtype.size_bytes();
        if part == Part::Conv && self.is_conv_transposed {
            (strides[1], strides[2]) = (1, shape[1]);
        }
        Some(View::at(place.address, Layout::strided(dtype, &shape, &strides).ok()?, place.owner))
    }

    /// How its conv states are laid out, if it has any.
    pub(crate) fn bind_conv(&self) -> Option<conv::States> {
        let config = self.config.conv.as_ref()?;
        let strides =
            if self.is_conv_transposed { [1, config.columns()] } else { [config.channels, 1] };
        Some(conv::States {
            stride_bytes: strides.map(|stride| 2 * stride as u32),
            dropped: config.drops_oldest.into(),
            max_pending: config.max_tokens as u32,
            channels: config.channels as u32,
            width: config.width as u32,
        })
    }

    pub(crate) fn config(&self) -> &'a CacheConfig {
        self.config
    }

    /// `[heads, headdim, dstate]`.
    pub(crate) fn state_shape(&self) -> [u32; 3] {
        self.config.state_shape.map(|extent| extent as u32)
    }

    /// Its slots for a kernel. A linear ring is left out, since only a step is told where that stands.
    pub(crate) fn bind(&self, planner: &mut Planner<'a>) -> Result<Pool> {
        let (config, states) =
            (self.config, self.places[Part::State as usize].expect("every layer has states"));
        let mut pages = Pages { cursors: config.cursors(), ..Pages::default() };
        pages.addresses[Part::Header as usize] = states.address;
        let mut last_owner = None;
        for (part, place) in PARTS.into_iter().zip(self.places) {
            let Some(Place { address, slot_bytes, owner }) = place else { continue };
            // A cache's own pages are one allocation.
            let owner = owner.map(Arc::as_ptr);
            if owner.is_none() || last_owner.replace(owner) != Some(owner) {
                planner.keep("layer", self.part(part).expect("it has a place"))?;
            }
            if (part as usize) < Pages::PARTS {
                (pages.addresses[part as usize], pages.slot_bytes[part as usize]) =
                    (address, slot_bytes as u32);
            }
        }
        if let Some(ring) = config.replay.as_ref().filter(|ring| ring.cursors != Cursors::Linear) {
            (pages.ring_rows, pages.window) = (ring.rows() as u32, ring.window as u32);
        }
        if pages.cursors == Cursors::Shared {
            let missing = || {
                Error::invalid(
                    "layer",
                    "have been given its ring's `cursors`",
                    format_args!("none"),
                )
            };
            let places = self.cursors.ok_or_else(missing)?;
            pages.cursor_bytes = places[0].slot_bytes as u32;
            let layout = Layout::strided(DType::I32, &[config.slots], &[places[0].slot_bytes / 4])?;
            places.iter().try_for_each(|place| {
                planner.keep("layer", View::at(place.address, layout, place.owner))
            })?;
            [pages.starts, pages.lives] = places.map(|place| place.address);
        }
        let stride_bytes = [states.slot_bytes, config.dtype.size_bytes()].map(|bytes| bytes as u64);
        Ok(Pool {
            states: Array { address: states.address, stride_bytes, dtype: config.dtype },
            pages,
            slots: config.slots as u32,
            null_slot: config.null_slot.map_or(-1, |slot| slot as i32),
            layer: self.index as u32,
        })
    }

    /// How stores round, and if that is at random, the launch that must follow them.
    pub(crate) fn rounding(&self) -> (Key, Option<Launch>) {
        match self.config.stochastic_rounding.zip(self.places[Part::RoundingCounter as usize]) {
            Some((seed, Place { address, .. })) => {
                (Key { seed, counter: address }, Some(Launch::new(&COUNT, 1, address)))
            }
            None => (Key::NONE, None),
        }
    }

    /// Refuses a layer whose slots' whole states cannot be told from their base states.
    pub(crate) fn check_not_linear(&self) -> Result<()> {
        let cursors = self.config.cursors();
        require!(
            cursors != Cursors::Linear,
            "layer",
            cursors,
            "have no linear ring, which only a step can read"
        );
        Ok(())
    }
}

/// Whether these parts, if they are there, start on 16 bytes in every slot.
pub(crate) fn needs_aligned_parts(pages: &Pages, parts: &[Part]) -> Verdict {
    for &part in parts.iter().filter(|&&part| pages.has(part)) {
        decline_unless!(
            (pages.at(part, 0) | pages.at(part, 1)).is_multiple_of(16),
            "it needs each slot's {part:?} to start on a multiple of 16 bytes"
        );
    }
    Ok(())
}

/// One layer's slots, to write.
#[derive(Debug)]
pub struct LayerMut<'a>(pub(crate) Layer<'a>);

impl<'a> LayerMut<'a> {
    /// As [`Layer::states`].
    pub fn states(self) -> ViewMut<'a> {
        ViewMut::new(self.0.states())
    }

    /// As [`Layer::scales`].
    pub fn scales(self) -> Option<ViewMut<'a>> {
        self.0.scales().map(ViewMut::new)
    }

    /// As [`Layer::conv_states`].
    pub fn conv_states(self) -> Option<ViewMut<'a>> {
        self.0.conv_states().map(ViewMut::new)
    }

    /// The same layer, to read.
    pub fn layer(&self) -> Layer<'_> {
        self.0
    }

    /// Lends the layer to one op without giving it up.
    pub fn reborrow(&mut self) -> LayerMut<'_> {
        LayerMut(self.0)
    }
}
