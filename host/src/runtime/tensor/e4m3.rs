//! The 8-bit float of FP8 tensors.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

/// An e4m3 number, as `float8_e4m3fn` in PyTorch. It has no infinity, and its largest value is 448.
#[repr(transparent)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct F8E4M3(u8);

impl F8E4M3 {
    /// 0.
    pub const ZERO: Self = Self(0);
    /// 1.
    pub const ONE: Self = Self(0x38);
    /// 448.
    pub const MAX: Self = Self(0x7e);
    /// -448.
    pub const MIN: Self = Self(0xfe);
    /// Not a number.
    pub const NAN: Self = Self(0x7f);

    /// The number that a code stands for.
    pub const fn from_bits(code: u8) -> Self {
        Self(code)
    }

    /// Its code.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Rounds to nearest even. What is larger than 448 becomes that.
    pub fn from_f32(value: f32) -> Self {
        Self(float8::F8E4M3::from_f32(value).to_bits())
    }

    /// Its exact value.
    pub fn to_f32(self) -> f32 {
        float8::F8E4M3::from_bits(self.0).to_f32()
    }

    /// Its exact value.
    pub fn to_f64(self) -> f64 {
        self.to_f32().into()
    }

    /// Whether it is one of the two codes that are no number.
    pub const fn is_nan(self) -> bool {
        self.0 & 0x7f == Self::NAN.0
    }

    /// Whether it is any other.
    pub const fn is_finite(self) -> bool {
        !self.is_nan()
    }

    /// Never.
    pub const fn is_infinite(self) -> bool {
        false
    }
}

impl From<F8E4M3> for f32 {
    fn from(value: F8E4M3) -> Self {
        value.to_f32()
    }
}

impl PartialEq for F8E4M3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl PartialOrd for F8E4M3 {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.to_f32().partial_cmp(&other.to_f32())
    }
}

impl fmt::Debug for F8E4M3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_f32(), f)
    }
}

impl fmt::Display for F8E4M3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.to_f32(), f)
    }
}

#[cfg(test)]
mod tests {
    use super::F8E4M3;

    #[test]
    fn every_code_is_what_its_value_is() {
        for code in (0..=255).map(F8E4M3::from_bits) {
            let value = code.to_f32();
            assert_eq!(
                [code.is_nan(), code.is_finite(), code.is_infinite()],
                [value.is_nan(), value.is_finite(), value.is_infinite()]
            );
        }
        let named = [F8E4M3::ZERO, F8E4M3::ONE, F8E4M3::MAX, F8E4M3::MIN];
        assert_eq!(named.map(f32::from), [0.0, 1.0, 448.0, -448.0]);
        assert_eq!(F8E4M3::from_f32(f32::INFINITY), F8E4M3::MAX);
    }
}
