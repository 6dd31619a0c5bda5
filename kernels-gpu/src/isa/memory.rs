//! Loads and stores. A value of 2, 4, 8 or 16 bytes moves in one access, aligned to its size.

use bytemuck::Pod;

use super::target::{self, Target};
use super::{thread, warp};

#[cfg(target_arch = "nvptx64")]
core::arch::global_asm!(".extern .shared .align 1024 .b8 dynamic_shared[];");

/// Reinterprets a value as another of its size. The arms of `load!` and `store!` that a type does
/// not take must compile too, which rules out `transmute`.
#[cfg(target_arch = "nvptx64")]
#[inline(always)]
fn cast<A: Pod, B: Pod>(value: A) -> B {
    assert!(size_of::<A>() == size_of::<B>());
    // SAFETY: the sizes are equal, and any bits are a valid `Pod`.
    unsafe { core::mem::transmute_copy(&value) }
}

#[cfg(target_arch = "nvptx64")]
macro_rules! load {
    ($space:literal, $class:ident, $address:expr) => {
        match size_of::<T>() {
            2 => cast::<u16, T>(
                value!(reg16, concat!("ld.", $space, ".b16 {}, [{}];"), in($class) $address)
            ),
            4 => cast::<u32, T>(
                value!(reg32, concat!("ld.", $space, ".b32 {}, [{}];"), in($class) $address)
            ),
            8 => {
                let (a, b): (u32, u32);
                effect!(
                    concat!("ld.", $space, ".v2.b32 {{{}, {}}}, [{}];"),
                    out(reg32) a, out(reg32) b, in($class) $address
                );
                cast([a, b])
            }
            _ => {
                let (a, b, c, d): (u32, u32, u32, u32);
                effect!(
                    concat!("ld.", $space, ".v4.b32 {{{}, {}, {}, {}}}, [{}];"),
                    out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in($class) $address
                );
                cast([a, b, c, d])
            }
        }
    };
}

#[cfg(target_arch = "nvptx64")]
macro_rules! store {
    ($space:literal, $class:ident, $address:expr, $value:expr) => {
        match size_of::<T>() {
            2 => effect!(
                concat!("st.", $space, ".b16 [{}], {};"),
                in($class) $address, in(reg16) cast::<T, u16>($value)
            ),
            4 => effect!(
                concat!("st.", $space, ".b32 [{}], {};"),
                in($class) $address, in(reg32) cast::<T, u32>($value)
            ),
            8 => {
                let [a, b]: [u32; 2] = cast($value);
                effect!(
                    concat!("st.", $space, ".v2.b32 [{}], {{{}, {}}};"),
                    in($class) $address, in(reg32) a, in(reg32) b
                )
            }
            _ => {
                let [a, b, c, d]: [u32; 4] = cast($value);
                effect!(
                    concat!("st.", $space, ".v4.b32 [{}], {{{}, {}, {}, {}}};"),
                    in($class) $address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
                )
            }
        }
    };
}

const fn assert_one_access<T>() {
    assert!(matches!(size_of::<T>(), 2 | 4 | 8 | 16));
}

/// The address of the block's shared memory, a multiple of 1024.
#[inline(always)]
pub fn shared_base() -> u32 {
    instruction!(ptx: pure!("mov.u32 {}, dynamic_shared;"), model: shared::BASE)
}

/// Reads shared memory.
#[inline(always)]
pub fn load_shared<T: Pod>(address: u32) -> T {
    const { assert_one_access::<T>() };
    instruction!(ptx: load!("shared", reg32, address), model: shared::load(address))
}

/// Writes shared memory.
#[inline(always)]
pub fn store_shared<T: Pod>(address: u32, value: T) {
    const { assert_one_access::<T>() };
    instruction!(ptx: store!("shared", reg32, address, value), model: shared::store(address, value))
}

/// Reads the shared memory of the cluster's block `rank`. Hopper only.
#[inline(always)]
pub fn load_shared_of<T: Pod>(address: u32, rank: u32) -> T {
    const { assert_one_access::<T>() };
    instruction!(
        ptx: {
            let remote: u32 =
                pure!("mapa.shared::cluster.u32 {}, {}, {};", in(reg32) address, in(reg32) rank);
            load!("shared::cluster", reg32, remote)
        },
        model: shared::load_of(address, rank),
    )
}

/// Reads global memory.
///
/// # Safety
/// The address must be readable and aligned to the size of `T`.
#[inline(always)]
pub unsafe fn load<T: Pod>(address: u64) -> T {
    const { assert_one_access::<T>() };
    instruction!(ptx: load!("global", reg64, address), model: global::load(address))
}

/// As [`load`] if the value is `wanted`, and otherwise zeros.
///
/// # Safety
/// If it is wanted, as for [`load`].
#[inline(always)]
pub unsafe fn load_if<T: Pod>(wanted: bool, address: u64) -> T {
    // SAFETY: a value that is wanted is readable and aligned.
    if wanted { unsafe { load(address) } } else { T::zeroed() }
}

/// Stores a word if it is `wanted`, with no branch.
///
/// # Safety
/// If it is wanted, as for [`store`].
#[inline(always)]
pub unsafe fn store_word_if(wanted: bool, address: u64, value: u32) {
    instruction!(
        ptx: effect!(
            "{{ .reg .pred wanted; setp.ne.u32 wanted, {2}, 0; @wanted st.global.b32 [{0}], {1}; }}",
            in(reg64) address, in(reg32) value, in(reg32) u32::from(wanted)
        ),
        model: if wanted {
            global::store(address, value)
        },
    )
}

/// Reads a word that a prior kernel may still be writing, so it serves only as a hint.
///
/// # Safety
/// The address must be readable and aligned to 4.
#[inline(always)]
pub unsafe fn peek(address: u64) -> u32 {
    instruction!(
        ptx: value!(reg32, "ld.relaxed.gpu.global.b32 {}, [{}];", in(reg64) address),
        model: global::peek(address),
    )
}

/// Starts bringing the line that holds `address` into L2, which needs no wait for prior kernels.
///
/// # Safety
/// The address must be readable.
#[inline(always)]
pub unsafe fn prefetch(address: u64) {
    instruction!(
        ptx: effect!("prefetch.global.L2 [{}];", in(reg64) address),
        model: _ = global::peek::<u8>(address),
    )
}

/// As [`prefetch`], for the address and size that `range` gives. A whole warp calls this.
///
/// # Safety
/// The range must be readable, and its address and size multiples of 16.
#[inline(always)]
pub unsafe fn prefetch_range(range: impl FnOnce() -> (u64, u32)) {
    const LINE_BYTES: u32 = 128;
    if !target::has(Target::Sm90) {
        let (address, bytes) = range();
        for offset in
            (LINE_BYTES * thread::lane()..bytes).step_by((LINE_BYTES * thread::WARP) as usize)
        {
            // SAFETY: the offset is inside the range.
            unsafe { prefetch(address + u64::from(offset)) };
        }
    } else if warp::elect() {
        let (address, bytes) = range();
        instruction!(
            ptx: effect!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) address, in(reg32) bytes),
            model: tma::prefetch_range(address, bytes),
        )
    }
}

/// Brings the kernel's whole parameter into the constant cache, where each line's first use would
/// otherwise stall. It is for the time before the wait for the prior kernels.
#[inline(always)]
#[allow(unused_variables, reason = "the emulator has no constant cache")]
pub fn prefetch_parameter<P>(parameter: &P) {
    // So its size is whole words too.
    const { assert!(align_of::<P>() >= 4) };
    instruction!(
        ptx: {
            let (words, mut mixed) = (core::ptr::from_ref(parameter).cast::<u32>(), 0);
            for line in 0..size_of::<P>().div_ceil(64) {
                // The word is inside the parameter, all of whose bytes the driver has set.
                mixed ^= *words.add(16 * line);
            }
            super::sync::prepare(mixed)
        },
        model: (),
    )
}

/// Writes global memory.
///
/// # Safety
/// The address must be writable and aligned to the size of `T`.
#[inline(always)]
pub unsafe fn store<T: Pod>(address: u64, value: T) {
    const { assert_one_access::<T>() };
    instruction!(ptx: store!("global", reg64, address, value), model: global::store(address, value))
}

/// As [`store`], for a value that will not be read soon: the caches give its line up first.
///
/// # Safety
/// As for [`store`].
#[inline(always)]
pub unsafe fn store_streaming<T: Pod>(address: u64, value: T) {
    const { assert_one_access::<T>() };
    instruction!(
        ptx: store!("global.cs", reg64, address, value),
        model: global::store(address, value),
    )
}

/// Writes one byte of global memory.
///
/// # Safety
/// The address must be writable.
#[inline(always)]
pub unsafe fn store_byte(address: u64, value: u8) {
    instruction!(
        ptx: effect!("st.global.u8 [{}], {};", in(reg64) address, in(reg32) u32::from(value)),
        model: global::store(address, value),
    )
}

/// Starts copying a word from global to shared memory. It lands by [`wait_for_copies`], or by
/// [`arrive_after_copies`](super::mbarrier::arrive_after_copies).
///
/// # Safety
/// The source must be readable, and aligned to 4.
#[inline(always)]
pub unsafe fn copy_word(to: u32, from: u64) {
    instruction!(
        ptx: effect!("cp.async.ca.shared.global [{}], [{}], 4;", in(reg32) to, in(reg64) from),
        model: tma::copy_word(to, global::load(from)),
    )
}

/// As [`copy_word`], for 16 bytes that pass L1 by, or for zeros if they are not `wanted`.
///
/// # Safety
/// If they are wanted, they must be readable and aligned to 16.
#[inline(always)]
pub unsafe fn copy_piece_or_zeros(wanted: bool, to: u32, from: u64) {
    instruction!(
        ptx: effect!(
            "{{ .reg .pred skip; setp.eq.u32 skip, {2}, 0; cp.async.cg.shared.global [{0}], [{1}], 16, skip; }}",
            in(reg32) to, in(reg64) from, in(reg32) u32::from(wanted)
        ),
        model: for (to, word) in (to..).step_by(4).zip(if wanted { global::load(from) } else { [0u32; 4] }) {
            tma::copy_word(to, word);
        },
    )
}

/// Closes this thread's open group of copies.
#[inline(always)]
pub fn commit_copies() {
    instruction!(ptx: effect!("cp.async.commit_group;"), model: tma::commit_words())
}

/// Waits until all but this thread's latest `PENDING` groups of copies have landed.
#[inline(always)]
pub fn wait_for_copies<const PENDING: usize>() {
    instruction!(
        ptx: effect!("cp.async.wait_group {};", const PENDING),
        model: tma::wait_for_words(PENDING),
    )
}

/// Reads 1, 2 or 4 `bytes` of global memory and extends them with zeros; any other count reads
/// nothing and gives 0. It does not branch, so several of these are in flight together.
///
/// # Safety
/// If anything is read, the address must be readable and aligned to `bytes`.
#[inline(always)]
pub unsafe fn load_narrow(address: u64, bytes: u32) -> u32 {
    instruction!(
        ptx: value!(
            reg32,
            "{{ .reg .pred p1, p2, p4; .reg .b32 bits; mov.b32 bits, 0;
                setp.ne.u32 p1, {2}, 0; setp.ne.u32 p2, {3}, 0; setp.ne.u32 p4, {4}, 0;
                @p1 ld.global.u8 bits, [{1}];
                @p2 ld.global.u16 bits, [{1}];
                @p4 ld.global.u32 bits, [{1}];
                mov.b32 {0}, bits; }}",
            // Compared out here, a size that cannot occur costs nothing.
            in(reg64) address,
            in(reg32) u32::from(bytes == 1),
            in(reg32) u32::from(bytes == 2),
            in(reg32) u32::from(bytes == 4)
        ),
        model: match bytes {
            1 => global::load::<u8>(address).into(),
            2 => global::load::<u16>(address).into(),
            4 => global::load(address),
            _ => 0,
        },
    )
}

/// Raises a `u64` in global memory to at least `value`, atomically.
///
/// # Safety
/// The address must be writable and aligned to 8.
#[inline(always)]
pub unsafe fn atomic_max(address: u64, value: u64) {
    instruction!(
        ptx: effect!("red.global.max.u64 [{}], {};", in(reg64) address, in(reg64) value),
        model: global::store(address, value.max(global::load(address))),
    )
}

/// Adds to a `u64` in global memory, atomically, and gives its old value, or 0 if that is not `wanted`.
///
/// # Safety
/// If it is wanted, as for [`atomic_max`].
#[inline(always)]
pub unsafe fn atomic_add_if(wanted: bool, address: u64, value: u64) -> u64 {
    instruction!(
        ptx: value!(
            reg64,
            "{{ .reg .pred p; .reg .b64 old; mov.b64 old, 0; setp.ne.u32 p, {3}, 0;
                @p atom.relaxed.gpu.global.add.u64 old, [{1}], {2}; mov.b64 {0}, old; }}",
            in(reg64) address, in(reg64) value, in(reg32) u32::from(wanted)
        ),
        model: if wanted {
            let old: u64 = global::load(address);
            global::store(address, old.wrapping_add(value));
            old
        } else {
            0
        },
    )
}

/// Reads a `u64` that other blocks change atomically.
///
/// # Safety
/// As for [`load`].
#[inline(always)]
pub unsafe fn atomic_load(address: u64) -> u64 {
    instruction!(
        ptx: value!(reg64, "ld.relaxed.gpu.global.b64 {}, [{}];", in(reg64) address),
        model: global::load(address),
    )
}

/// Writes a `u64` that other blocks use atomically.
///
/// # Safety
/// As for [`store`].
#[inline(always)]
pub unsafe fn atomic_store(address: u64, value: u64) {
    instruction!(
        ptx: effect!("st.relaxed.gpu.global.b64 [{}], {};", in(reg64) address, in(reg64) value),
        model: global::store(address, value),
    )
}

/// Tells the emulator that a row of the batch reads or writes the slot that `id` names.
/// It is no instruction on a GPU.
#[inline(always)]
#[allow(unused_variables, reason = "only the emulator keeps claims")]
pub fn claim(id: u64, row: u32, writes: bool) {
    #[cfg(feature = "emulator")]
    crate::emulator::model::global::claim(id, row, writes);
}
