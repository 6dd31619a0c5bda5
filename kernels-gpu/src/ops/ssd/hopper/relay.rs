//! Gives each part of a split item the state that it starts from, in a chain along the cluster.
//!
//! Part `p` has run through part `p - 1` from zero, to `N` with a decay of `d`. With `S` the state that
//! part `p - 1` starts from, its own is `d S + N`. Part 1 ran from the initial state, and needs no `S`.

use super::items::Partition;
use super::{ChunkTile, Desk, Layout};
use crate::isa::element::Half;
use crate::isa::thread::{self, WARPGROUP};
use crate::isa::{math, mbarrier, sync};
use crate::recurrence::accumulator::each_pair;
use crate::tile::{Smem, fragment};

const CARRIER_BARRIER: u32 = 1;

/// Whether a state in f32 fits on the desks, which no writer uses before the relay.
pub const fn fits(dstate: usize, writers: usize) -> bool {
    let desk = size_of::<Desk<u16, 0>>() + dstate / 64 * size_of::<ChunkTile<u16>>();
    size_of::<[f32; super::STRIP as usize]>() * dstate <= writers * desk
}

impl<E: Half, const PANELS: usize, const STAGES: usize, const WRITERS: usize>
    Smem<Layout<E, PANELS, STAGES, WRITERS>>
{
    pub(super) const CAN_RELAY: bool = fits(64 * PANELS, WRITERS);

    /// The whole carrier calls this.
    #[inline(always)]
    pub(super) fn relay<const STATE: usize>(
        self,
        state: &mut [f32; STATE],
        decay: f32,
        partition: &Partition,
    ) {
        let (part, barrier) = (partition.part(), self.relayed().at(0));
        let inbox = self.desks().offset::<[[[f32; 2]; WARPGROUP as usize]; 0]>(0);
        // By pairs: with vectors of four, `ptxas` spills S.
        let place = |pair: usize| inbox.at(pair as u32).at(thread::index());
        if part > 1 {
            mbarrier::wait_for_peer(barrier.address(), 0);
            each_pair::<STATE>(|pair| {
                let (earlier, own) = (place(pair).load(), fragment::pair(state, pair));
                fragment::set_pair(
                    state,
                    pair,
                    [0, 1].map(|i| math::fma(decay, earlier[i], own[i])),
                );
            });
            // The next chunk's copy of S goes over what the other warps read here.
            sync::named(CARRIER_BARRIER, WARPGROUP);
        }
        if part + 1 < partition.parts {
            each_pair::<STATE>(|pair| {
                let values = fragment::pair(state, pair);
                mbarrier::send(place(pair).address(), values, barrier.address(), part + 1);
            });
        }
    }
}
