//! Edited copies of the saved models.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use super::checkpoints;

/// A copy of a family's folder, with these keys of its config set, or removed if they are null.
pub fn edited(family: &str, keys: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in checkpoints().join(family).read_dir().unwrap().map(Result::unwrap) {
        std::fs::write(folder.path().join(file.file_name()), std::fs::read(file.path()).unwrap())
            .unwrap();
    }
    edit_config(&folder, |text| {
        let mut config: serde_json::Map<_, _> = serde_json::from_str(&text).unwrap();
        config.extend(keys.as_object().unwrap().clone());
        config.retain(|_, value| !value.is_null());
        serde_json::to_string_pretty(&config).unwrap()
    });
    folder
}

pub fn edit_config(folder: &TempDir, edit: impl FnOnce(String) -> String) {
    let path = folder.path().join("config.json");
    std::fs::write(&path, edit(std::fs::read_to_string(&path).unwrap())).unwrap();
}

/// Each tensor's type, shape and bytes.
pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// Saves a folder again as one file, with each tensor under `rename` of its name, or left out.
pub fn resave(folder: &TempDir, rename: impl Fn(&str) -> Option<String>) {
    edit_tensors(folder, |tensors| {
        let renamed = |(name, tensor): (String, _)| Some((rename(&name)?, tensor));
        *tensors = std::mem::take(tensors).into_iter().filter_map(renamed).collect();
    });
}

/// Saves a folder again as one file, after `edit`.
pub fn edit_tensors(folder: &TempDir, edit: impl FnOnce(&mut Tensors)) {
    let is_weights = |path: &std::path::PathBuf| path.to_string_lossy().contains(".safetensors");
    let paths: Vec<_> = folder
        .path()
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().path())
        .filter(is_weights)
        .collect();
    let files: Vec<_> = paths.iter().map(|path| std::fs::read(path).unwrap()).collect();
    paths.iter().for_each(|path| std::fs::remove_file(path).unwrap());
    let tensors = files
        .iter()
        .filter_map(|bytes| SafeTensors::deserialize(bytes).ok())
        .flat_map(|file| file.tensors());
    let mut tensors: Tensors = tensors
        .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
        .collect();
    edit(&mut tensors);
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    std::fs::write(
        folder.path().join("model.safetensors"),
        safetensors::serialize(views, None).unwrap(),
    )
    .unwrap();
}
