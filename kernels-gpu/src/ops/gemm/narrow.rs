//! The product for few tokens, whose time is that of streaming the weights.
//!
//! It computes `outᵀ = W Aᵀ`: weights fill `wgmma`'s 64 rows, and tokens its columns, in steps of 8.
//! A block takes 64 features. The blocks of a cluster split K, and then add up their sums in rank
//! order, each reading a share from the others' shared memory.
//!
//! | Warps | Job |
//! |---|---|
//! | 0 to 3 | the products |
//! | 4 | TMA loads of the operands |
//! | 5 | copies of the scales |
//! | 6 to 9 | if fused: quantise 16-bit activations straight into the stages |
//!
//! Several blocks fit on an SM, so the next launch sets itself up while this one finishes.

use core::ops::Range;

use super::{Accumulator, Corner, Operands, Problem, ScaleSource, Scales, depth, start_block};
use crate::abi::{Array, TensorMap};
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::{math, mbarrier, memory, sync, tma, warp, wgmma};
use crate::ops::fp8::BLOCK;
use crate::ops::fp8::scale::{Rule, amax_of_eight, encode_eight};
use crate::tile::fragment::Seat;
use crate::tile::global::{pack, unpack_eight};
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::product::InFlight;
use crate::tile::{Smem, Tile, reduce, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = WARPGROUP + 2 * WARP;
/// Threads in a block that also quantises.
pub const FUSED_THREADS: u32 = THREADS + QUANTIZER_WARPS * WARP;
/// Features that a block takes.
pub const FEATURES: usize = 64;
/// The most blocks that split K.
pub const MAX_SPLIT: u32 = 8;
/// The most tokens that the kernel can quantise itself.
pub const MAX_FUSED_TOKENS: u32 = 2;

const LOADER_WARP: u32 = 4;
const SCALES_WARP: u32 = 5;
const QUANTIZER_WARPS: u32 = 4;
const MATH_BARRIER: u32 = 1;

/// A block's sums for one token, with padding that spreads tokens over the banks.
type TokenSums = [f32; FEATURES + 4];

/// The kernel's parameter. The maps are those of [`super::map_spec`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Boxes have a tile's tokens. Absent if fused.
    pub activations: TensorMap,
    /// Boxes have [`FEATURES`] rows.
    pub weights: TensorMap,
    /// The call. If fused, it has no activations and no scales for them.
    pub problem: Problem,
    /// If fused, the 16-bit activations: `[m, k]`, with dense rows aligned to 16 bytes.
    pub unquantized: Array<2>,
    /// If fused, whether their scales are rounded up to powers of two.
    pub ue8m0: bool,
}

shared_layout! {
    struct Layout<const TOKENS: usize, const STAGES: usize> {
        /// Afterwards, the block's sums.
        operands: [Operands<TOKENS, FEATURES>; STAGES],
        scales: [Scales<TOKENS>; STAGES],
        loaded: [Barrier; STAGES],
        drained: [Barrier; STAGES],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<const TOKENS: usize, const STAGES: usize>(Layout<TOKENS, STAGES>);

/// The kernel, for tiles of `TOKENS` tokens. `REGISTERS` is half of that. The grid has a cluster
/// for each tile. The operands are e4m3 if `SCALED`, and bf16 if not.
///
/// # Safety
/// The parameter must be as its fields say, with no size 0, `n` and `k` multiples of 8, and the
/// output's rows dense and aligned to 8 bytes.
#[inline(always)]
pub unsafe fn run<
    const TOKENS: usize,
    const REGISTERS: usize,
    const STAGES: usize,
    const SCALED: bool,
    const FUSED: bool,
>(
    params: &Params,
) where
    [f32; REGISTERS]: Accumulator,
{
    const {
        assert!(
            size_of::<[TokenSums; TOKENS]>() <= size_of::<[Operands<TOKENS, FEATURES>; STAGES]>()
        )
    };
    let (problem, shared) = (&params.problem, Smem::<Layout<TOKENS, STAGES>>::whole());
    let warp = warp::uniform(thread::index() / WARP);
    let (rank, split) = (thread::cluster_rank(), thread::cluster_blocks());
    let (tile, down) = (thread::block() / split, problem.m.div_ceil(TOKENS as u32));
    let corner =
        Corner { token: tile % down * TOKENS as u32, feature: tile / down * FEATURES as u32 };
    let k_blocks = problem.k_blocks() * rank / split..problem.k_blocks() * (rank + 1) / split;

    shared.scales().init();
    if thread::index() == WARP {
        shared.loaded().init(if SCALED { 1 + WARP + u32::from(FUSED) } else { 1 });
        shared.drained().init(WARPGROUP / WARP);
        mbarrier::fence_init();
    } else if warp == LOADER_WARP && warp::elect() {
        if !FUSED {
            tma::prefetch_map(&params.activations);
        }
        tma::prefetch_map(&params.weights);
    }
    sync::block();
    sync::wait_for_prior_kernels();
    sync::launch_dependents();

    // SAFETY: the caller's promise.
    unsafe {
        if warp < LOADER_WARP {
            shared
                .multiply::<REGISTERS, SCALED>(k_blocks.end - k_blocks.start, Seat::in_warp(warp));
        } else if warp == LOADER_WARP {
            shared.load_operands::<FUSED>(params, corner, k_blocks, depth(SCALED));
        } else if SCALED && warp == SCALES_WARP {
            shared.load_scales(problem, corner, k_blocks);
        } else if FUSED {
            shared.quantize(params, k_blocks, warp - SCALES_WARP - 1);
        }
        sync::cluster_ordered();
        shared.store_outputs(problem, corner);
    }
    // A block must outlive its peers' reads of its sums.
    sync::cluster();
}

impl<const TOKENS: usize, const STAGES: usize> Smem<Layout<TOKENS, STAGES>> {
    #[inline(always)]
    fn sums(self) -> Smem<[TokenSums; TOKENS]> {
        self.operands().offset(0)
    }

    /// # Safety
    /// As for [`run`].
    #[inline(always)]
    unsafe fn load_operands<const FUSED: bool>(
        self,
        params: &Params,
        corner: Corner,
        k_blocks: Range<u32>,
        depth: u32,
    ) {
        let mut turn = Turn::FIRST;
        for k_block in k_blocks {
            self.drained().wait_previous_lap(turn);
            let (operands, loaded) = (self.operands().at(turn.stage()), self.loaded().of(turn));
            let k = k_block * depth;
            // SAFETY: the caller's promise; TMA fills what is past the edges with zeros.
            unsafe {
                if warp::elect() {
                    let activation_bytes = if FUSED { 0 } else { size_of::<Tile<TOKENS>>() };
                    loaded.arrive_expecting(size_of::<Tile<FEATURES>>() + activation_bytes);
                    tma::load(
                        operands.weights().address(),
                        &params.weights,
                        [k, corner.feature],
                        loaded.address(),
                    );
                    if !FUSED {
                        tma::load(
                            operands.activations().address(),
                            &params.activations,
                            [k, corner.token],
                            loaded.address(),
                        );
                    }
                }
            }
            turn.advance();
        }
    }

    /// # Safety
    /// As for [`run`].
    #[inline(always)]
    unsafe fn load_scales(self, problem: &Problem, corner: Corner, k_blocks: Range<u32>) {
        let (mut source, mut turn) =
            (ScaleSource::new(problem, corner, k_blocks.start), Turn::FIRST);
        for _ in k_blocks {
            self.drained().wait_previous_lap(turn);
            // SAFETY: the caller's promise.
            unsafe {
                source.fetch_next(problem, self.scales().at(turn.stage()), self.loaded().of(turn))
            };
            turn.advance();
        }
    }

    /// Quantises every fourth block of K, 16 lanes to a token. The tile's other rows reach only
    /// columns that are not stored.
    ///
    /// # Safety
    /// As for [`run`], with at most [`MAX_FUSED_TOKENS`].
    #[inline(always)]
    unsafe fn quantize(self, params: &Params, k_blocks: Range<u32>, quantizer: u32) {
        const LANES: u32 = WARP / MAX_FUSED_TOKENS;
        let (problem, x) = (&params.problem, &params.unquantized);
        let (token, own_k) = (thread::lane() / LANES, thread::lane() % LANES * 8);
        let load = |k_block: u32| {
            let k = k_block * BLOCK + own_k;
            // SAFETY: the caller's promise, and only what exists is read.
            unsafe {
                memory::load_if::<[u32; 4]>(token < problem.m && k < problem.k, x.at([token, k]))
            }
        };
        let mut k_block = k_blocks.start + quantizer;
        let mut next = load(k_block);
        while k_block < k_blocks.end {
            let (values, turn) =
                (unpack_eight(x.dtype, next), Turn::after(k_block - k_blocks.start));
            k_block += QUANTIZER_WARPS;
            next = load(k_block);
            let scale =
                Rule::unbounded(params.ue8m0).scale(reduce::run_amax(amax_of_eight(values), LANES));
            let codes = encode_eight(values.map(|value| scale.divide(value)));

            self.drained().wait_previous_lap(turn);
            self.operands().at(turn.stage()).activations().element(token, own_k).store(codes);
            if own_k == 0 {
                self.scales().at(turn.stage()).tokens().at(token).store(scale.value);
            }
            sync::fence_async_proxy();
            self.loaded().of(turn).arrive_as_warp();
        }
    }

    /// Waits for a stage, and starts its product.
    #[inline(always)]
    fn start<const REGISTERS: usize, const SCALED: bool>(
        self,
        sums: &mut [f32; REGISTERS],
        turn: Turn<STAGES>,
    ) -> InFlight<'_, REGISTERS>
    where
        [f32; REGISTERS]: Accumulator,
    {
        self.loaded().wait(turn);
        let operands = self.operands().at(turn.stage());
        start_block::<SCALED, _, _, _>(sums, operands.weights(), operands.activations())
    }

    /// Scales and adds a stage's product, while `LATER` others are in flight.
    #[inline(always)]
    fn add<const REGISTERS: usize, const LATER: usize>(
        self,
        sums: &mut [f32; REGISTERS],
        product: InFlight<'_, REGISTERS>,
        turn: Turn<STAGES>,
        seat: Seat,
    ) {
        let scales = self.scales().at(turn.stage());
        let weight_scale = scales.weights().at(0).load();
        let mut by_token = [[0.0; 2]; REGISTERS];
        for pair in 0..REGISTERS / 4 {
            by_token[pair] = scales.tokens().at(seat.column(2 * pair)).offset(0).load();
        }
        let partial = product.wait::<LATER>();
        self.drained().of(turn).arrive_as_warp();
        for i in 0..REGISTERS {
            sums[i] = math::fma(by_token[i / 4][i % 2] * weight_scale, partial[i], sums[i]);
        }
    }

    /// Leaves the block's sums in shared memory, by token.
    #[inline(always)]
    fn multiply<const REGISTERS: usize, const SCALED: bool>(self, k_blocks: u32, seat: Seat)
    where
        [f32; REGISTERS]: Accumulator,
    {
        let (mut sums, mut turn, mut left) =
            ([0.0; REGISTERS], Turn::FIRST, warp::uniform(k_blocks));
        // Two blocks at a time, so that the second's product hides the first's latency.
        while SCALED && left >= 2 {
            let (turns, [mut first, mut second]) =
                ([turn, turn.next()], [wgmma::unset(), wgmma::unset()]);
            let (first, second) = (
                self.start::<_, true>(&mut first, turns[0]),
                self.start::<_, true>(&mut second, turns[1]),
            );
            self.add::<_, 1>(&mut sums, first, turns[0], seat);
            self.add::<_, 0>(&mut sums, second, turns[1], seat);
            (turn, left) = (turns[1].next(), left - 2);
        }
        if SCALED && left == 1 {
            self.add::<_, 0>(
                &mut sums,
                self.start::<_, true>(&mut wgmma::unset(), turn),
                turn,
                seat,
            );
        }
        while !SCALED && left > 0 {
            self.start::<_, false>(&mut sums, turn).wait::<0>();
            self.drained().of(turn).arrive_as_warp();
            (turn, left) = (turn.next(), left - 1);
        }
        // The sums overwrite the stages, which the other warps may still be reading.
        sync::named(MATH_BARRIER, WARPGROUP);
        for i in 0..REGISTERS {
            self.sums().at(seat.column(i / 2) + i as u32 % 2).at(seat.row(i / 2)).store(sums[i]);
        }
    }

    /// Adds up the cluster's sums, four features a thread, and stores this block's share.
    ///
    /// # Safety
    /// As for [`run`].
    #[inline(always)]
    unsafe fn store_outputs(self, problem: &Problem, corner: Corner) {
        const LANES: u32 = FEATURES as u32 / 4;
        let (split, tokens_at_once) = (thread::cluster_blocks(), thread::threads() / LANES);
        let own_feature = thread::index() % LANES * 4;
        let feature = corner.feature + own_feature;
        // SAFETY: the caller's promise.
        let affine = [0, 1, 2, 3].map(|i| unsafe { problem.affine(feature + i) });
        let tokens =
            if feature < problem.n { (problem.m - corner.token).min(TOKENS as u32) } else { 0 };

        let mut token = thread::index() / LANES * split + thread::cluster_rank();
        while token < tokens {
            let mut shares = [[0.0; 4]; MAX_SPLIT as usize];
            for rank in 0..MAX_SPLIT {
                if rank < split {
                    shares[rank as usize] =
                        self.sums().at(token).at(own_feature).offset(0).load_of(rank);
                }
            }
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| {
                let mut sum: f32 = shares[0][i];
                for rank in 1..MAX_SPLIT as usize {
                    sum += shares[rank][i];
                }
                math::fma(sum, affine[i].0, affine[i].1)
            });
            let packed = [pack(problem.out.dtype, [a, b]), pack(problem.out.dtype, [c, d])];
            // SAFETY: the token and the four features exist, and the caller's promise aligns them.
            unsafe { memory::store(problem.out.at([corner.token + token, feature]), packed) };
            token += tokens_at_once * split;
        }
    }
}
