//! The single-pass scan on `mma`, for any card, with a dstate of 64, 128 or 256.
//!
//! It has [`hopper`](super::hopper)'s equations for a chunk of 16 tokens, but transposed: `Yᵀ = S Cᵀ + Xᵀ Mᵀ`, so a
//! warp's rows of S never leave its registers. Both products are in tf32, which holds either type and needs no residue.
//!
//! One block on each SM takes *items* in turn: 64 rows of one head's state, over one sequence or one of its
//! `parts`. Its chunks are on a [`conveyor`](crate::recurrence::conveyor), whose makers work out M and the
//! decays. It has at most 99 KiB of shared memory, whose bandwidth is the limit: each carrier reads all of B and C.

mod carrier;
mod loader;
mod maker;
mod parts;

pub use parts::{MAX_SPLIT_ROWS, Parts, least_part_tokens};

use super::Problem;
use crate::isa::element::Half;
use crate::isa::thread::{self, WARP};
use crate::isa::{sync, warp};
use crate::recurrence::STRIP;
use crate::recurrence::conveyor::Conveyor;
use crate::tile::matrix::TOKENS;
use crate::tile::{Smem, Tile, shared_layout};

/// Rows of the state that a carrier has, of which the headdim must be a multiple.
pub const WARP_ROWS: u32 = 16;

const CARRIERS: u32 = STRIP / WARP_ROWS;

/// A block's makers and loaders. The largest state needs all the registers that eight warps may have.
const fn helpers(panels: usize) -> [u32; 2] {
    if panels > 2 { [2, 2] } else { [5, 3] }
}

/// Threads in a block.
pub const fn threads(panels: usize) -> u32 {
    (CARRIERS + helpers(panels)[0] + helpers(panels)[1]) * WARP
}

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The call.
    pub problem: Problem,
    /// How its sequences are cut.
    pub parts: Parts,
    /// Whether to sort the rows, which must then be [few enough](crate::recurrence::rounds::MAX_SORTED_ROWS).
    pub sorts: bool,
}

shared_layout! {
    /// A *panel* is 64 of the state's columns.
    struct Tiles<const PANELS: usize> {
        x: [Tile<u16, TOKENS>; 1],
        z: [Tile<u16, TOKENS>; 1],
        b: [Tile<u16, TOKENS>; PANELS],
        c: [Tile<u16, TOKENS>; PANELS],
    }
}

/// A value for each token: by seat, and then as that seat's come.
type ByToken = [[f32; 4]; 4];

shared_layout! {
    #[repr(align(16))]
    struct Notes {
        /// From the loader: the head, and the bits of its A and of its bias.
        subject: [u32; 4],
        /// From the loader: D, by pairs of the item's rows.
        skips: [[f32; 2]; WARP as usize],
        /// M's diagonal, in f32, since D may cancel it.
        diagonal: ByToken,
        /// The rest of M in tf32, by lane: its first eight columns, and then the corner that the others have.
        mix: [[u32; 4]; WARP as usize],
        corner: [[u32; 2]; WARP as usize],
        /// `exp(Λ - a) δ`, in their unit.
        weights: ByToken,
        /// `exp(a)`.
        decays: ByToken,
        /// `exp(Λ)`, and then that unit's size and its inverse.
        totals: [f32; 4],
    }
}

shared_layout! {
    struct Layout<const PANELS: usize, const STAGES: usize> {
        tiles: [Tiles<PANELS>; STAGES],
        notes: [Notes; STAGES],
        conveyor: Conveyor<STAGES>,
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<const PANELS: usize, const STAGES: usize>(Layout<PANELS, STAGES>);

/// The kernel, for a dstate of `64 * PANELS`. `STATE` is half of that.
///
/// # Safety
/// The parameter must be as its fields say, with this kernel's sizes. x, z, B, C and `out` must be of `E`, and they and
/// the states must have dense rows that are aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<E: Half, const PANELS: usize, const STATE: usize, const STAGES: usize>(
    params: &Params,
) {
    const { assert!(STATE == 32 * PANELS && helpers(PANELS)[0] as usize <= STAGES) };
    let (shared, warp) =
        (Smem::<Layout<PANELS, STAGES>>::whole(), warp::uniform(thread::index() / WARP));
    if thread::index() == 0 {
        shared.conveyor().init(CARRIERS);
    } else if warp == 1 {
        params.problem.packing.prefetch();
    }
    sync::block();
    sync::grid_dependency_wait();
    let [makers, _] = helpers(PANELS);
    match warp.checked_sub(CARRIERS) {
        None => shared.carry::<E, STATE>(&params.problem, warp),
        Some(maker) if maker < makers => shared.make_chunks::<E>(&params.problem, [maker, makers]),
        Some(helper) => shared.load_chunks(params, helper - makers),
    }
}
