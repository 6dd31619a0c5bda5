//! Every form of step in f32, for any shape, type and alignment. A warp takes one head of one row,
//! a row of the state at a time, with a lane on every 32nd column.

use super::{Form, Step, Work};
use crate::abi::Recurrence;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, warp};
use crate::recurrence::fold::{
    self,
    general::{FoldedRow, fold},
};
use crate::recurrence::overflow::Peak;
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::row::StoredRow;
use crate::recurrence::{MAX_TOKENS, Sizes, WARPS, warp_index};
use crate::tile::{Smem, reduce, scalar, shared_layout};

shared_layout! {
    /// What a warp's lanes tell each other.
    pub struct Notes {
        /// Each new token's δ times its x, for the row in hand.
        token_inputs: [f32; MAX_TOKENS as usize],
        /// Each new token's `exp(A δ)`.
        token_decays: [f32; MAX_TOKENS as usize],
    }
}

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// The fold's.
        fold: fold::general::Shared,
        /// Each warp's.
        notes: [Notes; WARPS as usize],
    }
}

#[inline(always)]
fn notes() -> Smem<Notes> {
    Smem::<Shared>::whole().notes().at(thread::index() / WARP)
}

/// The kernel. The grid has a warp for each head of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say.
#[inline(always)]
pub unsafe fn run(step: &Step) {
    let (problem, sizes, item) = (&step.problem, &step.problem.sizes, warp_index());
    let head = item % sizes.heads;
    // SAFETY: the head is a remainder by the heads, and the columns are all of its own.
    let work = unsafe { step.work::<true>(item / sizes.heads, head, 0..sizes.headdim) };
    let Some(work) = work else {
        return;
    };
    let page = step.page(work);
    // SAFETY: the head is in range.
    let (a, own_step) = unsafe { step.fetch_rates(work, head) }.get(step, work);
    // SAFETY: the head and the columns are in range.
    if unsafe { step.refuses(work, page, head, 0..sizes.headdim) } {
        return;
    }
    let cursor = page.cursor;
    let ring = Ring::new(
        &step.appended,
        step.page_index(work),
        cursor.start,
        sizes,
        head,
        (Recurrence::Mamba2, problem.x.dtype),
    );
    // SAFETY: the ring is the work's, and its cursor inside it.
    let history = unsafe { History::new(ring, cursor.live, a) };
    if thread::lane() < MAX_TOKENS {
        notes().token_decays().at(thread::lane()).store(scalar::exp(a * own_step));
    }
    for column in 0..sizes.headdim {
        // SAFETY: the head and the column are in range, and the history is that head's.
        unsafe { advance_row(step, work, [head, column], &history, own_step) };
    }
    let (flushes, is_linear) = (step.flushes(work, cursor), step.is_linear());
    if step.form != Form::Plain {
        let writes_b = head.is_multiple_of(sizes.heads_per_group) || flushes && is_linear;
        // SAFETY: the history is that head's.
        unsafe { append(step, work, (head, writes_b), &history, own_step) };
        // A linear flush reads back what other lanes have appended.
        warp::sync();
        if flushes {
            // SAFETY: the entries are live, or the one just appended.
            let history = unsafe { History::new(ring, cursor.live + u32::from(is_linear), a) };
            // SAFETY: the work's slot and the head are in range.
            unsafe {
                fold(
                    &problem.pool,
                    sizes,
                    head,
                    [work.source; 2],
                    &history,
                    step.dither_for(work.source),
                )
            }
            .report(problem.packing.status, work.row);
        }
        step.move_cursor(work, page, work.len, (step.count_reader(work), sizes.heads));
    } else if head == 0 {
        step.mark_stored(work);
    }
}

/// Runs one row of the state through the new tokens.
///
/// # Safety
/// `work` must be the step's, and the rest that head's.
#[inline(always)]
unsafe fn advance_row(
    step: &Step,
    work: Work,
    [head, p]: [u32; 2],
    history: &History,
    own_step: f32,
) {
    let (problem, lane) = (&step.problem, thread::lane());
    let Sizes { headdim, dstate, heads_per_group, .. } = problem.sizes;
    let (group, own_index) = (head / heads_per_group, [work.start + lane, head, p]);
    // SAFETY: only the row's tokens are read.
    let x = unsafe { problem.x.fetch_if(lane < work.len, own_index) }.get();
    // SAFETY: the work's slot, the head and the row are in range.
    let row = unsafe {
        FoldedRow::new(
            StoredRow::new(&problem.pool, work.source, head * headdim + p, dstate),
            history,
            p,
        )
    };
    if lane < MAX_TOKENS {
        notes().token_inputs().at(lane).store(own_step * x);
    }
    warp::sync();

    let (mut shares, mut peak) = ([0.0; MAX_TOKENS as usize], Peak::NONE);
    for n in (lane..dstate).step_by(WARP as usize) {
        // SAFETY: the column is below the dstate.
        let mut state = unsafe { row.get(n) };
        for t in 0..work.len {
            let at = [work.start + t, group, n];
            // SAFETY: the token is the row's, and the group and the column are in range.
            let input = notes().token_inputs().at(t).load() * unsafe { problem.b.float(at) };
            state = math::fma(state, notes().token_decays().at(t).load(), input);
            // SAFETY: the same element of C.
            let term = state * unsafe { problem.c.float(at) };
            for i in 0..MAX_TOKENS {
                shares[i as usize] += if i == t { term } else { 0.0 };
            }
            // SAFETY: the token is the row's.
            let slot = (step.form == Form::Plain).then(|| unsafe { step.slot_after(work, t) });
            if let Some(Some(slot)) = slot {
                let (states, element) = (&problem.pool.states, (head * headdim + p) * dstate + n);
                let value = step.dither_for(slot).apply(states.dtype, element, state);
                peak.note(states.dtype, [value]);
                // SAFETY: `slot_after` checked the slot, and the element is in its state.
                unsafe { states.set_float([slot, element], value) };
            }
        }
    }
    peak.report(problem.packing.status, work.row);
    let mut y = 0.0;
    for t in 0..MAX_TOKENS {
        if t < work.len {
            let sum = reduce::warp_sum(shares[t as usize]);
            y = if t == lane { sum } else { y };
        }
    }
    if lane < work.len {
        // SAFETY: the head and the row are in range.
        let y = math::fma(unsafe { problem.d.float([head, p]) }, x, y);
        let gate = if problem.z.is_present() {
            // SAFETY: the lane's token is the row's.
            scalar::silu(unsafe { problem.z.float(own_index) })
        } else {
            1.0
        };
        // SAFETY: the same element.
        unsafe { problem.out.set_float(own_index, y * gate) };
    }
}

/// Writes the new tokens after the live entries.
///
/// # Safety
/// As for [`advance_row`].
#[inline(always)]
unsafe fn append(
    step: &Step,
    work: Work,
    (head, writes_b): (u32, bool),
    history: &History,
    own_step: f32,
) {
    let (problem, ring, lane) = (&step.problem, &history.ring, thread::lane());
    let Sizes { headdim, dstate, heads_per_group, .. } = problem.sizes;
    let b_columns = if writes_b { dstate } else { 0 };
    for t in 0..work.len {
        let (token, entry) = (work.start + t, history.count + t);
        for p in (lane..headdim).step_by(WARP as usize) {
            // SAFETY: the token is the row's, and a ring has room for a step beyond its window.
            unsafe {
                memory::store::<u16>(ring.x(entry, p), memory::load(problem.x.at([token, head, p])))
            };
        }
        for n in (lane..b_columns).step_by(WARP as usize) {
            // SAFETY: as for x.
            unsafe {
                memory::store::<u16>(
                    ring.b(entry, n),
                    memory::load(problem.b.at([token, head / heads_per_group, n])),
                )
            };
        }
    }
    if lane < work.len {
        // SAFETY: as for x.
        unsafe { memory::store(ring.step(history.count + lane), own_step) };
    }
}
