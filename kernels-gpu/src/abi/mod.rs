//! The types that cross from the host to a kernel. Each op's own parameters are in its module.
//!
//! Kernel code runs only in a launch, which vouches for its parameter: every array, pool and table in that
//! is live, and as its field says. So a function is `unsafe` only if it needs more, such as an index in
//! range. A type that is made only after such a check, as `Sequence` is, stands for it.

mod dtype;
mod header;
mod pages;
mod pool;
mod recurrence;
mod status;

pub use dtype::DType;
pub use header::{Cursor, Header, Mark, Marked};
pub use pages::{Cursors, Pages, Part};
pub use pool::{Lookup, Pool};
pub use recurrence::Recurrence;
pub use status::{Fault, Status};

/// An array in global memory whose element type is known only at run time.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Array<const RANK: usize> {
    /// Address of the first element, or 0 for an optional argument that was not given.
    pub address: u64,
    /// Distance between neighbours along each axis, outermost first.
    pub stride_bytes: [u64; RANK],
    /// The element type.
    pub dtype: DType,
}

impl<const RANK: usize> Array<RANK> {
    /// An optional argument that was not given. It reads as zeros.
    pub const ABSENT: Self = Self { address: 0, stride_bytes: [0; RANK], dtype: DType::F32 };

    /// Whether the argument was given.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.address != 0
    }

    /// The same with further axes, along which each element is repeated.
    pub fn repeated<const MORE: usize>(self) -> Array<MORE> {
        const { assert!(MORE > RANK) };
        let stride_bytes =
            core::array::from_fn(|axis| self.stride_bytes.get(axis).copied().unwrap_or(0));
        Array { address: self.address, stride_bytes, dtype: self.dtype }
    }

    /// The address of one element.
    #[inline(always)]
    pub fn at(&self, index: [u32; RANK]) -> u64 {
        let mut address = self.address;
        for axis in 0..RANK {
            address += u64::from(index[axis]) * self.stride_bytes[axis];
        }
        address
    }
}
