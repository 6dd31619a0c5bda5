//! Folding a ring's entries into a checkpoint.

pub mod general;
pub(crate) mod tuned;
