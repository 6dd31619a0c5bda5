//! FP8 quantisation, its fused producers, and the scaled matrix product.

pub mod rowwise;
pub mod scale;
pub mod weights;

/// The side of a block of weights that share a scale, and the size of the activations' groups.
pub const BLOCK: u32 = 128;
