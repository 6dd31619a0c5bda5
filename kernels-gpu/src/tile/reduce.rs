//! Sums and maxima across threads, in a fixed order. Every thread gets the result.

use super::Smem;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, sync, warp};

/// One value for each warp of a block.
pub type Scratch = [f32; WARP as usize];

#[inline(always)]
fn of_lane_across(value: u32, distance: u32) -> u32 {
    warp::shuffle(value, thread::lane() ^ distance)
}

/// The sum over the warp.
#[inline(always)]
pub fn warp_sum(value: f32) -> f32 {
    group_sum(value, WARP)
}

/// The sum over each group of `lanes` lanes, a constant power of two.
#[inline(always)]
pub fn group_sum(mut value: f32, lanes: u32) -> f32 {
    for level in 0..lanes.ilog2() {
        value += f32::from_bits(of_lane_across(value.to_bits(), 1 << level));
    }
    value
}

/// Eight sums over each group of `lanes` lanes, of which each eighth of the group gets one, in order. Lanes trade
/// halves of what they hold, so it takes about 9 shuffles and not 40.
#[inline(always)]
pub fn eight_sums(mut shares: [f32; 8], lanes: u32) -> f32 {
    let lane = thread::lane();
    super::unrolled::<3>(|level| {
        let (half, distance) = (4 >> level, lanes >> (level + 1));
        for i in 0..half {
            let (low, high) = (shares[i], shares[i + half]);
            let (kept, given) = if lane & distance == 0 { (low, high) } else { (high, low) };
            shares[i] = kept + warp::shuffle_f32(given, lane ^ distance);
        }
    });
    group_sum(shares[0], lanes / 8)
}

/// The largest magnitude in the warp, or NaN if any is: magnitudes order as their bits do.
#[inline(always)]
pub fn warp_amax(value: f32) -> f32 {
    f32::from_bits(warp::max(value.abs().to_bits()))
}

/// As [`warp_amax`], within each group of `lanes` lanes, a power of two.
#[inline(always)]
pub fn group_amax(value: f32, lanes: u32) -> f32 {
    let mut bits = value.abs().to_bits();
    for level in 0..WARP.ilog2() {
        if 1 << level < lanes {
            bits = bits.max(of_lane_across(bits, 1 << level));
        }
    }
    f32::from_bits(bits)
}

/// As [`group_amax`] of `magnitudes[lane % 4]`, for groups of at least four. Lanes trade halves of what
/// they hold, so four reductions cost one more shuffle than one does.
#[inline(always)]
pub fn group_amax_of_four(magnitudes: [f32; 4], lanes: u32) -> f32 {
    let trade = |[low, high]: [u32; 2], distance: u32| {
        let (kept, given) = if thread::lane() & distance == 0 { (low, high) } else { (high, low) };
        kept.max(of_lane_across(given, distance))
    };
    let [a, b, c, d] = magnitudes.map(f32::to_bits);
    let mut bits = trade([trade([a, b], 1), trade([c, d], 1)], 2);
    for level in 2..WARP.ilog2() {
        let other = of_lane_across(bits, 1 << level);
        bits = if 1 << level < lanes { bits.max(other) } else { bits };
    }
    f32::from_bits(bits)
}

/// One value for each of four shares of each warp.
pub type SharesScratch = [f32; 4 * WARP as usize];

/// The sum of the first `count` of each thread's `shares`, and the rest must be 0. Taking the shares as
/// one list, a block's width apart, its bits do not depend on that width.
#[inline(always)]
pub fn sum_of_shares(scratch: Smem<SharesScratch>, shares: [f32; 4], count: u32) -> f32 {
    let (lane, warps) = (thread::lane(), thread::threads() / WARP);
    let trade = |[low, high]: [f32; 2], distance: u32| {
        let (kept, given) = if lane & distance == 0 { (low, high) } else { (high, low) };
        kept + warp::shuffle_f32(given, lane ^ distance)
    };
    let [a, b, c, d] = shares;
    let mut of_warp = trade([trade([a, b], 1), trade([c, d], 1)], 2);
    for level in 2..WARP.ilog2() {
        of_warp += warp::shuffle_f32(of_warp, lane ^ (1 << level));
    }
    if lane < count {
        scratch.at(lane * warps + thread::index() / WARP).store(of_warp);
    }
    sync::block();
    let [a, b, c, d] = [0, 1, 2, 3].map(|i| {
        let index = lane + i * WARP;
        if index < count * warps { scratch.at(index).load() } else { 0.0 }
    });
    warp_sum((a + b) + (c + d))
}

/// Extends a reduction over a warp, for which 0 is neutral, to the block. A kernel uses each
/// `scratch` once.
#[inline(always)]
pub fn over_block(scratch: Smem<Scratch>, value: f32, over_warp: impl Fn(f32) -> f32) -> f32 {
    let of_warp = over_warp(value);
    if thread::lane() == 0 {
        scratch.at(thread::index() / WARP).store(of_warp);
    }
    sync::block();
    let has_warp = thread::lane() < thread::threads() / WARP;
    over_warp(if has_warp { scratch.at(thread::lane()).load() } else { 0.0 })
}

/// The largest magnitude among eight values, or NaN if any is.
#[inline(always)]
pub fn amax_of_eight(values: [f32; 8]) -> f32 {
    let mut amax = values[0].abs();
    for i in 1..8 {
        amax = math::max_nan(amax, values[i].abs());
    }
    amax
}
