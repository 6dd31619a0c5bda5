//! Where the parts of a slot are, other than its state.

use crate::isa::memory;

/// One array of a layer's slots. Each may lie anywhere, with a slot stride of its own.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// `[slots, 4]` of i64: a ring's own cursors, and what last happened to the slot.
    Header,
    /// `[slots, heads, rows]` of f32: the ring's step sizes, or the delta rule's log decays, for which KDA
    /// has a last axis of `dstate`.
    RingSteps,
    /// `[slots, heads, rows, headdim]`. The delta rule's is f32.
    RingX,
    /// `[slots, groups, rows, dstate]`.
    RingB,
    /// `[slots, heads, headdim]` of f32, for an 8-bit state.
    Scales,
    /// `[slots, columns, channels]`.
    Conv,
    /// `[slots, heads, headdim, dstate]`.
    State,
    /// `[1]` of i64, for the whole layer: it keys stochastic rounding, and each op that may round adds 1.
    RoundingCounter,
}

/// Who keeps a ring's cursors.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cursors {
    /// This library, in each slot's header.
    #[default]
    Own,
    /// The caller, by slot. Ops only read them, so layers can share them.
    Shared,
    /// The caller, who gives each row of a step its place in a ring that never wraps.
    Linear,
}

/// For each slot, or each row of a verified step, a *page*: the parts before [`Part::State`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pages {
    /// Each part of this layer's first page. With no header, that one's is the states' instead.
    pub addresses: [u64; Self::PARTS],
    /// The distance to the next page's, or 0 for a part that is not there.
    pub slot_bytes: [u32; Self::PARTS],
    /// The distance to the next layer's.
    pub layer_bytes: u64,
    /// With shared cursors, an i32 for each slot: its oldest entry's row. With linear ones, a byte for
    /// each row of the batch: whether it flushes.
    pub starts: u64,
    /// With either, likewise an i32 of live entries.
    pub lives: u64,
    /// Who keeps the cursors.
    pub cursors: Cursors,
    /// Rows of the ring, or 0 if there is none.
    pub ring_rows: u32,
    /// The most live entries.
    pub window: u32,
    /// The distance between the i32s of `starts`, and of `lives`.
    pub cursor_bytes: u32,
}

impl Pages {
    /// How many parts a page can have.
    pub const PARTS: usize = Part::State as usize;

    /// Whether the pages have a part.
    #[inline(always)]
    pub fn has(&self, part: Part) -> bool {
        self.slot_bytes[part as usize] != 0
    }

    /// The address of a part of one page.
    #[inline(always)]
    pub fn at(&self, part: Part, index: u32) -> u64 {
        self.addresses[part as usize] + u64::from(index) * u64::from(self.slot_bytes[part as usize])
    }

    /// A number above 1 that tells a page from all others.
    #[inline(always)]
    pub fn id(&self, index: u32) -> u64 {
        self.addresses[Part::Header as usize] + u64::from(index)
    }

    /// The address of the scale of one row of a slot's state.
    #[inline(always)]
    pub fn scale(&self, slot: u32, row: u32) -> u64 {
        self.at(Part::Scales, slot) + u64::from(4 * row)
    }

    /// The pages `layers` layers further on.
    #[inline(always)]
    pub fn skip_layers(mut self, layers: u32) -> Self {
        for part in 0..Self::PARTS {
            self.addresses[part] += u64::from(layers) * self.layer_bytes;
        }
        self
    }

    /// Has the emulator check that no row of the call writes a slot that another uses.
    #[inline(always)]
    pub fn claim(&self, row: u32, read: Option<u32>, written: Option<u32>) {
        if let Some(slot) = read {
            memory::claim(self.id(slot), row, false);
        }
        if let Some(slot) = written {
            memory::claim(self.id(slot), row, true);
        }
    }
}
