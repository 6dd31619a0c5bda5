//! A model of the GPU on the CPU, which runs the kernels' own source: a coroutine for each thread.
//!
//! It is a test tool, and stricter than the hardware. Asynchronous work happens only when it is
//! waited for, and poisons its destination until then. Shared memory starts as NaN. Every global
//! access is checked against the live allocations. A missing fence, a divergent warp and a deadlock
//! are errors. Warps run in a seeded order, at very different speeds.

mod machine;
pub(crate) mod model;
mod scheduler;
#[cfg(test)]
mod tests;

use core::ops::Range;

pub use model::tma::encode_tensor_map;
pub use scheduler::run;

use crate::isa::target::Target;

/// How to run a kernel.
#[derive(Clone, Debug)]
pub struct Launch<'a> {
    /// Which build of the kernel to model.
    pub target: Target,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Blocks in a cluster.
    pub cluster_blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Shared memory of a block.
    pub shared_bytes: usize,
    /// The kernel starts early, and must wait for its predecessors before touching global memory.
    pub early: bool,
    /// The host memory that stands for global memory.
    pub allocations: &'a [Range<u64>],
    /// Decides the order in which threads run.
    pub seed: u64,
}
