//! Tensor parallelism: ranks' shares of a layer, against the whole.

use std::path::Path;

use ferromamba::cache::StateCache;
use ferromamba::checkpoint::{Checkpoint, LoadOptions};
use ferromamba::harness::gated_norm::NormCase;
use ferromamba::harness::layers::run_step;
use ferromamba::harness::{HostTensor, Random};
use ferromamba::mixer::{Batcher, BatcherConfig, Mamba2Mixer, Request, Row};
use ferromamba::norm::GatedNorm;
use ferromamba::{DType, Stream, Tensor, Tier};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::support::{TIERS, assert_close, assert_invalid, download, fixtures, stream};

struct Rank {
    mixer: [Mamba2Mixer; 1],
    batcher: Batcher<'static>,
    request: Request,
}

impl Rank {
    fn load(stream: &Stream, folder: &Path, options: LoadOptions) -> ferromamba::Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let mixer = [checkpoint.mixer(stream, checkpoint.mixer_layers()?[0], options)?];
        let cache = StateCache::new(stream, &mixer[0].config().cache_config(1, 1, 1))?;
        let mut batcher = Batcher::new(stream, &mixer, cache, BatcherConfig::new(1, 64))?;
        Ok(Self { request: batcher.admit(&[])?, mixer, batcher })
    }
}

fn all_reduce(stream: &Stream, shares: &[Tensor]) -> HostTensor {
    let shares = Vec::from_iter(shares.iter().map(|share| download(stream, share)));
    HostTensor::from_fn(DType::F32, &shares[0].shape, |i| {
        shares.iter().map(|share| share.get(i)).sum()
    })
}

fn step(stream: &Stream, ranks: &mut [Rank], x: &HostTensor) -> HostTensor {
    let (tokens, input) = (x.shape[0], x.upload(stream).unwrap());
    let poisoned =
        |dtype, shape: &[usize]| HostTensor::poisoned(dtype, shape).upload(stream).unwrap();
    let mut squares = Vec::new();
    for Rank { mixer: [mixer], batcher, request } in ranks.iter_mut() {
        _ = batcher.begin(&[Row::new(*request, &vec![0; tokens])], None).unwrap();
        if mixer.config().norm_shards > 1 && mixer.weights().norm_weight.is_some() {
            let mut own = poisoned(DType::F32, &[tokens]);
            mixer
                .plan_squares(input.view(), own.view_mut(), batcher, 0, stream)
                .unwrap()
                .launch()
                .unwrap();
            squares.push(own);
        }
    }
    let sums = (!squares.is_empty()).then(|| all_reduce(stream, &squares).upload(stream).unwrap());
    let shares = ranks.iter_mut().map(|Rank { mixer: [mixer], batcher, .. }| {
        let mut out = poisoned(DType::BF16, &x.shape);
        let plan = match &sums {
            Some(sums) => mixer.plan_output(sums.view(), out.view_mut(), batcher, 0, stream),
            None => mixer.plan(input.view(), out.view_mut(), batcher, 0, stream),
        };
        plan.unwrap().launch().unwrap();
        batcher.finish(&[0]).unwrap();
        out
    });
    all_reduce(stream, &Vec::from_iter(shares))
}

/// Through a prompt, and then two decode steps.
#[track_caller]
fn assert_shards_match(folder: &Path, groups: usize) {
    let stream = stream();
    let load = |rank, ranks| {
        Rank::load(&stream, folder, LoadOptions::default().shard(rank, ranks)).unwrap()
    };
    let config = load(0, 1).mixer[0].config().clone();
    let x = Random::new(0).normal(DType::BF16, &[12, config.hidden], 0.0, 1.0);
    let [whole, halves, quarters] = [1, 2, 4].map(|count| {
        let mut ranks = Vec::from_iter((0..count).map(|rank| load(rank, count)));
        HostTensor::stack(
            &[0..10, 10..11, 11..12].map(|tokens| step(&stream, &mut ranks, &x.rows(tokens))),
        )
    });
    assert_eq!(config.groups, groups);
    [halves, quarters].iter().for_each(|sum| assert_close(sum, &whole, 0.5));
}

#[test]
fn two_and_four_shards_match_the_whole_layer_for_one_group_and_for_eight() {
    for (family, groups) in [("granite", 1), ("falcon_h1", 1), ("falcon_h1_normed", 8)] {
        assert_shards_match(&fixtures("layers/checkpoints").join(family), groups);
    }
}

/// One mixer of 8 heads of 64, with block-scaled projections.
fn fp8_folder(groups: usize, dstate: usize) -> TempDir {
    let (folder, mut random, channels) =
        (TempDir::new().unwrap(), Random::new(0), 512 + 2 * groups * dstate);
    let mut tensors = Vec::new();
    for (name, [n, k]) in [("in_proj", [512 + channels + 8, 128]), ("out_proj", [128, 512])] {
        let scales = random.uniform(DType::F32, &[n.div_ceil(128), k / 128], |u| 0.04 + 0.1 * u);
        tensors.push((format!("{name}.weight"), random.normal(DType::F8E4M3, &[n, k], 0.0, 1.0)));
        tensors.push((format!("{name}.weight_scale_inv"), scales));
    }
    for (name, shape, mean) in [
        ("A_log", &[8][..], 0.0),
        ("D", &[8], 1.0),
        ("dt_bias", &[8], -3.0),
        ("conv1d.weight", &[channels, 1, 4], 0.0),
        ("conv1d.bias", &[channels], 0.0),
        ("norm.weight", &[512], 1.0),
    ] {
        tensors.push((name.into(), random.normal(DType::F32, shape, mean, 0.4)));
    }
    let views = tensors.iter().map(|(name, tensor)| {
        let dtype = if tensor.dtype == DType::F32 { Dtype::F32 } else { Dtype::F8_E4M3 };
        (
            format!("backbone.layers.0.mixer.{name}"),
            TensorView::new(dtype, tensor.shape.clone(), &tensor.bytes).unwrap(),
        )
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let config = json!({
        "model_type": "mamba2", "num_hidden_layers": 1, "hidden_size": 128, "num_heads": 8,
        "n_groups": groups, "state_size": dstate,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

#[test]
fn fp8_shards_keep_their_codes_and_match_too() {
    [1, 8]
        .into_iter()
        .for_each(|groups| assert_shards_match(fp8_folder(groups, 128).path(), groups));
}

#[test]
fn a_shard_that_cannot_be_right_is_refused() {
    let (stream, granite) = (stream(), fixtures("layers/checkpoints/granite"));
    let load = |folder: &Path, rank, ranks| {
        Rank::load(&stream, folder, LoadOptions::default().shard(rank, ranks))
    };
    assert_invalid(load(&granite, 0, 3).map(drop), "ranks", "8 heads");
    assert_invalid(load(&granite, 2, 2).map(drop), "rank", "2 ranks");
    assert_invalid(load(&granite.with_file_name("bamba"), 0, 4).map(drop), "ranks", "2 groups");
    let split_block = load(fp8_folder(2, 64).path(), 1, 2).map(drop).unwrap_err().to_string();
    assert!(split_block.contains("whole blocks of 128"), "{split_block}");

    let Rank { mixer, mut batcher, request } = load(&granite, 0, 2).unwrap();
    let row = (Row::new(request, &[0]), HostTensor::poisoned(DType::BF16, &[1, 32]));
    let one_phase = run_step(&stream, &mixer, &mut batcher, &[row], None).unwrap_err().to_string();
    assert!(one_phase.contains("needs a sum over the shards"), "{one_phase}");
}

#[test]
fn the_norms_two_phases_give_the_whole_rows_norm() {
    let (stream, case) = (stream(), NormCase::random(DType::BF16, [3, 2560], 2560, 0));
    for tier in TIERS {
        // The margins leave the gate's rows on 4 bytes.
        let [x, z, weight] = [&case.x, &HostTensor::side_by_side(&[&case.z], 2, 4), &case.weight]
            .map(|all| all.upload(&stream).unwrap());
        let shards = [0..1280, 1280..2560];
        let norm = |columns: &std::ops::Range<usize>| {
            let z = z.view().narrow(1, columns.start + 2..columns.end + 2).unwrap();
            let [x, weight] = [(&x, 1), (&weight, 0)]
                .map(|(all, axis)| all.view().narrow(axis, columns.clone()).unwrap());
            GatedNorm::new(x, z, weight, case.epsilon).tier(tier)
        };
        let squares = shards.each_ref().map(|columns| {
            let mut own = Tensor::zeros(&stream, DType::F32, &[3]).unwrap();
            norm(columns).plan_squares(own.view_mut(), &stream).unwrap().launch().unwrap();
            own
        });
        let sums = all_reduce(&stream, &squares).upload(&stream).unwrap();
        let mut out = HostTensor::poisoned(DType::BF16, &[3, 2560]).upload(&stream).unwrap();
        for columns in &shards {
            let own = out.view_mut().narrow(1, columns.clone()).unwrap();
            let plan = norm(columns).squares(sums.view(), 2560).plan(own, &stream).unwrap();
            assert_eq!(plan.kernels().eq(["gated_norm_shard"]), tier == Tier::Tuned);
            plan.launch().unwrap();
        }
        case.verify(&download(&stream, &out), 1).unwrap();
    }
}
