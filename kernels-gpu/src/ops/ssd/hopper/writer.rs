//! Computes and stores a chunk's outputs. A warp has 16 tokens, and a thread two of them.

use bytemuck::Zeroable;

use super::mix::MixNotes;
use super::notes::WriterOrder;
use super::{CHUNK, ChunkTile, Layout, Params, STEPS, STRIP, WARP_ROWS, causal};
use crate::isa::element::Half;
use crate::isa::wgmma::{self, Accumulator, RegisterAccumulator};
use crate::isa::{math, memory, sync, tma, warp};
use crate::ops::ssd::Problem;
use crate::tile::fragment::{self, Seat};
use crate::tile::pipeline::{Recipient, Turn};
use crate::tile::{Smem, product, ragged, scalar, square, unrolled};

/// A thread's share of `C Bᵀ`, or of Y.
pub type Sums = [f32; CHUNK as usize / 2];

impl<E: Half, const PANELS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<E, PANELS, STAGES, WRITERS>>
where
    Sums: RegisterAccumulator<E>,
{
    #[inline(always)]
    pub(super) fn write(self, params: &Params, index: u32, seat: Seat) {
        let (mut count, recipient) =
            (warp::uniform(index), Recipient::new(params.partition.sharers));
        // A chunk's outputs are sent during the next chunk's first product, so the fence overlaps that.
        let mut staged = WriterOrder::zeroed();
        loop {
            let (turn, own) = (Turn::after(count), Turn::after(count));
            self.full().wait(turn);
            let order = self.notes().at(turn.stage()).writer_order().load();
            let send = move || self.send_outputs(params, staged, index, seat);
            if order.outputs == WriterOrder::STOP {
                send();
                break;
            } else if order.outputs == 0 {
                self.published().wait(own);
                self.consumed().of(own).arrive_as_warp();
                self.empty().of(turn).arrive_at(recipient);
            } else {
                let mut y = self.outputs(&params.problem, order, (turn, own), seat, send);
                self.empty().of(turn).arrive_at(recipient);
                gate::<E>(&mut y, &params.problem, order, seat);
                self.stage_outputs(&y, index, seat);
                staged = order;
            }
            count = count.wrapping_add(WRITERS as u32);
        }
        // Shared memory must outlive the last store.
        tma::wait_stores_read::<0>();
    }

    #[inline(always)]
    fn outputs(
        self,
        problem: &Problem,
        order: WriterOrder,
        (turn, own): (Turn<STAGES>, Turn<WRITERS>),
        seat: Seat,
        meanwhile: impl FnOnce(),
    ) -> Sums {
        let (tiles, notes) = (self.tiles().at(turn.stage()), self.notes().at(turn.stage()));
        let (mut scores, mut y): (Sums, Sums) = (wgmma::unset(), wgmma::unset());
        let multiply = |sums: &mut Sums, [c, other]: [Smem<[ChunkTile<E>; PANELS]>; 2]| {
            unrolled::<16>(|step| {
                if step < PANELS * STEPS {
                    sums.shared_by_shared(
                        c.k_major(step as u32),
                        other.k_major(step as u32),
                        step > 0,
                    );
                }
            });
        };
        // These products take all of shared memory's bandwidth, so loads go first.
        let notes = MixNotes::load(notes, seat);
        let scores = product::start(&mut scores, |scores| multiply(scores, [tiles.c(), tiles.b()]));
        meanwhile();
        let weights = notes.weights();
        self.published().wait(own);
        // With four panels there are no registers to keep descriptors in, so they are made afresh.
        let afresh = |stage| if PANELS == 4 { warp::opaque(stage) } else { stage };
        let (c, desk) =
            (self.tiles().at(afresh(turn.stage())).c(), self.desks().at(afresh(own.stage())));
        let readout = product::start(&mut y, |y| multiply(y, [c, desk.state()]));

        let mixed = weights.mix::<E>(scores.wait::<1>(), seat);
        let earlier = readout.wait::<0>();
        if E::IS_F16 {
            unrolled::<STEPS>(|step| {
                let sizes = self.units().at(own.stage()).at(seat.lane % 4).at(step as u32).load();
                unrolled::<8>(|i| earlier[8 * step + i] *= sizes[square::token_of(i)]);
            });
        }
        self.consumed().of(own).arrive_as_warp();
        let mut y = causal::add_product((earlier, weights.decay), mixed, tiles.x(), seat);
        if problem.d.stride_bytes[1] != 0 {
            add_skip(&mut y, problem, order, tiles.x().at(0), seat);
        }
        y
    }

    #[inline(always)]
    fn stage_outputs(self, y: &Sums, writer: u32, seat: Seat) {
        // The last chunk's outputs must have left.
        tma::wait_stores_read::<0>();
        warp::sync();
        for step in 0..STEPS {
            let tile = self.desks().at(writer).out();
            tile.store_fragment(seat, step as u32, fragment::round::<E, _>(y, step));
        }
    }

    /// Each warp stores its own tokens.
    #[inline(always)]
    fn send_outputs(self, params: &Params, order: WriterOrder, writer: u32, seat: Seat) {
        let (tile, first) = (self.desks().at(writer).out(), WARP_ROWS * seat.warp);
        sync::fence_async_proxy();
        warp::sync();
        if first < order.outputs && warp::elect() {
            let at = ragged::coordinates(
                order.start + first,
                order.outputs - first,
                order.head,
                order.strip,
            );
            // SAFETY: the order is from the schedule, and a ragged box holds only its tokens.
            unsafe { tma::store(&params.out, at, tile.rows_from(first).address()) };
            tma::commit_stores();
        }
    }
}

/// Adds `D x`, for a D that has a value for each column.
#[inline(always)]
fn add_skip<E: Half>(
    y: &mut Sums,
    problem: &Problem,
    order: WriterOrder,
    x: Smem<ChunkTile<E>>,
    seat: Seat,
) {
    unrolled::<STEPS>(|step| {
        let x = x.load_fragment(seat, step as u32);
        unrolled::<8>(|i| {
            let (pair, next) = (4 * step + i / 2, i % 2);
            let column = order.strip * STRIP + seat.column(pair) + next as u32;
            // SAFETY: the order's head is in range, and only columns that exist are read.
            let d =
                unsafe { problem.d.fetch_if(column < problem.sizes.headdim, [order.head, column]) };
            let x = E::unpack(x[i / 2])[next];
            y[2 * pair + next] = math::fma(d.get(), x, y[2 * pair + next]);
        });
    });
}

/// Multiplies by `silu(z)`, if there is a z.
#[inline(always)]
fn gate<E: Half>(y: &mut Sums, problem: &Problem, order: WriterOrder, seat: Seat) {
    if !problem.z.is_present() {
        return;
    }
    let mut z = [0; 4 * STEPS];
    unrolled::<{ 4 * STEPS }>(|pair| {
        let (row, column) = (seat.row(pair), order.strip * STRIP + seat.column(pair));
        let exists = row < order.outputs && column < problem.sizes.headdim;
        // SAFETY: only the order's tokens and columns that exist are read.
        z[pair] = unsafe {
            memory::load_if(
                exists,
                problem.z.at([order.start + row, order.head, 0]) + u64::from(2 * column),
            )
        };
    });
    unrolled::<{ 4 * STEPS }>(|pair| {
        for next in 0..2 {
            y[2 * pair + next] *= scalar::silu(E::unpack(z[pair])[next]);
        }
    });
}
