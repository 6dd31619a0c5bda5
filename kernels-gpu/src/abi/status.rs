//! The word through which kernels report bad input that only they can see.

use core::fmt;

use crate::isa::memory;

/// Bad input found on the device.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A slot index is past the end of the cache.
    SlotOutOfRange = 1,
    /// `cu_seqlens` is negative, decreases, or runs past the last token.
    BadSequenceBounds = 2,
    /// `cu_snapshots` is out of order or range, or offsets decrease or pass the sequence's end.
    BadSnapshots = 3,
    /// A decode row has more tokens than the call allows.
    TooManyTokens = 4,
    /// An index or count that is not a slot is out of range.
    IndexOutOfRange = 5,
}

impl Fault {
    const ALL: [Self; 5] = [
        Self::SlotOutOfRange,
        Self::BadSequenceBounds,
        Self::BadSnapshots,
        Self::TooManyTokens,
        Self::IndexOutOfRange,
    ];
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SlotOutOfRange => "a slot index is past the end of the cache",
            Self::BadSequenceBounds => "cu_seqlens is negative, decreases or passes the last token",
            Self::BadSnapshots => "its snapshots are out of order or out of range",
            Self::TooManyTokens => "it has more tokens than the step allows",
            Self::IndexOutOfRange => "an index into another table is out of range",
        })
    }
}

/// The address of a `u64` that is 0 while all is well.
///
/// Reports are merged by maximum with the row inverted, so the lowest bad row wins whatever order
/// the blocks ran in.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Status(pub u64);

impl Status {
    /// Records that `row` was skipped.
    ///
    /// # Safety
    /// The address must be that of a live status word.
    #[inline(always)]
    pub unsafe fn report(self, fault: Fault, row: u32) {
        // SAFETY: the caller's promise.
        unsafe { memory::atomic_max(self.0, u64::from(!row) << 32 | fault as u64) }
    }

    /// The fault and row that a status word holds, if any.
    pub fn decode(word: u64) -> Option<(Fault, u32)> {
        let fault = Fault::ALL.into_iter().find(|&fault| fault as u32 == word as u32)?;
        Some((fault, !((word >> 32) as u32)))
    }
}
