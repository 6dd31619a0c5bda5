//! Carries S from chunk to chunk, in registers.
//!
//! Every chunk waits for this one warpgroup, so its inner loop is short and straight. It covers a
//! *stretch*: chunks between which S neither comes from a slot nor goes to one.

use core::array;

use super::notes::{CarrierOrder, task, then};
use super::{Layout, Params, STEPS, state};
use crate::isa::element::Half;
use crate::isa::wgmma::RegisterAccumulator;
use crate::isa::{sync, warp};
use crate::recurrence::accumulator::scale;
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::pipeline::{Recipient, Turn};
use crate::tile::unit::Unit;
use crate::tile::{Smem, product, unrolled};

/// What a thread reads of a stage.
struct Inputs {
    order: CarrierOrder,
    /// What the weights are counted in.
    unit: Unit,
    x: [Fragment; STEPS],
    weights: [[u32; 4]; STEPS],
}

impl<E: Half, const PANELS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<E, PANELS, STAGES, WRITERS>>
{
    #[inline(always)]
    pub(super) fn carry<const STATE: usize>(self, params: &Params, seat: Seat)
    where
        [f32; STATE]: RegisterAccumulator<E>,
    {
        let (mut count, mut state, recipient) =
            (0, [0.0; STATE], Recipient::new(params.partition.sharers));
        let is_split = params.partition.parts > 1;
        let mut unstarted = if is_split { params.partition.own_parts() } else { 0 };
        // The decay is over every chunk so far, and matters only to a relay, whose block has one item.
        let (mut is_new_item, mut decay) = (true, 1.0);
        loop {
            // Unless `ptxas` sees that this is uniform, it keeps descriptors in the wrong registers.
            count = warp::uniform(count);
            let (turn, writer) = (Turn::after(count), Turn::after(count));
            self.full().wait(turn);
            let notes = self.notes().at(turn.stage());
            let (mut order, place) = (notes.carrier_order().load(), notes.writer_order().load());
            let batch_row = notes.batch_row().load();
            let (task, rows) =
                (warp::uniform(order.task), || state::rows(&params.problem, place, seat));
            if task == task::LOAD {
                let staged = self.tiles().at(turn.stage()).offset(0);
                // SAFETY: the loader's orders come from the schedule, which checked them.
                unsafe {
                    rows().load_by(&mut state, order.slot, |pair, dtype| {
                        state::read(staged, seat, pair, dtype)
                    })
                };
            }
            // The slot that one part stores to may be the one that another starts from.
            if core::mem::take(&mut is_new_item) && unstarted > 0 {
                unstarted = if task == task::STOP { 0 } else { unstarted - 1 };
                if unstarted == 0 {
                    self.started().at(0).arrive_at(Recipient::others());
                }
            }
            match task {
                task::STOP => break,
                // With no tokens, the product would turn a stored -0 into +0.
                task::LOAD | task::PASS => {
                    self.consumed().wait_previous_lap(writer);
                    self.published().of(writer).arrive_as_warp();
                    self.empty().of(turn).arrive_at(recipient);
                    count = count.wrapping_add(1);
                }
                _ => order = self.stretch((&mut state, &mut decay), &mut count, recipient, seat),
            }

            let then = warp::uniform(order.then);
            if Self::CAN_RELAY && then & then::RELAY != 0 {
                self.relay(&mut state, decay, &params.partition);
            }
            if then & then::STORE != 0 {
                if is_split {
                    self.started().wait(Turn::FIRST);
                }
                // SAFETY: as for the load.
                unsafe {
                    let peak = rows().store(&state, order.slot);
                    rows().note_replaced(order.slot);
                    peak.report(params.problem.packing.status, batch_row);
                }
            }
            if then & then::RESET != 0 {
                (state, is_new_item) = ([0.0; STATE], true);
            }
            warp::sync();
        }
    }

    /// Moves S over the stretch that starts at a full stage. Gives its last order.
    #[inline(always)]
    fn stretch<const STATE: usize>(
        self,
        (state, decay): (&mut [f32; STATE], &mut f32),
        count: &mut u32,
        recipient: Recipient,
        seat: Seat,
    ) -> CarrierOrder
    where
        [f32; STATE]: RegisterAccumulator<E>,
    {
        let mut inputs = self.read_inputs(Turn::after(*count), seat);
        // S is counted in the last weights' unit, since the tensor cores add to it in place.
        let mut unit = Unit::ONE;
        loop {
            *count = warp::uniform(*count);
            let (turn, writer, order) = (Turn::after(*count), Turn::after(*count), inputs.order);
            let (has_outputs, is_last) = (order.task == task::FULL, order.then != 0);
            self.consumed().wait_previous_lap(writer);
            if has_outputs {
                self.copy_state((state, unit), writer, seat);
            }
            scale(state, order.decay * (unit.size * inputs.unit.inverse));
            unit = inputs.unit;
            *decay *= order.decay;
            // Pairs `2i` and `2i + 1` are the same two tokens in the thread's two rows.
            let weighted: [Fragment; STEPS] = array::from_fn(|step| {
                array::from_fn(|i| {
                    weigh::<E>(
                        inputs.x[step][i],
                        inputs.weights[step][i & 2],
                        inputs.weights[step][i | 1],
                    )
                })
            });
            let b = self.tiles().at(turn.stage()).b();
            let update = product::start_from_registers(state, weighted, |state, x, step| {
                state.registers_by_shared::<1>(x, b.n_major(step), true);
            });
            if has_outputs {
                // The writer reads the copy with `wgmma`.
                sync::fence_async_proxy();
            }
            self.published().of(writer).arrive_as_warp();
            // The last chunk reads its own stage again, which spares the loop a branch.
            let next = Turn::after(count.wrapping_add((!is_last).into()));
            *count = count.wrapping_add(1);
            let finish = || {
                update.wait::<0>();
                self.empty().of(turn).arrive_at(recipient);
            };
            let read_next = || {
                self.full().wait(next);
                self.read_inputs(next, seat)
            };
            if STAGES > 2 {
                inputs = read_next();
                finish();
            } else {
                // In so short a ring, waiting with a stage in hand would leave one load in flight.
                finish();
                if !is_last {
                    inputs = read_next();
                }
            }
            if is_last {
                scale(state, unit.size);
                return order;
            }
        }
    }

    #[inline(always)]
    fn read_inputs(self, turn: Turn<STAGES>, seat: Seat) -> Inputs {
        let (x, notes) = (self.tiles().at(turn.stage()).x(), self.notes().at(turn.stage()));
        let [size, inverse] = if E::IS_F16 { notes.unit().load() } else { [1.0; 2] };
        Inputs {
            unit: Unit { size, inverse },
            order: notes.carrier_order().load(),
            x: array::from_fn(|step| x.at(0).load_transposed(seat, step as u32)),
            weights: array::from_fn(|step| {
                notes.weights().at(step as u32).at(seat.lane % 4).offset(0).load()
            }),
        }
    }

    #[inline(always)]
    fn copy_state<const STATE: usize>(
        self,
        (state, own_unit): (&[f32; STATE], Unit),
        writer: Turn<WRITERS>,
        seat: Seat,
    ) {
        let copy = self.desks().at(writer.stage()).state();
        let units = Unit::of_rows::<E, STATE>(state);
        if E::IS_F16 && seat.lane.is_multiple_of(4) {
            let sizes = self.units().at(writer.stage()).at(seat.lane / 8).at(seat.warp);
            unrolled::<2>(|i| {
                sizes.at(2 * i as u32 + seat.lane / 4 % 2).store(units[i].size * own_unit.size)
            });
        }
        unrolled::<16>(|step| {
            if step < PANELS * STEPS {
                let fragment = fragment::round_in::<E, STATE>(units, state, step);
                copy.at((step / STEPS) as u32).store_fragment(
                    seat,
                    (step % STEPS) as u32,
                    fragment,
                );
            }
        });
    }
}

/// Scales two tokens' x by their weights. With the residue, only the product is rounded.
#[inline(always)]
fn weigh<E: Half>(x: u32, weight: u32, residue: u32) -> u32 {
    const NEGATIVE_ZEROS: u32 = 0x8000_8000;
    E::fma(x, weight, E::fma(x, residue, NEGATIVE_ZEROS))
}
