//! Turns `C Bᵀ` into M. A warp's 16 tokens are a *span*: it sees earlier spans from afar, and its own
//! token by token.

use core::array;

use super::STEPS;
use super::notes::{NearPair, Notes};
use super::writer::Sums;
use crate::isa::math;
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::{Smem, scalar, unrolled};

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
    pub rounded: [Fragment; STEPS],
    /// What rounding took from the warp's own span. Those weights are the largest, and the error of one
    /// is the same in all of a token's outputs, so it would not average out.
    pub residue: [Fragment; STEPS],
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
    pub fn mix(&self, scores: &Sums, seat: Seat) -> Mixed {
        let (mut rounded, mut residue) = ([[0; 4]; STEPS], [[0; 4]; STEPS]);
        unrolled::<STEPS>(|step| {
            let score = |i: usize| fragment::pair(scores, 4 * step + i);
            if step < FAR_STEPS && (step as u32) < seat.warp {
                let (sources, since) = (self.far[step], self.since_span[step]);
                rounded[step] = array::from_fn(|i| {
                    math::pack_bf16(
                        [0, 1].map(|next| score(i)[next] * sources[i / 2][next] * since[i % 2]),
                    )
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
                    [rounded[step][i], residue[step][i]] = scalar::bf16_with_residue(weighted);
                });
            }
        });
        Mixed { rounded, residue }
    }
}
