//! One head's view of a ring, and the weights that fold its entries into a state:
//!
//! ```text
//! S = decay S₀ + Σ_j weight[j] x[j] B[j]ᵀ       weight[j] = δ[j] exp(A Σ_{i > j} δ[i])
//! ```
//!
//! The delta rule is the same recurrence once its correction is known. Its x is that correction over the
//! key's length, in f32 since each feeds all the later ones. B is the key as it came, and the log decays
//! take δ's place, so that its entries lose nothing.

use super::Sizes;
use crate::abi::{DType, Pages, Part, Recurrence};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, warp};
use crate::tile::scalar;

/// Entry 0 is the oldest. An entry up to a lap on is inside the ring.
#[derive(Clone, Copy)]
pub struct Ring {
    steps: u64,
    x: u64,
    b: u64,
    step_row_bytes: u32,
    x_row_bytes: u32,
    b_row_bytes: u32,
    start: u32,
    rows: u32,
    /// The type of B, and of Mamba2's x.
    pub dtype: DType,
    pub recurrence: Recurrence,
}

impl Ring {
    #[inline(always)]
    pub fn new(
        pages: &Pages,
        page: u32,
        start: u32,
        sizes: &Sizes,
        head: u32,
        (recurrence, dtype): (Recurrence, DType),
    ) -> Self {
        let (rows, group) = (pages.ring_rows, head / sizes.heads_per_group);
        let step_row_bytes = 4 * recurrence.decays(sizes.dstate);
        let (x_row_bytes, b_row_bytes) = (x_bytes(recurrence) * sizes.headdim, 2 * sizes.dstate);
        let at = |part, offset: u32| pages.at(part, page) + u64::from(offset);
        Self {
            steps: at(Part::RingSteps, head * rows * step_row_bytes),
            x: at(Part::RingX, head * rows * x_row_bytes),
            b: at(Part::RingB, group * rows * b_row_bytes),
            step_row_bytes,
            x_row_bytes,
            b_row_bytes,
            start,
            rows,
            dtype,
            recurrence,
        }
    }

    #[inline(always)]
    fn row(&self, entry: u32) -> u32 {
        let row = self.start + entry;
        if row >= self.rows { row - self.rows } else { row }
    }

    /// The address of an entry's δ.
    #[inline(always)]
    pub fn step(&self, entry: u32) -> u64 {
        self.steps + u64::from(self.step_row_bytes * self.row(entry))
    }

    /// For the delta rule, the address of an entry's log decay for one column of the state.
    #[inline(always)]
    pub fn log_decay(&self, entry: u32, column: u32) -> u64 {
        self.step(entry) + u64::from((4 * column).min(self.step_row_bytes - 4))
    }

    /// The address of one value of an entry's x.
    #[inline(always)]
    pub fn x(&self, entry: u32, column: u32) -> u64 {
        self.x + u64::from(self.row(entry) * self.x_row_bytes + x_bytes(self.recurrence) * column)
    }

    /// The address of one value of an entry's B.
    #[inline(always)]
    pub fn b(&self, entry: u32, column: u32) -> u64 {
        self.b + u64::from(self.row(entry) * self.b_row_bytes + 2 * column)
    }

    /// Starts loading the δ of each lane's entry, or 0 from `count` on. Entries past that are never
    /// read: they may hold anything.
    ///
    /// # Safety
    /// The ring must be live if `count`, which is at most a warp's worth, is not 0.
    #[inline(always)]
    pub unsafe fn fetch_steps(&self, count: u32) -> f32 {
        let lane = thread::lane();
        // SAFETY: only entries below the count are read.
        f32::from_bits(unsafe {
            memory::load_narrow(self.step(lane), if lane < count { 4 } else { 0 })
        })
    }

    /// Asks L2 for `count` entries' B, of `32 * RUNS`, and for a strip of their x from `column`.
    ///
    /// # Safety
    /// As for [`Self::fetch_steps`], with the column in range.
    #[inline(always)]
    pub unsafe fn prefetch<const RUNS: usize>(&self, count: u32, column: u32) {
        if thread::lane() < count {
            // SAFETY: the lane's entry is below the count, and has these columns.
            unsafe {
                for line in 0..x_bytes(self.recurrence) / 2 {
                    memory::prefetch(self.x(thread::lane(), column + 32 * line));
                }
                for line in 0..RUNS as u32 / 2 {
                    memory::prefetch(self.b(thread::lane(), 64 * line));
                }
            }
        }
    }
}

/// The size of one value of x.
#[inline(always)]
pub fn x_bytes(recurrence: Recurrence) -> u32 {
    if recurrence.is_delta() { 4 } else { 2 }
}

/// The first `count` entries of a ring, ready to be folded. The delta rule's are not weighted, unless by
/// [`Self::of_log_decays`]: the fold applies their decays one by one.
#[derive(Clone, Copy)]
pub struct History {
    pub ring: Ring,
    pub count: u32,
    /// This lane's entry's weight, or 0 past the last.
    pub weight: f32,
    pub decay: f32,
}

impl History {
    /// A whole warp calls this.
    ///
    /// # Safety
    /// As for [`Ring::fetch_steps`].
    #[inline(always)]
    pub unsafe fn new(ring: Ring, count: u32, a: f32) -> Self {
        if ring.recurrence.is_delta() {
            return Self { ring, count, weight: 1.0, decay: 1.0 };
        }
        // SAFETY: the ring has this many entries.
        Self::of_steps(ring, count, finite_rate(a), unsafe { ring.fetch_steps(count) })
    }

    /// As [`Self::new`], given [`Ring::fetch_steps`] and a [`finite_rate`].
    #[inline(always)]
    pub fn of_steps(ring: Ring, count: u32, a: f32, step: f32) -> Self {
        Self::weighted(ring, count, [a, step], step)
    }

    /// GDN's, given [`Ring::fetch_steps`].
    #[inline(always)]
    pub fn of_log_decays(ring: Ring, count: u32, g: f32) -> Self {
        Self::weighted(ring, count, [1.0, g], if thread::lane() < count { 1.0 } else { 0.0 })
    }

    /// The lane's entry has this `factor`, and a log decay of `a * step`.
    #[inline(always)]
    fn weighted(ring: Ring, count: u32, [a, step]: [f32; 2], factor: f32) -> Self {
        let lane = thread::lane();
        // Summed from the newest back, so that no sum is a difference of larger ones.
        let mut from_here = step;
        for level in 0..WARP.ilog2() {
            let later = warp::shuffle_f32(from_here, lane + (1 << level));
            from_here += if lane + (1 << level) < WARP { later } else { 0.0 };
        }
        let after = warp::shuffle_f32(from_here, lane + 1);
        let weight = factor * scalar::exp(a * if lane + 1 < WARP { after } else { 0.0 });
        Self { ring, count, weight, decay: scalar::exp(a * warp::shuffle_f32(from_here, 0)) }
    }
}

/// A, such that it times no step at all is 0 even if it is -∞.
#[inline(always)]
pub fn finite_rate(a: f32) -> f32 {
    math::max_nan(a, f32::MIN)
}
