//! TMA boxes that stop at the end of a sequence.
//!
//! TMA clips a box only at the edge of the tensor, so a short chunk would load its neighbour's rows
//! (and 0 x NaN is NaN) or overwrite them. These maps give the tokens two axes of the same stride:
//! a *window* of [`ROWS`] rows, and the token at which the window ends. A box that starts `len` rows
//! before the window's edge then moves exactly `len` rows. The rest load as zeros and are not stored.
//!
//! A box must have at least one row. A map's address lies before its tensor, and Hopper touches that
//! address for a box with nothing in it.
//!
//! The driver's reference describes only strides that nest, and these overlap. What is relied on is
//! the PTX ISA's definition: an element's address is its coordinates times the strides, and each
//! coordinate is checked against its own extent. Triton's ragged descriptors rely on the same. The
//! probes check it on the GPU, and if a driver refuses such a map, the general kernel takes the call.

use crate::abi::Array;
use crate::isa::tensor_map::{Swizzle, TensorMapSpec};

/// The most tokens in a box.
pub const ROWS: u32 = 64;
/// 16-bit elements in a box's row.
pub const COLUMNS: u32 = 64;

/// The map of a 16-bit tensor of shape `[tokens, heads, width]` whose last axis is dense. A box
/// has `box_rows` tokens, at most [`ROWS`].
pub fn spec(tensor: &Array<3>, [tokens, heads, width]: [u32; 3], box_rows: u32) -> TensorMapSpec {
    let [token_stride, head_stride, _] = tensor.stride_bytes;
    TensorMapSpec {
        // The window that ends at token 0 lies before the tensor, but no box has a row in it.
        address: tensor.address.wrapping_sub(u64::from(ROWS) * token_stride),
        element_bytes: 2,
        rank: 4,
        shape: [width, heads, ROWS, tokens + 1].map(u64::from),
        stride_bytes: [head_stride, token_stride, token_stride],
        box_shape: [COLUMNS, 1, box_rows, 1],
        swizzle: Swizzle::Bytes128,
    }
}

/// The box that holds the first of one head's tokens `start..start + len`, from column `panel * COLUMNS`.
#[inline(always)]
pub fn coordinates(start: u32, len: u32, head: u32, panel: u32) -> [u32; 4] {
    [panel * COLUMNS, head, ROWS - len, start + len]
}
