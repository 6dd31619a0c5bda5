//! What kernels are built from: typed memory, tiles, fragments, products and pipelines.

pub mod fragment;
pub mod global;
pub mod matrix;
pub mod pipeline;
pub mod product;
pub mod ragged;
pub mod reduce;
pub mod scalar;
mod smem;
pub mod square;
mod swizzled;
pub mod unit;

pub(crate) use smem::shared_layout;
pub use smem::{Pointer, Smem};
pub use swizzled::{ROW_BYTES, Tile};

/// Runs `body(0)` to `body(COUNT - 1)` as straight code. libNVVM leaves a loop with a large body
/// rolled, and an array that such a loop indexes ends up in local memory.
#[inline(always)]
pub fn unrolled<const COUNT: usize>(mut body: impl FnMut(usize)) {
    const { assert!(COUNT <= 16) };
    seq_macro::seq!(INDEX in 0..16 {
        if const { INDEX < COUNT as i32 } {
            body(INDEX);
        }
    });
}
