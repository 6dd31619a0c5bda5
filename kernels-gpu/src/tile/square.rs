//! Matrices of 16 x 16 in one warp's registers.
//!
//! A lane has rows `quad` and `quad + 8`, at columns `2 * seat`, the next, and those 8 on. Rounded, they are a
//! [`Fragment`].

use super::fragment::{self, Fragment, quad, seat};
use super::unrolled;
use crate::isa::element::{F16, Half};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, warp};

/// In f32. Element `i` is in the lane's row `i / 2 % 2`.
pub type Square = [f32; 8];

/// The elements that are in the lane's first row: one for each of its four columns, which in a transposed
/// square are tokens.
pub const BY_TOKEN: [usize; 4] = [0, 1, 4, 5];

/// Which of those an element shares its column with.
#[inline(always)]
pub fn token_of(element: usize) -> usize {
    element / 4 * 2 + element % 2
}

/// An element's row.
#[inline(always)]
pub fn row(element: usize) -> u32 {
    quad() + 8 * (element as u32 / 2 % 2)
}

/// An element's column.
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

/// Rounds to nearest.
#[inline(always)]
pub fn round<E: Half>(square: Square) -> Fragment {
    fragment::round::<E, _>(&square, 0)
}

/// The inverse of [`round`].
#[inline(always)]
pub fn widen<E: Half>(fragment: Fragment) -> Square {
    from_fn(|i| E::unpack(fragment[i / 2])[i % 2])
}

/// The one whose two rows are the halves of [`Matrix::pairs`](super::matrix::Matrix::pairs).
#[inline(always)]
pub fn from_pairs<E: Half>(pairs: [u32; 4]) -> Square {
    from_fn(|i| E::unpack(pairs[token_of(i)])[i / 2 % 2])
}

/// The transpose.
#[inline(always)]
pub fn transposed([a, b, c, d]: Fragment) -> Fragment {
    [a, c, b, d].map(warp::transpose)
}

/// The same in f32, as the lower halves of its words and then the upper.
#[inline(always)]
pub fn transposed_whole(square: Square) -> Square {
    let halves = |[a, b]: [u32; 2], half: usize| math::pick_bytes(a, b, [0x5410, 0x7632][half]);
    let [low, high] = [0, 1].map(|half| {
        transposed([0, 2, 4, 6].map(|i| halves([square[i], square[i + 1]].map(f32::to_bits), half)))
    });
    from_fn(|i| f32::from_bits(halves([low[i / 2], high[i / 2]], i % 2)))
}

/// `sums + a bᵀ`.
#[inline(always)]
pub fn add<E: Half>(sums: Square, a: Fragment, b: Fragment) -> Square {
    let halves = [0, 1]
        .map(|half| E::mma([0, 1, 2, 3].map(|i| sums[4 * half + i]), a, [b[half], b[half + 2]]));
    from_fn(|i| halves[i / 4][i % 4])
}

/// Given a value for each of the lane's rows, its sum with those of the rows before.
#[inline(always)]
pub fn running_sums(mut values: [f32; 2]) -> [f32; 2] {
    unrolled::<3>(|level| {
        let earlier =
            values.map(|value| warp::shuffle_f32(value, thread::lane().wrapping_sub(4 << level)));
        values =
            [0, 1].map(|i| if quad() >= 1 << level { values[i] + earlier[i] } else { values[i] });
    });
    [values[0], values[1] + warp::shuffle_f32(values[0], WARP - 1)]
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
    let mut inverse = round::<F16>(from_fn(|i| if row(i) == column(i) { 1.0 } else { pairs[i] }));
    let mut result = widen::<F16>(transposed(inverse));
    unrolled::<3>(|level| {
        let rounded = round::<F16>(result);
        if level > 0 {
            inverse = transposed(rounded);
        }
        let partial = add::<F16>([0.0; 8], rounded, round::<F16>(corners(2 << level)));
        result = add::<F16>(result, round::<F16>(partial), inverse);
    });
    result
}
