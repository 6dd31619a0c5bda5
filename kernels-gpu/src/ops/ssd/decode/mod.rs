//! The recurrence in each form of a [`step`].
//!
//! Warps work alone, with no barrier. `plain` and [`replay`] are tuned, and [`general`] takes any
//! shape.

pub mod general;
mod outputs;
pub(crate) mod plain;
pub mod replay;

use super::Problem;
use crate::isa::thread;
use crate::recurrence::MAX_TOKENS;
use crate::recurrence::ring::finite_rate;
use crate::recurrence::step::{self, Form, Work};
use crate::tile::global::Fetched;

/// Tokens that one launch of the tuned replay takes. A second *pass* takes a longer row's others,
/// with the first's as history.
pub const PASS_TOKENS: u32 = 8;
const _: () = assert!(MAX_TOKENS <= 2 * PASS_TOKENS);

/// One step's arguments.
pub type Step = step::Step<Problem>;

impl Step {
    /// Asks L2 for what a head reads of a row's tokens, from `column`, if the rows are equally long.
    /// A whole warp calls this.
    ///
    /// # Safety
    /// The step must be as its fields say, with the row, head and column in range.
    #[inline(always)]
    unsafe fn prefetch_inputs(&self, row: u32, head: u32, column: u32) {
        let Problem { packing, sizes, .. } = &self.problem;
        let (t, line) =
            (self.first_token + thread::lane() % PASS_TOKENS, thread::lane() / PASS_TOKENS);
        let token = row * packing.max_tokens + t;
        // SAFETY: the head is in range.
        unsafe { self.problem.prefetch_head(head) };
        if t < packing.max_tokens && !packing.cu_seqlens.is_present() && 64 * line < sizes.dstate {
            let group = head / sizes.heads_per_group;
            // SAFETY: equally long rows have this token, and the head, the group and the line are
            // in range.
            unsafe {
                self.problem.dt.prefetch([token, head]);
                self.problem.x.prefetch([token, head, column]);
                self.problem.z.prefetch([token, head, column]);
                self.problem.b.prefetch([token, group, 64 * line]);
                self.problem.c.prefetch([token, group, 64 * line]);
            }
        }
    }

    /// # Safety
    /// `work` must be this step's, and `head` in range.
    #[inline(always)]
    unsafe fn fetch_rates(&self, work: Work, head: u32) -> Rates {
        let (problem, lane) = (&self.problem, thread::lane());
        // SAFETY: the head is in range, and only the row's tokens are read.
        unsafe {
            Rates {
                dt: problem.dt.fetch_if(lane < work.len, [work.start + lane, head]),
                bias: problem.dt_bias.fetch_if(true, [head]),
                a: problem.a.fetch_if(true, [head]),
            }
        }
    }
}

/// A head's A and a row's `dt`, on their way from memory.
#[derive(Clone, Copy)]
pub(crate) struct Rates {
    dt: Fetched,
    bias: Fetched,
    a: Fetched,
}

impl Rates {
    /// A, and in each lane the δ of that token of the row, or 0 past its end.
    #[inline(always)]
    fn get(self, step: &Step, work: Work) -> (f32, f32) {
        let size = step.problem.step_size(self.dt.get() + self.bias.get());
        (finite_rate(self.a.get()), if thread::lane() < work.len { size } else { 0.0 })
    }
}
