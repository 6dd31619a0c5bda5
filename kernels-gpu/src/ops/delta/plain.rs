//! The plain step in f32, in [`sweeps`](crate::recurrence::sweeps) of one row each.

use super::{DIM, Problem, Step, inverse_length};
use crate::abi::Array;
use crate::isa::{math, memory, thread, warp};
use crate::recurrence::step::Work;
use crate::recurrence::sweeps::{self, Part, SWEEPS};
use crate::tile::global::{Fetched, widen_four};
use crate::tile::{reduce, scalar, unrolled};

/// A lane has `GATES` gates: 1 for GDN, and 4 for KDA. It needs q and k aligned to four elements.
pub(crate) struct Rule<const GATES: usize>;

#[derive(Clone, Copy)]
pub(crate) struct Rates<const GATES: usize> {
    a_log: Fetched,
    biases: [Fetched; GATES],
    /// The β of the lane's token.
    beta: Fetched,
}

impl<const GATES: usize> sweeps::Rule<DIM> for Rule<GATES> {
    type Problem = Problem;
    type Rates = Rates<GATES>;

    #[inline(always)]
    unsafe fn prefetch_inputs(step: &Step, row: u32, head: u32) {
        // SAFETY: the row and the head are in range.
        unsafe { step.prefetch_inputs(row, head) }
    }

    #[inline(always)]
    unsafe fn fetch_rates(step: &Step, work: Work, head: u32) -> Rates<GATES> {
        let (problem, lane) = (&step.problem, thread::lane());
        // SAFETY: the head and the columns are in range, and only the row's tokens are read.
        unsafe {
            Rates {
                a_log: problem.a_log.fetch_if(true, [head]),
                biases: core::array::from_fn(|i| {
                    problem.dt_bias.fetch_if(true, [head, 4 * lane + i as u32])
                }),
                beta: problem.beta.fetch_if(lane < work.len, [work.start + lane, head]),
            }
        }
    }

    #[inline(always)]
    unsafe fn advance(step: &Step, work: Work, part: Part<DIM>, rates: Rates<GATES>) {
        let (problem, state) = (&step.problem, part.fetch(work));
        // SAFETY: a work has a first token.
        let mut token = unsafe { Token::<GATES>::fetch(problem, work.start, part) };
        let alpha = scalar::exp(rates.a_log.get());
        let own_beta = problem.beta_scale * scalar::sigmoid(rates.beta.get());
        let (mut state, mut t) = (state(), 0);
        loop {
            let [k, q] = [token.k, token.q]
                .map(|[low, high]| widen_four(problem.k.dtype, [low, high, 0, 0]));
            let decays: [f32; GATES] = core::array::from_fn(|i| {
                scalar::exp(problem.log_decay(alpha, token.gates[i].get() + rates.biases[i].get()))
            });
            let v = token.v.get();
            if t + 1 < work.len {
                // SAFETY: the token is the row's.
                token = unsafe { Token::fetch(problem, work.start + t + 1, part) };
            }
            // SAFETY: the token is the row's.
            let slot = unsafe { step.slot_after(work, t) };
            let of_key = inverse_length(reduce::warp_sum(dot(k, k)));
            let of_query = inverse_length(reduce::warp_sum(dot(q, q)));
            let mut shares = [0.0; SWEEPS];
            unrolled::<SWEEPS>(|sweep| {
                state[sweep] = core::array::from_fn(|i| state[sweep][i] * decays[i % GATES]);
                shares[sweep] = dot(state[sweep], k);
            });
            let x = warp::shuffle_f32(own_beta, t)
                * of_key
                * math::fma(part.sum_by_row(shares), -of_key, v);
            unrolled::<SWEEPS>(|sweep| {
                let x = part.of_keeper(x, sweep);
                state[sweep] = core::array::from_fn(|i| math::fma(x, k[i], state[sweep][i]));
                shares[sweep] = dot(state[sweep], q);
            });
            // SAFETY: the slot is the token's.
            unsafe { part.store(step, work, slot, &state) };
            let out = part.sum_by_row(shares) * of_query * problem.scale;
            if part.writes_output() {
                // SAFETY: the token is the row's.
                unsafe { problem.out.set_float([work.start + t, part.head, part.own_row()], out) };
            }
            t += 1;
            if t == work.len {
                return;
            }
        }
    }
}

#[inline(always)]
fn dot(a: [f32; 4], b: [f32; 4]) -> f32 {
    math::fma(a[3], b[3], math::fma(a[2], b[2], math::fma(a[1], b[1], a[0] * b[0])))
}

/// A lane's share of one token, on its way from memory.
struct Token<const GATES: usize> {
    k: [u32; 2],
    q: [u32; 2],
    v: Fetched,
    gates: [Fetched; GATES],
}

impl<const GATES: usize> Token<GATES> {
    /// # Safety
    /// The token must be in range.
    #[inline(always)]
    unsafe fn fetch(problem: &Problem, token: u32, part: Part<DIM>) -> Self {
        let column = 4 * thread::lane();
        // SAFETY: the token, the part and the columns are in range, and q and k aligned.
        unsafe {
            let four = |array: &Array<3>| {
                memory::load(array.at([token, part.group, 0]) + u64::from(2 * column))
            };
            Self {
                k: four(&problem.k),
                q: four(&problem.q),
                v: problem.v.fetch_if(true, [token, part.head, part.own_row()]),
                gates: core::array::from_fn(|i| {
                    problem.gate.fetch_if(true, [token, part.head, column + i as u32])
                }),
            }
        }
    }
}
