//! The kernels as the PTX build, the host and the emulator all see them. `table` lists them.

use core::marker::PhantomData;

pub use rows::{
    ByAlignment, ByDstate, ByRule, ByState, DeltaPrefill, MmaPrefill, Narrow, Prefill, Replay,
    Streaming, Tiled, Wide,
};
pub use table::*;

use crate::isa::target::Target;

/// What is known about a kernel without its parameter type.
#[derive(Debug)]
pub struct Entry {
    /// Its symbol in the PTX, and the stem of each build's file.
    pub name: &'static str,
    /// What it is built for, the newest first.
    pub targets: &'static [Target],
    /// Whether a kernel on `wgmma` takes all its calls on Hopper.
    pub has_hopper_twin: bool,
    /// Threads in a block, unless the launch asks for fewer.
    pub threads: u32,
    /// Blocks that must fit on one SM, which caps the registers.
    pub resident_blocks: u32,
    /// The same for its builds after the first, which may take more registers.
    pub other_resident_blocks: u32,
    /// Shared memory, not counting any that the launch adds.
    pub shared_bytes: usize,
    /// Size of its one parameter.
    pub params_bytes: usize,
    /// Alignment of its one parameter.
    pub params_align: usize,
    /// Runs one thread, given the address of the parameter.
    #[cfg(feature = "emulator")]
    pub body: unsafe fn(*const ()),
}

impl Entry {
    /// The build that a card of this compute capability gets, if it can load any.
    pub fn target_on(&self, capability: (u32, u32)) -> Option<Target> {
        self.targets.iter().copied().find(|target| target.runs_on(capability))
    }
}

/// A kernel that takes a `P`.
#[derive(Debug)]
pub struct Kernel<P> {
    /// The rest of what is known about it.
    pub entry: Entry,
    params: PhantomData<fn(&P)>,
}

/// The kernels that one generic body makes, each with the row that says how.
pub type Family<Row, P> = &'static [(Row, &'static Kernel<P>)];

/// Declares a kernel's entry point, and its [`Kernel`].
///
/// The entry point takes its parameter by reference. The build turns that into a grid constant, so
/// fields are read straight from the constant bank and tensor maps have an address.
macro_rules! kernel {
    ($constant:ident = $name:ident($params:ty) {
        body: $body:expr,
        targets: $targets:expr,
        $(has_hopper_twin: $twin:expr,)?
        threads: $threads:expr,
        resident_blocks: $resident_blocks:expr
        $(, other_resident_blocks: $other:expr)?
        $(, shared: $shared:ty)? $(,)?
    }) => {
        #[doc = concat!("The kernel `", stringify!($name), "`.")]
        pub static $constant: Kernel<$params> = Kernel {
            entry: Entry {
                name: stringify!($name),
                targets: $targets,
                has_hopper_twin: [$($twin,)? false][0],
                threads: $threads,
                resident_blocks: $resident_blocks,
                other_resident_blocks: [$($other,)? $resident_blocks][0],
                shared_bytes: 0 $(+ size_of::<$shared>())?,
                params_bytes: size_of::<$params>(),
                params_align: align_of::<$params>(),
                #[cfg(feature = "emulator")]
                // SAFETY: a launch passes this type, and vouches that it meets the body's contract.
                body: |params| unsafe { $body(&*params.cast::<$params>()) },
            },
            params: PhantomData,
        };

        #[cfg(target_arch = "nvptx64")]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: &$params) {
            // SAFETY: a launch vouches that its parameter meets the body's contract.
            unsafe { $body(params) }
        }
    };
}

/// Declares single kernels, and then families. In a family's fields, `ROW` is each of its rows.
macro_rules! table {
    (
        kernels { $($constant:ident = $name:ident($params:ty) $fields:tt)+ }
        $(
            $(#[$doc:meta])*
            family $family:ident: $row:ident($family_params:ty) $family_fields:tt = [
                $($member:ident $values:tt,)+
            ]
        )+
    ) => {
        $(kernel!($constant = $name($params) $fields);)+
        $(
            $(#[$doc])*
            pub static $family: Family<$row, $family_params> = &[$(($member::ROW, &$member::KERNEL)),+];

            $(mod $member {
                use super::*;

                pub const ROW: $row = $row $values;
                kernel!(KERNEL = $member($family_params) $family_fields);
            })+
        )+

        /// Every kernel.
        pub static ALL: &[&Entry] = &[$(&$constant.entry,)+ $($(&$member::KERNEL.entry,)+)+];
    };
}

mod rows;
mod table;
