//! Every form of step in f32, for any shape, type and alignment. A warp takes one head of one row,
//! a row of the state at a time, with a lane on every 32nd column.

use super::ring::{History, Ring};
use super::{Form, MAX_TOKENS, Step, WARPS, Work, warp_index};
use crate::abi::Pool;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, warp};
use crate::ops::ssd::Sizes;
use crate::ops::state::dither::Dither;
use crate::ops::state::overflow::Peak;
use crate::ops::state::row::StoredRow;
use crate::tile::global::unpack;
use crate::tile::{Smem, reduce, scalar, shared_layout};

shared_layout! {
    /// What a warp's lanes tell each other.
    pub struct Notes {
        /// Each entry's weight times its x, for the row in hand.
        inputs: [f32; WARP as usize],
        /// Each new token's δ times its x, likewise.
        token_inputs: [f32; MAX_TOKENS as usize],
        /// Each new token's `exp(A δ)`.
        token_decays: [f32; MAX_TOKENS as usize],
    }
}

/// The block's shared memory.
pub type Shared = [Notes; WARPS as usize];

#[inline(always)]
fn notes() -> Smem<Notes> {
    Smem::<Shared>::whole().at(thread::index() / WARP)
}

/// One row of a checkpoint with a history folded in.
#[derive(Clone, Copy)]
struct FoldedRow<'a> {
    stored: StoredRow<'a>,
    history: &'a History,
}

impl<'a> FoldedRow<'a> {
    /// A whole warp calls this, and is then done with the last one that it made.
    ///
    /// # Safety
    /// `column` must be one of the ring's x.
    #[inline(always)]
    unsafe fn new(stored: StoredRow<'a>, history: &'a History, column: u32) -> Self {
        let bytes = if thread::lane() < history.count { 2 } else { 0 };
        // SAFETY: the caller's promise, and the entry is live.
        let x = unsafe { memory::load_narrow(history.ring.x(thread::lane(), column), bytes) };
        warp::sync();
        notes()
            .inputs()
            .at(thread::lane())
            .store(history.weight * unpack(history.ring.dtype, x)[0]);
        warp::sync();
        Self { stored, history }
    }

    /// # Safety
    /// `column` must be below `dstate`.
    #[inline(always)]
    unsafe fn get(self, column: u32) -> f32 {
        let History { ring, count, decay, .. } = self.history;
        let mut value = decay * self.stored.get(column);
        for entry in 0..*count {
            // SAFETY: the caller's promise, and the entry is live.
            let b: u16 = unsafe { memory::load(ring.b(entry, column)) };
            value = math::fma(
                notes().inputs().at(entry).load(),
                unpack(ring.dtype, b.into())[0],
                value,
            );
        }
        value
    }
}

/// Stores one head of `source`, with a history folded in, in `destination`.
///
/// # Safety
/// The pool and the history must be of these sizes, with the head and the slots in range.
#[inline(always)]
pub(super) unsafe fn fold(
    pool: &Pool,
    sizes: &Sizes,
    head: u32,
    [source, destination]: [u32; 2],
    history: &History,
    dither: Dither,
) -> Peak {
    let mut peak = Peak::NONE;
    for column in 0..sizes.headdim {
        // SAFETY: the caller's promise.
        unsafe {
            let row =
                |slot| StoredRow::new(pool, slot, head * sizes.headdim + column, sizes.dstate);
            let folded = FoldedRow::new(row(source), history, column);
            row(destination).set(dither, &mut peak, |n| folded.get(n));
        }
    }
    peak
}

/// The kernel. The grid has a warp for each head of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say.
#[inline(always)]
pub unsafe fn run(step: &Step) {
    let (problem, sizes, item) = (&step.problem, &step.problem.sizes, warp_index());
    let head = item % sizes.heads;
    // SAFETY: the caller's promise; `work` checks the rest.
    unsafe {
        let Some(work) = step.work::<true>(item / sizes.heads, head, 0..sizes.headdim) else {
            return;
        };
        let (page, (a, own_step)) = (step.page(work), step.fetch_rates(work, head).get(step, work));
        if step.refuses(work, page, head, 0..sizes.headdim) {
            return;
        }
        let cursor = page.cursor;
        let ring = Ring::new(
            &step.appended,
            step.page_index(work),
            cursor.start,
            sizes,
            head,
            problem.x.dtype,
        );
        let history = History::new(ring, cursor.live, a);
        if thread::lane() < MAX_TOKENS {
            notes().token_decays().at(thread::lane()).store(scalar::exp(a * own_step));
        }
        for column in 0..sizes.headdim {
            advance_row(step, work, [head, column], &history, own_step);
        }
        if step.flushes(work, cursor) {
            fold(
                &problem.pool,
                sizes,
                head,
                [work.source; 2],
                &history,
                step.dither_for(work.source),
            )
            .report(problem.packing.status, work.row);
        }
        if step.form != Form::Plain {
            append(step, work, head, &history, own_step);
            step.move_cursor(work, page, work.len, step.count_reader(work, sizes.heads));
        } else if head == 0 {
            step.mark_stored(work);
        }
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
    // SAFETY: the caller's promise. Only the row's tokens are touched.
    unsafe {
        let x = problem.x.fetch_if(lane < work.len, own_index).get();
        let row = FoldedRow::new(
            StoredRow::new(&problem.pool, work.source, head * headdim + p, dstate),
            history,
            p,
        );
        if lane < MAX_TOKENS {
            notes().token_inputs().at(lane).store(own_step * x);
        }
        warp::sync();

        let (mut shares, mut peak) = ([0.0; MAX_TOKENS as usize], Peak::NONE);
        for n in (lane..dstate).step_by(WARP as usize) {
            let mut state = row.get(n);
            for t in 0..work.len {
                let at = [work.start + t, group, n];
                let input = notes().token_inputs().at(t).load() * problem.b.float(at);
                state = math::fma(state, notes().token_decays().at(t).load(), input);
                let term = state * problem.c.float(at);
                for i in 0..MAX_TOKENS {
                    shares[i as usize] += if i == t { term } else { 0.0 };
                }
                if let Some(slot) =
                    (step.form == Form::Plain).then(|| step.slot_after(work, t)).flatten()
                {
                    let (states, element) =
                        (&problem.pool.states, (head * headdim + p) * dstate + n);
                    let value = step.dither_for(slot).apply(states.dtype, element, state);
                    peak.note(states.dtype, [value]);
                    states.set_float([slot, element], value);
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
            let y = math::fma(problem.d.float([head, p]), x, y);
            let gate =
                if problem.z.is_present() { scalar::silu(problem.z.float(own_index)) } else { 1.0 };
            problem.out.set_float(own_index, y * gate);
        }
    }
}

/// Writes the new tokens after the live entries. A group's first head writes its B.
///
/// # Safety
/// As for [`advance_row`].
#[inline(always)]
unsafe fn append(step: &Step, work: Work, head: u32, history: &History, own_step: f32) {
    let (problem, ring, lane) = (&step.problem, &history.ring, thread::lane());
    let Sizes { headdim, dstate, heads_per_group, .. } = problem.sizes;
    let b_columns = if head.is_multiple_of(heads_per_group) { dstate } else { 0 };
    // SAFETY: the caller's promise. A ring has room for a step beyond its window.
    unsafe {
        for t in 0..work.len {
            let (token, entry) = (work.start + t, history.count + t);
            for p in (lane..headdim).step_by(WARP as usize) {
                memory::store::<u16>(
                    ring.x(entry, p),
                    memory::load(problem.x.at([token, head, p])),
                );
            }
            for n in (lane..b_columns).step_by(WARP as usize) {
                memory::store::<u16>(
                    ring.b(entry, n),
                    memory::load(problem.b.at([token, head / heads_per_group, n])),
                );
            }
        }
        if lane < work.len {
            memory::store(ring.step(history.count + lane), own_step);
        }
    }
}
