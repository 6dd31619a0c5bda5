//! What each instruction does. [`isa`](crate::isa) calls these in place of its PTX.

pub mod barrier;
pub mod float;
pub mod global;
pub mod mbarrier;
pub mod shared;
pub mod tma;
pub mod warp;
pub mod wgmma;

use core::cell::Cell;

use super::machine::{self, Place};
use crate::isa::target::Target;

std::thread_local! {
    /// What the running kernel is taken to be built for.
    pub static TARGET: Cell<Target> = const { Cell::new(Target::Sm90a) };
}

pub fn place() -> Place {
    machine::with(|machine| machine.place())
}
