//! Whole layers, and the bookkeeping that serves requests with a stack of them. Mamba2's is:
//!
//! ```text
//! z, x, B, C, dt = in_proj(input)
//! x, B, C        = silu(conv(x, B, C))
//! output         = out_proj(gated_norm(recurrence(x, dt, B, C), z))
//! ```
//!
//! A [`Batcher`] turns plain requests into steps. For each: [`Batcher::begin`], every layer's
//! [`Mamba2Mixer::plan`] or [`DeltaMixer::plan`], sampling, and [`Batcher::finish`], or else
//! [`Batcher::abort`]. An engine with its own tables runs a [`Core`] or a [`DeltaCore`] between its own
//! projections instead.

mod batcher;
mod config;
mod core;
#[cfg(feature = "checkpoint")]
pub(crate) mod delta;
mod delta_core;
#[cfg(feature = "checkpoint")]
mod fingerprint;
mod launch;
mod mamba2;
mod prefixes;
mod progress;
mod projection;
mod request;
mod rows;
mod stack;
mod step;

pub use batcher::Batcher;
pub use config::{BatcherConfig, MixerConfig};
#[cfg(feature = "checkpoint")]
pub use delta::DeltaMixer;
pub use delta_core::{DeltaCore, DeltaInputs};
pub use mamba2::{Mamba2Mixer, MixerWeights};
pub use projection::Projection;
pub use request::{Request, Row};
pub use rows::{DecodeRows, PrefillRows};
pub use stack::Mixer;
pub use step::{Step, StepShape};

pub use self::core::{Core, CoreWeights};
