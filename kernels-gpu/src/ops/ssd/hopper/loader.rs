//! Fills the stages. Each warp walks the block's whole schedule and fills one stage of the ring.

use core::ops::Range;

use super::items::{Item, Items};
use super::notes::{CarrierOrder, Decays, NONE, WriterOrder, ZEROS};
use super::{CHUNK, ChunkTile, Layout, Params, STRIP, WARPS};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, tma, warp};
use crate::ops::schedule::Row;
use crate::ops::ssd::{Problem, prefetch_rows};
use crate::tile::fragment::Seat;
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, ragged};

/// A chunk, and its place in the ring.
#[derive(Clone, Copy)]
struct Job<const STAGES: usize> {
    turn: Turn<STAGES>,
    start: u32,
    item: Item,
    order: CarrierOrder,
    ends_stretch: bool,
}

impl<const SLABS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<SLABS, STAGES, WRITERS>>
{
    /// # Safety
    /// As for [`super::run`].
    #[inline(always)]
    pub(super) unsafe fn load_chunks(self, params: &Params, seat: Seat) {
        let (Params { problem, partition, .. }, packing) = (params, &params.problem.packing);
        let mut turn = Turn::FIRST;
        // SAFETY: the caller's promise; the schedule checks the rest.
        unsafe {
            let mut items = Items::new(partition, packing);
            while let Some(item) = items.next(partition, packing, problem.sizes.heads) {
                let mut sequence = match Row::read(packing, &problem.pool, item.row) {
                    Row::Scan(sequence) => sequence,
                    Row::Zero(tokens) => {
                        zero_outputs(
                            problem,
                            if partition.part() == 0 { tokens } else { 0..0 },
                            item,
                            seat,
                        );
                        continue;
                    }
                };
                let (own, mut load) =
                    (partition.own_tokens(sequence.tokens()), sequence.source.unwrap_or(ZEROS));
                while let Some(chunk) = sequence.next_chunk::<CHUNK>(packing, &problem.pool) {
                    if chunk.start >= own.end || own.is_empty() {
                        break;
                    }
                    if turn.stage() == seat.warp {
                        let (outputs, store) = if chunk.start < own.start {
                            (0, None)
                        } else {
                            (chunk.len, chunk.store)
                        };
                        let order = CarrierOrder {
                            len: chunk.len,
                            outputs,
                            load,
                            store: store.unwrap_or(NONE),
                        };
                        let end = chunk.start + chunk.len;
                        let ends_stretch = chunk.store.is_some() || end >= own.end;
                        self.fill(
                            params,
                            Job { turn, start: chunk.start, item, order, ends_stretch },
                        );
                    }
                    load = NONE;
                    turn.advance();
                }
            }
        }
        for _ in 0..WRITERS {
            if turn.stage() == seat.warp {
                self.stop(turn);
            }
            turn.advance();
        }
    }

    /// # Safety
    /// As for [`super::run`], with the chunk from the schedule.
    #[inline(always)]
    unsafe fn fill(self, params: &Params, job: Job<STAGES>) {
        let (problem, Job { turn, start, item: Item { head, strip, .. }, order, .. }) =
            (&params.problem, job);
        let (first, sizes) = (start + 2 * thread::lane(), &problem.sizes);
        // SAFETY: the caller's promise; only tokens and rows that exist are touched.
        let (dt, bias, a, skip) = unsafe {
            if order.load < ZEROS {
                let rows = strip * STRIP..sizes.headdim.min((strip + 1) * STRIP);
                prefetch_rows(&problem.pool, sizes, order.load, head, rows);
            }
            // This warp's next chunk is likely a lap on.
            for i in 0..2 {
                let next = first + i + STAGES as u32 * CHUNK;
                memory::prefetch(problem.dt.at([next.min(problem.packing.tokens - 1), head]));
            }
            (
                [0, 1].map(|i| problem.dt.fetch_if(live(order.len)[i], [first + i as u32, head])),
                problem.dt_bias.fetch_if(true, [head]),
                problem.a.fetch_if(true, [head]),
                problem.d.fetch_if(problem.d.stride_bytes[1] == 0, [head, 0]),
            )
        };
        let notes = self.notes().at(turn.stage());
        self.drained().wait_previous_lap(turn);
        if warp::elect() {
            // SAFETY: the caller's promise.
            unsafe { self.load_tiles(params, job) };
            notes.carrier_order().store(order);
            notes.writer_order().store(WriterOrder { start, outputs: order.outputs, head, strip });
        }
        let steps = dt.map(|dt| problem.step_size(dt.get() + bias.get()));
        Decays::new(a.get(), steps, live(order.len)).store(
            notes,
            order,
            job.ends_stretch,
            skip.get(),
        );
        self.loaded().of(turn).arrive_as_warp();
    }

    /// # Safety
    /// As for [`Self::fill`].
    #[inline(always)]
    unsafe fn load_tiles(self, params: &Params, Job { turn, start, item, order, .. }: Job<STAGES>) {
        let (tiles, loaded) = (self.tiles().at(turn.stage()), self.loaded().of(turn));
        let at = |head, slab| ragged::coordinates(start, order.len, head, slab);
        let (group, has_c) = (item.head / params.problem.sizes.heads_per_group, order.outputs > 0);
        loaded
            .arrive_expecting((1 + SLABS + if has_c { SLABS } else { 0 }) * size_of::<ChunkTile>());
        // SAFETY: the caller's promise; a ragged box holds only the chunk's tokens.
        unsafe {
            tma::load(tiles.x().address(), &params.x, at(item.head, item.strip), loaded.address());
            for slab in 0..SLABS as u32 {
                let (b, c, at) =
                    (tiles.b().at(slab).address(), tiles.c().at(slab).address(), at(group, slab));
                match (params.partition.sharers, thread::cluster_rank()) {
                    (1, _) => {
                        tma::load(b, &params.b, at, loaded.address());
                        if has_c {
                            tma::load(c, &params.c, at, loaded.address());
                        }
                    }
                    (_, 0) => tma::load_multicast(b, &params.b, at, loaded.address(), 0b11),
                    _ if has_c => tma::load_multicast(c, &params.c, at, loaded.address(), 0b11),
                    _ => {}
                }
            }
            if has_c && params.problem.z.is_present() {
                tma::prefetch(&params.z, at(item.head, item.strip));
            }
        }
    }

    #[inline(always)]
    fn stop(self, turn: Turn<STAGES>) {
        self.drained().wait_previous_lap(turn);
        if warp::elect() {
            let notes = self.notes().at(turn.stage());
            notes.carrier_order().store(CarrierOrder {
                len: NONE,
                outputs: NONE,
                load: NONE,
                store: NONE,
            });
            notes.writer_order().store(WriterOrder { start: 0, outputs: NONE, head: 0, strip: 0 });
            self.loaded().of(turn).arrive_expecting(0);
        }
        self.loaded().of(turn).arrive_as_warp();
    }
}

/// Which of the lane's two tokens a chunk has.
#[inline(always)]
fn live(len: u32) -> [bool; 2] {
    [0, 1].map(|i| 2 * thread::lane() + i < len)
}

/// # Safety
/// As for [`super::run`], with `tokens` and the item in range.
#[inline(always)]
unsafe fn zero_outputs(problem: &Problem, tokens: Range<u32>, item: Item, seat: Seat) {
    const LANES_PER_TOKEN: u32 = STRIP / 8;
    let thread = seat.warp * WARP + seat.lane;
    let (mut token, column) = (
        tokens.start + thread / LANES_PER_TOKEN,
        item.strip * STRIP + thread % LANES_PER_TOKEN * 8,
    );
    while token < tokens.end && column < problem.sizes.headdim {
        // SAFETY: the caller's promise.
        unsafe { memory::store(problem.out.at([token, item.head, column]), [0u16; 8]) };
        token += WARPS * WARP / LANES_PER_TOKEN;
    }
}
