//! Arithmetic that the standard library lacks.

use half::bf16;

/// What `.ftz` does.
pub fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

pub fn fma_bf16x2(a: u32, b: u32, c: u32) -> u32 {
    let [a, b, c] = [a, b, c].map(|pair| bytemuck::cast::<u32, [bf16; 2]>(pair).map(f64::from));
    bytemuck::cast([0, 1].map(|i| {
        // Rounding to odd on the way keeps the second rounding from compounding the first.
        let exact = a[i] * b[i] + c[i];
        let near = exact as f32;
        let toward_zero = near.to_bits() - u32::from(f64::from(near).abs() > exact.abs());
        bf16::from_f32(f32::from_bits(toward_zero | u32::from(f64::from(near) != exact)))
    }))
}
