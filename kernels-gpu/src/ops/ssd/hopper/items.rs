//! Which items a block takes, and which of their tokens.
//!
//! With many items, clusters take them in [`rounds`](crate::recurrence::rounds).
//!
//! With too few to fill the GPU, each has a cluster, whose blocks take a *part* of its tokens each.
//! A block runs *silently* through the tokens before its part: it carries S and computes no outputs,
//! which is faster. So the parts exchange nothing, and the bits are those of an unsplit item.
//!
//! Silent runs limit that to about twice the speed. If the bits may differ, a block instead runs silently
//! through only the part before its own, from zero, and the blocks then `relay` their states.
//!
//! If even two blocks for each are too many, a cluster has a *bundle* of items. Its first block takes a
//! short first part of each in turn, and every other block the rest of one.

use core::ops::Range;

use super::CHUNK;
use crate::isa::thread;
use crate::recurrence::rounds::{Rounds, Sharing};
use crate::recurrence::schedule::Packing;

/// The most blocks that split an item.
pub const MAX_PARTS: usize = 8;
/// A sequence is relayed only if it has this many chunks for each part, so that no part is empty.
pub const RELAYED_CHUNKS: u32 = 4;

/// How the grid shares the work.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    /// Items in a head.
    pub strips: u32,
    /// 2 if neighbouring items are unsplit and of one group, and share the loads of B and C.
    pub sharers: u32,
    /// Blocks that split each item. If there are several, the grid must have a bundle for every item.
    pub parts: u32,
    /// Items in a bundle. With several, there must be two parts.
    pub bundle: u32,
    /// Where each part starts, in 65,536ths of the sequence.
    pub starts: [u32; MAX_PARTS],
    /// Whether long sequences are relayed. No part may then be under half of the mean.
    pub relays: bool,
    /// Whether to sort the rows, which must then be [few enough](crate::recurrence::rounds::MAX_SORTED_ROWS).
    pub sorts: bool,
}

/// One strip of one head, in one of the packing's `rows()`.
#[derive(Clone, Copy)]
pub struct Item {
    pub row: u32,
    pub head: u32,
    pub strip: u32,
}

/// The running block's items. A whole warp goes through them together.
pub(super) struct Items(Rounds);

impl Items {
    /// This reads no memory, and so ignores `sorts`.
    #[inline(always)]
    pub fn unsorted(partition: &Partition, heads: u32) -> Self {
        // A later part's one item is the one that the first block gets in this round.
        let round = if partition.bundle > 1 { thread::cluster_rank().saturating_sub(1) } else { 0 };
        Self(Rounds::unsorted(round, partition.sharing(heads)))
    }

    #[inline(always)]
    pub fn new(partition: &Partition, packing: &Packing, heads: u32) -> Self {
        match partition.sorts {
            true => Self(Rounds::new(packing, partition.sharing(heads), true)),
            false => Self::unsorted(partition, heads),
        }
    }

    #[inline(always)]
    pub fn next(&mut self, partition: &Partition, packing: &Packing, heads: u32) -> Option<Item> {
        let [row, index] = self.0.next(packing, partition.sharing(heads))?;
        if partition.part() > 0 {
            self.0.finish();
        }
        Some(Item { row, head: index / partition.strips, strip: index % partition.strips })
    }
}

impl Partition {
    /// Blocks that work on one bundle. A cluster has `sharers` such teams.
    #[inline(always)]
    pub fn team(&self) -> u32 {
        self.parts + self.bundle - 1
    }

    #[inline(always)]
    fn sharing(&self, heads: u32) -> Sharing {
        let [takers, own] = [thread::blocks(), thread::block()].map(|blocks| blocks / self.team());
        Sharing { in_row: heads * self.strips, takers, own, together: self.sharers }
    }

    /// Which part the running block has.
    #[inline(always)]
    pub(super) fn part(&self) -> u32 {
        thread::cluster_rank().min(self.parts - 1)
    }

    /// How many items the running block has a part of, at most, if they are split.
    #[inline(always)]
    pub(super) fn own_parts(&self) -> u32 {
        if self.part() == 0 { self.bundle } else { 1 }
    }

    /// The running block's share of a sequence.
    #[inline(always)]
    pub(super) fn leg(&self, sequence: Range<u32>) -> Leg {
        let (chunks, part) = ((sequence.end - sequence.start).div_ceil(CHUNK), self.part());
        let start = |part: u32| {
            let fraction = u64::from(self.starts[part as usize % MAX_PARTS]);
            let share = ((u64::from(chunks) * fraction + (1 << 15)) >> 16) as u32;
            // Starting an item takes about as long as a chunk, and a bundle's first block does it often.
            sequence.start + share.saturating_sub((self.bundle > 1).into()) * CHUNK
        };
        let is_relayed = self.relays && part > 0 && chunks >= RELAYED_CHUNKS * self.parts;
        Leg {
            silent_from: if is_relayed { start(part - 1) } else { sequence.start },
            own: start(part)..if part + 1 < self.parts { start(part + 1) } else { u32::MAX },
            is_relayed,
        }
    }
}

/// The tokens at which a block's chunks of a sequence may start.
pub(super) struct Leg {
    /// Those with no outputs, up to its own.
    pub silent_from: u32,
    pub own: Range<u32>,
    /// The relay comes between the two.
    pub is_relayed: bool,
}
