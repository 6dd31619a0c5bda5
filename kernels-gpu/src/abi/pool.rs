//! One layer of a state cache, as kernels see it.

use super::{Array, Fault};
use crate::isa::memory;

/// One layer of a state cache: dense states, a fixed distance apart.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// Indexed by slot, then by element of the slot's state.
    pub states: Array<2>,
    /// The rest of each slot.
    pub pages: Pages,
    /// How many slots there are.
    pub slots: u32,
    /// A slot whose index means padding, or -1.
    pub null_slot: i32,
    /// Which of the cache's layers this is.
    pub layer: u32,
}

/// What a slot index read on the device turns out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// A slot of the pool.
    Slot(u32),
    /// Negative, or the null slot.
    Padding,
    /// Past the pool's end.
    OutOfRange,
}

impl Lookup {
    /// The slot, if it is one.
    #[inline(always)]
    pub fn slot(self) -> Option<u32> {
        if let Self::Slot(slot) = self { Some(slot) } else { None }
    }
}

impl Pool {
    /// Classifies a slot index.
    #[inline(always)]
    pub fn lookup(&self, index: i64) -> Lookup {
        if index < 0 || index == i64::from(self.null_slot) {
            Lookup::Padding
        } else if index < i64::from(self.slots) {
            Lookup::Slot(index as u32)
        } else {
            Lookup::OutOfRange
        }
    }

    /// Why a slot's base state is not its whole state, if it is not.
    ///
    /// # Safety
    /// The slot must exist.
    #[inline(always)]
    unsafe fn unfolded(&self, slot: u32) -> Option<Fault> {
        // SAFETY: the caller's promise.
        match (self.pages.ring_rows > 0).then(|| unsafe { self.pages.cursor(slot) }) {
            Some(cursor) if cursor.pending > 0 => Some(Fault::NotAccepted),
            Some(cursor) if cursor.live > 0 => Some(Fault::RingNotFolded),
            _ => None,
        }
    }

    /// The slot whose whole state a row reads, if it is not padding. Otherwise, the fault.
    ///
    /// # Safety
    /// The pool must be live.
    #[inline(always)]
    pub unsafe fn whole_state(&self, index: i64) -> Result<Option<u32>, Fault> {
        match self.lookup(index) {
            // SAFETY: the caller's promise, and the slot is in range.
            Lookup::Slot(slot) => unsafe { self.unfolded(slot) }.map_or(Ok(Some(slot)), Err),
            Lookup::Padding => Ok(None),
            Lookup::OutOfRange => Err(Fault::SlotOutOfRange),
        }
    }
}

/// For each slot, or each row of a verified step, a *page*: a [`Header`](super::Header), and
/// then any ring's steps, x and B, scales and conv state. Each part is dense and aligned to 128 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pages {
    /// This layer's first page, or 0 for records that were not given.
    pub address: u64,
    /// The distance to the next layer's.
    pub layer_bytes: u64,
    /// The size of a page.
    pub page_bytes: u32,
    /// Offset of `[heads * headdim]` f32 scales.
    pub scales: u32,
    /// Offset of the ring's `[heads, ring_rows]` f32 step sizes.
    pub steps: u32,
    /// Offset of its `[heads, ring_rows, headdim]` 16-bit x.
    pub x: u32,
    /// Offset of its `[groups, ring_rows, dstate]` 16-bit B.
    pub b: u32,
    /// Rows of the ring, or 0 if there is none.
    pub ring_rows: u32,
    /// The most live entries.
    pub window: u32,
}

impl Pages {
    /// The address of a page, and so of its header.
    #[inline(always)]
    pub fn page(&self, index: u32) -> u64 {
        self.address + u64::from(index) * u64::from(self.page_bytes)
    }

    /// The address of the scale of one row of a slot's state.
    #[inline(always)]
    pub fn scale(&self, slot: u32, row: u32) -> u64 {
        self.page(slot) + u64::from(self.scales + 4 * row)
    }

    /// The pages `layers` layers further on.
    #[inline(always)]
    pub fn skip_layers(self, layers: u32) -> Self {
        Self { address: self.address + u64::from(layers) * self.layer_bytes, ..self }
    }

    /// Has the emulator check that no row of the call writes a slot that another uses.
    #[inline(always)]
    pub fn claim(&self, row: u32, read: Option<u32>, written: Option<u32>) {
        if let Some(slot) = read {
            memory::claim(self.page(slot), row, false);
        }
        if let Some(slot) = written {
            memory::claim(self.page(slot), row, true);
        }
    }
}
