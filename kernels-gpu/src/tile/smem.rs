//! Typed addresses in shared memory.

use core::marker::PhantomData;

use bytemuck::Pod;

use crate::isa::memory;

/// A 32-bit shared-memory address that remembers what it points at.
pub struct Smem<T> {
    address: u32,
    pointee: PhantomData<*mut T>,
}

impl<T> Clone for Smem<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Smem<T> {}

impl<T> Smem<T> {
    /// The block's shared memory, laid out as a `T`.
    #[inline(always)]
    pub fn whole() -> Self {
        Self { address: memory::shared_base(), pointee: PhantomData }
    }

    /// The address that instructions take.
    #[inline(always)]
    pub fn address(self) -> u32 {
        self.address
    }

    /// The `U` that starts `bytes` further on.
    #[inline(always)]
    pub fn offset<U>(self, bytes: u32) -> Smem<U> {
        Smem { address: self.address + bytes, pointee: PhantomData }
    }
}

impl<T, const LEN: usize> Smem<[T; LEN]> {
    /// One element. An array of length 0 ends a layout, and is as long as the launch makes it.
    #[inline(always)]
    pub fn at(self, index: u32) -> Smem<T> {
        debug_assert!(LEN == 0 || (index as usize) < LEN);
        self.offset(index * size_of::<T>() as u32)
    }
}

impl<T: Pod> Smem<T> {
    /// Reads the value in one access.
    #[inline(always)]
    pub fn load(self) -> T {
        memory::load_shared(self.address)
    }

    /// Reads the value of the cluster's block `rank`.
    #[inline(always)]
    pub fn load_of(self, rank: u32) -> T {
        memory::load_shared_of(self.address, rank)
    }

    /// Writes the value in one access.
    #[inline(always)]
    pub fn store(self, value: T) {
        memory::store_shared(self.address, value);
    }
}

/// Names the pointee of an [`Smem`], for `offset_of!`.
pub trait Pointer {
    /// What it points at.
    type Pointee;
}

impl<T> Pointer for Smem<T> {
    type Pointee = T;
}

/// Declares a `#[repr(C)]` struct, and a method on its [`Smem`] that leads to each field.
macro_rules! shared_layout {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident $(<$(type $element:ident,)? $(const $size:ident: usize),+>)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty,)+
        }
    ) => {
        $(#[$meta])*
        #[repr(C)]
        $vis struct $name $(<$($element,)? $(const $size: usize),+>)? {
            $($(#[$field_meta])* $field: $type,)+
        }

        impl $(<$($element,)? $(const $size: usize),+>)? $crate::tile::Smem<$name $(<$($element,)? $($size),+>)?> {$(
            $(#[$field_meta])*
            #[inline(always)]
            $vis fn $field(self) -> $crate::tile::Smem<$type> {
                let bytes = core::mem::offset_of!(<Self as $crate::tile::Pointer>::Pointee, $field);
                self.offset(bytes as u32)
            }
        )+}
    };
}

pub(crate) use shared_layout;
