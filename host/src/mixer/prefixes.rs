//! The states that finished blocks left, for later requests with the same first tokens.

use crate::Result;
use crate::cache::{Slot, StateCache};

#[derive(Debug)]
struct Block {
    /// Every token up to the block's end.
    tokens: Vec<u32>,
    slot: Slot,
}

/// A block's state is megabytes, so there are few, and a list serves. The least recently used
/// comes first.
#[derive(Debug, Default)]
pub struct Prefixes(Vec<Block>);

impl Prefixes {
    /// The slot that holds the state after exactly these tokens.
    pub fn find(&self, tokens: &[u32]) -> Option<Slot> {
        self.0.iter().find(|block| block.tokens == tokens).map(|block| block.slot)
    }

    /// Takes out the longest prefix of `tokens`, and gives its length and slot.
    pub fn take_longest(&mut self, tokens: &[u32]) -> Option<(usize, Slot)> {
        let matches =
            self.0.iter().enumerate().filter(|(_, block)| tokens.starts_with(&block.tokens));
        let (index, _) = matches.max_by_key(|(_, block)| block.tokens.len())?;
        let block = self.0.remove(index);
        Some((block.tokens.len(), block.slot))
    }

    /// Keeps a slot as the state after `tokens`, or frees it if there is one already.
    pub fn insert(&mut self, cache: &mut StateCache<'_>, tokens: &[u32], slot: Slot) -> Result<()> {
        if self.find(tokens).is_some() {
            return cache.free(slot);
        }
        self.0.push(Block { tokens: tokens.into(), slot });
        Ok(())
    }

    /// A free slot, or else that of the least recently used block.
    pub fn allocate(&mut self, cache: &mut StateCache<'_>) -> Result<Slot> {
        if cache.available() == 0 && !self.0.is_empty() {
            cache.free(self.0.remove(0).slot)?;
        }
        cache.allocate()
    }
}
