//! Carries S from chunk to chunk, in registers.

use core::array;

use super::notes::{CarrierOrder, NONE, ZEROS};
use super::state::Rows;
use super::{Layout, Params, STEPS};
use crate::isa::wgmma::Bf16Accumulator;
use crate::isa::{math, sync, warp};
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, product, unrolled};

impl<const SLABS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<SLABS, STAGES, WRITERS>>
{
    /// # Safety
    /// As for [`super::run`].
    #[inline(always)]
    pub(super) unsafe fn carry<const STATE: usize>(self, params: &Params, seat: Seat)
    where
        [f32; STATE]: Bf16Accumulator,
    {
        let (mut count, mut state) = (0, [0.0; STATE]);
        let is_split = params.partition.parts > 1;
        let mut must_announce = is_split;
        loop {
            // As in the writers, `ptxas` must see that this is uniform.
            count = warp::uniform(count);
            let (turn, writer) = (Turn::after(count), Turn::after(count));
            self.loaded().wait(turn);
            let notes = self.notes().at(turn.stage());
            let order = notes.carrier_order().load();
            let order = CarrierOrder {
                len: warp::uniform(order.len),
                outputs: warp::uniform(order.outputs),
                load: warp::uniform(order.load),
                store: warp::uniform(order.store),
            };
            if order.len == NONE {
                break;
            }
            let rows = || Rows::new(&params.problem, notes.writer_order().load(), seat);
            match order.load {
                NONE => {}
                ZEROS => state = [0.0; STATE],
                // SAFETY: the loader's orders come from the schedule, which checked them.
                slot => unsafe { rows().load(&mut state, slot) },
            }
            let rows_to_store = (order.store != NONE).then(rows);

            self.consumed().wait_previous_lap(writer);
            if order.len == 0 {
                // The product would turn a stored -0 into +0.
                self.published().of(writer).arrive_as_warp();
            } else {
                self.advance(&mut state, turn, writer, order.outputs > 0, seat);
            }
            self.release(params, turn.stage());
            count = count.wrapping_add(1);

            // The slot that one part stores to may be the one that another starts from.
            if core::mem::take(&mut must_announce) {
                self.started().at(0).arrive_in_cluster();
            }
            if let Some(rows) = rows_to_store {
                if is_split {
                    self.started().wait(Turn::FIRST);
                }
                // SAFETY: as for the load.
                unsafe { rows.store(&state, order.store) };
            }
        }
        if must_announce {
            self.started().at(0).arrive_in_cluster();
        }
    }

    /// Moves S over one chunk. If it is `wanted`, the writer first gets a copy.
    #[inline(always)]
    fn advance<const STATE: usize>(
        self,
        state: &mut [f32; STATE],
        turn: Turn<STAGES>,
        writer: Turn<WRITERS>,
        wanted: bool,
        seat: Seat,
    ) where
        [f32; STATE]: Bf16Accumulator,
    {
        let (tiles, notes) = (self.tiles().at(turn.stage()), self.notes().at(turn.stage()));
        let x: [Fragment; STEPS] =
            array::from_fn(|step| tiles.x().at(0).load_transposed(seat, step as u32));
        // Pairs `2i` and `2i + 1` are the same two tokens in the thread's two rows.
        let weights: [[u32; 2]; 2 * STEPS] =
            array::from_fn(|i| notes.weights().at(seat.column_pair(2 * i)).load());
        let chunk_decay = notes.chunk_decay().load();
        if wanted {
            let copy = self.desks().at(writer.stage()).state();
            unrolled::<16>(|step| {
                if step < SLABS * STEPS {
                    copy.at((step / STEPS) as u32).store_fragment(
                        seat,
                        (step % STEPS) as u32,
                        fragment::to_bf16(state, step),
                    );
                }
            });
        }

        unrolled::<16>(|run| {
            for i in 0..STATE / 16 {
                state[run * (STATE / 16) + i] *= chunk_decay;
            }
        });
        let weighted: [Fragment; STEPS] =
            array::from_fn(|step| array::from_fn(|i| weigh(x[step][i], weights[2 * step + i / 2])));
        let update = product::start_from_registers(state, weighted, |state, x, step| {
            state.registers_by_shared::<1>(x, tiles.b().n_major(step), true);
        });
        if wanted {
            // The writer reads the copy with `wgmma`.
            sync::fence_async_proxy();
        }
        self.published().of(writer).arrive_as_warp();
        update.wait::<0>();
    }
}

/// Scales two tokens' x by their weights. With the residue, only the product is rounded to bf16.
#[inline(always)]
fn weigh(x: u32, [weight, residue]: [u32; 2]) -> u32 {
    const NEGATIVE_ZEROS: u32 = 0x8000_8000;
    math::fma_bf16x2(x, weight, math::fma_bf16x2(x, residue, NEGATIVE_ZEROS))
}
