//! What a plan has decided, for the tests that must reach one path.

use ferromamba_kernels::ops::ssd::hopper::Params;

use crate::{Device, Plan};

/// The parts of an item and the items in a bundle, if a plan has the tuned prefill.
pub fn prefill_split(plan: &Plan<'_>) -> Option<[u32; 2]> {
    let Params { partition, .. } = plan.launches().iter().find_map(|launch| launch.params_as())?;
    Some([partition.parts, partition.bundle])
}

/// How many clusters of `blocks` can have an SM for each block.
pub fn clusters_at_once(device: &Device, blocks: u32) -> u32 {
    device.info().clusters_at_once(blocks)
}
