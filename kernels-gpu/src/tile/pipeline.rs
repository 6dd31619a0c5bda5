//! Rings of stages that producers fill and consumers drain.

use super::Smem;
use crate::isa::{mbarrier, thread, warp};

/// An `mbarrier`.
#[repr(transparent)]
pub struct Barrier(u64);

/// A position in a ring of `STAGES` stages. It owns the phase bit, so no kernel flips one by hand.
#[derive(Clone, Copy, Debug)]
pub struct Turn<const STAGES: usize> {
    stage: u32,
    lap_parity: u32,
}

impl<const STAGES: usize> Turn<STAGES> {
    /// Stage 0, on the first lap.
    pub const FIRST: Self = Self { stage: 0, lap_parity: 0 };

    /// The stage's index.
    #[inline(always)]
    pub fn stage(self) -> u32 {
        self.stage
    }

    /// The turn that comes `turns` after the first.
    #[inline(always)]
    pub fn after(turns: u32) -> Self {
        Self { stage: turns % STAGES as u32, lap_parity: turns / STAGES as u32 % 2 }
    }

    /// The turn after this one.
    #[inline(always)]
    pub fn next(mut self) -> Self {
        self.advance();
        self
    }

    /// The same stage's next turn.
    #[inline(always)]
    pub fn a_lap_later(self) -> Self {
        Self { lap_parity: self.lap_parity ^ 1, ..self }
    }

    /// Moves to the next stage.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.stage += 1;
        if self.stage == STAGES as u32 {
            *self = Self { stage: 0, lap_parity: self.lap_parity ^ 1 };
        }
    }
}

/// One barrier for each stage of a ring, whose phase ends once a lap.
impl<const STAGES: usize> Smem<[Barrier; STAGES]> {
    /// Sets the barriers up. One thread does this, before [`mbarrier::fence_init`].
    #[inline(always)]
    pub fn init(self, arrivals: u32) {
        for stage in 0..STAGES as u32 {
            mbarrier::init(self.at(stage).address(), arrivals);
        }
    }

    /// The barrier of a turn.
    #[inline(always)]
    pub fn of(self, turn: Turn<STAGES>) -> Smem<Barrier> {
        self.at(turn.stage)
    }

    /// Waits for this turn's signal.
    #[inline(always)]
    pub fn wait(self, turn: Turn<STAGES>) {
        mbarrier::wait(self.of(turn).address(), turn.lap_parity);
    }

    /// Waits for the signal of the same stage one lap earlier. On the first lap it does not wait.
    #[inline(always)]
    pub fn wait_previous_lap(self, turn: Turn<STAGES>) {
        mbarrier::wait(self.of(turn).address(), turn.lap_parity ^ 1);
    }
}

/// The block, if any, that a lane tells when its warp arrives at a barrier.
#[derive(Clone, Copy)]
pub struct Recipient(u32);

impl Recipient {
    const NOBODY: u32 = u32::MAX;

    /// For stages that `sharers` blocks fill: the running one alone, or its whole cluster.
    #[inline(always)]
    pub fn new(sharers: u32) -> Self {
        let lane = thread::lane();
        let rank = if sharers == 1 { thread::cluster_rank() } else { lane };
        // Through a shuffle, or `ptxas` would work it out again for every stage.
        Self(warp::shuffle(if lane < sharers { rank } else { Self::NOBODY }, lane))
    }

    /// Every block of the cluster but the running one.
    #[inline(always)]
    pub fn others() -> Self {
        let lane = thread::lane();
        let is_other = lane < thread::cluster_blocks() && lane != thread::cluster_rank();
        Self(if is_other { lane } else { Self::NOBODY })
    }
}

impl Smem<Barrier> {
    /// Arrives, and makes the phase wait for `bytes` from TMA.
    #[inline(always)]
    pub fn arrive_expecting(self, bytes: usize) {
        mbarrier::arrive_expecting(self.address(), bytes as u32);
    }

    /// Arrives once this thread's asynchronous copies have landed.
    #[inline(always)]
    pub fn arrive_after_copies(self) {
        mbarrier::arrive_after_copies(self.address());
    }

    /// Arrives once for the whole warp, when all its lanes have got here.
    #[inline(always)]
    pub fn arrive_as_warp(self) {
        warp::sync();
        if warp::elect() {
            mbarrier::arrive(self.address());
        }
    }

    /// As [`Self::arrive_as_warp`], in each lane's recipient.
    #[inline(always)]
    pub fn arrive_at(self, Recipient(rank): Recipient) {
        warp::sync();
        mbarrier::arrive_at_if(rank != Recipient::NOBODY, self.address(), rank);
    }

    /// As [`Self::arrive_as_warp`], in every block of the cluster.
    #[inline(always)]
    pub fn arrive_in_cluster(self) {
        warp::sync();
        let lane = thread::lane();
        mbarrier::arrive_at_if(lane < thread::cluster_blocks(), self.address(), lane);
    }
}
