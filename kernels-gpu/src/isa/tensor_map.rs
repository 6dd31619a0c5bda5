//! Tensor maps, which tell TMA how to cut boxes out of a tensor.

/// An encoded tensor map. TMA reads it in place, from a kernel's parameters. CUDA 12 aligns
/// one to 64 bytes, and CUDA 13 to 128.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// Stands in for the map of an optional tensor that was not given.
    pub const ABSENT: Self = Self([0; 16]);
}

/// How a box's rows are arranged in shared memory. The values are the driver's.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    /// Packed one after another.
    None = 0,
    /// As in [`Tile`](crate::tile::Tile).
    Bytes128 = 3,
}

/// What a tensor map says, before the driver or the emulator encodes it. Axes go innermost first.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapSpec {
    /// Address of the element at the origin.
    pub address: u64,
    /// Size of an element.
    pub element_bytes: u32,
    /// How many of the entries below are used.
    pub rank: u32,
    /// Extent of each axis. Beyond it loads give zeros and stores are dropped.
    pub shape: [u64; 4],
    /// Strides of all axes but the first, which is dense.
    pub stride_bytes: [u64; 3],
    /// Extent of the box that one instruction moves.
    pub box_shape: [u32; 4],
    /// The box's arrangement in shared memory.
    pub swizzle: Swizzle,
}

impl TensorMapSpec {
    /// What the address and the strides must be multiples of.
    pub const ALIGN_BYTES: u64 = 16;
    /// What the strides must stay below.
    pub const STRIDE_LIMIT_BYTES: u64 = 1 << 40;
}
