//! One layer of a state cache, as kernels see it.

use super::{Array, Fault, Pages};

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

    /// The slot whose whole state a row reads, if it is not padding. Otherwise, the fault.
    #[inline(always)]
    pub fn whole_state(&self, index: i64) -> Result<Option<u32>, Fault> {
        let slot = match self.lookup(index) {
            Lookup::Slot(slot) => slot,
            Lookup::Padding => return Ok(None),
            Lookup::OutOfRange => return Err(Fault::SlotOutOfRange),
        };
        // SAFETY: the slot is in range, and has a ring.
        match (self.pages.ring_rows > 0).then(|| unsafe { self.pages.cursor(slot) }) {
            Some(cursor) if cursor.pending > 0 => Err(Fault::NotAccepted),
            Some(cursor) if cursor.live > 0 => Err(Fault::RingNotFolded),
            _ => Ok(Some(slot)),
        }
    }
}
