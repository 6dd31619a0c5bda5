//! Runs a grid, one cluster after another.

use core::cell::RefCell;
use core::panic::AssertUnwindSafe;
use core::ptr::NonNull;
use std::string::String;
use std::vec::Vec;
use std::{format, panic, thread_local};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use fastrand::Rng;

use super::Launch;
use super::machine::{self, MACHINE, Machine, Violation, Wait};

/// Enough for an unoptimised kernel, and for printing a panic's backtrace.
const STACK_BYTES: usize = 512 << 10;

thread_local! {
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

struct Lane {
    coroutine: Coroutine<(), Wait, ()>,
    /// `None` once it has exited.
    wait: Option<Wait>,
}

/// Runs `body(params)` on every thread of the grid. The error says what the kernel did wrong.
///
/// # Safety
/// `body` must be safe to call with `params`, given that it reaches global memory only through
/// [`isa`](crate::isa). Nothing else may touch the allocations meanwhile.
pub unsafe fn run(
    launch: &Launch<'_>,
    body: unsafe fn(*const ()),
    params: *const (),
) -> Result<(), String> {
    if !launch.blocks.is_multiple_of(launch.cluster_blocks) {
        return Err(format!("{} blocks are not whole clusters", launch.blocks));
    }
    super::model::TARGET.set(launch.target);
    let mut rng = Rng::with_seed(launch.seed);
    let mut firsts: Vec<u32> = (0..launch.blocks).step_by(launch.cluster_blocks as usize).collect();
    rng.shuffle(&mut firsts);
    let mut claims = Default::default();
    for first_block in firsts {
        MACHINE.set(Some(Machine::new(launch, first_block, claims)));
        let spawn = |_| {
            let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
            let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("a stack"));
            let coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
                machine::with(|machine| machine.thread().yielder = Some(NonNull::from(yielder)));
                // SAFETY: `body` is safe to call with `params`, as this function requires.
                unsafe { body(params) };
                machine::with(Machine::exit);
            });
            Lane { coroutine, wait: Some(Wait::Start) }
        };
        let mut lanes: Vec<Lane> = (0..launch.threads * launch.cluster_blocks).map(spawn).collect();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| run_cluster(&mut lanes, &mut rng)));
        let machine = MACHINE.take().expect("set above");
        let place = machine.place();
        claims = machine.claims;
        if let Err(payload) = outcome {
            let Violation(message) =
                *payload.downcast().unwrap_or_else(|p| panic::resume_unwind(p));
            return Err(format!("block {}, thread {}: {message}", place.block, place.thread));
        }
        let stacks = lanes.into_iter().map(|lane| lane.coroutine.into_stack());
        SPARE_STACKS.with_borrow_mut(|spare| spare.extend(stacks));
    }
    Ok(())
}

fn run_cluster(lanes: &mut [Lane], rng: &mut Rng) {
    // A warpgroup has a pace of its own, so that one role of a kernel can run far ahead of another.
    let paces: Vec<u32> = (0..lanes.len().div_ceil(128)).map(|_| 1 << rng.u32(0..7)).collect();
    let mut warps: Vec<usize> = (0..lanes.len() / 32).collect();
    while let Some(waiting) = lanes.iter().position(|lane| lane.wait.is_some()) {
        rng.shuffle(&mut warps);
        let mut progress = false;
        for &warp in &warps {
            for _ in 0..rng.u32(1..=paces[warp / 4]) {
                if !sweep(lanes, warp, rng.usize(0..32)) {
                    break;
                }
                progress = true;
            }
        }
        if !progress {
            machine::with(|machine| machine.current = waiting);
            let waits: Vec<_> = lanes.iter().step_by(32).map(|lane| lane.wait).collect();
            machine::violate(format_args!("deadlock; each warp's first lane waits for {waits:?}"));
        }
    }
}

/// Runs each of a warp's lanes that can go on, up to its next wait. Says whether any could.
fn sweep(lanes: &mut [Lane], warp: usize, scramble: usize) -> bool {
    let mut progress = false;
    for index in (0..32).map(|lane| 32 * warp + (lane ^ scramble)) {
        let lane = &mut lanes[index];
        let Some(wait) = lane.wait else { continue };
        let can_run = machine::with(|machine| {
            machine.current = index;
            machine.is_over(wait)
        });
        if can_run {
            progress = true;
            lane.wait = match lane.coroutine.resume(()) {
                CoroutineResult::Yield(wait) => Some(wait),
                CoroutineResult::Return(()) => None,
            };
        }
    }
    progress
}
