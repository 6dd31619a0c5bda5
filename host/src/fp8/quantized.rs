//! Codes together with their scales.

use crate::{Tensor, View, ViewMut};

/// Codes and scales, to read.
#[derive(Clone, Copy, Debug)]
pub struct Quantized<'a> {
    /// `[rows, columns]` of e4m3.
    pub codes: View<'a>,
    /// f32, with any strides, in the shape that the scaling has.
    pub scales: View<'a>,
}

/// Codes and scales, to write.
#[derive(Debug)]
pub struct QuantizedMut<'a> {
    /// `[rows, columns]` of e4m3.
    pub codes: ViewMut<'a>,
    /// f32, with any strides, in the shape that the scaling has.
    pub scales: ViewMut<'a>,
}

/// Codes and scales that own their memory.
#[derive(Debug)]
pub struct QuantizedTensor {
    /// `[rows, columns]` of e4m3.
    pub codes: Tensor,
    /// f32, in the shape that the scaling has.
    pub scales: Tensor,
}

impl QuantizedTensor {
    /// Both, to read.
    pub fn view(&self) -> Quantized<'_> {
        Quantized { codes: self.codes.view(), scales: self.scales.view() }
    }

    /// Both, to write.
    pub fn view_mut(&mut self) -> QuantizedMut<'_> {
        QuantizedMut { codes: self.codes.view_mut(), scales: self.scales.view_mut() }
    }
}
