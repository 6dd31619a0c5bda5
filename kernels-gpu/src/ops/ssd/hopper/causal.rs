//! Adds `M X`, such that no token's outputs depend on a later token.
//!
//! M is zero above its diagonal, but zero times a NaN or an infinity is NaN. So the tensor cores'
//! result is checked, and in the rare chunk whose X is not finite each warp works its share out again.

use super::writer::Sums;
use super::{CHUNK, ChunkTile, STEPS};
use crate::isa::wgmma::RegisterAccumulator;
use crate::isa::{math, warp};
use crate::tile::fragment::{Fragment, Seat};
use crate::tile::{Smem, product, scalar, unrolled};

/// `earlier` times each row's decay, plus the product. `m` has the rounded steps and then their residues.
#[inline(always)]
pub fn add_product(
    (earlier, decays): (&Sums, [f32; 2]),
    m: [Fragment; 2 * STEPS],
    x: Smem<[ChunkTile; 1]>,
    seat: Seat,
) -> Sums {
    let decayed = |earlier: &Sums, i: usize| earlier[i] * decays[i / 2 % 2];
    let mut y = *earlier;
    for i in 0..y.len() {
        y[i] = decayed(earlier, i);
    }
    product::start_from_registers(&mut y, m, |y, m, i| {
        y.registers_by_shared::<1>(m, x.n_major(i % STEPS as u32), true)
    })
    .wait::<0>();
    // One bad value spoils its whole column, so one of the thread's two rows shows it.
    let mut probes = [0.0; 2];
    for group in 0..y.len() / 4 {
        probes[group % 2] = math::fma(y[4 * group], y[4 * group + 1], probes[group % 2]);
    }
    if warp::any(!(probes[0] + probes[1]).is_finite()) {
        // The registers rotate, so that this stays a short loop in the midst of the hot code.
        let mut group = 0;
        y = *earlier;
        while group < warp::opaque(8) {
            let sums = [0, 1, 2, 3].map(|i| decayed(&y, i));
            let sums = careful_product(sums, &m, x.at(0).load_columns(seat, group), seat);
            for i in 0..y.len() {
                y[i] = if i + 4 < y.len() { y[i + 4] } else { sums[i % 4] };
            }
            group += 1;
        }
    }
    y
}

/// Adds eight columns of the product. Each is NaN from its first token that is not finite, and before that
/// it has the sums of `wgmma`, in the same order.
#[inline(always)]
fn careful_product(
    mut sums: [f32; 4],
    m: &[Fragment; 2 * STEPS],
    mut x: [u32; 2 * STEPS],
    seat: Seat,
) -> [f32; 4] {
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
    unrolled::<{ 2 * STEPS }>(|i| {
        sums = warp::mma_m16n8k16(sums, m[i], [x[2 * (i % STEPS)], x[2 * (i % STEPS) + 1]]);
    });
    let first_bad = [0, 1].map(|next| warp::shuffle(first_bad, 4 * (seat.column(0) + next)));
    [0, 1, 2, 3].map(|i| if seat.row(i / 2) < first_bad[i % 2] { sums[i] } else { f32::NAN })
}
