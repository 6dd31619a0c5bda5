//! Case files: one op's inputs and what some other implementation made of them, as safetensors.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;

use super::accuracy::{Bound, Comparison, Measured};
use super::states::Stored;
use super::{HostTensor, conv, delta, fp8, gated_norm, layer_files, ssd};
use crate::runtime::tensor::stored::dtype_of;
use crate::{DType, Stream};

type Checker = fn(&Stream, &CaseFile) -> Result<Vec<Measured>>;

const OPS: &[(&str, Checker)] = &[
    ("ssd_prefill", ssd::check_prefill_file),
    ("decode", ssd::check_decode_file),
    ("replay_decode", ssd::check_replay_decode_file),
    ("replay_ring", ssd::check_replay_ring_file),
    ("recover_align", ssd::check_align_file),
    ("delta_prefill", delta::check_prefill_file),
    ("delta_decode", delta::check_decode_file),
    ("delta_verify", delta::check_verify_file),
    ("delta_replay_decode", delta::check_replay_file),
    ("delta_replay_ring", delta::check_replay_file),
    ("delta_recover", delta::check_recover_file),
    ("delta_gated_norm", gated_norm::check_delta_file),
    ("conv_prefill", conv::check_file),
    ("conv_update", conv::check_file),
    ("gated_norm", gated_norm::check_file),
    ("mixer", layer_files::check_mixer_file),
    ("delta_mixer", layer_files::check_delta_mixer_file),
    ("checkpoint", layer_files::check_checkpoint_file),
    ("quant", fp8::check_quantize_file),
    ("rmsnorm", fp8::check_quantize_file),
    ("silu_mul", fp8::check_quantize_file),
    ("linear", fp8::check_linear_file),
];

/// Runs one file, and gives the errors if all are within their bounds.
pub fn check(stream: &Stream, path: &Path) -> Result<Vec<Measured>> {
    let file = CaseFile::read(path)?;
    let op = file.text("op")?;
    let Some((_, checker)) = OPS.iter().find(|(name, _)| *name == op) else {
        let known: Vec<_> = OPS.iter().map(|(name, _)| *name).collect();
        bail!("unknown op `{op}`; the known ones are {}", known.join(", "));
    };
    checker(stream, &file)
}

pub struct CaseFile {
    pub path: PathBuf,
    metadata: HashMap<String, String>,
    tensors: HashMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl CaseFile {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).context("could not read the file")?;
        let not_safetensors = |error| anyhow!("not a whole safetensors file: {error}");
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(not_safetensors)?;
        let tensors = SafeTensors::deserialize(&bytes).map_err(not_safetensors)?;
        let own = |(name, view): (&str, safetensors::tensor::TensorView<'_>)| {
            (name.to_owned(), (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
        };
        let metadata = header.metadata().clone().unwrap_or_default();
        Ok(Self { path: path.into(), metadata, tensors: tensors.iter().map(own).collect() })
    }

    /// A metadata entry that is plain text.
    pub fn text(&self, key: &str) -> Result<&str> {
        Ok(self.metadata.get(key).with_context(|| format!("the metadata has no `{key}`"))?)
    }

    /// A metadata entry that is JSON, if it is there.
    pub fn json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.metadata.get(key).map(|text| serde_json::from_str(text));
        parsed.transpose().with_context(|| format!("could not read the metadata's `{key}`"))
    }

    /// How far the file's own `tensor` is from the truth: 0 if the file does not say.
    pub fn peer_error(&self, tensor: &str) -> Result<f64> {
        let errors: Option<HashMap<String, f64>> = self.json("rel_err_vs_f64")?;
        Ok(errors.and_then(|errors| errors.get(tensor).copied()).unwrap_or(0.0))
    }

    pub fn optional(&self, name: &str) -> Result<Option<HostTensor>> {
        let Some((dtype, shape, bytes)) = self.tensors.get(name).cloned() else {
            return Ok(None);
        };
        let dtype = dtype_of(dtype)
            .with_context(|| format!("`{name}` has the unsupported type {dtype}"))?;
        Ok(Some(HostTensor { dtype, shape, bytes }))
    }

    pub fn tensor(&self, name: &str) -> Result<HostTensor> {
        self.optional(name)?.with_context(|| format!("the tensor `{name}` is missing"))
    }

    /// A tensor that must have `rank` axes.
    pub fn of_rank(&self, name: &str, rank: usize) -> Result<HostTensor> {
        let tensor = self.tensor(name)?;
        ensure!(
            tensor.shape.len() == rank,
            "`{name}` must have {rank} axes, not {:?}",
            tensor.shape
        );
        Ok(tensor)
    }

    /// A tensor that must have `shape`.
    pub fn of_shape(&self, name: &str, shape: &[usize]) -> Result<HostTensor> {
        let tensor = self.tensor(name)?;
        ensure!(
            tensor.shape == shape,
            "`{name}` must have the shape {shape:?}, not {:?}",
            tensor.shape
        );
        Ok(tensor)
    }

    /// The pool of `shape`, four axes, when it goes `in` or comes `out`.
    pub fn pool(&self, when: &str, shape: &[usize]) -> Result<Stored> {
        let states = self.of_shape(&format!("state_{when}"), shape)?;
        let scales = (states.dtype.size_bytes() == 1)
            .then(|| self.of_shape(&format!("state_scale_{when}"), &shape[..3]));
        Ok(Stored { states, scales: scales.transpose()?.map(|scales| scales.cast(DType::F32)) })
    }

    /// Holds a pool to the one that the file expects.
    pub fn check_states(&self, pool: &Stored, expected: &Stored, bound: Bound) -> Result<Measured> {
        // An 8-bit state's recorded error is mostly its rounding, which both sides share.
        let peer_error = self.peer_error("state")? * if pool.scales.is_some() { 0.5 } else { 1.0 };
        let comparison = Comparison::by_head("slot", &pool.values(), &expected.values());
        comparison.check("state", bound.against_peer(peer_error), None)
    }

    /// Flags of any type as bytes, if they are there.
    pub fn flags(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self
            .optional(name)?
            .map(|flags| flags.to_f32().into_iter().map(|flag| u8::from(flag != 0.0)).collect()))
    }

    /// A vector of i32, u32 or i64.
    pub fn indices(&self, name: &str) -> Result<Vec<i32>> {
        let tensor = self.of_rank(name, 1)?;
        match tensor.dtype {
            DType::I32 => Ok(tensor.to_vec()),
            DType::I64 => (tensor.to_vec::<i64>().into_iter().map(i32::try_from))
                .collect::<Result<_, _>>()
                .with_context(|| format!("`{name}` has a value that is out of range")),
            other => bail!("`{name}` must be i32, u32 or i64, not {other}"),
        }
    }
}
