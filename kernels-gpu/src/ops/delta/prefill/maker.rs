//! What a chunk's keys, queries and gates make of its stage: all that needs no state.
//!
//! GDN's decays and lengths are scales on the results of products, so its keys and queries are used as they came.
//! KDA's decays are inside the sums, as `exp(G[t])` on one side and `exp(-G[s])` on the other.

use core::f32::consts::LOG2_E;

use super::{Layout, STEPS, Stage};
use crate::isa::element::{Bf16, F16, Half};
use crate::isa::target::{self, Target};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, sync, warp};
use crate::ops::delta::{DIM, Problem, inverse_length};
use crate::recurrence::conveyor::Place;
use crate::tile::fragment::{Fragment, quad, seat};
use crate::tile::global::Fetched;
use crate::tile::matrix::Matrix;
use crate::tile::square::{self, Square, by_column, column, diagonal, from_fn, row, running_sums};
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

impl<const STAGES: usize> Smem<Layout<STAGES>> {
    #[inline(always)]
    pub(super) fn make_chunks<E: Half, const IS_KDA: bool>(
        self,
        problem: &Problem,
        among: [u32; 2],
    ) {
        self.conveyor().make_each(among, |turn, Place { start, len, first_row, .. }| {
            let (stage, head) = (self.stage(turn), first_row / DIM);
            // SAFETY: only the place's tokens are read, which the schedule checked.
            let (betas, gates) = unsafe {
                (
                    [0, 2].map(|i| problem.beta.fetch_if(row(i) < len, [start + row(i), head])),
                    [0, 2].map(|i| {
                        problem.gate.fetch_if(!IS_KDA && row(i) < len, [start + row(i), head, 0])
                    }),
                )
            };
            if IS_KDA {
                stage.make_for_kda::<E>(problem, len, betas)
            } else {
                stage.make_for_gdn::<E>(problem, len, betas, gates)
            }
            if warp::uniform(stage.notes.drops_values().load()) != 0 {
                unrolled::<STEPS>(|step| stage.tiles.values().store(step as u32, [0; 4]));
            }
            if target::has(Target::Sm90a) {
                sync::fence_async_proxy();
            }
        });
    }
}

/// β for the lane's two tokens. One that the chunk lacks has a key and a value of zero, so any will do.
#[inline(always)]
fn activate(problem: &Problem, betas: [Fetched; 2]) -> [f32; 2] {
    betas.map(|beta| problem.beta_scale * scalar::sigmoid(beta.get()))
}

/// The factor in `1..2` that each token's row of R takes from its row of W and its column of M: the significand of its key's
/// inverse length. The last row of W is then that key's own bits. Under a repeated key it is most of W, and no later token
/// would correct what rounding added to it.
#[inline(always)]
fn significand(of_key: f32) -> f32 {
    const ONE: u32 = 1f32.to_bits();
    f32::from_bits(of_key.to_bits() & (f32::MIN_POSITIVE.to_bits() - 1) | ONE)
}

/// From f16, in place.
#[inline(always)]
fn round_to_bf16(matrix: Matrix) {
    let steps: [Fragment; STEPS] = core::array::from_fn(|step| matrix.left(step as u32));
    unrolled::<STEPS>(|step| {
        matrix.store(step as u32, square::round::<Bf16>(square::widen::<F16>(steps[step])))
    });
}

impl Stage {
    /// `K Kᵀ` and `Q Kᵀ` as they came, and the inverse lengths of the keys and of the queries.
    #[inline(always)]
    fn raw_scores<E: Half>(self) -> ([Square; 2], [[f32; 2]; 2]) {
        let (mut sums, keys, queries) = ([[0.0; 8]; 3], self.tiles.keys(), self.tiles.queries());
        unrolled::<STEPS>(|step| {
            let [[k, q], [right_k, right_q]] = [
                [keys, queries].map(|all| all.left(step as u32)),
                [keys, queries].map(|all| all.right(step as u32)),
            ];
            sums = [
                square::add::<E>(sums[0], k, right_k),
                square::add::<E>(sums[1], q, right_k),
                square::add::<E>(sums[2], q, right_q),
            ];
        });
        ([sums[0], sums[1]], [0, 2].map(|i| diagonal(sums[i]).map(inverse_length)))
    }

    #[inline(always)]
    fn make_for_gdn<E: Half>(
        self,
        problem: &Problem,
        len: u32,
        betas: [Fetched; 2],
        gates: [Fetched; 2],
    ) {
        let (alpha, bias) =
            (self.notes.alpha().load(), self.notes.biases().offset::<f32>(0).load());
        let ([of_keys, of_queries], [of_key, of_query]) = self.raw_scores::<E>();
        if E::IS_F16 {
            round_to_bf16(self.tiles.keys());
            round_to_bf16(self.tiles.queries());
            warp::sync();
        }
        let betas = activate(problem, betas);
        let sums = running_sums([0, 1].map(|i| {
            let g =
                math::max_nan(LOG2_E * problem.log_decay(alpha, gates[i].get() + bias), GDN_FLOOR);
            if row(2 * i) < len { g } else { 0.0 }
        }));
        let total = warp::shuffle_f32(sums[1], WARP - 1);
        self.store_scales([0, 1].map(|i| {
            let decay = math::exp2(sums[i]);
            [
                -of_key[i] * decay,
                of_query[i] * problem.scale * decay,
                betas[i] * significand(of_key[i]),
            ]
        }));
        self.notes.decays().offset(0).store(math::exp2(total));

        let (earlier_sums, of_earlier) = (by_column(sums), by_column(of_key));
        let factors = from_fn(|i| math::exp2(sums[i / 2 % 2] - earlier_sums[i]) * of_earlier[i]);
        let inverse = self.invert_and_mix(
            from_fn(|i| of_keys[i] * factors[i] * (betas[i / 2 % 2] * of_key[i / 2 % 2])),
            from_fn(|i| of_queries[i] * factors[i] * of_query[i / 2 % 2]),
            of_key,
            problem.scale,
        );
        let to_end = by_column([0, 1].map(|i| of_key[i] * math::exp2(total - sums[i])));
        let weights =
            [0, 2, 4, 6].map(|i| Bf16::with_residue([i, i + 1].map(|i| inverse[i] * to_end[i])));
        let [rounded, residue] = [0, 1].map(|part| weights.map(|pair| pair[part]));
        self.store_updates(self.tiles.keys(), |keys| {
            square::add::<Bf16>(square::add::<Bf16>([0.0; 8], residue, keys), rounded, keys)
        });
    }

    #[inline(always)]
    fn make_for_kda<E: Half>(self, problem: &Problem, len: u32, betas: [Fetched; 2]) {
        let alpha = self.notes.alpha().load();
        let ([_, of_queries], lengths @ [of_key, of_query]) = self.raw_scores::<E>();
        // Under a steep decay an output is little but this term, so it takes no rounded factor.
        let own_scores = diagonal(of_queries);
        let own_scores = [0, 1].map(|t| own_scores[t] * of_key[t] * of_query[t]);

        let summing = square::round::<F16>(from_fn(|i| {
            if column(i) <= row(i) && column(i) < len { GATE_UNIT } else { 0.0 }
        }));
        let (mut all_scores, mut probes, mut step) = ([[0.0; 8]; 2], [0.0; 2], 0);
        let steps = warp::opaque(STEPS as u32);
        while step < steps {
            let (gates, biases) =
                (self.tiles.updates().left(step), self.notes.biases().at(step).at(seat()).load());
            let g = log_decays(
                problem,
                alpha,
                from_fn(|i| square::widen::<E>(gates)[i] + biases[i / 4 * 2 + i % 2]),
            );
            // The floor hides a NaN, which would spoil earlier tokens' sums.
            unrolled::<8>(|i| probes[i / 2 % 2] += g[i]);
            let g = square::round::<F16>(from_fn(|i| g[i].max(KDA_FLOOR / GATE_UNIT)));
            let sums = square::add::<F16>([SHIFT as f32; 8], summing, square::transposed(g));
            self.decay_step::<E>(step, sums, lengths, &mut all_scores);
            step += 1;
        }
        let betas = activate(problem, betas);
        self.store_scales([0, 1].map(|i| {
            let beta = if reduce::group_sum(probes[i], 4).is_nan() { f32::NAN } else { betas[i] };
            [-1.0, problem.scale, beta * significand(of_key[i])]
        }));

        let [of_keys, of_queries] = all_scores;
        let inverse = square::round::<F16>(self.invert_and_mix(
            from_fn(|i| of_keys[i] * betas[i / 2 % 2]),
            from_fn(|i| if column(i) == row(i) { own_scores[i / 2 % 2] } else { of_queries[i] }),
            of_key,
            problem.scale,
        ));
        warp::sync();
        self.store_updates(self.tiles.updates(), |to_end| {
            square::add::<F16>([0.0; 8], inverse, to_end)
        });
    }

    /// Normalises and decays a step's keys and queries in place, given `SHIFT + G` and their inverse lengths. It adds
    /// to their scores, and leaves `K̂ ⊙ exp(Λ - G)` in f16 where W will be.
    #[inline(always)]
    fn decay_step<E: Half>(
        self,
        step: u32,
        sums: Square,
        lengths: [[f32; 2]; 2],
        scores: &mut [Square; 2],
    ) {
        const UNSHIFT: u32 = ((127 - SHIFT) << 7) * 0x1_0001;
        const NEGATIVE_ZEROS: u32 = 0x8000_8000;
        let readers = [self.tiles.keys(), self.tiles.queries()];
        let unit = [0, 1].map(|which| {
            let raw = square::widen::<E>(readers[which].left(step));
            from_fn(|i| raw[i] * lengths[which][i / 2 % 2])
        });
        let decays = from_fn(|i| math::exp2(sums[i]));
        let earlier = from_fn(|i| unit[0][i] * math::exp2(-sums[i]));
        let later = unit.map(|unit| square::round::<Bf16>(from_fn(|i| unit[i] * decays[i])));
        *scores = [0, 1]
            .map(|i| square::add::<Bf16>(scores[i], later[i], square::round::<Bf16>(earlier)));
        unrolled::<2>(|which| {
            readers[which].store(
                step,
                later[which].map(|pair| math::fma_bf16x2(pair, UNSHIFT, NEGATIVE_ZEROS)),
            );
        });

        let totals = [2, 3, 6, 7].map(|i| warp::shuffle_f32(decays[i], WARP - 4 + seat()));
        let to_end = from_fn(|i| earlier[i] * totals[i / 4 * 2 + i % 2]);
        self.tiles.updates().store(step, square::round::<F16>(to_end));
        if quad() == 0 {
            let totals = totals.map(|total| total * math::unpack_bf16(UNSHIFT)[0]);
            self.notes.decays().at(step).at(seat()).store(totals);
        }
    }

    /// Stores M and gives Nᵀ, from `diag(β) ⟨k̂, k̂⟩` and `⟨q̂, k̂⟩ / scale`. Those may hold anything above the diagonal.
    /// Both results are divided by each token's [`significand`].
    #[inline(always)]
    fn invert_and_mix(
        self,
        of_keys: Square,
        of_queries: Square,
        of_key: [f32; 2],
        scale: f32,
    ) -> Square {
        let inverse = square::transposed_inverse(of_keys);
        let causal =
            square::round::<F16>(from_fn(
                |i| if column(i) <= row(i) { of_queries[i] } else { 0.0 },
            ));
        let mix = square::add::<F16>([0.0; 8], causal, square::round::<F16>(inverse));
        let by_row = of_key.map(|own| math::reciprocal(significand(own)));
        let scales = by_column(by_row.map(|own| own * scale));
        let [a, b, c, d] = square::round::<Bf16>(from_fn(|i| mix[i] * scales[i]));
        self.notes.mix().at(thread::lane()).store([a, c, b, d]);
        from_fn(|i| inverse[i] * by_row[i / 2 % 2])
    }

    /// Stores W, each step of which `multiply` makes from the transpose of that of `keys`.
    #[inline(always)]
    fn store_updates(self, keys: Matrix, multiply: impl Fn(Fragment) -> Square) {
        let keys: [Fragment; STEPS] = core::array::from_fn(|step| keys.transposed(step as u32));
        unrolled::<STEPS>(|step| {
            self.tiles.updates().store(step as u32, square::round::<Bf16>(multiply(keys[step])))
        });
    }

    /// Those of the lane's two tokens. Three lanes of a quad take one kind each.
    #[inline(always)]
    fn store_scales(self, scales: [[f32; 3]; 2]) {
        let kind = seat().min(2);
        let to = self.notes.scales().at(kind).at(quad() / 2);
        unrolled::<2>(|i| {
            let [first, second, third] = scales[i];
            let own = if kind == 0 {
                first
            } else if kind == 1 {
                second
            } else {
                third
            };
            to.at(2 * i as u32 + quad() % 2).store(own);
        });
    }
}

/// [`Problem::log_decay`] to base 2, in [`GATE_UNIT`]s, with one branch for all.
#[inline(always)]
fn log_decays(problem: &Problem, alpha: f32, x: Square) -> Square {
    if problem.lower_bound < 0.0 {
        let (rate, bound) = (-LOG2_E * alpha, LOG2_E / GATE_UNIT * problem.lower_bound);
        from_fn(|i| bound * math::reciprocal(1.0 + math::exp2(rate * x[i])))
    } else {
        from_fn(|i| -LOG2_E / GATE_UNIT * alpha * scalar::softplus(x[i]))
    }
}
