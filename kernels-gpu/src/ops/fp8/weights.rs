//! Quantises weights with one scale for each 128 x 128 block, which one block of threads takes.

use super::BLOCK;
use super::scale::Scale;
use crate::abi::Array;
use crate::isa::e4m3;
use crate::isa::{math, memory, thread};
use crate::ops::rowwise::Shared;
use crate::tile::{Smem, reduce};

/// Threads in a block.
pub const THREADS: u32 = 256;

/// A block's largest magnitude is taken to be at least this.
const AMAX_FLOOR: f32 = 1e-4;

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// `[rows, columns]`.
    pub weight: Array<2>,
    /// `[rows, columns]`, written.
    pub codes: Array<2>,
    /// `[rows, columns]` in blocks, written.
    pub scales: Array<2>,
    /// `[rows, columns]`.
    pub shape: [u32; 2],
}

/// The kernel. The grid has a block for each scale.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn run(params: &Params) {
    let [rows, columns] = params.shape;
    let across = columns.div_ceil(BLOCK);
    let block = [thread::block() / across, thread::block() % across];
    let column = block[1] * BLOCK + thread::index() % BLOCK;
    let first_row = block[0] * BLOCK + thread::index() / BLOCK;
    let end_row = if column < columns { rows.min((block[0] + 1) * BLOCK) } else { 0 };
    let own_rows = || (first_row..end_row).step_by((THREADS / BLOCK) as usize);

    let mut amax = AMAX_FLOOR;
    for row in own_rows() {
        // SAFETY: the row and the column are inside the matrix.
        amax = math::max_nan(amax, unsafe { params.weight.float([row, column]) }.abs());
    }
    let amax = reduce::over_block(Smem::<Shared>::whole().maxima(), amax, reduce::warp_amax);
    let scale = Scale::new(amax / e4m3::MAX);
    for row in own_rows() {
        // SAFETY: the same element.
        let scaled = scale.times_reciprocal(unsafe { params.weight.float([row, column]) });
        // SAFETY: the codes have the same shape.
        unsafe { memory::store_byte(params.codes.at([row, column]), e4m3::encode(scaled)) };
    }
    if thread::index() == 0 {
        // SAFETY: the grid has a block for each scale.
        unsafe { memory::store(params.scales.at(block), scale.value) };
    }
}
