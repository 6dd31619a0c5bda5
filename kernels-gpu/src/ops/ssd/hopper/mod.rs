//! The single-pass scan for bf16, headdim 64 and dstate 128.
//!
//! In a chunk of 64 tokens, with `a` the running sum of `A δ` and `Λ` its last value:
//!
//! ```text
//! M[t, s] = (C Bᵀ)[t, s] exp(a[t] - a[s]) δ[s]     for s <= t
//! Yᵀ      = (S Cᵀ) diag(exp(a)) + Xᵀ Mᵀ + D Xᵀ
//! S       = exp(Λ) S + Xᵀ diag(exp(Λ - a) δ) B
//! ```
//!
//! Computing `Yᵀ` lets S stay in registers, as the A operand. One block on each SM takes
//! (sequence, head) items in turn, and its ring of four stages runs on from one item to the next.
//!
//! | Warpgroup | Job | Registers |
//! |---|---|---|
//! | `scanner` | owns S; computes and stores Y | 232 |
//! | `mixer` | computes M, ahead of the scanner | 136 |
//! | `loader` | one warp a stage: schedule, TMA loads, δ and the decays | 136 |
//!
//! A cluster of two blocks takes two heads of one group, and each loads half of B and C for both.
//! Shared memory is 213 KiB.

mod loader;
mod mixer;
mod scanner;
mod state;

use bytemuck::{Pod, Zeroable};

use super::Problem;
use crate::abi::TensorMap;
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::{mbarrier, sync, tma, warp};
use crate::tile::fragment::Seat;
use crate::tile::pipeline::{self, Barrier};
use crate::tile::{Smem, Tile, ragged, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = 3 * WARPGROUP;
/// The one head size that the kernel takes.
pub const HEADDIM: u32 = 64;
/// The one state size that the kernel takes.
pub const DSTATE: u32 = 128;
/// Tokens in a full chunk.
pub const CHUNK: u32 = ragged::ROWS;
/// Blocks in a cluster that shares B and C. It needs a multiple of this many heads in a group.
pub const CLUSTER: u32 = SLABS as u32;

const STAGES: usize = 4;
const WARPS: u32 = WARPGROUP / WARP;
/// Tiles that a chunk of B or C takes.
const SLABS: usize = (DSTATE / ragged::COLUMNS) as usize;
/// Products that it takes to sum over a chunk's tokens.
const TOKEN_STEPS: usize = CHUNK as usize / 16;
/// Products that it takes to sum over the state's columns.
const STATE_STEPS: usize = DSTATE as usize / 16;

type Turn = pipeline::Turn<STAGES>;
type ChunkTile = Tile<{ CHUNK as usize }>;

/// The kernel's parameter. The maps are those of [`ragged::spec`].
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
    /// The map of `problem.out`.
    pub out: TensorMap,
    /// The call.
    pub problem: Problem,
    /// TUNE
    pub tune: u32,
}

/// What the loader tells the others about a stage.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Order {
    start: u32,
    /// The chunk's length, or [`Self::STOP`].
    len: u32,
    /// The slot to take S from first, or [`Self::ZEROS`], or [`Self::NONE`] to carry it on.
    load: u32,
    /// The slot to put S in afterwards, or [`Self::NONE`].
    store: u32,
}

impl Order {
    const STOP: u32 = u32::MAX;
    const NONE: u32 = u32::MAX;
    const ZEROS: u32 = u32::MAX - 1;
}

/// What the mixer needs to know about two neighbouring tokens.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MixerPair {
    /// `a`, in base 2.
    log_decay: [f32; 2],
    /// δ.
    step: [f32; 2],
}

/// What the scanner needs to know about two neighbouring tokens.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ScannerPair {
    /// `exp(a)`.
    decay: [f32; 2],
    /// `exp(Λ - a) δ` as a pair of bf16.
    weight: u32,
    /// What rounding took from `weight`, likewise.
    weight_residue: u32,
}

shared_layout! {
    struct Tiles {
        x: ChunkTile,
        b: [ChunkTile; SLABS],
        c: [ChunkTile; SLABS],
        m: ChunkTile,
    }
}

shared_layout! {
    #[repr(align(16))]
    struct Notes {
        mixer_pairs: [MixerPair; CHUNK as usize / 2],
        scanner_pairs: [ScannerPair; CHUNK as usize / 2],
        order: Order,
        head: u32,
        /// `exp(Λ)`.
        chunk_decay: f32,
    }
}

shared_layout! {
    struct Layout {
        tiles: [Tiles; STAGES],
        /// Y on its way out. If there is a z, it arrives here first.
        out: [ChunkTile; 2],
        notes: [Notes; STAGES],
        /// The stage's notes, x, B and C are there.
        loaded: [Barrier; STAGES],
        /// The stage's M is there.
        mixed: [Barrier; STAGES],
        /// Every scanner of the cluster is done with the stage.
        drained: [Barrier; STAGES],
        /// z is in `out`.
        gate_loaded: [Barrier; 2],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared(Layout);

/// The kernel. Any grid will do, in clusters of 1 or [`CLUSTER`].
///
/// # Safety
/// The problem must be as its fields say, with this kernel's sizes, bf16 activations, and `out`
/// and the pool aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run(params: &Params) {
    let shared = Smem::<Layout>::whole();
    let warp = warp::uniform(thread::index() / WARP);
    if thread::index() == 0 {
        // A loader warp arrives twice: with the bytes to expect, and with its notes.
        shared.loaded().init(2);
        shared.mixed().init(WARPS);
        shared.drained().init(WARPS * thread::cluster_blocks());
        shared.gate_loaded().init(1);
        mbarrier::fence_init();
    } else if thread::index() == WARP {
        tma::prefetch_map(&params.x);
        tma::prefetch_map(&params.b);
        tma::prefetch_map(&params.c);
        tma::prefetch_map(&params.out);
    }
    sync::block();
    sync::cluster();
    sync::launch_dependents();
    sync::wait_for_prior_kernels();

    let seat = Seat::in_warp(warp);
    if warp < WARPS {
        thread::claim_registers::<232>();
        // SAFETY: the caller's promise.
        unsafe { scanner::run(params, shared, seat) };
    } else if warp < 2 * WARPS {
        thread::release_registers::<136>();
        mixer::run(shared, seat);
    } else {
        thread::release_registers::<136>();
        // SAFETY: the caller's promise.
        unsafe { loader::run(params, shared, seat) };
    }
    // A block must outlive the arrivals that its peer sends it.
    sync::cluster();
}
