//! What kernels are built from: typed memory, tiles, fragments, products and pipelines.

pub mod fragment;
pub mod global;
pub mod pipeline;
pub mod product;
pub mod ragged;
pub mod scalar;
mod smem;
mod swizzled;

pub(crate) use smem::shared_layout;
pub use smem::{Pointer, Smem};
pub use swizzled::Tile;
