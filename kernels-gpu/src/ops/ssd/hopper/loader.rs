//! Fills the stages. All four warps walk the block's whole schedule, and each fills its own stage,
//! which gives it four chunks' time to wait for `dt`.

use core::f32::consts::LOG2_E;
use core::ops::Range;

use super::{
    CHUNK, ChunkTile, DSTATE, HEADDIM, Layout, MixerPair, Notes, Order, Params, SLABS, STAGES,
    ScannerPair, Turn, WARPS,
};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, tma, warp};
use crate::ops::ssd::Problem;
use crate::ops::ssd::schedule::{Chunk, Row};
use crate::tile::fragment::Seat;
use crate::tile::{Smem, ragged};

const _: () = assert!(STAGES as u32 == WARPS && CHUNK == 2 * WARP);

/// A token that decays the state by more than `2^-64` has wiped it all the same. Stopping there
/// keeps the running sum small enough for f32 to tell its neighbours apart.
const LOG_DECAY_FLOOR: f32 = -64.0;

/// # Safety
/// As for [`super::run`].
#[inline(always)]
pub(super) unsafe fn run(params: &Params, shared: Smem<Layout>, seat: Seat) {
    let problem = &params.problem;
    let heads = problem.sizes.heads;
    let mut turn = Turn::FIRST;
    let mut item = thread::block();
    while item < problem.sizes.rows() * heads {
        let head = item % heads;
        // SAFETY: the caller's promise, and the loop's bound; the schedule checks the rest.
        unsafe {
            match Row::read(problem, item / heads) {
                Row::Zero(tokens) => zero_outputs(problem, tokens, head, seat),
                Row::Scan(mut sequence) => {
                    let mut load = sequence.source.unwrap_or(Order::ZEROS);
                    while let Some(chunk) = sequence.next_chunk::<CHUNK>(problem) {
                        if turn.stage() == seat.warp {
                            fill(params, shared, turn, chunk, head, load);
                        }
                        load = Order::NONE;
                        turn.advance();
                    }
                }
            }
        }
        item += thread::blocks();
    }
    if turn.stage() == seat.warp {
        shared.drained().wait_previous_lap(turn);
        if warp::elect() {
            let stop = Order { start: 0, len: Order::STOP, load: Order::NONE, store: Order::NONE };
            shared.notes().at(turn.stage()).order().store(stop);
            shared.loaded().of(turn).arrive_expecting(0);
        }
        shared.loaded().of(turn).arrive_as_warp();
    }
}

/// # Safety
/// As for [`super::run`], with `tokens` and `head` in range.
#[inline(always)]
unsafe fn zero_outputs(problem: &Problem, tokens: Range<u32>, head: u32, seat: Seat) {
    const LANES_PER_TOKEN: u32 = HEADDIM / 8;
    let thread = seat.warp * WARP + seat.lane;
    let mut token = tokens.start + thread / LANES_PER_TOKEN;
    while token < tokens.end {
        let address = problem.out.at([token, head, thread % LANES_PER_TOKEN * 8]);
        // SAFETY: the caller's promise.
        unsafe { memory::store(address, [0u16; 8]) };
        token += WARPS * WARP / LANES_PER_TOKEN;
    }
}

/// Fills one stage.
///
/// # Safety
/// As for [`super::run`], with `chunk`, `head` and `load` in range.
#[inline(always)]
unsafe fn fill(
    params: &Params,
    shared: Smem<Layout>,
    turn: Turn,
    chunk: Chunk,
    head: u32,
    load: u32,
) {
    let problem = &params.problem;
    let first = 2 * thread::lane();
    let live = [first < chunk.len, first + 1 < chunk.len];
    // SAFETY: the caller's promise; only the chunk's tokens are read.
    let (dt, bias, a) = unsafe {
        (
            [0, 1].map(|i| problem.dt.fetch_if(live[i], [chunk.start + first + i as u32, head])),
            problem.dt_bias.fetch_if(true, [head]),
            problem.a.fetch_if(true, [head]),
        )
    };
    if warp::elect() {
        // SAFETY: the caller's promise.
        unsafe { prefetch(params, chunk, head, load) };
    }

    shared.drained().wait_previous_lap(turn);
    let notes = shared.notes().at(turn.stage());
    if warp::elect() {
        // SAFETY: the caller's promise.
        unsafe { load_tiles(params, shared, turn, chunk, head) };
        let store = chunk.store.unwrap_or(Order::NONE);
        notes.order().store(Order { start: chunk.start, len: chunk.len, load, store });
        notes.head().store(head);
    }
    let step = [0, 1].map(|i| {
        let step = problem.step_size(dt[i].get() + bias.get());
        if live[i] { step } else { 0.0 }
    });
    let rate = a.get() * LOG2_E;
    write_decays(notes, step, [0, 1].map(|i| if live[i] { rate * step[i] } else { 0.0 }));
    shared.loaded().of(turn).arrive_as_warp();
}

/// Asks L2 for what the chunk will need, up to a lap of the ring before there is room for it.
///
/// # Safety
/// As for [`fill`].
#[inline(always)]
unsafe fn prefetch(params: &Params, chunk: Chunk, head: u32, load: u32) {
    let states = &params.problem.pool.states;
    let at = ragged::coordinates(chunk.start, chunk.len, head, 0);
    // SAFETY: the caller's promise.
    unsafe {
        if load < Order::ZEROS && params.tune & 4 == 0 {
            let bytes = HEADDIM * DSTATE * states.stride_bytes[1] as u32;
            tma::prefetch_range(states.at([load, head * HEADDIM * DSTATE]), bytes);
        }
        if params.tune & 1 != 0 {
            tma::prefetch(&params.x, at);
        }
        let hpg = params.problem.sizes.heads_per_group;
        if params.tune & 2 != 0 && head % hpg < 2 {
            let at = ragged::coordinates(chunk.start, chunk.len, head / hpg, head % hpg);
            tma::prefetch(&params.b, at);
            tma::prefetch(&params.c, at);
        }
        if params.problem.z.is_present() {
            tma::prefetch(&params.z, at);
        }
    }
}

/// # Safety
/// As for [`fill`].
#[inline(always)]
unsafe fn load_tiles(params: &Params, shared: Smem<Layout>, turn: Turn, chunk: Chunk, head: u32) {
    let tiles = shared.tiles().at(turn.stage());
    let loaded = shared.loaded().of(turn);
    let group = head / params.problem.sizes.heads_per_group;
    let at = |head, slab| ragged::coordinates(chunk.start, chunk.len, head, slab);

    loaded.arrive_expecting((1 + 2 * SLABS) * size_of::<ChunkTile>());
    let barrier = loaded.address();
    // SAFETY: the caller's promise; a ragged box holds only the chunk's tokens.
    unsafe {
        if thread::cluster_blocks() == 1 {
            for slab in 0..SLABS as u32 {
                tma::load(tiles.c().at(slab).address(), &params.c, at(group, slab), barrier);
                tma::load(tiles.b().at(slab).address(), &params.b, at(group, slab), barrier);
            }
        } else {
            let (slab, both) = (thread::cluster_rank(), 0b11);
            let at = at(group, slab);
            tma::load_multicast(tiles.c().at(slab).address(), &params.c, at, barrier, both);
            tma::load_multicast(tiles.b().at(slab).address(), &params.b, at, barrier, both);
        }
        tma::load(tiles.x().address(), &params.x, at(head, 0), barrier);
    }
}

/// Writes the chunk's tables, given δ and `A δ log2(e)` of this lane's two tokens.
#[inline(always)]
fn write_decays(notes: Smem<Notes>, step: [f32; 2], log_step_decay: [f32; 2]) {
    let [first, second] =
        log_step_decay.map(|value| on_grid(math::max_nan(value, LOG_DECAY_FLOOR)));
    let through_second = running_sum(first + second);
    let exact = [through_second - second, through_second];
    let total = shuffle_f64(through_second, WARP - 1);

    let log_decay = exact.map(|sum| sum as f32);
    let decay = log_decay.map(math::exp2);
    let weight = [0, 1].map(|i| math::exp2((total - exact[i]) as f32) * step[i]);
    let rounded = math::pack_bf16(weight);
    let residue = [0, 1].map(|i| weight[i] - math::unpack_bf16(rounded)[i]);

    let lane = thread::lane();
    notes.mixer_pairs().at(lane).store(MixerPair { log_decay, step });
    notes.scanner_pairs().at(lane).store(ScannerPair {
        decay,
        weight: rounded,
        weight_residue: math::pack_bf16(residue),
    });
    if lane == WARP - 1 {
        notes.chunk_decay().store(decay[1]);
    }
}

/// Rounds to a multiple of `2^-38`. Sums of a chunk's worth of these are exact in any order, so the
/// running sum never rises by rounding, and no decay comes out above 1.
#[inline(always)]
fn on_grid(value: f32) -> f64 {
    const SHIFT: f64 = 1.5 * (1 << 14) as f64;
    (f64::from(value) + SHIFT) - SHIFT
}

/// The sum of `value` over this lane and those before it.
#[inline(always)]
fn running_sum(mut value: f64) -> f64 {
    for level in 0..WARP.ilog2() {
        let distance = 1 << level;
        let earlier = shuffle_f64(value, thread::lane().wrapping_sub(distance));
        value += if thread::lane() >= distance { earlier } else { 0.0 };
    }
    value
}

#[inline(always)]
fn shuffle_f64(value: f64, source: u32) -> f64 {
    let low = warp::shuffle(value.to_bits() as u32, source);
    let high = warp::shuffle((value.to_bits() >> 32) as u32, source);
    f64::from_bits(u64::from(high) << 32 | u64::from(low))
}
