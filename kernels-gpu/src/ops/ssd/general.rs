//! The recurrence token by token in f32, for any shape, stride and alignment.
//!
//! A block takes up to 32 rows of one head's state, which it keeps in shared memory. A lane owns a
//! row and a warp every eighth column. For each chunk of 16 tokens a thread runs each of its
//! elements through all 16, and the warps' shares of the outputs are then added in a fixed order.

use super::Problem;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, sync};
use crate::recurrence::held::Held;
use crate::recurrence::schedule::{Chunk, Row};
use crate::tile::{Smem, scalar, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = WARPS * WARP;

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
    /// Rows of the state that a block takes: fewer than a warp's worth if those would not fit.
    pub rows_per_block: u32,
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
        /// The block's rows of the state.
        state: [f32; 0],
    }
}

/// One block's work: some rows of one head. Only [`run`] makes one, so its indices are in range.
struct Block<'a> {
    problem: &'a Problem,
    shared: Smem<Shared>,
    held: Held<'a, WARPS>,
}

/// The kernel. The grid has a block for each `rows_per_block` of each head of the packing's `rows()`.
///
/// # Safety
/// The problem must be as its fields say.
#[inline(always)]
pub unsafe fn run(params: &Params) {
    let problem = &params.problem;
    let shared = Smem::<Shared>::whole();
    // SAFETY: the pool and the sizes are one problem's.
    let held = unsafe {
        Held::of_block(&problem.pool, &problem.sizes, params.rows_per_block, shared.state())
    };
    let block = Block { problem, shared, held };
    // SAFETY: the grid has only the packing's rows.
    match unsafe { Row::read(&problem.packing, &problem.pool, held.batch_row) } {
        Row::Zero(tokens) => {
            for token in (tokens.start + warp()..tokens.end).step_by(WARPS as usize) {
                block.write_output(token, 0.0);
            }
        }
        Row::Scan(mut sequence) => {
            // SAFETY: the schedule checked the slot.
            unsafe { held.load(sequence.source) };
            while let Some(chunk) =
                sequence.next_chunk::<{ CHUNK as u32 }>(&problem.packing, &problem.pool)
            {
                block.scan(chunk);
                if let Some(slot) = chunk.store {
                    // SAFETY: the schedule checked the slot.
                    unsafe { held.replace(slot) }.report(problem.packing.status, sequence.row);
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
            let columns = if self.held.has_row() { PANEL.min(dstate - panel) } else { 0 };
            for column in (warp()..columns).step_by(WARPS as usize) {
                let b = load_chunk(self.shared.b().at(column));
                let c = load_chunk(self.shared.c().at(column));
                let element = self.held.element(thread::lane(), panel + column);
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
                    problem.dt.fetch_if(live, [token, self.held.head]),
                    problem.dt_bias.fetch_if(true, [self.held.head]),
                    problem.a.fetch_if(true, [self.held.head]),
                    problem.x.fetch_if(live && self.held.has_row(), self.held.index(token)),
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
        let group = self.held.head / problem.sizes.heads_per_group;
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
        if !self.held.has_row() {
            return;
        }
        let (problem, index) = (self.problem, self.held.index(token));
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
        if self.held.has_row() {
            // SAFETY: every caller has its token from the schedule, and this lane has a row.
            unsafe { self.problem.out.set_float(self.held.index(token), value) };
        }
    }
}
