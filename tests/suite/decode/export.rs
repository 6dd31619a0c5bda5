//! Slots as files.

use std::collections::HashMap;

use ferromamba::cache::{CacheConfig, ConvConfig, StateCache};
use ferromamba::harness::ssd::Model;
use ferromamba::{DType, Error};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::rig::{Rig, tensors_of};
use super::{config, with_ring};
use crate::support::stream;

const TINY: Model = Model::new(2, 3, 8, 1);
/// Slots 0 and 1 of [`busy`], in version 1 of the format. It must open in every later release.
const VERSION_1: &[u8] = include_bytes!("slots-v1.safetensors");

fn full_config() -> CacheConfig {
    let mut config =
        with_ring(TINY, 3, DType::I8, [4, 2]).conv(ConvConfig::new(5, 3).max_tokens(2));
    config.layers = 2;
    config
}

/// Slot 0 has wrapped around its ring, and has live and pending entries.
fn busy() -> Rig {
    let mut rig = Rig::new(stream(), TINY, &full_config(), None);
    for layer in 0..2 {
        let conv: Vec<_> =
            (0..60).map(|i| ferromamba::bf16::from_f32((i + 60 * layer) as f32)).collect();
        rig.cache
            .layer_mut(layer)
            .unwrap()
            .conv_states()
            .unwrap()
            .copy_from_slice(&rig.stream, &conv)
            .unwrap();
    }
    (0..3).for_each(|_| rig.step(&[(0, 2), (1, 1)], true));
    rig.step(&[(0, 2)], false);
    rig
}

/// Imports slots 0 and 1 of `from` as slots 2 and 0 of another cache, and goes on there.
fn continue_from(file: &[u8], from: &Rig) {
    let mut to = Rig::new(stream(), TINY, &full_config(), None);
    to.cache.import(&to.stream, &[to.handle(2), to.handle(0)], file).unwrap();
    (to.shadows[2], to.shadows[0]) = (from.shadows[0].clone(), from.shadows[1].clone());
    assert!(tensors_of(&to.export(&[2, 0])) == tensors_of(file));
    to.accept(&[[2, 1]]);
    (0..2).for_each(|_| to.step(&[(2, 2), (0, 2)], true));
}

#[test]
fn a_request_moves_to_another_cache_in_the_middle_of_a_step() {
    let from = busy();
    continue_from(&from.export(&[0, 1]), &from);
}

#[test]
fn version_1_opens_whole() {
    let mut to = Rig::new(stream(), TINY, &full_config(), None);
    to.cache.import(&to.stream, &[to.handle(0), to.handle(1)], VERSION_1).unwrap();
    assert!(tensors_of(&to.export(&[0, 1])) == tensors_of(VERSION_1));
    // Its fields must still mean the same, so the run that wrote it can go on from it.
    let mut rig = busy();
    rig.cache.import(&rig.stream, &[rig.handle(0), rig.handle(1)], VERSION_1).unwrap();
    // Another device wrote it, so its last bits may not be this run's.
    rig.adopt_checkpoints();
    rig.accept(&[[0, 1]]);
    rig.step(&[(0, 1), (1, 1)], true);
}

#[test]
fn what_the_slots_last_user_left_is_not_exported() {
    let mut rig = busy();
    rig.prefill(&[(0, 1)], false);
    let tensors = tensors_of(&rig.export(&[0]));
    for name in ["ring.x", "ring.b", "ring.dt", "ring.cursor"] {
        assert!(tensors[name].iter().all(|&byte| byte == 0), "{name}");
    }
    assert!(
        tensors["conv"][20..40].iter().all(|&byte| byte == 0)
            && tensors["conv"][2..20].iter().any(|&byte| byte != 0)
    );
}

fn edited(file: &[u8], edit: impl FnOnce(&mut HashMap<String, String>, &mut Vec<u8>)) -> Vec<u8> {
    let (original, mut metadata) = (
        SafeTensors::deserialize(file).unwrap(),
        SafeTensors::read_metadata(file).unwrap().1.metadata().clone().unwrap(),
    );
    let cursor = original.tensor("ring.cursor").unwrap();
    let mut cursors = cursor.data().to_vec();
    edit(&mut metadata, &mut cursors);
    let mut tensors = original.tensors();
    tensors.retain(|(name, _)| name != "ring.cursor");
    tensors.push((
        "ring.cursor".into(),
        TensorView::new(cursor.dtype(), cursor.shape().to_vec(), &cursors).unwrap(),
    ));
    safetensors::serialize(tensors, Some(metadata)).unwrap()
}

#[test]
fn a_file_that_does_not_fit_is_refused_with_the_cache_unchanged() {
    let mut rig = busy();
    let (good, before) = (rig.export(&[1, 0]), tensors_of(&rig.export(&[0, 1, 2])));
    let of_cache = |edit: fn(&mut CacheConfig)| {
        let mut config = full_config();
        edit(&mut config);
        let mut cache = StateCache::new(&rig.stream, &config).unwrap();
        let slots = [(); 2].map(|()| cache.allocate().unwrap());
        cache.export(&rig.stream, &slots).unwrap()
    };
    let with = |key: &'static str, value: &'static str| {
        edited(&good, |metadata, _| drop(metadata.insert(key.into(), value.into())))
    };
    let files = [
        (with("version", "2"), "its version is 2"),
        (with("format", "pt"), "its `format` must be"),
        (with("window", "3"), "its `window` must be 4"),
        (edited(&good, |_, cursors| cursors[52] = 5), "outside its ring"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
        (rig.export(&[0]), "must be I8 [2, 2, 2, 3, 8], but is I8 [1, 2, 2, 3, 8]"),
        (of_cache(|config| config.state_shape[2] = 9), "but is I8 [2, 2, 2, 3, 9]"),
        (of_cache(|config| config.dtype = DType::F8E4M3), "but is F8_E4M3"),
        (
            of_cache(|config| config.conv = None),
            "its `conv` must be BF16 [2, 2, 4, 5], but is missing",
        ),
    ];
    for (file, expected) in files {
        let error =
            rig.cache.import(&rig.stream, &[rig.handle(0), rig.handle(1)], &file).unwrap_err();
        assert!(
            matches!(error, Error::Import { .. }) && error.to_string().contains(expected),
            "{error}"
        );
        assert!(tensors_of(&rig.export(&[0, 1, 2])) == before);
    }
    let mut plain = StateCache::new(&rig.stream, &config(TINY, 2, 2, DType::I8)).unwrap();
    let slots = [(); 2].map(|()| plain.allocate().unwrap());
    assert!(
        plain
            .import(&rig.stream, &slots, &good)
            .unwrap_err()
            .to_string()
            .contains("has no place for")
    );
}
