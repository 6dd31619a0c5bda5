//! Fills the stages.

use core::ops::Range;

use super::{Layout, MAX_FUSED_TOKENS, Params, QUANTIZER_WARPS};
use crate::isa::thread::{self, WARP};
use crate::isa::wgmma::Element;
use crate::isa::{memory, sync, tma, warp};
use crate::ops::fp8::BLOCK;
use crate::ops::fp8::scale::{Rule, encode_eight};
use crate::ops::gemm::{Corner, Problem, ScaleSource, depth};
use crate::tile::global::unpack_eight;
use crate::tile::pipeline::Turn;
use crate::tile::reduce::amax_of_eight;
use crate::tile::{Smem, Tile, reduce};

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
{
    #[inline(always)]
    pub(super) fn load_operands<const FUSED: bool>(
        self,
        params: &Params,
        corner: Corner,
        k_blocks: Range<u32>,
    ) {
        let mut turn = Turn::FIRST;
        for k_block in k_blocks {
            self.empty().wait_previous_lap(turn);
            let (operands, full) = (self.operands().at(turn.stage()), self.full().of(turn));
            let k = k_block * depth::<E>();
            if warp::elect() {
                let activation_bytes = if FUSED { 0 } else { size_of::<Tile<E, TOKENS>>() };
                full.arrive_expecting(size_of::<Tile<E, FEATURES>>() + activation_bytes);
                let (weights, activations) =
                    (operands.weights().address(), operands.activations().address());
                // SAFETY: the map is of the weights, and TMA fills what is past their edges with
                // zeros.
                unsafe { tma::load(weights, &params.weights, [k, corner.feature], full.address()) };
                if !FUSED {
                    // SAFETY: likewise for the activations.

                    unsafe {
                        tma::load(
                            activations,
                            &params.activations,
                            [k, corner.token],
                            full.address(),
                        )
                    };
                }
            }
            turn.advance();
        }
    }

    #[inline(always)]
    pub(super) fn load_scales(
        self,
        problem: &Problem,
        mut source: ScaleSource<TOKENS>,
        k_blocks: u32,
    ) {
        let mut turn = Turn::FIRST;
        for _ in 0..k_blocks {
            self.empty().wait_previous_lap(turn);
            // SAFETY: the source starts at this block's first block of K, and it has this many.
            unsafe {
                source.fetch_next(problem, self.scales().at(turn.stage()), self.full().of(turn))
            };
            turn.advance();
        }
    }

    /// Quantises every fourth block of K, 16 lanes to a token. The tile's other rows reach only
    /// columns that are not stored.
    #[inline(always)]
    pub(super) fn quantize(self, params: &Params, k_blocks: Range<u32>, quantizer: u32) {
        const LANES: u32 = WARP / MAX_FUSED_TOKENS;
        let (problem, x) = (&params.problem, &params.unquantized);
        let (token, own_k) = (thread::lane() / LANES, thread::lane() % LANES * 8);
        let load = |k_block: u32| {
            let k = k_block * BLOCK + own_k;
            // SAFETY: only what exists is read, and the rows are aligned.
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
            let scale = Rule::unbounded(params.ue8m0)
                .scale(reduce::group_amax(amax_of_eight(values), LANES));
            let codes = encode_eight(values.map(|value| scale.divide(value)));

            self.empty().wait_previous_lap(turn);
            self.operands().at(turn.stage()).activations().element(token, own_k).store(codes);
            if own_k == 0 {
                self.scales().at(turn.stage()).tokens().at(token).store(scale.value);
            }
            sync::fence_async_proxy();
            self.full().of(turn).arrive_as_warp();
        }
    }
}
