//! The recurrence token by token in f32, for any shape, stride and alignment.
//!
//! A block takes up to 32 rows of one head's state, which it keeps in shared memory. A lane owns a
//! row and a warp every eighth column. For each chunk of 16 tokens a thread runs each of its
//! elements through all 16, and the warps' shares of the outputs are then added in a fixed order.

use super::Problem;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, sync};
use crate::recurrence::dither::Dither;
use crate::recurrence::overflow::Peak;
use crate::recurrence::row::StoredRow;
use crate::recurrence::schedule::{Chunk, Row};
use crate::tile::{Smem, scalar, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = WARPS * WARP;
/// The most rows of the state that a block can take.
pub const MAX_ROWS: u32 = WARP;

const WARPS: u32 = 8;
const CHUNK: usize = 16;
/// Columns of B and C staged at a time.
const PANEL: u32 = 64;

/// One value for each token of a chunk, with padding that spreads neighbours over the banks.
type ByToken = [f32; CHUNK + 4];

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The call.
    pub problem: Problem,
    /// Rows of the state that a block takes: fewer than [`MAX_ROWS`] if those would not fit.
    pub rows_per_block: u32,
}

impl Params {
    /// The shared memory that the launch must add for each of a block's rows.
    pub fn row_bytes(dstate: u32) -> usize {
        (dstate as usize | 1) * size_of::<f32>()
    }

    /// Blocks that one head takes.
    #[inline(always)]
    pub fn blocks_per_head(&self) -> u32 {
        self.problem.sizes.headdim.div_ceil(self.rows_per_block)
    }
}

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// B, by column.
        b: [ByToken; PANEL as usize],
        /// C, by column.
        c: [ByToken; PANEL as usize],
        /// `δ x`, by row.
        input: [ByToken; WARP as usize],
        /// `exp(A δ)`.
        decay: ByToken,
        /// Each warp's share of `S C`, by token and row.
        shares: [[[f32; WARP as usize]; CHUNK]; WARPS as usize],
        /// The block's rows of the state, an odd distance apart.
        state: [f32; 0],
    }
}

/// One block's work: some rows of one head. Only [`run`] makes one, so its indices are in range.
struct Block<'a> {
    problem: &'a Problem,
    shared: Smem<Shared>,
    head: u32,
    first_row: u32,
    rows: u32,
}

/// The kernel. The grid has `rows() * heads * blocks_per_head()` blocks.
///
/// # Safety
/// The problem must be as its fields say.
#[inline(always)]
pub unsafe fn run(params: &Params) {
    let problem = &params.problem;
    let item = thread::block() / params.blocks_per_head();
    let first_row = thread::block() % params.blocks_per_head() * params.rows_per_block;
    let block = Block {
        problem,
        shared: Smem::whole(),
        head: item % problem.sizes.heads,
        first_row,
        rows: params.rows_per_block.min(problem.sizes.headdim - first_row),
    };
    // SAFETY: the grid has only the packing's rows.
    match unsafe { Row::read(&problem.packing, &problem.pool, item / problem.sizes.heads) } {
        Row::Zero(tokens) => {
            for token in (tokens.start + warp()..tokens.end).step_by(WARPS as usize) {
                block.write_output(token, 0.0);
            }
        }
        Row::Scan(mut sequence) => {
            block.load_state(sequence.source);
            while let Some(chunk) =
                sequence.next_chunk::<{ CHUNK as u32 }>(&problem.packing, &problem.pool)
            {
                block.scan(chunk);
                if let Some(slot) = chunk.store {
                    block.store_state(sequence.row, slot);
                }
            }
        }
    }
}

#[inline(always)]
fn warp() -> u32 {
    thread::index() / WARP
}

#[inline(always)]
fn load_chunk(values: Smem<ByToken>) -> [f32; CHUNK] {
    let mut all = [0.0; CHUNK];
    for first in (0..CHUNK).step_by(4) {
        let four: [f32; 4] = values.at(first as u32).offset(0).load();
        all[first..first + 4].copy_from_slice(&four);
    }
    all
}

impl Block<'_> {
    #[inline(always)]
    fn element(&self, row: u32, column: u32) -> Smem<f32> {
        self.shared.state().at(row * (self.problem.sizes.dstate | 1) + column)
    }

    #[inline(always)]
    fn has_row(&self) -> bool {
        thread::lane() < self.rows
    }

    /// The index of this lane's row in x, z and out.
    #[inline(always)]
    fn index(&self, token: u32) -> [u32; 3] {
        [token, self.head, self.first_row + thread::lane()]
    }

    /// A row's index among all the rows of a slot.
    #[inline(always)]
    fn slot_row(&self, row: u32) -> u32 {
        self.head * self.problem.sizes.headdim + self.first_row + row
    }

    #[inline(always)]
    fn load_state(&self, source: Option<u32>) {
        let (pool, dstate) = (&self.problem.pool, self.problem.sizes.dstate);
        for row in (warp()..self.rows).step_by(WARPS as usize) {
            // SAFETY: the schedule checked the slot.
            let stored = source
                .map(|slot| unsafe { StoredRow::new(pool, slot, self.slot_row(row), dstate) });
            for column in (thread::lane()..dstate).step_by(WARP as usize) {
                self.element(row, column).store(stored.map_or(0.0, |stored| stored.get(column)));
            }
        }
    }

    #[inline(always)]
    fn store_state(&self, batch_row: u32, slot: u32) {
        let mut peak = Peak::NONE;
        let (pool, dstate) = (&self.problem.pool, self.problem.sizes.dstate);
        for row in (warp()..self.rows).step_by(WARPS as usize) {
            let value = |column| self.element(row, column).load();
            // SAFETY: the schedule checked the slot, and the row is one of the block's.
            unsafe { StoredRow::new(pool, slot, self.slot_row(row), dstate) }.set(
                Dither::NONE,
                &mut peak,
                value,
            );
        }
        peak.report(self.problem.packing.status, batch_row);
        if self.slot_row(0) == 0 && thread::index() == 0 {
            // SAFETY: the schedule checked the slot.
            unsafe { pool.pages.note_replaced(slot) };
        }
    }

    /// Advances the state over one chunk and writes its outputs.
    #[inline(always)]
    fn scan(&self, chunk: Chunk) {
        self.stage_inputs(chunk);
        sync::block();
        let decay = load_chunk(self.shared.decay());
        let input = load_chunk(self.shared.input().at(thread::lane()));
        let mut share = [0.0; CHUNK];

        let dstate = self.problem.sizes.dstate;
        for panel in (0..dstate).step_by(PANEL as usize) {
            self.stage_panel(chunk, panel);
            sync::block();
            let columns = if self.has_row() { PANEL.min(dstate - panel) } else { 0 };
            for column in (warp()..columns).step_by(WARPS as usize) {
                let b = load_chunk(self.shared.b().at(column));
                let c = load_chunk(self.shared.c().at(column));
                let element = self.element(thread::lane(), panel + column);
                let mut state = element.load();
                for t in 0..CHUNK {
                    state = math::fma(input[t], b[t], state * decay[t]);
                    share[t] = math::fma(state, c[t], share[t]);
                }
                element.store(state);
            }
            sync::block();
        }

        for t in 0..CHUNK {
            self.shared.shares().at(warp()).at(t as u32).at(thread::lane()).store(share[t]);
        }
        sync::block();
        for t in (warp()..chunk.len).step_by(WARPS as usize) {
            self.finish_token(chunk.start + t, t);
        }
    }

    /// Stages `decay` and `input`. Past the chunk's end they leave the state's bits as they are:
    /// times 1, plus -0.
    #[inline(always)]
    fn stage_inputs(&self, chunk: Chunk) {
        let problem = self.problem;
        for t in (warp()..CHUNK as u32).step_by(WARPS as usize) {
            let (live, token) = (t < chunk.len, chunk.start + t);
            // SAFETY: the schedule checked the chunk's tokens, and only those are read.
            let (dt, bias, a, x) = unsafe {
                (
                    problem.dt.fetch_if(live, [token, self.head]),
                    problem.dt_bias.fetch_if(true, [self.head]),
                    problem.a.fetch_if(true, [self.head]),
                    problem.x.fetch_if(live && self.has_row(), self.index(token)),
                )
            };
            let step = problem.step_size(dt.get() + bias.get());
            let input = if live { step * x.get() } else { -0.0 };
            self.shared.input().at(thread::lane()).at(t).store(input);
            if thread::lane() == 0 {
                let decay = if live { scalar::exp(a.get() * step) } else { 1.0 };
                self.shared.decay().at(t).store(decay);
            }
        }
    }

    /// Stages columns `panel..panel + PANEL` of B and C, with zeros past the edges.
    #[inline(always)]
    fn stage_panel(&self, chunk: Chunk, panel: u32) {
        let problem = self.problem;
        let group = self.head / problem.sizes.heads_per_group;
        let column = thread::index() % PANEL;
        for pass in 0..CHUNK as u32 * PANEL / THREADS {
            let t = pass * (THREADS / PANEL) + thread::index() / PANEL;
            let live = t < chunk.len && panel + column < problem.sizes.dstate;
            let index = [chunk.start + t, group, panel + column];
            // SAFETY: only the chunk's tokens and the state's columns are read.
            let (b, c) =
                unsafe { (problem.b.fetch_if(live, index), problem.c.fetch_if(live, index)) };
            self.shared.b().at(column).at(t).store(b.get());
            self.shared.c().at(column).at(t).store(c.get());
        }
    }

    /// Adds up the shares of the chunk's token `t`, applies D and z, and writes the output.
    #[inline(always)]
    fn finish_token(&self, token: u32, t: u32) {
        if !self.has_row() {
            return;
        }
        let (problem, index) = (self.problem, self.index(token));
        // SAFETY: the schedule checked the token, and this lane has a row.
        let (x, z, d) = unsafe {
            (problem.x.float(index), problem.z.float(index), problem.d.float([index[1], index[2]]))
        };
        let mut y = d * x;
        for warp in 0..WARPS {
            y += self.shared.shares().at(warp).at(t).at(thread::lane()).load();
        }
        self.write_output(token, if problem.z.is_present() { y * scalar::silu(z) } else { y });
    }

    #[inline(always)]
    fn write_output(&self, token: u32, value: f32) {
        if self.has_row() {
            // SAFETY: every caller has its token from the schedule, and this lane has a row.
            unsafe { self.problem.out.set_float(self.index(token), value) };
        }
    }
}
