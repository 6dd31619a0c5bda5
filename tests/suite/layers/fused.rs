//! A step of one or two tokens, whose output projection works out the norm.

use ferromamba::DType;
use ferromamba::cache::StateCache;
use ferromamba::harness::layers::random_mixer;
use ferromamba::harness::{HostTensor, Random, mixer};
use ferromamba::mixer::{Batcher, BatcherConfig, MixerConfig, Row};

use crate::support::{assert_close, download, stream_of};

/// Checks the first token of each of some requests against the reference. Gives the last two kernels.
fn step(config: &MixerConfig, is_fp8: bool, rows: usize) -> (Vec<String>, HostTensor) {
    let stream = stream_of(90);
    let mixers = [random_mixer(&stream, config, is_fp8, 0).unwrap()];
    let cache = StateCache::new(&stream, &config.cache_config(1, rows, 1)).unwrap();
    let mut batcher =
        Batcher::new(&stream, &mixers, cache, BatcherConfig::new(rows, rows)).unwrap();
    let step: Vec<_> = (0..rows).map(|_| Row::new(batcher.admit(&[0]).unwrap(), &[0])).collect();
    _ = batcher.begin(&step, None).unwrap();

    // The rows differ in size, so that one's factor would not do for another.
    let normal = Random::new(1).normal(DType::F32, &[rows, config.hidden], 0.0, 1.0);
    let x = HostTensor::from_fn(config.dtype, &normal.shape, |i| {
        normal.get(i) * (1 + i / config.hidden) as f32
    });
    let [on_device, mut out] =
        [&x, &HostTensor::poisoned(config.dtype, &x.shape)].map(|all| all.upload(&stream).unwrap());
    let plan = mixers[0].plan(on_device.view(), out.view_mut(), &mut batcher, 0, &stream).unwrap();
    plan.launch().unwrap();
    let kernels: Vec<_> = plan.kernels().map(String::from).collect();
    let out = download(&stream, &out);
    for row in 0..rows {
        let [x, out] = [&x, &out].map(|all| all.rows(row..row + 1));
        mixer::verify(&stream, &mixers[0], &x, &out).unwrap();
    }
    (kernels[kernels.len() - 2..].to_vec(), out)
}

#[test]
fn it_matches_the_reference_and_the_separate_norm() {
    // The last has more columns than are loaded at once.
    for (heads, groups, dtype) in
        [(2, 1, DType::BF16), (16, 8, DType::BF16), (12, 2, DType::F16), (42, 1, DType::BF16)]
    {
        let mut config = MixerConfig::new(64, [heads, 64, 64], groups);
        config.dtype = dtype;
        for (is_fp8, kernel) in
            [(false, format!("gemm_narrow_8_norm_{dtype}")), (true, "gemm_narrow_8_norm".into())]
        {
            let (kernels, separate) = step(&config, is_fp8, 3);
            assert_eq!(kernels[0], "gated_norm");
            for rows in [1, 2] {
                let (kernels, out) = step(&config, is_fp8, rows);
                assert!(kernels[0] != "gated_norm" && kernels[1] == kernel, "{kernels:?}");
                assert_close(&out, &separate.rows(0..rows), 0.25);
            }
        }
    }
}

#[test]
fn other_groups_and_batch_invariance_keep_the_separate_norm() {
    let mut invariant = MixerConfig::new(64, [2, 64, 64], 1);
    invariant.batch_invariant = true;
    for config in
        [invariant, MixerConfig::new(64, [3, 64, 64], 1), MixerConfig::new(64, [32, 64, 64], 16)]
    {
        assert!(step(&config, false, 1).0[0].starts_with("gated_norm"));
    }
}
