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
    if value.is_nan() {
        return NAN_CODE as u8;
    }
    let magnitude = if value.abs() < MAX { value.abs() } else { MAX };
    let code = if magnitude < SMALLEST_NORMAL {
        // An f32 of this size moves in subnormal steps, so adding it does the rounding.
        const SHIFT: f32 = SUBNORMAL_STEP * (1 << 23) as f32;
        (magnitude + SHIFT).to_bits() - SHIFT.to_bits()
    } else {
        let bits = magnitude.to_bits();
        let half_to_even = (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
        ((bits + half_to_even) >> DROPPED_BITS) - REBIAS
    };
    (value.to_bits() >> 24 & 0x80 | code) as u8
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
