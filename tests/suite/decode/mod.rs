//! Decode in its three forms, 8-bit states, and what moves states about.

mod bad_input;
mod causal;
mod codes;
mod coordinator;
mod export;
mod graphs;
mod model_based;
mod order;
mod plain;
mod range;
mod recover;
mod replay;
mod rig;
mod rounding;

use ferromamba::DType;
use ferromamba::cache::{CacheConfig, ReplayConfig};
use ferromamba::harness::ssd::Model;

use crate::support::vector;

/// The tuned kernels' shape, with two groups of two heads.
const TUNED: Model = Model::new(4, 64, 128, 2);
/// The least that the tuned kernels take, for tests of many steps.
const SMALL: Model = Model::new(1, 64, 128, 1);
/// A shape for the general kernels only.
const ODD: Model = Model::new(3, 5, 37, 1);

fn config(model: Model, layers: usize, slots: usize, dtype: DType) -> CacheConfig {
    CacheConfig::new(layers, slots, [model.heads, model.headdim, model.dstate]).dtype(dtype)
}

fn with_ring(
    model: Model,
    slots: usize,
    dtype: DType,
    [window, max_tokens]: [usize; 2],
) -> CacheConfig {
    config(model, 1, slots, dtype)
        .replay(ReplayConfig::new(model.groups).window(window).max_tokens(max_tokens))
}
