//! Matrices of 16 x 16 in one warp's registers.
//!
//! A lane has rows `quad` and `quad + 8`, at columns `2 * seat`, the next, and those 8 on. Rounded, they are a
//! [`Fragment`].

use crate::isa::{math, warp};
use crate::recurrence::lanes::{quad, seat};
use crate::tile::fragment::{self, Fragment};
use crate::tile::unrolled;

/// In f32. Element `i` is in the lane's row `i / 2 % 2`.
pub type Square = [f32; 8];

#[inline(always)]
pub fn row(element: usize) -> u32 {
    quad() + 8 * (element as u32 / 2 % 2)
}

#[inline(always)]
pub fn column(element: usize) -> u32 {
    2 * seat() + element as u32 % 2 + 8 * (element as u32 / 4)
}

/// The one whose elements `element` gives, as straight code.
#[inline(always)]
pub fn from_fn(element: impl Fn(usize) -> f32) -> Square {
    let mut square = [0.0; 8];
    unrolled::<8>(|i| square[i] = element(i));
    square
}

#[inline(always)]
pub fn to_bf16(square: Square) -> Fragment {
    fragment::to_bf16(&square, 0)
}

#[inline(always)]
pub fn from_bf16(fragment: Fragment) -> Square {
    from_fn(|i| math::unpack_bf16(fragment[i / 2])[i % 2])
}

#[inline(always)]
pub fn to_f16(square: Square) -> Fragment {
    [0, 1, 2, 3].map(|pair| math::pack_f16(fragment::pair(&square, pair)))
}

#[inline(always)]
pub fn transposed([a, b, c, d]: Fragment) -> Fragment {
    [a, c, b, d].map(warp::transpose)
}

#[inline(always)]
fn add_by(
    mma: impl Fn([f32; 4], Fragment, [u32; 2]) -> [f32; 4],
    sums: Square,
    a: Fragment,
    b: Fragment,
) -> Square {
    let halves =
        [0, 1].map(|half| mma([0, 1, 2, 3].map(|i| sums[4 * half + i]), a, [b[half], b[half + 2]]));
    from_fn(|i| halves[i / 4][i % 4])
}

/// `sums + a bᵀ`.
#[inline(always)]
pub fn add_bf16(sums: Square, a: Fragment, b: Fragment) -> Square {
    add_by(warp::mma_m16n8k16, sums, a, b)
}

/// `sums + a bᵀ`.
#[inline(always)]
pub fn add_f16(sums: Square, a: Fragment, b: Fragment) -> Square {
    add_by(warp::mma_m16n8k16_f16, sums, a, b)
}

/// The diagonal's elements in the lane's two rows.
#[inline(always)]
pub fn diagonal(square: Square) -> [f32; 2] {
    let is_even = quad().is_multiple_of(2);
    [0, 6].map(|i| {
        warp::shuffle_f32(if is_even { square[i] } else { square[i + 1] }, 4 * quad() + quad() / 2)
    })
}

/// Given a value for each of the lane's rows, the one for each element's column.
#[inline(always)]
pub fn by_column(by_row: [f32; 2]) -> Square {
    let values =
        [0, 1, 2, 3].map(|i| warp::shuffle_f32(by_row[i / 2], 8 * seat() + 4 * (i as u32 % 2)));
    from_fn(|i| values[i / 4 * 2 + i % 2])
}

/// `(I + L)⁻ᵀ`, where L is the part of `lower` below the diagonal.
///
/// Blocks on the diagonal double in size: the corner of the inverse of `[[X, 0], [Y, Z]]` is `-Z⁻¹ Y X⁻¹`. Powers
/// of L would overflow. An element that is not finite is taken as 0, or the products would spread it to earlier rows.
#[inline(always)]
pub fn transposed_inverse(lower: Square) -> Square {
    let negated = from_fn(|i| if lower[i].is_finite() { -lower[i] } else { 0.0 });
    // The corners that join blocks of this size.
    let corners = |size: u32| {
        from_fn(|i| {
            if (row(i) ^ column(i)) / size == 1 && row(i) > column(i) { negated[i] } else { 0.0 }
        })
    };
    let pairs = corners(1);
    let mut inverse = to_f16(from_fn(|i| if row(i) == column(i) { 1.0 } else { pairs[i] }));
    let mut result = {
        let rounded = transposed(inverse);
        from_fn(|i| math::unpack_f16(rounded[i / 2])[i % 2])
    };
    unrolled::<3>(|level| {
        let rounded = to_f16(result);
        if level > 0 {
            inverse = transposed(rounded);
        }
        let partial = add_f16([0.0; 8], rounded, to_f16(corners(2 << level)));
        result = add_f16(result, to_f16(partial), inverse);
    });
    result
}
