//! The start of every page: where its ring's entries are, and what last happened to its slot.

use core::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::Pages;
use crate::isa::memory;

/// Where a ring's entries are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The ring row of the oldest entry.
    pub start: u32,
    /// Entries that are part of the state.
    pub live: u32,
    /// Entries after those, from the last step, that have not been accepted or rejected.
    pub pending: u32,
}

impl Cursor {
    /// A byte for each field.
    #[inline(always)]
    pub fn to_bits(self) -> u32 {
        self.start | self.live << 8 | self.pending << 16
    }

    /// The inverse of [`Self::to_bits`].
    #[inline(always)]
    pub fn from_bits(bits: u32) -> Self {
        Self { start: bits & 0xff, live: bits >> 8 & 0xff, pending: bits >> 16 & 0xff }
    }
}

/// What last happened to a state or a conv state. It lets a kernel refuse a step that is out of order.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Mark(u32);

impl Mark {
    /// Nothing, since the slot was zeroed.
    pub const EMPTY: Self = Self(0);
    /// It was stored.
    pub const STORED: Self = Self(1);
    /// A step started from it, and left its tokens pending.
    pub const SPECULATED: Self = Self(2);
    /// A conv state took in a whole step, whether or not that is accepted.
    pub const AHEAD: Self = Self(3);
}

/// One of a [`Header`]'s marks.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the field of its name")]
pub enum Marked {
    State = offset_of!(Header, state) as u32,
    Conv = offset_of!(Header, conv) as u32,
    BeforePrefill = offset_of!(Header, before_prefill) as u32,
}

/// The first bytes of a page. All zeros is an empty slot.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Header {
    /// The bits of a [`Cursor`].
    pub cursor: u32,
    /// Warps of the running kernel that have read the cursor. It is 0 between kernels.
    pub readers: u32,
    /// The state's mark.
    pub state: Mark,
    /// The conv state's.
    pub conv: Mark,
    /// How many inputs the last speculative step left in the conv state.
    pub conv_pending: u32,
    /// A copy of one mark, which stays put while a prefill's blocks change the original.
    pub before_prefill: Mark,
    /// In records, the page of the slot that the row was verified from, until it is committed.
    pub verified: u64,
}

/// Each of these needs the page to exist.
#[allow(clippy::missing_safety_doc, reason = "the comment above covers them all")]
impl Pages {
    #[inline(always)]
    fn inside_ring(&self, bits: u32) -> Cursor {
        let Cursor { start, live, pending } = Cursor::from_bits(bits);
        Cursor { start: start.min(self.ring_rows - 1), live: live.min(self.window), pending }
    }

    /// Reads the cursor of a page that has a ring. No bits can make it point outside that.
    #[inline(always)]
    pub unsafe fn cursor(&self, index: u32) -> Cursor {
        // SAFETY: the caller's promise.
        self.inside_ring(unsafe { memory::atomic_load(self.page(index)) } as u32)
    }

    /// As [`Self::cursor`], as a hint while a prior kernel may still be moving it.
    #[inline(always)]
    pub unsafe fn likely_cursor(&self, index: u32) -> Cursor {
        // SAFETY: the caller's promise.
        self.inside_ring(unsafe { memory::peek(self.page(index)) })
    }

    /// Counts a warp that has read the cursor, and gives how many came before it. The last may move it.
    ///
    /// The cursor and the count are one 64-bit word, to which every access is atomic. All threads
    /// agree on the order of those, so each read comes before its count and before the move, with no
    /// fence.
    #[inline(always)]
    pub unsafe fn count_reader(&self, index: u32) -> u32 {
        // SAFETY: the caller's promise.
        (unsafe { memory::atomic_add(self.page(index), 1 << 32) } >> 32) as u32
    }

    /// Moves a cursor, whose start may be up to a lap too far, and leaves it no readers.
    #[inline(always)]
    pub unsafe fn set_cursor(&self, index: u32, cursor: Cursor) {
        let laps = if cursor.start >= self.ring_rows { self.ring_rows } else { 0 };
        let bits = Cursor { start: cursor.start - laps, ..cursor }.to_bits();
        // SAFETY: the caller's promise.
        unsafe { memory::atomic_store(self.page(index), bits.into()) };
    }

    /// Notes that a slot's state has been replaced, which empties its ring.
    #[inline(always)]
    pub unsafe fn note_replaced(&self, slot: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            memory::atomic_store(self.page(slot), 0);
            self.set_mark(slot, Marked::State, Mark::STORED);
        }
    }

    /// Reads a mark.
    #[inline(always)]
    pub unsafe fn mark(&self, slot: u32, which: Marked) -> Mark {
        // SAFETY: the caller's promise.
        unsafe { memory::load(self.page(slot) + which as u64) }
    }

    /// Writes a mark.
    #[inline(always)]
    pub unsafe fn set_mark(&self, slot: u32, which: Marked, mark: Mark) {
        // SAFETY: the caller's promise.
        unsafe { memory::store(self.page(slot) + which as u64, mark) };
    }

    /// Marks a conv state as having `count` pending inputs.
    #[inline(always)]
    pub unsafe fn set_conv_pending(&self, slot: u32, count: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            self.set_mark(slot, Marked::Conv, Mark::SPECULATED);
            memory::store(self.page(slot) + offset_of!(Header, conv_pending) as u64, count);
        }
    }

    /// Reads [`Header::verified`].
    #[inline(always)]
    pub unsafe fn verified(&self, row: u32) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { memory::load(self.page(row) + offset_of!(Header, verified) as u64) }
    }

    /// Writes [`Header::verified`].
    #[inline(always)]
    pub unsafe fn set_verified(&self, row: u32, page: u64) {
        // SAFETY: the caller's promise.
        unsafe { memory::store(self.page(row) + offset_of!(Header, verified) as u64, page) };
    }
}
