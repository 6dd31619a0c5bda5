//! The list of kernels, which the PTX build, the host and the emulator all read.

#![cfg_attr(
    not(any(target_arch = "nvptx64", feature = "emulator")),
    allow(dead_code, unused_imports)
)]

use core::marker::PhantomData;

use crate::abi::DType;
use crate::ops::fp8::weights;
use crate::ops::gemm::{self, narrow, wide};
use crate::ops::ssd::decode::{self, Step, plain, replay};
use crate::ops::{align, commit, conv, convert, probe, rowwise, slots, ssd, tokens};
use crate::recurrence::{self, moves};

/// Declares each module's name, and whether it uses Hopper's own instructions.
macro_rules! modules {
    ($($module:ident = $name:literal, $needs_hopper:literal;)+) => {
        /// A family of kernels that is built, shipped and loaded as one PTX module.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Module {
            $(#[doc = $name] $module,)+
        }

        /// An array of `$each!(stem)`, for every module in order.
        #[macro_export]
        #[doc(hidden)]
        macro_rules! each_module {
            ($each:ident) => { [$($each!($name)),+] };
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
    Ssd64 = "ssd_hopper_64", true;
    Ssd128 = "ssd_hopper_128", true;
    Ssd256 = "ssd_hopper_256", true;
    DecodeGeneral = "decode_general", false;
    Decode64 = "decode_hopper_64", true;
    Decode128 = "decode_hopper_128", true;
    Decode256 = "decode_hopper_256", true;
    Replay64 = "replay_hopper_64", true;
    Replay128 = "replay_hopper_128", true;
    Replay256 = "replay_hopper_256", true;
    Commit64 = "commit_hopper_64", true;
    Commit128 = "commit_hopper_128", true;
    Commit256 = "commit_hopper_256", true;
    ConvGeneral = "conv_general", false;
    ConvHopper = "conv_hopper", true;
    Fp8General = "fp8_general", false;
    Rowwise = "rowwise", true;
    GemmNarrow = "gemm_narrow", true;
    GemmWide = "gemm_wide", true;
    GemmBf16 = "gemm_bf16", true;
    Tokens = "tokens", false;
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

// The state types, as const generics.
const F32: u32 = DType::F32 as u32;
const BF16: u32 = DType::BF16 as u32;
const F16: u32 = DType::F16 as u32;
const I8: u32 = DType::I8 as u32;
const E4M3: u32 = DType::F8E4M3 as u32;

kernels! {
    COPY_SLOT = copy_slot(slots::CopyParams) => slots::copy,
        in Slots, 4 x slots::THREADS, shared ();
    TRANSFER_STATES = transfer_states(slots::TransferParams) => slots::transfer,
        in Slots, 4 x slots::THREADS, shared ();

    SSD_GENERAL = ssd_general(ssd::general::Params) => ssd::general::run,
        in SsdGeneral, 2 x ssd::general::THREADS, shared ssd::general::Shared;
    SSD_64 = ssd_hopper_64(ssd::hopper::Params) => ssd::hopper::run::<1, 32, 4, 2>,
        in Ssd64, 1 x ssd::hopper::threads(2), shared ssd::hopper::Shared<1, 4, 2>;
    SSD_128 = ssd_hopper_128(ssd::hopper::Params) => ssd::hopper::run::<2, 64, 4, 2>,
        in Ssd128, 1 x ssd::hopper::threads(2), shared ssd::hopper::Shared<2, 4, 2>;
    SSD_256 = ssd_hopper_256(ssd::hopper::Params) => ssd::hopper::run::<4, 128, 2, 1>,
        in Ssd256, 1 x ssd::hopper::threads(1), shared ssd::hopper::Shared<4, 2, 1>;

    QUANTIZE_STATES = quantize_states(convert::Params) => convert::quantize,
        in Slots, 4 x convert::THREADS, shared ();
    DEQUANTIZE_STATES = dequantize_states(convert::Params) => convert::dequantize,
        in Slots, 4 x convert::THREADS, shared ();
    NOTE_MARKS = note_marks(slots::MarksParams) => slots::note_marks,
        in Slots, 4 x slots::THREADS, shared ();
    COUNT = count(u64) => slots::count,
        in Slots, 1 x 32, shared ();

    DECODE_GENERAL = decode_general(Step) => decode::general::run,
        in DecodeGeneral, 4 x recurrence::THREADS, shared decode::general::Shared;
    COMMIT_GENERAL = commit_general(commit::Params) => commit::run::<0, 0>,
        in DecodeGeneral, 4 x recurrence::THREADS, shared decode::general::Shared;
    FOLD_FOR_PREFILL = fold_for_prefill(ssd::Problem) => ssd::fold::before_prefill,
        in DecodeGeneral, 4 x recurrence::THREADS, shared decode::general::Shared;
    SETTLE = settle(moves::SettleParams) => moves::settle::<false>,
        in DecodeGeneral, 4 x recurrence::THREADS, shared ();
    ALIGN = align_requests(align::AlignParams) => align::align,
        in DecodeGeneral, 4 x recurrence::THREADS, shared ();

    DECODE_64 = decode_hopper_64(Step) => plain::run::<64>,
        in Decode64, 4 x recurrence::THREADS, shared ();
    COMMIT_64_F32 = commit_64_f32(commit::Params) => commit::run::<F32, 2>,
        in Commit64, 3 x recurrence::THREADS, shared ();
    COMMIT_64_BF16 = commit_64_bf16(commit::Params) => commit::run::<BF16, 2>,
        in Commit64, 4 x recurrence::THREADS, shared ();
    COMMIT_64_F16 = commit_64_f16(commit::Params) => commit::run::<F16, 2>,
        in Commit64, 3 x recurrence::THREADS, shared ();
    COMMIT_64_I8 = commit_64_i8(commit::Params) => commit::run::<I8, 2>,
        in Commit64, 4 x recurrence::THREADS, shared ();
    COMMIT_64_E4M3 = commit_64_e4m3(commit::Params) => commit::run::<E4M3, 2>,
        in Commit64, 4 x recurrence::THREADS, shared ();
    REPLAY_64_F32 = replay_64_f32(Step) => replay::run::<F32, 2>,
        in Replay64, 3 x recurrence::THREADS, shared replay::Shared;
    REPLAY_64_BF16 = replay_64_bf16(Step) => replay::run::<BF16, 2>,
        in Replay64, 4 x recurrence::THREADS, shared replay::Shared;
    REPLAY_64_F16 = replay_64_f16(Step) => replay::run::<F16, 2>,
        in Replay64, 3 x recurrence::THREADS, shared replay::Shared;
    REPLAY_64_I8 = replay_64_i8(Step) => replay::run::<I8, 2>,
        in Replay64, 3 x recurrence::THREADS, shared replay::Shared;
    REPLAY_64_E4M3 = replay_64_e4m3(Step) => replay::run::<E4M3, 2>,
        in Replay64, 3 x recurrence::THREADS, shared replay::Shared;

    DECODE_128 = decode_hopper_128(Step) => plain::run::<128>,
        in Decode128, 4 x recurrence::THREADS, shared ();
    COMMIT_128_F32 = commit_128_f32(commit::Params) => commit::run::<F32, 4>,
        in Commit128, 3 x recurrence::THREADS, shared ();
    COMMIT_128_BF16 = commit_128_bf16(commit::Params) => commit::run::<BF16, 4>,
        in Commit128, 3 x recurrence::THREADS, shared ();
    COMMIT_128_F16 = commit_128_f16(commit::Params) => commit::run::<F16, 4>,
        in Commit128, 3 x recurrence::THREADS, shared ();
    COMMIT_128_I8 = commit_128_i8(commit::Params) => commit::run::<I8, 4>,
        in Commit128, 4 x recurrence::THREADS, shared ();
    COMMIT_128_E4M3 = commit_128_e4m3(commit::Params) => commit::run::<E4M3, 4>,
        in Commit128, 4 x recurrence::THREADS, shared ();
    REPLAY_128_F32 = replay_128_f32(Step) => replay::run::<F32, 4>,
        in Replay128, 3 x recurrence::THREADS, shared replay::Shared;
    REPLAY_128_BF16 = replay_128_bf16(Step) => replay::run::<BF16, 4>,
        in Replay128, 4 x recurrence::THREADS, shared replay::Shared;
    REPLAY_128_F16 = replay_128_f16(Step) => replay::run::<F16, 4>,
        in Replay128, 3 x recurrence::THREADS, shared replay::Shared;
    REPLAY_128_I8 = replay_128_i8(Step) => replay::run::<I8, 4>,
        in Replay128, 4 x recurrence::THREADS, shared replay::Shared;
    REPLAY_128_E4M3 = replay_128_e4m3(Step) => replay::run::<E4M3, 4>,
        in Replay128, 4 x recurrence::THREADS, shared replay::Shared;

    DECODE_256 = decode_hopper_256(Step) => plain::run::<256>,
        in Decode256, 4 x recurrence::THREADS, shared ();
    COMMIT_256_F32 = commit_256_f32(commit::Params) => commit::run::<F32, 8>,
        in Commit256, 2 x recurrence::THREADS, shared ();
    COMMIT_256_BF16 = commit_256_bf16(commit::Params) => commit::run::<BF16, 8>,
        in Commit256, 2 x recurrence::THREADS, shared ();
    COMMIT_256_F16 = commit_256_f16(commit::Params) => commit::run::<F16, 8>,
        in Commit256, 2 x recurrence::THREADS, shared ();
    COMMIT_256_I8 = commit_256_i8(commit::Params) => commit::run::<I8, 8>,
        in Commit256, 2 x recurrence::THREADS, shared ();
    COMMIT_256_E4M3 = commit_256_e4m3(commit::Params) => commit::run::<E4M3, 8>,
        in Commit256, 2 x recurrence::THREADS, shared ();
    REPLAY_256_F32 = replay_256_f32(Step) => replay::run::<F32, 8>,
        in Replay256, 2 x recurrence::THREADS, shared replay::Shared;
    REPLAY_256_BF16 = replay_256_bf16(Step) => replay::run::<BF16, 8>,
        in Replay256, 2 x recurrence::THREADS, shared replay::Shared;
    REPLAY_256_F16 = replay_256_f16(Step) => replay::run::<F16, 8>,
        in Replay256, 2 x recurrence::THREADS, shared replay::Shared;
    REPLAY_256_I8 = replay_256_i8(Step) => replay::run::<I8, 8>,
        in Replay256, 2 x recurrence::THREADS, shared replay::Shared;
    REPLAY_256_E4M3 = replay_256_e4m3(Step) => replay::run::<E4M3, 8>,
        in Replay256, 2 x recurrence::THREADS, shared replay::Shared;

    CONV_GENERAL = conv_general(conv::Params) => conv::general,
        in ConvGeneral, 4 x conv::THREADS, shared ();
    CONV_COMMIT = conv_commit(conv::commit::Params) => conv::commit::run,
        in ConvGeneral, 8 x conv::THREADS, shared ();
    CONV_PREFILL = conv_prefill(conv::Params) => conv::tuned::<true>,
        in ConvHopper, 3 x conv::THREADS, shared ();
    CONV_UPDATE = conv_update(conv::Params) => conv::tuned::<false>,
        in ConvHopper, 4 x conv::THREADS, shared ();
    SETTLE_EARLY = settle_early(moves::SettleParams) => moves::settle::<true>,
        in ConvHopper, 4 x recurrence::THREADS, shared ();
    CONV_STEP = conv_step(conv::Params) => conv::step::run,
        in ConvHopper, 6 x conv::THREADS, shared ();

    ROWWISE_GENERAL = rowwise_general(rowwise::Problem) => rowwise::general::run,
        in Fp8General, 4 x rowwise::general::THREADS, shared rowwise::Shared;
    MAXIMA_GENERAL = maxima_general(rowwise::Problem) => rowwise::general::maxima,
        in Fp8General, 4 x rowwise::general::THREADS, shared rowwise::Shared;
    QUANTIZE_WEIGHTS = quantize_weights(weights::Params) => weights::run,
        in Fp8General, 4 x weights::THREADS, shared rowwise::Shared;
    GEMM_GENERAL = gemm_general(gemm::Problem) => gemm::general::run,
        in Fp8General, 2 x gemm::general::THREADS, shared gemm::general::Shared;

    QUANTIZE = quantize(rowwise::tuned::Params) => rowwise::tuned::plain,
        in Rowwise, 1 x rowwise::tuned::MAX_THREADS, shared rowwise::Shared;
    RMS_NORM = rms_norm(rowwise::tuned::Params) => rowwise::tuned::rms_norm,
        in Rowwise, 1 x rowwise::tuned::MAX_THREADS, shared rowwise::Shared;
    SILU_MUL = silu_mul(rowwise::tuned::Params) => rowwise::tuned::silu_mul,
        in Rowwise, 1 x rowwise::tuned::MAX_THREADS, shared rowwise::Shared;
    GATED_NORM = gated_norm(rowwise::tuned::Params) => rowwise::tuned::gated_norm,
        in Rowwise, 1 x rowwise::tuned::MAX_THREADS, shared rowwise::Shared;
    MAXIMA = maxima(rowwise::tuned::Params) => rowwise::tuned::maxima,
        in Rowwise, 1 x rowwise::tuned::MAX_THREADS, shared rowwise::Shared;

    NARROW_8 = gemm_narrow_8(narrow::Params) => narrow::run::<8, 64, 4, 7, 1, true, false>,
        in GemmNarrow, 3 x narrow::threads(1, false), shared narrow::Shared<8, 64, 7>;
    NARROW_16 = gemm_narrow_16(narrow::Params) => narrow::run::<16, 64, 8, 7, 1, true, false>,
        in GemmNarrow, 3 x narrow::threads(1, false), shared narrow::Shared<16, 64, 7>;
    NARROW_32 = gemm_narrow_32(narrow::Params) => narrow::run::<32, 64, 16, 6, 1, true, false>,
        in GemmNarrow, 3 x narrow::threads(1, false), shared narrow::Shared<32, 64, 6>;
    NARROW_64 = gemm_narrow_64(narrow::Params) => narrow::run::<64, 64, 32, 6, 1, true, false>,
        in GemmNarrow, 2 x narrow::threads(1, false), shared narrow::Shared<64, 64, 6>;
    NARROW_64_DEEP = gemm_narrow_64_deep(narrow::Params) => narrow::run::<64, 64, 32, 12, 2, true, false>,
        in GemmNarrow, 1 x narrow::threads(2, false), shared narrow::Shared<64, 64, 12>;
    NARROW_64X192 = gemm_narrow_64x192(narrow::Params) => narrow::run::<64, 192, 96, 6, 1, true, false>,
        in GemmNarrow, 1 x narrow::threads(1, false), shared narrow::Shared<64, 192, 6>;
    NARROW_8_FUSED = gemm_narrow_8_fused(narrow::Params) => narrow::run::<8, 64, 4, 7, 1, true, true>,
        in GemmNarrow, 3 x narrow::threads(1, true), shared narrow::Shared<8, 64, 7>;
    NARROW_8_BF16 = gemm_narrow_8_bf16(narrow::Params) => narrow::run::<8, 64, 4, 7, 1, false, false>,
        in GemmBf16, 3 x narrow::threads(1, false), shared narrow::Shared<8, 64, 7>;
    NARROW_16_BF16 = gemm_narrow_16_bf16(narrow::Params) => narrow::run::<16, 64, 8, 7, 1, false, false>,
        in GemmBf16, 3 x narrow::threads(1, false), shared narrow::Shared<16, 64, 7>;
    NARROW_32_BF16 = gemm_narrow_32_bf16(narrow::Params) => narrow::run::<32, 64, 16, 6, 1, false, false>,
        in GemmBf16, 3 x narrow::threads(1, false), shared narrow::Shared<32, 64, 6>;
    NARROW_64_BF16 = gemm_narrow_64_bf16(narrow::Params) => narrow::run::<64, 64, 32, 6, 1, false, false>,
        in GemmBf16, 2 x narrow::threads(1, false), shared narrow::Shared<64, 64, 6>;
    NARROW_64_DEEP_BF16 = gemm_narrow_64_deep_bf16(narrow::Params) => narrow::run::<64, 64, 32, 12, 2, false, false>,
        in GemmBf16, 1 x narrow::threads(2, false), shared narrow::Shared<64, 64, 12>;
    NARROW_64X192_BF16 = gemm_narrow_64x192_bf16(narrow::Params) => narrow::run::<64, 192, 96, 6, 1, false, false>,
        in GemmBf16, 1 x narrow::threads(1, false), shared narrow::Shared<64, 192, 6>;

    WIDE_128X64 = gemm_wide_128x64(wide::Params) => wide::run::<128, 64, 32, 8, true>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<128, 64, 8>;
    WIDE_128X128 = gemm_wide_128x128(wide::Params) => wide::run::<128, 128, 64, 5, true>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<128, 128, 5>;
    WIDE_128X192 = gemm_wide_128x192(wide::Params) => wide::run::<128, 192, 96, 4, true>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<128, 192, 4>;
    WIDE_256X128 = gemm_wide_256x128(wide::Params) => wide::run::<256, 128, 64, 3, true>,
        in GemmWide, 1 x wide::THREADS, shared wide::Shared<256, 128, 3>;
    WIDE_128X64_BF16 = gemm_wide_128x64_bf16(wide::Params) => wide::run::<128, 64, 32, 8, false>,
        in GemmBf16, 1 x wide::THREADS, shared wide::Shared<128, 64, 8>;
    WIDE_128X128_BF16 = gemm_wide_128x128_bf16(wide::Params) => wide::run::<128, 128, 64, 5, false>,
        in GemmBf16, 1 x wide::THREADS, shared wide::Shared<128, 128, 5>;
    WIDE_128X192_BF16 = gemm_wide_128x192_bf16(wide::Params) => wide::run::<128, 192, 96, 4, false>,
        in GemmBf16, 1 x wide::THREADS, shared wide::Shared<128, 192, 4>;
    WIDE_256X128_BF16 = gemm_wide_256x128_bf16(wide::Params) => wide::run::<256, 128, 64, 3, false>,
        in GemmBf16, 1 x wide::THREADS, shared wide::Shared<256, 128, 3>;

    PICK_ROWS = pick_rows(tokens::PickParams) => tokens::pick_rows,
        in Tokens, 1 x tokens::THREADS, shared ();
    ARGMAX = argmax(tokens::ArgmaxParams) => tokens::argmax,
        in Tokens, 1 x tokens::THREADS, shared tokens::Shared;

    PROBE_BARRIER = probe_barrier(probe::Params) => probe::barrier_between_branches,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_LANES = probe_lanes(probe::Params) => probe::lanes,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_TILES = probe_tiles(probe::Params) => probe::tiles,
        in Probes, 1 x probe::THREADS, shared probe::Shared;
    PROBE_PEAK = probe_peak(probe::Params) => probe::peak,
        in Probes, 2 x probe::THREADS, shared probe::Shared;
}
