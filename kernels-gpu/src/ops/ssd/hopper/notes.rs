//! What the loader works out about a chunk for the others: their orders, and the decays.

use core::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

use super::{CHUNK, WARP_ROWS};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, warp};
use crate::tile::{Smem, shared_layout};

const PAIRS: usize = CHUNK as usize / 2;
const _: () = assert!(PAIRS == WARP as usize);

/// As a length, the end of the work. As a slot, none.
pub const NONE: u32 = u32::MAX;
/// As the slot to start from, zeros.
pub const ZEROS: u32 = u32::MAX - 1;

/// A token that decays the state by more than `2^-64` has wiped it all the same. Stopping there
/// keeps the running sum small enough for f32 to tell its neighbours apart.
const LOG_DECAY_FLOOR: f32 = -64.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CarrierOrder {
    /// The chunk's length.
    pub len: u32,
    /// How many of its outputs are wanted: all or none.
    pub outputs: u32,
    /// The slot to take S from first, if it is not carried on.
    pub load: u32,
    /// The slot to put S in afterwards.
    pub store: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WriterOrder {
    pub start: u32,
    /// As in the carrier's order.
    pub outputs: u32,
    pub head: u32,
    pub strip: u32,
}

/// Two neighbouring tokens, as a writer sees them from inside their own run of [`WARP_ROWS`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct NearPair {
    /// `a`, in base 2.
    pub log_decay: [f32; 2],
    /// δ.
    pub step: [f32; 2],
}

shared_layout! {
    #[repr(align(16))]
    pub(super) struct Notes {
        near: [NearPair; PAIRS],
        /// The same from later runs: δ times the decay up to the end of their own.
        far: [[f32; 2]; PAIRS],
        /// `exp(Λ - a) δ` as a pair of bf16, and then what rounding took from it, likewise.
        weights: [[u32; 2]; PAIRS],
        carrier_order: CarrierOrder,
        writer_order: WriterOrder,
        /// `exp(Λ)`.
        chunk_decay: f32,
        /// The head's D, or 0 if each of its columns has its own.
        skip: f32,
    }
}

/// A lane's share of the notes: that of two tokens.
pub struct Decays {
    near: NearPair,
    far: [f32; 2],
    weights: [u32; 2],
    chunk_decay: f32,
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
    pub fn new(a: f32, steps: [f32; 2], live: [bool; 2]) -> Self {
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
        let sums = [through_second.minus(second), through_second];
        let (run_end, chunk_end) =
            (through_second.of_lane(lane | (WARP_ROWS / 2 - 1)), through_second.of_lane(WARP - 1));

        let up_to = |end: Sum| [0, 1].map(|i| math::exp2(end.minus(sums[i]).value()) * step[i]);
        let weights = up_to(chunk_end);
        let rounded = math::pack_bf16(weights);
        Self {
            near: NearPair { log_decay: sums.map(Sum::value), step },
            far: up_to(run_end),
            weights: [
                rounded,
                math::pack_bf16([0, 1].map(|i| weights[i] - math::unpack_bf16(rounded)[i])),
            ],
            chunk_decay: math::exp2(chunk_end.value()),
        }
    }

    #[inline(always)]
    pub(super) fn store(&self, notes: Smem<Notes>) {
        let lane = thread::lane();
        notes.near().at(lane).store(self.near);
        notes.far().at(lane).store(self.far);
        notes.weights().at(lane).store(self.weights);
        if lane == 0 {
            notes.chunk_decay().store(self.chunk_decay);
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
