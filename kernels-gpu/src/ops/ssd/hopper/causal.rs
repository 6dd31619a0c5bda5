//! `M X`, such that no token's outputs depend on a later token.
//!
//! M is zero above its diagonal, but zero times a NaN or an infinity is NaN. So the tensor cores'
//! result is checked, and in the rare chunk whose X is not finite each warp works its share out again.

use super::writer::Share;
use super::{CHUNK, ChunkTile, STEPS};
use crate::isa::wgmma::{self, Bf16Accumulator};
use crate::isa::{math, warp};
use crate::tile::fragment::{Fragment, Seat};
use crate::tile::{Smem, product, scalar, unrolled};

/// `m` has the rounded steps and then their residues.
#[inline(always)]
pub fn product(m: [Fragment; 2 * STEPS], x: Smem<[ChunkTile; 1]>, seat: Seat) -> Share {
    let mut y: Share = wgmma::unset();
    product::start_from_registers(&mut y, m, |y, m, i| {
        y.registers_by_shared::<1>(m, x.n_major(i % STEPS as u32), i > 0)
    })
    .wait::<0>();
    // One bad value spoils its whole column, so one of the thread's two rows shows it.
    let mut probe = 0.0;
    for group in 0..y.len() / 4 {
        probe = math::fma(y[4 * group], y[4 * group + 1], probe);
    }
    if warp::any(!probe.is_finite()) {
        unrolled::<8>(|group| {
            let sums = careful_product(&m, x.at(0).load_columns(seat, group as u32), seat);
            for i in 0..4 {
                y[4 * group + i] = sums[i];
            }
        });
    }
    y
}

/// Eight columns of the product. Each is NaN from its first token that is not finite, and before that
/// it has the sums of `wgmma`, in the same order.
#[inline(always)]
fn careful_product(m: &[Fragment; 2 * STEPS], mut x: [u32; 2 * STEPS], seat: Seat) -> [f32; 4] {
    let mut first_bad = CHUNK;
    unrolled::<{ 2 * STEPS }>(|pair| {
        let bad = scalar::not_finite_bf16(x[pair]);
        let token = seat.column(2 * pair) + u32::from(bad & 1 == 0);
        first_bad = if bad != 0 { first_bad.min(token) } else { first_bad };
        x[pair] &= !bad;
    });
    for level in 0..2 {
        first_bad = first_bad.min(warp::shuffle(first_bad, seat.lane ^ (1 << level)));
    }
    let mut sums = [0.0; 4];
    unrolled::<{ 2 * STEPS }>(|i| {
        sums = warp::multiply(sums, m[i], [x[2 * (i % STEPS)], x[2 * (i % STEPS) + 1]]);
    });
    let first_bad = [0, 1].map(|next| warp::shuffle(first_bad, 4 * (seat.column(0) + next)));
    [0, 1, 2, 3].map(|i| if seat.row(i / 2) < first_bad[i % 2] { sums[i] } else { f32::NAN })
}
