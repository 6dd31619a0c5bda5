//! GDN's replay and verify steps for up to four tokens. A token has one decay, so like
//! [Mamba2's](crate::ops::ssd::decode::replay) they never form the state. With `e[t]` the decay over the new tokens
//! up to `t`, and the history's `weight` and `decay`, what `tokens` calls `S (y ⊙ d(-1, t))` is:
//!
//! ```text
//! e[t] (decay scale (S₀ y) + Σ_j weight[j] (k[j] · y) x[j])
//! ```
//!
//! A warp takes one strip, or in a small batch one slab. Its eight vectors are each token's key and query as they came.

use core::array;

use super::tokens::{PASS_TOKENS, Weights};
use super::{Problem, RUNS, Step};
use crate::abi::{Array, Cursor, DType, Recurrence};
use crate::isa::element::Half;
use crate::isa::{math, memory, sync, thread, warp};
use crate::recurrence::base::{BaseState, Outputs, Parked, Parking, slab_times};
use crate::recurrence::fold::tuned::fold;
use crate::recurrence::lanes::{LaneRows, SLABS};
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::share::Share;
use crate::recurrence::step::Work;
use crate::recurrence::vectors::{self, Vector, scores, to_bf16, weigh};
use crate::recurrence::warp_index;
use crate::tile::fragment::{quad, seat};
use crate::tile::{scalar, unrolled};

/// The block's shared memory.
pub type Shared = Parking;

/// The kernel, for the state type whose discriminant is `STATE`. The grid has a warp for each strip or slab of each of
/// the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say, with this kernel's rule, sizes and types, and no linear ring. The states, the
/// ring and the rows of q, k, v and `out` must be dense and aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<E: Half, const STATE: u32>(step: &Step) {
    let entries = (Recurrence::Gdn, DType::of::<E>());
    let (problem @ Problem { pool, sizes, .. }, dtype) =
        (&step.problem, const { DType::of_state(STATE) });
    let (item, Share { row, strip, slabs }) = (warp_index(), Share::of(step, warp_index()));
    if let Some(slot) = step.likely_source(row).filter(|_| slabs.start == 0) {
        // SAFETY: a row with a likely source is in the batch, and that slot and the strip are in range.
        unsafe {
            step.prefetch_inputs(row, strip.head);
            Share::prefetch_slot::<RUNS>(step, (slot, dtype), strip, entries);
        }
    }
    sync::grid_dependency_wait();
    let rows = || strip.start..strip.end(sizes);
    // SAFETY: the strip is one of the state's.
    let Some(work) = (unsafe { step.work::<false>(row, strip.head, rows()) }) else {
        return;
    };
    let lane_rows = LaneRows::<RUNS>::new(pool, sizes, work.source, strip, dtype);
    if thread::block() >= step.early_blocks {
        // SAFETY: the work's slot and the strip exist, and are aligned.
        unsafe { BaseState::prefetch(lane_rows, dtype, slabs.clone()) };
    }
    let page = step.page(work);
    // SAFETY: the strip is one of the state's.
    if unsafe { step.refuses(work, page, strip.head, rows()) } {
        return;
    }
    // SAFETY: the work's slot and the strip exist.
    let (vector, base) = unsafe {
        (load_vector(problem, dtype, work, strip.head), BaseState::fetch(lane_rows, dtype, slabs))
    };
    let Cursor { start, live, .. } = page.cursor;
    // SAFETY: the ring is the work's, with its cursor inside it, and the token is clamped to the row.
    let (ring, logs) = unsafe {
        let ring =
            Ring::new(&step.appended, step.page_index(work), start, sizes, strip.head, entries);
        let logs = ring.fetch_steps(live);
        ring.prefetch::<RUNS>(live, strip.start);
        problem.prefetch_token(work.start + seat().min(work.len - 1), strip.head, strip.start);
        (ring, logs)
    };
    // So that `ptxas` knows the warp to be together.
    warp::sync();
    let (ticket, flushes) = (step.count_reader(work), step.flushes(work, page.cursor));
    let move_cursor = || step.move_cursor(work, page, work.len, (ticket, Share::count(step)));
    let (y, vector) = if flushes {
        move_cursor();
        let history = History::of_log_decays(ring, live, logs);
        // SAFETY: the work is this warp's, and flushes.
        unsafe {
            (
                flush::<E>(step, dtype, (item, work), &history),
                load_vector(problem, dtype, work, warp::opaque(strip.head)),
            )
        }
    } else {
        let (y, given_back) = base.times(to_bf16::<E, RUNS>(vector));
        move_cursor();
        // SAFETY: the work is the step's. There are no registers to keep both types.
        let again = || unsafe { load_vector(problem, dtype, work, warp::opaque(strip.head)) };
        (y, if E::IS_F16 { again() } else { given_back })
    };
    // SAFETY: the work is this warp's, and its ring has room for a step beyond the window.
    unsafe { finish::<E>(step, dtype, (item, work), (ring, live, logs), (y, vector)) }
}

/// The lane's runs of token `quad / 2`'s key, or in an odd quad of its query.
///
/// # Safety
/// As for [`run`], with the work the step's and the head in range.
#[inline(always)]
unsafe fn load_vector(problem: &Problem, dtype: DType, work: Work, head: u32) -> Vector<RUNS> {
    let at = |array: &Array<3>| {
        array.at([work.start + quad() / 2, head / problem.sizes.heads_per_group, 0])
    };
    let row = if quad().is_multiple_of(2) { at(&problem.k) } else { at(&problem.q) };
    // SAFETY: only the rows of the work's tokens are read.
    unsafe { vectors::load(dtype, quad() / 2 < work.len, row) }
}

/// Folds the history into the base state, and gives the products that [`BaseState::times`] would have before.
///
/// # Safety
/// As for [`run`], with `item` the warp's index, and `work` its row's, which flushes.
#[inline(always)]
unsafe fn flush<E: Half>(
    step: &Step,
    dtype: DType,
    (item, work): (u32, Work),
    history: &History,
) -> Outputs {
    let (problem @ Problem { pool, sizes, .. }, y) =
        (&step.problem, Parked::new([[0.0; 4]; SLABS]));
    let Share { strip, slabs, .. } = Share::of(step, warp::opaque(item));
    let add = |index, slab: &_| {
        // SAFETY: the work is the step's, and the head in range.
        let vector = unsafe { load_vector(problem, dtype, work, warp::opaque(strip.head)) };
        y.add(index, slab_times(dtype, slab, to_bf16::<E, RUNS>(vector)), [1.0; 2]);
    };
    // SAFETY: the work's slot and the strip exist, and a flush has an entry.
    unsafe {
        fold::<RUNS>(
            (pool, sizes),
            dtype,
            (strip, slabs),
            [work.source; 2],
            history,
            step.dither,
            add,
        )
    }
    .report(problem.packing.status, work.row);
    y.get()
}

/// Given the base state's products, stores the outputs and appends the tokens. `logs` has each lane's entry's g.
///
/// # Safety
/// As for [`flush`], but that it need not, with `count` live entries and room for the tokens after them.
#[inline(always)]
unsafe fn finish<E: Half>(
    step: &Step,
    dtype: DType,
    (item, work): (u32, Work),
    (ring, count, logs): (Ring, u32, f32),
    (mut y, vector): (Outputs, Vector<RUNS>),
) {
    let (problem, Share { strip, slabs, .. }) =
        (&step.problem, Share::of(step, warp::opaque(item)));
    let (head, own_row, has_token, token) =
        (strip.head, strip.own_row(&problem.sizes), seat() < work.len, work.start + seat());
    // SAFETY: only live entries are read.
    let load = |first: u32| unsafe {
        let x = |next: u32, half: u32| {
            let entry = first + 2 * seat() + next;
            memory::load_if::<[f32; 4]>(
                entry < count,
                ring.x(entry, own_row) + u64::from(16 * half),
            )
        };
        (
            vectors::load(dtype, first + quad() < count, ring.b(first + quad(), 0)),
            [[x(0, 0), x(0, 1)], [x(1, 0), x(1, 1)]],
        )
    };
    let mut entries = load(0);
    // SAFETY: the head and the rows are in range, and only the work's tokens are read.
    let ([gate, beta, a_log, bias], v): (_, [u32; 4]) = unsafe {
        (
            [
                problem.gate.fetch_if(has_token, [token, head, 0]),
                problem.beta.fetch_if(has_token, [token, head]),
                problem.a_log.fetch_if(true, [head]),
                problem.dt_bias.fetch_if(true, [head, 0]),
            ],
            memory::load_if(has_token, problem.v.at([token, head, own_row])),
        )
    };
    let is_first = strip.start == 0 && slabs.start == 0;
    if is_first
        && head.is_multiple_of(problem.sizes.heads_per_group)
        && quad().is_multiple_of(2)
        && quad() / 2 < work.len
    {
        // SAFETY: the ring has room for the token.
        unsafe { vectors::store(dtype, ring.b(count + quad() / 2, 0), &vector) };
    }
    let (among_new, history) =
        (scores::<E, RUNS>(&vector, &vector), History::of_log_decays(ring, count, logs));
    unrolled::<SLABS>(|slab| y[slab] = array::from_fn(|i| y[slab][i] * history.decay));
    let mut first = 0;
    while first < count {
        let (keys, x) = entries;
        let weights =
            [0, 1].map(|next| warp::shuffle_f32(history.weight, first + 2 * seat() + next));
        let weights = weigh(scores::<E, RUNS>(&vector, &keys), weights).map(math::round_tf32);
        unrolled::<SLABS>(|slab| {
            let x =
                array::from_fn(|i| math::round_tf32(x[i / 2][slab / 2][2 * (slab % 2) + i % 2]));
            y[slab] = warp::mma_m16n8k8_tf32(y[slab], x, weights);
        });
        first = warp::opaque(first + 8);
        if first < count {
            entries = load(first);
        }
    }

    let g = problem.log_decay(scalar::exp(a_log.get()), gate.get() + bias.get());
    if is_first && has_token && quad() == 0 {
        // SAFETY: the ring has room for the token.
        unsafe { memory::store(ring.step(count + seat()), g) };
    }
    // From the lane's token back, so that no later one counts.
    let (mut decay, mut pairs) = (1.0, [[0.0; 2]; PASS_TOKENS as usize]);
    let (own_decay, mut squares) = (scalar::exp(g), [0.0; 2]);
    unrolled::<{ PASS_TOKENS as usize }>(|back| {
        let s = PASS_TOKENS - 1 - back as u32;
        pairs[s as usize] = among_new.map(|score| decay * warp::shuffle_f32(score, 8 * s + seat()));
        let theirs = warp::shuffle_f32(own_decay, s);
        decay *= if s <= seat() { theirs } else { 1.0 };
    });
    unrolled::<2>(|i| squares[i] = warp::shuffle_f32(among_new[i], 9 * seat() + 4 * i as u32));
    let weights = Weights::new(problem, pairs, squares, beta.get());
    let (mut x, mut out) = ([[0.0; 2]; SLABS], [0; SLABS]);
    unrolled::<SLABS>(|slab| {
        let reads = [0, 2].map(|row| [y[slab][row] * decay, y[slab][row + 1] * decay]);
        let [own_x, own_out] = weights.solve(reads, E::unpack(v[slab]), work.len);
        (x[slab], out[slab]) = (own_x, E::pack(own_out));
    });
    let (to_ring, to_out) =
        (ring.x(count + seat(), own_row), problem.out.at([token, head, own_row]));
    if has_token && !step.splits_strips {
        // SAFETY: the token is the work's, with room in the ring, and the lane's rows are aligned.
        unsafe {
            memory::store(to_ring, [x[0], x[1]]);
            memory::store(to_ring + 16, [x[2], x[3]]);
            memory::store(to_out, out);
        }
    }
    unrolled::<SLABS>(|slab| {
        if has_token && step.splits_strips && slab as u32 == slabs.start {
            // SAFETY: the same, for two of those rows.
            unsafe {
                memory::store(to_ring + 8 * slab as u64, x[slab]);
                memory::store(to_out + 4 * slab as u64, out[slab]);
            }
        }
    });
}
