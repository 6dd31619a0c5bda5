//! What the CLI and the test suite share: references, test data, case files and timing.
//!
//! **This is not part of the API.** It changes without notice.

#![allow(missing_docs, reason = "not part of the API")]

pub mod accuracy;
pub mod case_file;
pub mod fp8;
mod host_tensor;
pub mod probe;
pub mod ssd;
pub mod timing;

pub use host_tensor::{HostTensor, Random};
