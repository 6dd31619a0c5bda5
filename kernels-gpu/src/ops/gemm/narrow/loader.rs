//! Fills the stages.

use core::ops::Range;

use super::{Layout, Params};
use crate::isa::wgmma::Element;
use crate::isa::{tma, warp};
use crate::ops::gemm::{Corner, Problem, ScaleSource, depth};
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, Tile};

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
{
    #[inline(always)]
    pub(super) fn load_operands(
        self,
        params: &Params,
        corner: Corner,
        k_blocks: Range<u32>,
        is_fused: bool,
    ) {
        let mut turn = Turn::FIRST;
        for k_block in k_blocks {
            self.empty().wait_previous_lap(turn);
            let (operands, full) = (self.operands().at(turn.stage()), self.full().of(turn));
            let k = k_block * depth::<E>();
            if warp::elect() {
                let activation_bytes = if is_fused { 0 } else { size_of::<Tile<E, TOKENS>>() };
                full.arrive_expecting(size_of::<Tile<E, FEATURES>>() + activation_bytes);
                let (weights, activations) =
                    (operands.weights().address(), operands.activations().address());
                // SAFETY: the map is of the weights, and TMA fills what is past their edges with
                // zeros.
                unsafe { tma::load(weights, &params.weights, [k, corner.feature], full.address()) };
                if !is_fused {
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
}
