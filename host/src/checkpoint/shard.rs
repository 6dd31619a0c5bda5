//! One file of weights.

use std::fs::File;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{file_error, tensor_error};
use crate::runtime::tensor::stored::dtype_of;
use crate::{DType, Error, Result};

/// The header's length comes first, as a `u64`.
const LENGTH_BYTES: usize = 8;

/// A safetensors file's.
#[derive(Debug)]
enum Bytes {
    Mapped(Mmap),
    /// Made from PyTorch's format.
    Converted(Vec<u8>),
}

impl Bytes {
    fn open(path: &Path) -> Result<Self> {
        if path.extension().is_some_and(|extension| extension == "bin") {
            let converted = anamnesis::parse_pth(path).and_then(|file| file.to_safetensors_bytes());
            return converted.map(Self::Converted).map_err(|error| file_error(path, error));
        }
        // SAFETY: the map is only read, and `Checkpoint` asks that its files be left alone.
        let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        map.map(Self::Mapped).map_err(|error| file_error(path, error))
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Converted(bytes) => bytes,
        }
    }
}

#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    map: Bytes,
    header: Metadata,
    data_start: usize,
}

impl Shard {
    pub fn open(path: PathBuf) -> Result<Self> {
        let map = Bytes::open(&path)?;
        match SafeTensors::read_metadata(&map) {
            Ok((header_bytes, header)) => {
                Ok(Self { path, map, header, data_start: LENGTH_BYTES + header_bytes })
            }
            Err(error) => Err(explain(&path, &map, &error)),
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn get<'a>(&'a self, name: &'a str) -> Option<Stored<'a>> {
        let info = self.header.info(name)?;
        let bytes = &self.map[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        Some(Stored { path: &self.path, name, stored_as: info.dtype, shape: &info.shape, bytes })
    }
}

/// Why a file is unreadable. If it was cut short, this names the first tensor that it cuts.
fn explain(path: &Path, bytes: &[u8], error: &SafeTensorError) -> Error {
    let cut_tensor = || {
        let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
        let (header, data) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        let header: Metadata = serde_json::from_slice(header).ok()?;
        header.offset_keys().into_iter().find_map(|name| {
            let missing =
                header.info(&name)?.data_offsets.1.checked_sub(data.len()).filter(|&n| n > 0)?;
            let rule = format!("end at byte {}", bytes.len() + missing);
            Some(tensor_error(
                path,
                &name,
                rule,
                format!("the file is truncated at {}", bytes.len()),
            ))
        })
    };
    let problem = match bytes.starts_with(b"version https://git-lfs") {
        true => "it is a Git LFS pointer, not the weights: run `git lfs pull`".into(),
        false => format!("it is truncated, or is not a safetensors file ({error})"),
    };
    cut_tensor().unwrap_or_else(|| file_error(path, problem))
}

/// A tensor in a file.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    path: &'a Path,
    name: &'a str,
    pub stored_as: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl Stored<'_> {
    /// The error for a tensor that breaks `rule`, which follows "must".
    pub fn error(&self, rule: impl ToString) -> Error {
        tensor_error(
            self.path,
            self.name,
            rule,
            format!("it is {} {:?}", self.stored_as, self.shape),
        )
    }

    pub fn dtype(&self) -> Result<DType> {
        dtype_of(self.stored_as).ok_or_else(|| self.error("have a type that this library knows"))
    }

    /// The values of a scale or a bias, widened.
    pub fn floats(&self) -> Result<Vec<f32>> {
        use bytemuck::pod_read_unaligned as read;
        let widen: fn(&[u8]) -> f32 = match self.stored_as {
            Dtype::F32 => read,
            Dtype::BF16 => |bytes| read::<bf16>(bytes).into(),
            Dtype::F16 => |bytes| read::<f16>(bytes).into(),
            Dtype::F8_E8M0 => |bytes| match bytes[0] {
                u8::MAX => f32::NAN,
                exponent => 2f64.powi(i32::from(exponent) - 127) as f32,
            },
            _ => return Err(self.error("be F32, BF16, F16 or F8_E8M0")),
        };
        Ok(self.bytes.chunks_exact(self.stored_as.bitsize() / 8).map(widen).collect())
    }
}
