//! Calls of the linear layer for weights that are not quantised, and their reference.

use anyhow::Result;
use rayon::prelude::*;

use super::accuracy::{Bound, Comparison, Measured};
use super::plans::Choice;
use super::{HostTensor, Random};
use crate::dense::DenseLinear;
use crate::{DType, Stream, Tensor};

pub struct DenseCase {
    pub x: HostTensor,
    pub weight: HostTensor,
    pub bias: Option<HostTensor>,
}

pub struct DenseOnDevice {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    /// It starts poisoned.
    pub out: Tensor,
}

impl DenseCase {
    /// Standard normal values. Calls that differ only in `m` share their first rows.
    pub fn random(dtype: DType, [m, n, k]: [usize; 3], has_bias: bool) -> Self {
        let mut random = Random::new(0);
        Self {
            weight: random.normal(dtype, &[n, k], 0.0, 1.0),
            bias: has_bias.then(|| random.normal(DType::F32, &[n], 0.0, 4.0)),
            x: random.normal(dtype, &[m, k], 0.0, 1.0),
        }
    }

    pub fn upload(&self, stream: &Stream) -> crate::Result<DenseOnDevice> {
        let out = HostTensor::poisoned(self.x.dtype, &[self.x.shape[0], self.weight.shape[0]]);
        Ok(DenseOnDevice {
            x: self.x.upload(stream)?,
            weight: self.weight.upload(stream)?,
            bias: self.bias.as_ref().map(|bias| bias.upload(stream)).transpose()?,
            out: out.upload(stream)?,
        })
    }

    /// Holds every `step`-th row, counting from the last, to the f64 product.
    pub fn verify(&self, out: &HostTensor, step: usize) -> Result<Measured> {
        let ([m, k], n) = ([0, 1].map(|axis| self.x.shape[axis]), self.weight.shape[0]);
        let (weight, mut comparison) = (self.weight.to_f32(), Comparison::default());
        for row in (0..m).rev().step_by(step) {
            let x: Vec<f64> = self.x.values(row * k..(row + 1) * k).map(f64::from).collect();
            let output = |(feature, weights): (usize, &[f32])| {
                let sum: f64 = x.iter().zip(weights).map(|(x, &w)| x * f64::from(w)).sum();
                sum as f32 + self.bias.as_ref().map_or(0.0, |bias| bias.get(feature))
            };
            let expected: Vec<f32> = weight.par_chunks(k).enumerate().map(output).collect();
            comparison.add(&[("row", row)], out.values(row * n..(row + 1) * n).zip(expected));
        }
        comparison.check("out", Bound::SSM, None)
    }
}

impl DenseOnDevice {
    /// The call, on the `forced` kernel if there is one.
    pub fn op(&mut self, forced: Option<Choice>) -> DenseLinear<'_> {
        let mut op = DenseLinear::new(self.x.view(), self.weight.view(), self.out.view_mut());
        op.forced = forced;
        if let Some(bias) = &self.bias { op.bias(bias.view()) } else { op }
    }
}
