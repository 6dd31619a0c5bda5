//! Weights from safetensors files, laid out as Hugging Face saves them.

mod cut;
mod delta;
mod families;
mod json;
mod linear;
mod mixer;
mod projection;
mod quantization;
mod shard;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use cut::Cut;
pub use families::Conventions;
use half::{bf16, f16};
pub(crate) use json::Json;
pub use mixer::LoadOptions;
use quantization::Quantization;
use safetensors::Dtype;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shard::{Shard, Stored};
#[cfg(feature = "cli")]
pub(crate) use {delta::Keys as DeltaKeys, families::Architecture};

use crate::{DType, Error, Result, Stream, Tensor};

const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// An open checkpoint. Its files are mapped, and must not be changed while it is open.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    shards: Vec<Shard>,
    /// The shard that each tensor is in, or that the index says it is in.
    homes: BTreeMap<String, usize>,
    /// The names of the tensors called `A_log`, of which each mixer has one.
    rates: Vec<String>,
    config: Option<Json>,
    /// Tensors can be read even if this is refused.
    quantization: Result<Quantization>,
}

impl Checkpoint {
    /// Opens a safetensors file, or a folder of them with an optional index and `config.json`. A folder with
    /// none may have a `pytorch_model.bin`, which is read whole, and runs no code.
    /// Every header is checked against its file's size.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = |name| if path.is_dir() { Json::read(&path.join(name)) } else { Ok(None) };
        let (config, index) = (json("config.json")?, json(INDEX)?);
        let index = index.map(|index| index.keys::<Index>()).transpose()?;
        let files: BTreeSet<PathBuf> = match &index {
            Some(index) => {
                let names: BTreeSet<_> = index.weight_map.values().collect();
                names.into_iter().map(|file| path.join(file)).collect()
            }
            None if path.is_dir() => safetensors_in(path)?,
            None => [path.to_owned()].into(),
        };
        let shards = files.into_iter().map(Shard::open).collect::<Result<Vec<_>>>()?;
        let homes = homes(path, &shards, index.map(|index| index.weight_map).unwrap_or_default())?;
        Ok(Self {
            path: path.to_owned(),
            rates: homes.keys().filter(|name| name.ends_with(".A_log")).cloned().collect(),
            quantization: Quantization::new(config.as_ref(), || json("hf_quant_config.json")),
            shards,
            homes,
            config,
        })
    }

    /// Whether it has a tensor of this name.
    pub(crate) fn contains(&self, name: &str) -> bool {
        self.homes.contains_key(name)
    }

    /// Uploads one tensor as it is stored.
    pub fn tensor(&self, stream: &Stream, name: &str) -> Result<Tensor> {
        let stored = self.get(name)?;
        let mut tensor = Tensor::zeros(stream, stored.dtype()?, stored.shape)?;
        tensor.view_mut().write_bytes(stream, stored.bytes)?;
        Ok(tensor)
    }

    /// Uploads a float vector or matrix as bf16 or f32. It must have `shape`, axes of one element aside, and that is
    /// checked before anything is allocated.
    #[cfg(feature = "cli")]
    pub(crate) fn floats(
        &self,
        stream: &Stream,
        name: &str,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        let whole = [shape[0], shape[1..].iter().product()];
        self.cut_floats(
            stream,
            name,
            &Cut::rows_of(whole, &[(0..whole[0], 1.0)]),
            shape.len(),
            dtype,
        )
    }

    /// Uploads part of a float matrix, or if `rank` is 1 of a vector.
    fn cut_floats(
        &self,
        stream: &Stream,
        name: &str,
        cut: &Cut,
        rank: usize,
        dtype: DType,
    ) -> Result<Tensor> {
        self.stack_floats(stream, &[(name.into(), cut.clone())], rank, dtype)
    }

    /// The same for the parts of several, one below another.
    fn stack_floats(
        &self,
        stream: &Stream,
        parts: &[(String, Cut)],
        rank: usize,
        dtype: DType,
    ) -> Result<Tensor> {
        for (name, cut) in parts {
            let (stored, shape) = (self.get(name)?, &cut.whole[..rank]);
            let is_float = matches!(stored.stored_as, Dtype::F32 | Dtype::BF16 | Dtype::F16);
            let is_long = |extent: &&usize| **extent != 1;
            if !is_float || stored.shape.iter().filter(is_long).ne(shape.iter().filter(is_long)) {
                return Err(stored.error(format!("be F32, BF16 or F16, of {shape:?}")));
            }
        }
        let shape = [parts.iter().map(|(_, cut)| cut.shape()[0]).sum(), parts[0].1.shape()[1]];
        let (mut tensor, mut end) = (Tensor::zeros(stream, dtype, &shape[..rank])?, 0);
        for (name, cut) in parts {
            let (stored, start) = (self.get(name)?, end);
            end += cut.shape()[0];
            let mut view = tensor.view_mut().narrow(0, start..end)?;
            match dtype {
                _ if cut.is_whole() && stored.dtype()? == dtype => {
                    view.write_bytes(stream, stored.bytes)
                }
                DType::BF16 => view.copy_from_slice(
                    stream,
                    &cut.apply(&stored.floats()?, |value, factor| bf16::from_f32(value * factor)),
                ),
                DType::F16 => view.copy_from_slice(stream, &to_f16(stored, cut)?),
                _ => view.copy_from_slice(
                    stream,
                    &cut.apply(&stored.floats()?, |value, factor| value * factor),
                ),
            }?;
        }
        Ok(tensor)
    }

    fn config_path(&self) -> PathBuf {
        self.path.join("config.json")
    }

    /// Some of the keys of `config.json`.
    pub(crate) fn config<T: DeserializeOwned>(&self) -> Result<T> {
        if !self.path.is_dir() {
            return Err(file_error(
                &self.path,
                "a model must be opened as a folder, with its config.json",
            ));
        }
        self.config.as_ref().ok_or_else(|| file_error(&self.config_path(), "it is missing"))?.keys()
    }

    fn quantization(&self) -> Result<&Quantization> {
        self.quantization.as_ref().map_err(Error::clone)
    }

    /// What follows `prefix` in the names that start with it.
    fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.homes.range(prefix.to_owned()..).map_while(move |(name, _)| name.strip_prefix(prefix))
    }

    /// Refuses a tensor under `prefix` that nothing has read: leaving it out would change the result.
    pub(crate) fn check_all_used(
        &self,
        prefix: &str,
        is_used: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let Some(name) = self.names_under(prefix).find(|name| !is_used(name)) else {
            return Ok(());
        };
        Err(self
            .get(&format!("{prefix}{name}"))?
            .error("be absent, since the configuration has no use for it"))
    }

    /// Whether two tensors are stored alike, byte for byte.
    #[cfg(feature = "cli")]
    pub(crate) fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        Ok(self.get(first)?.bytes == self.get(second)?.bytes)
    }

    fn get(&self, name: &str) -> Result<Stored<'_>> {
        self.find(name)?.ok_or_else(|| tensor_error(&self.path, name, "be there", "it is missing"))
    }

    fn find(&self, name: &str) -> Result<Option<Stored<'_>>> {
        let Some((name, &home)) = self.homes.get_key_value(name) else { return Ok(None) };
        let shard = &self.shards[home];
        let missing =
            || tensor_error(&shard.path, name, "be where the index says", "it is missing");
        shard.get(name).ok_or_else(missing).map(Some)
    }
}

/// Part of a tensor, unless rounding would make an infinity of any value.
fn to_f16(stored: Stored<'_>, cut: &Cut) -> Result<Vec<f16>> {
    let values = cut.apply(&stored.floats()?, |value, factor| value * factor);
    match values.iter().find(|&&value| value.is_finite() && f16::from_f32(value).is_infinite()) {
        Some(value) => Err(stored.error(format!("fit f16, which {value} does not"))),
        None => Ok(values.into_iter().map(f16::from_f32).collect()),
    }
}

fn file_error(path: &Path, problem: impl ToString) -> Error {
    Error::File { path: path.to_owned(), problem: problem.to_string() }
}

fn tensor_error(path: &Path, name: &str, rule: impl ToString, found: impl ToString) -> Error {
    Error::Tensor {
        path: path.to_owned(),
        name: name.to_owned(),
        rule: rule.to_string(),
        found: found.to_string(),
    }
}

fn safetensors_in(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let paths =
        entries.map_err(|error| file_error(folder, error))?.into_iter().map(|entry| entry.path());
    // Names that start with a dot are other programs' litter, such as macOS's `._model.safetensors`.
    let is_shard = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".safetensors") && !name.starts_with('.')
    };
    let files: BTreeSet<_> = paths.filter(is_shard).collect();
    let pickled = folder.join("pytorch_model.bin");
    if files.is_empty() && pickled.exists() {
        Ok([pickled].into())
    } else if files.is_empty() {
        Err(file_error(folder, "the folder has no .safetensors file"))
    } else {
        Ok(files)
    }
}

/// The shard of each tensor: the one that the index gives, or else the only one that has it.
fn homes(
    folder: &Path,
    shards: &[Shard],
    index: HashMap<String, String>,
) -> Result<BTreeMap<String, usize>> {
    let by_path: HashMap<_, _> = shards.iter().map(|shard| &shard.path).zip(0..).collect();
    let mut homes = BTreeMap::new();
    for (home, shard) in shards.iter().enumerate() {
        for name in shard.names().into_iter().filter(|name| !index.contains_key(name)) {
            if let Some(other) = homes.insert(name.clone(), home) {
                let found = format!("it is also in {}", shards[other].path.display());
                return Err(tensor_error(&shard.path, &name, "be in one file only", found));
            }
        }
    }
    homes.extend(index.into_iter().map(|(name, file)| (name, by_path[&folder.join(file)])));
    Ok(homes)
}
