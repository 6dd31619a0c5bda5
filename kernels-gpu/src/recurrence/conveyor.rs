//! The ring of stages in the prefills whose chunks are 16 tokens. A chunk passes through three roles:
//!
//! | Warps | Job | Waits for | Then signals |
//! |---|---|---|---|
//! | *loaders* | each walks the schedule, and they start the chunks' loads in turn | `empty`, a lap before | `loaded` |
//! | a few *makers* | take chunks in turn, and work out all that needs no state | `loaded` | `full` |
//! | the *carriers* | each owns 16 rows of the state, and moves them over every chunk | `full` | `empty` |
//!
//! It runs on from one of a block's *items* to the next. An `sm_90a` build loads by TMA, and any other by `cp.async`.

use core::mem::replace;
use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::schedule::{Chunk, Packing, Sequence};
use crate::abi::{Array, Pool};
use crate::isa::target::{self, Target};
use crate::isa::thread::{self, WARP};
use crate::isa::{mbarrier, memory, warp};
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::{Smem, matrix, shared_layout};

/// Tokens in a full chunk.
pub const CHUNK: u32 = matrix::TOKENS as u32;

/// Where a stage's tokens are.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Place {
    pub start: u32,
    pub len: u32,
    /// The item's, among all of a slot's.
    pub first_row: u32,
    /// `len`, or 0 if their outputs are not wanted.
    pub outputs: u32,
}

/// What the carriers do with the state around a stage's tokens.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Order {
    /// A slot to load it from first, or one of the constants.
    pub source: u32,
    /// A slot to store it in afterwards, or [`Self::NONE`].
    pub destination: u32,
    /// The row to blame if it overflows.
    pub batch_row: u32,
    /// Chunks that the order covers, each like the first and right after the last.
    pub chunks: u32,
}

impl Order {
    pub const NONE: u32 = u32::MAX;
    /// The state starts from zero.
    pub const ZERO: u32 = u32::MAX - 1;
    /// The work has ended.
    pub const STOP: u32 = u32::MAX - 2;
    /// The state starts from the identity, and the tokens add nothing to it.
    pub const IDENTITY: u32 = u32::MAX - 3;
    /// Marks a place of the kernel's own, instead of one of the pool's slots.
    pub const ASIDE: u32 = 1 << 31;
}

/// An item's share of a sequence: the chunks that start in `start..end`.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub start: u32,
    pub end: u32,
    /// Chunks that start before this have no outputs, and store nothing.
    pub silent_until: u32,
    /// As an [`Order`]'s.
    pub source: u32,
    /// The place for the state after them, or [`Order::NONE`].
    pub result: u32,
}

impl Task {
    /// All of a sequence.
    #[inline(always)]
    pub fn whole(sequence: &Sequence) -> Self {
        let source = sequence.source.unwrap_or(Order::ZERO);
        Self {
            start: sequence.tokens().start,
            end: u32::MAX,
            silent_until: 0,
            source,
            result: Order::NONE,
        }
    }
}

/// A loader's place among the block's chunks.
pub(crate) struct Loader {
    /// Chunks so far.
    count: u32,
    /// The next that is its own.
    own: u32,
    loaders: u32,
}

impl Loader {
    /// There may be as many as there are stages.
    #[inline(always)]
    pub fn new(loader: u32, loaders: u32) -> Self {
        Self { count: 0, own: loader, loaders }
    }
}

shared_layout! {
    #[repr(align(16))]
    pub(crate) struct Conveyor<const STAGES: usize> {
        places: [Place; STAGES],
        orders: [Order; STAGES],
        loaded: [Barrier; STAGES],
        full: [Barrier; STAGES],
        empty: [Barrier; STAGES],
    }
}

impl<const STAGES: usize> Smem<Conveyor<STAGES>> {
    /// One thread calls this, before the block passes a barrier.
    #[inline(always)]
    pub(crate) fn init(self, carriers: u32) {
        self.loaded().init(if target::has(Target::Sm90a) { 1 } else { WARP + 1 });
        self.full().init(1);
        self.empty().init(carriers);
        if target::has(Target::Sm90a) {
            mbarrier::fence_init();
        }
    }

    /// Gives each of a task's chunks a stage, for `fill` to complete.
    #[inline(always)]
    pub(crate) fn load_task(
        self,
        (packing, pool): (&Packing, &Pool),
        (mut sequence, mut task): (Sequence, Task),
        (first_row, loader): (u32, &mut Loader),
        mut fill: impl FnMut(Turn<STAGES>, Place),
    ) {
        let (batch_row, silent_until) = (sequence.row, warp::uniform(task.silent_until));
        let mut load = |start: u32, len: u32, [source, destination, chunks]: [u32; 3]| {
            let place = Place {
                start,
                len,
                first_row,
                outputs: if start < silent_until { 0 } else { len },
            };
            let order = Order { source, destination, batch_row, chunks };
            self.claim(loader, (place, order), |turn| fill(turn, place))
        };
        sequence.skip_to::<CHUNK>(packing, pool, task.start);
        loop {
            let own = (sequence.next_token() < task.end)
                .then(|| sequence.next_chunk::<CHUNK>(packing, pool));
            let (start, len, destination) = match own.flatten() {
                Some(Chunk { start, len, store, .. }) => {
                    (start, len, store.filter(|_| start >= silent_until).unwrap_or(Order::NONE))
                }
                None if task.result != Order::NONE => {
                    (task.start, 0, replace(&mut task.result, Order::NONE))
                }
                None => return,
            };
            load(
                warp::uniform(start),
                warp::uniform(len),
                [replace(&mut task.source, Order::NONE), destination, 1],
            );
            // Every chunk waits for this walk, so most take a shorter way.
            let mut start = warp::uniform(sequence.next_token());
            let limit = if start < silent_until { silent_until.min(task.end) } else { task.end };
            sequence.skip_plain::<CHUNK>(packing, pool, limit.min(sequence.tokens().end));
            let end = warp::uniform(sequence.next_token());
            while start < end {
                load(start, CHUNK, [Order::NONE, Order::NONE, (end - start) / CHUNK]);
                start += CHUNK;
            }
        }
    }

    /// If the next chunk is the loader's own, waits for its stage, notes its orders, and has `fill` complete it.
    #[inline(always)]
    pub(crate) fn claim(
        self,
        loader: &mut Loader,
        (place, order): (Place, Order),
        fill: impl FnOnce(Turn<STAGES>),
    ) {
        let count = warp::uniform(loader.count);
        loader.count += 1;
        if loader.loaders == 1 || count == warp::uniform(loader.own) {
            let turn = Turn::after(count);
            loader.own += loader.loaders;
            self.empty().wait_previous_lap(turn);
            self.places().at(turn.stage()).store(place);
            self.orders().at(turn.stage()).store(order);
            fill(turn);
        }
    }

    /// Completes a stage that TMA does not load.
    #[inline(always)]
    pub(crate) fn finish_copies(self, turn: Turn<STAGES>) {
        if !target::has(Target::Sm90a) {
            self.loaded().of(turn).arrive_after_copies();
        }
        self.loaded().of(turn).arrive_as_warp();
    }

    /// Ends the work of each maker, and of the carriers.
    #[inline(always)]
    pub(crate) fn stop(self, mut loader: Loader, makers: u32) {
        let end = loader.count + makers;
        while loader.count != warp::opaque(end) {
            let order = Order { source: Order::STOP, ..Zeroable::zeroed() };
            self.claim(&mut loader, (Zeroable::zeroed(), order), |turn| self.finish_copies(turn));
        }
    }

    /// A maker's loop, over the stages that have tokens.
    #[inline(always)]
    pub(crate) fn make_each(self, [maker, makers]: [u32; 2], make: impl Fn(Turn<STAGES>, Place)) {
        let mut count = maker;
        loop {
            let turn = Turn::after(warp::uniform(count));
            // Loads end in any order, so without this the last lap's could pass for this one's.
            self.empty().wait_previous_lap(turn);
            self.loaded().wait(turn);
            let (place, order) = self.read(turn);
            if warp::uniform(place.len) > 0 {
                make(turn, place);
            }
            self.full().of(turn).arrive_as_warp();
            if warp::uniform(order.source) == Order::STOP {
                return;
            }
            count += makers;
        }
    }

    #[inline(always)]
    pub(crate) fn read(self, turn: Turn<STAGES>) -> (Place, Order) {
        (self.places().at(turn.stage()).load(), self.orders().at(turn.stage()).load())
    }
}

/// Zeroes `COLUMNS` of a head's outputs from a column, up to `width`. A whole warp calls this.
///
/// # Safety
/// `out` must have those tokens and that head, in dense rows of `width` 16-bit values that are aligned to 16 bytes.
#[inline(always)]
pub(crate) unsafe fn zero_outputs<const COLUMNS: u32>(
    out: &Array<3>,
    tokens: Range<u32>,
    [head, first_column, width]: [u32; 3],
) {
    let lanes = COLUMNS / 8;
    let (mut token, column) =
        (tokens.start + thread::lane() / lanes, first_column + thread::lane() % lanes * 8);
    while token < tokens.end && column < width {
        // SAFETY: the token, the head and the eight columns are in range, and aligned.
        unsafe { memory::store(out.at([token, head, column]), [0u16; 8]) };
        token += WARP / lanes;
    }
}
