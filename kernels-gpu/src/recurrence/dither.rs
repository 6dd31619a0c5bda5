//! Stochastic rounding. An element's random bits depend only on the key, its layer and slot, and
//! its index in the state, so every kernel rounds it the same way.

use crate::abi::DType;
use crate::isa::{math, memory};

/// What a cache's random bits follow from.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Key {
    /// The seed.
    pub seed: u64,
    /// The address of a `u64`, or 0 to round to nearest. Moving that on makes the next store draw other
    /// numbers.
    pub counter: u64,
}

impl Key {
    /// Rounding to nearest.
    pub const NONE: Self = Self { seed: 0, counter: 0 };
}

/// The random bits for storing one slot of one layer.
#[derive(Clone, Copy)]
pub struct Dither {
    /// Whether to use them, or else round to nearest.
    pub is_on: bool,
    key: [u32; 2],
    counter: [u32; 3],
}

impl Dither {
    /// Rounding to nearest.
    pub const NONE: Self = Self { is_on: false, key: [0; 2], counter: [0; 3] };

    /// Reads the key's counter.
    #[inline(always)]
    pub fn new(Key { seed, counter }: Key, layer: u32, slot: u32) -> Self {
        if counter == 0 {
            return Self::NONE;
        }
        // SAFETY: a key's counter is readable if it has one.
        let [low, high]: [u32; 2] = unsafe { memory::load(counter) };
        Self {
            is_on: true,
            key: [seed as u32, (seed >> 32) as u32 ^ high],
            counter: [slot, layer, low],
        }
    }

    /// 16 bits for each of the eight elements from `8 * run`.
    #[inline(always)]
    pub fn bits(self, run: u32) -> [u32; 4] {
        philox([run, self.counter[0], self.counter[1], self.counter[2]], self.key)
    }

    /// Moves one element to a neighbour in `dtype`, if this is on.
    #[inline(always)]
    pub fn apply(self, dtype: DType, element: u32, value: f32) -> f32 {
        if !self.is_on {
            return value;
        }
        let [a, b, c, d] = self.bits(element / 8);
        let (low, high) = if element & 4 == 0 { (a, b) } else { (c, d) };
        let word = if element & 2 == 0 { low } else { high };
        to_neighbour(dtype, value, word >> (16 * (element % 2)))
    }
}

/// Philox-4x32 with ten rounds.
#[inline(always)]
fn philox(mut words: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(words[0]) * 0xd251_1f53;
        let second = u64::from(words[2]) * 0xcd9e_8d57;
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    words
}

/// One of the two values of f16, e4m3 or INT8 on either side of `value`, the nearer being the
/// likelier in proportion. It uses the low 16 of the random `bits`.
#[inline(always)]
pub fn to_neighbour(dtype: DType, value: f32, bits: u32) -> f32 {
    let exponent = (value.to_bits() >> 23 & 0xff) as i32 - 127;
    let log_spacing = match dtype {
        DType::F16 => exponent.max(-14) - 10,
        DType::F8E4M3 => exponent.max(-6) - 3,
        _ => 0,
    };
    let power_of_two = |log: i32| f32::from_bits(((127 + log) as u32) << 23);
    let steps = value.abs() * power_of_two(-log_spacing);
    let below = math::floor(steps);
    let goes_up = (steps - below) * 65536.0 > (bits & 0xffff) as f32 + 0.5;
    let chosen =
        ((if goes_up { below + 1.0 } else { below }) * power_of_two(log_spacing)).copysign(value);
    if dtype == DType::I8 { super::codes::clamp_int8(chosen) } else { chosen }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_its_published_answer() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    }

    #[test]
    fn int8_never_rounds_up_out_of_range() {
        assert_eq!(
            [127.001, -127.001].map(|value| to_neighbour(DType::I8, value, 0)),
            [127.0, -127.0]
        );
    }

    #[test]
    fn over_all_bits_the_mean_is_the_value() {
        let cases = [
            (DType::I8, -3.25, [-3.0, -4.0]),
            (DType::F8E4M3, 17.5, [16.0, 18.0]),
            (DType::F8E4M3, 1.0 / 4096.0, [0.0, 1.0 / 512.0]),
            (DType::F16, 2049.5, [2048.0, 2050.0]),
            (DType::F16, 7.0, [7.0, 7.0]),
        ];
        for (dtype, value, neighbours) in cases {
            let results = (0..1 << 16).map(|bits| to_neighbour(dtype, value, bits));
            assert!(results.clone().all(|result| neighbours.contains(&result)));
            assert_eq!(results.map(f64::from).sum::<f64>() / 65536.0, f64::from(value));
        }
        assert!(to_neighbour(DType::F16, f32::NAN, 9).is_nan());
        assert_eq!(to_neighbour(DType::F16, f32::INFINITY, 9), f32::INFINITY);
    }
}
