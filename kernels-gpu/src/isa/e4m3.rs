//! The e4m3 format in software, for GPUs that have no instruction for it.

/// The largest value.
pub const MAX: f32 = 448.0;

const NAN_CODE: u32 = 0x7f;
/// An f32 has this many more bits of mantissa.
const DROPPED_BITS: u32 = 20;
/// The difference between the two formats' exponent biases, at the code's exponent field.
const REBIAS: u32 = (127 - 7) << 3;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;

/// Clamps to ±[`MAX`] and rounds to nearest, ties to even. NaN stays NaN.
#[inline(always)]
pub fn encode(value: f32) -> u8 {
    const EXPONENT: u32 = 0xff << 23;
    let (magnitude, least) = (value.abs().min(MAX), SMALLEST_NORMAL.to_bits());
    let binade = (magnitude.to_bits() & EXPONENT).max(least);
    // An f32 of this size moves in the binade's steps, so adding it does the rounding.
    let rounded = magnitude + f32::from_bits(binade + (DROPPED_BITS << 23));
    let code = rounded.to_bits() + ((binade - least) >> DROPPED_BITS);
    (if value.is_nan() { NAN_CODE } else { code | value.to_bits() >> 24 & 0x80 }) as u8
}

/// The value of a code.
#[inline(always)]
pub fn decode(code: u8) -> f32 {
    let magnitude = match u32::from(code & 0x7f) {
        NAN_CODE => f32::NAN,
        subnormal @ 0..8 => subnormal as f32 * SUBNORMAL_STEP,
        normal => f32::from_bits((normal + REBIAS) << DROPPED_BITS),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}
