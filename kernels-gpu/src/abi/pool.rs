//! One layer of a state cache, as kernels see it.

use bytemuck::{Pod, Zeroable};

use super::Array;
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
}

/// Where a ring's entries are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Cursor {
    /// The ring row of the oldest entry.
    pub start: u32,
    /// Entries that are part of the state.
    pub live: u32,
    /// Entries after those, from the last step, that have not been accepted or rejected.
    pub pending: u32,
    /// Warps of the running kernel that have read this. It is 0 between kernels.
    pub readers: u32,
}

/// For each slot, or each row of a verified step, a *page*: a [`Cursor`], then an 8-bit state's
/// scales, then a ring of recent tokens. Each part is dense and aligned to 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pages {
    /// This layer's first page, or 0 if there are none.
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
    /// The address of a page, and so of its cursor.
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

    /// Reads a cursor. Rows that wrongly share a slot cannot make it point outside the ring.
    ///
    /// # Safety
    /// The page must exist, and have a ring.
    #[inline(always)]
    pub unsafe fn cursor(&self, index: u32) -> Cursor {
        // SAFETY: the caller's promise.
        let cursor: Cursor = unsafe { memory::load(self.page(index)) };
        Cursor { live: cursor.live.min(self.window), ..cursor }
    }

    /// As [`Self::cursor`], as a hint while a prior kernel may still be moving it.
    ///
    /// # Safety
    /// As for [`Self::cursor`].
    #[inline(always)]
    pub unsafe fn likely_cursor(&self, index: u32) -> Cursor {
        // SAFETY: the caller's promise.
        let [start, live] = [0, 4].map(|field| unsafe { memory::peek(self.page(index) + field) });
        Cursor { start, live: live.min(self.window), ..Cursor::default() }
    }

    /// Moves a cursor, leaving its count of readers alone.
    ///
    /// # Safety
    /// As for [`Self::cursor`].
    #[inline(always)]
    pub unsafe fn set_cursor(&self, index: u32, start: u32, live: u32, pending: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            memory::store(self.page(index), [self.wrap(start), live]);
            memory::store(self.page(index) + 8, pending);
        }
    }

    /// Empties a slot's ring, if it has one: for when its state is replaced.
    ///
    /// # Safety
    /// The slot must exist.
    #[inline(always)]
    pub unsafe fn clear_cursor(&self, slot: u32) {
        if self.ring_rows > 0 {
            // SAFETY: the caller's promise.
            unsafe { self.set_cursor(slot, 0, 0, 0) };
        }
    }

    /// Counts one of the `readers` warps that read a cursor, after it has, and gives how many came
    /// before it. The last may then move the cursor.
    ///
    /// # Safety
    /// As for [`Self::cursor`].
    #[inline(always)]
    pub unsafe fn count_reader(&self, index: u32, readers: u32) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { memory::atomic_count(self.page(index) + 12, readers - 1) }
    }

    /// A ring row, given one that is less than a lap too far.
    #[inline(always)]
    pub fn wrap(&self, row: u32) -> u32 {
        if row >= self.ring_rows { row - self.ring_rows } else { row }
    }
}
