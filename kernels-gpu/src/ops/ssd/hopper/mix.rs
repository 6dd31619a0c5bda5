//! Turns `C Bᵀ` into M. A warp's 16 tokens are a *span*: it sees earlier spans from afar, and its own
//! token by token.

use core::array;

use super::STEPS;
use super::notes::{NearPair, Notes};
use super::writer::Sums;
use crate::isa::element::Half;
use crate::isa::math;
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::unit::Unit;
use crate::tile::{Smem, unrolled};

const FAR_STEPS: usize = STEPS - 1;

/// The pairs of a span's own fragment, but for the one above the diagonal: 0, 1 and 3.
const fn near_pair(quarter: usize) -> usize {
    3 * quarter / 2
}

/// What a thread reads of the notes.
pub struct MixNotes {
    /// `a` of its two rows, in base 2.
    log_decay: [f32; 2],
    near: [NearPair; 2],
    far: [[[f32; 2]; 2]; FAR_STEPS],
    span_ends_and_skip: [f32; STEPS],
}

/// What a thread's scores are multiplied by.
pub struct Weights {
    near: [[f32; 2]; 3],
    /// Split at the end of the columns' span, each half of a decay is at most 1.
    far: [[[f32; 2]; 2]; FAR_STEPS],
    since_span: [[f32; 2]; FAR_STEPS],
    /// `exp(a)` of its two rows.
    pub decay: [f32; 2],
    /// The head's D.
    skip: f32,
}

/// A thread's share of M, with the head's D on its diagonal.
pub struct Mixed {
    /// The rounded steps, and then in bf16 what rounding took from the warp's own span. Those weights are the
    /// largest, and the error of one is the same in all of a token's outputs, so it would not average out.
    pub steps: [Fragment; 2 * STEPS],
    /// What its two rows are counted in.
    pub units: [Unit; 2],
}

impl Mixed {
    /// How many of the steps count.
    pub const fn count<E: Half>() -> usize {
        if E::IS_F16 { STEPS } else { 2 * STEPS }
    }
}

impl MixNotes {
    #[inline(always)]
    pub(super) fn load(notes: Smem<Notes>, seat: Seat) -> Self {
        Self {
            log_decay: [0, 1].map(|pair| notes.log_decay(seat.row(pair))),
            near: [0, 2].map(|pair| notes.near().at(8 * seat.warp + seat.column_pair(pair)).load()),
            far: array::from_fn(|step| match (step as u32) < seat.warp {
                true => notes.far().at(step as u32).at(seat.lane % 4).load(),
                false => [[0.0; 2]; 2],
            }),
            span_ends_and_skip: notes.span_ends_and_skip().load(),
        }
    }

    #[inline(always)]
    pub fn weights(self) -> Weights {
        let Self { log_decay, near, far, span_ends_and_skip } = self;
        let near_weights = |quarter| {
            let i = near_pair(quarter);
            let NearPair { log_decay: source, step } = near[i / 2];
            [0, 1].map(|next| step[next] * math::exp2(log_decay[i % 2] - source[next]))
        };
        let since = |span: usize| log_decay.map(|own| math::exp2(own - span_ends_and_skip[span]));
        Weights {
            near: [near_weights(0), near_weights(1), near_weights(2)],
            far,
            since_span: [since(0), since(1), since(2)],
            decay: log_decay.map(math::exp2),
            skip: span_ends_and_skip[FAR_STEPS],
        }
    }
}

impl Weights {
    #[inline(always)]
    pub fn mix<E: Half>(&self, scores: &Sums, seat: Seat) -> Mixed {
        // Rounded at once if they need no unit, since registers are short.
        let (mut values, mut steps): (Sums, _) = ([0.0; _], [[0; 4]; 2 * STEPS]);
        unrolled::<STEPS>(|step| {
            let score = |i: usize| fragment::pair(scores, 4 * step + i);
            if step < FAR_STEPS && (step as u32) < seat.warp {
                let (sources, since) = (self.far[step], self.since_span[step]);
                unrolled::<4>(|i| {
                    let weighted =
                        [0, 1].map(|next| score(i)[next] * sources[i / 2][next] * since[i % 2]);
                    fragment::set_pair(&mut values, 4 * step + i, weighted);
                    steps[step][i] = E::pack(weighted);
                });
            } else if step as u32 == seat.warp {
                unrolled::<3>(|quarter| {
                    let i = near_pair(quarter);
                    let mut weighted = [0, 1].map(|next| score(i)[next] * self.near[quarter][next]);
                    if i != 1 {
                        // Selected, not multiplied: above the diagonal the decay may be infinite.
                        weighted = [0, 1].map(|next| {
                            let (column, row) = (seat.column(0) + next as u32, seat.lane / 4);
                            let own = if column == row { self.skip } else { 0.0 };
                            if column <= row {
                                math::fma(score(i)[next], self.near[quarter][next], own)
                            } else {
                                0.0
                            }
                        });
                    }
                    fragment::set_pair(&mut values, 4 * step + i, weighted);
                    [steps[step][i], steps[STEPS + step][i]] = E::with_residue(weighted);
                });
            }
        });
        let units = Unit::of_rows::<E, _>(&values);
        if E::IS_F16 {
            steps = array::from_fn(|step| {
                if step < STEPS { fragment::round_in::<E, _>(units, &values, step) } else { [0; 4] }
            });
        }
        Mixed { steps, units }
    }
}
