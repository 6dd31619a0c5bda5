//! The states that finished blocks left, for later requests with the same salt and first tokens.

use std::collections::{BTreeMap, HashMap};

use blake3::Hash;

use crate::Result;
use crate::cache::{Note, Origin, Slot, StateCache};

/// Blocks by the hash of all the tokens up to their end.
#[derive(Debug, Default)]
pub struct Prefixes {
    /// Each one's slot, and when it was last used.
    blocks: HashMap<Hash, (Slot, u64)>,
    by_age: BTreeMap<u64, Hash>,
    now: u64,
}

impl Prefixes {
    pub fn find(&self, hash: impl Into<Hash>) -> Option<Slot> {
        self.blocks.get(&hash.into()).map(|&(slot, _)| slot)
    }

    /// Takes a block out, so that nothing evicts it.
    pub fn take(&mut self, block: &Origin) -> Option<Slot> {
        let (slot, used) = self.blocks.remove(&block.digest.into())?;
        self.by_age.remove(&used);
        Some(slot)
    }

    /// Keeps a slot as a block's state, or frees it if there is one already.
    pub fn insert(&mut self, cache: &mut StateCache<'_>, block: Origin, slot: Slot) -> Result<()> {
        if self.find(block.digest).is_some() {
            return cache.free(slot);
        }
        self.now += 1;
        self.blocks.insert(block.digest.into(), (slot, self.now));
        self.by_age.insert(self.now, block.digest.into());
        cache.set_note(slot, Note::Holds(block))
    }

    /// Frees the least recently used block's slot, unless another is free.
    pub fn make_room(&mut self, cache: &mut StateCache<'_>) -> Result<()> {
        let oldest = (cache.available() == 0).then(|| self.by_age.pop_first()).flatten();
        oldest
            .and_then(|(_, hash)| self.blocks.remove(&hash))
            .map_or(Ok(()), |(slot, _)| cache.free(slot))
    }

    /// A slot for a block that is about to be stored, if one can be had.
    pub fn reserve(&mut self, cache: &mut StateCache<'_>) -> Option<Slot> {
        self.make_room(cache).ok()?;
        cache.allocate_with(|cache, slot| cache.set_note(slot, Note::InStep)).ok()
    }
}
