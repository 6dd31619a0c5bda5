//! One layer of a cache, as ops take it.

use ferromamba_kernels::abi::{Array, Pool};
use ferromamba_kernels::entry::COUNT;
use ferromamba_kernels::ops::conv;
use ferromamba_kernels::recurrence::dither::Key;

use super::pages::Part;
use super::{CacheConfig, StateCache};
use crate::runtime::driver::Launch;
use crate::runtime::plan::Planner;
use crate::{Result, Tensor, View, ViewMut};

/// One layer of a [`StateCache`], to read.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    pub(super) cache: &'a StateCache<'a>,
    pub(super) states: View<'a>,
    pub(crate) index: usize,
}

impl<'a> Layer<'a> {
    /// Every slot's state, as `[slots, heads, headdim, dstate]`. Those of 8 bits are codes, and
    /// those with a ring are base states.
    pub fn states(self) -> View<'a> {
        self.states
    }

    /// What each row of an 8-bit state is multiplied by, as `[slots, heads, headdim]` of f32.
    pub fn scales(self) -> Option<View<'a>> {
        self.part(Part::Scales)
    }

    /// The convolution's states, as `[slots, width - 1 + max_tokens, channels]`.
    pub fn conv_states(self) -> Option<View<'a>> {
        self.part(Part::Conv)
    }

    pub(crate) fn part(self, part: Part) -> Option<View<'a>> {
        self.cache.pages.part(self.index, part)
    }

    /// Each slot's cursor, as the bits of an i32.
    #[cfg(feature = "cli")]
    pub(crate) fn cursors(self) -> Result<View<'a>> {
        let (pages, dtype) = (self.cache.pages.bytes().select(0, self.index)?, crate::DType::I32);
        let stride = pages.strides()[0] / dtype.size_bytes();
        Ok(pages.bytes_as(crate::runtime::tensor::Layout::strided(
            dtype,
            &pages.shape()[..1],
            &[stride],
        )?))
    }

    /// Where its conv states are, if it has any.
    pub(crate) fn bind_conv(self) -> Option<conv::States> {
        let config = self.config().conv.as_ref()?;
        Some(conv::States {
            offset: self.cache.pages.find(Part::Conv)?.bytes.start as u32,
            max_pending: config.max_tokens as u32,
            channels: config.channels as u32,
            width: config.width as u32,
        })
    }

    pub(crate) fn config(self) -> &'a CacheConfig {
        &self.cache.config
    }

    /// `[heads, headdim, dstate]`.
    pub(crate) fn state_shape(self) -> [u32; 3] {
        self.config().state_shape.map(|extent| extent as u32)
    }

    pub(crate) fn bind(self, planner: &mut Planner<'a>) -> Result<Pool> {
        planner.keep("cache", self.states)?;
        let dtype = self.states.dtype();
        let stride_bytes = [self.states.strides()[0], 1].map(|s| (s * dtype.size_bytes()) as u64);
        Ok(Pool {
            states: Array { address: self.states.address(), stride_bytes, dtype },
            pages: self.cache.pages.bind(planner, "cache", self.index)?,
            slots: self.config().slots as u32,
            null_slot: self.config().null_slot.map_or(-1, |slot| slot as i32),
            layer: self.index as u32,
        })
    }

    /// How stores round, and if that is at random, the launch that must follow them.
    pub(crate) fn bind_rounding(self, planner: &mut Planner<'a>) -> Result<(Key, Option<Launch>)> {
        let Some(key) = self.cache.rounding_key.as_ref().map(Tensor::view) else {
            return Ok((Key::NONE, None));
        };
        planner.keep("cache", key)?;
        let key = Key(key.address());
        Ok((key, Some(Launch::new(&COUNT, 1, key.counter()))))
    }
}

/// One layer of a [`StateCache`], to write.
#[derive(Debug)]
pub struct LayerMut<'a>(pub(crate) Layer<'a>);

impl<'a> LayerMut<'a> {
    /// As [`Layer::states`].
    pub fn states(self) -> ViewMut<'a> {
        ViewMut::new(self.0.states)
    }

    /// As [`Layer::scales`].
    pub fn scales(self) -> Option<ViewMut<'a>> {
        self.0.scales().map(ViewMut::new)
    }

    /// As [`Layer::conv_states`].
    pub fn conv_states(self) -> Option<ViewMut<'a>> {
        self.0.conv_states().map(ViewMut::new)
    }

    /// Lends the layer to one op without giving it up.
    pub fn reborrow(&mut self) -> LayerMut<'_> {
        LayerMut(self.0)
    }
}
