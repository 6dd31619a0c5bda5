//! The 8-bit formats: INT8 to ±127, and e4m3 to ±448.

use crate::abi::DType;
use crate::isa::e4m3;
use crate::isa::math;

const INT8_MAX: f32 = 127.0;
/// An f32 of this size moves in steps of 1, so adding it rounds to an integer in the low byte.
const ROUNDER: f32 = (3 << 22) as f32;

/// Whether a state of this type has scales.
#[inline(always)]
pub fn is_scaled(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::F8E4M3)
}

/// How one row is scaled.
#[derive(Clone, Copy)]
pub struct RowScale {
    /// What values are multiplied by to give codes.
    pub factor: f32,
    /// Its reciprocal. It is NaN for a row that is not finite, so that all of the row reads as NaN.
    pub stored: f32,
}

impl RowScale {
    /// The scale of a row whose largest magnitude is `amax`.
    #[inline(always)]
    pub fn new(dtype: DType, amax: f32) -> Self {
        const TWO_TO_126: f32 = f32::from_bits((127 + 126) << 23);
        const TWO_TO_MINUS_117: f32 = f32::from_bits((127 - 117) << 23);
        let factor = if amax == 0.0 {
            1.0
        } else if dtype == DType::I8 {
            math::min_nan(INT8_MAX / amax, TWO_TO_126)
        } else {
            e4m3::MAX / math::max_nan(amax, e4m3::MAX * TWO_TO_MINUS_117)
        };
        let factor = if amax.is_finite() { factor } else { f32::NAN };
        Self { factor, stored: 1.0 / factor }
    }
}

/// The INT8 code of a scaled value, in the low byte. No scale takes a value as far as 127.5.
#[inline(always)]
fn round_int8(scaled: f32) -> u32 {
    (scaled + ROUNDER).to_bits()
}

/// Brings back a scaled value that stochastic rounding took past INT8's range.
#[inline(always)]
pub fn clamp_int8(scaled: f32) -> f32 {
    math::min_nan(math::max_nan(scaled, -INT8_MAX), INT8_MAX)
}

/// The code of a scaled value.
#[inline(always)]
pub fn encode(dtype: DType, scaled: f32) -> u8 {
    if dtype == DType::I8 { round_int8(scaled) as u8 } else { e4m3::encode(scaled) }
}

/// The value of a code, before scaling.
#[inline(always)]
pub fn decode(dtype: DType, code: u8) -> f32 {
    if dtype == DType::I8 { f32::from(code as i8) } else { e4m3::decode(code) }
}

/// The codes of four values times a row's `factor`, with one rounding for INT8.
#[inline(always)]
pub fn encode_four_times(dtype: DType, values: [f32; 4], factor: f32) -> u32 {
    if dtype != DType::I8 {
        return math::pack_e4m3(values.map(|value| value * factor));
    }
    let code = |i: usize| math::fma(values[i], factor, ROUNDER).to_bits();
    let two = |i: usize| math::pick_bytes(code(i), code(i + 1), 0x40);
    math::pick_bytes(two(0), two(2), 0x5410)
}

/// As [`encode`], four at a time.
#[inline(always)]
pub fn encode_four(dtype: DType, scaled: [f32; 4]) -> u32 {
    encode_four_times(dtype, scaled, 1.0)
}

/// As [`decode`], four at a time and with no conversion instruction for INT8.
#[inline(always)]
pub fn decode_four(dtype: DType, codes: u32) -> [f32; 4] {
    if dtype != DType::I8 {
        let ([a, b], [c, d]) = (
            math::unpack_f16(math::e4m3_to_f16(codes)),
            math::unpack_f16(math::e4m3_to_f16(codes >> 16)),
        );
        return [a, b, c, d];
    }
    // Flipping the sign bits adds 128, and each byte then becomes the low end of a mantissa.
    let raised = codes ^ 0x8080_8080;
    let one = |byte: u32| {
        f32::from_bits(math::pick_bytes(raised, ROUNDER.to_bits(), 0x7650 | byte))
            - (ROUNDER + 128.0)
    };
    [one(0), one(1), one(2), one(3)]
}

/// Four codes as two pairs of bf16, exactly: the first and third, and then the second and fourth.
/// An e4m3 NaN does not stay one: see [`has_e4m3_nan`].
#[inline(always)]
pub fn widen_alternately(dtype: DType, codes: u32) -> [u32; 2] {
    const BOTH: u32 = 0x0001_0001;
    const ONE: u32 = 0x3f80 * BOTH;
    if dtype == DType::I8 {
        // (128 + the low seven bits) - (128, or 256 for a negative code).
        [codes, codes >> 8].map(|two| {
            math::fma_bf16x2(
                math::mask_into(two, 0x7f * BOTH, 0x4300 * BOTH),
                ONE,
                math::mask_into(two, 0x80 * BOTH, 0xc300 * BOTH),
            )
        })
    } else {
        // The sign fills the top of a half, and the rest goes four places lower. The factor of 2^120
        // makes up the difference in bias, also for subnormals.
        [0xa280, 0xb391].map(|with_signs| {
            let moved = math::pick_bytes(codes, 0, with_signs) << 4 & (0x87f0 * BOTH);
            math::fma_bf16x2(moved, 0x7b80 * BOTH, 0x8000 * BOTH)
        })
    }
}

/// Whether any of these e4m3 codes is NaN.
#[inline(always)]
pub fn has_e4m3_nan(words: usize, word: impl Fn(usize) -> u32) -> bool {
    const SIGNS: u32 = 0x8080_8080;
    // Only a magnitude of all ones carries into the sign's place.
    let mut carries = 0;
    for i in 0..words {
        carries |= (word(i) & !SIGNS) + 0x0101_0101;
    }
    carries & SIGNS != 0
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_nan_codes_are_found_in_any_place() {
        for (code, shift) in (0..=255).flat_map(|code| [0, 8, 16, 24].map(|shift| (code, shift))) {
            let word = 0xfe7e_fe7e & !(0xff << shift) | u32::from(code) << shift;
            assert_eq!(has_e4m3_nan(2, |i| [0, word][i]), decode(DType::F8E4M3, code).is_nan());
        }
    }

    #[test]
    fn every_code_widens_exactly_by_each_route() {
        for dtype in [DType::I8, DType::F8E4M3] {
            for code in (0..=255).filter(|&code| !decode(dtype, code).is_nan()) {
                let four = [code, 0xfe, 1, code];
                let (word, expected) =
                    (u32::from_le_bytes(four), four.map(|code| decode(dtype, code)));
                assert_eq!(decode_four(dtype, word), expected);
                assert_eq!(
                    widen_alternately(dtype, word).map(math::unpack_bf16).concat(),
                    [0, 2, 1, 3].map(|i| expected[i])
                );
                if expected[0] != -128.0 || dtype != DType::I8 {
                    assert_eq!(encode_four(dtype, expected), word);
                }
            }
        }
    }
}
