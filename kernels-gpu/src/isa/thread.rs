//! Where a thread is in the launch, and what it may use. Blocks and grids are one-dimensional.

/// Threads in a warp.
pub const WARP: u32 = 32;
/// Threads in a warpgroup.
pub const WARPGROUP: u32 = 128;

/// The thread's index in its block.
#[inline(always)]
pub fn index() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, %tid.x;"), model: place().thread)
}

/// The thread's index in its warp.
#[inline(always)]
pub fn lane() -> u32 {
    index() % WARP
}

/// Threads in the block.
#[inline(always)]
pub fn threads() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, %ntid.x;"), model: place().threads)
}

/// The block's index in the grid.
#[inline(always)]
pub fn block() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, %ctaid.x;"), model: place().block)
}

/// Blocks in the grid.
#[inline(always)]
pub fn blocks() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, %nctaid.x;"), model: place().blocks)
}

/// The block's index in its cluster. Hopper only.
#[inline(always)]
pub fn cluster_rank() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, %cluster_ctarank;"), model: place().rank)
}

/// Blocks in a cluster. Hopper only.
#[inline(always)]
pub fn cluster_blocks() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, %cluster_nctarank;"), model: place().cluster_blocks)
}

/// Lowers the whole warpgroup's register budget to `COUNT` a thread. Hopper only.
#[inline(always)]
pub fn release_registers<const COUNT: u32>() {
    instruction!(
        ptx: effect!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT),
        model: warp::converge("setmaxnreg"),
    )
}

/// Raises the whole warpgroup's register budget to `COUNT` a thread, once others have released
/// enough. Hopper only.
#[inline(always)]
pub fn claim_registers<const COUNT: u32>() {
    instruction!(
        ptx: effect!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT),
        model: warp::converge("setmaxnreg"),
    )
}

/// Aborts the launch.
#[cfg(target_arch = "nvptx64")]
#[inline(always)]
pub fn trap() -> ! {
    // SAFETY: `trap` touches nothing and does not return.
    unsafe { core::arch::asm!("trap;", options(noreturn, nostack)) }
}
