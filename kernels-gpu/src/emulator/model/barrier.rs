//! Barriers that threads block on.

use crate::emulator::machine::{self, Machine, Meeting, require};

fn meet(choose: impl FnOnce(&Machine) -> (Meeting, usize)) {
    let wait = machine::with(|machine| {
        let (meeting, threads) = choose(machine);
        machine.arrive(meeting, threads as u32)
    });
    if let Some(wait) = wait {
        machine::suspend(wait);
    }
}

pub fn block() {
    meet(|machine| (Meeting::Barrier { rank: machine.rank(), id: 0 }, machine.block_threads));
}

pub fn named(id: u32, threads: u32) {
    require!((1..16).contains(&id) && threads.is_multiple_of(32), "bad barrier {id} of {threads}");
    meet(|machine| (Meeting::Barrier { rank: machine.rank(), id: id as usize }, threads as usize));
}

pub fn cluster() {
    meet(|machine| (Meeting::Cluster, machine.threads.len()));
}
