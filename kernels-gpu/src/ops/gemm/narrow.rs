//! The product for few tokens, whose time is that of streaming the weights.
//!
//! It computes `outᵀ = W Aᵀ`: weights fill `wgmma`'s 64 rows, and tokens its columns, in steps of 8.
//! A block has a warpgroup for each 64 of its features. They share the activations, which with many
//! tokens are as much to load as one warpgroup's weights. The blocks of a cluster split K, and then
//! add up their sums in rank order, each reading a share from the others' shared memory.
//!
//! | Warps, in order | Job |
//! |---|---|
//! | 4 or 12 | the products |
//! | 1 | TMA loads of the operands |
//! | 1 | copies of the scales |
//! | 4, if fused | quantise 16-bit activations straight into the stages |
//!
//! Where several blocks fit on an SM, the next launch sets itself up while this one finishes.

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

/// Features that a warpgroup takes.
pub const SLAB: u32 = 64;
/// The most blocks that split K.
pub const MAX_SPLIT: u32 = 8;
/// The most tokens that the kernel can quantise itself.
pub const MAX_FUSED_TOKENS: u32 = 2;

const QUANTIZER_WARPS: u32 = 4;
const MATH_BARRIER: u32 = 1;

/// A warpgroup's sums for one token, with padding that spreads tokens over the banks.
type TokenSums = [f32; SLAB as usize + 4];

/// Threads in a block that takes this many features.
pub const fn threads(features: u32, is_fused: bool) -> u32 {
    features / SLAB * WARPGROUP + (2 + if is_fused { QUANTIZER_WARPS } else { 0 }) * WARP
}

/// The kernel's parameter. The maps are those of [`super::map_spec`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Boxes have a tile's tokens. Absent if fused.
    pub activations: TensorMap,
    /// Boxes have a tile's features.
    pub weights: TensorMap,
    /// The call. If fused, it has no activations and no scales for them.
    pub problem: Problem,
    /// If fused, the 16-bit activations: `[m, k]`, with dense rows aligned to 16 bytes.
    pub unquantized: Array<2>,
    /// If fused, whether their scales are rounded up to powers of two.
    pub ue8m0: bool,
}

shared_layout! {
    struct Layout<const TOKENS: usize, const FEATURES: usize, const STAGES: usize> {
        /// Afterwards, the block's sums.
        operands: [Operands<TOKENS, FEATURES>; STAGES],
        scales: [Scales<TOKENS>; STAGES],
        loaded: [Barrier; STAGES],
        drained: [Barrier; STAGES],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<const TOKENS: usize, const FEATURES: usize, const STAGES: usize>(
    Layout<TOKENS, FEATURES, STAGES>,
);

/// The kernel, for tiles of `TOKENS` x `FEATURES`. `REGISTERS` is half of `TOKENS`. The grid has a
/// cluster for each tile. The operands are e4m3 if `SCALED`, and bf16 if not.
///
/// # Safety
/// The parameter must be as its fields say, with no size 0, `n` and `k` multiples of 8, and the
/// output's rows dense and aligned to 8 bytes.
#[inline(always)]
pub unsafe fn run<
    const TOKENS: usize,
    const FEATURES: usize,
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
            size_of::<[TokenSums; TOKENS]>() * FEATURES / SLAB as usize
                <= size_of::<[Operands<TOKENS, FEATURES>; STAGES]>()
        )
    };
    let (problem, shared) = (&params.problem, Smem::<Layout<TOKENS, FEATURES, STAGES>>::whole());
    let (warp, math_warps) =
        (warp::uniform(thread::index() / WARP), FEATURES as u32 / SLAB * WARPGROUP / WARP);
    let (rank, split) = (thread::cluster_rank(), thread::cluster_blocks());
    let (tile, down) = (thread::block() / split, problem.m.div_ceil(TOKENS as u32));
    let corner =
        Corner { token: tile % down * TOKENS as u32, feature: tile / down * FEATURES as u32 };
    let k_blocks = problem.k_blocks() * rank / split..problem.k_blocks() * (rank + 1) / split;

    shared.scales().init();
    if thread::index() == WARP {
        shared.loaded().init(if SCALED { 1 + WARP + u32::from(FUSED) } else { 1 });
        shared.drained().init(math_warps);
        mbarrier::fence_init();
    } else if warp == math_warps && warp::elect() {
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
        if warp < math_warps {
            let slab = Slab::new::<FEATURES>(corner, warp);
            shared.multiply::<REGISTERS, SCALED>(k_blocks.end - k_blocks.start, slab);
        } else if warp == math_warps {
            shared.load_operands::<FUSED>(params, corner, k_blocks, depth(SCALED));
        } else if SCALED && warp == math_warps + 1 {
            shared.load_scales(problem, corner, k_blocks);
        } else if FUSED {
            shared.quantize(params, k_blocks, warp - math_warps - 2);
        }
        if split == 1 {
            sync::block();
            shared.store_outputs(problem, corner, 1, Smem::load);
        } else {
            sync::cluster_ordered();
            shared.store_outputs(problem, corner, split, |own| sum_over_cluster(own, split));
            // A block must outlive its peers' reads of its sums.
            sync::cluster();
        }
    }
}

/// The sum of what each block of the cluster has in this place, in rank order.
#[inline(always)]
fn sum_over_cluster(own: Smem<[f32; 4]>, split: u32) -> [f32; 4] {
    let mut shares = [[0.0; 4]; MAX_SPLIT as usize];
    for rank in 0..MAX_SPLIT {
        if rank < split {
            shares[rank as usize] = own.load_of(rank);
        }
    }
    [0, 1, 2, 3].map(|i| {
        let mut sum = shares[0][i];
        for rank in 1..MAX_SPLIT as usize {
            sum += shares[rank][i];
        }
        sum
    })
}

/// A math thread's place in its block.
#[derive(Clone, Copy)]
struct Slab {
    /// Its warpgroup.
    index: u32,
    /// Which of a stage's two scales is its weights'.
    scale: u32,
    seat: Seat,
}

impl Slab {
    #[inline(always)]
    fn new<const FEATURES: usize>(corner: Corner, warp: u32) -> Self {
        let index = if FEATURES as u32 == SLAB { 0 } else { warp * WARP / WARPGROUP };
        Self {
            index,
            scale: (corner.feature % BLOCK + index * SLAB) / BLOCK,
            seat: Seat::in_warp(warp),
        }
    }
}

impl<const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<TOKENS, FEATURES, STAGES>>
{
    #[inline(always)]
    fn sums(self, slab: u32) -> Smem<[TokenSums; TOKENS]> {
        self.operands().offset::<[_; 0]>(0).at(slab)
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
        slab: Slab,
    ) -> InFlight<'_, REGISTERS>
    where
        [f32; REGISTERS]: Accumulator,
    {
        self.loaded().wait(turn);
        let operands = self.operands().at(turn.stage());
        start_block::<SCALED, _, _, _>(
            sums,
            operands.weights().rows_from(slab.index * SLAB),
            operands.activations(),
        )
    }

    /// Scales and adds a stage's product, while `LATER` others are in flight.
    #[inline(always)]
    fn add<const REGISTERS: usize, const LATER: usize>(
        self,
        sums: &mut [f32; REGISTERS],
        product: InFlight<'_, REGISTERS>,
        turn: Turn<STAGES>,
        Slab { scale, seat, .. }: Slab,
    ) {
        let scales = self.scales().at(turn.stage());
        let weight_scale = scales.weights().at(scale).load();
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
    fn multiply<const REGISTERS: usize, const SCALED: bool>(self, k_blocks: u32, slab: Slab)
    where
        [f32; REGISTERS]: Accumulator,
    {
        let (mut sums, mut turn, mut left) =
            ([0.0; REGISTERS], Turn::FIRST, warp::uniform(k_blocks));
        // A lone warpgroup takes two blocks at a time, so that one product hides the other's latency.
        while SCALED && FEATURES as u32 == SLAB && left >= 2 {
            let (turns, [mut first, mut second]) =
                ([turn, turn.next()], [wgmma::unset(), wgmma::unset()]);
            let (first, second) = (
                self.start::<_, true>(&mut first, turns[0], slab),
                self.start::<_, true>(&mut second, turns[1], slab),
            );
            self.add::<_, 1>(&mut sums, first, turns[0], slab);
            self.add::<_, 0>(&mut sums, second, turns[1], slab);
            (turn, left) = (turns[1].next(), left - 2);
        }
        while warp::uniform(left) > 0 {
            if SCALED {
                let mut partial = wgmma::unset();
                self.add::<_, 0>(
                    &mut sums,
                    self.start::<_, true>(&mut partial, turn, slab),
                    turn,
                    slab,
                );
            } else {
                self.start::<_, false>(&mut sums, turn, slab).wait::<0>();
                self.drained().of(turn).arrive_as_warp();
            }
            (turn, left) = (turn.next(), left - 1);
        }
        // The sums overwrite the stages, which the other warps may still be reading.
        sync::named(MATH_BARRIER, FEATURES as u32 / SLAB * WARPGROUP);
        let (own, seat) = (self.sums(slab.index), slab.seat);
        for i in 0..REGISTERS {
            own.at(seat.column(i / 2) + i as u32 % 2).at(seat.row(i / 2)).store(sums[i]);
        }
    }

    /// Stores this block's share of the tile, four features a thread. `total` reads their sums.
    ///
    /// # Safety
    /// As for [`run`].
    #[inline(always)]
    unsafe fn store_outputs(
        self,
        problem: &Problem,
        corner: Corner,
        split: u32,
        total: impl Fn(Smem<[f32; 4]>) -> [f32; 4],
    ) {
        // Threads past the last whole token have none.
        let lanes = FEATURES as u32 / 4;
        let tokens_at_once = thread::threads() / lanes;
        let (own_token, own_feature) = (thread::index() / lanes, thread::index() % lanes * 4);
        let feature = corner.feature + own_feature;
        // SAFETY: the caller's promise.
        let affine = [0, 1, 2, 3].map(|i| unsafe { problem.affine(feature + i) });
        let tokens = if feature < problem.n && own_token < tokens_at_once {
            (problem.m - corner.token).min(TOKENS as u32)
        } else {
            0
        };

        let mut token = own_token * split + thread::cluster_rank();
        while token < tokens {
            let sums =
                total(self.sums(own_feature / SLAB).at(token).at(own_feature % SLAB).offset(0));
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| math::fma(sums[i], affine[i].0, affine[i].1));
            let packed = [pack(problem.out.dtype, [a, b]), pack(problem.out.dtype, [c, d])];
            // SAFETY: the token and the four features exist, and the caller's promise aligns them.
            unsafe { memory::store(problem.out.at([corner.token + token, feature]), packed) };
            token += tokens_at_once * split;
        }
    }
}
