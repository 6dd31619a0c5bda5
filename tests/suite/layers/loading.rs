//! Folders as they are really saved, and those that cannot be loaded.

use std::path::Path;

use ferromamba::checkpoint::{Checkpoint, Conventions, LoadOptions};
use ferromamba::generate::Model;
use ferromamba::mixer::MixerConfig;
use serde_json::json;
use tempfile::TempDir;

use super::checkpoints;
use super::folders::{edit_config, edited, resave};
use super::stack::{Stack, ids};
use crate::support::{assert_close, assert_invalid, stream};
use ferromamba::DType;

/// The layers that have mixers, and the first's config.
fn load(
    folder: impl AsRef<Path>,
    conventions: Conventions,
) -> ferromamba::Result<(Vec<usize>, MixerConfig)> {
    let checkpoint = Checkpoint::open(folder)?;
    let layers = checkpoint.mixer_layers()?;
    let mixers = layers.iter().map(|&layer| {
        checkpoint.mixer(&stream(), layer, LoadOptions::default().conventions(conventions))
    });
    Ok((layers.clone(), mixers.collect::<Result<Vec<_>, _>>()?[0].config().clone()))
}

#[test]
fn each_group_is_normalised_and_the_step_size_keeps_to_its_limit() {
    const NONE: [f32; 2] = [0.0, f32::INFINITY];
    for (family, layers, groups, least) in [
        ("mamba2", &[0, 1][..], 2, 0.005),
        ("nemotron_h", &[0, 3], 2, 0.02),
        ("granite", &[1], 1, 0.0),
        ("bamba", &[0], 2, 0.0),
    ] {
        let limit = [least, f32::INFINITY];
        for (conventions, in_decode) in
            [(Conventions::default(), limit), (Conventions::Transformers, NONE)]
        {
            let (found, config) = load(checkpoints().join(family), conventions).unwrap();
            assert_eq!(
                (&found[..], config.norm_groups, config.prefill_dt_limit, config.decode_dt_limit),
                (layers, groups, limit, in_decode)
            );
        }
    }
    for (limit, expected) in [(json!([0.0, 1e308]), NONE), (json!([0.0, 100.0]), [0.0, 100.0])] {
        let folder = edited("bamba", json!({"time_step_limit": limit}));
        assert_eq!(load(&folder, Conventions::default()).unwrap().1.decode_dt_limit, expected);
    }
}

#[test]
fn older_keys_infinity_a_byte_order_mark_and_unknown_keys_change_nothing() {
    let unknown = json!({"nested": [1, {"a": null}]});
    for (family, keys) in [
        (
            "mamba2",
            json!({"time_step_limit": [0.005, "INFINITY"], "norm_before_gate": true, "rms_norm": true, "new": unknown}),
        ),
        (
            "nemotron_h",
            json!({"layers_block_type": null, "hybrid_override_pattern": "M-*M", "n_groups": 8, "mamba_n_groups": 2, "num_hidden_layers": 4}),
        ),
        (
            "granite",
            json!({"layer_types": ["attention", "mamba"], "mamba_d_head": "auto", "time_step_limit": null}),
        ),
    ] {
        let folder = edited(family, keys);
        edit_config(&folder, |text| {
            format!("\u{feff}{}", text.replace("\"INFINITY\"", "Infinity").replace('\n', "\r\n"))
        });
        assert_eq!(
            load(&folder, Conventions::Transformers).unwrap(),
            load(checkpoints().join(family), Conventions::Transformers).unwrap()
        );
    }
}

#[test]
fn the_trunk_and_the_embeddings_may_have_their_other_names() {
    let stream = stream();
    let model = |folder: &Path| {
        Model::load(&stream, &Checkpoint::open(folder).unwrap(), LoadOptions::default(), |_, _| ())
    };
    let embeddings = |model: Model| {
        (model.embeddings.view().to_vec::<ferromamba::bf16>(&stream).unwrap(), model.head.is_some())
    };
    let expected = embeddings(model(&checkpoints().join("mamba2")).unwrap());
    for (from, to) in
        [("backbone.", ""), ("embeddings", "embedding"), ("backbone.embeddings", "lm_head")]
    {
        let folder = edited("mamba2", json!({}));
        resave(&folder, |name| Some(name.replace(from, to)));
        assert!(embeddings(model(folder.path()).unwrap()) == expected && !expected.1);
    }
    let untied = model(edited("mamba2", json!({"tie_word_embeddings": false})).path());
    assert!(untied.err().unwrap().to_string().contains("`lm_head.weight` must be there"));
    assert!(
        model(&checkpoints().join("bamba")).err().unwrap().to_string().contains("only pure Mamba2")
    );
}

#[test]
fn what_is_unsupported_or_does_not_fit_is_named() {
    for (keys, expected) in [
        (json!({"model_type": "jamba"}), "but is jamba"),
        (json!({"model_type": "falcon_h1", "mamba_rms_norm": true}), "a norm before the gate"),
        (json!({"model_type": null, "ssm_cfg": {}}), "`ssm_cfg` must be Mamba2"),
        (json!({"model_type": null, "ssm_cfg": {"layer": "Mamba2", "d_ssm": 64}}), "`d_ssm`"),
        (json!({"hidden_act": "gelu"}), "activation `gelu`"),
        (json!({"rms_norm": false}), "`rms_norm` off"),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "gptq is not supported"),
        (json!({"n_groups": 3}), "`groups` must divide the 8 heads"),
        (json!({"n_groups": 0}), "`groups` must divide"),
        (json!({"conv_kernel": 9}), "`width` must be in 2..=8"),
        (json!({"num_hidden_layers": 0}), "none of its layers"),
        (json!({"num_hidden_layers": 3}), "`backbone.layers.2.mixer.A_log` must be there"),
        (json!({"use_bias": true}), "in_proj.bias` must be there"),
        (json!({"num_heads": "eight"}), "config.json: num_heads"),
        (json!({"num_hidden_layers": 1}), "no mixer in layer 1"),
        (json!({"use_conv_bias": false}), "`backbone.layers.0.mixer.conv1d.bias` must be absent"),
        (
            json!({"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}}}),
            "`transform_config`",
        ),
        // None of these sizes may be allocated.
        (json!({"num_hidden_layers": 1u64 << 60}), "only 20 tensors"),
        (json!({"state_size": 1u64 << 62}), "`state_shape` must"),
        (
            json!({"hidden_size": 2_000_000_000}),
            "in_proj.weight` must be F32, BF16 or F16, of [1544, 2000000000], but it is BF16 [1544, 32]",
        ),
    ] {
        let error =
            load(edited("mamba2", keys).path(), Conventions::default()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    let folder = edited("bamba", json!({}));
    assert_invalid(
        Checkpoint::open(&folder).unwrap().mixer(&stream(), 1, LoadOptions::default()),
        "layer",
        "[0]",
    );
    assert!(
        load(folder.path().join("model.safetensors"), Conventions::default())
            .unwrap_err()
            .to_string()
            .contains("as a folder")
    );
    resave(&folder, |name| (!name.ends_with(".D")).then(|| name.into()));
    assert!(
        load(&folder, Conventions::default())
            .unwrap_err()
            .to_string()
            .contains("`model.layers.0.mamba.D` must be there")
    );
    std::fs::remove_file(folder.path().join("config.json")).unwrap();
    assert!(
        load(&folder, Conventions::default())
            .unwrap_err()
            .to_string()
            .contains("config.json: it is missing")
    );
}

#[test]
fn a_tensor_that_would_be_left_out_is_refused() {
    let model = |folder: &TempDir| {
        let loaded = Model::load(
            &stream(),
            &Checkpoint::open(folder).unwrap(),
            LoadOptions::default(),
            |_, _| (),
        );
        loaded.err().unwrap().to_string()
    };
    for (from, to, expected) in [
        ("0.mixer.conv1d.bias", "0.mixer.in_proj.lora_A", "in_proj.lora_A` must be absent"),
        ("0.mixer.conv1d.bias", "0.mlp.weight", "0.mlp.weight` must be absent"),
        ("backbone.layers.0.mixer.conv1d.bias", "lm_head.weight", "`lm_head.weight` differs"),
    ] {
        let folder = edited("mamba2", json!({"use_conv_bias": false}));
        resave(&folder, |name| {
            Some(name.replace(from, to)).filter(|name| !name.ends_with("conv1d.bias"))
        });
        assert!(model(&folder).contains(expected), "{}", model(&folder));
    }
    let error =
        load(edited("granite", json!({"mamba_proj_bias": false})).path(), Conventions::default());
    let error = error.unwrap_err().to_string();
    assert!(error.contains("in_proj.bias` must be absent"), "{error}");
}

#[test]
fn a_config_of_200_000_brackets_is_refused() {
    let folder = edited("mamba2", json!({"deep": "HERE"}));
    edit_config(&folder, |text| {
        text.replace("\"HERE\"", &("[".repeat(200_000) + &"]".repeat(200_000)))
    });
    let error = Checkpoint::open(&folder).unwrap_err().to_string();
    assert!(error.contains("config.json") && error.contains("less than 128 deep"), "{error}");
}

#[test]
fn a_mixer_in_f16_agrees_with_the_one_in_bf16_unless_its_weights_do_not_fit() {
    let stream = stream();
    let load = |folder: &Path, dtype| {
        Checkpoint::open(folder)?.mixer(&stream, 0, LoadOptions::default().dtype(dtype))
    };
    let [bf16, f16] = [DType::BF16, DType::F16].map(|dtype| {
        Stack::with(stream.clone(), vec![load(&checkpoints().join("bamba"), dtype).unwrap()])
            .alone(&[], &ids(0..12))
    });
    assert_eq!(f16.dtype, DType::F16);
    assert_close(&f16, &bf16, 1.0);
    assert_invalid(load(&checkpoints().join("bamba"), DType::F32), "dtype", "F32");
    let huge = edited("falcon_h1", json!({"ssm_in_multiplier": 1e9}));
    let error = load(huge.path(), DType::F16).unwrap_err().to_string();
    assert!(error.contains("in_proj.weight") && error.contains("fit f16"), "{error}");
}
