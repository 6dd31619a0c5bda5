//! The prefill for bf16 and heads of 128 x 128, in one pass on the tensor cores.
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
//! of its [`segments`]. Its ring of stages runs on from one item to the next. A chunk passes through three roles:
//!
//! | Warps | Job | Waits for | Then signals |
//! |---|---|---|---|
//! | one `loader` | walks the schedule, and starts the chunk's loads | `empty`, a lap before | `loaded` |
//! | 7 (3) `maker`s | take chunks in turn, and work out the first line | `loaded` | `full` |
//! | 8 `carrier`s, 4 for a strip | each owns 16 rows of S, and runs the other lines on every chunk | `full` | `empty` |
//!
//! Hopper loads by TMA, and its carriers are two warpgroups on `wgmma`. Other cards have `cp.async`, `mma` and fewer makers.

mod carrier;
mod loader;
mod maker;
pub mod segments;
mod square;
mod tiles;

use bytemuck::{Pod, Zeroable};

use self::segments::Segments;
use self::tiles::Tiles;
use super::{DIM, Problem};
use crate::isa::target::{self, Target};
use crate::isa::tensor_map::TensorMap;
use crate::isa::thread::{self, WARP};
use crate::isa::{mbarrier, sync, tma, warp};
use crate::tile::fragment::Fragment;
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::{Smem, shared_layout, unrolled};

/// Tokens in a full chunk.
pub const CHUNK: u32 = 16;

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
    /// Whether to sort the rows, which must then be [few enough](crate::recurrence::ranking::MAX_SORTED_ROWS).
    pub sorts: bool,
}

/// Where a stage's tokens are.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Place {
    start: u32,
    len: u32,
    /// The item's, among all of a slot's.
    first_row: u32,
    /// `len`, or 0 if their outputs are not wanted.
    outputs: u32,
}

/// What the carriers do with S around a stage's tokens.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Order {
    /// A slot to load it from first, or one of the constants.
    source: u32,
    /// A slot to store it in afterwards, or [`Self::NONE`].
    destination: u32,
    /// The row to blame if it overflows.
    batch_row: u32,
    /// Chunks that the order covers, each like the first and right after the last.
    chunks: u32,
}

impl Order {
    const NONE: u32 = u32::MAX;
    /// S starts from zero.
    const ZERO: u32 = u32::MAX - 1;
    /// The work has ended.
    const STOP: u32 = u32::MAX - 2;
    /// S starts from the identity, and v is 0.
    const IDENTITY: u32 = u32::MAX - 3;
    /// Marks a slot of the segments' workspace.
    const IN_WORKSPACE: u32 = 1 << 31;
}

/// A value for each token: by seat, and then as that seat's elements come.
type ByToken = [[f32; 4]; 4];
/// The same for each column of a key, by step.
type ByColumn = [ByToken; STEPS];

shared_layout! {
    #[repr(align(16))]
    struct Notes {
        place: Place,
        order: Order,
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
        loaded: [Barrier; STAGES],
        full: [Barrier; STAGES],
        empty: [Barrier; STAGES],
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
/// bf16, and they and the states must have dense rows that are aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<const IS_KDA: bool, const STAGES: usize, const MAKERS: u32>(params: &Params) {
    const { assert!(MAKERS as usize <= STAGES) };
    let (shared, is_hopper) = (Smem::<Layout<STAGES>>::whole(), target::has(Target::Sm90a));
    let (warp, carriers) = (warp::uniform(thread::index() / WARP), CARRIERS >> (params.strips - 1));
    if thread::index() == 0 {
        shared.loaded().init(if is_hopper { 1 } else { WARP + 1 });
        shared.full().init(1);
        shared.empty().init(carriers);
        if is_hopper {
            mbarrier::fence_init();
        }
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
            shared.carry::<IS_KDA>(params, warp);
        }
        return;
    };
    if is_hopper {
        thread::release_registers::<112>();
    }
    match maker < MAKERS {
        true => shared.make_chunks::<IS_KDA>(&params.problem, maker, MAKERS),
        false => shared.load_chunks::<IS_KDA>(params, MAKERS),
    }
}
