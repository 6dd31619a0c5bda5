//! The list of kernels, which the PTX build, the host and the emulator all read.

use core::marker::PhantomData;

use crate::ops::{probe, slots, ssd};

/// A family of kernels that is built, shipped and loaded as one PTX module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    /// Copies of whole states.
    Slots,
    /// The general SSD prefill.
    SsdGeneral,
    /// The tuned SSD prefill.
    SsdHopper,
    /// Tests of the build and of single instructions.
    Probes,
}

impl Module {
    /// Every module.
    pub const ALL: [Self; 4] = [Self::Slots, Self::SsdGeneral, Self::SsdHopper, Self::Probes];

    /// The stem of its file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slots => "slots",
            Self::SsdGeneral => "ssd_general",
            Self::SsdHopper => "ssd_hopper",
            Self::Probes => "probes",
        }
    }

    /// Whether it uses Hopper's own instructions. The others must also assemble for sm_80.
    pub fn needs_hopper(self) -> bool {
        matches!(self, Self::SsdHopper | Self::Probes)
    }
}

/// What is known about a kernel without its parameter type.
#[derive(Debug)]
pub struct Entry {
    /// Its symbol in the PTX.
    pub name: &'static str,
    /// The module that holds it.
    pub module: Module,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that must fit on one SM, which caps the registers.
    pub resident_blocks: u32,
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

/// A kernel that takes a `P`.
#[derive(Debug)]
pub struct Kernel<P> {
    /// The rest of what is known about it.
    pub entry: Entry,
    params: PhantomData<fn(&P)>,
}

/// Declares each kernel's entry point and its [`Kernel`].
///
/// The entry point takes its parameter by reference. The build turns that into a grid constant, so
/// fields are read straight from the constant bank and tensor maps have an address.
macro_rules! kernels {
    ($(
        $constant:ident = $name:ident($params:ty) => $body:path,
        in $module:ident, $resident:literal x $threads:expr, shared $shared:ty;
    )+) => {
        $(
            #[doc = concat!("Runs `", stringify!($body), "`.")]
            pub static $constant: Kernel<$params> = Kernel {
                entry: Entry {
                    name: stringify!($name),
                    module: Module::$module,
                    threads: $threads,
                    resident_blocks: $resident,
                    shared_bytes: size_of::<$shared>(),
                    params_bytes: size_of::<$params>(),
                    params_align: align_of::<$params>(),
                    #[cfg(feature = "emulator")]
                    // SAFETY: whoever launches the kernel vouches for its parameter.
                    body: |params| unsafe { $body(&*params.cast::<$params>()) },
                },
                params: PhantomData,
            };

            #[cfg(target_arch = "nvptx64")]
            #[unsafe(no_mangle)]
            unsafe extern "ptx-kernel" fn $name(params: &$params) {
                // SAFETY: whoever launches the kernel vouches for its parameter.
                unsafe { $body(params) }
            }
        )+

        /// Every kernel.
        pub static ALL: &[&Entry] = &[$(&$constant.entry),+];
    };
}

kernels! {
    COPY_SLOT = copy_slot(slots::CopyParams) => slots::copy,
        in Slots, 4 x slots::THREADS, shared ();
    TRANSFER_STATES = transfer_states(slots::TransferParams) => slots::transfer,
        in Slots, 4 x slots::THREADS, shared ();

    SSD_GENERAL = ssd_general(ssd::general::Params) => ssd::general::run,
        in SsdGeneral, 2 x ssd::general::THREADS, shared ssd::general::Shared;
    SSD_HOPPER = ssd_hopper(ssd::hopper::Params) => ssd::hopper::run,
        in SsdHopper, 1 x ssd::hopper::THREADS, shared ssd::hopper::Shared;

    PROBE_BARRIER = probe_barrier(probe::Params) => probe::barrier_between_branches,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_LANES = probe_lanes(probe::Params) => probe::lanes,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_TILES = probe_tiles(probe::Params) => probe::tiles,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
}
