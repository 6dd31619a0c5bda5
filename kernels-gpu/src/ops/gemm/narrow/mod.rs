//! The product for few tokens, whose time is that of streaming the weights.
//!
//! A tile of under 64 tokens computes `outᵀ = W Aᵀ`: weights fill `wgmma`'s 64 rows, and tokens its
//! columns, in steps of 8. A tile of 64 may have two *teams* that take its blocks of K in turn, so that one
//! has the tensor cores while the other scales its sums. One of 128 has a warpgroup for each deck. The
//! blocks of a cluster split K, and then add up their sums in rank order, each reading a share from the
//! others' shared memory.
//!
//! | Warps, in order | Job |
//! |---|---|
//! | 4 or 8 | the products |
//! | 1 | TMA loads of the operands |
//! | 1 | copies of the scales |
//! | 4, if fused | make the activations |
//!
//! Its time follows the bytes in flight, so a tile of 64 tokens or more that has an SM to itself has a deep ring.

mod fused;
mod loader;
mod outputs;

pub use fused::{Fusion, MAX_FUSED_TOKENS, MAX_NORM_GROUPS, MAX_NORM_UNITS, NORM_UNIT, Source};
use loader::Boxes;
use outputs::{Outputs, TokenSums};

use super::{
    Corner, DECK, Operand, Operands, Problem, ScaleSource, Scales, add_scaled, block_products,
    depth, is_scaled, suits_scales,
};
use crate::abi::DType;
use crate::isa::element::{Element, Kind};
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::wgmma::Accumulator;
use crate::isa::{math, mbarrier, sync, tma, warp, wgmma};
use crate::tile::fragment::Seat;
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::{Smem, product, shared_layout};

/// The most blocks that split K.
pub const MAX_SPLIT: u32 = 8;

/// Warpgroups in a team.
const fn decks(tokens: usize) -> u32 {
    (tokens as u32).div_ceil(DECK)
}

/// Threads in a block.
pub const fn threads(tokens: usize, teams: u32, fusion: Fusion) -> u32 {
    let fused_warps = if matches!(fusion, Fusion::None) { 0 } else { fused::WARPS };
    teams * decks(tokens) * WARPGROUP + (2 + fused_warps) * WARP
}

/// Sums that a thread has.
pub const fn registers(tokens: usize, features: usize) -> usize {
    tokens * features / (decks(tokens) * WARPGROUP) as usize
}

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Boxes have a tile's tokens. Absent if fused.
    pub activations: Operand,
    /// Boxes have a tile's features.
    pub weights: Operand,
    /// The call. If fused, it has no activations and no scales for them.
    pub problem: Problem,
    /// What it has instead.
    pub source: Source,
}

shared_layout! {
    struct Layout<type E, const TOKENS: usize, const FEATURES: usize, const STAGES: usize> {
        /// Afterwards, the block's sums.
        operands: [Operands<E, TOKENS, FEATURES>; STAGES],
        scales: [Scales<TOKENS>; STAGES],
        full: [Barrier; STAGES],
        empty: [Barrier; STAGES],
    }
}

/// The block's shared memory. `NORMS` is 1 if a norm is fused, and otherwise 0.
#[repr(C)]
pub struct Shared<
    E,
    const TOKENS: usize,
    const FEATURES: usize,
    const STAGES: usize,
    const NORMS: usize,
>(Layout<E, TOKENS, FEATURES, STAGES>, [fused::Sums; NORMS]);

/// The kernel, for tiles of `TOKENS` x `FEATURES`. `FUSION` is a [`Fusion`]'s discriminant. The
/// grid has a cluster for each tile.
///
/// # Safety
/// The parameter must be as its fields say, with no size 0, `n` even, `k` a multiple of 8, and
/// the output's rows dense and aligned to 4 bytes.
#[inline(always)]
pub unsafe fn run<
    E: Element,
    const TOKENS: usize,
    const FEATURES: usize,
    const REGISTERS: usize,
    const STAGES: usize,
    const TEAMS: u32,
    const FUSION: u32,
>(
    params: &Params,
) where
    [f32; REGISTERS]: Accumulator<E>,
{
    const {
        assert!(REGISTERS == registers(TOKENS, FEATURES) && suits_scales(FEATURES));
        assert!(TOKENS == 64 || TEAMS == 1 && (TOKENS == 128 || TOKENS < 64 && FEATURES == 64));
        assert!(
            size_of::<[TokenSums<FEATURES>; TOKENS]>()
                <= size_of::<[Operands<E, TOKENS, FEATURES>; STAGES]>()
        );
        // A stage keeps its team, which so sees every phase of its barriers.
        assert!(TEAMS == 1 || TEAMS == 2 && STAGES.is_multiple_of(2) && is_scaled::<E>());
    };
    let (is_fused, is_norm) = (FUSION != Fusion::None as u32, FUSION == Fusion::Norm as u32);
    let (problem, shared) = (&params.problem, Smem::<Layout<E, TOKENS, FEATURES, STAGES>>::whole());
    let (warp, team_warps) =
        (warp::uniform(thread::index() / WARP), decks(TOKENS) * WARPGROUP / WARP);
    let math_warps = TEAMS * team_warps;
    let (rank, split) = (thread::cluster_rank(), thread::cluster_blocks());
    let (tile, down) = (thread::block() / split, problem.m.div_ceil(TOKENS as u32));
    let corner =
        Corner { token: tile % down * TOKENS as u32, feature: tile / down * FEATURES as u32 };
    let k_blocks = problem.k_blocks() * rank / split..problem.k_blocks() * (rank + 1) / split;
    let boxes = Boxes::new::<TOKENS, FEATURES>(params, corner, is_fused);

    shared.scales().init();
    if thread::index() == WARP {
        let scale_lanes = if const { is_scaled::<E>() } { WARP } else { 0 };
        shared.full().init(1 + scale_lanes + u32::from(is_fused));
        shared.empty().init(team_warps);
        mbarrier::fence_init();
    } else if warp == math_warps && warp::elect() {
        if let Some(map) = boxes.activations {
            tma::prefetch_map(map);
        }
        tma::prefetch_map(boxes.weights);
    }
    sync::block();

    // What needs no memory comes before the wait for the prior kernels, and what the outputs need
    // comes before the first stage does.
    let source = ScaleSource::new(problem, corner, k_blocks.start);
    if warp == math_warps && warp::elect() {
        boxes.prefetch_weights::<E>(corner, k_blocks.clone());
    } else if is_norm && warp == math_warps + 2 {
        params.source.prefetch_weight(
            k_blocks.start * depth::<E>()..problem.k.min(k_blocks.end * depth::<E>()),
        );
    }
    sync::grid_dependency_wait();
    let count = k_blocks.end - k_blocks.start;
    if warp == math_warps {
        shared.load_operands(&boxes, corner, k_blocks);
    } else if const { is_scaled::<E>() } && warp == math_warps + 1 {
        shared.load_scales(problem, source, count);
    } else if is_fused && warp > math_warps + 1 {
        let make = |dtype| {
            shared.make_activations(params, k_blocks, warp - math_warps - 2, (is_norm, dtype))
        };
        // A norm's time goes with the length of its code, so each type has its own.
        match (E::KIND, params.source.x.dtype) {
            (_, dtype) if !is_norm => make(dtype),
            (Kind::F16, _) | (Kind::E4m3, DType::F16) => make(DType::F16),
            _ => make(DType::BF16),
        }
    }
    let outputs = Outputs::new::<TOKENS, FEATURES>(problem, corner, rank, split);
    if warp < math_warps {
        let post = Post {
            team: warp / team_warps,
            first_token: warp % team_warps * WARP / WARPGROUP * DECK,
            seat: Seat::in_warp(warp),
        };
        let sums = match const { is_scaled::<E>() } {
            true => shared.add_scaled_blocks::<REGISTERS, TEAMS>(corner, count, post),
            false => shared.add_blocks::<REGISTERS>(count, post),
        };
        shared.leave_sums::<REGISTERS, TEAMS>(&sums, post);
    }
    shared.store_outputs(&outputs, split);
}

/// A thread's place among those that multiply.
#[derive(Clone, Copy)]
struct Post {
    team: u32,
    /// Where in the tile its deck starts.
    first_token: u32,
    seat: Seat,
}

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
{
    /// Whether weights are `wgmma`'s rows. Tokens are if they fill them: a thread then needs only two
    /// of their scales.
    const SWAPS: bool = TOKENS < 64;

    /// The products of a stage, for the deck that starts at `first_token`.
    #[inline(always)]
    fn products<const REGISTERS: usize>(
        self,
        turn: Turn<STAGES>,
        first_token: u32,
    ) -> impl FnOnce(&mut [f32; REGISTERS])
    where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let operands = self.operands().at(turn.stage());
        let (tokens, weights) = (operands.activations().rows_from(first_token), operands.weights());
        move |sums| match Self::SWAPS {
            true => block_products(weights, tokens)(sums),
            false => block_products(tokens, weights)(sums),
        }
    }

    /// A team's sums over its share of `k_blocks`.
    #[inline(always)]
    fn add_scaled_blocks<const REGISTERS: usize, const TEAMS: u32>(
        self,
        corner: Corner,
        k_blocks: u32,
        Post { team, first_token, seat }: Post,
    ) -> [f32; REGISTERS]
    where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let (mut sums, mut k_block, mut turn) = ([0.0; REGISTERS], team, Turn::after(team));
        while warp::uniform(k_block) < k_blocks {
            self.full().wait(turn);
            let scales = self.scales().at(turn.stage());
            let (mut partial, release) =
                (wgmma::unset(), || self.empty().of(turn).arrive_as_warp());
            let product = product::start(&mut partial, self.products(turn, first_token));
            if Self::SWAPS {
                let ([weight_scale, ..], mut by_token) =
                    (scales.by_span::<FEATURES>(corner), [[0.0; 2]; REGISTERS]);
                for pair in 0..REGISTERS / 4 {
                    by_token[pair] = scales.tokens().at(seat.column(2 * pair)).offset(0).load();
                }
                product.wait::<0>();
                release();
                for i in 0..REGISTERS {
                    sums[i] = math::fma(by_token[i / 4][i % 2] * weight_scale, partial[i], sums[i]);
                }
            } else {
                let (by_row, by_span) =
                    (scales.by_row(first_token, seat), scales.by_span::<FEATURES>(corner));
                product.wait::<0>();
                release();
                add_scaled(&mut sums, &partial, by_row, by_span);
            }
            for _ in 0..TEAMS {
                k_block += 1;
                turn.advance();
            }
        }
        sums
    }

    /// The same with no scales and one team, where a stage is given back during the next one's products.
    #[inline(always)]
    fn add_blocks<const REGISTERS: usize>(self, k_blocks: u32, post: Post) -> [f32; REGISTERS]
    where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let (mut sums, mut k_block, mut turn) = ([0.0; REGISTERS], 1, Turn::FIRST);
        if warp::uniform(k_blocks) == 0 {
            return sums;
        }
        self.full().wait(turn);
        let mut in_flight = product::start(&mut sums, self.products(turn, post.first_token));
        while warp::uniform(k_block) < k_blocks {
            let previous = turn;
            k_block += 1;
            turn.advance();
            self.full().wait(turn);
            in_flight.extend(self.products(turn, post.first_token));
            wgmma::wait::<1>();
            self.empty().of(previous).arrive_as_warp();
        }
        *in_flight.wait::<0>()
    }
}
