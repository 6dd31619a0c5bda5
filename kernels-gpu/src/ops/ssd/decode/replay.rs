//! The replay and verify steps, with a dstate of 64, 128 or 256. They never form the state. With
//! `e[t]` the decay over the new tokens up to `t`, and the history's `weight` and `decay`:
//!
//! ```text
//! y[t] = e[t] decay scale (S₀ C[t])                      the base state, as it is stored
//!      + Σ_j e[t] weight[j] (B[j] · C[t]) x[j]           the history
//!      + Σ_{s <= t} δ[s] exp(A Σ_{s < i <= t} δ[i]) (B[s] · C[t]) x[s]
//! ```
//!
//! A warp takes one strip, with tokens as the eight columns of `mma`, so more of them cost little.
//! Operands go straight into registers: see `lanes` for who loads what. Its time goes in waiting for
//! memory, so every load starts as soon as its address is known. In a small batch a strip has a warp
//! for each slab, which repeats the rest of the work.
//!
//! In f16, what has f32's range stays out of f16: C meets the base state as bf16, and x its weights as tf32.

use super::outputs::{self, Inputs, ParkedInputs};
use super::{PASS_TOKENS, Step, Work};
use crate::abi::{Array, DType, Recurrence};
use crate::isa::element::{Bf16, Element, Half};
use crate::isa::{math, memory, sync, thread, warp};
use crate::ops::ssd::Problem;
use crate::recurrence::base::{BaseState, Outputs, Parked, Parking, slab_times};
use crate::recurrence::fold::tuned::fold;
use crate::recurrence::lanes::{LaneRows, SLABS, Strip, transpose_halves};
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::share::Share;
use crate::recurrence::vectors::{self, Vector, scores, to_bf16, weigh};
use crate::recurrence::warp_index;
use crate::tile::fragment::{quad, seat};
use crate::tile::scalar;

/// What the rings and the records hold.
const fn entries<E: Half>() -> (Recurrence, DType) {
    (Recurrence::Mamba2, DType::of::<E>())
}

/// The block's shared memory.
pub type Shared = Parking;

/// The kernel, for the state type whose discriminant is `STATE` and a dstate of `32 * RUNS`. The grid
/// has a warp for each strip or slab of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say, with this kernel's sizes and types, and rows and states that
/// are dense and aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<E: Half, const STATE: u32, const RUNS: usize>(step: &Step) {
    let (problem, sizes, dtype) =
        (&step.problem, &step.problem.sizes, const { DType::of_state(STATE) });
    let (item, Share { row, strip, slabs }) = (warp_index(), Share::of(step, warp_index()));
    let (head, own_row) = (strip.head, strip.own_row(sizes));
    let group = head / sizes.heads_per_group;

    if let Some(slot) = step.likely_source(row).filter(|_| slabs.start == 0) {
        // SAFETY: a row with a likely source is in the batch, and that slot and the strip are in
        // range.
        unsafe {
            step.prefetch_inputs(row, head, strip.start);
            Share::prefetch_slot::<RUNS>(step, (slot, dtype), strip, entries::<E>());
        }
    }
    sync::grid_dependency_wait();
    // SAFETY: the strip is one of the state's.
    let work = unsafe { step.work::<false>(row, head, strip.start..strip.end(sizes)) };
    let Some(work) = work else {
        return;
    };
    if work.len <= step.first_token {
        return;
    }
    let work =
        Work { start: work.start + step.first_token, len: work.len - step.first_token, ..work };
    let lane_rows = LaneRows::<RUNS>::new(&problem.pool, sizes, work.source, strip, dtype);
    if thread::block() >= step.early_blocks {
        // SAFETY: the work's slot and the strip exist, and are aligned.
        unsafe { BaseState::prefetch(lane_rows, dtype, slabs.clone()) };
    }
    let page = step.page(work);
    // SAFETY: the strip is one of the state's.
    if unsafe { step.refuses(work, page, head, strip.start..strip.end(sizes)) } {
        return;
    }
    // SAFETY: the head is in range.
    let rates = unsafe { step.fetch_rates(work, head) };
    let token = |array: &Array<3>, t: u32, head: u32| array.at([work.start + t, head, 0]);
    // SAFETY: only the rows of the work's tokens are read.
    let load_c = |group| unsafe {
        vectors::load::<RUNS>(dtype, quad() < work.len, token(&problem.c, quad(), group))
    };
    let c = load_c(group);
    // SAFETY: the same for B.
    let b = unsafe {
        vectors::load::<RUNS>(dtype, quad() < work.len, token(&problem.b, quad(), group))
    };
    // SAFETY: the same for x.
    let x = unsafe {
        load_inputs(0, work.len, |t| token(&problem.x, t, head) + u64::from(2 * own_row))
    };
    // SAFETY: the work's slot and the strip exist, and are aligned.
    let fetch_base = || unsafe { BaseState::fetch(lane_rows, dtype, slabs.clone()) };
    // In f16, the widest state has no registers until B is done with.
    let base = (!E::IS_F16 || RUNS * dtype.size_bytes() < 32).then(fetch_base);

    let cursor = page.cursor;
    let ring =
        Ring::new(&step.appended, step.page_index(work), cursor.start, sizes, head, entries::<E>());
    // SAFETY: the ring is the work's, and its cursor inside it.
    let history_steps = unsafe { ring.fetch_steps(cursor.live) };
    // SAFETY: the same entries.
    unsafe { ring.prefetch::<RUNS>(cursor.live, strip.start) };
    let (a, own_step) = rates.get(step, work);
    // A linear flush reads the new entry back, so each warp writes all of it that it needs.
    if slabs.start == 0 || step.is_linear() {
        let is_first_of_group = head == group * sizes.heads_per_group && strip.start == 0;
        // SAFETY: a ring has room for a step beyond its window.
        unsafe {
            append(
                &ring,
                cursor.live,
                work,
                (own_row, &x),
                (dtype, (is_first_of_group || step.is_linear()).then_some(&b)),
                own_step,
            )
        };
    }
    // For that read, and so that `ptxas` knows the warp to be together.
    warp::sync();
    let ticket = step.count_reader(work);
    let x = ParkedInputs::new(x);
    let decays = Decays::new(a, own_step);
    let mixed = weigh(
        scores::<E, RUNS>(&c, &b),
        [0, 1].map(|i| if 2 * seat() + i as u32 <= quad() { decays.mix[i] } else { 0.0 }),
    );

    let flushes = step.flushes(work, cursor);
    // A linear ring takes its token's δ as one more entry's, which leaves `e` at 1. They share a register.
    let step_or_decay =
        if step.is_linear() { warp::shuffle_f32(own_step, 0) } else { decays.through_quad };
    // A flush adds the base state's part later.
    let (mut y, c) = if flushes {
        ([[0.0; 4]; SLABS], c)
    } else {
        base.unwrap_or_else(fetch_base).times(to_bf16::<E, RUNS>(c))
    };
    // There were no registers to keep it unrounded.
    let c = if E::IS_F16 { load_c(warp::opaque(group)) } else { c };
    // SAFETY: the head is in range.
    let skip = unsafe { problem.d.fetch_if(true, [head, 0]) };
    let is_new = step.is_linear() && thread::lane() == cursor.live;
    let history_steps = if is_new { step_or_decay } else { history_steps };
    let decay = if step.is_linear() { 1.0 } else { step_or_decay };
    let history = || History::of_steps(ring, cursor.live, a, history_steps);
    // SAFETY: the ring has this many live entries.
    unsafe {
        add_history::<E, RUNS>(&mut y, (ring, cursor.live), history, own_row, (dtype, &c), decay)
    };
    let x = x.get();
    add_tokens::<E>(&mut y, &x, problem.packing.max_tokens == 1, mixed);
    // SAFETY: the head and the lane's rows are in range.
    unsafe { outputs::add_skip::<E>(&mut y, problem, [head, own_row], skip.get(), &x) };

    step.move_cursor(work, page, work.len.min(PASS_TOKENS), (ticket, Share::count(step)));
    if !flushes {
        // SAFETY: the work is the step's, and the rows are in range.
        return unsafe { outputs::store::<E>(step, work, [head, own_row, slabs.start], &y) };
    }
    let history = |strip: Strip, page| {
        let ring = Ring::new(&step.appended, page, cursor.start, sizes, strip.head, entries::<E>());
        History::of_steps(ring, cursor.live + u32::from(step.is_linear()), a, history_steps)
    };
    // SAFETY: the work is this warp's, and flushes.
    unsafe { flush::<E, RUNS>(step, dtype, (item, work), history, (y, decay)) };
}

/// Folds the history into the base state, and stores the outputs once `y` has the base state's part.
/// That is taken from each slab on its way into the fold, because a second pass would miss L2.
/// `decay` is `e`.
///
/// # Safety
/// As for [`run`], with `item` the warp's index, and `work` its row's, which flushes.
#[inline(always)]
unsafe fn flush<E: Half, const RUNS: usize>(
    step: &Step,
    dtype: DType,
    (item, work): (u32, Work),
    history: impl FnOnce(Strip, u32) -> History,
    (y, decay): (Outputs, f32),
) {
    let (Problem { pool, sizes, c, .. }, y) = (&step.problem, Parked::new(y));
    // Made afresh: there are no registers to keep them in.
    let share = || Share::of(step, warp::opaque(item));
    let (Share { strip, slabs, .. }, slot) = (share(), warp::opaque(work.source));
    let (history, group) = (history(strip, slot), strip.head / sizes.heads_per_group);
    let add = |index, slab: &_| {
        let row = c.at([work.start + quad(), warp::opaque(group), 0]);
        // SAFETY: only the rows of the work's tokens are read.
        let c = unsafe { vectors::load(dtype, quad() < work.len, row) };
        let product = slab_times(dtype, slab, to_bf16::<E, RUNS>(c));
        y.add(index, product, base_decays(&history, decay));
    };
    // SAFETY: the work's slot and the strip exist, and a flush has an entry.
    let peak = unsafe {
        fold::<RUNS>((pool, sizes), dtype, (strip, slabs), [slot; 2], &history, step.dither, add)
    };
    let Share { row, strip, slabs } = share();
    peak.report(step.problem.packing.status, row);
    // SAFETY: the work is the step's, and the rows are in range.
    unsafe {
        outputs::store::<E>(step, work, [strip.head, strip.own_row(sizes), slabs.start], &y.get())
    };
}

/// How far the base state has decayed by token `2 * seat` and the next. `decay` is `e`.
#[inline(always)]
fn base_decays(history: &History, decay: f32) -> [f32; 2] {
    [0, 1].map(|i| history.decay * warp::shuffle_f32(decay, 4 * (2 * seat() + i)))
}

/// The decays among the new tokens, as seen from token `quad`.
struct Decays {
    /// `e`.
    through_quad: f32,
    /// `δ[s]` times the decay since, for `s` of `2 * seat` and the next.
    mix: [f32; 2],
}

impl Decays {
    #[inline(always)]
    fn new(a: f32, own_step: f32) -> Self {
        let (mut through, mut since) = (0.0, [0.0; 2]);
        for i in 0..PASS_TOKENS {
            let step = warp::shuffle_f32(own_step, i);
            let step = if i <= quad() { step } else { 0.0 };
            through += step;
            for next in 0..2 {
                since[next] += if i > 2 * seat() + next as u32 { step } else { 0.0 };
            }
        }
        let mix = |next: usize| {
            warp::shuffle_f32(own_step, 2 * seat() + next as u32) * scalar::exp(a * since[next])
        };
        Self { through_quad: scalar::exp(a * through), mix: [mix(0), mix(1)] }
    }
}

/// # Safety
/// `row` must give the address of the lane's x for each index below `count`.
#[inline(always)]
unsafe fn load_inputs(first: u32, count: u32, row: impl Fn(u32) -> u64) -> Inputs {
    core::array::from_fn(|next| {
        let index = first + 2 * seat() + next as u32;
        // SAFETY: only an index below the count is read.
        unsafe { memory::load_if(index < count, row(index)) }
    })
}

/// Adds eight entries' x by their weights. With bf16, those go in as a bf16 and its residue, each in half of the
/// product: a weight's error is the same in all of a head's outputs, so it would not average out.
#[inline(always)]
fn add_entries<E: Half>(y: &mut Outputs, x: Inputs, weights: [f32; 2]) {
    for slab in 0..SLABS {
        y[slab] = if E::IS_F16 {
            let [[a, b], [c, d]] = [0, 1].map(|next| E::unpack(x[next][slab]).map(f32::to_bits));
            warp::mma_m16n8k8_tf32(y[slab], [a, b, c, d], weights.map(math::round_tf32))
        } else {
            let [a, b] = transpose_halves(x[0][slab], x[1][slab]);
            Bf16::mma(y[slab], [a, b, a, b], Bf16::with_residue(weights))
        };
    }
}

/// Adds the new tokens' x, by the weights that token `quad` gives them.
#[inline(always)]
fn add_tokens<E: Half>(y: &mut Outputs, x: &Inputs, is_lone: bool, weights: [f32; 2]) {
    let probe = || (0..4).fold(0, |probe, i| E::fma(x[0][i], x[1][i], probe));
    if is_lone || !warp::any(E::not_finite(probe()) != 0) {
        return add_entries::<E>(y, *x, weights);
    }
    // A weight of 0 would not hide this x from earlier tokens, so each gets a product without the later.
    let mut token = 0;
    while token < warp::opaque(PASS_TOKENS) {
        let own = |next: usize| 2 * seat() + next as u32;
        let (so_far, mut sums) = ([0, 1].map(|i| if own(i) <= token { x[i] } else { [0; 4] }), *y);
        add_entries::<E>(&mut sums, so_far, weights);
        for i in 0..4 * SLABS {
            y[i / 4][i % 4] =
                if own(i % 2) == token { sums[i / 4][i % 4] } else { y[i / 4][i % 4] };
        }
        token += 1;
    }
}

/// Decays `y`, which is the base state's part, and adds the history's. `decay` is `e`.
///
/// # Safety
/// The ring must be live, with `count` live entries.
#[inline(always)]
unsafe fn add_history<E: Half, const RUNS: usize>(
    y: &mut Outputs,
    (ring, count): (Ring, u32),
    history: impl FnOnce() -> History,
    own_row: u32,
    (dtype, c): (DType, &Vector<RUNS>),
    decay: f32,
) {
    // SAFETY: only live entries are read.
    let load = |first: u32| unsafe {
        let b = vectors::load(dtype, first + quad() < count, ring.b(first + quad(), 0));
        (b, load_inputs(first, count, |entry| ring.x(entry, own_row)))
    };
    // The weights are worked out while the first entries are on their way.
    let (older, newer, history) = (load(0), load(8), history());
    let through = base_decays(&history, decay);
    for i in 0..4 * SLABS {
        y[i / 4][i % 4] *= through[i % 2];
    }
    let mut add = |first: u32, (b, x): (Vector<RUNS>, Inputs)| {
        let weight = |next| decay * warp::shuffle_f32(history.weight, first + 2 * seat() + next);
        add_entries::<E>(y, x, weigh(scores::<E, RUNS>(c, &b), [weight(0), weight(1)]));
    };
    add(0, older);
    add(8, newer);
    let mut first = 16;
    while first < count {
        add(first, load(first));
        first = warp::opaque(first + 8);
    }
}

/// Writes the new tokens after the `live` entries.
///
/// # Safety
/// The ring must be live, with room for them.
#[inline(always)]
unsafe fn append<const RUNS: usize>(
    ring: &Ring,
    live: u32,
    work: Work,
    (own_row, x): (u32, &Inputs),
    (dtype, b): (DType, Option<&Vector<RUNS>>),
    own_step: f32,
) {
    for next in 0..2 {
        let t = 2 * seat() + next as u32;
        if t < work.len {
            // SAFETY: the ring has room for the token.
            unsafe { memory::store(ring.x(live + t, own_row), x[next]) };
        }
    }
    if let Some(b) = b.filter(|_| quad() < work.len) {
        // SAFETY: the ring has room for the token.
        unsafe { vectors::store(dtype, ring.b(live + quad(), 0), b) };
    }
    if thread::lane() < work.len {
        // SAFETY: the ring has room for the token.
        unsafe { memory::store(ring.step(live + thread::lane()), own_step) };
    }
}
