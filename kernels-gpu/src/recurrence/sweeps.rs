//! The plain step for a dstate of 64, 128 or 256, which only streams the state.
//!
//! A warp takes one or more *parts* in turn, each 1,024 consecutive elements as eight *sweeps* of 128.
//! A lane has four elements in each sweep, so that every access is whole lines. A sweep is two rows, one, or half
//! of one.

use super::dither::{Dither, to_neighbour};
use super::overflow::Peak;
use super::step::{OverSlots, Step, Work};
use super::{prefetch_rows, warp_index};
use crate::abi::{Array, DType};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, sync, warp};
use crate::tile::global::{load_four, pack, widen_four};
use crate::tile::{reduce, unrolled};

/// Elements of the state in a part. They must be whole rows of one head.
pub const ELEMENTS: u32 = SWEEPS as u32 * SWEEP;

pub(crate) const SWEEPS: usize = 8;
pub(crate) const SWEEP: u32 = 4 * WARP;

/// What a recurrence does with a part.
pub(crate) trait Rule<const DSTATE: u32> {
    type Problem: OverSlots;
    /// What a warp reads once for all its parts.
    type Rates: Copy;

    /// Asks L2 for what a head reads of a row's tokens. A whole warp calls this.
    ///
    /// # Safety
    /// The row and the head must be in range.
    unsafe fn prefetch_inputs(step: &Step<Self::Problem>, row: u32, head: u32);

    /// # Safety
    /// `work` must be the step's, and `head` in range.
    unsafe fn fetch_rates(step: &Step<Self::Problem>, work: Work, head: u32) -> Self::Rates;

    /// Runs the work's tokens.
    ///
    /// # Safety
    /// `work` and the part must be the step's.
    unsafe fn advance(
        step: &Step<Self::Problem>,
        work: Work,
        part: Part<DSTATE>,
        rates: Self::Rates,
    );
}

/// The kernel. The grid has a warp for each `warp_rows` of the state of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say, in the plain form, with this `DSTATE`, states that are aligned to 16
/// bytes, and inputs that suit the rule.
#[inline(always)]
pub(crate) unsafe fn run<const DSTATE: u32, R: Rule<DSTATE>>(step: &Step<R::Problem>) {
    let (pool, sizes, item) = (step.problem.pool(), step.problem.sizes(), warp_index());
    let warps = sizes.headdim / step.warp_rows;
    let (row, head) = (item / warps / sizes.heads, item / warps % sizes.heads);
    let first_row = item % warps * step.warp_rows;
    let (group, rows) = (head / sizes.heads_per_group, first_row..first_row + step.warp_rows);
    if let Some(slot) = step.likely_source(row) {
        if first_row == 0 {
            // SAFETY: the row has a likely source, so it is in the batch, and the head is a remainder.
            unsafe { R::prefetch_inputs(step, row, head) };
        }
        // SAFETY: the slot was checked, and the states are aligned.
        unsafe { prefetch_rows(pool, sizes, slot, head, rows.clone()) };
    }
    sync::grid_dependency_wait();
    // SAFETY: the head and the rows are remainders.
    let Some(work) = (unsafe { step.work::<true>(row, head, rows) }) else {
        return;
    };
    if head == 0 && first_row == 0 {
        step.mark_stored(work);
    }
    let first = |dtype: DType| {
        let stride_bytes = [pool.states.stride_bytes[0], dtype.size_bytes() as u64];
        let states = Array { dtype, stride_bytes, ..pool.states };
        Part { head, group, first_row, headdim: sizes.headdim, states }
    };
    // SAFETY: the work is the step's, and the rows are in range.
    unsafe {
        match pool.states.dtype {
            DType::F32 => advance::<DSTATE, R>(step, work, first(DType::F32)),
            DType::BF16 => advance::<DSTATE, R>(step, work, first(DType::BF16)),
            _ => advance::<DSTATE, R>(step, work, first(DType::F16)),
        }
    }
}

/// # Safety
/// As for [`run`], with `work` the step's and `part` the warp's first.
#[inline(always)]
unsafe fn advance<const DSTATE: u32, R: Rule<DSTATE>>(
    step: &Step<R::Problem>,
    work: Work,
    mut part: Part<DSTATE>,
) {
    let end = part.first_row + step.warp_rows;
    // A 16-bit part is too small to keep memory busy by itself.
    if part.states.dtype != DType::F32 && step.warp_rows > ELEMENTS / DSTATE {
        let (pool, sizes) = (step.problem.pool(), step.problem.sizes());
        // SAFETY: the work's slot and the rows exist, and are aligned.
        unsafe { prefetch_rows(pool, sizes, work.source, part.head, part.first_row..end) };
    }
    // SAFETY: the head is in range.
    let rates = unsafe { R::fetch_rates(step, work, part.head) };
    loop {
        // This stops addresses being kept from part to part: there are no registers for it.
        let afresh = Part { head: warp::opaque(part.head), ..part };
        // SAFETY: the part is one of the warp's rows.
        unsafe { R::advance(step, work, afresh, rates) };
        part.first_row += ELEMENTS / DSTATE;
        if part.first_row == end {
            return;
        }
    }
}

/// A part that exists. An eighth of a row's lanes *keep* each sweep: they have its x, and get its sums.
#[derive(Clone, Copy)]
pub(crate) struct Part<const DSTATE: u32> {
    pub head: u32,
    pub group: u32,
    first_row: u32,
    headdim: u32,
    states: Array<2>,
}

impl<const DSTATE: u32> Part<DSTATE> {
    /// Lanes that have one row of a sweep.
    const LANES: u32 = if DSTATE < SWEEP { DSTATE / 4 } else { WARP };
    const KEEPERS: u32 = Self::LANES / SWEEPS as u32;

    #[inline(always)]
    fn first_lane() -> u32 {
        thread::lane() / Self::LANES * Self::LANES
    }

    #[inline(always)]
    fn first_element(self) -> u32 {
        (self.head * self.headdim + self.first_row) * DSTATE + 4 * thread::lane()
    }

    /// Each sweep is taken as a tensor of its own, so that its address is a constant away.
    #[inline(always)]
    fn sweep(self, sweep: usize) -> Array<2> {
        Array { address: self.states.at([0, sweep as u32 * SWEEP]), ..self.states }
    }

    /// The row of the head that the lane keeps.
    #[inline(always)]
    pub fn own_row(self) -> u32 {
        let sweep = thread::lane() % Self::LANES / Self::KEEPERS;
        self.first_row + (sweep * SWEEP + 4 * Self::first_lane()) / DSTATE
    }

    /// Whether the lane is the first that keeps its row.
    #[inline(always)]
    pub fn writes_output(self) -> bool {
        thread::lane().is_multiple_of(WARP * DSTATE / ELEMENTS)
    }

    /// The `value` of the lanes that keep this lane's row of a sweep.
    #[inline(always)]
    pub fn of_keeper(self, value: f32, sweep: usize) -> f32 {
        warp::shuffle_f32(value, Self::first_lane() + Self::KEEPERS * sweep as u32)
    }

    /// The sum for the row that the lane keeps, given its share of each sweep's.
    #[inline(always)]
    pub fn sum_by_row(self, shares: [f32; SWEEPS]) -> f32 {
        let sum = reduce::eight_sums(shares, Self::LANES);
        if DSTATE > SWEEP {
            sum + warp::shuffle_f32(sum, thread::lane() ^ Self::KEEPERS)
        } else {
            sum
        }
    }

    /// Starts loading it. What this gives then waits for the values.
    #[inline(always)]
    pub fn fetch(self, work: Work) -> impl FnOnce() -> [[f32; 4]; SWEEPS] {
        let mut stored = [[0; 4]; SWEEPS];
        for sweep in 0..SWEEPS {
            // SAFETY: the part is inside the work's slot, and aligned.
            stored[sweep] =
                unsafe { load_four(&self.sweep(sweep), [work.source, self.first_element()]) };
        }
        move || stored.map(|bits| widen_four(self.states.dtype, bits))
    }

    /// Stores the state, if a slot gets it.
    ///
    /// # Safety
    /// `work` must be the step's, and the slot from [`Step::slot_after`].
    #[inline(always)]
    pub unsafe fn store(
        self,
        step: &Step<impl OverSlots>,
        work: Work,
        slot: Option<u32>,
        state: &[[f32; 4]; SWEEPS],
    ) {
        let Some(slot) = slot else { return };
        let (dtype, first_element, mut peak) =
            (self.states.dtype, self.first_element(), Peak::NONE);
        let dither = if dtype == DType::F16 { step.dither_for(slot) } else { Dither::NONE };
        unrolled::<SWEEPS>(|sweep| {
            let values = dithered(dither, first_element + sweep as u32 * SWEEP, state[sweep]);
            peak.note(dtype, values);
            let ([a, b, c, d], to) = (values, self.sweep(sweep).at([slot, first_element]));
            // SAFETY: `slot_after` checked the slot, which has the same part.
            unsafe {
                match dtype {
                    DType::F32 => memory::store_streaming(to, values),
                    _ => memory::store_streaming(to, [pack(dtype, [a, b]), pack(dtype, [c, d])]),
                }
            }
        });
        peak.report(step.problem.packing().status, work.row);
    }
}

#[inline(always)]
fn dithered(dither: Dither, first_element: u32, values: [f32; 4]) -> [f32; 4] {
    if !dither.is_on {
        return values;
    }
    let [a, b, c, d] = dither.bits(first_element / 8);
    let (low, high) = if first_element & 4 == 0 { (a, b) } else { (c, d) };
    let bits = [low, low >> 16, high, high >> 16];
    [0, 1, 2, 3].map(|i| to_neighbour(DType::F16, values[i], bits[i]))
}
