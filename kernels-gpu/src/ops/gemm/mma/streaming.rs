//! The product for few tokens, whose time is that of streaming the weights.
//!
//! It computes `outᵀ = W Aᵀ`, with both operands going straight into registers. A block's eight warps form *teams*,
//! each with a tile's features. A team's warps take its blocks of K in turn, and then add up their sums in order,
//! through shared memory. Each operand's registers are loaded again as soon as they have been used, and L2 is asked
//! for the weights some turns ahead, which costs none.

use core::array;
use core::marker::PhantomData;

use super::{Pairing, Piece, piece};
use crate::abi::Array;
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

/// The kernel. The grid has a block for each `8 * GROUPS` tokens of each of its teams' features together.
///
/// # Safety
/// The parameter must be as its fields say, with no size 0, and operands of these types whose rows are dense, aligned
/// to 16 bytes, and whole pieces long.
#[inline(always)]
pub unsafe fn run<A: Element, W: Element, const SLABS: usize, const GROUPS: usize>(
    &Params { ref problem, split }: &Params,
) {
    const { assert!(8 * GROUPS <= WARP as usize) };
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
    let source = Source::<A, W> { problem, corner, k_blocks, types: PhantomData };
    let (mut weights, mut groups) = (source.weights::<SLABS>(rank), [[[0; 8]; 2]; GROUPS]);
    // As many groups are on their way as there are registers for.
    let ahead = GROUPS.min(2 * W::BYTES as usize / Pairing::<A, W>::WIDTH);
    unrolled::<GROUPS>(|group| {
        if group < ahead {
            groups[group] = source.group(group, rank);
        }
    });
    while k_block < k_blocks {
        prefetch(k_block + TURNS_AHEAD * split);
        let (left, next) = (weights.ready::<A, W>(), k_block + split);
        // The branch keeps `ptxas` from putting these loads off until after the products.
        if next < k_blocks {
            weights = source.weights(next);
        }
        unrolled::<GROUPS>(|group| {
            left.add_products::<A, W>(&mut sums[group], group, &groups[group % ahead]);
            let later = group + ahead;
            groups[group % ahead] =
                source.group(later % GROUPS, if later < GROUPS { k_block } else { next });
        });
        k_block = warp::opaque(next);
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

/// A lane's share of a block of K, but for the activations.
#[derive(Clone, Copy)]
struct Weights<const SLABS: usize> {
    /// For each slab and half of the block, two rows'.
    pieces: [[[Piece; 2]; 2]; SLABS],
    /// The weights', and that of the tile's token whose number the lane has.
    scales: [f32; 2],
}

/// A warp's operands: zeros past K, and past their last rows those again. The problem must be as [`run`] says.
struct Source<'a, A, W> {
    problem: &'a Problem,
    corner: Corner,
    /// 0 if the corner is past the last feature.
    k_blocks: u32,
    types: PhantomData<(A, W)>,
}

impl<A: Element, W: Element> Source<'_, A, W> {
    /// A lane's piece of half a block. A quad's first pieces are adjacent, and so are its second.
    #[inline(always)]
    fn piece(&self, row: u64, runs: usize, [k_block, half]: [u32; 2]) -> Piece {
        let byte = k_block * ROW_BYTES + half * (ROW_BYTES / 2) + 16 * seat();
        let exists = byte < Pairing::<A, W>::row_bytes(self.problem);
        let first = row + u64::from(byte) * runs as u64;
        // SAFETY: only a piece that exists is read, and it is aligned.
        piece(runs, |run| unsafe { memory::load_if(exists, first + u64::from(16 * run)) })
    }

    /// One of `scales`, from a `row` that it has, or 1 if there are none.
    #[inline(always)]
    fn scale(&self, scales: &Array<2>, is_scaled: bool, [row, k_block]: [u32; 2]) -> f32 {
        match is_scaled && scales.is_present() && k_block < self.k_blocks {
            // SAFETY: the row and the block are in range.
            true => unsafe { memory::load::<f32>(scales.at([row, k_block])) },
            false => 1.0,
        }
    }

    #[inline(always)]
    fn weights<const SLABS: usize>(&self, k_block: u32) -> Weights<SLABS> {
        let Problem { activation_scales, weights, block_scales, m, n, .. } = self.problem;
        let (first, mut pieces) = (self.corner.feature, [[[[0; 8]; 2]; 2]; SLABS]);
        unrolled::<SLABS>(|slab| {
            let rows = [0, 8].map(|row| (first + 16 * slab as u32 + row + quad()).min(n - 1));
            pieces[slab] = [0, 1]
                .map(|half| rows.map(|row| self.piece(weights.at([row, 0]), 1, [k_block, half])));
        });
        let token = (self.corner.token + thread::lane()).min(m - 1);
        let scales = [
            self.scale(block_scales, W::BYTES == 1, [first / BLOCK, k_block]),
            self.scale(activation_scales, A::BYTES == 1, [token, k_block]),
        ];
        Weights { pieces, scales }
    }

    /// The activations of a group, in both halves of a block.
    #[inline(always)]
    fn group(&self, group: usize, k_block: u32) -> [Piece; 2] {
        let token = (self.corner.token + 8 * group as u32 + quad()).min(self.problem.m - 1);
        let row = self.problem.activations.at([token, 0]);
        [0, 1].map(|half| self.piece(row, Pairing::<A, W>::WIDTH, [k_block, half]))
    }
}

impl<const SLABS: usize> Weights<SLABS> {
    /// As `mma` takes them.
    #[inline(always)]
    fn ready<A: Element, W: Element>(&self) -> Self {
        let mut pieces = self.pieces;
        unrolled::<SLABS>(|slab| {
            pieces[slab] = [0, 1].map(|half| {
                [0, 1].map(|row| Pairing::<A, W>::ready::<W>(self.pieces[slab][half][row]))
            })
        });
        Self { pieces, ..*self }
    }

    /// Adds the products of weights that are [`Self::ready`] with a group.
    #[inline(always)]
    fn add_products<A: Element, W: Element>(
        &self,
        sums: &mut [[f32; 4]; SLABS],
        group: usize,
        stored: &[Piece; 2],
    ) {
        let is_scaled = Pairing::<A, W>::IS_SCALED;
        let mut partial = if is_scaled { [[0.0; 4]; SLABS] } else { *sums };
        unrolled::<2>(|half| {
            let right = Pairing::<A, W>::ready::<A>(stored[half]);
            Pairing::<A, W>::steps(|step| {
                unrolled::<SLABS>(|slab| {
                    let left = &self.pieces[slab][half];
                    partial[slab] = Pairing::<A, W>::multiply(partial[slab], left, &right, step)
                })
            });
        });
        let own = self.scales[1] * (self.scales[0] * Pairing::<A, W>::excess());
        let scales = [0, 1].map(|i| match A::BYTES {
            1 => warp::shuffle_f32(own, 8 * group as u32 + 2 * seat() + i),
            _ => own,
        });
        unrolled::<SLABS>(|slab| {
            sums[slab] = match is_scaled {
                true => {
                    array::from_fn(|i| math::fma(scales[i % 2], partial[slab][i], sums[slab][i]))
                }
                false => partial[slab],
            };
        });
    }
}
