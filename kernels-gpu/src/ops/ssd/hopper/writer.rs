//! Computes and stores a chunk's outputs. A warp has 16 tokens, and a thread two of them.

use super::notes::{NONE, Notes, WriterOrder};
use super::{CHUNK, ChunkTile, Layout, Params, STEPS, STRIP, WARP_ROWS};
use crate::isa::wgmma::{self, Bf16Accumulator};
use crate::isa::{math, memory, sync, tma, warp};
use crate::ops::ssd::Problem;
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, product, ragged, scalar, unrolled};

/// A thread's share of `C Bᵀ`, or of Y.
type Share = [f32; CHUNK as usize / 2];

impl<const SLABS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<SLABS, STAGES, WRITERS>>
{
    /// # Safety
    /// As for [`super::run`].
    #[inline(always)]
    pub(super) unsafe fn write(self, params: &Params, index: u32, seat: Seat) {
        let mut count = index;
        loop {
            // Unless `ptxas` sees that this is uniform, it keeps descriptors in the wrong registers.
            count = warp::uniform(count);
            let (turn, own) = (Turn::after(count), Turn::after(count));
            self.loaded().wait(turn);
            let order = self.notes().at(turn.stage()).writer_order().load();
            match warp::uniform(order.outputs) {
                NONE => break,
                0 => {
                    self.published().wait(own);
                    self.consumed().of(own).arrive_as_warp();
                    self.release(params, turn.stage());
                }
                // SAFETY: the loader's orders come from the schedule, which checked them.
                _ => unsafe {
                    let mut y = self.outputs(&params.problem, order, turn, own, seat);
                    self.release(params, turn.stage());
                    gate(&mut y, &params.problem, order, seat);
                    self.store_outputs(params, &y, order, index, seat);
                },
            }
            count = count.wrapping_add(WRITERS as u32);
        }
        // Shared memory must outlive the last store.
        tma::wait_stores_read::<0>();
    }

    /// # Safety
    /// As for [`super::run`], with the order from the schedule.
    #[inline(always)]
    unsafe fn outputs(
        self,
        problem: &Problem,
        order: WriterOrder,
        turn: Turn<STAGES>,
        own: Turn<WRITERS>,
        seat: Seat,
    ) -> Share {
        let (tiles, notes) = (self.tiles().at(turn.stage()), self.notes().at(turn.stage()));
        let (mut scores, mut y): (Share, Share) = (wgmma::unset(), wgmma::unset());
        let multiply = |sums: &mut Share, [c, other]: [Smem<[ChunkTile; SLABS]>; 2]| {
            unrolled::<16>(|step| {
                if step < SLABS * STEPS {
                    sums.shared_by_shared(
                        c.k_major(step as u32),
                        other.k_major(step as u32),
                        step > 0,
                    );
                }
            });
        };
        let scores = product::start(&mut scores, |scores| multiply(scores, [tiles.c(), tiles.b()]));
        let (log_decay, skip) =
            ([0, 1].map(|pair| notes.log_decay(seat.row(pair))), notes.skip().load());
        self.published().wait(own);
        // With four slabs there are no registers to keep descriptors in, so shuffles hide the repeats.
        let afresh = |stage| if SLABS == 4 { warp::uniform(stage) } else { stage };
        let (c, desk) =
            (self.tiles().at(afresh(turn.stage())).c(), self.desks().at(afresh(own.stage())));
        let readout = product::start(&mut y, |y| multiply(y, [c, desk.state()]));

        let (m, diagonal) = mix(scores.wait::<1>(), log_decay, notes, seat);
        let x: [Fragment; STEPS] =
            core::array::from_fn(|step| tiles.x().at(0).load_fragment(seat, step as u32));
        let (decay, own_weight) =
            (log_decay.map(math::exp2), diagonal.map(|diagonal| diagonal + skip));
        let sums = readout.wait::<0>();
        self.consumed().of(own).arrive_as_warp();
        for pair in 0..4 * STEPS {
            let (x, read) = (math::unpack_bf16(x[pair / 4][pair % 4]), fragment::pair(sums, pair));
            fragment::set_pair(
                sums,
                pair,
                [0, 1].map(|next| {
                    math::fma(own_weight[pair % 2], x[next], read[next] * decay[pair % 2])
                }),
            );
        }
        if problem.d.stride_bytes[1] != 0 {
            unrolled::<{ 4 * STEPS }>(|pair| {
                let (column, x) = (
                    order.strip * STRIP + seat.column(pair),
                    math::unpack_bf16(x[pair / 4][pair % 4]),
                );
                for next in 0..2 {
                    // SAFETY: the caller's promise, and only columns that exist are read.
                    let d = unsafe {
                        problem.d.fetch_if(
                            column < problem.sizes.headdim,
                            [order.head, column + next as u32],
                        )
                    };
                    sums[2 * pair + next] = math::fma(d.get(), x[next], sums[2 * pair + next]);
                }
            });
        }
        product::start_from_registers(sums, m, |y, m, step| {
            y.registers_by_shared::<1>(m, tiles.x().n_major(step), true)
        })
        .wait::<0>();
        y
    }

    /// Each warp stores its own tokens.
    ///
    /// # Safety
    /// As for [`Self::outputs`].
    #[inline(always)]
    unsafe fn store_outputs(
        self,
        params: &Params,
        y: &Share,
        order: WriterOrder,
        writer: u32,
        seat: Seat,
    ) {
        let (tile, first) = (self.desks().at(writer).out(), WARP_ROWS * seat.warp);
        // The last chunk's outputs must have left.
        tma::wait_stores_read::<0>();
        warp::sync();
        for step in 0..STEPS {
            tile.store_fragment(seat, step as u32, fragment::to_bf16(y, step));
        }
        sync::fence_async_proxy();
        warp::sync();
        if first < order.outputs && warp::elect() {
            let at = ragged::coordinates(
                order.start + first,
                order.outputs - first,
                order.head,
                order.strip,
            );
            // SAFETY: the caller's promise; a ragged box holds only the chunk's tokens.
            unsafe { tma::store(&params.out, at, tile.rows_from(first).address()) };
            tma::commit_stores();
        }
    }
}

/// M below its diagonal, and the diagonal of the thread's rows. That stays in f32, because it can
/// cancel against D.
#[inline(always)]
fn mix(
    scores: &Share,
    log_decay: [f32; 2],
    notes: Smem<Notes>,
    seat: Seat,
) -> ([Fragment; STEPS], [f32; 2]) {
    let (mut m, mut diagonal) = ([[0; 4]; STEPS], [0.0; 2]);
    unrolled::<STEPS>(|step| {
        let columns = [0, 2].map(|i| seat.column_pair(4 * step + i));
        if (step as u32) < seat.warp {
            // Split at the end of the columns' run, each half of a decay is at most 1.
            let (sources, run_end) = (
                columns.map(|pair| notes.far().at(pair).load()),
                notes.log_decay(WARP_ROWS * (step as u32 + 1) - 1),
            );
            let since = log_decay.map(|own| math::exp2(own - run_end));
            for i in 0..4 {
                let score = fragment::pair(scores, 4 * step + i);
                m[step][i] = math::pack_bf16(
                    [0, 1].map(|next| score[next] * sources[i / 2][next] * since[i % 2]),
                );
            }
        } else if step as u32 == seat.warp {
            let sources = columns.map(|pair| notes.near().at(pair).load());
            // The quarter above the diagonal stays 0.
            unrolled::<3>(|quarter| {
                let i = [0, 1, 3][quarter];
                let (score, source) = (fragment::pair(scores, 4 * step + i), sources[i / 2]);
                let mut weighted = [0, 1].map(|next| {
                    score[next]
                        * source.step[next]
                        * math::exp2(log_decay[i % 2] - source.log_decay[next])
                });
                if i != 1 {
                    diagonal[i % 2] = if seat.lane & 4 == 0 { weighted[0] } else { weighted[1] };
                    // Selected, not multiplied: above the diagonal the decay may be infinite.
                    weighted = [0, 1].map(|next| {
                        if 2 * (seat.lane % 4) + (next as u32) < seat.lane / 4 {
                            weighted[next]
                        } else {
                            0.0
                        }
                    });
                }
                m[step][i] = math::pack_bf16(weighted);
            });
        }
    });
    let holder = seat.lane & !3 | (seat.lane / 8);
    (m, [warp::shuffle_f32(diagonal[0], holder), warp::shuffle_f32(diagonal[1], holder)])
}

/// Multiplies by `silu(z)`, if there is a z.
///
/// # Safety
/// As for [`super::run`], with the order from the schedule.
#[inline(always)]
unsafe fn gate(y: &mut Share, problem: &Problem, order: WriterOrder, seat: Seat) {
    if !problem.z.is_present() {
        return;
    }
    let mut z = [0; 4 * STEPS];
    unrolled::<{ 4 * STEPS }>(|pair| {
        let (row, column) = (seat.row(pair), order.strip * STRIP + seat.column(pair));
        let exists = row < order.outputs && column < problem.sizes.headdim;
        // SAFETY: the caller's promise, and only what exists is read.
        z[pair] = unsafe {
            memory::load_if(
                exists,
                problem.z.at([order.start + row, order.head, 0]) + u64::from(2 * column),
            )
        };
    });
    unrolled::<{ 4 * STEPS }>(|pair| {
        for next in 0..2 {
            y[2 * pair + next] *= scalar::silu(math::unpack_bf16(z[pair])[next]);
        }
    });
}
