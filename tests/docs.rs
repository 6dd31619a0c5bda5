//! Compiles the examples in the docs.

#![doc = include_str!("../docs/library.md")]
#![doc = include_str!("../docs/quantization.md")]
#![doc = include_str!("../docs/linear.md")]
