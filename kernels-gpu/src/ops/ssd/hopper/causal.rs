//! Adds `M X`, such that no token's outputs depend on a later token.
//!
//! M is zero above its diagonal, but zero times a NaN or an infinity is NaN. So the tensor cores'
//! result is checked, and in the rare chunk whose X is not finite each warp works its share out again.

use super::mix::Mixed;
use super::writer::Sums;
use super::{CHUNK, ChunkTile, STEPS};
use crate::isa::element::Half;
use crate::isa::wgmma::{self, RegisterAccumulator};
use crate::isa::{math, warp};
use crate::tile::fragment::{Fragment, Seat};
use crate::tile::{Smem, product, unrolled};

/// `earlier` times each row's decay, plus the product.
#[inline(always)]
pub fn add_product<E: Half>(
    (earlier, decays): (&Sums, [f32; 2]),
    Mixed { steps: m, units }: Mixed,
    x: Smem<[ChunkTile<E>; 1]>,
    seat: Seat,
) -> Sums
where
    Sums: RegisterAccumulator<E>,
{
    // A product that has units is made apart, and added afterwards.
    let first =
        |earlier: &Sums, i: usize| if E::IS_F16 { 0.0 } else { earlier[i] * decays[i / 2 % 2] };
    let mut y = if E::IS_F16 { wgmma::unset() } else { *earlier };
    for i in 0..if E::IS_F16 { 0 } else { y.len() } {
        y[i] = first(earlier, i);
    }
    product::start_from_registers(&mut y, m, |y, m, i| {
        if i < Mixed::count::<E>() as u32 {
            y.registers_by_shared::<1>(m, x.n_major(i % STEPS as u32), i > 0 || !E::IS_F16)
        }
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
            let sums = [0, 1, 2, 3].map(|i| first(&y, i));
            let sums = careful_product::<E>(sums, &m, x.at(0).load_columns(seat, group), seat);
            for i in 0..y.len() {
                y[i] = if i + 4 < y.len() { y[i + 4] } else { sums[i % 4] };
            }
            group += 1;
        }
    }
    for i in 0..if E::IS_F16 { y.len() } else { 0 } {
        y[i] = math::fma(y[i], units[i / 2 % 2].size, earlier[i] * decays[i / 2 % 2]);
    }
    y
}

/// Adds eight columns of the product. Each is NaN from its first token that is not finite, and before that
/// it has the sums of `wgmma`, in the same order.
#[inline(always)]
fn careful_product<E: Half>(
    mut sums: [f32; 4],
    m: &[Fragment; 2 * STEPS],
    mut x: [u32; 2 * STEPS],
    seat: Seat,
) -> [f32; 4] {
    let mut first_bad = CHUNK;
    unrolled::<{ 2 * STEPS }>(|pair| {
        let bad = E::not_finite(x[pair]);
        let token = seat.column(2 * pair) + u32::from(bad & 1 == 0);
        first_bad = if bad != 0 { first_bad.min(token) } else { first_bad };
        x[pair] &= !bad;
    });
    for level in 0..2 {
        first_bad = first_bad.min(warp::shuffle(first_bad, seat.lane ^ (1 << level)));
    }
    unrolled::<{ 2 * STEPS }>(|i| {
        if i < Mixed::count::<E>() {
            sums = E::mma(sums, m[i], [x[2 * (i % STEPS)], x[2 * (i % STEPS) + 1]]);
        }
    });
    let first_bad = [0, 1].map(|next| warp::shuffle(first_bad, 4 * (seat.column(0) + next)));
    [0, 1, 2, 3].map(|i| if seat.row(i / 2) < first_bad[i % 2] { sums[i] } else { f32::NAN })
}
