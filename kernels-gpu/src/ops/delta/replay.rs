//! The replay and verify steps, for heads of 128 x 128 and whatever [`gdn_replay`](super::gdn_replay) does not take.
//! A block takes one head, or in a small batch one strip.
//!
//! It stages the [`history`] and the new `tokens`, and passes a barrier. Each warp then forms its slabs of the
//! state in registers, reads them with the tokens, and stores them if the step flushes.
//!
//! A row of over four tokens takes several *passes*, each with the last ones' tokens as history and the base state
//! from L2. So that no output sees a rounded state, its flush is a last pass with no tokens. So is a linear
//! ring's, which includes the new token.

use core::ops::Range;

pub use super::tokens::PASS_TOKENS;
use super::tokens::{self, Appended, Column, Pass};
use super::{DIM, Problem, RUNS, Step, history};
use crate::abi::{Array, Cursor, Cursors, DType, Recurrence};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, sync, warp};
use crate::recurrence::fold::tuned::store_slab;
use crate::recurrence::lanes::{LaneRows, SLABS, Strip};
use crate::recurrence::overflow::Peak;
use crate::recurrence::ring::Ring;
use crate::recurrence::step::{Form, Work};
use crate::recurrence::{STRIP, WARPS, codes, prefetch_rows};
use crate::tile::fragment::seat;
use crate::tile::global::{pack, unpack};
use crate::tile::{Smem, shared_layout};

shared_layout! {
    struct Layout {
        tokens: tokens::Staged,
        history: history::Staged,
    }
}

/// The block's shared memory, to which the launch adds [`history::Entries`] for the longest history.
#[repr(transparent)]
pub struct Shared(Layout);

/// What one warp takes.
struct Part {
    row: u32,
    strip: Strip,
    slabs: Range<u32>,
    /// Its block's rows of the head.
    rows: Range<u32>,
}

impl Part {
    #[inline(always)]
    fn of(step: &Step) -> Self {
        let (halves, heads) = (u32::from(step.splits_strips), step.problem.sizes.heads);
        let (item, first) = (thread::block() >> halves, (thread::block() & halves) * STRIP);
        let (rows, each) = (first..first + (DIM >> halves), 2 >> halves);
        let slab = warp::uniform(thread::index() / WARP) * each;
        let strip = Strip { head: item % heads, start: first + slab / SLABS as u32 * STRIP };
        Self {
            row: item / heads,
            strip,
            slabs: slab % SLABS as u32..slab % SLABS as u32 + each,
            rows,
        }
    }

    /// The warp's share of those rows, when they are only zeroed or prefetched.
    #[inline(always)]
    fn share(&self) -> Range<u32> {
        let each = (self.rows.end - self.rows.start) / WARPS;
        let first = self.rows.start + thread::index() / WARP * each;
        first..first + each
    }
}

/// The kernel, for the state type whose discriminant is `STATE`. The grid has a block for each head or strip
/// of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say, with this kernel's sizes and type. The states, the ring and the rows of q, k, v
/// and `out` must be dense and aligned to 16 bytes, and `out` of the type of v.
#[inline(always)]
pub unsafe fn run<const STATE: u32>(step: &Step) {
    let (problem @ Problem { pool, sizes, .. }, dtype) =
        (&step.problem, const { DType::of_state(STATE) });
    let (part, shared, kind) =
        (Part::of(step), Smem::<Layout>::whole(), (problem.recurrence, problem.k.dtype));
    let head = part.strip.head;
    if let Some(slot) = step.likely_source(part.row) {
        // SAFETY: a row with a likely source is in the batch, that slot is in range, and any cursor is clamped.
        unsafe {
            step.prefetch_inputs(part.row, head);
            prefetch_state(step, &part, slot, dtype);
            if step.form == Form::Replay && pool.pages.cursors == Cursors::Own {
                let Cursor { start, live, .. } = pool.pages.likely_cursor(slot);
                history::prefetch(&Ring::new(&pool.pages, slot, start, sizes, head, kind), live);
            }
        }
    }
    sync::grid_dependency_wait();
    // SAFETY: the head and the rows are the state's.
    let Some(work) = (unsafe { step.work::<false>(part.row, head, part.share()) }) else {
        return;
    };
    if thread::block() >= step.early_blocks {
        // SAFETY: the work's slot exists.
        unsafe { prefetch_state(step, &part, work.source, dtype) };
    }
    let (column, mut done) = (history::own_column(dtype), 0);
    let pass_after =
        |done: u32| Pass { head, start: work.start + done, len: PASS_TOKENS.min(work.len - done) };
    // SAFETY: the column is in range.
    let mut own = unsafe { Column::fetch(problem, pass_after(0), column) };
    let mut page = step.page(work);
    // SAFETY: the same head and rows.
    if unsafe { step.refuses(work, page, head, part.share()) } {
        return;
    }
    let (Cursor { start, live, .. }, flushes) = (page.cursor, step.flushes(work, page.cursor));
    // The cursors that are moved have nothing pending by now, which frees a register.
    page.cursor.pending = 0;
    let ring = Ring::new(&step.appended, step.page_index(work), start, sizes, head, kind);
    // A later pass reads the new entries back, so each block then writes all of them that it needs.
    let has_passes = work.len > PASS_TOKENS || step.is_linear();
    let is_first = part.rows.start == 0;
    let has_key = has_passes || is_first && head.is_multiple_of(sizes.heads_per_group);
    let has_gate =
        (has_passes || is_first) && (problem.recurrence == Recurrence::Kda || column == 0);
    loop {
        let (pass, is_flush) = (pass_after(done), done == work.len);
        let count = live + if is_flush { u32::from(step.is_linear()) } else { done };
        let to = Appended { ring: &ring, first_entry: live + done, column, has_key, has_gate };
        // SAFETY: the ring has the live entries and those of the earlier passes, and room for a step beyond its window.
        unsafe {
            shared.history().stage(&ring, count, dtype, part.rows.contains(&thread::index()));
            shared.tokens().stage(problem, &own, pass.len, to);
        }
        sync::block();
        // Every warp has read the cursor by now.
        let ticket = (done == 0 && thread::index() < WARP).then(|| step.count_reader(work));
        let stores = flushes && (is_flush || !has_passes);
        // SAFETY: the work and the pass are the step's, and the ring has room.
        unsafe {
            advance(step, (work, &part, dtype), (pass, own.beta.get()), (&ring, count), stores)
        };
        if let Some(ticket) = ticket {
            step.move_cursor(
                work,
                page,
                work.len,
                (ticket, sizes.heads << u32::from(step.splits_strips)),
            );
        }
        done += pass.len;
        if done == work.len && (stores || !flushes) {
            return;
        }
        // SAFETY: the column is in range.
        own = unsafe { Column::fetch(problem, pass_after(done), column) };
        sync::block();
    }
}

/// Runs a staged pass on the warp's slabs. `beta` is token `seat`'s, and `count` entries are staged.
///
/// # Safety
/// As for [`run`], with the work, the part and the pass the step's, and room in the ring.
#[inline(always)]
unsafe fn advance(
    step: &Step,
    (work, part, dtype): (Work, &Part, DType),
    (pass, beta): (Pass, f32),
    (ring, count): (&Ring, u32),
    stores: bool,
) {
    let (problem @ Problem { pool, sizes, .. }, shared) = (&step.problem, Smem::<Layout>::whole());
    let (mut index, has_token) = (part.slabs.start, seat() < pass.len);
    while index < warp::opaque(part.slabs.end) {
        // Registers are short, so this is made afresh for each use.
        let lane_rows =
            || LaneRows::<RUNS>::new(pool, sizes, warp::opaque(work.source), part.strip, dtype);
        let row = part.strip.own_row(sizes) + 2 * index;
        let at =
            |array: &Array<3>| array.at([pass.start + seat(), pass.head, 0]) + u64::from(2 * row);
        // SAFETY: the slot and the slab exist, and only the pass's tokens are read.
        let (stored, v) =
            unsafe { (lane_rows().load_slab(index), memory::load_if(has_token, at(&problem.v))) };
        let slab = shared.history().fold(dtype, &stored, row, count);
        let weights = shared.tokens().weights(problem, beta);
        let [x, out] =
            weights.solve(shared.tokens().read(&slab), unpack(problem.v.dtype, v), pass.len);
        if has_token {
            // SAFETY: the token is the pass's, and follows the staged entries.
            unsafe {
                memory::store(ring.x(count + seat(), row), x);
                memory::store(at(&problem.out), pack(problem.v.dtype, out));
            }
        }
        if stores {
            let mut peak = Peak::NONE;
            // SAFETY: it goes where it came from.
            unsafe {
                store_slab(
                    lane_rows(),
                    2 * index,
                    &slab,
                    || step.dither_for(work.source),
                    &mut peak,
                )
            };
            peak.report(problem.packing.status, work.row);
        }
        index += 1;
    }
}

/// # Safety
/// As for [`run`], with the slot in range.
#[inline(always)]
unsafe fn prefetch_state(step: &Step, part: &Part, slot: u32, dtype: DType) {
    let (Problem { pool, sizes, .. }, rows) = (&step.problem, part.share());
    // SAFETY: the slot and the rows exist, with scales if they have 8 bits.
    unsafe {
        if codes::is_scaled(dtype) {
            memory::prefetch(pool.pages.scale(slot, part.strip.head * DIM + rows.start));
        }
        prefetch_rows(pool, sizes, slot, part.strip.head, rows);
    }
}
