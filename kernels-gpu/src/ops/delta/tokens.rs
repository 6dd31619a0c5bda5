//! The new tokens of one pass of the tuned replay. With S the state before them, and `d(s, t)` the decay after
//! token `s` and through token `t`:
//!
//! ```text
//! read(y, t, n) = S (y ⊙ d(-1, t)) + Σ_{s < n} (y · k[s] ⊙ d(s, t)) x[s]
//! x[t]   = β (v - read(k[t], t, t) / |k[t]|) / |k[t]|
//! out[t] = scale read(q[t], t, t + 1) / |q[t]|
//! ```
//!
//! So S is multiplied once, by eight *vectors*: each token's decayed key and query. A lane's sums are then both
//! of token `seat`'s. The *scores* in brackets are summed in f32, with no factor above 1.

use super::history::{TILES, tile_of};
use super::{DIM, Problem, RUNS, inverse_length};
use crate::abi::Array;
use crate::isa::{math, memory, thread, warp};
use crate::recurrence::fold::tuned::Slab;
use crate::recurrence::ring::Ring;
use crate::tile::fragment::{quad, seat};
use crate::tile::global::{Fetched, unpack};
use crate::tile::{Smem, reduce, scalar, shared_layout, unrolled};

/// Tokens in a pass.
pub const PASS_TOKENS: u32 = TOKENS as u32;
const TOKENS: usize = 4;

shared_layout! {
    #[repr(align(16))]
    pub(super) struct Staged {
        /// In tf32, by place. The padding spreads them over the banks.
        vectors: [[u32; DIM as usize + 8]; 2 * TOKENS],
        /// For each token, each warp's share of its key's four scores, its query's four, and its query's squares.
        scores: [[[f32; 4]; 2 * TOKENS + 1]; TOKENS],
    }
}

/// Some tokens of one head, all in range.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub head: u32,
    pub start: u32,
    pub len: u32,
}

/// One column of a pass, on its way from memory.
pub(super) struct Column {
    keys: [u32; TOKENS],
    queries: [u32; TOKENS],
    gates: [Fetched; TOKENS],
    a_log: Fetched,
    bias: Fetched,
    /// That of token `seat`.
    pub beta: Fetched,
}

impl Column {
    /// # Safety
    /// The column must be in range.
    #[inline(always)]
    pub unsafe fn fetch(problem: &Problem, Pass { head, start, len }: Pass, column: u32) -> Self {
        let (group, has) = (head / problem.sizes.heads_per_group, |t: usize| (t as u32) < len);
        // SAFETY: only the pass's tokens are read.
        let load = |array: &Array<3>, t: usize| unsafe {
            memory::load_narrow(
                array.at([start + t as u32, group, 0]) + u64::from(2 * column),
                if has(t) { 2 } else { 0 },
            )
        };
        // SAFETY: the same tokens.
        unsafe {
            Self {
                keys: core::array::from_fn(|t| load(&problem.k, t)),
                queries: core::array::from_fn(|t| load(&problem.q, t)),
                gates: core::array::from_fn(|t| {
                    problem.gate.fetch_if(has(t), [start + t as u32, head, column])
                }),
                a_log: problem.a_log.fetch_if(true, [head]),
                bias: problem.dt_bias.fetch_if(true, [head, column]),
                beta: problem.beta.fetch_if(seat() < len, [start + seat(), head]),
            }
        }
    }
}

/// Where the tokens go in a ring, and which of their parts this thread writes there.
pub(super) struct Appended<'a> {
    pub ring: &'a Ring,
    pub first_entry: u32,
    pub column: u32,
    pub has_key: bool,
    pub has_gate: bool,
}

impl Smem<Staged> {
    /// Stages and appends `len` tokens. The whole block calls this, and then passes a barrier.
    ///
    /// # Safety
    /// The ring must have room for them, and that column.
    #[inline(always)]
    pub(super) unsafe fn stage(self, problem: &Problem, own: &Column, len: u32, to: Appended) {
        let (alpha, mut decay, mut earlier) = (scalar::exp(own.a_log.get()), 1.0, [0.0; TOKENS]);
        unrolled::<TOKENS>(|t| {
            if t as u32 >= len {
                return;
            }
            let [k, q] = [own.keys[t], own.queries[t]].map(|bits| unpack(problem.k.dtype, bits)[0]);
            let (g, entry) = (
                problem.log_decay(alpha, own.gates[t].get() + own.bias.get()),
                to.first_entry + t as u32,
            );
            // SAFETY: the ring has the entry and the column.
            unsafe {
                if to.has_key {
                    memory::store(to.ring.b(entry, to.column), own.keys[t] as u16);
                }
                if to.has_gate {
                    memory::store(to.ring.log_decay(entry, to.column), g);
                }
            }
            let own_decay = scalar::exp(g);
            decay *= own_decay;
            earlier = core::array::from_fn(|s| if s == t { k } else { earlier[s] * own_decay });
            unrolled::<2>(|i| {
                self.vectors()
                    .at((2 * t + i) as u32)
                    .at(thread::index())
                    .store(math::round_tf32([k, q][i] * decay))
            });

            let products = core::array::from_fn(|i| {
                if i % TOKENS <= t { [k, q][i / TOKENS] * earlier[i % TOKENS] } else { 0.0 }
            });
            let (score, squares) =
                (reduce::eight_sums(products, thread::WARP), reduce::warp_sum(q * q));
            let (index, sum) =
                if thread::lane() == 1 { (2 * PASS_TOKENS, squares) } else { (quad(), score) };
            if seat() == 0 || thread::lane() == 1 {
                self.scores().at(t as u32).at(index).at(thread::index() / thread::WARP).store(sum);
            }
        });
    }

    /// What the lane needs for token `seat`, given its raw β.
    #[inline(always)]
    pub(super) fn weights(self, problem: &Problem, beta: f32) -> Weights {
        let [own, squares] = [quad(), 2 * PASS_TOKENS].map(|index| {
            let [a, b, c, d] = self.scores().at(seat()).at(index).load();
            (a + b) + (c + d)
        });
        let score = |index: u32| warp::shuffle_f32(own, 4 * index + seat());
        let scores = core::array::from_fn(|s| [score(s as u32), score(PASS_TOKENS + s as u32)]);
        Weights::new(problem, scores, [score(seat()), squares], beta)
    }

    /// For each of the lane's two rows of a slab, its product with token `seat`'s two vectors.
    #[inline(always)]
    pub(super) fn read(self, slab: &Slab<RUNS>) -> [[f32; 2]; 2] {
        // Two sums, to halve the chain.
        let mut sums = [[0.0; 4]; 2];
        unrolled::<TILES>(|tile| {
            let [a, b, c, d] = tile_of(slab, tile).map(f32::to_bits);
            let vector =
                self.vectors().at(quad()).at(8 * tile as u32 + 2 * seat()).offset(0).load();
            sums[tile % 2] = warp::mma_m16n8k8_tf32(sums[tile % 2], [a, c, b, d], vector);
        });
        [0, 2].map(|row| [row, row + 1].map(|i| sums[0][i] + sums[1][i]))
    }
}

/// What relates one token to those before it.
pub(super) struct Weights {
    /// For each of those, the scores of its key and of its query.
    scores: [[f32; 2]; TOKENS],
    of_key: f32,
    of_correction: f32,
    of_query: f32,
}

impl Weights {
    /// Given the sums of the squares of the token's key and of its query, and its raw β.
    #[inline(always)]
    pub fn new(
        problem: &Problem,
        scores: [[f32; 2]; TOKENS],
        squares: [f32; 2],
        beta: f32,
    ) -> Self {
        let [of_key, of_query] = squares.map(inverse_length);
        let of_correction = problem.beta_scale * scalar::sigmoid(beta) * of_key;
        Self { scores, of_key, of_correction, of_query: of_query * problem.scale }
    }

    /// The x and the outputs of token `seat` of `len`, in the lane's two rows.
    #[inline(always)]
    pub fn solve(&self, mut reads: [[f32; 2]; 2], v: [f32; 2], len: u32) -> [[f32; 2]; 2] {
        let own_x = |reads: &[[f32; 2]; 2]| {
            [0, 1].map(|row| self.of_correction * math::fma(reads[row][0], -self.of_key, v[row]))
        };
        unrolled::<TOKENS>(|s| {
            if (s as u32) < len {
                let x = own_x(&reads).map(|x| warp::shuffle_f32(x, 4 * quad() + s as u32));
                // By selection, since a later token may be NaN.
                let counts = [seat() > s as u32, seat() >= s as u32];
                reads = [0, 1].map(|row| {
                    [0, 1].map(|i| {
                        if counts[i] {
                            math::fma(self.scores[s][i], x[row], reads[row][i])
                        } else {
                            reads[row][i]
                        }
                    })
                });
            }
        });
        [own_x(&reads), reads.map(|[_, of_query]| of_query * self.of_query)]
    }
}
