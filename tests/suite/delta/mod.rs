//! The gated delta rule.

mod bad_input;
mod prefill;
mod rig;
mod segments;
mod steps;
mod traps;
