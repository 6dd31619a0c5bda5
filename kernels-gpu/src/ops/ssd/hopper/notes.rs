//! What the loader works out about a chunk for the others: their orders, and the decays.

use core::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

use super::{CHUNK, STEPS, WARP_ROWS};
use crate::isa::element::Half;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, warp};
use crate::ops::ssd::LOG_DECAY_FLOOR;
use crate::tile::unit::Unit;
use crate::tile::{Smem, shared_layout};

const PAIRS: usize = CHUNK as usize / 2;
const _: () = assert!(PAIRS == WARP as usize);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CarrierOrder {
    /// `exp(Λ)`.
    pub decay: f32,
    /// What the stage holds: one of [`task`].
    pub task: u32,
    /// What follows it: any of [`then`]. With none, the stretch goes on.
    pub then: u32,
    /// The slot that is loaded or stored.
    pub slot: u32,
}

pub mod task {
    /// The work has ended.
    pub const STOP: u32 = 0;
    /// An initial state.
    pub const LOAD: u32 = 1;
    /// No tokens.
    pub const PASS: u32 = 2;
    /// Tokens whose outputs are another block's.
    pub const SILENT: u32 = 3;
    /// Tokens with outputs.
    pub const FULL: u32 = 4;
}

pub mod then {
    /// S goes to the slot.
    pub const STORE: u32 = 1;
    /// The block is done with the item, and S is zero again.
    pub const RESET: u32 = 2;
    /// The next stage may have no tiles, which a stretch would multiply all the same.
    pub const PAUSE: u32 = 4;
    /// A silent run from zero has ended, and S is relayed.
    pub const RELAY: u32 = 8;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WriterOrder {
    pub start: u32,
    /// How many outputs are wanted, or [`Self::STOP`].
    pub outputs: u32,
    pub head: u32,
    pub strip: u32,
}

impl WriterOrder {
    pub const STOP: u32 = u32::MAX;
}

/// Two neighbouring tokens, as a writer sees them from inside their own span of [`WARP_ROWS`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct NearPair {
    /// `a`, in base 2.
    pub log_decay: [f32; 2],
    /// δ.
    pub step: [f32; 2],
}

/// Something for each pair of tokens, such that a lane's two pairs of a step are one load.
type BySeat<T> = [[[T; 2]; 4]; STEPS];

shared_layout! {
    #[repr(align(16))]
    pub(super) struct Notes {
        near: [NearPair; PAIRS],
        /// The same from later spans: δ times the decay up to the end of their own.
        far: BySeat<[f32; 2]>,
        /// `exp(Λ - a) δ` as a pair of 16 bits, and then what rounding took from it, likewise.
        weights: BySeat<[u32; 2]>,
        /// `a` at the end of each span but the last, and then the head's D, or 0 if each of its
        /// columns has its own.
        span_ends_and_skip: [f32; STEPS],
        carrier_order: CarrierOrder,
        writer_order: WriterOrder,
        /// In f16, what the weights are counted in: its size and its inverse.
        unit: [f32; 2],
        /// The row to blame if the state overflows.
        batch_row: u32,
    }
}

/// A lane's share of the notes: that of two tokens.
pub struct Decays {
    near: NearPair,
    far: [f32; 2],
    weights: [u32; 2],
    unit: Unit,
    span_end: f32,
    /// `exp(Λ)`.
    pub chunk_decay: f32,
}

/// A sum of logarithms as a multiple of `2^-11`, which is exact, and a small remainder. So the
/// difference of two large sums is as good as a small one, and no decay comes out above 1.
#[derive(Clone, Copy)]
struct Sum([f32; 2]);

impl Sum {
    #[inline(always)]
    fn new(value: f32) -> Self {
        const SHIFT: f32 = 1.5 * (1 << 12) as f32;
        let coarse = (value + SHIFT) - SHIFT;
        Self([coarse, value - coarse])
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self([self.0[0] + other.0[0], self.0[1] + other.0[1]])
    }

    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        Self([self.0[0] - other.0[0], self.0[1] - other.0[1]])
    }

    #[inline(always)]
    fn value(self) -> f32 {
        self.0[0] + self.0[1]
    }

    #[inline(always)]
    fn of_lane(self, source: u32) -> Self {
        Self([warp::shuffle_f32(self.0[0], source), warp::shuffle_f32(self.0[1], source)])
    }
}

impl Decays {
    /// A whole warp calls this, with A and the δ of each lane's two tokens, if they are `live`.
    #[inline(always)]
    pub fn new<E: Half>(a: f32, steps: [f32; 2], live: [bool; 2]) -> Self {
        let (lane, step) = (thread::lane(), [0, 1].map(|i| if live[i] { steps[i] } else { 0.0 }));
        let [first, second] = [0, 1].map(|i| {
            Sum::new(if live[i] {
                math::max_nan(a * LOG2_E * step[i], LOG_DECAY_FLOOR)
            } else {
                0.0
            })
        });
        let mut through_second = first.plus(second);
        for level in 0..WARP.ilog2() {
            let with_earlier =
                through_second.plus(through_second.of_lane(lane.wrapping_sub(1 << level)));
            through_second = if lane >= 1 << level { with_earlier } else { through_second };
        }
        // Not by taking the second away again: it may be NaN, and the first must not depend on it.
        let before = through_second.of_lane(lane.wrapping_sub(1));
        let sums = [if lane > 0 { before.plus(first) } else { first }, through_second];
        let (span_end, chunk_end) =
            (through_second.of_lane(lane | (WARP_ROWS / 2 - 1)), through_second.of_lane(WARP - 1));

        let up_to = |end: Sum| [0, 1].map(|i| math::exp2(end.minus(sums[i]).value()) * step[i]);
        let weights = up_to(chunk_end);
        let unit = Unit::of_weights::<E>(weights);
        Self {
            near: NearPair { log_decay: sums.map(Sum::value), step },
            far: up_to(span_end),
            weights: E::with_residue(weights.map(|weight| weight * unit.inverse)),
            unit,
            span_end: span_end.value(),
            chunk_decay: math::exp2(chunk_end.value()),
        }
    }

    #[inline(always)]
    pub(super) fn store<E: Half>(&self, notes: Smem<Notes>, skip: f32) {
        let lane = thread::lane();
        let (step, seat, half) = (lane / 8, lane % 4, lane / 4 % 2);
        notes.near().at(lane).store(self.near);
        notes.far().at(step).at(seat).at(half).store(self.far);
        notes.weights().at(step).at(seat).at(half).store(self.weights);
        if E::IS_F16 && lane == 0 {
            notes.unit().store([self.unit.size, self.unit.inverse]);
        }
        if lane.is_multiple_of(8) {
            let is_skip = step == STEPS as u32 - 1;
            notes.span_ends_and_skip().at(step).store(if is_skip { skip } else { self.span_end });
        }
    }
}

impl Smem<Notes> {
    /// One token's `a`, in base 2.
    #[inline(always)]
    pub(super) fn log_decay(self, token: u32) -> f32 {
        self.near().at(token / 2).offset::<[f32; 2]>(0).at(token % 2).load()
    }
}
