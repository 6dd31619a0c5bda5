//! The rule token by token in f32, for any shape, stride and alignment: prefill, and every form of step.
//!
//! A block is one warp, which holds up to 32 rows of one head's state. The lanes stage a token's columns
//! together, and each then runs its own row alone. A token's bits are the same in every form.

use super::{Problem, Step, inverse_length};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, warp};
use crate::recurrence::fold;
use crate::recurrence::held::Held;
use crate::recurrence::ring::{History, Ring};
use crate::recurrence::schedule::Row;
use crate::recurrence::step::Form;
use crate::tile::{Smem, reduce, scalar, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = WARP;

/// Any size would do: chunks only lead to the places where a state is stored.
const CHUNK: u32 = 1 << 16;

/// What one token has for one column of the state: k, q, g and `exp(g)`.
pub type Column = [f32; 4];

/// The prefill's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The call.
    pub problem: Problem,
    /// Rows of the state that a block takes: fewer than a warp's worth if those would not fit.
    pub rows_per_block: u32,
}

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// The fold's.
        fold: fold::general::Shared,
        /// The token in hand, and after that the block's rows of the state.
        columns: [Column; 0],
    }
}

/// The prefill. The grid has a block for each `rows_per_block` of each head of the packing's `rows()`.
///
/// # Safety
/// The problem must be as its fields say.
#[inline(always)]
pub unsafe fn prefill(Params { problem, rows_per_block }: &Params) {
    let Problem { packing, pool, .. } = problem;
    // SAFETY: the problem is as its fields say.
    let block @ Block { held, .. } = unsafe { Block::new(problem, *rows_per_block) };
    // SAFETY: the grid has only the packing's rows.
    match unsafe { Row::read(packing, pool, held.batch_row) } {
        // SAFETY: the schedule checked the tokens.
        Row::Zero(tokens) => tokens.for_each(|token| unsafe { block.write_output(token, 0.0) }),
        Row::Scan(mut sequence) => {
            // SAFETY: the schedule checked the slot.
            unsafe { held.load(sequence.source) };
            while let Some(chunk) = sequence.next_chunk::<CHUNK>(packing, pool) {
                for token in chunk.start..chunk.start + chunk.len {
                    // SAFETY: the schedule checked the token.
                    unsafe { block.advance(token) };
                }
                if let Some(slot) = chunk.store {
                    // SAFETY: the schedule checked the slot.
                    unsafe { held.replace(slot) }.report(packing.status, sequence.row);
                }
            }
        }
    }
}

/// The step. Its grid is the prefill's, by `warp_rows`.
///
/// # Safety
/// The step must be as its fields say.
#[inline(always)]
pub unsafe fn step(step: &Step) {
    let problem @ Problem { packing, sizes, .. } = &step.problem;
    // SAFETY: the problem is as its fields say.
    let block @ Block { held, .. } = unsafe { Block::new(problem, step.warp_rows) };
    let (head, rows) = (held.head, held.first..held.first + held.rows);
    // SAFETY: the head and the rows are the block's.
    let Some(work) = (unsafe { step.work::<true>(held.batch_row, head, rows.clone()) }) else {
        return;
    };
    let page = step.page(work);
    // SAFETY: the same head and rows.
    if unsafe { step.refuses(work, page, head, rows) } {
        return;
    }
    let (cursor, kind) = (page.cursor, (problem.recurrence, problem.k.dtype));
    let ring = Ring::new(&step.appended, step.page_index(work), cursor.start, sizes, head, kind);
    // SAFETY: the ring is the work's, with its cursor inside it, and the work's slot is in range.
    unsafe { held.load_folded(work.source, &History::new(ring, cursor.live, 0.0)) };
    // SAFETY: each slot that this is given has been checked.
    let store =
        |slot| unsafe { held.store(slot, step.dither_for(slot)) }.report(packing.status, work.row);

    let flushes = step.flushes(work, cursor);
    if flushes && !step.is_linear() {
        store(work.source);
    }
    for t in 0..work.len {
        // SAFETY: the token is the row's.
        let x = unsafe { block.advance(work.start + t) };
        let slot = if step.form == Form::Plain {
            // SAFETY: the same token.
            unsafe { step.slot_after(work, t) }
        } else {
            // SAFETY: the same token, and a ring has room for a step beyond its window.
            unsafe { block.append(&ring, cursor.live + t, work.start + t, x) };
            (flushes && step.is_linear()).then_some(work.source)
        };
        if let Some(slot) = slot {
            store(slot);
        }
    }
    if step.form != Form::Plain {
        let readers = sizes.heads * sizes.headdim.div_ceil(step.warp_rows);
        step.move_cursor(work, page, work.len, (step.count_reader(work), readers));
    } else if head == 0 && held.first == 0 {
        step.mark_stored(work);
    }
}

/// One block's work.
#[derive(Clone, Copy)]
struct Block<'a> {
    problem: &'a Problem,
    held: Held<'a, 1>,
    group: u32,
    alpha: f32,
}

#[inline(always)]
fn staged(column: u32) -> Smem<Column> {
    Smem::<Shared>::whole().columns().at(column)
}

impl<'a> Block<'a> {
    /// # Safety
    /// The problem must be as its fields say.
    #[inline(always)]
    unsafe fn new(problem: &'a Problem, rows_per_block: u32) -> Self {
        let Problem { pool, sizes, a_log, .. } = problem;
        // SAFETY: the pool and the sizes are one problem's, and the head is a remainder by its heads.
        unsafe {
            let held = Held::of_block(pool, sizes, rows_per_block, staged(sizes.dstate).offset(0));
            let alpha = scalar::exp(a_log.float([held.head]));
            Self { problem, held, group: held.head / sizes.heads_per_group, alpha }
        }
    }

    /// Stages a token's columns, and gives what normalises its key and its query.
    ///
    /// # Safety
    /// The token must be in range.
    #[inline(always)]
    unsafe fn stage(&self, token: u32) -> [f32; 2] {
        let (problem, head, mut squares) = (self.problem, self.held.head, [0.0; 2]);
        for column in (thread::lane()..problem.sizes.dstate).step_by(WARP as usize) {
            // SAFETY: the token, the head, its group and the column are in range.
            let (k, q, gate, bias) = unsafe {
                (
                    problem.k.fetch_if(true, [token, self.group, column]),
                    problem.q.fetch_if(true, [token, self.group, column]),
                    problem.gate.fetch_if(true, [token, head, column]),
                    problem.dt_bias.fetch_if(true, [head, column]),
                )
            };
            let (k, q, g) =
                (k.get(), q.get(), problem.log_decay(self.alpha, gate.get() + bias.get()));
            staged(column).store([k, q, g, scalar::exp(g)]);
            squares = [math::fma(k, k, squares[0]), math::fma(q, q, squares[1])];
        }
        [inverse_length(reduce::warp_sum(squares[0])), inverse_length(reduce::warp_sum(squares[1]))]
    }

    /// Runs one token, and writes its output. It gives this lane's x: its u over the key's length.
    ///
    /// # Safety
    /// The token must be in range.
    #[inline(always)]
    unsafe fn advance(&self, token: u32) -> f32 {
        let (problem, held) = (self.problem, &self.held);
        // SAFETY: the token and the head are in range, and only a lane that has a row reads v.
        let (v, beta, [of_key, of_query]) = unsafe {
            (
                problem.v.fetch_if(held.has_row(), held.index(token)),
                problem.beta.fetch_if(true, [token, held.head]),
                self.stage(token),
            )
        };
        // Other lanes staged the columns, and loaded or stored this one's row.
        warp::sync();
        let columns = if held.has_row() { problem.sizes.dstate } else { 0 };
        let element = |column| held.element(thread::lane(), column);
        let mut read = 0.0;
        for column in 0..columns {
            let [k, _, _, decay] = staged(column).load();
            read = math::fma(element(column).load() * decay, k, read);
        }
        let u = problem.beta_scale * scalar::sigmoid(beta.get()) * (v.get() - read * of_key);
        let (x, mut out) = (u * of_key, 0.0);
        for column in 0..columns {
            let [k, q, _, decay] = staged(column).load();
            let state = math::fma(x, k, element(column).load() * decay);
            element(column).store(state);
            out = math::fma(state, q, out);
        }
        // SAFETY: the token is in range.
        unsafe { self.write_output(token, out * of_query * problem.scale) };
        // They will store that row, and stage the next token.
        warp::sync();
        x
    }

    /// Writes the token that has just run as an entry of a ring.
    ///
    /// # Safety
    /// The token must be in range, and the ring this head's, with that entry.
    #[inline(always)]
    unsafe fn append(&self, ring: &Ring, entry: u32, token: u32, x: f32) {
        let (Problem { k, sizes, recurrence, .. }, held) = (self.problem, &self.held);
        if held.has_row() {
            // SAFETY: the entry has an x for each of the head's rows.
            unsafe { memory::store(ring.x(entry, held.first + thread::lane()), x) };
        }
        let columns = if held.first == 0 { sizes.dstate } else { 0 };
        for column in (thread::lane()..columns).step_by(WARP as usize) {
            if column < recurrence.decays(sizes.dstate) {
                // SAFETY: the entry has this many decays.
                unsafe { memory::store(ring.log_decay(entry, column), staged(column).load()[2]) };
            }
            if held.head.is_multiple_of(sizes.heads_per_group) {
                // SAFETY: the entry and the token have this column.
                unsafe {
                    memory::store::<u16>(
                        ring.b(entry, column),
                        memory::load(k.at([token, self.group, column])),
                    );
                }
            }
        }
    }

    /// # Safety
    /// The token must be in range.
    #[inline(always)]
    unsafe fn write_output(&self, token: u32, value: f32) {
        if self.held.has_row() {
            // SAFETY: the token is in range, and this lane has a row.
            unsafe { self.problem.out.set_float(self.held.index(token), value) };
        }
    }
}
