//! Cuts sequences into *segments*, when their heads are too few to fill the card.
//!
//! A segment turns S into `S T + Z`. Its *transfer* T is what it makes of the identity when v is 0, and Z what it
//! makes of zero. So three launches take the place of one:
//!
//! | Launch | Does |
//! |---|---|
//! | the prefill | runs the first segment, and finds Z and T for each other but the last |
//! | [`join`] | turns each Z into the state at its segment's end |
//! | the prefill again | runs each later segment from there |

use crate::abi::Array;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, sync};
use crate::ops::delta::DIM;
use crate::recurrence::conveyor::{CHUNK, Order, Task};
use crate::recurrence::schedule::Sequence;
use crate::tile::{Smem, shared_layout, unrolled};

/// The most that a sequence may have.
pub const MAX_SEGMENTS: u32 = 16;

/// How every sequence of a call is cut.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Segments {
    /// 1, or 3 to [`MAX_SEGMENTS`].
    pub count: u32,
    /// Slots of f32, [`Self::matrices`] for each row: the first segment's state, and then Z and T in turn.
    pub workspace: Array<2>,
    /// Whether this is the launch after the join.
    pub are_joined: bool,
}

impl Segments {
    /// Sequences stay whole.
    pub const NONE: Self = Self { count: 1, workspace: Array::ABSENT, are_joined: false };

    /// How many the first launch leaves for each head of each row.
    #[inline(always)]
    pub fn matrices(&self) -> u32 {
        2 * self.count - 3
    }

    /// The items that one head of one row has.
    #[inline(always)]
    pub fn items(&self) -> u32 {
        match (self.count, self.are_joined) {
            (1, _) => 1,
            (_, false) => self.matrices(),
            (_, true) => self.count - 1,
        }
    }

    /// What the `index`th of those does with a sequence.
    #[inline(always)]
    pub(super) fn task(&self, index: u32, sequence: &Sequence) -> Task {
        let (tokens, whole @ Task { source, .. }) = (sequence.tokens(), Task::whole(sequence));
        if self.count == 1 {
            return whole;
        }
        let chunks = (tokens.end - tokens.start) / CHUNK;
        let bound = |segment: u32| match segment < self.count {
            true => tokens.start + chunks * segment / self.count * CHUNK,
            false => whole.end,
        };
        let slot = |matrix: u32| Order::ASIDE | (sequence.row * self.matrices() + matrix);
        let (segment, source, result) = match (self.are_joined, index) {
            (false, 0) => (0, source, slot(0)),
            (false, _) => {
                let source = if index % 2 == 1 { Order::ZERO } else { Order::IDENTITY };
                (index.div_ceil(2), source, slot(index))
            }
            (true, _) => (index + 1, slot((2 * index).saturating_sub(1)), Order::NONE),
        };
        // After a first segment's, a result is all that a task gives.
        let silent_until = if result != Order::NONE && segment > 0 { u32::MAX } else { 0 };
        Task { start: bound(segment), end: bound(segment + 1), silent_until, source, result }
    }
}

/// Warps in a block of [`join`], and its rows of a head.
pub const JOIN_ROWS: u32 = 8;
const ROWS: usize = JOIN_ROWS as usize;
/// The rows of T that each of those warps has.
const DEPTH: usize = DIM as usize / ROWS;

type Line = [[f32; 4]; WARP as usize];

shared_layout! {
    #[repr(align(16))]
    struct JoinLayout {
        state: [Line; ROWS],
        /// By row, and then by the warp that summed them.
        shares: [[Line; ROWS]; ROWS],
    }
}

/// [`join`]'s shared memory.
#[repr(transparent)]
pub struct JoinShared(JoinLayout);

/// [`join`]'s parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct JoinParams {
    /// At least three.
    pub segments: Segments,
    /// In a slot.
    pub heads: u32,
}

/// The middle kernel, in f32. The grid has a block for each [`JOIN_ROWS`] of each head of each row.
///
/// # Safety
/// The workspace must be as its field says, and aligned to 16 bytes.
#[inline(always)]
pub unsafe fn join(JoinParams { segments, heads }: &JoinParams) {
    let (shared, lane, warp) =
        (Smem::<JoinLayout>::whole(), thread::lane(), thread::index() / WARP);
    let (item, own_row) =
        (thread::block() / (DIM / JOIN_ROWS), thread::block() * JOIN_ROWS % DIM + warp);
    let at = |matrix: u32, row: u32| {
        let first = (item % heads * DIM + row) * DIM + 4 * lane;
        segments.workspace.at([item / heads * segments.matrices() + matrix, first])
    };
    // SAFETY: each use below is of a matrix and a row that the head has.
    let load = |address: u64| unsafe { memory::load::<[f32; 4]>(address) };
    sync::grid_dependency_wait();
    let (mut state, mut z) = (load(at(0, own_row)), 1);
    while z < segments.matrices() {
        let (mut transfer, first) = ([[0.0; 4]; DEPTH], at(z + 1, DEPTH as u32 * warp));
        unrolled::<DEPTH>(|k| transfer[k] = load(first + 4 * u64::from(DIM) * k as u64));
        shared.state().at(warp).at(lane).store(state);
        state = load(at(z, own_row));
        sync::block();
        unrolled::<ROWS>(|row| {
            let (line, mut sums) = (shared.state().at(row as u32), [0.0; 4]);
            unrolled::<DEPTH>(|k| {
                let factor = line.at(DEPTH as u32 / 4 * warp + k as u32 / 4).load()[k % 4];
                sums = core::array::from_fn(|i| math::fma(factor, transfer[k][i], sums[i]));
            });
            shared.shares().at(row as u32).at(warp).at(lane).store(sums);
        });
        sync::block();
        unrolled::<ROWS>(|from| {
            let share = shared.shares().at(warp).at(from as u32).at(lane).load();
            state = core::array::from_fn(|i| state[i] + share[i]);
        });
        // SAFETY: it was loaded from there, by this thread alone.
        unsafe { memory::store(at(z, own_row), state) };
        z += 2;
    }
}
