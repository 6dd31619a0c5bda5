//! Calls of the gated norm, their reference, and case files whose op is `gated_norm` or `delta_gated_norm`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::accuracy::{Bound, Comparison, Measured};
use super::case_file::CaseFile;
use super::{HostTensor, Random};
use crate::norm::{Gate, GatedNorm};
use crate::{DType, Plan, Stream, Tensor};

#[derive(Clone, Debug)]
pub struct NormCase {
    pub x: HostTensor,
    pub z: HostTensor,
    pub weight: HostTensor,
    pub epsilon: f32,
    pub group_size: usize,
    /// With this, the weight is as long as a group.
    pub gate_last: Option<Gate>,
}

pub struct NormOnDevice {
    inputs: [Tensor; 3],
    epsilon: f32,
    group_size: usize,
    gate_last: Option<Gate>,
    pub out: Tensor,
}

impl NormCase {
    pub fn random(dtype: DType, shape: [usize; 2], group_size: usize, seed: u64) -> Self {
        let mut random = Random::new(seed);
        let [x, z] = [(); 2].map(|()| random.normal(dtype, &shape, 0.0, 1.0));
        Self {
            x,
            z,
            weight: random.normal(dtype, &shape[1..], 0.0, 1.0),
            epsilon: 1e-5,
            group_size,
            gate_last: None,
        }
    }

    pub fn upload(&self, stream: &Stream) -> crate::Result<NormOnDevice> {
        let inputs = [self.x.upload(stream)?, self.z.upload(stream)?, self.weight.upload(stream)?];
        let out = HostTensor::poisoned(self.x.dtype, &self.x.shape).upload(stream)?;
        Ok(NormOnDevice {
            inputs,
            epsilon: self.epsilon,
            group_size: self.group_size,
            gate_last: self.gate_last,
            out,
        })
    }

    /// What multiplies an element before the norm, and after it.
    fn gates(&self, index: usize) -> [f64; 2] {
        let z = f64::from(self.z.get(index));
        let sigmoid = 1.0 / (1.0 + (-z).exp());
        match self.gate_last {
            None => [z * sigmoid, 1.0],
            Some(Gate::Silu) => [1.0, z * sigmoid],
            Some(Gate::Sigmoid) => [1.0, sigmoid],
        }
    }

    /// Holds every `stride`-th row to the definition in f64.
    pub fn verify(&self, out: &HostTensor, stride: usize) -> Result<Measured> {
        let (columns, mut comparison) = (self.x.shape[1], Comparison::default());
        for row in (0..self.x.shape[0]).rev().step_by(stride) {
            for start in (row * columns..(row + 1) * columns).step_by(self.group_size) {
                let run = start..start + self.group_size;
                let gated: Vec<_> =
                    run.clone().map(|i| f64::from(self.x.get(i)) * self.gates(i)[0]).collect();
                let rms = (gated.iter().map(|h| h * h).sum::<f64>() / gated.len() as f64
                    + f64::from(self.epsilon))
                .sqrt();
                let expected = run.clone().zip(gated).map(|(i, h)| {
                    (h / rms * f64::from(self.weight.get(i % self.weight.len())) * self.gates(i)[1])
                        as f32
                });
                comparison.add(&[("row", row)], out.values(run).zip(expected));
            }
        }
        comparison.check("out", Bound::SSM, None)
    }
}

impl NormOnDevice {
    pub fn op(&self) -> GatedNorm<'_> {
        let [x, z, weight] = self.inputs.each_ref().map(Tensor::view);
        let norm = GatedNorm::new(x, z, weight, self.epsilon).group_size(self.group_size);
        self.gate_last.into_iter().fold(norm, GatedNorm::gate_last)
    }

    pub fn plan<'a>(&'a mut self, stream: &'a Stream) -> crate::Result<Plan<'a>> {
        self.op().plan(crate::ViewMut::new(self.out.view()), stream)
    }
}

#[derive(Deserialize)]
struct Params {
    eps: f32,
    group_size: Option<usize>,
    #[serde(default)]
    norm_before_gate: bool,
}

pub fn check_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let (params, x): (Params, _) =
        (file.json("params")?.context("the metadata has no `params`")?, file.of_rank("x", 2)?);
    ensure!(!params.norm_before_gate, "`norm_before_gate` is not supported");
    let expected = file.of_shape("out", &x.shape)?;
    let case = NormCase {
        z: file.tensor("z")?,
        weight: file.tensor("weight")?,
        epsilon: params.eps,
        group_size: params.group_size.unwrap_or(x.shape[1]),
        gate_last: None,
        x,
    };
    compare(stream, file, &case, &expected)
}

#[derive(Deserialize)]
struct DeltaParams {
    eps: f32,
    activation: String,
}

pub fn check_delta_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let params: DeltaParams = file.json("params")?.context("the metadata has no `params`")?;
    let shape = file.of_rank("x", 3)?.shape;
    let [x, z, expected] = ["x", "z", "out"].map(|name| {
        file.of_shape(name, &shape)
            .map(|tensor| HostTensor { shape: vec![shape[0], shape[1] * shape[2]], ..tensor })
    });
    let gate = match params.activation.as_str() {
        "silu" | "swish" => Gate::Silu,
        "sigmoid" => Gate::Sigmoid,
        other => bail!("the activation must be silu or sigmoid, not {other}"),
    };
    let (weight, epsilon) = (file.tensor("weight")?, params.eps);
    let case =
        NormCase { x: x?, z: z?, weight, epsilon, group_size: shape[2], gate_last: Some(gate) };
    compare(stream, file, &case, &expected?)
}

fn compare(
    stream: &Stream,
    file: &CaseFile,
    case: &NormCase,
    expected: &HostTensor,
) -> Result<Vec<Measured>> {
    let mut call = case.upload(stream)?;
    call.plan(stream)?.launch()?;
    let comparison = Comparison::by_row(&HostTensor::download(stream, call.out.view())?, expected);
    Ok(vec![comparison.check("out", Bound::SSM.against_peer(file.peer_error("out")?), None)?])
}
