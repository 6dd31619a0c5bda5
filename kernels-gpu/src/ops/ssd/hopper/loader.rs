//! Fills the stages. Each warp walks the block's whole schedule and fills one stage of the ring.

use core::ops::Range;

use bytemuck::Zeroable;

use super::items::{Item, Items, Leg};
use super::notes::{CarrierOrder, Decays, WriterOrder, task, then};
use super::state::Staged;
use super::{CHUNK, ChunkTile, Layout, Params, STRIP, WARPS, hints};
use crate::isa::element::Half;
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, tma, warp};
use crate::ops::ssd::Problem;
use crate::recurrence::schedule::{Chunk, Row, Sequence};
use crate::tile::fragment::Seat;
use crate::tile::global::Fetched;
use crate::tile::pipeline::Turn;
use crate::tile::{ROW_BYTES, Smem, ragged};

/// An item, and what all its chunks need of its head.
#[derive(Clone, Copy)]
struct Subject {
    item: Item,
    group: u32,
    bias: Fetched,
    a: Fetched,
    skip: Fetched,
}

/// Where in the ring a warp's walk has got to.
struct Walk<const STAGES: usize> {
    turn: Turn<STAGES>,
    /// The stage that the warp fills.
    stage: u32,
    /// It has not filled that yet.
    is_fresh: bool,
}

impl<const STAGES: usize> Walk<STAGES> {
    /// Moves on a turn, and gives the one that it leaves if that is the warp's own.
    #[inline(always)]
    fn step(&mut self) -> Option<Turn<STAGES>> {
        let turn = self.turn;
        self.turn.advance();
        (turn.stage() == self.stage).then_some(turn)
    }
}

impl<E: Half, const PANELS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<E, PANELS, STAGES, WRITERS>>
{
    #[inline(always)]
    pub(super) fn load_chunks(self, params: &Params, seat: Seat) {
        let (Params { problem, partition, .. }, packing) = (params, &params.problem.packing);
        let mut walk = Walk { turn: Turn::FIRST, stage: seat.warp, is_fresh: true };
        let mut items = Items::new(partition, packing, problem.sizes.heads);
        while let Some(item @ Item { head, .. }) =
            items.next(partition, packing, problem.sizes.heads)
        {
            // SAFETY: an item's head is in range.
            let (bias, a, skip) = unsafe {
                (
                    problem.dt_bias.fetch_if(true, [head]),
                    problem.a.fetch_if(true, [head]),
                    problem.d.fetch_if(problem.d.stride_bytes[1] == 0, [head, 0]),
                )
            };
            let subject =
                Subject { item, group: head / problem.sizes.heads_per_group, bias, a, skip };
            // SAFETY: an item's row is one of the packing's.
            match unsafe { Row::read(packing, &problem.pool, item.row) } {
                Row::Scan(sequence) => self.load_sequence(params, subject, sequence, &mut walk),
                // SAFETY: the schedule checked the tokens.
                Row::Zero(tokens) if partition.part() == 0 => unsafe {
                    zero_outputs(problem, tokens, item, seat)
                },
                Row::Zero(_) => {}
            }
        }
        for _ in 0..WRITERS {
            if let Some(turn) = walk.step() {
                self.empty().wait_previous_lap(turn);
                if warp::elect() {
                    self.full().of(turn).arrive_expecting(0);
                }
                let order = CarrierOrder { task: task::STOP, ..Zeroable::zeroed() };
                self.give_orders(
                    turn,
                    0,
                    order,
                    WriterOrder { outputs: WriterOrder::STOP, ..Zeroable::zeroed() },
                );
            }
        }
    }

    #[inline(always)]
    fn load_sequence(
        self,
        params: &Params,
        subject: Subject,
        mut sequence: Sequence,
        walk: &mut Walk<STAGES>,
    ) {
        let (problem, Leg { silent_from, own, is_relayed }) =
            (&params.problem, params.partition.leg(sequence.tokens()));
        if own.is_empty() {
            return;
        }
        let end = own.end.min(sequence.tokens().end);
        if let Some(slot) = sequence.source
            && silent_from == sequence.tokens().start
            && let Some(turn) = walk.step()
        {
            // SAFETY: the schedule checked the slot.
            unsafe { self.load_state(params, turn, subject.item, slot) };
        }
        sequence.skip_to::<CHUNK>(&problem.packing, &problem.pool, silent_from);
        while let Some(chunk) = sequence.next_chunk::<CHUNK>(&problem.packing, &problem.pool) {
            if chunk.start >= own.end {
                break;
            }
            let Some(turn) = walk.step() else { continue };
            let is_silent = chunk.start < own.start;
            let store = chunk.store.filter(|_| !is_silent);
            let is_last = sequence.is_finished() || chunk.start + chunk.len >= own.end;
            let relays = is_relayed && is_silent && chunk.start + chunk.len >= own.start;
            let order = CarrierOrder {
                decay: 0.0,
                task: if chunk.len == 0 {
                    task::PASS
                } else if is_silent {
                    task::SILENT
                } else {
                    task::FULL
                },
                then: if store.is_some() { then::STORE } else { 0 }
                    | if is_last { then::RESET } else { 0 }
                    | if chunk.is_cut { then::PAUSE } else { 0 }
                    | if relays { then::RELAY } else { 0 },
                slot: store.unwrap_or(0),
            };
            let is_urgent = core::mem::take(&mut walk.is_fresh) || is_silent;
            self.load_chunk(params, turn, subject, (chunk, order), is_urgent);

            // This warp's next chunk is likely a lap on.
            let next = chunk.start + STAGES as u32 * CHUNK;
            if next < end {
                let tokens = next..end.min(next + CHUNK);
                // SAFETY: these tokens are the sequence's, and the head the item's.
                unsafe { hints::prefetch_dt(problem, subject.item.head, tokens.clone()) };
                // A longer ring covers the latency of DRAM by itself.
                if STAGES == 2 {
                    // SAFETY: the same tokens.
                    unsafe {
                        hints::prefetch_tiles::<PANELS>(
                            params,
                            subject.item,
                            subject.group,
                            tokens,
                            next >= own.start,
                        )
                    };
                }
                if sequence.skip_chunks::<CHUNK>(STAGES as u32 - 1) {
                    walk.turn = turn.a_lap_later();
                }
            }
        }
    }

    /// # Safety
    /// As for [`super::run`], with the item and the slot in range.
    #[inline(always)]
    unsafe fn load_state(
        self,
        params: &Params,
        turn: Turn<STAGES>,
        Item { row, head, strip }: Item,
        slot: u32,
    ) {
        let (Problem { pool, sizes, .. }, full) = (&params.problem, self.full().of(turn));
        let lines = (sizes.dstate * pool.states.stride_bytes[1] as u32).div_ceil(ROW_BYTES);
        let staged: Smem<Staged> = self.tiles().at(turn.stage()).offset(0);
        // SAFETY: the slot and the head are in range, and TMA clips the strip to the headdim.
        unsafe {
            self.empty().wait_previous_lap(turn);
            if warp::elect() {
                full.arrive_expecting((lines * ROW_BYTES * STRIP) as usize);
                for line in 0..lines {
                    let at = [line * ROW_BYTES, strip * STRIP, head, slot];
                    tma::load(staged.at(line).address(), &params.states, at, full.address());
                }
            }
        }
        let order = CarrierOrder { task: task::LOAD, slot, ..Zeroable::zeroed() };
        self.give_orders(turn, row, order, WriterOrder { start: 0, outputs: 0, head, strip });
    }

    /// The decays are worked out while the stage is still in use, unless it `is_urgent`: likely free
    /// already. Then the tiles go first.
    #[inline(always)]
    fn load_chunk(
        self,
        params: &Params,
        turn: Turn<STAGES>,
        subject: Subject,
        (chunk, order): (Chunk, CarrierOrder),
        is_urgent: bool,
    ) {
        let (problem, Item { row, head, strip }) = (&params.problem, subject.item);
        let (first, has_outputs) = (chunk.start + 2 * thread::lane(), order.task == task::FULL);
        // SAFETY: only the chunk's tokens are read.
        let dt = [0, 1]
            .map(|i| unsafe { problem.dt.fetch_if(live(chunk.len)[i], [first + i as u32, head]) });
        let load_tiles = || {
            self.empty().wait_previous_lap(turn);
            if warp::elect() {
                self.load_tiles(params, turn, subject, chunk, has_outputs);
            }
        };
        if is_urgent {
            load_tiles();
        }
        let steps = dt.map(|dt| problem.step_size(dt.get() + subject.bias.get()));
        let decays = Decays::new::<E>(subject.a.get(), steps, live(chunk.len));
        if !is_urgent {
            load_tiles();
        }
        decays.store::<E>(self.notes().at(turn.stage()), subject.skip.get());
        let outputs = if has_outputs { chunk.len } else { 0 };
        self.give_orders(
            turn,
            row,
            CarrierOrder { decay: decays.chunk_decay, ..order },
            WriterOrder { start: chunk.start, outputs, head, strip },
        );
    }

    #[inline(always)]
    fn load_tiles(
        self,
        params: &Params,
        turn: Turn<STAGES>,
        Subject { item, group, .. }: Subject,
        chunk: Chunk,
        has_c: bool,
    ) {
        let (tiles, full) = (self.tiles().at(turn.stage()), self.full().of(turn));
        if chunk.len == 0 {
            return full.arrive_expecting(0);
        }
        let at = |head, panel| ragged::coordinates(chunk.start, chunk.len, head, panel);
        full.arrive_expecting(
            (1 + PANELS + if has_c { PANELS } else { 0 }) * size_of::<ChunkTile<E>>(),
        );
        // SAFETY: a ragged box holds only the chunk's tokens.
        unsafe {
            tma::load(tiles.x().address(), &params.x, at(item.head, item.strip), full.address())
        };
        // Of two sharers, the first loads B and the second C.
        let (is_shared, rank) = (params.partition.sharers > 1, thread::cluster_rank());
        let load = |to: Smem<[ChunkTile<E>; PANELS]>, map, wanted: bool, loader: u32| {
            if wanted && !is_shared {
                for panel in 0..PANELS as u32 {
                    // SAFETY: the same for B or C.
                    unsafe {
                        tma::load(to.at(panel).address(), map, at(group, panel), full.address())
                    };
                }
            } else if wanted && rank == loader {
                for panel in 0..PANELS as u32 {
                    // SAFETY: the same for B or C.
                    unsafe {
                        tma::load_multicast(
                            to.at(panel).address(),
                            map,
                            at(group, panel),
                            full.address(),
                            0b11,
                        )
                    };
                }
            }
        };
        load(tiles.b(), &params.b, true, 0);
        load(tiles.c(), &params.c, has_c, 1);
        if has_c && params.problem.z.is_present() {
            // SAFETY: the same for z.
            unsafe { tma::prefetch(&params.z, at(item.head, item.strip)) };
        }
    }

    /// Completes a stage's notes.
    #[inline(always)]
    fn give_orders(self, turn: Turn<STAGES>, row: u32, carrier: CarrierOrder, writer: WriterOrder) {
        if warp::elect() {
            let notes = self.notes().at(turn.stage());
            notes.carrier_order().store(carrier);
            notes.writer_order().store(writer);
            notes.batch_row().store(row);
        }
        self.full().of(turn).arrive_as_warp();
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
        // SAFETY: the token, the head and the eight columns are in range, and aligned.
        unsafe { memory::store(problem.out.at([token, item.head, column]), [0u16; 8]) };
        token += WARPS * WARP / LANES_PER_TOKEN;
    }
}
