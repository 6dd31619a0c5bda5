//! Functions of one value that several ops share.

use core::f32::consts::{LN_2, LOG2_E};

use crate::isa::math;

/// `e^x`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    math::exp2(x * LOG2_E)
}

/// `ln(1 + e^x)`, and `x` itself above 20.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let e = exp(x);
    // Adding 1 would round away most of a small `e`, and models' step sizes are small.
    let series = e * math::fma(e, math::fma(e, math::fma(e, -0.25, 1.0 / 3.0), -0.5), 1.0);
    let direct = math::log2(1.0 + e) * LN_2;
    let below_20 = if e < 0.04 { series } else { direct };
    if x > 20.0 { x } else { below_20 }
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    math::reciprocal(1.0 + exp(-x))
}

/// `x / (1 + e^-x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}
