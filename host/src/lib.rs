//! GPU kernels for serving Mamba2 and FP8 models, written in Rust.
//!
//! Open a [`Device`] and a [`Stream`], or adopt your engine's. Describe memory with a [`View`] or
//! a [`ViewMut`], and keep the recurrent states in a [`StateCache`](cache::StateCache). Every op is
//! a builder whose `plan` checks the arguments and picks a kernel, and whose [`Plan::launch`] only
//! enqueues, so a CUDA graph can capture it.
//!
//! | Feature | Gives |
//! |---|---|
//! | `cuda` (default) | GPUs, through the driver |
//! | `emulator` | the same kernels on a model of the GPU, for tests |
//! | `checkpoint` | weights from safetensors files, and slots to and from them |
//! | `cli` | the `ferromamba` program |

#![cfg_attr(not(any(feature = "cuda", feature = "emulator")), allow(dead_code))]

pub mod cache;
#[cfg(feature = "checkpoint")]
pub mod checkpoint;
pub mod conv;
pub mod dense;
mod device;
mod driver;
mod error;
pub mod fp8;
mod gemm;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod generate;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod harness;
mod memory;
pub mod mixer;
pub mod norm;
mod packing;
mod plan;
mod rowwise;
pub mod ssd;
mod stream;
mod tensor;
mod timeline;
pub mod tokens;

pub use device::{Device, DeviceInfo};
pub use error::{Error, Result};
pub use ferromamba_kernels::abi::{DType, Fault};
pub use half::{bf16, f16};
pub use plan::{Plan, Tier};
pub use stream::{Graph, Stream};
pub use tensor::{Element, F8E4M3, Tensor, View, ViewMut};
