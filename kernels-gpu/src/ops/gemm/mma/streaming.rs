//! The product for few tokens, whose time is that of streaming the weights.
//!
//! It computes `outᵀ = W Aᵀ`, with both operands going straight into registers. A block's eight warps form *teams*,
//! each with a tile's features. A team's warps take its blocks of K in turn, and then add up their sums in order,
//! through shared memory. L2 is asked for the weights some turns ahead, which costs no registers.

use core::array;

use super::{Pairing, Piece, piece};
use crate::isa::element::Element;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, sync, warp};
use crate::ops::fp8::BLOCK;
use crate::ops::gemm::{Corner, Problem};
use crate::tile::fragment::{quad, seat};
use crate::tile::{ROW_BYTES, Smem, unrolled};

/// Warps in a block.
pub const WARPS: u32 = 8;
const TURNS_AHEAD: u32 = 2;

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The call.
    pub problem: Problem,
    /// Warps in a team: a power of two, up to [`WARPS`].
    pub split: u32,
}

/// Each warp's sums, for `SLABS` of 16 features by `GROUPS` of 8 tokens.
pub type Shared<const SLABS: usize, const GROUPS: usize> =
    [[[[[f32; 4]; WARP as usize]; SLABS]; GROUPS]; WARPS as usize];

type Sums<const SLABS: usize, const GROUPS: usize> = [[[f32; 4]; SLABS]; GROUPS];

/// The kernel. The grid has a block for each `8 * GROUPS` tokens of each of its teams' features together.
///
/// # Safety
/// The parameter must be as its fields say, with no size 0, and operands of these types whose rows are dense, aligned
/// to 16 bytes, and whole pieces long.
#[inline(always)]
pub unsafe fn run<A: Element, W: Element, const SLABS: usize, const GROUPS: usize>(
    &Params { ref problem, split }: &Params,
) {
    let (warp, down) =
        (warp::uniform(thread::index() / WARP), problem.m.div_ceil(8 * GROUPS as u32));
    let (rank, team) =
        (warp & (split - 1), (thread::block() / down * WARPS + warp) >> split.trailing_zeros());
    let corner = Corner {
        token: thread::block() % down * 8 * GROUPS as u32,
        feature: team * 16 * SLABS as u32,
    };
    let k_blocks = if corner.feature < problem.n { Pairing::<A, W>::k_blocks(problem) } else { 0 };
    let own_row = problem
        .weights
        .at([(corner.feature + thread::lane() % (16 * SLABS as u32)).min(problem.n - 1), 0]);
    let prefetch = |k_block: u32| {
        if k_block < k_blocks {
            // SAFETY: the row was clamped, and has this block.
            unsafe { memory::prefetch(own_row + u64::from(k_block * ROW_BYTES)) };
        }
    };
    unrolled::<{ TURNS_AHEAD as usize }>(|turn| prefetch(rank + turn as u32 * split));
    sync::grid_dependency_wait();

    let (mut sums, mut k_block) = ([[[0.0; 4]; SLABS]; GROUPS], rank);
    while k_block < k_blocks {
        prefetch(k_block + TURNS_AHEAD * split);
        // SAFETY: the corner and the block are in range.
        unsafe { Pairing::<A, W>::add_block(&mut sums, problem, corner, k_block) };
        k_block = warp::opaque(k_block + split);
    }

    let shared = Smem::<Shared<SLABS, GROUPS>>::whole();
    let place =
        |warp: u32, group: u32, slab: u32| shared.at(warp).at(group).at(slab).at(thread::lane());
    unrolled::<GROUPS>(|group| {
        unrolled::<SLABS>(|slab| place(warp, group as u32, slab as u32).store(sums[group][slab]))
    });
    sync::block();
    let mut index = rank;
    while index < (SLABS * GROUPS) as u32 {
        let (group, slab, mut total) = (index / SLABS as u32, index % SLABS as u32, [0.0; 4]);
        let features = [0, 8].map(|half| corner.feature + 16 * slab + half + quad());
        let affine = features.map(|feature| problem.affine(feature));
        for other in 0..split {
            let share = place(warp - rank + other, group, slab).load();
            total = array::from_fn(|i| total[i] + share[i]);
        }
        unrolled::<4>(|i| {
            let (token, (scale, bias)) =
                (corner.token + 8 * group + 2 * seat() + i as u32 % 2, affine[i / 2]);
            if token < problem.m && features[i / 2] < problem.n {
                // SAFETY: just checked.
                unsafe {
                    problem
                        .out
                        .set_float([token, features[i / 2]], math::fma(total[i], scale, bias))
                };
            }
        });
        index += split;
    }
}

impl<A: Element, W: Element> Pairing<A, W> {
    /// # Safety
    /// As for [`run`], with the corner and the block in range.
    #[inline(always)]
    unsafe fn add_block<const SLABS: usize, const GROUPS: usize>(
        sums: &mut Sums<SLABS, GROUPS>,
        problem: &Problem,
        corner: Corner,
        k_block: u32,
    ) {
        let Problem { activations, activation_scales, weights, block_scales, m, n, .. } = problem;
        // A quad's first pieces are adjacent, and so are its second.
        let bytes = [0, ROW_BYTES / 2].map(|half| k_block * ROW_BYTES + half + 16 * seat());
        let load = |row: u64, runs: usize, wanted: bool| -> [Piece; 2] {
            bytes.map(|byte| {
                let (first, exists) = (
                    row + u64::from(byte) * runs as u64,
                    wanted && byte < Self::row_bytes(problem),
                );
                // SAFETY: only a piece that exists is read, and it is aligned.
                piece(runs, |run| unsafe { memory::load_if(exists, first + u64::from(16 * run)) })
            })
        };
        let scale = |is_there: bool, address: u64| match is_there {
            // SAFETY: each use clamps its row, and the block is in range.
            true => unsafe { memory::load::<f32>(address) },
            false => 1.0,
        };
        let load_group = |group: usize| {
            let first = corner.token + 8 * group as u32;
            let scales = [0, 1].map(|i| {
                let at = activation_scales.at([(first + 2 * seat() + i).min(m - 1), k_block]);
                scale(A::BYTES == 1 && activation_scales.is_present(), at)
            });
            (load(activations.at([first + quad(), 0]), Self::WIDTH, first + quad() < *m), scales)
        };

        let mut rows = [[[[0; 8]; 2]; 2]; SLABS];
        unrolled::<SLABS>(|slab| {
            rows[slab] = [0, 8].map(|half| {
                load(
                    weights.at([(corner.feature + 16 * slab as u32 + half + quad()).min(n - 1), 0]),
                    1,
                    true,
                )
            });
        });
        let weight_scale = scale(
            Self::IS_SCALED && block_scales.is_present(),
            block_scales.at([corner.feature / BLOCK, k_block]),
        );
        // As many groups are on their way as there are registers for.
        let ahead = if Self::WIDTH == 2 { 1 } else { 4 };
        let mut groups = [([[0; 8]; 2], [0.0; 2]); GROUPS];
        unrolled::<GROUPS>(|group| {
            if group < ahead {
                groups[group] = load_group(group);
            }
        });
        let mut left = [[[[0; 8]; 2]; 2]; SLABS];
        unrolled::<SLABS>(|slab| {
            left[slab] =
                [0, 1].map(|half| [0, 1].map(|row| Self::ready::<W>(rows[slab][row][half])))
        });

        unrolled::<GROUPS>(|group| {
            let (stored, token_scales) = groups[group];
            if group + ahead < GROUPS {
                groups[group + ahead] = load_group(group + ahead);
            }
            let mut partial = if Self::IS_SCALED { [[0.0; 4]; SLABS] } else { sums[group] };
            unrolled::<2>(|half| {
                let right = Self::ready::<A>(stored[half]);
                Self::steps(|step| {
                    unrolled::<SLABS>(|slab| {
                        partial[slab] =
                            Self::multiply(partial[slab], &left[slab][half], &right, step)
                    })
                });
            });
            let scales = token_scales.map(|own| own * (weight_scale * Self::excess()));
            unrolled::<SLABS>(|slab| {
                sums[group][slab] = match Self::IS_SCALED {
                    true => array::from_fn(|i| {
                        math::fma(scales[i % 2], partial[slab][i], sums[group][slab][i])
                    }),
                    false => partial[slab],
                };
            });
        });
    }
}
