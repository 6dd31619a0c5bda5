//! The plain step, in [`sweeps`](crate::recurrence::sweeps).

use super::{Rates, Step, Work};
use crate::abi::Array;
use crate::isa::{math, memory, thread, warp};
use crate::ops::ssd::Problem;
use crate::recurrence::sweeps::{self, Part, SWEEP, SWEEPS};
use crate::tile::global::{Fetched, widen_four};
use crate::tile::{scalar, unrolled};

/// It needs B and C aligned to four elements.
pub(crate) struct Rule;

impl<const DSTATE: u32> sweeps::Rule<DSTATE> for Rule {
    type Problem = Problem;
    type Rates = Rates;

    #[inline(always)]
    unsafe fn prefetch_inputs(step: &Step, row: u32, head: u32) {
        // SAFETY: the row and the head are in range.
        unsafe { step.prefetch_inputs(row, head, 0) }
    }

    #[inline(always)]
    unsafe fn fetch_rates(step: &Step, work: Work, head: u32) -> Rates {
        // SAFETY: the work is the step's, and the head in range.
        unsafe { step.fetch_rates(work, head) }
    }

    #[inline(always)]
    unsafe fn advance(step: &Step, work: Work, part: Part<DSTATE>, rates: Rates) {
        let (problem, Part { head, group, .. }, own_row) = (&step.problem, part, part.own_row());
        let state = part.fetch(work);
        // SAFETY: the head and the row are in range.
        let d = unsafe { problem.d.fetch_if(true, [head, own_row]) };
        // SAFETY: a work has a first token.
        let mut token = unsafe { Token::fetch::<DSTATE>(step, work.start, [head, own_row], group) };
        let (a, own_step) = rates.get(step, work);
        let (mut state, mut t) = (state(), 0);
        loop {
            let widen = |halves: [[u32; 2]; 2]| {
                halves.map(|[low, high]| widen_four(problem.x.dtype, [low, high, 0, 0]))
            };
            let (b, c, x, z) = (widen(token.b), widen(token.c), token.x.get(), token.z.get());
            let size = warp::shuffle_f32(own_step, t);
            let (decay, mut shares) = (scalar::exp(a * size), [0.0; SWEEPS]);
            unrolled::<SWEEPS>(|sweep| {
                let input = part.of_keeper(size * x, sweep);
                let half = usize::from(DSTATE > SWEEP && sweep % 2 == 1);
                for i in 0..4 {
                    state[sweep][i] = math::fma(state[sweep][i], decay, input * b[half][i]);
                    shares[sweep] = math::fma(state[sweep][i], c[half][i], shares[sweep]);
                }
            });
            // SAFETY: the token is the row's.
            unsafe { part.store(step, work, step.slot_after(work, t), &state) };
            let y = math::fma(d.get(), x, part.sum_by_row(shares));
            if part.writes_output() {
                let gate = if problem.z.is_present() { scalar::silu(z) } else { 1.0 };
                // SAFETY: the token is the row's.
                unsafe { problem.out.set_float([work.start + t, head, own_row], y * gate) };
            }
            t += 1;
            if t == work.len {
                return;
            }
            // SAFETY: so is the next one.
            token = unsafe { Token::fetch::<DSTATE>(step, work.start + t, [head, own_row], group) };
        }
    }
}

/// A lane's share of one token, on its way from memory. B and C have a second half if a row does.
struct Token {
    x: Fetched,
    z: Fetched,
    b: [[u32; 2]; 2],
    c: [[u32; 2]; 2],
}

impl Token {
    /// # Safety
    /// Every index must be in range.
    #[inline(always)]
    unsafe fn fetch<const DSTATE: u32>(
        step: &Step,
        token: u32,
        [head, row]: [u32; 2],
        group: u32,
    ) -> Self {
        let (problem, column) = (&step.problem, 4 * thread::lane() % DSTATE);
        // SAFETY: the token, the head, the row and the group are in range, and B and C aligned.
        unsafe {
            let halves = |array: &Array<3>| {
                let first = array.at([token, group, 0]) + u64::from(2 * column);
                [memory::load(first), memory::load_if(DSTATE > SWEEP, first + u64::from(2 * SWEEP))]
            };
            Self {
                b: halves(&problem.b),
                c: halves(&problem.c),
                x: problem.x.fetch_if(true, [token, head, row]),
                z: problem.z.fetch_if(true, [token, head, row]),
            }
        }
    }
}
