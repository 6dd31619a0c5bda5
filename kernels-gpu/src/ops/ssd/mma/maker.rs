//! What a chunk's dt, B and C make of its stage: the decays, the weights and M.

use core::f32::consts::LOG2_E;

use super::Layout;
use crate::isa::element::Half;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, warp};
use crate::ops::ssd::{LOG_DECAY_FLOOR, Problem};
use crate::recurrence::conveyor::Place;
use crate::tile::fragment::{quad, seat};
use crate::tile::matrix::Matrix;
use crate::tile::square::{self, BY_TOKEN, Square, by_column, column, from_fn, row, running_sums};
use crate::tile::unit::Unit;
use crate::tile::{Smem, unrolled};

impl<const PANELS: usize, const STAGES: usize> Smem<Layout<PANELS, STAGES>> {
    #[inline(always)]
    pub(super) fn make_chunks<E: Half>(self, problem: &Problem, maker: [u32; 2]) {
        self.conveyor().make_each(maker, |turn, Place { start, len, outputs, .. }| {
            let (tiles, notes) = (self.tiles().at(turn.stage()), self.notes().at(turn.stage()));
            let ([head, a, bias, _], live) = (notes.subject().load(), [0, 2].map(|i| row(i) < len));
            // SAFETY: only the place's tokens are read, which the schedule checked.
            let dt =
                [0, 1].map(|i| unsafe { problem.dt.fetch_if(live[i], [start + row(2 * i), head]) });
            let scores = match warp::uniform(outputs) {
                0 => [0.0; 8],
                _ => scores::<E, PANELS>(Matrix::of(tiles.c(), 0), Matrix::of(tiles.b(), 0)),
            };

            let steps = dt.map(|dt| problem.step_size(dt.get() + f32::from_bits(bias)));
            let logs =
                steps.map(|step| math::max_nan(f32::from_bits(a) * LOG2_E * step, LOG_DECAY_FLOOR));
            let [steps, logs] =
                [steps, logs].map(|own| [0, 1].map(|i| if live[i] { own[i] } else { 0.0 }));
            let sums = running_sums(logs);
            let total = warp::shuffle_f32(sums[1], WARP - 1);
            let (earlier_sums, earlier_steps) = (by_column(sums), by_column(steps));

            // Selected, not multiplied: above the diagonal the decay may be infinite.
            let mix = from_fn(|i| match column(i) < row(i) {
                true => {
                    scores[i] * earlier_steps[i] * math::exp2(sums[i / 2 % 2] - earlier_sums[i])
                }
                false => 0.0,
            });
            notes.mix().at(thread::lane()).store([0, 1, 2, 3].map(|i| math::round_tf32(mix[i])));
            notes.corner().at(thread::lane()).store([6, 7].map(|i| math::round_tf32(mix[i])));
            // A quad's seat `quad / 2` has its two tokens' places on the diagonal.
            let is_odd = quad() % 2;
            if seat() == quad() / 2 {
                unrolled::<2>(|half| {
                    let score = if is_odd == 1 { scores[6 * half + 1] } else { scores[6 * half] };
                    notes
                        .diagonal()
                        .at(seat())
                        .at(2 * half as u32 + is_odd)
                        .store(score * steps[half]);
                });
            }

            let weights = [0, 1].map(|i| math::exp2(total - sums[i]) * steps[i]);
            let unit = Unit::of_weights::<E>(weights);
            let weights = by_column(weights.map(|weight| weight * unit.inverse));
            if quad() == 0 {
                notes.weights().at(seat()).store(BY_TOKEN.map(|i| weights[i]));
                notes.decays().at(seat()).store(BY_TOKEN.map(|i| math::exp2(earlier_sums[i])));
                notes.totals().store([math::exp2(total), unit.size, unit.inverse, 0.0]);
            }
        });
    }
}

/// `C Bᵀ`.
#[inline(always)]
fn scores<E: Half, const PANELS: usize>(c: Matrix, b: Matrix) -> Square {
    // Two sums, to halve the chain.
    let mut sums = [[0.0; 8]; 2];
    unrolled::<16>(|step| {
        if step < 4 * PANELS {
            sums[step % 2] =
                square::add::<E>(sums[step % 2], c.left(step as u32), b.right(step as u32));
        }
    });
    from_fn(|i| sums[0][i] + sums[1][i])
}
