//! Which slots are in use, and the handles that prove it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};

use crate::runtime::error::require;
use crate::{Error, Result};

/// A claim on one slot of one cache. Once the slot is freed, using the handle is an error, even if
/// the slot has been handed out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    cache: u64,
    index: usize,
    generation: u64,
}

/// Names a slot: a [`Slot`], or for a caller that hands slots out itself, a plain `usize`.
pub trait SlotId: Copy + sealed::Sealed {}

impl SlotId for Slot {}
impl SlotId for usize {}

mod sealed {
    pub trait Sealed {
        /// The index, if it is that of a slot which may be used.
        fn index(self, slots: &super::Slots) -> crate::Result<usize>;
    }
}

impl sealed::Sealed for Slot {
    fn index(self, slots: &Slots) -> Result<usize> {
        let Self { cache, index, generation } = self;
        if cache != slots.cache {
            Err(Error::ForeignSlot { index })
        } else if generation != slots.generations[index] {
            Err(Error::StaleSlot { index })
        } else {
            Ok(index)
        }
    }
}

impl sealed::Sealed for usize {
    fn index(self, slots: &Slots) -> Result<usize> {
        let count = slots.capacity + usize::from(slots.null_slot.is_some());
        require!(
            self < count && Some(self) != slots.null_slot,
            "slot",
            self,
            "be below {count}, and not the null slot"
        );
        Ok(self)
    }
}

/// Which tokens a state has seen.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Origin {
    /// How many.
    pub tokens: u64,
    /// Their hash, keyed by the salt.
    pub digest: [u8; 32],
    /// The hash of what else the state depends on.
    pub salt: [u8; 32],
}

/// What a slot's owner has said of it.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "checkpoint"), allow(dead_code, reason = "only an export reads it"))]
pub enum Note {
    Holds(Origin),
    /// It is in a step, or in one that was given up: some layers may have run that and others not.
    InStep,
}

/// It grows with the slots that have been handed out, and not with the cache.
#[derive(Debug)]
pub struct Slots {
    cache: u64,
    /// How many times each slot has been freed, up to the first that was never handed out.
    generations: Vec<u64>,
    /// The next to be handed out is last.
    freed: Vec<usize>,
    notes: HashMap<usize, Note>,
    null_slot: Option<usize>,
    capacity: usize,
    in_use: usize,
}

impl Slots {
    pub fn new(count: usize, null_slot: Option<usize>) -> Self {
        static CACHES: AtomicU64 = AtomicU64::new(0);
        let (generations, freed, notes) = Default::default();
        let cache = CACHES.fetch_add(1, Ordering::Relaxed);
        let capacity = count - usize::from(null_slot.is_some());
        Self { cache, generations, freed, notes, null_slot, capacity, in_use: 0 }
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use
    }

    pub fn allocate(&mut self) -> Result<Slot> {
        if self.available() == 0 {
            return Err(Error::CacheFull { capacity: self.capacity });
        }
        let index = self.freed.pop().unwrap_or_else(|| {
            let next = self.generations.len();
            let index = next + usize::from(Some(next) == self.null_slot);
            self.generations.resize(index + 1, 0);
            index
        });
        self.in_use += 1;
        Ok(Slot { cache: self.cache, index, generation: self.generations[index] })
    }

    pub fn free(&mut self, slot: Slot) -> Result<()> {
        let index = self.index(slot)?;
        self.generations[index] += 1;
        self.freed.push(index);
        self.notes.remove(&index);
        self.in_use -= 1;
        Ok(())
    }

    pub fn set_note(&mut self, slot: Slot, note: Note) -> Result<()> {
        self.notes.insert(self.index(slot)?, note);
        Ok(())
    }

    #[cfg(feature = "checkpoint")]
    pub fn note(&self, slot: impl SlotId) -> Result<Option<Note>> {
        Ok(self.notes.get(&self.index(slot)?).copied())
    }

    /// The index of a live slot.
    pub fn index(&self, slot: impl SlotId) -> Result<usize> {
        slot.index(self)
    }

    /// The indices of live, distinct slots.
    pub fn indices(&self, slots: &[impl SlotId]) -> Result<Vec<i32>> {
        let mut seen = HashSet::with_capacity(slots.len());
        let distinct = |&slot| match self.index(slot)? {
            index if seen.insert(index) => Ok(index as i32),
            index => Err(Error::DuplicateSlot { index }),
        };
        slots.iter().map(distinct).collect()
    }
}
