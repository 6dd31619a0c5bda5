//! The ops around the recurrence, whole mixers, and whole models.

mod batcher;
mod conv;
mod delta;
mod dense;
mod folders;
mod fused;
mod isolation;
mod loading;
mod models;
mod norms;
mod stack;
mod steps;

use std::path::PathBuf;

/// Small models that `peers/transformers_reference.py` saved, each beside its case file.
fn checkpoints() -> PathBuf {
    crate::support::fixtures("layers/checkpoints")
}
