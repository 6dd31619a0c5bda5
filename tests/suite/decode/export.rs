//! Slots as files.

use ferromamba::cache::{CacheConfig, ConvConfig, Recurrence, StateCache};
use ferromamba::harness::ssd::Model;
use ferromamba::{DType, Error};

use super::rig::{Rig, tensors_of};
use super::{config, with_ring};
use crate::support::stream;

const TINY: Model = Model::new(2, 3, 8, 1);
/// Slots 0 and 1 of [`busy`], in version 1 of the format. It must open in every later release.
const VERSION_1: &[u8] = include_bytes!("slots-v1.safetensors");
/// The same in version 2.
const VERSION_2: &[u8] = include_bytes!("slots-v2.safetensors");

fn full_config() -> CacheConfig {
    let mut config = with_ring(TINY, 3, DType::I8, [4, 2])
        .conv(ConvConfig::new(5, 3).max_tokens(2))
        .model("first");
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

#[test]
fn a_request_moves_to_a_cache_of_any_draft_length_in_the_middle_of_a_step() {
    let from = busy();
    let file = from.export(&[0, 1]);
    for [window, max_tokens] in [[4, 2], [4, 4], [16, 3]] {
        let mut config = with_ring(TINY, 3, DType::I8, [window, max_tokens]).model("first");
        (config.layers, config.conv) = (2, Some(ConvConfig::new(5, 3).max_tokens(max_tokens)));
        let mut to = Rig::new(stream(), TINY, &config, None);
        to.cache.import(&to.stream, &[to.handle(2), to.handle(0)], &file).unwrap();
        (to.shadows[2], to.shadows[0]) = (from.shadows[0].clone(), from.shadows[1].clone());
        let again = to.export(&[2, 0]);
        assert!(max_tokens != 2 || again == file);
        // The history, and the pending inputs.
        assert_eq!(tensors_of(&again)["conv"][..40], tensors_of(&file)["conv"][..40]);
        to.accept(&[[2, 1]]);
        (0..2).for_each(|_| to.step(&[(2, 2), (0, 2)], true));
    }
}

#[test]
fn a_prefill_worker_needs_no_ring() {
    let (plain, ring) = (config(TINY, 1, 1, DType::F32), with_ring(TINY, 1, DType::F32, [4, 2]));
    let [mut first, mut second] =
        [plain, ring].map(|config| Rig::new(stream(), TINY, &config, None));
    first.prefill(&[(0, 5)], false);
    second.cache.import(&second.stream, &[second.handle(0)], &first.export(&[0])).unwrap();
    second.shadows.clone_from(&first.shadows);
    second.step(&[(0, 2)], true);
    let mut back =
        |from: &Rig| first.cache.import(&first.stream, &[first.handle(0)], &from.export(&[0]));
    assert!(back(&second).unwrap_err().to_string().contains("2 entries in a ring"));
    second.materialize(&[[0, 0]], None);
    back(&second).unwrap();
    first.shadows.clone_from(&second.shadows);
    first.step(&[(0, 1)], false);
}

#[test]
fn every_version_opens_whole() {
    for file in [VERSION_1, VERSION_2] {
        let mut rig = busy();
        rig.cache.import(&rig.stream, &[rig.handle(0), rig.handle(1)], file).unwrap();
        let again = tensors_of(&rig.export(&[0, 1]));
        assert!(tensors_of(file).iter().all(|(name, bytes)| again[name] == *bytes));
        // Its fields must still mean the same, so the run that wrote it can go on from it. Another
        // device wrote it, so its last bits may not be this run's.
        rig.adopt_base_states();
        rig.accept(&[[0, 1]]);
        rig.step(&[(0, 1), (1, 1)], true);
    }
}

#[test]
fn no_version_of_mamba2s_slots_opens_as_a_delta_rules() {
    let Rig { stream, cache, .. } = busy();
    let config = cache.config().clone().recurrence(Recurrence::Gdn);
    let mut cache = StateCache::new(&stream, &config).unwrap();
    for file in [VERSION_1, VERSION_2] {
        let refusal = cache.import(&stream, &[0usize, 1], file).unwrap_err().to_string();
        assert!(refusal.contains("`recurrence` must be gdn"), "{refusal}");
    }
}

#[test]
fn a_file_is_the_same_every_time_and_no_flipped_bit_gets_in() {
    let mut rig = busy();
    let mut file = rig.export(&[0]);
    assert!((0..8).all(|_| rig.export(&[0]) == file));
    for bit in 0..8 * file.len() {
        file[bit / 8] ^= 1 << (bit % 8);
        let outcome = rig.cache.import(&rig.stream, &[rig.handle(1)], &file);
        assert!(matches!(outcome, Err(Error::Import { .. })), "bit {bit}");
        file[bit / 8] ^= 1 << (bit % 8);
    }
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

/// A file with one run of bytes replaced, and any checksum made right again.
fn edited(file: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let find = |file: &[u8], run: &[u8]| file.windows(run.len()).position(|own| own == run);
    let mut file = file.to_vec();
    let start = find(&file, old).unwrap();
    file[start..][..old.len()].copy_from_slice(new);
    if let Some(key) = find(&file, br#""checksum":""#) {
        file[key + 12..][..64].fill(b'0');
        let checksum = blake3::hash(&file).to_string();
        file[key + 12..][..64].copy_from_slice(checksum.as_bytes());
    }
    file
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
    let (cursor, with) =
        (tensors_of(VERSION_1)["ring.cursor"].clone(), |old: &[u8], new: &[u8]| {
            edited(&good, old, new)
        });
    let files = [
        (with(br#""version":"2""#, br#""version":"3""#), "its version is 3"),
        (with(b"ferromamba-slots", b"ferromamba-other"), "its `format` must be"),
        (with(b"mamba2", b"delta1"), "its `recurrence` must be mamba2"),
        (with(b"first", b"other"), "its `model` must be first, but is other"),
        (edited(VERSION_1, &cursor, &[&[6], &cursor[1..]].concat()), "outside its `ring.dt`"),
        (edited(VERSION_1, &cursor[..5], &[&cursor[..4], &[3]].concat()), "5 entries in a ring"),
        (
            edited(VERSION_1, &cursor[..9], &[&cursor[..4], &[0, 0, 0, 0, 3]].concat()),
            "more pending tokens",
        ),
        (
            of_cache(|config| config.conv = Some(ConvConfig::new(5, 2).max_tokens(3))),
            "`conv_width` must be 3",
        ),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
        (rig.export(&[0]), "must be I8 [2, 2, 2, 3, 8], but is I8 [1, 2, 2, 3, 8]"),
        (of_cache(|config| config.state_shape[2] = 9), "but is I8 [2, 2, 2, 3, 9]"),
        (of_cache(|config| config.dtype = DType::F8E4M3), "but is F8_E4M3"),
        (
            of_cache(|config| config.conv = None),
            "its `conv.cursor` must be I32 [2, 2, 2], but is missing",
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
