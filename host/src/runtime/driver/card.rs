//! What a device is, and which kernels it can run.

use ferromamba_kernels::entry::Entry;
use ferromamba_kernels::isa::target::Target;

#[cfg(feature = "emulator")]
use crate::{Error, Result};

/// The most blocks in a cluster that every card with clusters allows.
pub const MAX_CLUSTER_BLOCKS: usize = 8;

/// What a [`Device`](crate::Device) is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// Major and minor: `(9, 0)` is Hopper.
    pub compute_capability: (u32, u32),
    /// How many SMs it has.
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes_per_block: usize,
    /// Whether this is the emulator, whose times mean nothing.
    pub is_emulator: bool,
    /// For each size of cluster from 1, how many can have an SM for each block.
    pub(crate) clusters: [u32; MAX_CLUSTER_BLOCKS],
    /// Its memory's nominal bandwidth.
    pub(crate) dram_bytes_per_ns: f32,
}

/// A kind of card, for the emulator to model.
#[cfg(feature = "emulator")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Card {
    compute_capability: (u32, u32),
    shared_bytes_per_block: usize,
    multiprocessors: usize,
}

#[cfg(feature = "emulator")]
impl Card {
    /// The card of a compute capability: 80, 86, 89, 90, 100 or 120. It has only four SMs, so that small
    /// tests still give each persistent block several items.
    pub fn sm(capability: u32) -> Result<Self> {
        // From the table of compute capabilities in the CUDA programming guide.
        let shared_kib: usize = match capability {
            80 => 163,
            86 | 89 | 120 => 99,
            90 | 100 => 227,
            _ => return Err(Error::invalid("sm", "be 80, 86, 89, 90, 100 or 120", capability)),
        };
        Ok(Self {
            compute_capability: (capability / 10, capability % 10),
            shared_bytes_per_block: shared_kib << 10,
            multiprocessors: 4,
        })
    }

    /// Sets how many SMs it has, from 2 to 1,024.
    pub fn multiprocessors(self, multiprocessors: usize) -> Self {
        Self { multiprocessors, ..self }
    }
}

impl DeviceInfo {
    #[cfg(feature = "emulator")]
    pub(crate) fn emulating(card: Card) -> Result<Self> {
        let Card { compute_capability, shared_bytes_per_block, multiprocessors } = card;
        if !(2..=1024).contains(&multiprocessors) {
            return Err(Error::invalid("multiprocessors", "be in 2..=1024", multiprocessors));
        }
        Ok(Self {
            name: "emulator".into(),
            compute_capability,
            multiprocessors,
            shared_bytes_per_block,
            is_emulator: true,
            clusters: std::array::from_fn(|index| (multiprocessors / (index + 1)) as u32),
            // For each SM, an H100's.
            dram_bytes_per_ns: 25.4 * multiprocessors as f32,
        })
    }

    /// The same device, held to another card's instructions and shared memory.
    #[cfg(all(feature = "cli", feature = "cuda"))]
    pub(crate) fn posing_as(self, card: Card) -> Self {
        let (major, minor) = card.compute_capability;
        if card.compute_capability == self.compute_capability {
            return self;
        }
        Self {
            name: format!("{} as sm_{major}{minor}", self.name),
            compute_capability: card.compute_capability,
            shared_bytes_per_block: card.shared_bytes_per_block.min(self.shared_bytes_per_block),
            ..self
        }
    }

    /// How many clusters of `blocks` can have an SM for each block.
    pub(crate) fn clusters_at_once(&self, blocks: u32) -> u32 {
        self.clusters[blocks as usize - 1]
    }

    /// The build of a kernel that it runs with this much shared memory, or why there is none.
    pub(crate) fn target(
        &self,
        entry: &Entry,
        shared_bytes: usize,
    ) -> std::result::Result<Target, String> {
        let (target, most) =
            (target_on(entry, self.compute_capability)?, self.shared_bytes_per_block);
        let too_much =
            || format!("it needs {shared_bytes} bytes of shared memory, and a block has {most}");
        (shared_bytes <= most).then_some(target).ok_or_else(too_much)
    }
}

/// The build of a kernel that such a card loads, or why there is none.
pub fn target_on(entry: &Entry, (major, minor): (u32, u32)) -> std::result::Result<Target, String> {
    entry.target_on((major, minor)).ok_or_else(|| {
        let oldest = entry.targets.iter().min().expect("a kernel has a build");
        format!("it needs compute capability {}, not {major}.{minor}", oldest.capabilities())
    })
}
