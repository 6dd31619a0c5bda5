//! A strip's outputs in the tuned replay step, from the products' sums to global memory.

use super::{Step, Work};
use crate::abi::DType;
use crate::isa::element::Half;
use crate::isa::{math, memory, thread};
use crate::ops::ssd::Problem;
use crate::recurrence::base::{Outputs, Parking};
use crate::tile::fragment::seat;
use crate::tile::global::{pack_eight, unpack_eight};
use crate::tile::{Smem, scalar, unrolled};

/// The lane's eight values of x, for tokens or entries `2 * seat` and the next.
pub type Inputs = [[u32; 4]; 2];
/// The lane's inputs, in shared memory while the base state has the registers.
pub struct ParkedInputs([Smem<[u32; 4]>; 2]);

impl ParkedInputs {
    #[inline(always)]
    pub fn new(x: Inputs) -> Self {
        let places =
            [0, 1].map(|next| Smem::<Parking>::whole().at(next).at(thread::index()).offset(0));
        unrolled::<2>(|next| places[next].store(x[next]));
        Self(places)
    }

    #[inline(always)]
    pub fn get(self) -> Inputs {
        self.0.map(Smem::load)
    }
}

/// Adds `D x`. `skip` is the head's first D.
///
/// # Safety
/// The problem must be as its fields say, with the head and the row in range.
#[inline(always)]
pub unsafe fn add_skip<E: Half>(
    y: &mut Outputs,
    problem: &Problem,
    [head, own_row]: [u32; 2],
    skip: f32,
    x: &Inputs,
) {
    let d: [f32; 8] = match problem.d.stride_bytes[1] {
        0 => [skip; 8],
        // SAFETY: the head and the lane's eight rows are in range.
        _ => core::array::from_fn(|row| unsafe { problem.d.float([head, own_row + row as u32]) }),
    };
    unrolled::<2>(|next| {
        let x = unpack_eight(DType::of::<E>(), x[next]);
        for row in 0..8 {
            let own = &mut y[row / 2][2 * (row % 2) + next];
            *own = math::fma(d[row], x[row], *own);
        }
    });
}

/// Applies z, and stores the outputs.
///
/// # Safety
/// As for [`run`](super::replay::run), with `work` the step's and the rest in range.
#[inline(always)]
pub unsafe fn store<E: Half>(
    step: &Step,
    work: Work,
    [head, own_row, first_slab]: [u32; 3],
    y: &Outputs,
) {
    let problem = &step.problem;
    unrolled::<2>(|next| {
        let t = 2 * seat() + next as u32;
        if t < work.len {
            let at = [work.start + t, head, own_row];
            let mut values: [f32; 8] = core::array::from_fn(|row| y[row / 2][2 * (row % 2) + next]);
            if problem.z.is_present() {
                // SAFETY: the token is the row's, and its rows are in range and aligned.
                let z = unpack_eight(DType::of::<E>(), unsafe { memory::load(problem.z.at(at)) });
                for row in 0..8 {
                    values[row] *= scalar::silu(z[row]);
                }
            }
            let (address, packed @ [a, b, c, d]) =
                (problem.out.at(at), pack_eight(DType::of::<E>(), values));
            if step.splits_strips {
                let [even, odd] = if first_slab < 2 { [a, b] } else { [c, d] };
                let own = if first_slab.is_multiple_of(2) { even } else { odd };
                // SAFETY: the slab's two rows are among the lane's outputs for that token.
                unsafe { memory::store(address + u64::from(4 * first_slab), own) };
            } else {
                // SAFETY: the outputs have the lane's eight rows for that token, aligned.
                unsafe { memory::store(address, packed) };
            }
        }
    });
}
