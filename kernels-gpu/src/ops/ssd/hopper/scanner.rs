//! Carries S from chunk to chunk, and computes and stores the outputs.

use core::array;

use super::state::{self, State};
use super::{CHUNK, ChunkTile, Layout, Order, Params, STATE_STEPS, ScannerPair, TOKEN_STEPS, Turn};
use crate::isa::thread::WARPGROUP;
use crate::isa::wgmma::Bf16Accumulator;
use crate::isa::{math, sync, tma, warp};
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::{Smem, pipeline, product, ragged, scalar};

/// A thread's share of `Yᵀ`.
type Outputs = [f32; CHUNK as usize / 2];

const OUTPUT_BARRIER: u32 = 1;

struct Scanner<'a> {
    params: &'a Params,
    shared: Smem<Layout>,
    seat: Seat,
    turn: Turn,
    out_turn: pipeline::Turn<2>,
}

/// # Safety
/// As for [`super::run`].
#[inline(always)]
pub(super) unsafe fn run(params: &Params, shared: Smem<Layout>, seat: Seat) {
    let problem = &params.problem;
    let mut scanner =
        Scanner { params, shared, seat, turn: Turn::FIRST, out_turn: pipeline::Turn::FIRST };
    let mut state: State = [0.0; _];
    let mut y: Outputs = [0.0; _];
    let mut d = [0.0; 2];
    loop {
        shared.loaded().wait(scanner.turn);
        let notes = shared.notes().at(scanner.turn.stage());
        let (order, head) = (notes.order().load(), notes.head().load());
        let len = warp::uniform(order.len);
        if len == Order::STOP {
            break;
        }
        if order.load != Order::NONE {
            // SAFETY: the loader's orders come from the schedule, which checked them.
            unsafe {
                let fetched = [0, 1].map(|pair| problem.d.fetch_if(true, [head, seat.row(pair)]));
                match order.load {
                    Order::ZEROS => state = [0.0; _],
                    slot => state::load(&mut state, &problem.pool, slot, head, seat),
                }
                d = fetched.map(|d| d.get());
            }
        }
        if len == 0 {
            // The products would turn a stored -0 into +0.
            shared.mixed().wait(scanner.turn);
            scanner.release_stage();
        } else {
            let at = ragged::coordinates(order.start, len, head, 0);
            // SAFETY: as above.
            unsafe { scanner.request_gate(at) };
            scanner.advance(&mut state, &mut y, d);
            scanner.release_stage();
            // SAFETY: as above.
            unsafe { scanner.store_outputs(&mut y, at) };
        }
        if order.store != Order::NONE {
            // SAFETY: as above.
            unsafe { state::store(&state, &problem.pool, order.store, head, seat) };
        }
    }
    // Shared memory must outlive the last store.
    tma::wait_stores_read::<0>();
}

impl Scanner<'_> {
    /// Moves S over one chunk, and leaves the chunk's outputs in `y`.
    #[inline(always)]
    fn advance(&self, state: &mut State, y: &mut Outputs, d: [f32; 2]) {
        let seat = self.seat;
        let tiles = self.shared.tiles().at(self.turn.stage());
        let notes = self.shared.notes().at(self.turn.stage());

        let x: [Fragment; TOKEN_STEPS] =
            array::from_fn(|step| tiles.x().load_transposed(seat, step as u32));
        let rounded: [Fragment; STATE_STEPS] =
            array::from_fn(|step| fragment::to_bf16(state, step));
        let readout = product::start_from_registers(y, rounded, |y, state, step| {
            y.registers_by_shared::<0>(state, tiles.c().k_major(step), step > 0);
        });

        // Pairs `2i` and `2i + 1` are the same two tokens in the thread's two rows.
        let tokens: [ScannerPair; 2 * TOKEN_STEPS] =
            array::from_fn(|i| notes.scanner_pairs().at(seat.column_pair(2 * i)).load());
        let chunk_decay = notes.chunk_decay().load();
        for i in 0..state.len() {
            state[i] *= chunk_decay;
        }
        let weighted: [Fragment; TOKEN_STEPS] =
            array::from_fn(|step| array::from_fn(|i| weigh(x[step][i], tokens[2 * step + i / 2])));
        let update = product::start_from_registers(state, weighted, |state, x, step| {
            state.registers_by_shared::<1>(x, tiles.b().n_major(step), true);
        });

        let y = readout.wait::<1>();
        for pair in 0..4 * TOKEN_STEPS {
            let (x, decay) = (math::unpack_bf16(x[pair / 4][pair % 4]), tokens[pair / 2].decay);
            let read = fragment::pair(y, pair);
            let sum = [0, 1].map(|next| math::fma(read[next], decay[next], d[pair % 2] * x[next]));
            fragment::set_pair(y, pair, sum);
        }
        self.shared.mixed().wait(self.turn);
        let mix = product::start_from_registers(y, x, |y, x, step| {
            y.registers_by_shared::<0>(x, tiles.m().k_major(step), true);
        });
        mix.wait::<0>();
        update.wait::<0>();
    }

    #[inline(always)]
    fn release_stage(&mut self) {
        self.shared.drained().of(self.turn).arrive_as_warp_in_cluster();
        self.turn.advance();
    }

    /// True in the one thread that issues this warpgroup's copies.
    #[inline(always)]
    fn is_copier(&self) -> bool {
        self.seat.warp == 0 && warp::elect()
    }

    /// Starts loading z, if there is one, into the tile that this chunk's outputs will leave from.
    ///
    /// # Safety
    /// The box must be a chunk's.
    #[inline(always)]
    unsafe fn request_gate(&self, at: [u32; 4]) {
        if self.params.problem.z.is_present() && self.is_copier() {
            let tile = self.shared.out().at(self.out_turn.stage());
            let loaded = self.shared.gate_loaded().of(self.out_turn);
            loaded.arrive_expecting(size_of::<ChunkTile>());
            // SAFETY: the caller's promise.
            unsafe { tma::load(tile.address(), &self.params.z, at, loaded.address()) };
        }
    }

    /// Gates, rounds and stores the outputs.
    ///
    /// # Safety
    /// The box must be a chunk's.
    #[inline(always)]
    unsafe fn store_outputs(&mut self, y: &mut Outputs, at: [u32; 4]) {
        let tile = self.shared.out().at(self.out_turn.stage());
        if self.params.problem.z.is_present() {
            self.shared.gate_loaded().wait(self.out_turn);
            for step in 0..TOKEN_STEPS {
                let z = tile.load_transposed(self.seat, step as u32);
                for i in 0..8 {
                    y[8 * step + i] *= scalar::silu(math::unpack_bf16(z[i / 2])[i % 2]);
                }
            }
        }
        for step in 0..TOKEN_STEPS {
            tile.store_transposed(self.seat, step as u32, fragment::to_bf16(y, step));
        }
        sync::fence_async_proxy();
        // Past the barrier this tile is whole, and the other one is free for the next chunk.
        tma::wait_stores_read::<0>();
        sync::named(OUTPUT_BARRIER, WARPGROUP);
        if self.is_copier() {
            // SAFETY: the caller's promise.
            unsafe { tma::store(&self.params.out, at, tile.address()) };
            tma::commit_stores();
        }
        self.out_turn.advance();
    }
}

/// Scales two tokens' x by their weights. With the residue, only the product is rounded to bf16.
#[inline(always)]
fn weigh(x: u32, tokens: ScannerPair) -> u32 {
    const NEGATIVE_ZEROS: u32 = 0x8000_8000;
    let correction = math::fma_bf16x2(x, tokens.weight_residue, NEGATIVE_ZEROS);
    math::fma_bf16x2(x, tokens.weight, correction)
}
