//! What each instruction does. [`isa`](crate::isa) calls these in place of its PTX.

pub mod barrier;
pub mod float;
pub mod global;
pub mod mbarrier;
pub mod shared;
pub mod tma;
pub mod warp;
pub mod wgmma;

use super::machine::{self, Place};

pub fn place() -> Place {
    machine::with(|machine| machine.place())
}
