//! Quantisation on the CPU, written straight from the definition. It shares no code with the kernels.

use super::{QuantFp8, Scaling};
use crate::F8E4M3;
use crate::runtime::error::require;
use crate::runtime::plan::FLOATS;
use crate::{Element, Result};

const MAX: f32 = 448.0;
const FLOOR: f32 = 1.0 / (MAX * 512.0);

/// [`Quantize`](crate::fp8::Quantize) on the CPU: the same settings, errors and bits.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CpuQuantize<'a, T> {
    quant: QuantFp8,
    x: &'a [T],
    shape: [usize; 2],
    row_stride: usize,
    scale: Option<f32>,
    scale_ub: Option<f32>,
}

/// What [`CpuQuantize`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuQuantized {
    /// Dense rows, with any padding.
    pub codes: Vec<F8E4M3>,
    /// In the layout that was asked for. Its gaps are 0.
    pub scales: Vec<f32>,
    /// How far apart the scales of neighbouring rows are, and those of neighbouring groups.
    pub scale_strides: [usize; 2],
}

impl<'a, T: Element + Into<f32>> CpuQuantize<'a, T> {
    /// Quantises `x`, which is `[rows, columns]` of any float type.
    pub fn new(quant: QuantFp8, x: &'a [T], shape: [usize; 2]) -> Self {
        Self { quant, x, shape, row_stride: shape[1], scale: None, scale_ub: None }
    }

    /// The distance between the rows of `x`, if they are not packed.
    pub fn row_stride(self, row_stride: usize) -> Self {
        Self { row_stride, ..self }
    }

    /// As [`Quantize::scale`](crate::fp8::Quantize::scale).
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// As [`Quantize::scale_ub`](crate::fp8::Quantize::scale_ub).
    pub fn scale_ub(self, bound: f32) -> Self {
        Self { scale_ub: Some(bound), ..self }
    }

    /// Checks the call and runs it.
    pub fn run(self) -> Result<CpuQuantized> {
        let (quant, [rows, columns]) = (self.quant, self.shape);
        quant.check_call(self.scale.is_some(), self.scale_ub.is_some(), false)?;
        require!(FLOATS.contains(&T::DTYPE), "x", T::DTYPE, "have one of the types {FLOATS:?}");
        let needed = rows
            .checked_sub(1)
            .map_or(0, |last| last.saturating_mul(self.row_stride).saturating_add(columns));
        require!(self.x.len() >= needed, "x", self.x.len(), "have at least {needed} elements");
        let (layout, scales_len) = quant.scales(rows, columns)?;
        let mut out = CpuQuantized {
            codes: Vec::with_capacity(quant.padded_rows(rows) * columns),
            scales: vec![0.0; scales_len],
            scale_strides: layout.strides().try_into().unwrap_or([0; 2]),
        };

        let rows_of_x = (0..rows).map(|row| &self.x[row * self.row_stride..][..columns]);
        match quant.scaling {
            Scaling::Static | Scaling::PerTensor => {
                let all = rows_of_x.flatten();
                let scale = self.scale.unwrap_or_else(|| self.dynamic_scale(all.clone()));
                out.scales[0] = scale;
                out.codes.extend(all.map(|&x| F8E4M3::from_f32(x.into() * (1.0 / scale))));
            }
            Scaling::PerToken => {
                for (row, values) in rows_of_x.enumerate() {
                    let scale = self.dynamic_scale(values.iter());
                    out.scales[row] = scale;
                    out.codes
                        .extend(values.iter().map(|&x| F8E4M3::from_f32(x.into() * (1.0 / scale))));
                }
            }
            Scaling::PerGroup(size) => {
                for (row, values) in rows_of_x.enumerate() {
                    for (group, values) in values.chunks(size).enumerate() {
                        let scale = self.dynamic_scale(values.iter());
                        out.scales[row * out.scale_strides[0] + group * out.scale_strides[1]] =
                            scale;
                        out.codes
                            .extend(values.iter().map(|&x| F8E4M3::from_f32(x.into() / scale)));
                    }
                }
            }
        }
        out.codes.resize(quant.padded_rows(rows) * columns, F8E4M3::from_bits(0));
        Ok(out)
    }

    fn dynamic_scale(&self, values: impl Iterator<Item = &'a T>) -> f32 {
        // In the total order a positive NaN is above everything, so it wins as it must.
        let amax = values.map(|&x| x.into().abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        let bound = self.scale_ub.unwrap_or(f32::INFINITY);
        if amax.is_nan() || bound.is_nan() {
            return f32::NAN;
        }
        let scale = (amax.min(bound) / MAX).max(FLOOR);
        // In f64 the logarithm of an f32 just above a power of two is still above the integer.
        if self.quant.ue8m0 { f64::from(scale).log2().ceil().exp2() as f32 } else { scale }
    }
}
