//! Asynchronous matrix products by a warpgroup: `D (64 x N) = A (64 x K) · Bᵀ (N x K) [+ D]`.
//! Hopper only.
//!
//! The sequence is [`fence`], products, [`commit`], [`wait`]. The compiler does not know that the
//! registers are in use meanwhile, so they are pinned on both sides;
//! [`tile::product`](crate::tile::product) does all that.

use core::marker::PhantomData;

use super::element::{Bf16, E4m3, F16};

/// Where an operand of `E` lies in shared memory, in rows of 128 swizzled bytes.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor<E>(u32, PhantomData<E>);

impl<E> Descriptor<E> {
    /// The upper word: eight rows take 1024 bytes, and the swizzle is 128 bytes wide.
    const LAYOUT: u64 = (1024 >> 4) << 32 | 1 << 62;

    /// An operand at `address`. `panel_bytes` parts the 64-element panels of a transposed one.
    #[inline(always)]
    pub fn new(address: u32, panel_bytes: u32) -> Self {
        Self((address & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16, PhantomData)
    }

    /// The operand that starts `bytes` later.
    #[inline(always)]
    pub fn advance(self, bytes: u32) -> Self {
        Self(self.0 + (bytes >> 4), PhantomData)
    }

    /// The value that the instruction takes.
    #[inline(always)]
    pub fn bits(self) -> u64 {
        Self::LAYOUT | u64::from(self.0)
    }
}

/// Orders earlier writes to registers before the products that follow.
#[inline(always)]
pub fn fence() {
    instruction!(ptx: effect!("wgmma.fence.sync.aligned;"), model: wgmma::fence())
}

/// Closes the open group of products.
#[inline(always)]
pub fn commit() {
    instruction!(ptx: effect!("wgmma.commit_group.sync.aligned;"), model: wgmma::commit())
}

/// Waits until all but the latest `PENDING` groups have finished.
#[inline(always)]
pub fn wait<const PENDING: usize>() {
    instruction!(
        ptx: effect!("wgmma.wait_group.sync.aligned {};", const PENDING),
        model: wgmma::wait(PENDING),
    )
}

/// Keeps the compiler from moving an accumulator's reads or writes across this point. After a
/// [`wait`], this is what makes the result readable.
#[inline(always)]
pub fn pin_accumulator<const REGISTERS: usize>(d: &mut [f32; REGISTERS]) {
    instruction!(
        ptx: for i in 0..REGISTERS {
            effect!("// pin {}", inout(reg32) d[i]);
        },
        model: wgmma::settle(d),
    )
}

/// An accumulator for a product that replaces it. It costs no instruction, and holds anything.
#[inline(always)]
pub fn unset<const REGISTERS: usize>() -> [f32; REGISTERS] {
    instruction!(
        ptx: {
            let mut d = [0.0; REGISTERS];
            for i in 0..REGISTERS {
                effect!("// unset {}", out(reg32) d[i]);
            }
            d
        },
        model: [f32::NAN; REGISTERS],
    )
}

/// Makes the compiler finish computing an A fragment before this point.
#[inline(always)]
pub fn pin_fragment(a: &mut [u32; 4]) {
    instruction!(
        ptx: for i in 0..4 {
            effect!("// pin {}", inout(reg32) a[i]);
        },
        model: { let _ = a; },
    )
}

/// One `wgmma` into `$d`, whose registers come first in the operand list.
#[cfg(target_arch = "nvptx64")]
macro_rules! wgmma {
    ($d:ident, $registers:literal, $n:literal, $types:literal, $sources:literal, $flags:literal,
     $($operands:tt)+) => {
        seq_macro::seq!(I in 1..$registers {
            effect!(
                concat!(
                    "{{ .reg .pred add; setp.ne.b32 add, {add}, 0; ",
                    "wgmma.mma_async.sync.aligned.m64n", $n, $types,
                    " {{{0}", #(", {", I, "}",)* "}}, ", $sources, ", add, 1, 1", $flags, "; }}"
                ),
                inout(reg32) $d[0], #(inout(reg32) $d[I],)* $($operands)+
            )
        })
    };
}

/// A thread's share of an f32 accumulator for products of `E`: `N / 2` registers.
pub trait Accumulator<E> {
    /// Starts a product of two operands in shared memory, both with K along their rows.
    fn shared_by_shared(&mut self, a: Descriptor<E>, b: Descriptor<E>, add: bool);
}

/// The same, for the 16-bit types, whose B can be transposed.
pub trait RegisterAccumulator<E>: Accumulator<E> {
    /// Starts a product with A in registers. With `TRANSPOSED` set to 1, B has N along its rows.
    fn registers_by_shared<const TRANSPOSED: u32>(
        &mut self,
        a: [u32; 4],
        b: Descriptor<E>,
        add: bool,
    );
}

macro_rules! accumulators {
    ($element:ident, $types:literal, $flags:literal: $($registers:literal => $n:literal),+) => {$(
        impl Accumulator<$element> for [f32; $registers] {
            #[inline(always)]
            fn shared_by_shared(&mut self, a: Descriptor<$element>, b: Descriptor<$element>, add: bool) {
                instruction!(
                    ptx: wgmma!(
                        self, $registers, $n, $types, "{a}, {b}", $flags,
                        a = in(reg64) a.bits(), b = in(reg64) b.bits(),
                        add = in(reg32) u32::from(add)
                    ),
                    model: wgmma::issue(
                        self, wgmma::A::Shared(a.bits()), (b.bits(), false), super::element::Kind::$element, add
                    ),
                )
            }
        }
    )+};
}

accumulators!(E4m3, "k32.f32.e4m3.e4m3", "":
    4 => 8, 8 => 16, 16 => 32, 32 => 64, 40 => 80, 48 => 96, 64 => 128, 80 => 160, 96 => 192);

macro_rules! half_accumulators {
    ($element:ident, $types:literal) => {
        accumulators!($element, $types, ", 0, 0":
            4 => 8, 8 => 16, 16 => 32, 32 => 64, 40 => 80, 48 => 96, 64 => 128, 80 => 160,
            96 => 192, 112 => 224, 128 => 256);
        half_accumulators!($element, $types: 16 => 32, 32 => 64, 64 => 128, 128 => 256);
    };
    ($element:ident, $types:literal: $($registers:literal => $n:literal),+) => {$(
        impl RegisterAccumulator<$element> for [f32; $registers] {
            #[inline(always)]
            fn registers_by_shared<const TRANSPOSED: u32>(
                &mut self,
                a: [u32; 4],
                b: Descriptor<$element>,
                add: bool,
            ) {
                instruction!(
                    ptx: wgmma!(
                        self, $registers, $n, $types,
                        "{{{a0}, {a1}, {a2}, {a3}}}, {b}", ", {transposed}",
                        a0 = in(reg32) a[0], a1 = in(reg32) a[1],
                        a2 = in(reg32) a[2], a3 = in(reg32) a[3],
                        b = in(reg64) b.bits(), add = in(reg32) u32::from(add),
                        transposed = const TRANSPOSED
                    ),
                    model: wgmma::issue(
                        self, wgmma::A::Registers(a), (b.bits(), TRANSPOSED == 1),
                        super::element::Kind::$element, add
                    ),
                )
            }
        }
    )+};
}

half_accumulators!(Bf16, "k16.f32.bf16.bf16");
half_accumulators!(F16, "k16.f32.f16.f16");
