//! Carries 16 rows of S from chunk to chunk, in a warp's registers, and stores their outputs.
//!
//! Its squares have a column for each token. A lane's two rows are neighbours in the head, so that they share an
//! access to x and to the outputs.

use super::parts::Stash;
use super::{Layout, Notes, WARP_ROWS};
use crate::isa::element::Half;
use crate::isa::{math, memory, thread, warp};
use crate::ops::ssd::Problem;
use crate::recurrence::STRIP;
use crate::recurrence::accumulator::{Rows, scale};
use crate::recurrence::conveyor::{CHUNK, Order, Place};
use crate::tile::fragment::{Seat, quad, seat};
use crate::tile::matrix::Matrix;
use crate::tile::pipeline::Turn;
use crate::tile::square::{self, BY_TOKEN, Square, column, from_fn, token_of};
use crate::tile::unit::Unit;
use crate::tile::{Smem, scalar, unrolled};

impl<const PANELS: usize, const STAGES: usize> Smem<Layout<PANELS, STAGES>> {
    #[inline(always)]
    pub(super) fn carry<E: Half, const STATE: usize>(self, problem: &Problem, warp: u32) {
        let (conveyor, headdim) = (self.conveyor(), problem.sizes.headdim);
        let (mut turn, mut state) = (Turn::FIRST, [0.0; STATE]);
        loop {
            conveyor.full().wait(turn);
            let (place, order) = conveyor.read(turn);
            let (head, first) =
                (place.first_row / headdim, place.first_row % headdim + WARP_ROWS * warp);
            let row = head * headdim + first + 2 * quad();
            let rows =
                Rows::<1> { pool: &problem.pool, row, seat: Seat::in_warp(warp), exist: true };
            let stash = || Stash::new(&problem.out, [place.start, head, first]);
            // A warp past the headdim only keeps its place in the ring.
            let exists = warp::any(first < headdim);
            // SAFETY: the loader's orders come from the schedule, which checked them, and the rows exist.
            unsafe {
                match warp::uniform(order.source) {
                    Order::STOP => return,
                    Order::NONE => {}
                    Order::ZERO => state = [0.0; STATE],
                    _ if !exists => {}
                    Order::ASIDE => stash().load(&mut state),
                    slot => rows.load(&mut state, slot),
                }
            }
            let (turns, at) =
                ((&mut turn, warp::uniform(order.chunks)), [head, first + 2 * quad()]);
            // With no tokens, the products would turn a stored -0 into +0.
            if !exists || warp::uniform(place.len) == 0 {
                self.each_chunk(turns, |_| ());
            } else if warp::uniform(place.outputs) == 0 {
                // SAFETY: as for the load.
                unsafe { self.stretch::<E, STATE, false>(problem, &mut state, turns, (place, at)) };
            } else {
                // SAFETY: as for the load.
                unsafe { self.stretch::<E, STATE, true>(problem, &mut state, turns, (place, at)) };
            }
            // SAFETY: as for the load.
            unsafe {
                match warp::uniform(order.destination) {
                    Order::NONE => {}
                    _ if !exists => {}
                    Order::ASIDE => stash().store(&state),
                    slot => {
                        rows.store(&state, slot).report(problem.packing.status, order.batch_row);
                        rows.note_replaced(slot);
                    }
                }
            }
            warp::sync();
        }
    }

    /// Runs `body` on each of an order's stages, of which the first is full.
    #[inline(always)]
    fn each_chunk(self, (turn, mut chunks): (&mut Turn<STAGES>, u32), mut body: impl FnMut(u32)) {
        loop {
            body(turn.stage());
            self.conveyor().empty().of(*turn).arrive_as_warp();
            turn.advance();
            chunks -= 1;
            if chunks == 0 {
                return;
            }
            self.conveyor().full().wait(*turn);
        }
    }

    /// Moves S over an order's chunks. The lane has the head's `own_row` and the next.
    ///
    /// # Safety
    /// As for [`super::run`], with those chunks and rows in range.
    #[inline(always)]
    unsafe fn stretch<E: Half, const STATE: usize, const HAS_OUTPUTS: bool>(
        self,
        Problem { out, z, .. }: &Problem,
        state: &mut [f32; STATE],
        turns: (&mut Turn<STAGES>, u32),
        (place, [head, own_row]): (Place, [u32; 2]),
    ) {
        let (in_strip, stride) = (own_row % STRIP, out.stride_bytes[0]);
        let mut address = out.at([place.start + column(0), head, own_row]);
        // S is counted in the last weights' unit, since the tensor cores add to it in place.
        let mut unit = Unit::ONE;
        // The warp has its scheduler to itself, so a branch costs it about 20 cycles and all overlap. There is one.
        self.each_chunk(turns, |stage| {
            let (tiles, notes) = (self.tiles().at(stage), self.notes().at(stage));
            let mut pairs = Matrix::of(tiles.x(), 0).pairs(in_strip);
            let ([decay, size, inverse, _], weights) =
                (notes.totals().load(), notes.weights().at(seat()).load());
            let earlier =
                HAS_OUTPUTS.then(|| read::<E, STATE>(state, unit, Matrix::of(tiles.c(), 0)));

            let (x, next) = (
                square::from_pairs::<E>(pairs),
                if E::IS_F16 { Unit { size, inverse } } else { unit },
            );
            scale(state, decay * (unit.size * next.inverse));
            unit = next;
            let weighted = square::round::<E>(from_fn(|i| x[i] * weights[token_of(i)]));

            let mut factors = [1.0; 8];
            let any_bad = E::not_finite(E::fma(pairs[0], pairs[1], E::fma(pairs[2], pairs[3], 0)));
            if HAS_OUTPUTS && warp::any((any_bad != 0) | z.is_present()) {
                if z.is_present() {
                    let z = square::from_pairs::<E>(Matrix::of(tiles.z(), 0).pairs(in_strip));
                    factors = from_fn(|i| scalar::silu(z[i]));
                }
                if warp::any(any_bad != 0) {
                    take_out_bad::<E>(&mut pairs, &mut factors);
                }
            }

            let y = earlier.map(|earlier| outputs::<E>(earlier, pairs, notes, in_strip));
            each_step::<STATE>(|step| {
                let right = Matrix::of(tiles.b(), 0).transposed(step as u32);
                let sums = square::add::<E>(from_fn(|i| state[8 * step + i]), weighted, right);
                unrolled::<8>(|i| state[8 * step + i] = sums[i]);
            });
            let Some(y) = y else { return };
            unrolled::<4>(|token| {
                let i = BY_TOKEN[token];
                let pair = E::pack([y[i] * factors[i], y[i + 2] * factors[i + 2]]);
                let to = address + [0, 1, 8, 9][token] * stride;
                // SAFETY: only the chunk's tokens are stored, and the lane's rows are aligned.
                unsafe { memory::store_word_if(column(i) < place.outputs, to, pair) };
            });
            address += u64::from(CHUNK) * stride;
        });
        scale(state, unit.size);
    }
}

/// Runs `body` for each 16 of the state's columns, as straight code.
#[inline(always)]
fn each_step<const STATE: usize>(mut body: impl FnMut(usize)) {
    unrolled::<16>(|step| {
        if 8 * step < STATE {
            body(step)
        }
    });
}

/// `C Sᵀ`, for an S that is counted in `unit`. It is in tf32: where the last token's B is nearly at right angles to a
/// C, bf16 would leave little but its error, and a chunk this short has many such first tokens.
#[inline(always)]
fn read<E: Half, const STATE: usize>(state: &[f32; STATE], unit: Unit, c: Matrix) -> Square {
    // S is on the right, where its registers need not move. Two sums halve the chain.
    let mut sums = [[[0.0; 4]; 2]; 2];
    each_step::<STATE>(|step| {
        let c = square::widen::<E>(c.left(step as u32));
        unrolled::<4>(|pair| {
            let (half, rows) = (pair / 2, pair % 2);
            let left = [0, 2, 1, 3].map(|i| c[4 * half + i].to_bits());
            let right = [
                math::cut_tf32(state[8 * step + 2 * pair]),
                math::cut_tf32(state[8 * step + 2 * pair + 1]),
            ];
            sums[half][rows] = warp::mma_m16n8k8_tf32(sums[half][rows], left, right);
        });
    });
    from_fn(|i| (sums[0][i / 4][i % 4] + sums[1][i / 4][i % 4]) * unit.size)
}

/// M is zero above its diagonal, but zero times a NaN or an infinity is NaN. So those are taken out of x, and spoil
/// their rows' factors from their own tokens on.
#[inline(always)]
fn take_out_bad<E: Half>(pairs: &mut [u32; 4], factors: &mut Square) {
    let (bad, mut first_bad) = (pairs.map(E::not_finite), [CHUNK; 2]);
    unrolled::<8>(|i| {
        let (row, is_bad) = (i / 2 % 2, bad[token_of(i)] >> (16 * (i / 2 % 2)) & 1 == 1);
        first_bad[row] = if is_bad { first_bad[row].min(column(i)) } else { first_bad[row] };
    });
    unrolled::<2>(|level| {
        first_bad = first_bad.map(|own| own.min(warp::shuffle(own, thread::lane() ^ (1 << level))))
    });
    *factors = from_fn(|i| if column(i) < first_bad[i / 2 % 2] { factors[i] } else { f32::NAN });
    *pairs = [0, 1, 2, 3].map(|i| pairs[i] & !bad[i]);
}

/// Yᵀ, given `C Sᵀ`.
#[inline(always)]
fn outputs<E: Half>(earlier: Square, pairs: [u32; 4], notes: Smem<Notes>, in_strip: u32) -> Square {
    let [decays, diagonal] = [notes.decays(), notes.diagonal()].map(|all| all.at(seat()).load());
    let ([a, b, c, d], corner) =
        (notes.mix().at(thread::lane()).load(), notes.corner().at(thread::lane()).load());
    let (skips, x) = (notes.skips().at(in_strip / 2).load(), square::from_pairs::<E>(pairs));
    let earlier = square::transposed_whole(earlier);
    let own = |i: usize| (diagonal[token_of(i)] + skips[i / 2 % 2]) * x[i];
    let [first, second] = [0, 4].map(|half| [0, 2, 1, 3].map(|i| x[half + i].to_bits()));
    let [early, late] = [0, 4].map(|half| [0, 1, 2, 3].map(|i| own(half + i)));
    let early = warp::mma_m16n8k8_tf32(early, first, [a, b]);
    let late = warp::mma_m16n8k8_tf32(warp::mma_m16n8k8_tf32(late, first, [c, d]), second, corner);
    from_fn(|i| math::fma(earlier[i], decays[token_of(i)], [early, late][i / 4][i % 4]))
}
