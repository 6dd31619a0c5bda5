//! Instructions that all 32 lanes of a warp run together.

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

/// Returns a `value` that all lanes share, in a way that tells `ptxas` so.
#[inline(always)]
pub fn uniform(value: u32) -> u32 {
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

/// True in exactly one lane. `ptxas` knows that, and issues TMA under it without a loop.
/// Hopper only.
#[inline(always)]
pub fn elect() -> bool {
    let elected: u32 = instruction!(
        ptx: value!(reg32, "{{ .reg .pred p; elect.sync _|p, -1; selp.u32 {}, 1, 0, p; }}"),
        model: warp::elect(),
    );
    elected != 0
}

/// Loads four 8 x 8 matrices of 16-bit values, each transposed. Lanes `8i..8i + 8` give the shared
/// addresses of matrix `i`'s rows.
#[inline(always)]
pub fn load_matrices_transposed(row_address: u32) -> [u32; 4] {
    instruction!(
        ptx: {
            let (a, b, c, d);
            effect!(
                "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{}, {}, {}, {}}}, [{}];",
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) row_address
            );
            [a, b, c, d]
        },
        model: warp::load_matrices_transposed(row_address),
    )
}

macro_rules! store_matrices {
    ($(#[$doc:meta])* $name:ident, $modifier:literal, $transposed:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(row_address: u32, matrices: [u32; 4]) {
            instruction!(
                ptx: effect!(
                    concat!(
                        "stmatrix.sync.aligned.m8n8.x4", $modifier,
                        ".shared.b16 [{}], {{{}, {}, {}, {}}};"
                    ),
                    in(reg32) row_address, in(reg32) matrices[0], in(reg32) matrices[1],
                    in(reg32) matrices[2], in(reg32) matrices[3]
                ),
                model: warp::store_matrices(row_address, matrices, $transposed),
            )
        }
    };
}

store_matrices! {
    /// Stores four 8 x 8 matrices, addressed as in [`load_matrices_transposed`]. Hopper only.
    store_matrices, "", false
}
store_matrices! {
    /// The inverse of [`load_matrices_transposed`]. Hopper only.
    store_matrices_transposed, ".trans", true
}
