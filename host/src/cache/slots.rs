//! Which slots are in use, and the handles that prove it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};

/// A claim on one slot of one cache. Once the slot is freed, using the handle is an error, even if
/// the slot has been handed out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    cache: u64,
    index: usize,
    generation: u64,
}

#[derive(Debug)]
pub struct Slots {
    cache: u64,
    /// How many times each slot has been freed.
    generations: Vec<u64>,
    /// The next to be handed out is last.
    free: Vec<usize>,
    capacity: usize,
}

impl Slots {
    pub fn new(count: usize, null_slot: Option<usize>) -> Self {
        static CACHES: AtomicU64 = AtomicU64::new(0);
        let free: Vec<_> = (0..count).rev().filter(|&index| Some(index) != null_slot).collect();
        let cache = CACHES.fetch_add(1, Ordering::Relaxed);
        Self { cache, generations: vec![0; count], capacity: free.len(), free }
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    pub fn allocate(&mut self) -> Result<Slot> {
        let index = self.free.pop().ok_or(Error::CacheFull { capacity: self.capacity })?;
        Ok(Slot { cache: self.cache, index, generation: self.generations[index] })
    }

    pub fn free(&mut self, slot: Slot) -> Result<()> {
        let index = self.index(slot)?;
        self.generations[index] += 1;
        self.free.push(index);
        Ok(())
    }

    /// The index of a live slot.
    pub fn index(&self, Slot { cache, index, generation }: Slot) -> Result<usize> {
        if cache != self.cache {
            Err(Error::ForeignSlot { index })
        } else if generation != self.generations[index] {
            Err(Error::StaleSlot { index })
        } else {
            Ok(index)
        }
    }

    /// The indices of live, distinct slots.
    pub fn indices(&self, slots: &[Slot]) -> Result<Vec<i32>> {
        let mut seen = HashSet::with_capacity(slots.len());
        let distinct = |&slot| match self.index(slot)? {
            index if seen.insert(index) => Ok(index as i32),
            index => Err(Error::DuplicateSlot { index }),
        };
        slots.iter().map(distinct).collect()
    }
}
