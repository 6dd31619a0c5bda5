//! The single-pass scan on `wgmma`, with a dstate of 64, 128 or 256.
//!
//! In a chunk of 64 tokens, with `a` the running sum of `A δ` and `Λ` its last value:
//!
//! ```text
//! M[t, s] = (C Bᵀ)[t, s] exp(a[t] - a[s]) δ[s]     for s <= t
//! Y       = diag(exp(a)) C Sᵀ + M X + D X
//! S       = exp(Λ) S + Xᵀ diag(exp(Λ - a) δ) B
//! ```
//!
//! Only the last line links one chunk to the next, so it has a warpgroup to itself. One block on each
//! SM takes *items* in turn: 64 rows of one head's state, over one sequence. Its ring of stages runs
//! on from one item to the next.
//!
//! | Warpgroup | Job | Registers (dstate 256) |
//! |---|---|---|
//! | `carrier` | owns S, and leaves a 16-bit copy for each chunk's writer | 144 (200) |
//! | `writer`, two (one) | computes and stores Y, taking chunks in turn | 128 (152) |
//! | `loader` | one warp a stage: TMA loads of the tiles and of the initial state, and the `notes` of δ and the decays | 112 (152) |
//!
//! One chunk passes through four barriers. Time runs down, and `>` is an arrival:
//!
//! ```text
//! loader                 carrier                  writer
//! wait empty (last lap)
//! TMA, notes  > full
//!                        wait full                wait full
//!                        wait consumed (last lap) C Bᵀ
//!                        copy S      > published
//!                        Xᵀ B into S > empty      wait published
//!                                                 C Sᵀ        > consumed
//!                                                 M X         > empty
//!                                                 store Y
//! ```
//!
//! In f16, each row of S and of M and each chunk's weights are counted in a [`Unit`](crate::tile::unit::Unit).
//!
//! Shared memory's bandwidth is the limit: a chunk moves about 200 KiB through it.
//!
//! A cluster's blocks either share B and C between two items, or split one: see `items`. Shared memory
//! is 216 KiB at dstate 128.

mod carrier;
mod causal;
mod hints;
mod items;
mod loader;
mod mix;
mod notes;
mod relay;
mod state;
mod writer;

pub use items::{MAX_PARTS, Partition, RELAYED_CHUNKS};
use notes::Notes;
pub use relay::fits as can_relay;
pub use state::map_spec as states_map_spec;

use super::Problem;
use crate::isa::element::Half;
use crate::isa::tensor_map::TensorMap;
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::wgmma::RegisterAccumulator;
use crate::isa::{mbarrier, sync, tma, warp};
use crate::tile::fragment::Seat;
use crate::tile::pipeline::Barrier;
use crate::tile::{Smem, Tile, ragged, shared_layout};

/// Tokens in a full chunk.
pub const CHUNK: u32 = ragged::ROWS;
/// Rows of the state in an item.
pub const STRIP: u32 = ragged::COLUMNS;
/// Rows of the state that a warp has, of which the headdim must be a multiple. It is also how many
/// tokens a warp stores.
pub const WARP_ROWS: u32 = 16;

const WARPS: u32 = WARPGROUP / WARP;
/// Products that it takes to sum over a chunk's tokens, or over one panel of the state's columns.
const STEPS: usize = 4;

type ChunkTile<E> = Tile<E, { CHUNK as usize }>;

/// Threads in a block that has this many writers.
pub const fn threads(writers: u32) -> u32 {
    (2 + writers) * WARPGROUP
}

/// The kernel's parameter. The tokens' maps are those of [`ragged::spec`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The map of `problem.x`.
    pub x: TensorMap,
    /// The map of `problem.b`.
    pub b: TensorMap,
    /// The map of `problem.c`.
    pub c: TensorMap,
    /// The map of `problem.z`, if that is present.
    pub z: TensorMap,
    /// The map of `problem.out`, with boxes of [`WARP_ROWS`].
    pub out: TensorMap,
    /// The map of [`states_map_spec`], if any row may have an initial state.
    pub states: TensorMap,
    /// The call.
    pub problem: Problem,
    /// Which block does what.
    pub partition: Partition,
}

shared_layout! {
    /// A chunk's inputs, or else an item's initial state. A *panel* is 64 of the state's columns.
    struct Tiles<type E, const PANELS: usize> {
        x: [ChunkTile<E>; 1],
        b: [ChunkTile<E>; PANELS],
        c: [ChunkTile<E>; PANELS],
    }
}

shared_layout! {
    /// A writer's own tiles.
    struct Desk<type E, const PANELS: usize> {
        /// S as its chunk finds it.
        state: [Tile<E, { STRIP as usize }>; PANELS],
        /// Y on its way out.
        out: ChunkTile<E>,
    }
}

shared_layout! {
    struct Layout<type E, const PANELS: usize, const STAGES: usize, const WRITERS: usize> {
        tiles: [Tiles<E, PANELS>; STAGES],
        desks: [Desk<E, PANELS>; WRITERS],
        notes: [Notes; STAGES],
        /// In f16, the size of each row's unit in a writer's S: by seat, and then as that seat's columns of Y come.
        units: [[[[f32; 4]; STEPS]; 4]; WRITERS],
        /// The stage's notes and tiles are there.
        full: [Barrier; STAGES],
        /// Its carrier and writer are done with it, in every block that shares B and C.
        empty: [Barrier; STAGES],
        /// The writer's S is there.
        published: [Barrier; WRITERS],
        /// The writer is done with it.
        consumed: [Barrier; WRITERS],
        /// If items are split, the cluster's other blocks have read all their initial states.
        started: [Barrier; 1],
        /// The state from the part before is on the desks.
        relayed: [Barrier; 1],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<E, const PANELS: usize, const STAGES: usize, const WRITERS: usize>(
    Layout<E, PANELS, STAGES, WRITERS>,
);

/// The kernel, for a dstate of `64 * PANELS`. `STATE` is half of that.
///
/// # Safety
/// The parameter must be as its fields say, with this kernel's sizes, activations of `E`, and `z`,
/// `out` and the pool aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<
    E: Half,
    const PANELS: usize,
    const STATE: usize,
    const STAGES: usize,
    const WRITERS: usize,
>(
    params: &Params,
) where
    [f32; STATE]: RegisterAccumulator<E>,
    writer::Sums: RegisterAccumulator<E>,
{
    const { assert!(STATE == 32 * PANELS && STAGES <= WARPS as usize && STAGES.is_multiple_of(WRITERS)) };
    let shared = Smem::<Layout<E, PANELS, STAGES, WRITERS>>::whole();
    let warp = warp::uniform(thread::index() / WARP);
    if thread::index() == 0 {
        // A loader warp arrives twice: with the bytes to expect, and with its notes.
        shared.full().init(2);
        shared.empty().init(2 * WARPS * params.partition.sharers);
        shared.published().init(WARPS);
        shared.consumed().init(WARPS);
        shared.started().init(WARPS * (thread::cluster_blocks() - 1).max(1));
        shared.relayed().init(1);
        shared.relayed().at(0).arrive_expecting(size_of::<[f32; STATE]>() * WARPGROUP as usize);
        mbarrier::fence_init();
    } else if thread::index() == WARP {
        if params.problem.packing.has_initial_states.is_present() {
            tma::prefetch_map(&params.states);
        }
        tma::prefetch_map(&params.x);
        tma::prefetch_map(&params.b);
        tma::prefetch_map(&params.c);
        tma::prefetch_map(&params.out);
    } else if warp == 2 {
        params.problem.packing.prefetch();
    }
    sync::block();
    sync::cluster();
    if warp == WARPS {
        hints::prefetch_first_item(params);
    }
    sync::grid_dependency_wait();

    let (seat, warpgroup) = (Seat::in_warp(warp), warp / WARPS);
    if warpgroup == 0 {
        if WRITERS == 1 {
            thread::claim_registers::<200>()
        } else {
            thread::claim_registers::<144>()
        }
        shared.carry::<STATE>(params, seat);
    } else if warpgroup <= WRITERS as u32 {
        if WRITERS == 1 {
            thread::release_registers::<152>()
        } else {
            thread::release_registers::<128>()
        }
        shared.write(params, warpgroup - 1, seat);
    } else {
        if WRITERS == 1 {
            thread::release_registers::<152>()
        } else {
            thread::release_registers::<112>()
        }
        shared.load_chunks(params, seat);
    }
    // A block must outlive the arrivals that its peers send it.
    sync::cluster();
}
