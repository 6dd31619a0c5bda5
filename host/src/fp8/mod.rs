//! FP8 (e4m3) quantisation, and the linear layer that multiplies the results.
//!
//! A scale is always an f32 that codes are multiplied by to give values.

mod linear;
mod quantize;
mod quantized;

pub use linear::kernel::{DynamicKernel, LinearCall, LinearKernel};
#[cfg(feature = "cli")]
pub(crate) use linear::kernels::ForcedKernel;
pub use linear::kernels::{GeneralKernel, PersistentKernel, SwapAbKernel};
pub use linear::{Linear, LinearConfig, LinearParams, WeightScaling, Weights};
pub use quantize::cpu::{CpuQuantize, CpuQuantized};
pub use quantize::op::Quantize;
pub use quantize::{QuantFp8, ScaleLayout, Scaling};
pub use quantized::{Quantized, QuantizedMut, QuantizedTensor};

/// The side of a block of weights that share a scale.
pub(crate) const BLOCK: usize = ferromamba_kernels::ops::fp8::BLOCK as usize;
