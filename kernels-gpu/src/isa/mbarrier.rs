//! Barriers in shared memory that count arrivals and bytes. Bytes and other blocks' barriers are Hopper only.
//!
//! A phase ends when both pending counts are zero.

use super::target::{self, Target};

/// Sets up a barrier whose every phase takes `arrivals` arrivals.
#[inline(always)]
pub fn init(barrier: u32, arrivals: u32) {
    instruction!(
        ptx: effect!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) barrier, in(reg32) arrivals),
        model: mbarrier::init(barrier, arrivals),
    )
}

/// Publishes this thread's [`init`]s to the cluster and to TMA, as of the next barrier.
#[inline(always)]
pub fn fence_init() {
    instruction!(ptx: effect!("fence.mbarrier_init.release.cluster;"), model: ())
}

/// Arrives, releasing this thread's earlier writes to those who wait.
#[inline(always)]
pub fn arrive(barrier: u32) {
    instruction!(
        ptx: effect!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(reg32) barrier),
        model: mbarrier::arrive(barrier, place().rank, 0),
    )
}

/// Arrives at the barrier of the cluster's block `rank`, if `wanted`. It does not branch, which would
/// make `ptxas` doubt that the warp stays together.
#[inline(always)]
pub fn arrive_at_if(wanted: bool, barrier: u32, rank: u32) {
    instruction!(
        ptx: effect!(
            "{{ .reg .b32 remote; .reg .pred wanted; setp.ne.u32 wanted, {2}, 0;
                mapa.shared::cluster.u32 remote, {0}, {1};
                @wanted mbarrier.arrive.shared::cluster.b64 _, [remote]; }}",
            in(reg32) barrier, in(reg32) rank, in(reg32) u32::from(wanted)
        ),
        model: if wanted {
            mbarrier::arrive(barrier, rank, 0)
        },
    )
}

/// Arrives, and makes the phase wait for `bytes` more from TMA or from [`send`].
#[inline(always)]
pub fn arrive_expecting(barrier: u32, bytes: u32) {
    instruction!(
        ptx: effect!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
            in(reg32) barrier, in(reg32) bytes
        ),
        model: mbarrier::arrive(barrier, place().rank, bytes),
    )
}

/// Arrives once this thread's asynchronous [copies](super::memory::copy_word) have landed.
#[inline(always)]
pub fn arrive_after_copies(barrier: u32) {
    instruction!(
        ptx: effect!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(reg32) barrier),
        model: mbarrier::arrive(barrier, place().rank, tma::count_words_on(barrier)),
    )
}

/// Starts storing a pair in the shared memory of the cluster's block `rank`, whose `barrier` counts its bytes.
#[inline(always)]
pub fn send(address: u32, value: [f32; 2], barrier: u32, rank: u32) {
    instruction!(
        ptx: effect!(
            "{{ .reg .b32 remote, counter;
                mapa.shared::cluster.u32 remote, {0}, {2}; mapa.shared::cluster.u32 counter, {1}, {2};
                st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32
                    [remote], {{{3}, {4}}}, [counter]; }}",
            in(reg32) address, in(reg32) barrier, in(reg32) rank,
            in(reg32) value[0], in(reg32) value[1]
        ),
        model: mbarrier::send(address, value, barrier, rank),
    )
}

macro_rules! poll {
    ($instruction:literal, $barrier:ident, $parity:ident) => {
        instruction!(
            ptx: effect!(
                concat!(
                    "{{ .reg .pred ended;
                retry: mbarrier.", $instruction, ".shared::cta.b64 ended, [{}], {};
                @!ended bra retry; }}"
                ),
                in(reg32) $barrier, in(reg32) $parity
            ),
            model: mbarrier::wait($barrier, $parity),
        )
    };
}

/// Waits until the phase of this `parity` has ended. A fresh barrier passes 1 and blocks on 0.
#[inline(always)]
#[allow(named_asm_labels, reason = "the braces keep the label local to each copy")]
pub fn wait(barrier: u32, parity: u32) {
    match target::has(Target::Sm90) {
        true => poll!("try_wait.parity", barrier, parity),
        false => poll!("test_wait.parity", barrier, parity),
    }
}

/// As [`wait`], for what another block [`send`]s.
#[inline(always)]
#[allow(named_asm_labels, reason = "the braces keep the label local to each copy")]
pub fn wait_for_peer(barrier: u32, parity: u32) {
    poll!("try_wait.parity.acquire.cluster", barrier, parity)
}
