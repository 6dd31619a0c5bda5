//! The kernels, one module an op.

pub mod probe;
pub mod slots;
pub mod ssd;
