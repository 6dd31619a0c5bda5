//! What every recurrence shares: how rows are scheduled, how states are stored, and the ring of recent
//! tokens with its cursor and its fold.

pub(crate) mod accumulator;
pub(crate) mod base;
pub mod codes;
pub mod conveyor;
pub mod dither;
pub mod fold;
pub mod held;
pub(crate) mod lanes;
pub mod moves;
pub mod overflow;
pub(crate) mod ring;
pub mod rounds;
pub mod row;
pub mod schedule;
pub(crate) mod share;
pub mod step;
pub mod sweeps;
pub(crate) mod vectors;

use core::ops::Range;

pub use lanes::SLABS;

use crate::abi::Pool;
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};

/// Threads in a block, in the kernels whose warps work alone.
pub const THREADS: u32 = WARPS * WARP;
/// Warps in a block.
pub const WARPS: u32 = 4;
/// The most tokens that a row can have in one step.
pub const MAX_TOKENS: u32 = 16;
/// The most live entries that a ring can have.
pub const MAX_WINDOW: u32 = WARP;
/// Rows of the state that a warp of the tuned replay or commit takes.
pub const STRIP: u32 = 64;
/// Rows that a lane of those takes, of which the headdim must be a multiple.
pub const LANE_ROWS: u32 = 8;

/// The extents of a layer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "these are the field's own words")]
pub struct Sizes {
    pub heads: u32,
    pub heads_per_group: u32,
    pub headdim: u32,
    pub dstate: u32,
}

/// The running warp's index in the grid.
#[inline(always)]
pub fn warp_index() -> u32 {
    thread::block() * WARPS + warp::uniform(thread::index() / WARP)
}

/// Asks L2 for some rows of one head's state. A whole warp calls this.
///
/// # Safety
/// The slot and the rows must exist, aligned to 16 bytes.
#[inline(always)]
pub(crate) unsafe fn prefetch_rows(
    pool: &Pool,
    sizes: &Sizes,
    slot: u32,
    head: u32,
    rows: Range<u32>,
) {
    let range = || {
        let first = pool.states.at([slot, (head * sizes.headdim + rows.start) * sizes.dstate]);
        (first, (rows.end - rows.start) * sizes.dstate * pool.states.stride_bytes[1] as u32)
    };
    // SAFETY: the rows are consecutive in a slot that exists, and aligned.
    unsafe { memory::prefetch_range(range) };
}
