//! Arithmetic that the standard library lacks.

/// What `.ftz` does.
pub fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

pub fn fma_pairs(
    operands: [u32; 3],
    unpack: fn(u32) -> [f32; 2],
    pack: fn([f32; 2]) -> u32,
) -> u32 {
    let [a, b, c] = operands.map(|pair| unpack(pair).map(f64::from));
    pack([0, 1].map(|i| {
        // Rounding to odd on the way keeps the second rounding from compounding the first.
        let exact = a[i] * b[i] + c[i];
        let near = exact as f32;
        let toward_zero = near.to_bits() - u32::from(f64::from(near).abs() > exact.abs());
        f32::from_bits(toward_zero | u32::from(f64::from(near) != exact))
    }))
}
