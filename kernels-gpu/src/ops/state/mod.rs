//! How states are stored: as floats, or as 8-bit codes with a scale for each row of `dstate`.

pub mod codes;
pub mod convert;
pub mod dither;
pub mod overflow;
pub mod row;
