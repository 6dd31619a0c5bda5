//! A layer made of the caller's memory.

use super::config::PARTS;
use super::layer::Place;
use super::pages::PageLayout;
use super::{CacheConfig, Cursors, Layer, LayerMut, Part};
use crate::runtime::error::require;
use crate::{DType, Result, View, ViewMut};

impl<'a> LayerMut<'a> {
    /// Layer `index` of `config`, over the caller's memory. It does no device work, so it can be made for
    /// each call. All zeros is an empty slot, and a prefill with no initial state takes any other bytes.
    ///
    /// `parts` are those of [`CacheConfig::parts`], each with any slot stride and otherwise dense. A conv
    /// state may also be transposed. With no ring the header may be left out: calls that come out of
    /// order then go unnoticed, and a prefill must be given `has_initial_states`.
    pub fn over(
        config: &'a CacheConfig,
        index: usize,
        parts: impl IntoIterator<Item = (Part, ViewMut<'a>)>,
    ) -> Result<Self> {
        config.check()?;
        PageLayout::new(config, 1)?;
        require!(index < config.layers, "index", index, "be below the {} layers", config.layers);
        let mut layer = Layer {
            config,
            index,
            places: [None; PARTS.len()],
            cursors: None,
            is_conv_transposed: false,
        };
        for (part, view) in parts {
            let view = view.into_view();
            layer.is_conv_transposed |= check_part(config, part, &view)?;
            let is_new = layer.places[part as usize].replace(place_of(&view)).is_none();
            require!(is_new, "parts", part, "name each part once");
        }
        for part in PARTS.into_iter().filter(|&part| layer.places[part as usize].is_none()) {
            let is_optional = part == Part::Header && config.replay.is_none();
            require!(
                is_optional || config.shape_of(part).is_none(),
                "parts",
                format_args!("none"),
                "have the {part:?}"
            );
        }
        Ok(Self(layer))
    }

    /// Gives a ring its [shared](Cursors::Shared) cursors: for each slot, the row of its oldest entry and
    /// how many are live. Both are `[slots]` of i32 or u32, with one stride.
    pub fn cursors(self, starts: View<'a>, lives: View<'a>) -> Result<Self> {
        let (cursors, slots) = (self.0.config.cursors(), self.0.config.slots);
        require!(
            cursors == Cursors::Shared,
            "cursors",
            cursors,
            "go with a ring whose cursors are shared"
        );
        for (argument, view) in [("starts", starts), ("lives", lives)] {
            let is_valid = matches!(view.dtype(), DType::I32 | DType::U32)
                && view.shape() == [slots]
                && view.strides() == starts.strides()
                && u32::try_from(place_of(&view).slot_bytes).is_ok();
            require!(
                is_valid,
                argument,
                (view.dtype(), view.shape(), view.strides()),
                "be {slots} of i32 or u32, with the same stride as the other, under 4 GiB"
            );
        }
        Ok(Self(Layer { cursors: Some([place_of(&starts), place_of(&lives)]), ..self.0 }))
    }
}

pub(super) fn place_of<'a>(view: &View<'a>) -> Place<'a> {
    // A lone slot's stride means nothing, and 0 would mean that the part is not there.
    let slot_bytes = match view.shape()[0] {
        1 => view.layout.bytes().next_multiple_of(16),
        _ => view.strides()[0] * view.dtype().size_bytes(),
    };
    Place { address: view.address(), slot_bytes, owner: view.owner }
}

/// Says whether it is a transposed conv state.
fn check_part(config: &CacheConfig, part: Part, view: &View<'_>) -> Result<bool> {
    let (expected, found) = (config.shape_of(part), (view.dtype(), view.shape()));
    let Some((dtype, shape)) = expected else {
        return Err(crate::Error::invalid("parts", "be among those of the config", part));
    };
    require!(
        found == (dtype, &shape[..]),
        "parts",
        found,
        "have a {part:?} of {dtype:?} {shape:?}"
    );
    let is_dense = view.layout.dense_from() <= 1;
    let is_transposed = !is_dense && part == Part::Conv && view.strides()[1..] == [1, shape[1]];
    require!(
        is_dense || is_transposed,
        "parts",
        view.strides(),
        "hold each slot's {part:?} densely"
    );
    let stride = place_of(view).slot_bytes;
    require!(
        part == Part::State || u32::try_from(stride).is_ok(),
        "parts",
        stride,
        "have under 4 GiB from one slot's {part:?} to the next"
    );
    Ok(is_transposed)
}
