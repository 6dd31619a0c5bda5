//! Walks the block's schedule, and starts each chunk's way into its stage.

use super::tiles::PANELS;
use super::{Layout, Params};
use crate::abi::Array;
use crate::isa::target::{self, Target};
use crate::isa::{memory, thread, tma, warp};
use crate::ops::delta::{DIM, Problem};
use crate::recurrence::conveyor::{CHUNK, Loader, Order, Place, Task, zero_outputs};
use crate::recurrence::prefetch_rows;
use crate::recurrence::rounds::{Rounds, Sharing};
use crate::recurrence::schedule::{Row, Sequence};
use crate::tile::fragment::quad;
use crate::tile::matrix::Matrix;
use crate::tile::pipeline::Turn;
use crate::tile::square::{BY_TOKEN, column};
use crate::tile::{Smem, ragged, scalar, unrolled};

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
        let sharing = Sharing::by_block(sizes.heads * strips * segments.items());
        let (mut loader, mut rounds) = (Loader::new(0, 1), Rounds::new(packing, sharing, *sorts));
        while let Some([row, item]) = rounds.next(packing, sharing) {
            // Heads that share their keys run side by side.
            let (strip, index) = (item % (sizes.heads * strips), item / (sizes.heads * strips));
            let first_row = strip * (DIM >> (strips - 1));
            // SAFETY: the row is one of the packing's.
            match unsafe { Row::read(packing, pool, row) } {
                Row::Scan(sequence) => {
                    let task = segments.task(index, &sequence);
                    self.load_task::<IS_KDA>(params, first_row, (sequence, task), &mut loader)
                }
                // SAFETY: the schedule checked the tokens.
                Row::Zero(tokens) if index == 0 && first_row.is_multiple_of(DIM) => unsafe {
                    zero_outputs::<DIM>(&problem.out, tokens, [first_row / DIM, 0, DIM])
                },
                Row::Zero(_) => {}
            }
            warp::sync();
        }
        self.conveyor().stop(loader, makers);
    }

    #[inline(always)]
    fn load_task<const IS_KDA: bool>(
        self,
        params: &Params,
        first_row: u32,
        (sequence, task): (Sequence, Task),
        loader: &mut Loader,
    ) {
        let (problem @ Problem { packing, pool, sizes, .. }, lane) =
            (&params.problem, thread::lane());
        let (head, start) = (first_row / DIM, first_row % DIM);
        // SAFETY: the head and the columns are in range, and the schedule checked the slot.
        let (a_log, biases) = unsafe {
            if task.source < Order::ASIDE {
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
                BY_TOKEN.map(|i| problem.dt_bias.fetch_if(true, [head, 16 * quad() + column(i)])),
            )
        };
        let (alpha, biases) = (scalar::exp(a_log.get()), biases.map(|bias| bias.get()));
        let heads = [head, head / sizes.heads_per_group].map(warp::uniform);
        let drops_values = task.source == Order::IDENTITY;
        let fill = |turn: Turn<STAGES>, place @ Place { start, len, .. }| {
            let notes = self.notes().at(turn.stage());
            notes.alpha().store(alpha);
            notes.drops_values().store(drops_values.into());
            notes.biases().offset(16 * lane).store(biases);
            if len == 0 {
                return self.conveyor().finish_copies(turn);
            }
            let token = start + lane.min(len - 1);
            // SAFETY: the schedule checked the tokens.
            unsafe {
                memory::prefetch(problem.beta.at([token, head]));
                if !IS_KDA {
                    memory::prefetch(problem.gate.at([token, head, 0]));
                }
                self.load_tiles::<IS_KDA>(params, turn, place, heads);
            }
        };
        self.conveyor().load_task((packing, pool), (sequence, task), (first_row, loader), fill);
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
        Place { start, len, .. }: Place,
        [head, group]: [u32; 2],
    ) {
        let (tiles, loaded) = (self.tiles().at(turn.stage()), self.conveyor().loaded().of(turn));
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
            each_input(&|_, to, from, head| unsafe {
                to.copy::<PANELS>(from, start..start + len, [head, 0, DIM])
            });
            return self.conveyor().finish_copies(turn);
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
}
