//! The state of the one cluster that is running.

use core::cell::RefCell;
use core::ops::Range;
use core::ptr::NonNull;
use std::boxed::Box;
use std::collections::VecDeque;
use std::string::String;
use std::vec::Vec;
use std::{format, panic, thread_local, vec};

use corosensei::Yielder;

use super::Launch;
use super::model::{global, mbarrier, shared, tma, wgmma};

thread_local! {
    pub static MACHINE: RefCell<Option<Machine>> = const { RefCell::new(None) };
}

/// Runs one step of the model. `step` must not suspend the thread.
// Inlined at every instruction of every kernel, it would take far longer to compile.
#[inline(never)]
pub fn with<R>(step: impl FnOnce(&mut Machine) -> R) -> R {
    MACHINE.with_borrow_mut(|machine| step(machine.as_mut().expect("no kernel is running")))
}

/// What the kernel did wrong. It unwinds to the scheduler.
pub struct Violation(pub String);

/// Stops the launch unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::emulator::machine::violate(format_args!($($message)+));
        }
    };
}

pub(super) use require;

#[cold]
pub fn violate(message: core::fmt::Arguments<'_>) -> ! {
    panic::resume_unwind(Box::new(Violation(format!("{message}"))))
}

/// Where the running thread is.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub thread: u32,
    pub threads: u32,
    pub block: u32,
    pub blocks: u32,
    pub rank: u32,
    pub cluster_blocks: u32,
}

/// A point that a set of threads all reach, again and again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meeting {
    Warp(usize),
    Barrier { rank: usize, id: usize },
    Cluster,
}

#[derive(Clone, Copy, Default)]
pub struct Attendance {
    arrived: u32,
    /// How many times everyone has been there.
    pub round: u32,
}

/// What a suspended thread is waiting for.
#[derive(Clone, Copy, Debug)]
pub enum Wait {
    Start,
    Meeting { meeting: Meeting, round: u32 },
    Mbarrier { address: u32, parity: u32 },
}

#[derive(Default)]
pub struct Thread {
    pub yielder: Option<NonNull<Yielder<(), Wait>>>,
    /// Counts its proxy fences.
    pub fences: u32,
    pub may_touch_global: bool,
    pub stores: tma::Stores,
    /// Words that it is copying to shared memory, and has not yet tied to a barrier.
    pub words: Vec<(u32, u32)>,
    /// Those that it has committed instead, the oldest first.
    pub groups_of_words: VecDeque<Vec<(u32, u32)>>,
    pub products: wgmma::Queue,
}

#[derive(Default)]
pub struct Warp {
    pub attendance: Attendance,
    /// What the lanes at the current meeting are running.
    pub instruction: &'static str,
    /// Each lane's operands, for even and odd rounds: a fast lane can be one round ahead.
    pub operands: [Operands; 2],
}

/// What each lane brings to a meeting.
pub type Operands = [[u32; 6]; 32];

pub struct Block {
    pub shared: shared::Memory,
    pub barriers: [Attendance; 16],
    pub loads: Vec<tma::Load>,
    pub live_threads: u32,
}

pub struct Machine {
    pub first_block: u32,
    pub grid_blocks: u32,
    pub block_threads: usize,
    pub allocations: Vec<Range<u64>>,
    /// They pass from each cluster to the next.
    pub claims: global::Claims,
    /// The running thread's index in the cluster.
    pub current: usize,
    pub threads: Vec<Thread>,
    pub warps: Vec<Warp>,
    pub blocks: Vec<Block>,
    cluster: Attendance,
}

impl Machine {
    pub fn new(launch: &Launch<'_>, first_block: u32, claims: global::Claims) -> Self {
        let threads = (launch.threads * launch.cluster_blocks) as usize;
        let thread = |_| Thread { may_touch_global: !launch.early, ..Thread::default() };
        let block = |_| Block {
            shared: shared::Memory::new(launch.shared_bytes),
            barriers: Default::default(),
            loads: vec![],
            live_threads: launch.threads,
        };
        Self {
            first_block,
            grid_blocks: launch.blocks,
            block_threads: launch.threads as usize,
            allocations: launch.allocations.to_vec(),
            claims,
            current: 0,
            threads: (0..threads).map(thread).collect(),
            warps: (0..threads / 32).map(|_| Warp::default()).collect(),
            blocks: (0..launch.cluster_blocks).map(block).collect(),
            cluster: Attendance::default(),
        }
    }

    pub fn rank(&self) -> usize {
        self.current / self.block_threads
    }

    pub fn place(&self) -> Place {
        Place {
            thread: (self.current % self.block_threads) as u32,
            threads: self.block_threads as u32,
            block: self.first_block + self.rank() as u32,
            blocks: self.grid_blocks,
            rank: self.rank() as u32,
            cluster_blocks: self.blocks.len() as u32,
        }
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    /// A block that the running thread sends something to.
    pub fn peer(&mut self, rank: usize) -> &mut Block {
        require!(rank < self.blocks.len(), "the cluster has no block {rank}");
        require!(self.blocks[rank].live_threads > 0, "block {rank} of the cluster has exited");
        &mut self.blocks[rank]
    }

    fn attendance(&mut self, meeting: Meeting) -> &mut Attendance {
        match meeting {
            Meeting::Warp(warp) => &mut self.warps[warp].attendance,
            Meeting::Barrier { rank, id } => &mut self.blocks[rank].barriers[id],
            Meeting::Cluster => &mut self.cluster,
        }
    }

    /// Counts the running thread in. Gives what to wait for, unless it is the last of `expected`.
    pub fn arrive(&mut self, meeting: Meeting, expected: u32) -> Option<Wait> {
        let attendance = self.attendance(meeting);
        attendance.arrived += 1;
        if attendance.arrived < expected {
            return Some(Wait::Meeting { meeting, round: attendance.round });
        }
        *attendance = Attendance { arrived: 0, round: attendance.round + 1 };
        None
    }

    /// Whether the running thread can go on.
    pub fn is_over(&mut self, wait: Wait) -> bool {
        match wait {
            Wait::Start => true,
            Wait::Meeting { meeting, round } => self.attendance(meeting).round != round,
            Wait::Mbarrier { address, parity } => mbarrier::has_ended(self, address, parity),
        }
    }

    /// Checks that the running thread leaves nothing unfinished.
    pub fn exit(&mut self) {
        require!(self.thread().stores.is_idle(), "it exits with a TMA store in flight");
        require!(self.thread().products.is_idle(), "it exits with a wgmma in flight");
        let has_copies = self.thread().groups_of_words.iter().any(|group| !group.is_empty());
        require!(!has_copies, "it exits with a cp.async in flight");
        let rank = self.rank();
        let block = &mut self.blocks[rank];
        block.live_threads -= 1;
        require!(block.live_threads > 0 || block.loads.is_empty(), "a TMA load outlives its block");
    }
}

/// Hands control back to the scheduler until `wait` is over.
pub fn suspend(wait: Wait) {
    let yielder = with(|machine| machine.thread().yielder).expect("set when the thread started");
    // SAFETY: the yielder belongs to the coroutine that is running this call.
    unsafe { yielder.as_ref() }.suspend(wait);
}
