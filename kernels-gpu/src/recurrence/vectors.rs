//! Eight *vectors* as long as a state's row, such as tokens' B or C, with one in each quad of a warp.

use super::lanes::{half_start, run_start};
use crate::abi::DType;
use crate::isa::element::{Bf16, Half};
use crate::isa::memory;
use crate::tile::fragment::seat;
use crate::tile::unrolled;

/// The lane's runs of vector `quad`, in 16 bits.
pub type Vector<const RUNS: usize> = [[u32; 4]; RUNS];

/// The lane's runs, for a state of `dtype`.
///
/// # Safety
/// If it is `wanted`, `row` must be the address of a whole vector, aligned to 16 bytes.
#[inline(always)]
pub unsafe fn load<const RUNS: usize>(dtype: DType, wanted: bool, row: u64) -> Vector<RUNS> {
    let own = row + u64::from(2 * run_start(dtype, 0, seat()));
    let mut vector = [[0; 4]; RUNS];
    unrolled::<RUNS>(|run| {
        let half = |half| own + u64::from(2 * half_start(dtype, run, half, 0));
        // SAFETY: a row that is wanted has these runs, aligned.
        vector[run] = unsafe {
            if dtype == DType::F32 {
                let [[a, b], [c, d]] = [0, 1].map(|i| memory::load_if(wanted, half(i)));
                [a, b, c, d]
            } else {
                memory::load_if(wanted, half(0))
            }
        }
    });
    vector
}

/// The inverse of [`load`].
///
/// # Safety
/// As for that, and the vector writable.
#[inline(always)]
pub unsafe fn store<const RUNS: usize>(dtype: DType, row: u64, vector: &Vector<RUNS>) {
    unrolled::<RUNS>(|run| {
        let half = |half| row + u64::from(2 * half_start(dtype, run, half, seat()));
        // SAFETY: the vector has these runs, aligned.
        unsafe {
            if dtype == DType::F32 {
                memory::store(half(0), [vector[run][0], vector[run][1]]);
                memory::store(half(1), [vector[run][2], vector[run][3]]);
            } else {
                memory::store(half(0), vector[run]);
            }
        }
    });
}

/// Rounds one of `E`, for a product with a state, which needs that range.
#[inline(always)]
pub fn to_bf16<E: Half, const RUNS: usize>(mut vector: Vector<RUNS>) -> Vector<RUNS> {
    if E::IS_F16 {
        unrolled::<RUNS>(|run| {
            unrolled::<4>(|i| vector[run][i] = Bf16::pack(E::unpack(vector[run][i])))
        });
    }
    vector
}

/// `c[quad] · b[j]`, for `j` of `2 * seat` and the next.
#[inline(always)]
pub fn scores<E: Half, const RUNS: usize>(c: &Vector<RUNS>, b: &Vector<RUNS>) -> [f32; 2] {
    // The product's other eight rows would be idle, so they take half of the sum.
    let mut sums = [[0.0; 4]; 2];
    unrolled::<RUNS>(|run| {
        let [c0, c1, c2, c3] = c[run];
        for half in 0..2 {
            sums[half] =
                E::mma(sums[half], [c0, c2, c1, c3], [b[run][2 * half], b[run][2 * half + 1]]);
        }
    });
    [sums[0][0] + sums[1][2], sums[0][1] + sums[1][3]]
}

/// Scores times weights. A weight of 0 hides even a NaN.
#[inline(always)]
pub fn weigh(scores: [f32; 2], weights: [f32; 2]) -> [f32; 2] {
    [0, 1].map(|i| if weights[i] == 0.0 { 0.0 } else { scores[i] * weights[i] })
}
