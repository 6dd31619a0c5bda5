//! FP8 scales, and the quantiser of weights.

pub mod scale;
pub mod weights;

/// The side of a block of weights that share a scale, and the size of the activations' groups.
pub const BLOCK: u32 = 128;
