//! FP8 calls described on the host, to run on a device and to check.

mod file;
mod linear;
mod quantize;

use anyhow::{Result, ensure};
pub use file::{check_linear_file, check_quantize_file};
pub use linear::{LinearCase, LinearOnDevice, forced_kernel, kernel_variants};
pub use quantize::{Producer, QuantizeCase, QuantizeOnDevice};

use super::HostTensor;
use super::accuracy::{Bound, Comparison, Measured};
use crate::fp8::{Quantized, QuantizedTensor, Scaling};
use crate::{DType, Stream};

/// Codes and scales on the host. The scales are row-major, whatever their layout on the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostQuantized {
    pub codes: HostTensor,
    pub scales: HostTensor,
}

fn is_same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

/// Checks that two tensors have the same bits, taking all NaNs as equal.
pub fn verify_exact(name: &str, result: &HostTensor, expected: &HostTensor) -> Result<()> {
    ensure!(
        result.len() == expected.len(),
        "{name} is {:?}, not {:?}",
        result.shape,
        expected.shape
    );
    if result.bytes != expected.bytes {
        for index in 0..result.len() {
            let (result, expected) = (result.get(index), expected.get(index));
            ensure!(
                is_same(result, expected),
                "element {index} of {name} is {result:e}, not {expected:e}"
            );
        }
    }
    Ok(())
}

impl HostQuantized {
    pub fn download(stream: &Stream, view: Quantized<'_>) -> crate::Result<Self> {
        let (codes, scales) = (HostTensor::download(stream, view.codes)?, view.scales);
        let &[rows, groups] = scales.shape() else {
            return Ok(Self { codes, scales: HostTensor::download(stream, scales)? });
        };
        // Column by column, since a column-major matrix would go one element at a time.
        let scales = match scales.strides()[0] == 1 && groups > 1 {
            true => {
                let column = |group| scales.select(1, group)?.to_vec::<f32>(stream);
                let columns = (0..groups).map(column).collect::<crate::Result<Vec<_>>>()?;
                HostTensor::from_fn(DType::F32, &[rows, groups], |i| {
                    columns[i % groups][i / groups]
                })
            }
            false => HostTensor::download(stream, scales)?,
        };
        Ok(Self { codes, scales })
    }

    pub fn upload(&self, stream: &Stream) -> crate::Result<QuantizedTensor> {
        Ok(QuantizedTensor {
            codes: self.codes.upload(stream)?,
            scales: self.scales.upload(stream)?,
        })
    }

    /// The values of one row of activations.
    pub fn row(&self, scaling: Scaling, row: usize) -> impl Iterator<Item = f64> {
        let columns = self.codes.shape[1];
        (0..columns).map(move |column| {
            let scale = match scaling {
                Scaling::PerGroup(size) => row * columns.div_ceil(size) + column / size,
                Scaling::PerToken => row,
                _ => 0,
            };
            f64::from(self.codes.get(row * columns + column)) * f64::from(self.scales.get(scale))
        })
    }

    pub fn verify_exact(&self, expected: &Self) -> Result<()> {
        verify_exact("the scales", &self.scales, &expected.scales)?;
        verify_exact("the codes", &self.codes, &expected.codes)
    }

    /// Holds a fused producer to its tolerance: scales within one ulp of `dtype`, under 1% of the
    /// codes different and those by one, and no row's values off by more than 1e-2.
    pub fn verify_close(
        &self,
        expected: &Self,
        scaling: Scaling,
        rows: usize,
        dtype: DType,
    ) -> Result<Measured> {
        let shapes = |all: &Self| (all.codes.shape.clone(), all.scales.len());
        ensure!(
            shapes(self) == shapes(expected),
            "the sizes are {:?}, not {:?}",
            shapes(self),
            shapes(expected)
        );
        let ulp = match dtype {
            DType::BF16 => 2f32.powi(-7),
            DType::F16 => 2f32.powi(-10),
            // An f32 norm's sum may be taken in any order. This is vLLM's tolerance for it.
            _ => 1e-5,
        };
        for (scale, expected) in self.scales.to_f32().into_iter().zip(expected.scales.to_f32()) {
            let is_close = (scale - expected).abs() <= ulp * expected;
            ensure!(is_close || is_same(scale, expected), "a scale is {scale:e}, not {expected:e}");
        }

        let rank = |code: u8| match code & 0x7f {
            0x7f => i32::from(i16::MAX),
            magnitude => i32::from(magnitude) * if code < 0x80 { 1 } else { -1 },
        };
        let pairs = self.codes.bytes.iter().zip(&expected.codes.bytes);
        let steps: Vec<_> =
            pairs.map(|(&a, &b)| (rank(a) - rank(b)).abs()).filter(|&step| step > 0).collect();
        ensure!(steps.iter().all(|&step| step == 1), "a code is off by more than one");
        ensure!(
            steps.is_empty() || 100 * steps.len() < self.codes.len(),
            "{} of {} codes differ",
            steps.len(),
            self.codes.len()
        );

        let mut values = Comparison::default();
        for row in 0..rows {
            let pairs = self.row(scaling, row).zip(expected.row(scaling, row));
            values.add(&[("row", row)], pairs.map(|(a, b)| (a as f32, b as f32)));
        }
        values.check("values", Bound { whole: 1e-2, slice: 1e-2 }, None)
    }
}
