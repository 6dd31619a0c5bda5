//! Barriers that live in shared memory.

use bytemuck::{Pod, Zeroable};

use super::tma;
use crate::emulator::machine::{self, Block, Machine, Wait, require};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct State {
    pending_bytes: i32,
    pending_arrivals: u16,
    /// Twice the arrivals that a phase takes, plus the current phase's parity.
    arrivals_and_parity: u16,
}

fn update(block: &mut Block, address: u32, change: impl FnOnce(&mut State)) -> State {
    let mut state: State = block.shared.read(address);
    require!(state.pending_arrivals != u16::MAX, "the mbarrier at {address:#x} is not initialised");
    change(&mut state);
    if state.pending_arrivals == 0 && state.pending_bytes == 0 {
        state.arrivals_and_parity ^= 1;
        state.pending_arrivals = state.arrivals_and_parity / 2;
    }
    block.shared.write(address, state);
    state
}

pub fn init(address: u32, arrivals: u32) {
    let arrivals = arrivals as u16;
    let state =
        State { pending_bytes: 0, pending_arrivals: arrivals, arrivals_and_parity: 2 * arrivals };
    machine::with(|machine| machine.peer(machine.rank()).shared.write(address, state));
}

pub fn arrive(address: u32, rank: u32, expected_bytes: u32) {
    machine::with(|machine| {
        update(machine.peer(rank as usize), address, |state| {
            require!(
                state.pending_arrivals > 0,
                "too many arrivals at the mbarrier at {address:#x}"
            );
            state.pending_bytes += expected_bytes as i32;
            state.pending_arrivals -= 1;
        });
    });
}

pub fn send(address: u32, value: [f32; 2], barrier: u32, rank: u32) {
    machine::with(|machine| {
        let block = machine.peer(rank as usize);
        block.shared.write(address, value);
        update(block, barrier, |state| state.pending_bytes -= size_of_val(&value) as i32);
    });
}

/// Whether the phase of `parity` has ended. Loads land here, once nothing else holds the phase up.
pub fn has_ended(machine: &mut Machine, address: u32, parity: u32) -> bool {
    let block = machine.peer(machine.rank());
    let has_ended = |state: State| u32::from(state.arrivals_and_parity % 2) != parity;
    let mut state = update(block, address, |_| ());
    if !has_ended(state) && state.pending_arrivals == 0 {
        let bytes = tma::land_loads(block, address);
        state = update(block, address, |state| state.pending_bytes -= bytes as i32);
    }
    has_ended(state)
}

pub fn wait(address: u32, parity: u32) {
    machine::suspend(Wait::Mbarrier { address, parity });
}
