//! Element types.

use core::fmt;

use crate::isa::element::{Element, Kind};

/// The type of a tensor's elements.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// The upper half of an `f32`.
    BF16,
    /// IEEE half precision.
    F16,
    /// OCP e4m3 (`float8_e4m3fn`): at most 448, with NaN but no infinity.
    F8E4M3,
    /// A signed byte.
    I8,
    /// A signed 32-bit integer.
    I32,
    /// A signed 64-bit integer.
    I64,
    /// A byte. As a flag, anything but 0 is true, so a `bool` tensor can be passed as this.
    U8,
    /// An unsigned 32-bit integer. As an index it is read as an i32, so `u32::MAX` is padding.
    U32,
}

impl DType {
    /// The state type whose discriminant is `code`. An enum cannot be a const generic.
    #[doc(hidden)]
    pub const fn of_state(code: u32) -> Self {
        [Self::F32, Self::BF16, Self::F16, Self::F8E4M3, Self::I8][code as usize]
    }

    /// That of an operand of the tensor cores.
    #[inline(always)]
    pub(crate) const fn of<E: Element>() -> Self {
        match E::KIND {
            Kind::Bf16 => Self::BF16,
            Kind::F16 => Self::F16,
            Kind::E4m3 => Self::F8E4M3,
        }
    }

    /// The size of one element.
    #[inline(always)]
    pub const fn size_bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::F8E4M3 => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::F8E4M3 => "e4m3",
            Self::I8 => "i8",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U32 => "u32",
        })
    }
}
