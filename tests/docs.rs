//! Compiles the examples in the docs.

#![doc = include_str!("../docs/cache.md")]
#![doc = include_str!("../docs/decode.md")]
#![doc = include_str!("../docs/delta.md")]
#![doc = include_str!("../docs/layers.md")]
#![doc = include_str!("../docs/quantization.md")]
#![doc = include_str!("../docs/linear.md")]
