//! What the CLI and the test suite share: references, test data, case files and timing.
//!
//! **This is not part of the API.** It changes without notice.

#![allow(missing_docs, reason = "not part of the API")]

pub mod accuracy;
pub mod case_file;
pub mod conv;
pub mod delta;
pub mod dense;
pub mod drift;
pub mod fp8;
pub mod gated_norm;
mod host_tensor;
mod layer_files;
pub mod layers;
pub mod mixer;
pub mod plans;
pub mod probe;
pub mod ssd;
pub mod states;
pub mod timing;

pub use host_tensor::{HostTensor, Random};
