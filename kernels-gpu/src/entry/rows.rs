//! What sets the kernels of a family apart.

use crate::abi::{DType, Recurrence};
use crate::isa::target::Target;
use crate::isa::wgmma::{Bf16, E4m3};
use crate::ops::gemm::narrow::Fusion;

/// A kernel for rows of one alignment.
#[derive(Clone, Copy, Debug)]
pub struct ByAlignment {
    /// What the rows must start on multiples of.
    pub row_bytes: u32,
}

/// A kernel for one dstate.
#[derive(Clone, Copy, Debug)]
pub struct ByDstate {
    /// Columns of the state.
    pub dstate: u32,
}

/// A kernel for one delta rule.
#[derive(Clone, Copy, Debug)]
pub struct ByRule {
    /// Which.
    pub rule: Recurrence,
}

/// A kernel for one dstate and one type of state.
#[derive(Clone, Copy, Debug)]
pub struct ByState {
    /// Columns of the state.
    pub dstate: u32,
    /// How it is stored.
    pub state: DType,
    /// The most blocks an SM that leave it enough registers.
    pub resident_blocks: u32,
}

impl ByState {
    /// On sm_80 it needs more registers, and most of all to round to e4m3 in software.
    pub(super) const fn sm80_resident_blocks(self) -> u32 {
        if self.resident_blocks < 3 || matches!(self.state, DType::F8E4M3) { 2 } else { 3 }
    }
}

/// A prefill kernel on `wgmma`.
#[derive(Clone, Copy, Debug)]
pub struct Prefill {
    /// Columns of the state.
    pub dstate: usize,
    /// Chunks in shared memory.
    pub stages: usize,
    /// Warpgroups that compute outputs.
    pub writers: usize,
}

/// A delta rule's prefill.
#[derive(Clone, Copy, Debug)]
pub struct DeltaPrefill {
    /// Which.
    pub rule: Recurrence,
    /// Chunks in its ring.
    pub stages: usize,
    /// Warps that make chunks.
    pub makers: u32,
    /// What it is built for.
    pub targets: &'static [Target],
}

/// A product for few tokens.
#[derive(Clone, Copy, Debug)]
pub struct Narrow {
    /// The type of both operands.
    pub operands: DType,
    /// Tokens in a tile.
    pub tokens: usize,
    /// Features in a tile.
    pub features: usize,
    /// Blocks of K in shared memory.
    pub stages: usize,
    /// Warpgroups that take those in turn.
    pub teams: u32,
    /// Blocks that an SM holds.
    pub resident_blocks: u32,
    /// What it does to make the activations itself.
    pub fusion: Fusion,
}

/// A product for many tokens.
#[derive(Clone, Copy, Debug)]
pub struct Wide {
    /// The type of both operands.
    pub operands: DType,
    /// Tokens in a tile.
    pub tokens: usize,
    /// Features in a tile.
    pub features: usize,
    /// Blocks of K in shared memory.
    pub stages: usize,
    /// Boxes of shared memory that a warp has for its outputs.
    pub boxes: usize,
}

/// The element type of the [`DType`] whose discriminant is `DTYPE`.
pub type Element<const DTYPE: u32> = <Named<DTYPE> as Names>::Element;

pub struct Named<const DTYPE: u32>;

pub trait Names {
    type Element;
}

impl Names for Named<{ DType::BF16 as u32 }> {
    type Element = Bf16;
}

impl Names for Named<{ DType::F8E4M3 as u32 }> {
    type Element = E4m3;
}
