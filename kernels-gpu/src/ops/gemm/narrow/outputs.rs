//! Adds up the sums of a tile's teams and blocks, through shared memory, and stores them.

use core::ops::Range;

use super::{Layout, MAX_SPLIT, Post, decks};
use crate::abi::Array;
use crate::isa::element::Element;
use crate::isa::thread::{self, WARPGROUP};
use crate::isa::{math, memory, sync};
use crate::ops::gemm::{Corner, Problem};
use crate::tile::Smem;
use crate::tile::fragment;
use crate::tile::global::pack;

const MATH_BARRIER: u32 = 1;

/// The block's sums for one token, and padding that spreads tokens over the banks.
#[repr(C)]
pub struct TokenSums<const FEATURES: usize>([f32; FEATURES], [f32; 4]);

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
{
    #[inline(always)]
    fn sum(self, token: u32, feature: u32) -> Smem<f32> {
        self.operands().offset::<[TokenSums<FEATURES>; TOKENS]>(0).at(token).offset(4 * feature)
    }

    /// Leaves the teams' total in shared memory, by token. It overwrites the stages.
    #[inline(always)]
    pub(super) fn leave_sums<const REGISTERS: usize, const TEAMS: u32>(
        self,
        sums: &[f32; REGISTERS],
        Post { team, first_token, seat }: Post,
    ) {
        let place =
            |pair| self.sum(first_token + seat.row(pair), seat.column(pair)).offset::<[f32; 2]>(0);
        sync::named(MATH_BARRIER, TEAMS * decks(TOKENS) * WARPGROUP);
        if Self::SWAPS {
            for i in 0..REGISTERS {
                self.sum(seat.column(i / 2) + i as u32 % 2, seat.row(i / 2)).store(sums[i]);
            }
        } else if team == 0 {
            for pair in 0..REGISTERS / 2 {
                place(pair).store(fragment::pair(sums, pair));
            }
        }
        if TEAMS > 1 {
            sync::named(MATH_BARRIER, TEAMS * WARPGROUP);
        }
        if TEAMS > 1 && team == 1 {
            let mut theirs = [[0.0; 2]; REGISTERS];
            for pair in 0..REGISTERS / 2 {
                theirs[pair] = place(pair).load();
            }
            for pair in 0..REGISTERS / 2 {
                place(pair).store([0, 1].map(|i| theirs[pair][i] + sums[2 * pair + i]));
            }
        }
    }

    /// Stores the thread's share of the cluster's total. The whole cluster calls this, once its sums
    /// are left.
    #[inline(always)]
    pub(super) fn store_outputs(self, outputs: &Outputs, split: u32) {
        let own = |token| self.sum(token, outputs.feature).offset::<[f32; 4]>(0);
        if split == 1 {
            sync::block();
            outputs.store(|token| own(token).load());
        } else {
            sync::cluster_ordered();
            outputs.store(|token| sum_over_cluster(own(token), split));
            // A block must outlive its peers' reads of its sums.
            sync::cluster();
        }
    }
}

/// The outputs that a thread stores: four features, for some of the tile's tokens.
pub struct Outputs {
    feature: u32,
    tokens: Range<u32>,
    token_step: u32,
    affine: [(f32, f32); 4],
    /// The outputs from the thread's first feature of the tile's first token.
    out: Array<1>,
    /// The four are aligned to their size.
    is_run: bool,
    /// The last two exist.
    has_second_pair: bool,
}

impl Outputs {
    #[inline(always)]
    pub(super) fn new<const TOKENS: usize, const FEATURES: usize>(
        problem: &Problem,
        corner: Corner,
        rank: u32,
        split: u32,
    ) -> Self {
        let lanes = FEATURES as u32 / 4;
        let tokens_at_once = thread::threads() / lanes;
        let (token, feature) = (thread::index() / lanes, thread::index() % lanes * 4);
        let column = corner.feature + feature;
        // Threads past the last whole token have none.
        let has_any = column < problem.n && token < tokens_at_once;
        let end = if has_any { (problem.m - corner.token).min(TOKENS as u32) } else { 0 };
        let Array { stride_bytes: [row_bytes, _], dtype, .. } = problem.out;
        Self {
            feature,
            is_run: problem.has_whole_runs(8),
            has_second_pair: column + 2 < problem.n,
            tokens: token * split + rank..end,
            token_step: tokens_at_once * split,
            affine: [0, 1, 2, 3].map(|i| problem.affine(column + i)),
            out: Array {
                address: problem.out.at([corner.token, column]),
                stride_bytes: [row_bytes],
                dtype,
            },
        }
    }

    /// `total` reads a token's sums.
    #[inline(always)]
    fn store(&self, total: impl Fn(u32) -> [f32; 4]) {
        let mut token = self.tokens.start;
        while token < self.tokens.end {
            let sums = total(token);
            let [a, b, c, d] =
                [0, 1, 2, 3].map(|i| math::fma(sums[i], self.affine[i].0, self.affine[i].1));
            let packed = [pack(self.out.dtype, [a, b]), pack(self.out.dtype, [c, d])];
            let address = self.out.at([token]);
            // SAFETY: the token and the first pair exist, and pairs are aligned.
            unsafe {
                if self.is_run {
                    memory::store(address, packed);
                } else {
                    memory::store(address, packed[0]);
                    if self.has_second_pair {
                        memory::store(address + 4, packed[1]);
                    }
                }
            }
            token += self.token_step;
        }
    }
}

/// The sum of what each block of the cluster has in this place, in rank order.
#[inline(always)]
fn sum_over_cluster(own: Smem<[f32; 4]>, split: u32) -> [f32; 4] {
    let mut shares = [[0.0; 4]; MAX_SPLIT as usize];
    for rank in 0..MAX_SPLIT {
        if rank < split {
            shares[rank as usize] = own.load_of(rank);
        }
    }
    [0, 1, 2, 3].map(|i| {
        let mut sum = shares[0][i];
        for rank in 1..MAX_SPLIT as usize {
            sum += shares[rank][i];
        }
        sum
    })
}
