//! Powers of two that bring values into f16's range, so that a product in f16 takes whatever f32 holds.

use super::reduce;
use crate::isa::element::Half;

/// What some values are counted in, on their way through a product.
#[derive(Clone, Copy)]
pub struct Unit {
    /// What multiplies the product.
    pub size: f32,
    /// What multiplies the values.
    pub inverse: f32,
}

impl Unit {
    /// For values that are used as they are.
    pub const ONE: Self = Self { size: 1.0, inverse: 1.0 };

    /// The one in which a magnitude is just under `2^top`, or the nearest that has an inverse.
    #[inline(always)]
    fn under(magnitude: f32, top: u32, least_exponent: u32) -> Self {
        let exponent = (magnitude.to_bits() >> 23).clamp(least_exponent, 252 + top) + 1 - top;
        Self {
            size: f32::from_bits(exponent << 23),
            inverse: f32::from_bits((254 - exponent) << 23),
        }
    }

    /// For what multiplies an f16 into an f16, which so cannot overflow: the largest of the warp's comes to
    /// under 1. A state that is counted in it stays far inside f32's range.
    #[inline(always)]
    pub fn of_weights<E: Half>([first, second]: [f32; 2]) -> Self {
        match E::IS_F16 {
            true => Self::under(reduce::warp_amax(first.abs().max(second.abs())), 0, 127 - 40),
            false => Self::ONE,
        }
    }

    /// For each of a thread's two rows of an accumulator. It follows from that row's values alone.
    #[inline(always)]
    pub fn of_rows<E: Half, const REGISTERS: usize>(values: &[f32; REGISTERS]) -> [Self; 2] {
        if !E::IS_F16 {
            return [Self::ONE; 2];
        }
        // A sum takes half as long as a maximum, and f16 can spare the binades. There are two, to halve the chain.
        let mut sums = [values[0].abs(), values[1].abs(), values[2].abs(), values[3].abs()];
        for i in 4..REGISTERS {
            sums[i % 4] += values[i].abs();
        }
        [0, 2].map(|i| Self::under(reduce::group_sum(sums[i] + sums[i + 1], 4).abs(), 15, 16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_magnitude_fits_f16_in_a_unit_that_is_exact() {
        for magnitude in [0.0, 1e-40, 1e-30, 0.99, 1.0, 65_520.0, 1e30, f32::MAX] {
            let Unit { size, inverse } = Unit::under(magnitude, 15, 16);
            assert_eq!(size * inverse, 1.0);
            assert!(
                magnitude * inverse < 32_768.0
                    && (magnitude * inverse >= 16_384.0 || magnitude < 1e-33)
            );
        }
        assert_eq!(Unit::under(3.0, 0, 87).size, 4.0);
        assert!(Unit::under(f32::INFINITY, 0, 87).inverse.is_normal());
    }
}
