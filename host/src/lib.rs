//! GPU kernels for serving recurrent and FP8 models, written in Rust.
//!
//! Open a [`Device`] and a [`Stream`], or adopt your engine's. Describe memory with a [`View`] or
//! a [`ViewMut`], and keep the recurrent states in a [`StateCache`](cache::StateCache). Every op is
//! a builder whose `plan` checks the arguments and picks a kernel, and whose [`Plan::launch`] only
//! enqueues, so a CUDA graph can capture it.
//!
//! | Feature | Gives |
//! |---|---|
//! | `cuda` (default) | GPUs, through the driver |
//! | `cust` | a device from a `cust` context |
//! | `emulator` | the same kernels on a model of the GPU, for tests |
//! | `checkpoint` | weights from safetensors files, and slots to and from them |
//! | `cli` | the `ferromamba` program |

#![cfg_attr(not(any(feature = "cuda", feature = "emulator")), allow(dead_code))]

pub mod cache;
#[cfg(feature = "checkpoint")]
pub mod checkpoint;
pub mod conv;
pub mod delta;
pub mod dense;
pub mod fp8;
mod gemm;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod generate;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod harness;
pub mod mixer;
pub mod norm;
mod recurrence;
mod rowwise;
mod runtime;
pub mod ssd;
pub mod tokens;

pub use ferromamba_kernels::abi::{DType, Fault};
pub use half::{bf16, f16};
pub use runtime::device::Device;
#[cfg(feature = "emulator")]
pub use runtime::driver::card::Card;
pub use runtime::driver::card::DeviceInfo;
pub use runtime::error::{Error, Result};
pub use runtime::plan::{Plan, Tier};
pub use runtime::stream::{Graph, Stream};
pub use runtime::tensor::{Element, F8E4M3, Tensor, View, ViewMut};
