//! Reading and writing an [`Array`], whatever its element type.

use crate::abi::{Array, DType};
use crate::isa::{math, memory};

/// A float that may still be on its way from memory. Nothing waits for it before [`Self::get`].
#[derive(Clone, Copy)]
pub struct Fetched {
    // Two loads into one register would wait for each other, even with one of them switched off.
    narrow: u32,
    wide: u32,
    dtype: DType,
}

impl Fetched {
    /// The value.
    #[inline(always)]
    pub fn get(self) -> f32 {
        f32::from_bits(unpack(self.dtype, self.narrow)[0].to_bits() | self.wide)
    }
}

/// Widens a pair of bf16 or f16.
#[inline(always)]
pub fn unpack(dtype: DType, pair: u32) -> [f32; 2] {
    if dtype == DType::F16 { math::unpack_f16(pair) } else { math::unpack_bf16(pair) }
}

/// Rounds a pair to bf16 or f16.
#[inline(always)]
pub fn pack(dtype: DType, values: [f32; 2]) -> u32 {
    if dtype == DType::F16 { math::pack_f16(values) } else { math::pack_bf16(values) }
}

/// Rounds to a float type, and widens again.
#[inline(always)]
pub fn round_to(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::BF16 => f32::from_bits(math::pack_bf16([0.0, value])),
        DType::F16 => math::unpack_f16(math::pack_f16([value, 0.0]))[0],
        _ => value,
    }
}

/// Widens eight bf16 or f16.
#[inline(always)]
pub fn unpack_eight(dtype: DType, pairs: [u32; 4]) -> [f32; 8] {
    core::array::from_fn(|i| unpack(dtype, pairs[i / 2])[i % 2])
}

/// Rounds eight values to bf16 or f16.
#[inline(always)]
pub fn pack_eight(dtype: DType, values: [f32; 8]) -> [u32; 4] {
    core::array::from_fn(|i| pack(dtype, [values[2 * i], values[2 * i + 1]]))
}

/// Reads eight 16-bit values if they are `wanted`, and otherwise gives zeros.
///
/// # Safety
/// If they are wanted, they must be readable and aligned to `align`, which is 4 or 16.
#[inline(always)]
pub unsafe fn load_eight_if(wanted: bool, address: u64, align: u32) -> [u32; 4] {
    // SAFETY: values that are wanted are readable and aligned.
    unsafe {
        match align {
            16 => memory::load_if(wanted, address),
            _ if wanted => load_eight(address, align),
            _ => [0; 4],
        }
    }
}

/// Reads eight 16-bit values.
///
/// # Safety
/// They must be readable and aligned to `align`, which is 4 or 16.
#[inline(always)]
pub unsafe fn load_eight(address: u64, align: u32) -> [u32; 4] {
    // SAFETY: each access is inside the values, and no wider than their alignment.
    unsafe {
        match align {
            16 => memory::load(address),
            _ => core::array::from_fn(|pair| memory::load(address + 4 * pair as u64)),
        }
    }
}

/// Writes eight 16-bit values.
///
/// # Safety
/// Their place must be writable and aligned to `align`, which is 4 or 16.
#[inline(always)]
pub unsafe fn store_eight(address: u64, align: u32, pairs: [u32; 4]) {
    // SAFETY: each access is inside the place, and no wider than its alignment.
    unsafe {
        match align {
            16 => memory::store(address, pairs),
            _ => super::unrolled::<4>(|pair| memory::store(address + 4 * pair as u64, pairs[pair])),
        }
    }
}

/// The bits of four floats. They are widened later, so that no load waits for another.
///
/// # Safety
/// They must be inside the array and aligned to their size.
#[inline(always)]
pub unsafe fn load_four(array: &Array<2>, index: [u32; 2]) -> [u32; 4] {
    // SAFETY: they are inside the array, and aligned.
    unsafe {
        if array.dtype == DType::F32 {
            memory::load(array.at(index))
        } else {
            let [low, high] = memory::load(array.at(index));
            [low, high, 0, 0]
        }
    }
}

/// Widens what [`load_four`] gave.
#[inline(always)]
pub fn widen_four(dtype: DType, bits: [u32; 4]) -> [f32; 4] {
    let ([a, b], [c, d]) = (unpack(dtype, bits[0]), unpack(dtype, bits[1]));
    if dtype == DType::F32 { bits.map(f32::from_bits) } else { [a, b, c, d] }
}

/// Rounds and writes four floats.
///
/// # Safety
/// As for [`load_four`], in a writable array.
#[inline(always)]
pub unsafe fn store_four(array: &Array<2>, index: [u32; 2], [a, b, c, d]: [f32; 4]) {
    // SAFETY: they are inside the array, and aligned.
    unsafe {
        if array.dtype == DType::F32 {
            memory::store(array.at(index), [a, b, c, d]);
        } else {
            memory::store(array.at(index), [pack(array.dtype, [a, b]), pack(array.dtype, [c, d])]);
        }
    }
}

impl<const RANK: usize> Array<RANK> {
    /// Starts reading a float, which is 0 if it is not `wanted` or the array is absent.
    ///
    /// # Safety
    /// If anything is read, the index must be inside the array.
    #[inline(always)]
    pub unsafe fn fetch_if(&self, wanted: bool, index: [u32; RANK]) -> Fetched {
        let (address, is_wide) = (self.at(index), self.dtype == DType::F32);
        let bytes =
            |size: u32, fits: bool| if wanted & self.is_present() & fits { size } else { 0 };
        // SAFETY: an element that is read is inside the array, and only one of the two reads it.
        let (narrow, wide) = unsafe {
            (
                memory::load_narrow(address, bytes(2, !is_wide)),
                memory::load_narrow(address, bytes(4, is_wide)),
            )
        };
        Fetched { narrow, wide, dtype: self.dtype }
    }

    /// Asks L2 for an element's line, if the array is present.
    ///
    /// # Safety
    /// As for [`Self::float`].
    #[inline(always)]
    pub unsafe fn prefetch(&self, index: [u32; RANK]) {
        if self.is_present() {
            // SAFETY: the index is inside the array.
            unsafe { memory::prefetch(self.at(index)) };
        }
    }

    /// Reads a float, which is 0 if the array is absent.
    ///
    /// # Safety
    /// The index must be inside the array, if that is present.
    #[inline(always)]
    pub unsafe fn float(&self, index: [u32; RANK]) -> f32 {
        // SAFETY: the index is inside the array, if that is present.
        unsafe { self.fetch_if(true, index) }.get()
    }

    /// Rounds a float to the element type and writes it.
    ///
    /// # Safety
    /// The array must be writable and the index inside it.
    #[inline(always)]
    pub unsafe fn set_float(&self, index: [u32; RANK], value: f32) {
        // SAFETY: the array is writable, and the index inside it.
        unsafe {
            if self.dtype == DType::F32 {
                memory::store(self.at(index), value);
            } else {
                memory::store(self.at(index), pack(self.dtype, [value, 0.0]) as u16);
            }
        }
    }

    /// Reads an i32 or i64, which is 0 if the array is absent.
    ///
    /// # Safety
    /// As for [`Self::float`].
    #[inline(always)]
    pub unsafe fn integer(&self, index: [u32; RANK]) -> i64 {
        let (address, wide) = (self.at(index), self.dtype == DType::I64);
        // SAFETY: the index is inside an array that is present, and the second word is read only of
        // an i64.
        let (low, high) = unsafe {
            (
                memory::load_narrow(address, if self.is_present() { 4 } else { 0 }),
                memory::load_narrow(address + 4, if wide { 4 } else { 0 }),
            )
        };
        let high = if wide { high as i32 } else { low as i32 >> 31 };
        i64::from(high) << 32 | i64::from(low)
    }

    /// As [`Self::integer`], but `default` if the array is absent.
    ///
    /// # Safety
    /// As for [`Self::float`].
    #[inline(always)]
    pub unsafe fn integer_or(&self, index: [u32; RANK], default: i64) -> i64 {
        // SAFETY: the index is inside the array, if that is present.
        let value = unsafe { self.integer(index) };
        if self.is_present() { value } else { default }
    }

    /// Reads a byte as a flag, which is false if the array is absent.
    ///
    /// # Safety
    /// As for [`Self::float`].
    #[inline(always)]
    pub unsafe fn flag(&self, index: [u32; RANK]) -> bool {
        // SAFETY: the index is inside an array that is present.
        unsafe { memory::load_narrow(self.at(index), u32::from(self.is_present())) != 0 }
    }
}
