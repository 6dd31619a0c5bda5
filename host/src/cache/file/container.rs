//! A safetensors file that has this format's name, version and checksum.

use std::collections::HashMap;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::refused;
use crate::runtime::tensor::stored::stored_as;
use crate::{DType, Result};

const FORMAT: &str = "ferromamba-slots";
/// The newest version of the format. Every older one must go on opening.
const VERSION: u32 = 2;
/// Stands in for the checksum while that is worked out.
const BLANK: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// A tensor's name, type, shape and data.
pub type Entry = (&'static str, DType, Vec<usize>, Vec<u8>);

/// The same tensors and metadata always give the same bytes.
pub fn write(tensors: &[Entry], metadata: impl Iterator<Item = (&'static str, String)>) -> Vec<u8> {
    let own =
        [("format", FORMAT.into()), ("version", VERSION.to_string()), ("checksum", BLANK.into())];
    let metadata = metadata.chain(own).map(|(key, value)| (key.into(), value)).collect();
    let tensors = tensors.iter().map(|(name, dtype, shape, bytes)| {
        let view = TensorView::new(stored_as(*dtype), shape.clone(), bytes);
        (name, view.expect("the shape is the data's"))
    });
    let mut file = safetensors::serialize(tensors, Some(metadata)).expect("the header is small");

    // `safetensors` writes the metadata in the order of a hash map.
    let mut values = serde_json::Deserializer::from_slice(&file[8..]).into_iter();
    let mut header: serde_json::Value =
        values.next().and_then(|json| json.ok()).expect("it is JSON");
    header.sort_all_objects();
    let header = header.to_string();
    file[8..][..header.len()].copy_from_slice(header.as_bytes());

    let (start, checksum) = checksum(&file, BLANK).expect("it was written above");
    file[start..][..BLANK.len()].copy_from_slice(checksum.as_bytes());
    file
}

/// Where the file's `stated` checksum is, and what it should be.
fn checksum(file: &[u8], stated: &str) -> Option<(usize, String)> {
    let entry = format!("\"checksum\":\"{stated}");
    let end = entry.len() + file.windows(entry.len()).position(|text| text == entry.as_bytes())?;
    let start = end - stated.len();
    let mut hasher = blake3::Hasher::new();
    hasher.update(&file[..start]).update(BLANK.as_bytes()).update(&file[end..]);
    Some((start, hasher.finalize().to_string()))
}

/// A whole file of a version that this release reads.
pub struct Opened<'a> {
    pub version: u32,
    pub tensors: SafeTensors<'a>,
    metadata: HashMap<String, String>,
}

impl<'a> Opened<'a> {
    pub fn new(file: &'a [u8]) -> Result<Self> {
        let unreadable = |error| {
            refused(format_args!("it is truncated, or is not a safetensors file ({error})"))
        };
        let (_, header) = SafeTensors::read_metadata(file).map_err(unreadable)?;
        let mut opened = Self {
            version: 0,
            tensors: SafeTensors::deserialize(file).map_err(unreadable)?,
            metadata: header.metadata().clone().unwrap_or_default(),
        };
        opened.expect("format", FORMAT)?;
        let version = opened.get("version").unwrap_or("missing");
        let Ok(version @ 1..=VERSION) = version.parse() else {
            let problem =
                format!("its version is {version}, and this release reads up to {VERSION}");
            return Err(refused(problem));
        };
        let is_whole = match opened.get("checksum") {
            Some(stated) => checksum(file, stated).is_some_and(|(_, actual)| actual == stated),
            None => version == 1,
        };
        opened.version = version;
        is_whole.then_some(opened).ok_or_else(|| refused("it is damaged: its checksum is wrong"))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    pub fn expect(&self, key: &str, expected: &str) -> Result<()> {
        match self.get(key).unwrap_or("missing") {
            found if found == expected => Ok(()),
            found => Err(refused(format_args!("its `{key}` must be {expected}, but is {found}"))),
        }
    }

    /// The shape of a tensor, if it has that.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.tensors.tensor(name).ok().map(|tensor| tensor.shape().into())
    }

    /// The data of a tensor that must be there.
    pub fn data(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<&'a [u8]> {
        let (tensor, dtype) = (self.tensors.tensor(name).ok(), stored_as(dtype));
        let found = match tensor {
            Some(tensor) if (tensor.dtype(), tensor.shape()) == (dtype, shape) => {
                return Ok(tensor.data());
            }
            Some(tensor) => format!("{} {:?}", tensor.dtype(), tensor.shape()),
            None => "missing".into(),
        };
        Err(refused(format_args!("its `{name}` must be {dtype} {shape:?}, but is {found}")))
    }
}
