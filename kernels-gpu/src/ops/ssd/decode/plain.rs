//! The plain step for a dstate of 64, 128 or 256, which only streams the state.
//!
//! A warp takes one or more *parts* in turn, each 1,024 consecutive elements as eight *sweeps* of 128.
//! A lane has a run of four in each sweep, so that every access is whole lines. A sweep is two rows, one, or half
//! of one.

use super::{Rates, Step, Work};
use crate::abi::{Array, DType};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, sync, warp};
use crate::ops::slots::{load_run, store_run, widen_run};
use crate::ops::ssd::{Problem, prefetch_rows};
use crate::recurrence::dither::{Dither, to_neighbour};
use crate::recurrence::overflow::Peak;
use crate::recurrence::warp_index;
use crate::tile::global::Fetched;
use crate::tile::{scalar, unrolled};

/// Elements of the state in a part. They must be whole rows of one head.
pub const ELEMENTS: u32 = SWEEPS as u32 * SWEEP;

const SWEEPS: usize = 8;
const SWEEP: u32 = 4 * WARP;

/// The kernel. The grid has a warp for each `warp_rows` of the state of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say, in the plain form, with this `DSTATE`, and the states, B and C
/// aligned to four elements.
#[inline(always)]
pub unsafe fn run<const DSTATE: u32>(step: &Step) {
    let (sizes, item, states) = (&step.problem.sizes, warp_index(), step.problem.pool.states);
    let warps = sizes.headdim / step.warp_rows;
    let (row, head) = (item / warps / sizes.heads, item / warps % sizes.heads);
    let first_row = item % warps * step.warp_rows;
    let rows = WarpRows { head, group: head / sizes.heads_per_group, first_row };
    if let Some(slot) = step.likely_source(row) {
        if first_row == 0 {
            // SAFETY: the row has a likely source, so it is in the batch, and the rest are
            // remainders.
            unsafe { step.prefetch_inputs(row, head, first_row) };
        }
        // SAFETY: the slot was checked, and the states are aligned.
        unsafe {
            prefetch_rows(
                &step.problem.pool,
                sizes,
                slot,
                head,
                first_row..first_row + step.warp_rows,
            )
        };
    }
    sync::grid_dependency_wait();
    // SAFETY: the head and the rows are remainders.
    let work = unsafe { step.work::<true>(row, head, first_row..first_row + step.warp_rows) };
    let Some(work) = work else {
        return;
    };
    if head == 0 && first_row == 0 {
        step.mark_stored(work);
    }
    let typed = |dtype| Array { dtype, ..states };
    // SAFETY: the work is the step's, and the rows are in range.
    unsafe {
        match states.dtype {
            DType::F32 => advance::<DSTATE>(step, work, rows, typed(DType::F32)),
            DType::BF16 => advance::<DSTATE>(step, work, rows, typed(DType::BF16)),
            _ => advance::<DSTATE>(step, work, rows, typed(DType::F16)),
        }
    }
}

/// Where a warp's rows of the state start.
#[derive(Clone, Copy)]
struct WarpRows {
    head: u32,
    group: u32,
    first_row: u32,
}

/// Lanes that have one row of a sweep.
const fn row_lanes(dstate: u32) -> u32 {
    if dstate < SWEEP { dstate / 4 } else { WARP }
}

/// # Safety
/// As for [`run`], with `work` the step's and the rows in range.
#[inline(always)]
unsafe fn advance<const DSTATE: u32>(
    step: &Step,
    work: Work,
    mut rows: WarpRows,
    states: Array<2>,
) {
    let element_bytes = states.dtype.size_bytes() as u32;
    let states = Array { stride_bytes: [states.stride_bytes[0], element_bytes.into()], ..states };
    let end = rows.first_row + step.warp_rows;
    // A 16-bit part is too small to keep memory busy by itself.
    if element_bytes == 2 && step.warp_rows > ELEMENTS / DSTATE {
        let Problem { pool, sizes, .. } = &step.problem;
        // SAFETY: the work's slot and the rows exist, and are aligned.
        unsafe { prefetch_rows(pool, sizes, work.source, rows.head, rows.first_row..end) };
    }
    // SAFETY: the head is in range.
    let rates = unsafe { step.fetch_rates(work, rows.head) };
    loop {
        // This stops addresses being kept from part to part: there are no registers for it.
        let afresh = WarpRows { head: warp::opaque(rows.head), ..rows };
        // SAFETY: the part is one of the warp's rows.
        unsafe { advance_part::<DSTATE>(step, work, afresh, states, rates) };
        rows.first_row += ELEMENTS / DSTATE;
        if rows.first_row == end {
            return;
        }
    }
}

/// # Safety
/// As for [`advance`].
#[inline(always)]
unsafe fn advance_part<const DSTATE: u32>(
    step: &Step,
    work: Work,
    WarpRows { head, group, first_row }: WarpRows,
    states: Array<2>,
    rates: Rates,
) {
    let (problem, lane, lanes) = (&step.problem, thread::lane(), row_lanes(DSTATE));
    let first_element = (head * problem.sizes.headdim + first_row) * DSTATE + 4 * lane;
    // Each sweep is taken as a tensor of its own, so that its address is a constant away.
    let sweep_of = |sweep: usize| Array { address: states.at([0, sweep as u32 * SWEEP]), ..states };
    // An eighth of a row's lanes have the x and get the output of each sweep.
    let (keepers, first_lane) = (lanes / SWEEPS as u32, lane / lanes * lanes);
    let own_row = first_row + (lane % lanes / keepers * SWEEP + 4 * first_lane) / DSTATE;

    let mut stored = [[0; 4]; SWEEPS];
    for sweep in 0..SWEEPS {
        // SAFETY: the part is inside the work's slot, and aligned.

        stored[sweep] = unsafe { load_run(&sweep_of(sweep), [work.source, first_element]) };
    }
    // SAFETY: the head and the row are in range.
    let d = unsafe { problem.d.fetch_if(true, [head, own_row]) };
    // SAFETY: a work has a first token.
    let mut token = unsafe { Token::fetch::<DSTATE>(step, work.start, [head, own_row], group) };
    let (a, own_step) = rates.get(step, work);
    let mut state = stored.map(|bits| widen_run(states.dtype, bits));

    let mut t = 0;
    loop {
        let widen = |halves: [[u32; 2]; 2]| {
            halves.map(|[low, high]| widen_run(problem.x.dtype, [low, high, 0, 0]))
        };
        let (b, c, x, z) = (widen(token.b), widen(token.c), token.x.get(), token.z.get());
        let size = warp::shuffle_f32(own_step, t);
        let (decay, mut shares) = (scalar::exp(a * size), [0.0; SWEEPS]);
        unrolled::<SWEEPS>(|sweep| {
            let input = warp::shuffle_f32(size * x, first_lane + keepers * sweep as u32);
            let half = usize::from(DSTATE > SWEEP && sweep % 2 == 1);
            for i in 0..4 {
                state[sweep][i] = math::fma(state[sweep][i], decay, input * b[half][i]);
                shares[sweep] = math::fma(state[sweep][i], c[half][i], shares[sweep]);
            }
        });
        // SAFETY: the token is the row's.
        if let Some(slot) = unsafe { step.slot_after(work, t) } {
            let dither =
                if states.dtype == DType::F16 { step.dither_for(slot) } else { Dither::NONE };
            let mut peak = Peak::NONE;
            unrolled::<SWEEPS>(|sweep| {
                let values = dithered(dither, first_element + sweep as u32 * SWEEP, state[sweep]);
                peak.note(states.dtype, values);
                // SAFETY: `slot_after` checked the slot, which has the same part.
                unsafe { store_run(&sweep_of(sweep), [slot, first_element], values) };
            });
            peak.report(problem.packing.status, work.row);
        }
        let y = math::fma(d.get(), x, sum_by_row::<DSTATE>(shares));
        if lane.is_multiple_of(WARP * DSTATE / ELEMENTS) {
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

/// A lane's share of one token, on its way from memory. B and C have a second half if a row does.
struct Token {
    x: Fetched,
    z: Fetched,
    b: [[u32; 2]; 2],
    c: [[u32; 2]; 2],
}

impl Token {
    /// # Safety
    /// As for [`run`], with every index in range.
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

/// The sum for the row that the lane keeps. Lanes trade halves of what they hold, so it takes about 9
/// shuffles and not 40.
#[inline(always)]
fn sum_by_row<const DSTATE: u32>(mut shares: [f32; SWEEPS]) -> f32 {
    let lane = thread::lane();
    unrolled::<3>(|level| {
        let (half, distance) = (4 >> level, row_lanes(DSTATE) >> (level + 1));
        for i in 0..half {
            let (low, high) = (shares[i], shares[i + half]);
            let (kept, given) = if lane & distance == 0 { (low, high) } else { (high, low) };
            shares[i] = kept + warp::shuffle_f32(given, lane ^ distance);
        }
    });
    // What is left of a row is in neighbouring lanes.
    let mut sum = shares[0];
    for level in 0..(WARP * DSTATE / ELEMENTS).ilog2() {
        sum += warp::shuffle_f32(sum, lane ^ (1 << level));
    }
    sum
}
