//! The ops around the recurrence, whole mixers, and whole models.

mod batcher;
mod conv;
mod dense;
mod isolation;
mod loading;
mod models;
mod norms;
mod stack;
mod steps;

use std::path::{Path, PathBuf};

/// Small models that `peers/transformers_reference.py` saved, each beside its case file.
fn checkpoints() -> PathBuf {
    let in_checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("suite/layers/checkpoints");
    std::env::var_os("FERROMAMBA_CHECKPOINTS").map_or(in_checkout, PathBuf::from)
}
