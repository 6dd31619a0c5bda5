//! The table through which kernels report what only they can see.

use core::fmt;

use crate::isa::memory;

macro_rules! faults {
    ($($fault:ident = $code:literal: $message:literal,)+) => {
        /// What a kernel found wrong with one row of a batch.
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Fault {
            $(#[doc = concat!("It is reported as \"", $message, "\".")] $fault = $code,)+
        }

        impl Fault {
            const ALL: &[Self] = &[$(Self::$fault),+];
        }

        impl fmt::Display for Fault {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$fault => $message,)+
                })
            }
        }
    };
}

// Of one row's faults the highest is kept, so a cause comes after what it leads to.
faults! {
    NotFinite = 1: "its largest logit is not finite",
    StateOverflow = 2: "its state is too large for f16, and was stored as infinity",
    StaleRecords = 3: "its records are not from this state: they were committed before, or verified \
        from another slot, or the slot has changed since",
    RingNotFolded = 4: "its slot's ring has live entries: `Materialize` it first",
    NotAccepted = 5: "its last step's tokens are still pending: `Accept` them first",
    ConvOutOfStep = 6: "its conv and its scan disagree on whether the step's tokens are pending",
    SlotInUse = 7: "its slot holds a state: give `has_initial_states`, or `reset` the slot",
    SlotOutOfRange = 8: "a slot index is past the end of the cache",
    BadSequenceBounds = 9: "`cu_seqlens` is negative, decreases or passes the last token",
    BadSnapshots = 10: "its snapshots are out of order or out of range",
    TooManyTokens = 11: "it has more tokens than the step allows",
    IndexOutOfRange = 12: "an index into another table is out of range",
}

/// The address of a `u64` that is 0 while all is well, and after it [`Self::ENTRIES`] more.
///
/// A row's entry is its index modulo that. Reports are merged by maximum with the row inverted, so
/// the result does not depend on the order in which blocks ran.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Status(pub u64);

impl Status {
    /// Rows that have an entry to themselves.
    pub const ENTRIES: u32 = 1 << 14;
    /// The size of it all.
    pub const BYTES: usize = 8 * (1 + Self::ENTRIES as usize);

    /// Records a row's fault.
    #[inline(always)]
    pub fn report(self, fault: Fault, row: u32) {
        let word = u64::from(!row) << 32 | fault as u64;
        // SAFETY: a status is a live table, and the entry is one of its own.
        unsafe {
            memory::atomic_max(self.0, word);
            memory::atomic_max(self.0 + u64::from(8 + 8 * (row % Self::ENTRIES)), word);
        }
    }

    /// The row and fault that an entry holds, if any.
    pub fn decode(word: u64) -> Option<(u32, Fault)> {
        let fault = Fault::ALL.iter().find(|&&fault| fault as u32 == word as u32)?;
        Some((!((word >> 32) as u32), *fault))
    }
}
