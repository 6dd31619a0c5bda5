//! Walks the block's schedule, and starts each chunk's way into its stage.

use core::mem::replace;
use core::ops::Range;

use bytemuck::Zeroable;

use super::segments::Task;
use super::square::column;
use super::tiles::{Matrix, PANELS};
use super::{CHUNK, Layout, Order, Params, Place};
use crate::abi::Array;
use crate::isa::target::{self, Target};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, tma, warp};
use crate::ops::delta::{DIM, Problem};
use crate::recurrence::lanes::quad;
use crate::recurrence::prefetch_rows;
use crate::recurrence::ranking::Ranking;
use crate::recurrence::schedule::{Chunk, Row, Sequence};
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, ragged, scalar, unrolled};

/// Lanes that cover a token's head, with 16 bytes each.
const ROW_LANES: u32 = DIM / 8;

impl<const STAGES: usize> Smem<Layout<STAGES>> {
    #[inline(always)]
    pub(super) fn load_chunks<const IS_KDA: bool>(self, params: &Params, makers: u32) {
        let Params {
            problem: problem @ Problem { packing, pool, sizes, .. },
            segments,
            strips,
            sorts,
            ..
        } = params;
        let ranking = if *sorts { Ranking::sorted(packing) } else { Ranking::UNSORTED };
        let (mut count, mut round, in_row) = (0, 0, sizes.heads * strips * segments.items());
        loop {
            let own = if round % 2 == 0 {
                thread::block()
            } else {
                thread::blocks() - 1 - thread::block()
            };
            let item = round * thread::blocks() + own;
            if item >= packing.rows() * in_row {
                break;
            }
            // Heads that share their keys run side by side.
            let (strip, index) =
                (item % (sizes.heads * strips), item % in_row / (sizes.heads * strips));
            let first_row = strip * (DIM >> (strips - 1));
            // SAFETY: the row is one of the packing's.
            match unsafe { Row::read(packing, pool, ranking.row(packing, item / in_row)) } {
                Row::Scan(sequence) => {
                    let task = segments.task(index, &sequence);
                    self.load_task::<IS_KDA>(params, first_row, (sequence, task), &mut count)
                }
                // SAFETY: the schedule checked the tokens.
                Row::Zero(tokens) if index == 0 && first_row.is_multiple_of(DIM) => unsafe {
                    zero_outputs(problem, first_row / DIM, tokens)
                },
                Row::Zero(_) => {}
            }
            warp::sync();
            round += 1;
        }
        let end = count + makers;
        while count != warp::opaque(end) {
            let turn = self.claim(
                &mut count,
                Zeroable::zeroed(),
                Order { source: Order::STOP, ..Zeroable::zeroed() },
            );
            self.finish_copies(turn);
        }
    }

    #[inline(always)]
    fn load_task<const IS_KDA: bool>(
        self,
        params: &Params,
        first_row: u32,
        (mut sequence, mut task): (Sequence, Task),
        count: &mut u32,
    ) {
        let (problem @ Problem { packing, pool, sizes, .. }, lane) =
            (&params.problem, thread::lane());
        let (head, start) = (first_row / DIM, first_row % DIM);
        // SAFETY: the head and the columns are in range, and the schedule checked the slot.
        let (a_log, biases) = unsafe {
            if task.source < Order::IN_WORKSPACE {
                prefetch_rows(
                    pool,
                    sizes,
                    task.source,
                    head,
                    start..start + (DIM >> (params.strips - 1)),
                );
            }
            (
                problem.a_log.fetch_if(true, [head]),
                [0, 1, 4, 5]
                    .map(|i| problem.dt_bias.fetch_if(true, [head, 16 * quad() + column(i)])),
            )
        };
        let (alpha, biases) = (scalar::exp(a_log.get()), biases.map(|bias| bias.get()));
        let heads = [head, head / sizes.heads_per_group].map(warp::uniform);
        // After a first segment's, a result is all that a task gives.
        let is_silent = task.result != Order::NONE && !task.is_first;
        let (batch_row, drops_values) = (sequence.row, task.source == Order::IDENTITY);
        let mut load = |start: u32, len: u32, [source, destination, chunks]: [u32; 3]| {
            let place = Place { start, len, first_row, outputs: if is_silent { 0 } else { len } };
            let turn = self.claim(count, place, Order { source, destination, batch_row, chunks });
            let notes = self.notes().at(turn.stage());
            notes.alpha().store(alpha);
            notes.drops_values().store(drops_values.into());
            notes.biases().offset(16 * lane).store(biases);
            if len == 0 {
                return self.finish_copies(turn);
            }
            let token = start + lane.min(len - 1);
            // SAFETY: the schedule checked the tokens.
            unsafe {
                memory::prefetch(problem.beta.at([token, head]));
                if !IS_KDA {
                    memory::prefetch(problem.gate.at([token, head, 0]));
                }
                self.load_tiles::<IS_KDA>(params, turn, start..start + len, heads);
            }
        };
        sequence.skip_to::<CHUNK>(packing, pool, task.start);
        loop {
            let own = (sequence.next_token() < task.end)
                .then(|| sequence.next_chunk::<CHUNK>(packing, pool));
            let (start, len, destination) = match own.flatten() {
                Some(Chunk { start, len, store, .. }) => {
                    (start, len, store.filter(|_| !is_silent).unwrap_or(Order::NONE))
                }
                None if task.result != Order::NONE => {
                    (task.start, 0, replace(&mut task.result, Order::NONE))
                }
                None => return,
            };
            load(
                warp::uniform(start),
                warp::uniform(len),
                [replace(&mut task.source, Order::NONE), destination, 1],
            );
            // Every chunk waits for this one warp, so most take a shorter way.
            let mut start = warp::uniform(sequence.next_token());
            sequence.skip_plain::<CHUNK>(packing, pool, task.end.min(sequence.tokens().end));
            let end = warp::uniform(sequence.next_token());
            while start < end {
                load(start, CHUNK, [Order::NONE, Order::NONE, (end - start) / CHUNK]);
                start += CHUNK;
            }
        }
    }

    /// Waits for the next stage, and notes its orders.
    #[inline(always)]
    fn claim(self, count: &mut u32, place: Place, order: Order) -> Turn<STAGES> {
        let turn = Turn::after(warp::uniform(*count));
        *count += 1;
        self.empty().wait_previous_lap(turn);
        self.notes().at(turn.stage()).place().store(place);
        self.notes().at(turn.stage()).order().store(order);
        turn
    }

    /// Rows beyond the tokens get zeros.
    ///
    /// # Safety
    /// As for [`super::run`], with at least one token, and those, the head and its group in range.
    #[inline(always)]
    unsafe fn load_tiles<const IS_KDA: bool>(
        self,
        Params { problem, maps, .. }: &Params,
        turn: Turn<STAGES>,
        Range { start, end }: Range<u32>,
        [head, group]: [u32; 2],
    ) {
        let (tiles, loaded, len) =
            (self.tiles().at(turn.stage()), self.loaded().of(turn), end - start);
        let each_input = |load: &dyn Fn(usize, Matrix, &Array<3>, u32)| {
            load(0, tiles.keys(), &problem.k, group);
            load(1, tiles.queries(), &problem.q, group);
            load(2, tiles.values(), &problem.v, head);
            if IS_KDA {
                load(3, tiles.updates(), &problem.gate, head);
            }
        };
        if !target::has(Target::Sm90a) {
            // SAFETY: the tokens and the head are in range.
            each_input(&|_, to, from, head| unsafe { copy_rows(to, from, start..end, head) });
            return self.finish_copies(turn);
        }
        warp::sync();
        if warp::elect() {
            loaded.arrive_expecting((3 + usize::from(IS_KDA)) * (2 * CHUNK * DIM) as usize);
            each_input(&|index, to, _, head| {
                unrolled::<PANELS>(|panel| {
                    let at = ragged::coordinates(start, len, head, panel as u32);
                    // SAFETY: the box has those tokens of that head, and at least one.
                    unsafe {
                        tma::load(
                            to.panel(panel as u32).address(),
                            &maps[index],
                            at,
                            loaded.address(),
                        )
                    };
                })
            });
        }
    }

    /// Completes a stage that TMA does not load.
    #[inline(always)]
    fn finish_copies(self, turn: Turn<STAGES>) {
        if !target::has(Target::Sm90a) {
            self.loaded().of(turn).arrive_after_copies();
        }
        self.loaded().of(turn).arrive_as_warp();
    }
}

/// What TMA would do.
///
/// # Safety
/// As for [`super::run`], with the tokens and the head in range.
#[inline(always)]
unsafe fn copy_rows(to: Matrix, from: &Array<3>, tokens: Range<u32>, head: u32) {
    let (first, column) = (thread::lane() / ROW_LANES, thread::lane() % ROW_LANES * 8);
    let origin = from.at([tokens.start + first, head, column]);
    unrolled::<{ (CHUNK * ROW_LANES / WARP) as usize }>(|turn| {
        let later = turn as u32 * (WARP / ROW_LANES);
        let to = to.at::<[u32; 4]>(first + later, column);
        if first + later < tokens.end - tokens.start {
            // SAFETY: the token is in range, and its eight columns aligned.
            unsafe {
                memory::copy_async::<4>(
                    to.address(),
                    origin + u64::from(later) * from.stride_bytes[0],
                )
            };
        } else {
            to.store([0; 4]);
        }
    });
}

/// # Safety
/// As for [`super::run`], with the tokens and the head in range.
#[inline(always)]
unsafe fn zero_outputs(problem: &Problem, head: u32, tokens: Range<u32>) {
    let mut token = tokens.start + thread::lane() / ROW_LANES;
    while token < tokens.end {
        // SAFETY: the token, the head and the eight columns are in range, and aligned.
        unsafe {
            memory::store(problem.out.at([token, head, thread::lane() % ROW_LANES * 8]), [0u16; 8])
        };
        token += WARP / ROW_LANES;
    }
}
