//! The delta rule's mixers: under a batcher, and from folders.

use std::path::Path;

use ferromamba::cache::{Recurrence, StateCache};
use ferromamba::checkpoint::{Checkpoint, LoadOptions};
use ferromamba::harness::HostTensor;
use ferromamba::harness::accuracy::Comparison;
use ferromamba::mixer::{Batcher, BatcherConfig, DeltaMixer};
use ferromamba::{DType, Result};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::checkpoints;
use super::folders::{Tensors, edit_config, edit_tensors, edited, resave};
use super::stack::{BLOCK, Stack, ids};
use crate::support::{assert_close, assert_invalid, stream};

pub const FAMILIES: [&str; 3] = ["qwen3_next", "qwen3_5", "kimi_linear"];

/// A stack of this many copies of a folder's first mixer.
fn load(
    folder: impl AsRef<Path>,
    options: LoadOptions,
    layers: usize,
) -> Result<Stack<DeltaMixer>> {
    let (stream, checkpoint) = (stream(), Checkpoint::open(&folder)?);
    let layer = checkpoint.delta_layers()?[0];
    let mixers = (0..layers).map(|_| checkpoint.delta_mixer(&stream, layer, options));
    Ok(Stack::with(stream.clone(), mixers.collect::<Result<_>>()?))
}

fn outputs_with(folder: impl AsRef<Path>, options: LoadOptions) -> HostTensor {
    load(folder, options, 1).unwrap().alone(&[], &ids(0..12))
}

fn outputs(folder: impl AsRef<Path>) -> HostTensor {
    outputs_with(folder, LoadOptions::default())
}

/// Takes a bf16 tensor out of a file.
fn take(tensors: &mut Tensors, name: &str) -> HostTensor {
    let (_, shape, bytes) = tensors.remove(name).unwrap();
    HostTensor { dtype: DType::BF16, shape, bytes }
}

#[test]
fn a_batcher_mixes_rows_speculates_shares_prefixes_and_moves_requests() {
    for (family, state) in FAMILIES.into_iter().zip([DType::F32, DType::F16, DType::F32]) {
        let stack = load(checkpoints().join(family), LoadOptions::default(), 2).unwrap();
        let (mut batcher, text) = (stack.batcher(8, state), ids(0..40));
        let first = batcher.admit(&text[..14]).unwrap();
        stack.step(&mut batcher, &[(first, &text[..14], 0, 0)]);
        let second = batcher.admit(&text[..13]).unwrap();
        assert_eq!(batcher.tokens(second).unwrap().len(), BLOCK);
        // The first finishes a block among its drafts.
        stack.step(
            &mut batcher,
            &[(second, &text[BLOCK..13], 0, 0), (first, &[14, 15, 16, 99], 3, 2)],
        );
        stack.step(&mut batcher, &[(first, &text[17..18], 0, 0), (second, &text[13..14], 0, 0)]);
        let third = batcher.admit(&text).unwrap();
        assert_eq!(batcher.tokens(third).unwrap().len(), 2 * BLOCK);
        stack
            .step(&mut batcher, &[(third, &text[2 * BLOCK..], 0, 0), (first, &text[18..30], 0, 0)]);

        let file = batcher.cache().export(&stack.stream, &[second.slot()]).unwrap();
        let mut other = stack.batcher(1, state);
        let moved = other.import(&text[..14], &file).unwrap();
        stack.step(&mut other, &[(moved, &text[14..16], 1, 0)]);
    }
}

#[test]
fn a_batcher_refuses_another_rules_cache_and_another_models_file() {
    let stack = load(checkpoints().join("qwen3_5"), LoadOptions::default(), 1).unwrap();
    let config = stack.mixers[0].cache_config(1, 1, 1).recurrence(Recurrence::Kda);
    let cache = StateCache::new(&stack.stream, &config).unwrap();
    assert_invalid(
        Batcher::new(&stack.stream, &stack.mixers, cache, BatcherConfig::new(1, 8)),
        "cache",
        "`cache_config`",
    );

    let mut batcher = stack.batcher(1, DType::F32);
    let request = batcher.admit(&[]).unwrap();
    let file = batcher.cache().export(&stack.stream, &[request.slot()]).unwrap();
    let other = load(
        edited("qwen3_5", json!({"linear_allow_neg_eigval": true})),
        LoadOptions::default(),
        1,
    )
    .unwrap();
    let refusal = other.batcher(1, DType::F32).import(&[], &file).unwrap_err();
    assert!(refusal.to_string().contains("`model`"), "{refusal}");
}

#[test]
fn the_shards_outputs_add_up_to_the_whole_layers() {
    for folder in FAMILIES.map(|family| checkpoints().join(family)) {
        let shards =
            [0, 1].map(|rank| outputs_with(&folder, LoadOptions::default().shard(rank, 2)));
        let sum = HostTensor::from_fn(DType::F32, &shards[0].shape, |i| {
            shards[0].get(i) + shards[1].get(i)
        });
        assert_close(&sum, &outputs(&folder), 0.25);
        assert_invalid(
            load(&folder, LoadOptions::default().shard(0, 3), 1).map(drop),
            "ranks",
            "divide",
        );
    }
}

#[test]
fn projections_may_be_quantised_or_stored_in_fp8() {
    let stacked: [&[_]; 3] =
        [&["in_proj_qkvz"], &["in_proj_z", "in_proj_qkv"], &["q_proj", "k_proj", "v_proj"]];
    for (family, layers) in FAMILIES.into_iter().zip(stacked) {
        let (folder, expected) = (edited(family, json!({})), outputs(checkpoints().join(family)));
        let quantised = outputs_with(&folder, LoadOptions::default().fp8(true));
        edit_tensors(&folder, |tensors| {
            let mixer =
                tensors.keys().find_map(|name| name.strip_suffix("A_log")).unwrap().to_owned();
            for layer in layers {
                // A scale for each row, so that one which is not moved with its row shows.
                let weight = take(tensors, &format!("{mixer}{layer}.weight"));
                let scales = HostTensor::from_fn(DType::F32, &[weight.shape[0], 1], |row| {
                    (1 + row % 7) as f32 / 256.0
                });
                let codes = HostTensor::from_fn(DType::F8E4M3, &weight.shape, |i| {
                    weight.get(i) / scales.get(i / weight.shape[1])
                });
                tensors.insert(
                    format!("{mixer}{layer}.weight"),
                    (Dtype::F8_E4M3, codes.shape, codes.bytes),
                );
                tensors.insert(
                    format!("{mixer}{layer}.weight_scale"),
                    (Dtype::F32, scales.shape, scales.bytes),
                );
            }
        });
        for out in [quantised, outputs(&folder)] {
            // e4m3 costs 2.6% in each of up to four operands, and q, k, v and z all carry that.
            let error = Comparison::by_row(&out, &expected).error();
            assert!((0.01..0.15).contains(&error), "{family}: {error}");
        }
    }
}

#[test]
fn a_multimodal_folder_gives_the_same_mixer() {
    let folder = edited("qwen3_5", json!({"layer_types": null, "full_attention_interval": 2}));
    edit_config(&folder, |text| format!(r#"{{"model_type": "qwen3_5", "text_config": {text}}}"#));
    resave(&folder, |name| {
        Some(
            name.replace("model.language_model.", "model.")
                .replace("model.", "model.language_model."),
        )
    });
    assert_eq!(outputs(&folder), outputs(checkpoints().join("qwen3_5")));
}

/// Kimi's own keys, with some more.
fn kimi_with(more: Value) -> Value {
    let mut keys =
        json!({"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 3, "kda_layers": [2]});
    keys.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({"linear_attn_config": keys, "layer_types": null})
}

#[test]
fn an_output_gate_of_full_rank_equals_its_two_factors() {
    let folder = edited("kimi_linear", kimi_with(json!({"use_full_rank_gate": true})));
    edit_tensors(&folder, |tensors| {
        let name = |layer| format!("model.layers.1.self_attn.{layer}_proj.weight");
        let [narrow, wide] = ["g_a", "g_b"].map(|layer| take(tensors, &name(layer)));
        let (rank, hidden) = (narrow.shape[0], narrow.shape[1]);
        let product = HostTensor::from_fn(DType::F32, &[wide.shape[0], hidden], |i| {
            (0..rank)
                .map(|j| wide.get(i / hidden * rank + j) * narrow.get(j * hidden + i % hidden))
                .sum()
        });
        tensors.insert(name("g"), (Dtype::F32, product.shape, product.bytes));
    });
    assert_close(&outputs(&folder), &outputs(checkpoints().join("kimi_linear")), 0.25);
}

#[test]
fn each_setting_changes_the_result() {
    for (family, keys) in [
        ("qwen3_5", json!({"linear_allow_neg_eigval": true})),
        ("qwen3_5", json!({"output_gate_type": "sigmoid"})),
        ("qwen3_next", json!({"rms_norm_eps": 1e-3})),
        ("kimi_linear", kimi_with(json!({"gate_lower_bound": -5.0}))),
    ] {
        let error = Comparison::by_row(
            &outputs(edited(family, keys.clone())),
            &outputs(checkpoints().join(family)),
        )
        .error();
        assert!(error > 0.05, "{keys}: {error}");
    }
}

#[test]
fn what_cannot_be_loaded_is_named() {
    let refusal =
        |folder| load(folder, LoadOptions::default(), 1).map(drop).unwrap_err().to_string();
    for (family, keys, expected) in [
        ("mamba2", json!({}), "but is mamba2"),
        ("qwen3_5", json!({"hidden_act": "gelu"}), "`gelu`"),
        ("qwen3_5", json!({"output_gate_type": "tanh"}), "`output_gate_type`"),
        ("qwen3_5", json!({"linear_num_key_heads": 3}), "divide the 4 heads"),
        ("qwen3_next", json!({"linear_num_value_heads": 1 << 20}), "each of the 1048576 heads"),
        ("qwen3_next", json!({"linear_key_head_dim": 1 << 20}), "in_proj_qkvz.weight"),
        ("qwen3_next", json!({"layer_types": null, "num_hidden_layers": 1 << 30}), "has only"),
        ("kimi_linear", kimi_with(json!({"kda_layers": [1]})), "no mixer in layer 1"),
        ("kimi_linear", kimi_with(json!({"gate_lower_bound": 5})), "`gate_lower_bound`"),
        ("kimi_linear", kimi_with(json!({"use_full_rank_gate": true})), "g_proj.weight"),
    ] {
        let refusal = refusal(edited(family, keys));
        assert!(refusal.contains(expected), "{refusal}");
    }
    for stray in ["conv1d.bias", "out_proj.bias"] {
        let folder = edited("qwen3_next", json!({}));
        edit_tensors(&folder, |tensors| {
            tensors.insert(
                format!("model.layers.0.linear_attn.{stray}"),
                (Dtype::F32, vec![1], vec![0; 4]),
            );
        });
        assert!(refusal(folder).contains(stray));
    }
}

#[test]
fn a_mixer_in_f16_agrees_with_the_one_in_bf16() {
    for folder in FAMILIES.map(|family| checkpoints().join(family)) {
        let out = outputs_with(&folder, LoadOptions::default().dtype(DType::F16));
        assert_eq!(out.dtype, DType::F16);
        assert_close(&out, &outputs(&folder), 1.0);
    }
}
