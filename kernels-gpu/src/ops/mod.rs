//! The kernels, one module an op.

pub mod align;
pub mod before_prefill;
pub mod commit;
pub mod conv;
pub mod convert;
pub mod delta;
pub mod fp8;
pub mod gemm;
pub mod probe;
pub mod rowwise;
pub mod slots;
pub mod ssd;
pub mod tokens;
