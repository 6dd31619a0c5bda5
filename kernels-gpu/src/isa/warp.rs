//! Instructions that all 32 lanes of a warp run together.

use super::target::{self, Target};

/// Waits for the whole warp, and orders its memory accesses.
#[inline(always)]
pub fn sync() {
    instruction!(ptx: effect!("bar.warp.sync -1;"), model: warp::converge("bar.warp.sync"))
}

/// The `value` of lane `source`, which is taken modulo 32.
#[inline(always)]
pub fn shuffle(value: u32, source: u32) -> u32 {
    instruction!(
        ptx: value!(reg32, "shfl.sync.idx.b32 {}, {}, {}, 31, -1;", in(reg32) value, in(reg32) source),
        model: warp::gather("shfl", value)[source as usize % 32],
    )
}

/// As [`shuffle`], for a float.
#[inline(always)]
pub fn shuffle_f32(value: f32, source: u32) -> f32 {
    f32::from_bits(shuffle(value.to_bits(), source))
}

/// Returns a `value` that all lanes share, in a way that tells `ptxas` so.
#[inline(always)]
pub fn uniform(value: u32) -> u32 {
    shuffle(value, 0)
}

/// Returns a `value` that all lanes share, in a way that hides it from both compilers. They then
/// neither unroll a loop that it bounds, nor keep in registers what is worked out from it.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    shuffle(value, 0)
}

/// The largest `value` in the warp.
#[inline(always)]
pub fn max(value: u32) -> u32 {
    instruction!(
        ptx: value!(reg32, "redux.sync.max.u32 {}, {}, -1;", in(reg32) value),
        model: warp::gather("redux", value).into_iter().fold(0, u32::max),
    )
}

/// Whether a condition holds in any lane.
#[inline(always)]
pub fn any(condition: bool) -> bool {
    let holds: u32 = instruction!(
        ptx: value!(
            reg32,
            "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.any.pred p, p, -1; selp.u32 {0}, 1, 0, p; }}",
            in(reg32) u32::from(condition)
        ),
        model: warp::gather("vote", condition.into()).into_iter().fold(0, u32::max),
    );
    holds != 0
}

/// True in exactly one lane. `ptxas` knows that, and issues TMA under it without a loop.
#[inline(always)]
pub fn elect() -> bool {
    if !target::has(Target::Sm90) {
        return super::thread::lane() == 0;
    }
    let elected: u32 = instruction!(
        ptx: value!(reg32, "{{ .reg .pred p; elect.sync _|p, -1; selp.u32 {}, 1, 0, p; }}"),
        model: warp::elect(),
    );
    elected != 0
}

macro_rules! load_matrices {
    ($(#[$doc:meta])* $name:ident, $modifier:literal, $transposed:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(row_address: u32) -> [u32; 4] {
            instruction!(
                ptx: {
                    let (a, b, c, d);
                    effect!(
                        concat!(
                            "ldmatrix.sync.aligned.m8n8.x4", $modifier,
                            ".shared.b16 {{{}, {}, {}, {}}}, [{}];"
                        ),
                        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) row_address
                    );
                    [a, b, c, d]
                },
                model: warp::load_matrices(row_address, $transposed),
            )
        }
    };
}

load_matrices! {
    /// Loads four 8 x 8 matrices of 16-bit values. Lanes `8i..8i + 8` give the shared addresses of
    /// matrix `i`'s rows.
    load_matrices, "", false
}

load_matrices! {
    /// As [`load_matrices`], with each transposed.
    load_matrices_transposed, ".trans", true
}

/// The inverse of [`load_matrices`]. Hopper only.
#[inline(always)]
pub fn store_matrices(row_address: u32, matrices: [u32; 4]) {
    instruction!(
        ptx: effect!(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
            in(reg32) row_address, in(reg32) matrices[0], in(reg32) matrices[1],
            in(reg32) matrices[2], in(reg32) matrices[3]
        ),
        model: warp::store_matrices(row_address, matrices),
    )
}

/// Transposes an 8 x 8 matrix of 16-bit values, of which a lane has row `lane / 4` from column `2 * (lane % 4)`.
#[inline(always)]
pub fn transpose(pair: u32) -> u32 {
    instruction!(
        ptx: value!(reg32, "movmatrix.sync.aligned.m8n8.trans.b16 {}, {};", in(reg32) pair),
        model: warp::transpose(pair),
    )
}

macro_rules! products {
    ($($(#[$doc:meta])* $name:ident, $shape:literal, $element:literal, $model:ident;)+) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(sums: [f32; 4], a: [u32; 4], b: [u32; 2]) -> [f32; 4] {
            instruction!(
                ptx: {
                    let mut d = sums;
                    effect!(
                        concat!("mma.sync.aligned.", $shape, ".row.col.f32.", $element, ".", $element, ".f32
                    {{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"),
                        inout(reg32) d[0], inout(reg32) d[1], inout(reg32) d[2], inout(reg32) d[3],
                        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                        in(reg32) b[0], in(reg32) b[1]
                    );
                    d
                },
                model: warp::mma(sums, a, b, warp::$model),
            )
        }
    )+};
}

products! {
    /// `sums + a · b` for a 16 x 16 and a 16 x 8 matrix of bf16, laid out as one warp's share of a
    /// [fragment](crate::tile::fragment). Register `j` of `b` is column `lane / 4`, from row
    /// `8 * j + 2 * (lane % 4)`.
    mma_m16n8k16, "m16n8k16", "bf16", bf16_terms;
    /// The same in f16.
    mma_m16n8k16_f16, "m16n8k16", "f16", f16_terms;
    /// The same with one f32 in each register, of which only the upper 19 bits count.
    mma_m16n8k8_tf32, "m16n8k8", "tf32", tf32_terms;
    /// The same with four e4m3 in each register, and sums that are less exact than f32's. From Ada on.
    mma_m16n8k32_e4m3, "m16n8k32", "e4m3", e4m3_terms;
}
