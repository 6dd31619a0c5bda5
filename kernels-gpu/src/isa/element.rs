//! The types that the tensor cores multiply.

use super::{math, warp};

/// Which of those a type is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named for its type")]
pub enum Kind {
    Bf16,
    F16,
    E4m3,
}

/// One of them.
pub trait Element: Copy {
    /// Which.
    const KIND: Kind;
    /// The size of one.
    const BYTES: u32 = if matches!(Self::KIND, Kind::E4m3) { 1 } else { 2 };
    /// Whether it is f16, whose range is too small for a state or a weight that has not been scaled.
    const IS_F16: bool = matches!(Self::KIND, Kind::F16);

    /// `sums + a · b`, as [`warp::mma_m16n8k16`] lays them out, over 32 bytes of K.
    #[inline(always)]
    fn mma(sums: [f32; 4], a: [u32; 4], b: [u32; 2]) -> [f32; 4] {
        match Self::KIND {
            Kind::Bf16 => warp::mma_m16n8k16(sums, a, b),
            Kind::F16 => warp::mma_m16n8k16_f16(sums, a, b),
            Kind::E4m3 => warp::mma_m16n8k32_e4m3(sums, a, b),
        }
    }
}

/// One of 16 bits. A pair travels in a `u32`, the first in the low half.
pub trait Half: Element {
    /// Rounds a pair to nearest.
    #[inline(always)]
    fn pack(pair: [f32; 2]) -> u32 {
        if Self::IS_F16 { math::pack_f16(pair) } else { math::pack_bf16(pair) }
    }

    /// Widens a pair.
    #[inline(always)]
    fn unpack(pair: u32) -> [f32; 2] {
        if Self::IS_F16 { math::unpack_f16(pair) } else { math::unpack_bf16(pair) }
    }

    /// `a * b + c` on pairs, rounded once.
    #[inline(always)]
    fn fma(a: u32, b: u32, c: u32) -> u32 {
        if Self::IS_F16 { math::fma_f16x2(a, b, c) } else { math::fma_bf16x2(a, b, c) }
    }

    /// A pair rounded, and then what rounding took from it. A product with both is as good as f32.
    #[inline(always)]
    fn with_residue(pair: [f32; 2]) -> [u32; 2] {
        let rounded = Self::pack(pair);
        let [first, second] = Self::unpack(rounded);
        [rounded, Self::pack([pair[0] - first, pair[1] - second])]
    }

    /// All ones in each half of a pair that is NaN or infinite.
    #[inline(always)]
    fn not_finite(pair: u32) -> u32 {
        let exponents: u32 = if Self::IS_F16 { 0x7c00_7c00 } else { 0x7f80_7f80 };
        // Only an exponent of all ones carries into the sign's place.
        math::pick_bytes((pair & exponents) + (0x8000_8000 - exponents), 0, 0xbb99)
    }
}

macro_rules! elements {
    ($($name:ident),+) => {$(
        #[doc = concat!("The type of [`Kind::", stringify!($name), "`].")]
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl Element for $name {
            const KIND: Kind = Kind::$name;
        }
    )+};
}

elements!(Bf16, F16, E4m3);

impl Half for Bf16 {}
impl Half for F16 {}
