//! What a chunk's keys, queries and gates make of its stage: all that needs no state.
//!
//! GDN's decays and lengths are scales on the results of products, so its keys and queries are used as they came.
//! KDA's decays are inside the sums, as `exp(G[t])` on one side and `exp(-G[s])` on the other.

use core::f32::consts::LOG2_E;
use core::mem::replace;

use super::square::{self, Square, by_column, column, diagonal, from_fn, row};
use super::{ByLane, STEPS, Scales, Stage};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, warp};
use crate::ops::delta::{Problem, RUNS, inverse_length};
use crate::recurrence::lanes::{quad, seat};
use crate::tile::fragment::Fragment;
use crate::tile::{Smem, reduce, scalar, unrolled};

/// A token that decays the state by more than `2^-64` has wiped it all the same. Stopping there keeps the
/// running sum small enough for f32 to tell its neighbours apart.
const GDN_FLOOR: f32 = -64.0;
/// KDA's stops sooner, so that with [`SHIFT`] a whole chunk's decay and its reciprocal are in bf16's range. What that
/// lets through is a fortieth of one rounding to bf16.
const KDA_FLOOR: f32 = -14.5;
const SHIFT: u32 = 116;
/// KDA's gates are summed in f16, as multiples of this so that the small ones are not subnormal.
const GATE_UNIT: f32 = 1.0 / 1024.0;

/// 16 tokens by 128 columns of bf16.
pub type Rows = [Fragment; STEPS];

/// A chunk's inputs but for its gates. Pairs are for the lane's two tokens.
pub struct Inputs {
    pub keys: Rows,
    pub queries: Rows,
    pub betas: [f32; 2],
    pub alpha: f32,
    pub len: u32,
}

/// `a bᵀ`.
#[inline(always)]
fn scores(a: &Rows, b: &Rows) -> Square {
    let mut sums = [0.0; 8];
    unrolled::<STEPS>(|step| sums = square::add_bf16(sums, a[step], b[step]));
    sums
}

#[inline(always)]
fn load_rows(staged: Smem<[ByLane; STEPS]>) -> Rows {
    core::array::from_fn(|step| staged.at(step as u32).at(thread::lane()).load())
}

/// Each token's sum with those before it.
#[inline(always)]
fn running_sums(mut values: [f32; 2]) -> [f32; 2] {
    unrolled::<3>(|level| {
        let earlier =
            values.map(|value| warp::shuffle_f32(value, thread::lane().wrapping_sub(4 << level)));
        values =
            [0, 1].map(|i| if quad() >= 1 << level { values[i] + earlier[i] } else { values[i] });
    });
    [values[0], values[1] + warp::shuffle_f32(values[0], WARP - 1)]
}

impl<const SLABS: usize> Smem<Stage<SLABS>> {
    /// `gates` have their bias added.
    #[inline(always)]
    pub(super) fn fill_for_gdn(self, problem: &Problem, inputs: Inputs, gates: [f32; 2]) {
        let Inputs { keys, queries, betas, alpha, len } = inputs;
        unrolled::<STEPS>(|step| self.store_readers(step as u32, keys[step], queries[step]));
        let (of_keys, of_queries) = (scores(&keys, &keys), scores(&queries, &keys));
        let of_key = diagonal(of_keys).map(inverse_length);
        let of_query = diagonal(scores(&queries, &queries)).map(inverse_length);
        let sums = running_sums([0, 1].map(|i| {
            let g = math::max_nan(LOG2_E * problem.log_decay(alpha, gates[i]), GDN_FLOOR);
            if row(2 * i) < len { g } else { 0.0 }
        }));
        let total = warp::shuffle_f32(sums[1], WARP - 1);
        self.store_scales([0, 1].map(|i| {
            let decay = math::exp2(sums[i]);
            Scales {
                of_key: -of_key[i] * decay,
                of_query: of_query[i] * problem.scale * decay,
                beta: betas[i],
                decay: math::exp2(total),
            }
        }));

        let (earlier_sums, of_earlier) = (by_column(sums), by_column(of_key));
        let factors = from_fn(|i| math::exp2(sums[i / 2 % 2] - earlier_sums[i]) * of_earlier[i]);
        let inverse = self.invert_and_mix(
            from_fn(|i| of_keys[i] * factors[i] * (betas[i / 2 % 2] * of_key[i / 2 % 2])),
            from_fn(|i| of_queries[i] * factors[i] * of_query[i / 2 % 2]),
            problem.scale,
        );
        let to_end = by_column([0, 1].map(|i| of_key[i] * math::exp2(total - sums[i])));
        let weights = [0, 2, 4, 6]
            .map(|i| scalar::bf16_with_residue([i, i + 1].map(|i| inverse[i] * to_end[i])));
        let [rounded, residue] = [0, 1].map(|part| weights.map(|pair| pair[part]));
        let keys = load_rows(self.keys());
        unrolled::<STEPS>(|step| {
            let keys = square::transposed(keys[step]);
            self.store_update(
                step,
                square::add_bf16(square::add_bf16([0.0; 8], keys, residue), keys, rounded),
            );
        });
    }

    /// `load_gates` gives the two steps of a run, and `biases` are by column, in fours.
    #[inline(always)]
    pub(super) fn fill_for_kda(
        self,
        problem: &Problem,
        Inputs { keys, queries, betas, alpha, len }: Inputs,
        load_gates: impl Fn(u32) -> [Fragment; 2],
        biases: Smem<[[f32; 4]; WARP as usize]>,
    ) {
        let mut next_gates = load_gates(0);
        // Registers are short, so operands wait in the stage.
        unrolled::<STEPS>(|step| self.store_readers(step as u32, keys[step], queries[step]));
        let lengths @ [of_key, of_query] =
            [&keys, &queries].map(|rows| diagonal(scores(rows, rows)).map(inverse_length));
        // Under a steep decay an output is little but this term, so it takes no rounded factor.
        let own_scores = diagonal(scores(&queries, &keys));
        let own_scores = [0, 1].map(|t| own_scores[t] * of_key[t] * of_query[t]);

        let summing = square::to_f16(from_fn(|i| {
            if column(i) <= row(i) && column(i) < len { GATE_UNIT } else { 0.0 }
        }));
        let (mut all_scores, mut probes, mut run) = ([[0.0; 8]; 2], [0.0; 2], 0);
        while run < warp::opaque(RUNS as u32) {
            let gates = replace(&mut next_gates, load_gates((run + 1).min(RUNS as u32 - 1)));
            let biased = [0, 1].map(|half| {
                let biases = biases.at(8 * run + 2 * seat() + half as u32).load();
                from_fn(|i| square::from_bf16(gates[half])[i] + biases[i / 4 * 2 + i % 2])
            });
            let g = log_decays(problem, alpha, biased);
            unrolled::<2>(|half| {
                // The floor hides a NaN, which would spoil earlier tokens' sums.
                unrolled::<8>(|i| probes[i / 2 % 2] += g[half][i]);
                let g = square::to_f16(from_fn(|i| g[half][i].max(KDA_FLOOR / GATE_UNIT)));
                let sums = square::add_f16([SHIFT as f32; 8], summing, square::transposed(g));
                self.decay_step(2 * run + half as u32, sums, lengths, &mut all_scores);
            });
            run += 1;
        }
        self.store_scales([0, 1].map(|i| {
            let beta = if reduce::group_sum(probes[i], 4).is_nan() { f32::NAN } else { betas[i] };
            Scales { of_key: -1.0, of_query: problem.scale, beta, decay: 0.0 }
        }));

        let [of_keys, of_queries] = all_scores;
        let inverse = square::to_f16(self.invert_and_mix(
            from_fn(|i| of_keys[i] * betas[i / 2 % 2]),
            from_fn(|i| if column(i) == row(i) { own_scores[i / 2 % 2] } else { of_queries[i] }),
            problem.scale,
        ));
        let to_end = load_rows(self.updates());
        unrolled::<STEPS>(|step| {
            let keys = square::transposed(to_end[step]);
            self.store_update(step, square::add_f16([0.0; 8], keys, inverse));
        });
    }

    /// Normalises and decays a step's keys and queries in place, given `SHIFT + G` and their inverse lengths. It adds
    /// to their scores, and leaves `K̂ ⊙ exp(Λ - G)` in f16 where W will be.
    #[inline(always)]
    fn decay_step(self, step: u32, sums: Square, lengths: [[f32; 2]; 2], scores: &mut [Square; 2]) {
        const UNSHIFT: u32 = ((127 - SHIFT) << 7) * 0x1_0001;
        const NEGATIVE_ZEROS: u32 = 0x8000_8000;
        let own = |all: Smem<[ByLane; STEPS]>| all.at(step).at(thread::lane());
        let unit = [0, 1].map(|which| {
            let raw = square::from_bf16(own([self.keys(), self.queries()][which]).load());
            from_fn(|i| raw[i] * lengths[which][i / 2 % 2])
        });
        let decays = from_fn(|i| math::exp2(sums[i]));
        let earlier = from_fn(|i| unit[0][i] * math::exp2(-sums[i]));
        let later = unit.map(|unit| square::to_bf16(from_fn(|i| unit[i] * decays[i])));
        *scores = [0, 1].map(|i| square::add_bf16(scores[i], later[i], square::to_bf16(earlier)));
        let [key, query] =
            later.map(|all| all.map(|pair| math::fma_bf16x2(pair, UNSHIFT, NEGATIVE_ZEROS)));
        self.store_readers(step, key, query);

        let totals = [2, 3, 6, 7].map(|i| warp::shuffle_f32(decays[i], WARP - 4 + seat()));
        let to_end = from_fn(|i| earlier[i] * totals[i / 4 * 2 + i % 2]);
        own(self.updates()).store(square::to_f16(to_end));
        if quad() == 0 {
            let totals = totals.map(|total| total * math::unpack_bf16(UNSHIFT)[0]);
            self.decays().at(step).at(seat()).store(totals);
        }
    }

    /// Stores M and gives Nᵀ, from `diag(β) ⟨k̂, k̂⟩` and `⟨q̂, k̂⟩ / scale`. Those may hold anything above the diagonal.
    #[inline(always)]
    fn invert_and_mix(self, of_keys: Square, of_queries: Square, scale: f32) -> Square {
        let inverse = square::transposed_inverse(of_keys);
        let causal =
            square::to_f16(from_fn(|i| if column(i) <= row(i) { of_queries[i] } else { 0.0 }));
        let mix = square::add_f16([0.0; 8], causal, square::to_f16(inverse));
        self.mix().at(thread::lane()).store(square::to_bf16(from_fn(|i| mix[i] * scale)));
        inverse
    }

    #[inline(always)]
    fn store_readers(self, step: u32, keys: Fragment, queries: Fragment) {
        self.keys().at(step).at(thread::lane()).store(keys);
        self.queries().at(step).at(thread::lane()).store(queries);
    }

    /// Stores 16 rows of Wᵀ, as the right operands of two products.
    #[inline(always)]
    fn store_update(self, step: usize, transposed: Square) {
        let [a, b, c, d] = square::to_bf16(transposed);
        self.updates().at(step as u32).at(thread::lane()).store([a, c, b, d]);
    }

    #[inline(always)]
    fn store_scales(self, scales: [Scales; 2]) {
        if seat() == 0 {
            unrolled::<2>(|i| self.scales().at(row(2 * i)).store(scales[i]));
        }
    }
}

/// [`Problem::log_decay`] to base 2, in [`GATE_UNIT`]s, with one branch for all.
#[inline(always)]
fn log_decays(problem: &Problem, alpha: f32, biased: [Square; 2]) -> [Square; 2] {
    if problem.lower_bound < 0.0 {
        let (rate, bound) = (-LOG2_E * alpha, LOG2_E / GATE_UNIT * problem.lower_bound);
        biased.map(|x| from_fn(|i| bound * math::reciprocal(1.0 + math::exp2(rate * x[i]))))
    } else {
        biased.map(|x| from_fn(|i| -LOG2_E / GATE_UNIT * alpha * scalar::softplus(x[i])))
    }
}
