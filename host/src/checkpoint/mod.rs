//! Weights from safetensors files, laid out as Hugging Face saves them.

mod families;
mod linear;
mod mixer;
mod shard;

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use families::Conventions;
use half::{bf16, f16};
pub use mixer::LoadOptions;
use safetensors::Dtype;
use serde::Deserialize;
use serde::de::DeserializeOwned;
#[cfg(feature = "cli")]
pub(crate) use shard::dtype_of;
pub(crate) use shard::stored_as;
use shard::{Shard, Stored};

use crate::error::require;
use crate::plan::FLOATS;
use crate::{DType, Error, Result, Stream, Tensor};

const INDEX: &str = "model.safetensors.index.json";

/// The parts of `config.json` that say how the weights are quantised.
#[derive(Debug, Default, Deserialize)]
struct Config {
    quantization_config: Option<Quantization>,
}

#[derive(Debug, Default, Deserialize)]
struct Quantization {
    quant_method: Option<String>,
    activation_scheme: Option<String>,
    weight_block_size: Option<Vec<usize>>,
    ignored_layers: Option<Vec<String>>,
    modules_to_not_convert: Option<Vec<String>>,
}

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
    homes: HashMap<String, usize>,
    quantization: Quantization,
}

impl Checkpoint {
    /// Opens a safetensors file, or a folder of them with an optional index and `config.json`.
    /// Every header is checked against its file's size.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (config, index) = match path.is_dir() {
            true => (
                read_json::<Config>(&path.join("config.json"))?,
                read_json::<Index>(&path.join(INDEX))?,
            ),
            false => (None, None),
        };
        let files: BTreeSet<PathBuf> = match &index {
            Some(index) => index.weight_map.values().map(|file| path.join(file)).collect(),
            None if path.is_dir() => safetensors_in(path)?,
            None => [path.to_owned()].into(),
        };
        let shards = files.into_iter().map(Shard::open).collect::<Result<Vec<_>>>()?;

        let mut homes = HashMap::new();
        for (home, shard) in shards.iter().enumerate() {
            let names: Vec<String> = match &index {
                Some(index) => (index.weight_map.iter())
                    .filter(|(_, file)| path.join(file) == shard.path)
                    .map(|(name, _)| name.clone())
                    .collect(),
                None => shard.names(),
            };
            for name in names {
                if let Some(other) = homes.insert(name.clone(), home) {
                    let found = format!("it is also in {}", shards[other].path.display());
                    return Err(tensor_error(&shard.path, &name, "be in one file only", found));
                }
            }
        }
        let quantization = config.and_then(|config| config.quantization_config).unwrap_or_default();
        Ok(Self { path: path.to_owned(), shards, homes, quantization })
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.homes.contains_key(name)
    }

    /// Uploads one tensor as it is stored.
    pub fn tensor(&self, stream: &Stream, name: &str) -> Result<Tensor> {
        let stored = self.get(name)?;
        let mut tensor = Tensor::zeros(stream, stored.dtype()?, stored.shape)?;
        tensor.view_mut().write_bytes(stream, stored.bytes)?;
        Ok(tensor)
    }

    /// Uploads a float tensor as `dtype`. It must have `shape`, axes of one element aside, and that is
    /// checked before anything is allocated.
    pub fn floats(
        &self,
        stream: &Stream,
        name: &str,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        require!(FLOATS.contains(&dtype), "dtype", dtype, "be one of {FLOATS:?}");
        let stored = self.get(name)?;
        let is_float = matches!(stored.stored_as, Dtype::F32 | Dtype::BF16 | Dtype::F16);
        if !is_float
            || stored
                .shape
                .iter()
                .filter(|&&extent| extent != 1)
                .ne(shape.iter().filter(|&&extent| extent != 1))
        {
            return Err(stored.error(format!("be F32, BF16 or F16, of {shape:?}")));
        }
        let mut tensor = Tensor::zeros(stream, dtype, shape)?;
        let mut view = tensor.view_mut();
        match dtype {
            _ if stored.dtype()? == dtype => view.write_bytes(stream, stored.bytes),
            DType::BF16 => view.copy_from_slice(
                stream,
                &stored.floats()?.into_iter().map(bf16::from_f32).collect::<Vec<_>>(),
            ),
            DType::F16 => view.copy_from_slice(
                stream,
                &stored.floats()?.into_iter().map(f16::from_f32).collect::<Vec<_>>(),
            ),
            _ => view.copy_from_slice(stream, &stored.floats()?),
        }?;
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
        read_json(&self.config_path())?
            .ok_or_else(|| file_error(&self.config_path(), "it is missing"))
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
    if files.is_empty() {
        Err(file_error(folder, "the folder has no .safetensors file"))
    } else {
        Ok(files)
    }
}

/// Reads a JSON file, if it is there. JSON5 also takes the `Infinity` that Python writes.
fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            return Err(file_error(path, "it must be saved as UTF-8"));
        }
        text => text.map_err(|error| file_error(path, error))?,
    };
    json5::from_str(text.trim_start_matches('\u{feff}'))
        .map(Some)
        .map_err(|error| file_error(path, error))
}
