//! The kernels, one module an op.

pub mod fp8;
pub mod probe;
pub mod slots;
pub mod ssd;
