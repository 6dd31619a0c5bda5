//! The prefill for heads of 128 x 128, in one pass on the tensor cores.
//!
//! In a chunk of 16 tokens, with a row of each matrix for each token, `G` the running sum of g, `Λ` its last
//! value, and `⟨y, k̂⟩[t, s] = Σ y[t] k̂[s] exp(G[t] - G[s])`:
//!
//! ```text
//! N   = (I + diag(β) ⟨k̂, k̂⟩ for s < t)⁻¹        M = (⟨q̂, k̂⟩ for s <= t) N        W = Nᵀ (K̂ ⊙ exp(Λ - G))
//! R   = diag(β) (V - (K̂ ⊙ exp(G)) Sᵀ)
//! Out = (Q̂ ⊙ exp(G)) Sᵀ + M R
//! S   = S diag(exp(Λ)) + Rᵀ W
//! ```
//!
//! The first line needs no state. Taking N into M and W leaves two products from one chunk to the next, and lets
//! repeated keys cancel before anything is rounded to bf16.
//!
//! One block on each SM takes *items* in turn: a head, or if those are few a strip of one, over one sequence or one
//! of its [`segments`]. Its chunks are on a [`conveyor`](crate::recurrence::conveyor), with 7 makers for the first line
//! and 8 carriers, or 4 for a strip, for the others.
//!
//! Hopper's carriers are two warpgroups on `wgmma`. Other cards have `mma`, and 3 makers.
//!
//! Whatever meets S is bf16, for its range. In f16 the makers round the keys and the queries to that.

mod carrier;
mod loader;
mod maker;
pub mod segments;
mod tiles;

use self::segments::Segments;
use self::tiles::Tiles;
use super::{DIM, Problem};
use crate::isa::element::Half;
use crate::isa::target::{self, Target};
use crate::isa::tensor_map::TensorMap;
use crate::isa::thread::{self, WARP};
use crate::isa::{sync, tma, warp};
use crate::recurrence::conveyor::Conveyor;
use crate::tile::fragment::Fragment;
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, shared_layout, unrolled};

const CARRIERS: u32 = DIM / 16;
/// Products that it takes to sum over a key.
const STEPS: usize = DIM as usize / 16;

/// Threads in a block that has this many makers.
pub const fn threads(makers: u32) -> u32 {
    (CARRIERS + makers + 1) * WARP
}

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// On Hopper, the [ragged](crate::tile::ragged) maps of k, q, v and KDA's gate, with boxes of a chunk.
    pub maps: [TensorMap; 4],
    /// The call.
    pub problem: Problem,
    /// How its sequences are cut.
    pub segments: Segments,
    /// The items that a head is cut into: 1 or 2.
    pub strips: u32,
    /// Whether to sort the rows, which must then be [few enough](crate::recurrence::rounds::MAX_SORTED_ROWS).
    pub sorts: bool,
}

/// A value for each token: by seat, and then as that seat's elements come.
type ByToken = [[f32; 4]; 4];
/// The same for each column of a key, by step.
type ByColumn = [ByToken; STEPS];

shared_layout! {
    #[repr(align(16))]
    struct Notes {
        biases: ByColumn,
        /// M, with its registers as the right of a product needs them.
        mix: [Fragment; WARP as usize],
        /// What multiplies the products with the keys, negated; what multiplies those with the queries; and β.
        scales: [ByToken; 3],
        /// `exp(Λ)`. GDN has only the first.
        decays: ByColumn,
        alpha: f32,
        /// 1 if v is to be taken as 0.
        drops_values: u32,
    }
}

shared_layout! {
    struct Layout<const STAGES: usize> {
        tiles: [Tiles; STAGES],
        notes: [Notes; STAGES],
        conveyor: Conveyor<STAGES>,
    }
}

/// One chunk's place in the ring.
#[derive(Clone, Copy)]
struct Stage {
    tiles: Smem<Tiles>,
    notes: Smem<Notes>,
}

impl<const STAGES: usize> Smem<Layout<STAGES>> {
    #[inline(always)]
    fn stage(self, turn: Turn<STAGES>) -> Stage {
        Stage { tiles: self.tiles().at(turn.stage()), notes: self.notes().at(turn.stage()) }
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<const STAGES: usize>(Layout<STAGES>);

/// The kernel, for KDA or else GDN.
///
/// # Safety
/// The parameter must be as its fields say, with this kernel's rule and sizes. q, k, v, `out` and KDA's gate must be
/// of `E`, and they and the states must have dense rows that are aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<E: Half, const IS_KDA: bool, const STAGES: usize, const MAKERS: u32>(
    params: &Params,
) {
    const { assert!(MAKERS as usize <= STAGES) };
    let (shared, is_hopper) = (Smem::<Layout<STAGES>>::whole(), target::has(Target::Sm90a));
    let (warp, carriers) = (warp::uniform(thread::index() / WARP), CARRIERS >> (params.strips - 1));
    if thread::index() == 0 {
        shared.conveyor().init(carriers);
    } else if warp == 1 {
        params.problem.packing.prefetch();
    } else if is_hopper && thread::index() == 2 * WARP {
        unrolled::<4>(|map| {
            if IS_KDA || map < 3 {
                tma::prefetch_map(&params.maps[map]);
            }
        });
    }
    sync::block();
    sync::grid_dependency_wait();
    let Some(maker) = warp.checked_sub(CARRIERS) else {
        if is_hopper {
            thread::claim_registers::<144>();
        }
        if warp < carriers {
            shared.carry::<E, IS_KDA>(params, warp);
        }
        return;
    };
    if is_hopper {
        thread::release_registers::<112>();
    }
    match maker < MAKERS {
        true => shared.make_chunks::<E, IS_KDA>(&params.problem, [maker, MAKERS]),
        false => shared.load_chunks::<IS_KDA>(params, MAKERS),
    }
}
