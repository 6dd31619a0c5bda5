//! The GPU side of `ferromamba`. Depend on that crate: this one has no stable interface.
//!
//! The layers, each using only those before it: [`isa`] wraps single instructions, [`abi`] is what the
//! host and the kernels both see, [`tile`] builds tiles, fragments and pipelines, [`recurrence`] has what
//! every recurrence shares, [`ops`] holds the kernels, and [`entry`] lists them.
//!
//! The same source is compiled to PTX by `cargo xtask build-ptx` and, with the `emulator` feature,
//! for a model of the GPU on the CPU.

#![no_std]
// A host with no emulator needs the kernels' parameters, and not their bodies.
#![cfg_attr(
    not(any(target_arch = "nvptx64", feature = "emulator")),
    allow(dead_code, unused_imports)
)]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]
// libNVVM unrolls counters but not slice iterators, which leave an array in local memory.
#![allow(clippy::needless_range_loop)]

#[cfg(feature = "emulator")]
extern crate std;

pub mod abi;
#[cfg(feature = "emulator")]
pub mod emulator;
pub mod entry;
pub mod isa;
pub mod ops;
pub mod recurrence;
pub mod tile;

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    isa::thread::trap()
}
