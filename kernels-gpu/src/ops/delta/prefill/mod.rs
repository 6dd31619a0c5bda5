//! The prefill for bf16 and heads of 128 x 128, in one pass on `mma`.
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
//! One block on each SM takes *items* in turn: a head, or if those are few a strip of one, over one sequence or
//! one of its [`segments`]. Its ring of stages runs on from one item to the next. A whole sequence's bits are the
//! same in every variant.
//!
//! | Warps | Job |
//! |---|---|
//! | 4 `carrier`s | each owns a quarter of the item's rows of S, and runs the last three lines on every chunk |
//! | 4 or 8 `maker`s | take chunks in turn: load one, work out its `factors`, and fill a stage |
//!
//! Operands go from global memory straight into fragments, with their columns in the order of a bf16 state's
//! `lanes`. A stage holds each lane's registers as they are.

mod carrier;
mod factors;
mod maker;
pub mod segments;
mod square;

use bytemuck::{Pod, Zeroable};

use self::segments::Segments;
use super::{DIM, Problem};
use crate::isa::thread::{self, WARP};
use crate::isa::{sync, warp};
use crate::tile::fragment::Fragment;
use crate::tile::pipeline::Barrier;
use crate::tile::{Smem, shared_layout};

/// Tokens in a full chunk.
pub const CHUNK: u32 = 16;

const CARRIERS: u32 = 4;
/// Products that it takes to sum over a key.
const STEPS: usize = DIM as usize / 16;

/// Threads in a block that has this many makers.
pub const fn threads(makers: usize) -> u32 {
    (CARRIERS + makers as u32) * WARP
}

/// Rows of the state in an item, if a carrier has this many slabs.
pub const fn item_rows(slabs: usize) -> u32 {
    CARRIERS * 16 * slabs as u32
}

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The call.
    pub problem: Problem,
    /// How its sequences are cut.
    pub segments: Segments,
    /// Whether to sort the rows, which must then be [few enough](crate::recurrence::ranking::MAX_SORTED_ROWS).
    pub sorts: bool,
}

/// Where a stage's tokens are.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Place {
    start: u32,
    len: u32,
    head: u32,
    /// The item's first row in the head.
    first_row: u32,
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
    /// 1 if the tokens' outputs are wanted.
    has_outputs: u32,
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

/// What multiplies one token's rows of the products.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Scales {
    /// For the staged key's, negated.
    of_key: f32,
    of_query: f32,
    beta: f32,
    /// GDN's `exp(Λ)`.
    decay: f32,
}

type ByLane = [Fragment; WARP as usize];

shared_layout! {
    #[repr(align(16))]
    struct Stage<const SLABS: usize> {
        /// By step. GDN's are as they came.
        keys: [ByLane; STEPS],
        queries: [ByLane; STEPS],
        /// W, by step.
        updates: [ByLane; STEPS],
        /// By run of 32 of the item's rows, for the first eight tokens and then the others.
        values: [[[ByLane; 2]; 2]; SLABS],
        /// M.
        mix: ByLane,
        scales: [Scales; CHUNK as usize],
        /// KDA's `exp(Λ)`, by step and seat.
        decays: [[[f32; 4]; 4]; STEPS],
        place: Place,
        order: Order,
    }
}

shared_layout! {
    struct Layout<const SLABS: usize, const MAKERS: usize> {
        /// One for each maker.
        stages: [Stage<SLABS>; MAKERS],
        /// Each maker's copy of KDA's `dt_bias`.
        biases: [[[f32; 4]; WARP as usize]; MAKERS],
        full: [Barrier; MAKERS],
        empty: [Barrier; MAKERS],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<const SLABS: usize, const MAKERS: usize>(Layout<SLABS, MAKERS>);

/// The kernel, for KDA or else GDN.
///
/// # Safety
/// The parameter must be as its fields say, with this kernel's rule and sizes. q, k, v, `out` and KDA's gate must be
/// bf16, and they and the states must have dense rows that are aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<const IS_KDA: bool, const SLABS: usize, const MAKERS: usize>(params: &Params) {
    const { assert!(SLABS <= 2) };
    let shared = Smem::<Layout<SLABS, MAKERS>>::whole();
    let warp = warp::uniform(thread::index() / WARP);
    if thread::index() == 0 {
        shared.full().init(WARP + 1);
        shared.empty().init(CARRIERS);
    } else if warp == 1 {
        params.problem.packing.prefetch();
    }
    sync::block();
    sync::grid_dependency_wait();
    match warp.checked_sub(CARRIERS) {
        None => shared.carry::<IS_KDA>(params, warp),
        Some(maker) => shared.make_chunks::<IS_KDA>(params, maker),
    }
}
