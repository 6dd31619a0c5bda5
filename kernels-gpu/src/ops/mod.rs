//! The kernels, one module an op.

pub mod conv;
pub mod fp8;
pub mod gemm;
pub mod probe;
pub mod schedule;
pub mod slots;
pub mod ssd;
pub mod state;
pub mod tokens;
