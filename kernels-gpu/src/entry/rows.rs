//! What sets the kernels of a family apart.

use crate::abi::{DType, Recurrence};
use crate::isa::element::{Bf16, E4m3, F16};
use crate::isa::target::Target;
use crate::ops::gemm::narrow::Fusion;

pub(super) const GENERAL: &[Target] = &[Target::Sm80];
pub(super) const TUNED: &[Target] = &[Target::Sm90, Target::Sm80];
/// For a tuned kernel that converts or multiplies e4m3.
pub(super) const WITH_E4M3: &[Target] = &[Target::Sm90, Target::Sm89, Target::Sm80];
/// For one whose registers are too few on Blackwell to do as it does on Hopper.
pub(super) const EACH: &[Target] = &[Target::Sm90a, Target::Sm90, Target::Sm89, Target::Sm80];
pub(super) const HOPPER: &[Target] = &[Target::Sm90a];

/// The targets of a tuned kernel that does so only if this is that type.
pub(super) const fn tuned_for(dtype: DType) -> &'static [Target] {
    if matches!(dtype, DType::F8E4M3) { WITH_E4M3 } else { TUNED }
}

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
    /// Other cards need more registers, and most of all to round to e4m3 in software.
    pub(super) const fn other_resident_blocks(self) -> u32 {
        if self.resident_blocks < 3 || matches!(self.state, DType::F8E4M3) { 2 } else { 3 }
    }
}

/// A replay, for one type of activations.
#[derive(Clone, Copy, Debug)]
pub struct Replay(pub DType, pub ByState);

impl Replay {
    /// They need more still to bring an f32 state into f16's range.
    pub(super) const fn other_resident_blocks(self) -> u32 {
        match (self.0, self.1.state) {
            (DType::F16, DType::F32) if self.1.dstate > 64 => 2,
            _ => self.1.other_resident_blocks(),
        }
    }
}

/// A prefill kernel on `mma`.
#[derive(Clone, Copy, Debug)]
pub struct MmaPrefill {
    /// The type of its activations.
    pub activations: DType,
    /// Columns of the state.
    pub dstate: usize,
    /// Chunks in shared memory.
    pub stages: usize,
}

/// A prefill kernel on `wgmma`.
#[derive(Clone, Copy, Debug)]
pub struct Prefill {
    /// The type of its activations.
    pub activations: DType,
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
    /// The type of its activations.
    pub activations: DType,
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

/// A product on `mma` for few tokens.
#[derive(Clone, Copy, Debug)]
pub struct Streaming {
    /// The type of its activations.
    pub activations: DType,
    /// That of its weights.
    pub weights: DType,
    /// Tokens in a tile.
    pub tokens: usize,
    /// Features that a warp has.
    pub features: usize,
    /// Blocks that an SM has registers for.
    pub resident_blocks: u32,
}

/// A product on `mma` for many tokens.
#[derive(Clone, Copy, Debug)]
pub struct Tiled {
    /// The type of its activations.
    pub activations: DType,
    /// That of its weights.
    pub weights: DType,
    /// Tokens in a tile.
    pub tokens: usize,
    /// Features that a warp has.
    pub features: usize,
    /// Blocks of K in shared memory.
    pub stages: usize,
    /// Blocks that an SM has registers for.
    pub resident_blocks: u32,
}

impl Tiled {
    /// How many times as long as the weights' a row of its activations is.
    pub const fn width(self) -> usize {
        self.activations.size_bytes() / self.weights.size_bytes()
    }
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

impl Names for Named<{ DType::F16 as u32 }> {
    type Element = F16;
}

impl Names for Named<{ DType::F8E4M3 as u32 }> {
    type Element = E4m3;
}
