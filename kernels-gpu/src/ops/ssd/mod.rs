//! The Mamba2 recurrence over packed sequences. For each sequence, head and token `t`:
//!
//! ```text
//! δ = clamp(softplus(dt + dt_bias))
//! S = exp(A δ) S + δ x Bᵀ                  (headdim x dstate)
//! y = (S C + D x) silu(z)
//! ```
//!
//! [`hopper`] and [`mma`] are tuned for the common shapes, and [`general`] takes any. All get their work from
//! [`schedule`](crate::recurrence::schedule), which reads and checks the batch's layout on the device.
//! [`decode`] is the same recurrence for a few tokens.

pub mod decode;
pub mod general;
pub mod hopper;
pub mod mma;

use crate::abi::{Array, Pool};
use crate::isa::math;
use crate::recurrence::Sizes;
use crate::recurrence::schedule::Packing;
use crate::recurrence::step::OverSlots;
use crate::tile::scalar;

/// A token that decays the state by more than `2^-64` has wiped it all the same. Stopping there
/// keeps the running sum small enough for f32 to tell its neighbours apart.
const LOG_DECAY_FLOOR: f32 = -64.0;

/// One call's arguments. A kernel may assume that every array has the shape given here.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// `[tokens, heads, headdim]`.
    pub x: Array<3>,
    /// `[tokens, heads, headdim]`, optional.
    pub z: Array<3>,
    /// `[tokens, heads, headdim]`, written.
    pub out: Array<3>,
    /// `[tokens, groups, dstate]`.
    pub b: Array<3>,
    /// `[tokens, groups, dstate]`.
    pub c: Array<3>,
    /// `[tokens, heads]`.
    pub dt: Array<2>,
    /// `[heads]`.
    pub a: Array<1>,
    /// `[heads]`, optional.
    pub dt_bias: Array<1>,
    /// `[heads, headdim]`, optional.
    pub d: Array<2>,
    /// The rows.
    pub packing: Packing,
    /// States of `[heads, headdim, dstate]`, read and written.
    pub pool: Pool,
    /// The extents named above.
    pub sizes: Sizes,
    /// Bounds on the step size.
    pub dt_limit: [f32; 2],
    /// Whether the step size goes through softplus.
    pub softplus: bool,
}

impl OverSlots for Problem {
    #[inline(always)]
    fn packing(&self) -> &Packing {
        &self.packing
    }

    #[inline(always)]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline(always)]
    fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    #[inline(always)]
    fn out(&self) -> &Array<3> {
        &self.out
    }
}

impl Problem {
    /// δ, given `dt + dt_bias`.
    #[inline(always)]
    fn step_size(&self, biased: f32) -> f32 {
        let step = if self.softplus { scalar::softplus(biased) } else { biased };
        math::min_nan(math::max_nan(step, self.dt_limit[0]), self.dt_limit[1])
    }

    /// Asks L2 for a head's A, bias and D.
    ///
    /// # Safety
    /// The problem must be as its fields say, and the head in range.
    #[inline(always)]
    unsafe fn prefetch_head(&self, head: u32) {
        // SAFETY: the head is in range.
        unsafe {
            self.a.prefetch([head]);
            self.dt_bias.prefetch([head]);
            self.d.prefetch([head, 0]);
        }
    }
}
