//! Barriers among threads, and ordering among kernels.

use super::target::{self, Target};

/// Waits for every thread of the block, and orders their memory accesses.
#[inline(always)]
pub fn block() {
    instruction!(ptx: effect!("bar.sync 0;"), model: barrier::block())
}

/// As [`block`], among the `threads` threads (whole warps) that name barrier `id`, 1 to 15.
#[inline(always)]
pub fn named(id: u32, threads: u32) {
    instruction!(
        ptx: effect!("bar.sync {}, {};", in(reg32) id, in(reg32) threads),
        model: barrier::named(id, threads),
    )
}

/// Waits for every thread of the cluster. It orders no memory access by itself. Hopper only.
#[inline(always)]
pub fn cluster() {
    instruction!(
        ptx: effect!("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"),
        model: barrier::cluster(),
    )
}

/// As [`cluster`], and orders the threads' memory accesses. Hopper only.
#[inline(always)]
pub fn cluster_ordered() {
    instruction!(
        ptx: effect!("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"),
        model: barrier::cluster(),
    )
}

/// Makes this thread's earlier writes to shared memory visible to TMA and `wgmma`. Hopper only.
#[inline(always)]
pub fn fence_async_proxy() {
    instruction!(ptx: effect!("fence.proxy.async.shared::cta;"), model: shared::fence_async_proxy())
}

/// Waits until the kernels before this one have finished and their writes are visible, and then lets
/// the next one start. A kernel that is launched early must do this before it touches global memory, but
/// for hints to L2. Before Hopper no kernel starts early, and this does nothing.
#[inline(always)]
pub fn grid_dependency_wait() {
    wait_for_prior_kernels();
    // Any sooner, a queue of waiting kernels builds up, which costs a short one up to 2 µs on an H200.
    launch_dependents();
}

/// Makes `ptxas` work a value out here, which it would otherwise leave until after a [`grid_dependency_wait`].
#[inline(always)]
#[allow(unused_variables, reason = "the emulator reorders nothing")]
pub fn prepare(value: u32) {
    instruction!(
        // A use that does nothing, but which cannot be dropped.
        ptx: effect!("{{ .reg .pred p; setp.eq.u32 p, {}, -1; @p nanosleep.u32 0; }}", in(reg32) value),
        model: (),
    )
}

#[inline(always)]
fn wait_for_prior_kernels() {
    if target::has(Target::Sm90) {
        instruction!(ptx: effect!("griddepcontrol.wait;"), model: global::wait_for_prior_kernels())
    }
}

/// Lets the next kernel start, up to its own [`grid_dependency_wait`].
#[inline(always)]
pub fn launch_dependents() {
    if target::has(Target::Sm90) {
        instruction!(ptx: effect!("griddepcontrol.launch_dependents;"), model: ())
    }
}
