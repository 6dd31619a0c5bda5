//! JSON files, as Python writes them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::file_error;
use crate::Result;

const MAX_BYTES: u64 = 256 << 20;

/// A file's contents, which are nested less than 128 deep.
#[derive(Debug)]
pub struct Json {
    pub path: PathBuf,
    pub value: Value,
}

impl Json {
    /// Reads a file, if it is there.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(file) if file.len() > MAX_BYTES => {
                return Err(file_error(path, format_args!("it must be at most {MAX_BYTES} bytes")));
            }
            _ => std::fs::read(path).map_err(|error| file_error(path, error))?,
        };
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        // Python's names for what is not finite become what `transformers` writes for them.
        static WORDS: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("a valid pattern")
        });
        let text = WORDS.replace_all(&text, |found: &Captures<'_>| {
            found
                .get(1)
                .map_or(found[0].into(), |word| format!(r#"{{"__float__":"{}"}}"#, word.as_str()))
        });
        let value = serde_json::from_str(&text).map_err(|error| {
            file_error(path, format_args!("it must be JSON, nested less than 128 deep: {error}"))
        })?;
        Ok(Some(Self { path: path.into(), value }))
    }

    /// The object at a JSON pointer, unless that is missing or null.
    pub fn part(&self, pointer: &str) -> Option<Self> {
        let value = self.value.pointer(pointer).filter(|value| !value.is_null())?;
        Some(Self { path: self.path.clone(), value: value.clone() })
    }

    /// Some of its keys.
    pub fn keys<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.value).map_err(|error| file_error(&self.path, error))
    }
}
