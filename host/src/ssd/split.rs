//! Where a tuned prefill cuts its sequences, when their items are too few to fill the card.

use ferromamba_kernels::ops::ssd::hopper::{MAX_PARTS, RELAYED_CHUNKS};

/// What a chunk costs when it is run silently, against one with outputs. Measured on an H200.
const SILENT_COST: f64 = 0.45;
/// What one block's turn in a relay costs, in chunks.
const RELAY_COST: f64 = 0.5;

/// A way to share items among blocks.
#[derive(Clone, Copy)]
pub struct Split {
    pub parts: u32,
    pub bundle: u32,
    pub relays: bool,
    /// The chunks in the mean sequence from which it pays.
    pub least_chunks: u32,
}

/// From the fastest to the one that needs the fewest SMs.
pub const SPLITS: [Split; 11] = [
    Split::relayed(8),
    Split::relayed(7),
    Split::relayed(6),
    Split::relayed(5),
    Split::relayed(4),
    Split { least_chunks: 24, ..Split::relayed(3) },
    Split { parts: 4, bundle: 1, relays: false, least_chunks: 4 },
    Split { parts: 3, bundle: 1, relays: false, least_chunks: 4 },
    Split { parts: 2, bundle: 1, relays: false, least_chunks: 4 },
    Split { parts: 2, bundle: 2, relays: false, least_chunks: 20 },
    Split { parts: 2, bundle: 3, relays: false, least_chunks: 28 },
];

impl Split {
    pub const NONE: Self = Self { parts: 1, bundle: 1, relays: false, least_chunks: 0 };

    const fn relayed(parts: u32) -> Self {
        Self { parts, bundle: 1, relays: true, least_chunks: RELAYED_CHUNKS * parts }
    }

    /// Where an item's parts start, in 65,536ths, so that all of its blocks end together.
    pub fn starts(self, mean_chunks: u32) -> [u32; MAX_PARTS] {
        let Self { parts, bundle, relays, .. } = self;
        // From the third part on, each waits for one more turn of the relay.
        let waits = |part: u32| RELAY_COST * f64::from((1..part).map(|own| own - 1).sum::<u32>());
        let before = |part: u32| match part {
            0 => 0.0,
            _ if relays => {
                (f64::from(mean_chunks) + waits(parts)) * f64::from(part) / f64::from(parts)
                    - waits(part)
            }
            // In units of a block's time, of which a later part spends some on the tokens before it.
            _ => (1..part).fold(1.0 / f64::from(bundle), |done, _| done + 1.0 - SILENT_COST * done),
        };
        std::array::from_fn(|part| {
            (65_536.0 * before(parts.min(part as u32)) / before(parts)) as u32
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_relay_is_under_half_of_the_mean() {
        for split in SPLITS.into_iter().filter(|split| split.relays) {
            for mean_chunks in [split.least_chunks, 1 << 25] {
                let starts = split.starts(mean_chunks);
                let bounds: Vec<_> =
                    starts[..split.parts as usize].iter().chain(&[65_536]).collect();
                assert!(
                    bounds.windows(2).all(|part| 2 * split.parts * (part[1] - part[0]) >= 65_536)
                );
            }
        }
    }
}
