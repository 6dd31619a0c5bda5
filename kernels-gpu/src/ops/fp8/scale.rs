//! From the largest magnitude to a scale, and from values to codes, exact to the last bit.

use crate::isa::e4m3;
use crate::isa::{math, warp};

/// The smallest dynamic scale.
pub const FLOOR: f32 = 1.0 / (e4m3::MAX * 512.0);

/// How a dynamic scale follows from the largest magnitude.
#[derive(Clone, Copy)]
pub struct Rule {
    /// An upper bound on that magnitude.
    pub amax_bound: f32,
    /// An upper bound on the scale.
    pub scale_bound: f32,
    /// Round the scale up to a power of two.
    pub ue8m0: bool,
}

impl Rule {
    /// The rule with no bounds.
    #[inline(always)]
    pub fn unbounded(ue8m0: bool) -> Self {
        Self { amax_bound: f32::INFINITY, scale_bound: f32::INFINITY, ue8m0 }
    }

    /// The scale for values of at most `amax`.
    #[inline(always)]
    pub fn scale(self, amax: f32) -> Scale {
        const MANTISSA: u32 = (1 << 23) - 1;
        // Raising it changes no scale, and keeps an idle lane's 0 off the division's slow path.
        let amax = math::max_nan(math::min_nan(amax, self.amax_bound), FLOOR);
        let scale = math::max_nan(math::min_nan(amax / e4m3::MAX, self.scale_bound), FLOOR);
        let power = f32::from_bits(scale.to_bits().wrapping_add(MANTISSA) & !MANTISSA);
        Scale::new(if self.ue8m0 && !scale.is_nan() { power } else { scale })
    }
}

/// A scale and its reciprocal.
#[derive(Clone, Copy)]
pub struct Scale {
    /// What codes are multiplied by to give values.
    pub value: f32,
    reciprocal: f32,
}

impl Scale {
    /// Prepares a scale for use.
    #[inline(always)]
    pub fn new(value: f32) -> Self {
        Self { value, reciprocal: 1.0 / value }
    }

    /// The scale that lane `source` has. A whole warp calls this.
    #[inline(always)]
    pub fn of_lane(self, source: u32) -> Self {
        Self {
            value: warp::shuffle_f32(self.value, source),
            reciprocal: warp::shuffle_f32(self.reciprocal, source),
        }
    }

    /// `x * (1 / scale)`, as the per-tensor and per-token modes define it.
    #[inline(always)]
    pub fn times_reciprocal(self, x: f32) -> f32 {
        x * self.reciprocal
    }

    /// `x / scale`, as the per-group mode defines it. Given the rounded reciprocal, one correction
    /// makes the quotient the correctly rounded one, at a third of a division's cost.
    #[inline(always)]
    pub fn divide(self, x: f32) -> f32 {
        // An infinite scale's quotients need no correction, and it would make them NaN.
        let finite = if self.value == f32::INFINITY { 0.0 } else { self.value };
        let estimate = x * self.reciprocal;
        // With the excess rather than the remainder, -0 keeps its sign.
        let excess = math::fma(estimate, finite, -x);
        math::fma(-excess, self.reciprocal, estimate)
    }
}

/// The codes of eight scaled values.
#[inline(always)]
pub fn encode_eight([a, b, c, d, e, f, g, h]: [f32; 8]) -> [u32; 2] {
    [math::pack_e4m3([a, b, c, d]), math::pack_e4m3([e, f, g, h])]
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    #[test]
    fn a_small_maximum_gets_its_own_scale_or_the_floor() {
        let scale = |amax| Rule::unbounded(false).scale(amax).value;
        for amax in [0.0, 1e-44, FLOOR, 1.0 / 1024.0] {
            assert_eq!(scale(amax), FLOOR);
        }
        assert_eq!(scale(1.0 / 256.0), 2.0 * FLOOR);
        assert!(scale(f32::NAN).is_nan());
    }

    #[test]
    fn the_corrected_quotient_is_the_true_one() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut draw = || f32::from_bits(rng.u32(0x3800_0000..0x4800_0000));
        for _ in 0..4_000_000 {
            let (x, scale) = (draw(), draw());
            assert_eq!(Scale::new(scale).divide(x), x / scale);
        }
        for (x, scale) in [(0.0, 3.0), (-0.0, 3.0), (-1e-44, 1e9), (-2.0, f32::INFINITY)] {
            assert_eq!(Scale::new(scale).divide(x).to_bits(), (x / scale).to_bits());
        }
    }
}
