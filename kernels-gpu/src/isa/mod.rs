//! One function for each PTX instruction that the kernels use: the only home of `asm!`.
//!
//! A function marked "Hopper only" makes a kernel need that card. The others have a fallback for each
//! older [`target`].
//!
//! Each function names its PTX and its model in the [emulator](crate::emulator). Those that reach
//! global memory are `unsafe`. The rest touch only registers and the cluster's shared memory, which
//! holds plain numbers: misuse can hang, trap or compute nonsense, and the emulator reports it.

#![cfg_attr(not(any(target_arch = "nvptx64", feature = "emulator")), allow(unused_variables))]

#[cfg(target_arch = "nvptx64")]
macro_rules! instruction {
    (ptx: $ptx:expr, model: $model:expr $(,)?) => {
        // SAFETY: see the module's comment; an `unsafe` wrapper passes its own contract on.
        unsafe { $ptx }
    };
}

#[cfg(all(not(target_arch = "nvptx64"), feature = "emulator"))]
macro_rules! instruction {
    (ptx: $ptx:expr, model: $model:expr $(,)?) => {{
        #[allow(unused_imports)]
        use crate::emulator::model::*;
        $model
    }};
}

#[cfg(not(any(target_arch = "nvptx64", feature = "emulator")))]
macro_rules! instruction {
    (ptx: $ptx:expr, model: $model:expr $(,)?) => {
        crate::isa::off_device()
    };
}

#[cfg(not(any(target_arch = "nvptx64", feature = "emulator")))]
fn off_device<T>() -> T {
    unreachable!("kernel code runs only on a GPU or in the emulator")
}

/// An instruction that is run for its effect.
#[cfg(target_arch = "nvptx64")]
macro_rules! effect {
    ($template:expr $(, $($operands:tt)+)?) => {
        core::arch::asm!($template, $($($operands)+,)? options(nostack))
    };
}

/// An instruction that keeps its place in the program and yields its first operand.
#[cfg(target_arch = "nvptx64")]
macro_rules! value {
    ($class:ident, $template:expr $(, $($operands:tt)+)?) => {{
        let result;
        core::arch::asm!($template, out($class) result, $($($operands)+,)? options(nostack));
        result
    }};
}

/// An instruction whose 32-bit result depends only on its inputs, and so may be moved or dropped.
#[cfg(target_arch = "nvptx64")]
macro_rules! pure {
    ($template:expr $(, $($operands:tt)+)?) => {{
        let result;
        core::arch::asm!(
            $template, out(reg32) result, $($($operands)+,)? options(pure, nomem, nostack)
        );
        result
    }};
}

pub mod e4m3;
pub mod element;
pub mod math;
pub mod mbarrier;
pub mod memory;
pub mod sync;
pub mod target;
pub mod tensor_map;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;
