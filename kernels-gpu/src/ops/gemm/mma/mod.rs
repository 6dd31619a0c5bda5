//! The product on `mma`, for any card: [`streaming`] for few tokens, and [`tiled`] for many.
//!
//! The order of a sum over K is free, so a lane takes a row in *pieces*: 16 bytes of weights, and the same
//! values of K of the activations. A quad has a block of K in two pieces each.
//!
//! | Activations | Weights | Multiplied as |
//! |---|---|---|
//! | bf16 or f16 | the same | they are |
//! | e4m3 | e4m3 | they are, or before Ada both as f16 |
//! | bf16 or f16 | e4m3 | the activations' type |

pub mod streaming;
pub mod tiled;

use core::marker::PhantomData;

use super::Problem;
use crate::isa::element::{Bf16, Element, F16, Half, Kind};
use crate::isa::math;
use crate::isa::target::{self, Target};
use crate::recurrence::codes::has_e4m3_nan;
use crate::tile::{ROW_BYTES, unrolled};

/// A lane's piece of one row, as it is stored or as `mma` takes it. The second half is there only if it has 32 bytes.
type Piece = [u32; 8];

/// Activations of `A`, with weights of `W`.
struct Pairing<A, W>(PhantomData<(A, W)>);

impl<A: Element, W: Element> Pairing<A, W> {
    /// How many times as long a row of the activations is.
    const WIDTH: usize = (A::BYTES / W::BYTES) as usize;
    const IS_SCALED: bool = W::BYTES == 1;

    #[inline(always)]
    fn widens() -> bool {
        Self::IS_SCALED && (Self::WIDTH == 2 || !target::has(Target::Sm89))
    }

    /// What makes up for the codes that were moved into f16 as they are, with another bias.
    #[inline(always)]
    fn excess() -> f32 {
        match A::KIND {
            Kind::E4m3 if Self::widens() => 65_536.0,
            Kind::F16 if Self::widens() => 256.0,
            _ => 1.0,
        }
    }

    /// A stored piece of `E`, as `mma` takes it.
    #[inline(always)]
    fn ready<E: Element>(stored: Piece) -> Piece {
        if E::BYTES == 2 || !Self::widens() {
            return stored;
        }
        let mut pairs = [0; 8];
        unrolled::<8>(|i| {
            // Each code's sign fills the byte above it, and so reaches the top of its half.
            let spread = math::pick_bytes(stored[i / 2], 0, [0x9180, 0xb3a2][i % 2]);
            pairs[i] = match A::KIND {
                // A factor of 2^120 makes up the difference in bias, also for subnormals.
                Kind::Bf16 => Bf16::fma(spread << 4 & 0x87f0_87f0, 0x7b80_7b80, 0x8000_8000),
                _ => spread << 7 & 0xbf80_bf80,
            };
        });
        pairs[0] = if has_e4m3_nan(4, |i| stored[i]) { u32::MAX } else { pairs[0] };
        pairs
    }

    /// Adds the products of 16 rows' pieces with those of eight others, one `step` of [`Self::steps`].
    #[inline(always)]
    fn multiply(
        sums: [f32; 4],
        [upper, lower]: &[Piece; 2],
        right: &Piece,
        step: usize,
    ) -> [f32; 4] {
        let (i, j) = (2 * step, 2 * step + 1);
        let mma = if A::BYTES == 1 && Self::widens() { F16::mma } else { A::mma };
        mma(sums, [upper[i], lower[i], upper[j], lower[j]], [right[i], right[j]])
    }

    /// Runs `body` for each product that a piece takes.
    #[inline(always)]
    fn steps(mut body: impl FnMut(usize)) {
        unrolled::<4>(|step| {
            if step < 2 || Self::widens() {
                body(step)
            }
        });
    }

    /// Bytes in a row of the weights.
    #[inline(always)]
    fn row_bytes(problem: &Problem) -> u32 {
        problem.k * W::BYTES
    }

    /// Blocks along K.
    #[inline(always)]
    fn k_blocks(problem: &Problem) -> u32 {
        Self::row_bytes(problem).div_ceil(ROW_BYTES)
    }
}

/// One or two runs of 16 bytes, as a piece.
#[inline(always)]
fn piece(runs: usize, run: impl Fn(u32) -> [u32; 4]) -> Piece {
    let ([a, b, c, d], [e, f, g, h]) = (run(0), if runs == 2 { run(1) } else { [0; 4] });
    [a, b, c, d, e, f, g, h]
}
