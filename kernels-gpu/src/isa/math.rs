//! Arithmetic and conversions. The build never fuses on its own: a fused multiply-add is [`fma`].
//!
//! A pair of 16-bit floats travels in a `u32`, the first in the low half.

use super::e4m3;
use super::target::{self, Target};

/// `a * b + c`, rounded once.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    instruction!(
        ptx: pure!("fma.rn.f32 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c),
        model: a.mul_add(b, c),
    )
}

/// Approximately `2^x`, with subnormal results flushed to zero.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    instruction!(
        ptx: pure!("ex2.approx.ftz.f32 {}, {};", in(reg32) x),
        model: float::flush(x.exp2()),
    )
}

/// Approximately `log2(x)`. Near 1 the error is absolute, about `2^-22`.
#[inline(always)]
pub fn log2(x: f32) -> f32 {
    instruction!(
        ptx: pure!("lg2.approx.ftz.f32 {}, {};", in(reg32) x),
        model: float::flush(x).log2(),
    )
}

/// Approximately `1 / x`, with subnormals flushed to zero.
#[inline(always)]
pub fn reciprocal(x: f32) -> f32 {
    instruction!(
        ptx: pure!("rcp.approx.ftz.f32 {}, {};", in(reg32) x),
        model: float::flush(float::flush(x).recip()),
    )
}

/// Approximately `1 / sqrt(x)`.
#[inline(always)]
pub fn rsqrt(x: f32) -> f32 {
    instruction!(ptx: pure!("rsqrt.approx.f32 {}, {};", in(reg32) x), model: x.sqrt().recip())
}

/// The larger value, or NaN if either is, unlike [`f32::max`].
#[inline(always)]
pub fn max_nan(a: f32, b: f32) -> f32 {
    instruction!(
        ptx: pure!("max.NaN.f32 {}, {}, {};", in(reg32) a, in(reg32) b),
        model: if a.is_nan() || b.is_nan() { f32::NAN } else { a.max(b) },
    )
}

/// The smaller value, or NaN if either is, unlike [`f32::min`].
#[inline(always)]
pub fn min_nan(a: f32, b: f32) -> f32 {
    instruction!(
        ptx: pure!("min.NaN.f32 {}, {}, {};", in(reg32) a, in(reg32) b),
        model: if a.is_nan() || b.is_nan() { f32::NAN } else { a.min(b) },
    )
}

/// Rounds two values to the nearest bf16.
#[inline(always)]
pub fn pack_bf16([first, second]: [f32; 2]) -> u32 {
    instruction!(
        ptx: pure!("cvt.rn.bf16x2.f32 {}, {}, {};", in(reg32) second, in(reg32) first),
        model: bytemuck::cast([first, second].map(half::bf16::from_f32)),
    )
}

/// Widens a pair of bf16.
#[inline(always)]
pub fn unpack_bf16(pair: u32) -> [f32; 2] {
    [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)]
}

/// Rounds to the nearest tf32, with ties away from zero. The low 13 bits may be anything.
#[inline(always)]
pub fn round_tf32(value: f32) -> u32 {
    instruction!(
        ptx: pure!("cvt.rna.tf32.f32 {}, {};", in(reg32) value),
        model: value.to_bits() + if value.is_finite() { 0x1000 } else { 0 },
    )
}

/// A value as it is, which the tensor cores cut to tf32. With `to_bits`, libNVVM keeps a loop's values in both types.
#[inline(always)]
pub fn cut_tf32(value: f32) -> u32 {
    instruction!(ptx: pure!("mov.b32 {}, {};", in(reg32) value), model: value.to_bits())
}

/// Rounds two values to the nearest f16.
#[inline(always)]
pub fn pack_f16([first, second]: [f32; 2]) -> u32 {
    instruction!(
        ptx: pure!("cvt.rn.f16x2.f32 {}, {}, {};", in(reg32) second, in(reg32) first),
        model: bytemuck::cast([first, second].map(half::f16::from_f32)),
    )
}

/// Widens a pair of f16.
#[inline(always)]
pub fn unpack_f16(pair: u32) -> [f32; 2] {
    instruction!(
        ptx: [
            pure!("{{ .reg .b16 a, b; mov.b32 {{a, b}}, {1}; cvt.f32.f16 {0}, a; }}", in(reg32) pair),
            pure!("{{ .reg .b16 a, b; mov.b32 {{a, b}}, {1}; cvt.f32.f16 {0}, b; }}", in(reg32) pair),
        ],
        model: bytemuck::cast::<u32, [half::f16; 2]>(pair).map(f32::from),
    )
}

/// `a * b + c` on pairs of bf16, rounded once.
#[inline(always)]
pub fn fma_bf16x2(a: u32, b: u32, c: u32) -> u32 {
    instruction!(
        ptx: pure!("fma.rn.bf16x2 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c),
        model: float::fma_pairs([a, b, c], warp::bf16_terms, pack_bf16),
    )
}

/// `a * b + c` on pairs of f16, rounded once.
#[inline(always)]
pub fn fma_f16x2(a: u32, b: u32, c: u32) -> u32 {
    instruction!(
        ptx: pure!("fma.rn.f16x2 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c),
        model: float::fma_pairs([a, b, c], warp::f16_terms, pack_f16),
    )
}

/// Rounds four values to the nearest e4m3, saturating, with the first in the low byte.
#[inline(always)]
pub fn pack_e4m3([a, b, c, d]: [f32; 4]) -> u32 {
    let in_software = || u32::from_le_bytes([a, b, c, d].map(e4m3::encode));
    if !target::has(Target::Sm89) {
        // Otherwise `ptxas` starts on many values at once, and runs out of registers.
        let codes = in_software();
        super::sync::prepare(codes);
        return codes;
    }
    instruction!(
        ptx: pure!(
            "{{ .reg .b16 low, high;
                cvt.rn.satfinite.e4m3x2.f32 low, {2}, {1};
                cvt.rn.satfinite.e4m3x2.f32 high, {4}, {3};
                mov.b32 {0}, {{low, high}}; }}",
            in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
        ),
        model: in_software(),
    )
}

/// The largest integer that is at most `x`.
#[inline(always)]
pub fn floor(x: f32) -> f32 {
    instruction!(ptx: pure!("cvt.rmi.f32.f32 {}, {};", in(reg32) x), model: x.floor())
}

/// Picks four of the eight bytes of `low` and `high`: a hex digit of `selector` for each, the lowest
/// first. A digit of 8 more gives that byte's sign, in every bit.
#[inline(always)]
pub fn pick_bytes(low: u32, high: u32, selector: u32) -> u32 {
    instruction!(
        ptx: pure!("prmt.b32 {}, {}, {}, {};", in(reg32) low, in(reg32) high, in(reg32) selector),
        model: {
            let bytes: [u8; 8] = bytemuck::cast([low, high]);
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
                let byte = bytes[(selector >> shift & 7) as usize];
                if selector >> shift & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            }))
        },
    )
}

/// Widens the two e4m3 in the low half of `codes` to a pair of f16.
#[inline(always)]
pub fn e4m3_to_f16(codes: u32) -> u32 {
    let in_software = || pack_f16([codes as u8, (codes >> 8) as u8].map(e4m3::decode));
    if !target::has(Target::Sm89) {
        return in_software();
    }
    instruction!(
        ptx: pure!("cvt.rn.f16x2.e4m3x2 {}, {};", in(reg16) codes as u16),
        model: in_software(),
    )
}

/// `value & mask | bits`. Given two constants, the compiler would take two instructions.
#[inline(always)]
pub fn mask_into(value: u32, mask: u32, bits: u32) -> u32 {
    instruction!(
        ptx: pure!("lop3.b32 {}, {}, {}, {}, 0xea;", in(reg32) value, in(reg32) mask, in(reg32) bits),
        model: value & mask | bits,
    )
}
