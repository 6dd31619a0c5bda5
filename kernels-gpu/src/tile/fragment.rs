//! How a warpgroup's registers hold a matrix of 64 rows.
//!
//! A thread holds *pairs* of neighbouring columns. Its pair `i` is accumulator registers `2i` and
//! `2i + 1`, or, packed to 16 bits, register `i % 4` of [`Fragment`] `i / 4`. So an accumulator
//! becomes the A operand of another product with no shuffle.

use super::unit::Unit;
use crate::isa::element::Half;
use crate::isa::thread;

/// A thread's share of 16 columns of 16-bit values.
pub type Fragment = [u32; 4];

/// Which four lanes the running one is among. They hold the same rows.
#[inline(always)]
pub fn quad() -> u32 {
    thread::lane() / 4
}

/// Which of those it is.
#[inline(always)]
pub fn seat() -> u32 {
    thread::lane() % 4
}

/// A thread's place in its warpgroup.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    /// The warp, 0 to 3. It holds rows `16 * warp..16 * warp + 16`.
    pub warp: u32,
    /// The lane in that warp.
    pub lane: u32,
}

impl Seat {
    /// The running thread's seat, given its warp's index in the block.
    #[inline(always)]
    pub fn in_warp(warp: u32) -> Self {
        Self { warp: warp % 4, lane: thread::lane() }
    }

    /// The row of a pair. A thread has only two: those of pairs 0 and 1.
    #[inline(always)]
    pub fn row(self, pair: usize) -> u32 {
        16 * self.warp + self.lane / 4 + 8 * (pair as u32 % 2)
    }

    /// Half the first column of a pair.
    #[inline(always)]
    pub fn column_pair(self, pair: usize) -> u32 {
        4 * (pair as u32 / 2) + self.lane % 4
    }

    /// The first column of a pair.
    #[inline(always)]
    pub fn column(self, pair: usize) -> u32 {
        2 * self.column_pair(pair)
    }
}

/// One pair of an accumulator.
#[inline(always)]
pub fn pair<const REGISTERS: usize>(accumulator: &[f32; REGISTERS], pair: usize) -> [f32; 2] {
    [accumulator[2 * pair], accumulator[2 * pair + 1]]
}

/// Replaces one pair of an accumulator.
#[inline(always)]
pub fn set_pair<const REGISTERS: usize>(
    accumulator: &mut [f32; REGISTERS],
    pair: usize,
    values: [f32; 2],
) {
    [accumulator[2 * pair], accumulator[2 * pair + 1]] = values;
}

/// Rounds columns `16 * step..` of an accumulator.
#[inline(always)]
pub fn round<E: Half, const REGISTERS: usize>(
    accumulator: &[f32; REGISTERS],
    step: usize,
) -> Fragment {
    round_in::<E, REGISTERS>([Unit::ONE; 2], accumulator, step)
}

/// The same, counted in a unit for each of the thread's rows.
#[inline(always)]
pub fn round_in<E: Half, const REGISTERS: usize>(
    units: [Unit; 2],
    accumulator: &[f32; REGISTERS],
    step: usize,
) -> Fragment {
    let mut fragment = [0; 4];
    for i in 0..4 {
        let ([first, second], factor) = (pair(accumulator, 4 * step + i), units[i % 2].inverse);
        fragment[i] = E::pack([first * factor, second * factor]);
    }
    fragment
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warpgroups_pairs_cover_the_matrix_once() {
        let mut holders = [[0; 128]; 64];
        for thread in 0..128 {
            let seat = Seat { warp: thread / 32, lane: thread % 32 };
            for pair in 0..32 {
                for next in 0..2 {
                    holders[seat.row(pair) as usize][seat.column(pair) as usize + next] += 1;
                }
            }
        }
        assert_eq!(holders, [[1; 128]; 64]);
    }
}
