//! The list of kernels, which the PTX build, the host and the emulator all read.

use core::marker::PhantomData;

use crate::ops::fp8::gemm::{self, narrow, wide};
use crate::ops::fp8::{rowwise, weights};
use crate::ops::{probe, slots, ssd};

/// Declares each module's name, and whether it uses Hopper's own instructions.
macro_rules! modules {
    ($($module:ident = $name:literal, $needs_hopper:literal;)+) => {
        /// A family of kernels that is built, shipped and loaded as one PTX module.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Module {
            $(#[doc = $name] $module,)+
        }

        impl Module {
            /// Every module.
            pub const ALL: &[Self] = &[$(Self::$module),+];

            /// The stem of its file.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$module => $name,)+
                }
            }

            /// Whether it uses Hopper's own instructions. The others must also assemble for sm_80.
            pub fn needs_hopper(self) -> bool {
                match self {
                    $(Self::$module => $needs_hopper,)+
                }
            }
        }
    };
}

modules! {
    Slots = "slots", false;
    SsdGeneral = "ssd_general", false;
    SsdHopper = "ssd_hopper", true;
    Fp8General = "fp8_general", false;
    Rowwise = "rowwise", true;
    GemmNarrow = "gemm_narrow", true;
    GemmWide = "gemm_wide", true;
    Probes = "probes", true;
}

/// What is known about a kernel without its parameter type.
#[derive(Debug)]
pub struct Entry {
    /// Its symbol in the PTX.
    pub name: &'static str,
    /// The module that holds it.
    pub module: Module,
    /// Threads in a block, unless the launch asks for fewer.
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

    ROWWISE_GENERAL = rowwise_general(rowwise::Problem) => rowwise::general::run,
        in Fp8General, 4 x rowwise::general::THREADS, shared rowwise::Shared;
    MAXIMA_GENERAL = maxima_general(rowwise::Problem) => rowwise::general::maxima,
        in Fp8General, 4 x rowwise::general::THREADS, shared rowwise::Shared;
    QUANTIZE_WEIGHTS = quantize_weights(weights::Params) => weights::run,
        in Fp8General, 4 x weights::THREADS, shared rowwise::Shared;
    GEMM_GENERAL = gemm_general(gemm::Problem) => gemm::general::run,
        in Fp8General, 2 x gemm::general::THREADS, shared gemm::general::Shared;

    QUANTIZE = quantize(rowwise::hopper::Params) => rowwise::hopper::plain,
        in Rowwise, 1 x rowwise::hopper::MAX_THREADS, shared rowwise::Shared;
    RMS_NORM = rms_norm(rowwise::hopper::Params) => rowwise::hopper::rms_norm,
        in Rowwise, 1 x rowwise::hopper::MAX_THREADS, shared rowwise::Shared;
    SILU_MUL = silu_mul(rowwise::hopper::Params) => rowwise::hopper::silu_mul,
        in Rowwise, 1 x rowwise::hopper::MAX_THREADS, shared rowwise::Shared;
    MAXIMA = maxima(rowwise::hopper::Params) => rowwise::hopper::maxima,
        in Rowwise, 1 x rowwise::hopper::MAX_THREADS, shared rowwise::Shared;

    NARROW_8 = gemm_narrow_8(narrow::Params) => narrow::run::<8, 4, 7, false>,
        in GemmNarrow, 3 x narrow::THREADS, shared narrow::Shared<8, 7>;
    NARROW_16 = gemm_narrow_16(narrow::Params) => narrow::run::<16, 8, 7, false>,
        in GemmNarrow, 3 x narrow::THREADS, shared narrow::Shared<16, 7>;
    NARROW_32 = gemm_narrow_32(narrow::Params) => narrow::run::<32, 16, 6, false>,
        in GemmNarrow, 3 x narrow::THREADS, shared narrow::Shared<32, 6>;
    NARROW_64 = gemm_narrow_64(narrow::Params) => narrow::run::<64, 32, 6, false>,
        in GemmNarrow, 2 x narrow::THREADS, shared narrow::Shared<64, 6>;
    NARROW_8_FUSED = gemm_narrow_8_fused(narrow::Params) => narrow::run::<8, 4, 7, true>,
        in GemmNarrow, 3 x narrow::FUSED_THREADS, shared narrow::Shared<8, 7>;
    NARROW_16_FUSED = gemm_narrow_16_fused(narrow::Params) => narrow::run::<16, 8, 7, true>,
        in GemmNarrow, 3 x narrow::FUSED_THREADS, shared narrow::Shared<16, 7>;

    WIDE_128X64 = gemm_wide_128x64(wide::Params) => wide::run::<128, 64, 32, 8>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<128, 64, 8>;
    WIDE_128X128 = gemm_wide_128x128(wide::Params) => wide::run::<128, 128, 64, 5>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<128, 128, 5>;
    WIDE_128X192 = gemm_wide_128x192(wide::Params) => wide::run::<128, 192, 96, 4>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<128, 192, 4>;
    WIDE_256X128 = gemm_wide_256x128(wide::Params) => wide::run::<256, 128, 64, 3>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<256, 128, 3>;

    PROBE_BARRIER = probe_barrier(probe::Params) => probe::barrier_between_branches,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_LANES = probe_lanes(probe::Params) => probe::lanes,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_TILES = probe_tiles(probe::Params) => probe::tiles,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_PEAK = probe_peak(probe::Params) => probe::peak,
        in Probes, 2 x probe::THREADS, shared probe::Shared;
}
