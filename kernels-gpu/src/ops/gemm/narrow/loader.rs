//! Fills the stages.

use core::ops::Range;

use super::{Layout, Params};
use crate::isa::element::Element;
use crate::isa::tensor_map::TensorMap;
use crate::isa::{tma, warp};
use crate::ops::gemm::{Corner, Problem, ScaleSource, depth};
use crate::tile::pipeline::Turn;
use crate::tile::{ROW_BYTES, Smem};

/// Blocks of K whose weights are asked of L2 during the wait for the prior kernels. More slow those
/// kernels down by as much as they gain, even if they are paced. Measured on an H200.
const EARLY_K_BLOCKS: u32 = 3;

/// The maps that a tile is loaded by.
pub struct Boxes<'a> {
    /// None if the kernel is fused.
    pub activations: Option<&'a TensorMap>,
    pub weights: &'a TensorMap,
    /// Of both together.
    rows: u32,
}

impl<'a> Boxes<'a> {
    #[inline(always)]
    pub(super) fn new<const TOKENS: usize, const FEATURES: usize>(
        params: &'a Params,
        corner: Corner,
        is_fused: bool,
    ) -> Self {
        let [tokens, features] = corner.extents::<TOKENS, FEATURES>(&params.problem);
        Self {
            activations: (!is_fused).then(|| params.activations.map(tokens, TOKENS as u32)),
            weights: params.weights.map(features, FEATURES as u32),
            rows: features + if is_fused { 0 } else { tokens },
        }
    }

    /// Asks L2 for the first of a tile's weights.
    #[inline(always)]
    pub(super) fn prefetch_weights<E: Element>(&self, corner: Corner, k_blocks: Range<u32>) {
        for k_block in k_blocks.start..k_blocks.end.min(k_blocks.start + EARLY_K_BLOCKS) {
            // SAFETY: the box's rows are the weights'.
            unsafe { tma::prefetch(self.weights, [k_block * depth::<E>(), corner.feature]) };
        }
    }
}

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
{
    #[inline(always)]
    pub(super) fn load_operands(self, boxes: &Boxes, corner: Corner, k_blocks: Range<u32>) {
        let mut turn = Turn::FIRST;
        for k_block in k_blocks {
            self.empty().wait_previous_lap(turn);
            let (operands, full) = (self.operands().at(turn.stage()), self.full().of(turn));
            let load = |to: u32, map, row: u32| {
                // SAFETY: the box's rows are its operand's, and TMA fills what is past K with zeros.
                unsafe { tma::load(to, map, [k_block * depth::<E>(), row], full.address()) }
            };
            if warp::elect() {
                full.arrive_expecting((boxes.rows * ROW_BYTES) as usize);
                load(operands.weights().address(), boxes.weights, corner.feature);
                if let Some(map) = boxes.activations {
                    load(operands.activations().address(), map, corner.token);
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
