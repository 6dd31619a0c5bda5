//! Folding a ring's entries into a base state.

pub mod general;
pub(crate) mod tuned;
