//! The header of a page: where its ring's entries are, and what last happened to its slot.

use core::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::{Cursors, Pages, Part};
use crate::isa::memory;

/// Where a ring's entries are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The ring row of the oldest entry.
    pub start: u32,
    /// Entries that are part of the state.
    pub live: u32,
    /// Entries after those, from the last step, that have not been accepted or rejected. A linear ring has
    /// none, and says here whether it must flush.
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

    /// Whether this is its first byte.
    #[inline(always)]
    pub fn starts_with(self, byte: u32) -> bool {
        self.0 == byte
    }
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

/// All zeros is an empty slot.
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
    /// In records, the [`Pages::id`] of the slot that the row was verified from, until it is committed.
    pub verified: u64,
}

/// Each of these needs the page to exist. With no header, a mark reads as empty and nothing is written.
#[allow(clippy::missing_safety_doc, reason = "the comment above covers them all")]
impl Pages {
    /// The cursor of some bits. None can make it point outside the ring.
    #[inline(always)]
    pub fn inside_ring(&self, bits: u32) -> Cursor {
        let Cursor { start, live, pending } = Cursor::from_bits(bits);
        Cursor {
            start: start.min(self.ring_rows.saturating_sub(1)),
            live: live.min(self.window),
            pending,
        }
    }

    /// The bits of the cursor of a page that has a ring, or of a row if that is linear.
    #[inline(always)]
    unsafe fn cursor_bits(&self, index: u32) -> u32 {
        if self.cursors == Cursors::Own {
            // SAFETY: a ring with its own cursors has headers.
            return unsafe { self.own_cursor_bits(index) };
        }
        let entry = |address: u64, bytes: u32| {
            // SAFETY: the caller's tables have an entry for each slot, or if they are linear for each row.
            unsafe { memory::load_narrow(address, bytes) }.min(0xff)
        };
        let offset = u64::from(self.cursor_bytes) * u64::from(index);
        let live = entry(self.lives + offset, 4);
        match self.cursors {
            Cursors::Linear => {
                Cursor { start: 0, live, pending: entry(self.starts + u64::from(index), 1) }
            }
            _ => Cursor { start: entry(self.starts + offset, 4), live, pending: 0 },
        }
        .to_bits()
    }

    /// Reads that cursor.
    #[inline(always)]
    pub unsafe fn cursor(&self, index: u32) -> Cursor {
        // SAFETY: the page exists.
        self.inside_ring(unsafe { self.cursor_bits(index) })
    }

    /// As [`Self::cursor`] with the ring's own, as a hint while a prior kernel may still be moving it.
    #[inline(always)]
    pub unsafe fn likely_cursor(&self, index: u32) -> Cursor {
        // SAFETY: a ring with its own cursors has headers.
        self.inside_ring(unsafe { memory::peek(self.at(Part::Header, index)) })
    }

    /// Whether a slot's ring has entries that are neither accepted nor rejected.
    #[inline(always)]
    pub unsafe fn has_pending(&self, slot: u32) -> bool {
        let has_own = self.ring_rows > 0 && self.cursors == Cursors::Own;
        // SAFETY: the page exists, and has such a ring.
        has_own && Cursor::from_bits(unsafe { self.cursor_bits(slot) }).pending > 0
    }

    /// The bits of the ring's own cursor. The page must have a header.
    #[inline(always)]
    pub unsafe fn own_cursor_bits(&self, index: u32) -> u32 {
        // SAFETY: the cursor and the count start the header.
        unsafe { memory::atomic_load(self.at(Part::Header, index)) as u32 }
    }

    /// Counts a thread that has read those bits, if that is `wanted`, and gives how many came before it.
    /// The last may move them.
    ///
    /// The cursor and the count are one word, to which every access is atomic. All threads agree on the
    /// order of those, so each read comes before its count and before the move, with no fence.
    #[inline(always)]
    pub unsafe fn count_reader(&self, wanted: bool, index: u32) -> u32 {
        // SAFETY: that word starts the header.
        (unsafe { memory::atomic_add_if(wanted, self.at(Part::Header, index), 1 << 32) } >> 32)
            as u32
    }

    /// Moves a cursor, whose start may be up to a lap too far, and leaves it no readers.
    #[inline(always)]
    pub unsafe fn set_cursor(&self, index: u32, cursor: Cursor) {
        if self.has(Part::Header) {
            // SAFETY: that word starts the header.
            unsafe {
                memory::atomic_store(
                    self.at(Part::Header, index),
                    self.wrapped(cursor).to_bits().into(),
                )
            };
        }
    }

    /// The same cursor, if its start is up to a lap too far.
    #[inline(always)]
    pub fn wrapped(&self, cursor: Cursor) -> Cursor {
        let laps = if cursor.start >= self.ring_rows.max(1) { self.ring_rows } else { 0 };
        Cursor { start: cursor.start - laps, ..cursor }
    }

    #[inline(always)]
    unsafe fn get<T: Pod>(&self, index: u32, offset: usize) -> T {
        // SAFETY: only a header that is there is read, at one of its fields.
        unsafe {
            memory::load_if(self.has(Part::Header), self.at(Part::Header, index) + offset as u64)
        }
    }

    #[inline(always)]
    unsafe fn set<T: Pod>(&self, index: u32, offset: usize, value: T) {
        if self.has(Part::Header) {
            // SAFETY: the header is there, and the offset is one of its fields'.
            unsafe { memory::store(self.at(Part::Header, index) + offset as u64, value) };
        }
    }

    /// Notes that a slot's state has been replaced, which empties its ring.
    #[inline(always)]
    pub unsafe fn note_replaced(&self, slot: u32) {
        // SAFETY: the page exists.
        unsafe {
            self.set_cursor(slot, Cursor::default());
            self.set_mark(slot, Marked::State, Mark::STORED);
        }
    }

    /// Reads a mark.
    #[inline(always)]
    pub unsafe fn mark(&self, slot: u32, which: Marked) -> Mark {
        // SAFETY: the page exists.
        unsafe { self.get(slot, which as usize) }
    }

    /// Writes a mark.
    #[inline(always)]
    pub unsafe fn set_mark(&self, slot: u32, which: Marked, mark: Mark) {
        // SAFETY: the page exists.
        unsafe { self.set(slot, which as usize, mark) };
    }

    /// Marks a conv state as having `count` pending inputs.
    #[inline(always)]
    pub unsafe fn set_conv_pending(&self, slot: u32, count: u32) {
        // SAFETY: the page exists.
        unsafe {
            self.set_mark(slot, Marked::Conv, Mark::SPECULATED);
            self.set(slot, offset_of!(Header, conv_pending), count);
        }
    }

    /// Reads [`Header::verified`].
    #[inline(always)]
    pub unsafe fn verified(&self, row: u32) -> u64 {
        // SAFETY: the page exists.
        unsafe { self.get(row, offset_of!(Header, verified)) }
    }

    /// Writes [`Header::verified`].
    #[inline(always)]
    pub unsafe fn set_verified(&self, row: u32, id: u64) {
        // SAFETY: the page exists.
        unsafe { self.set(row, offset_of!(Header, verified), id) };
    }
}
