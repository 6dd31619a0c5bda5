//! Computes M, which says how much of each token's x reaches each later output of the chunk.
//! It does not depend on S, so this warpgroup runs ahead of the scanner.

use super::{CHUNK, Layout, Notes, Order, STATE_STEPS, TOKEN_STEPS, Turn};
use crate::isa::wgmma::Bf16Accumulator;
use crate::isa::{math, sync, warp};
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::{Smem, product};

/// A thread's share of `C Bᵀ`.
type Scores = [f32; CHUNK as usize / 2];

#[inline(always)]
pub(super) fn run(shared: Smem<Layout>, seat: Seat) {
    let mut scores: Scores = [0.0; _];
    let mut turn = Turn::FIRST;
    loop {
        shared.loaded().wait(turn);
        let (tiles, notes) = (shared.tiles().at(turn.stage()), shared.notes().at(turn.stage()));
        if warp::uniform(notes.order().load().len) == Order::STOP {
            return;
        }
        let in_flight = product::start(&mut scores, |scores| {
            for step in 0..STATE_STEPS as u32 {
                scores.shared_by_shared(tiles.c().k_major(step), tiles.b().k_major(step), step > 0);
            }
        });
        let row_log_decay = [0, 1].map(|pair| log_decay_of(notes, seat.row(pair)));
        let scores = in_flight.wait::<0>();

        for step in 0..TOKEN_STEPS {
            // A warp's 16 rows see nothing of later warps' tokens.
            let m = if step as u32 <= seat.warp {
                weigh(scores, step, row_log_decay, notes, seat)
            } else {
                [0; 4]
            };
            tiles.m().store_fragment(seat, step as u32, m);
        }
        // The scanner reads M with `wgmma`.
        sync::fence_async_proxy();
        shared.mixed().of(turn).arrive_as_warp();
        turn.advance();
    }
}

#[inline(always)]
fn log_decay_of(notes: Smem<Notes>, token: u32) -> f32 {
    notes.mixer_pairs().at(token / 2).offset::<[f32; 2]>(0).at(token % 2).load()
}

/// Columns `16 * step..` of M.
#[inline(always)]
fn weigh(
    scores: &Scores,
    step: usize,
    row_log_decay: [f32; 2],
    notes: Smem<Notes>,
    seat: Seat,
) -> Fragment {
    let sources = [0, 2].map(|i| notes.mixer_pairs().at(seat.column_pair(4 * step + i)).load());
    let mut m = [0; 4];
    for i in 0..4 {
        let (pair, source) = (4 * step + i, sources[i / 2]);
        let score = fragment::pair(scores, pair);
        m[i] = math::pack_bf16([0, 1].map(|next| {
            let decay = math::exp2(row_log_decay[i % 2] - source.log_decay[next]);
            let weighted = score[next] * source.step[next] * decay;
            // Selected, not multiplied: above the diagonal the decay may be infinite.
            if seat.column(pair) + next as u32 <= seat.row(pair) { weighted } else { 0.0 }
        }));
    }
    m
}
