//! Fills the stages. Each warp walks the block's whole schedule, and makes every so many of its chunks.

use core::mem::replace;
use core::ops::Range;

use bytemuck::Zeroable;

use super::factors::{Inputs, Rows};
use super::segments::Task;
use super::square::row;
use super::{CHUNK, Layout, Order, Params, Place, STEPS, item_rows};
use crate::abi::Array;
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, warp};
use crate::ops::delta::{DIM, Problem, RUNS};
use crate::recurrence::lanes::seat;
use crate::recurrence::prefetch_rows;
use crate::recurrence::ranking::Ranking;
use crate::recurrence::schedule::{Chunk, Row, Sequence};
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, scalar, unrolled};

/// Where a warp's walk has got to.
struct Walk {
    maker: u32,
    /// Chunks that the block has had.
    count: u32,
}

impl<const SLABS: usize, const MAKERS: usize> Smem<Layout<SLABS, MAKERS>> {
    const ROWS: u32 = item_rows(SLABS);

    #[inline(always)]
    pub(super) fn make_chunks<const IS_KDA: bool>(
        self,
        Params { problem, segments, sorts }: &Params,
        maker: u32,
    ) {
        let (packing, strips) = (&problem.packing, DIM / Self::ROWS);
        let ranking = if *sorts { Ranking::sorted(packing) } else { Ranking::UNSORTED };
        let (mut walk, mut round) = (Walk { maker, count: 0 }, 0);
        let (in_head, in_row) =
            (segments.items(strips), problem.sizes.heads * segments.items(strips));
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
            let (head, index) = (item % in_row / in_head, item % in_row % in_head);
            let place =
                Place { head, first_row: index % strips * Self::ROWS, ..Zeroable::zeroed() };
            // SAFETY: the row is one of the packing's.
            match unsafe { Row::read(packing, &problem.pool, ranking.row(packing, item / in_row)) }
            {
                Row::Scan(sequence) => {
                    let task = segments.task(strips, index, &sequence);
                    self.make_task::<IS_KDA>(problem, place, (sequence, task), &mut walk)
                }
                // SAFETY: the schedule checked the tokens.
                Row::Zero(tokens) if index < strips => unsafe {
                    Self::zero_outputs(problem, place, tokens, maker)
                },
                Row::Zero(_) => {}
            }
            round += 1;
        }
        if let Some(turn) = Self::step(&mut walk) {
            self.empty().wait_previous_lap(turn);
            self.give_orders(
                turn,
                Zeroable::zeroed(),
                Order { source: Order::STOP, ..Zeroable::zeroed() },
            );
        }
    }

    /// Moves on a chunk, and gives the turn that it leaves if that is the warp's own.
    #[inline(always)]
    fn step(walk: &mut Walk) -> Option<Turn<MAKERS>> {
        let count = walk.count;
        walk.count = count.wrapping_add(1);
        (count % MAKERS as u32 == walk.maker).then(|| Turn::after(count))
    }

    #[inline(always)]
    fn make_task<const IS_KDA: bool>(
        self,
        problem: &Problem,
        place: Place,
        (mut sequence, mut task): (Sequence, Task),
        walk: &mut Walk,
    ) {
        let (Problem { packing, pool, sizes, .. }, Place { head, first_row, .. }) =
            (problem, place);
        let (lane, biases) = (thread::lane(), self.biases().at(walk.maker));
        // SAFETY: the head and the columns are in range.
        let (a_log, own_biases) = unsafe {
            (
                problem.a_log.fetch_if(true, [head]),
                [0, 1, 2, 3].map(|i| problem.dt_bias.fetch_if(true, [head, 4 * lane + i])),
            )
        };
        let (alpha, own_biases) = (scalar::exp(a_log.get()), own_biases.map(|bias| bias.get()));
        if IS_KDA {
            biases.at(lane).store(own_biases);
            warp::sync();
        }
        // Only a kernel that takes whole heads leaves results. After a first segment's, they are all that it does.
        let has_result = SLABS == 2 && task.result != Order::NONE;
        let is_silent = has_result && !task.is_first;
        let has_values = !has_result || task.source != Order::IDENTITY;
        sequence.skip_to::<CHUNK>(packing, pool, task.start);
        loop {
            let own = (sequence.next_token() < task.end)
                .then(|| sequence.next_chunk::<CHUNK>(packing, pool));
            let (start, len, destination) = match own.flatten() {
                Some(Chunk { start, len, store, .. }) => {
                    (start, len, store.filter(|_| !is_silent).unwrap_or(Order::NONE))
                }
                None if has_result && task.result != Order::NONE => {
                    (task.start, 0, replace(&mut task.result, Order::NONE))
                }
                None => return,
            };
            let source = replace(&mut task.source, Order::NONE);
            let Some(turn) = Self::step(walk) else { continue };
            // This warp's next chunk is likely a round on.
            let token = start + MAKERS as u32 * CHUNK + lane / 2;
            // SAFETY: the schedule checked the slot and the sequence's tokens.
            unsafe {
                if source < Order::IN_WORKSPACE {
                    prefetch_rows(pool, sizes, source, head, first_row..first_row + Self::ROWS);
                }
                if token < sequence.tokens().end {
                    problem.prefetch_token(token, head, lane % 2 * 64);
                }
            }
            let place = Place { start, len, ..place };
            if len == 0 {
                self.empty().wait_previous_lap(turn);
            } else {
                let rates = [alpha, own_biases[0]];
                // SAFETY: the schedule checked the tokens.
                unsafe { self.make_chunk::<IS_KDA>(problem, turn, place, rates, has_values) };
            }
            self.give_orders(
                turn,
                place,
                Order {
                    source,
                    destination,
                    batch_row: sequence.row,
                    has_outputs: u32::from(!is_silent),
                },
            );
            let has_room = sequence.next_token() + (MAKERS as u32 - 1) * CHUNK <= task.end;
            if has_room && sequence.skip_chunks::<CHUNK>(MAKERS as u32 - 1) {
                walk.count = walk.count.wrapping_add(MAKERS as u32 - 1);
            }
        }
    }

    /// `bias` is GDN's.
    ///
    /// # Safety
    /// As for [`super::run`], with the place in range and not empty.
    #[inline(always)]
    unsafe fn make_chunk<const IS_KDA: bool>(
        self,
        problem: &Problem,
        turn: Turn<MAKERS>,
        Place { start, len, head, first_row }: Place,
        [alpha, bias]: [f32; 2],
        has_values: bool,
    ) {
        // The last token stands in for any that the chunk lacks, with a β of 0.
        let tokens = [row(0), row(2)].map(|t| start + t.min(len - 1));
        let starts = |array: &Array<3>, head: u32| {
            tokens.map(|token| array.at([token, head, 0]) + u64::from(16 * seat()))
        };
        let load_run = |starts: [u64; 2], run: u32| {
            // SAFETY: the tokens are the chunk's, and each has this run.
            let [upper, lower]: [[u32; 4]; 2] =
                starts.map(|start| unsafe { memory::load(start + u64::from(64 * run)) });
            [0, 2].map(|i| [upper[i], lower[i], upper[i + 1], lower[i + 1]])
        };
        let rows = |array: &Array<3>| {
            let starts = starts(array, head / problem.sizes.heads_per_group);
            let mut rows: Rows = [[0; 4]; STEPS];
            unrolled::<RUNS>(|run| {
                [rows[2 * run], rows[2 * run + 1]] = load_run(starts, run as u32)
            });
            rows
        };
        // SAFETY: the tokens are the chunk's.
        let (betas, gates) = unsafe {
            (
                tokens.map(|token| problem.beta.fetch_if(true, [token, head])),
                tokens.map(|token| problem.gate.fetch_if(!IS_KDA, [token, head, 0])),
            )
        };
        let (keys, queries) = (rows(&problem.k), rows(&problem.q));

        self.empty().wait_previous_lap(turn);
        let stage = self.stages().at(turn.stage());
        let values = starts(&problem.v, head).map(|start| start + u64::from(2 * first_row));
        unrolled::<SLABS>(|slab| {
            unrolled::<4>(|i| {
                let (run, half) = (i as u32 / 2, i % 2);
                let to = stage.values().at(slab as u32).at(run).at(half as u32).at(thread::lane());
                let from = values[half] + 64 * (2 * slab as u64 + u64::from(run));
                if has_values {
                    // SAFETY: the token is the chunk's, and the run is in the item's rows.
                    unsafe { memory::copy_async::<4>(to.address(), from) };
                } else {
                    to.store([0; 4]);
                }
            });
        });
        let betas = [0, 1].map(|i| {
            if row(2 * i) < len {
                problem.beta_scale * scalar::sigmoid(betas[i].get())
            } else {
                0.0
            }
        });
        let inputs = Inputs { keys, queries, betas, alpha, len };
        if IS_KDA {
            let starts = starts(&problem.gate, head);
            let load_gates = |run| load_run(starts, run);
            stage.fill_for_kda(problem, inputs, load_gates, self.biases().at(turn.stage()));
        } else {
            stage.fill_for_gdn(problem, inputs, gates.map(|gate| gate.get() + bias));
        }
    }

    /// Completes a stage.
    #[inline(always)]
    fn give_orders(self, turn: Turn<MAKERS>, place: Place, order: Order) {
        if thread::lane() == 0 {
            self.stages().at(turn.stage()).place().store(place);
            self.stages().at(turn.stage()).order().store(order);
        }
        self.full().of(turn).arrive_after_copies();
        self.full().of(turn).arrive_as_warp();
    }

    /// # Safety
    /// As for [`super::run`], with `tokens` and the place's head and rows in range.
    #[inline(always)]
    unsafe fn zero_outputs(problem: &Problem, place: Place, tokens: Range<u32>, maker: u32) {
        let (thread, lanes) = (maker * WARP + thread::lane(), Self::ROWS / 8);
        let (mut token, column) =
            (tokens.start + thread / lanes, place.first_row + thread % lanes * 8);
        while token < tokens.end {
            // SAFETY: the token, the head and the eight columns are in range, and aligned.
            unsafe { memory::store(problem.out.at([token, place.head, column]), [0u16; 8]) };
            token += MAKERS as u32 * WARP / lanes;
        }
    }
}
