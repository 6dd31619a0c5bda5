//! Each quantiser's way of saying how a layer is stored.

use ferromamba::checkpoint::Checkpoint;
use ferromamba::fp8::{LinearParams, Scaling, WeightScaling};
use ferromamba::{Result, Tensor};
use serde_json::{Value, json};

use super::checkpoint::{assert_names, floats, folder, load, values, weight};
use crate::support::stream;

/// A tensor's name within the layer, and its shape. All its values are 2.
type Scale = (&'static str, &'static [usize]);

const BY_TENSOR: Scale = ("weight_scale", &[]);
const BY_CHANNEL: Scale = ("weight_scale", &[130, 1]);
const BY_BLOCK: Scale = ("weight_scale", &[2, 1]);
const INPUT: Scale = ("input_scale", &[1]);

fn saved(config: &Value, scales: &[Scale]) -> tempfile::TempDir {
    let scale = |&(name, shape): &Scale| {
        floats(&format!("m.up.{name}"), shape, &vec![2.0; shape.iter().product()])
    };
    let folder =
        folder(&scales.iter().map(scale).chain([weight("m.up", [130, 16])]).collect::<Vec<_>>());
    let (file, text) = match config.get("quantization") {
        Some(_) => ("hf_quant_config.json", config.clone()),
        None => ("config.json", json!({"quantization_config": config})),
    };
    std::fs::write(folder.path().join(file), text.to_string()).unwrap();
    folder
}

fn params(config: &Value, scales: &[Scale]) -> Result<LinearParams> {
    load(&stream(), &saved(config, scales), &["m.up"])
}

fn compressed(weights: Value, activations: Value) -> Value {
    let fp8 = |mut arguments: Value| {
        if let Some(arguments) = arguments.as_object_mut() {
            arguments.entry("type").or_insert("float".into());
        }
        arguments
    };
    json!({
        "quant_method": "compressed-tensors",
        "ignore": ["lm_head", "re:.*gate$"],
        "transform_config": {},
        "sparsity_config": {},
        "config_groups": {
            "a": {"targets": ["Linear"], "weights": {"num_bits": 4}},
            "b": {"targets": ["re:m\\.(?!down)"], "weights": fp8(weights), "input_activations": fp8(activations)},
        },
    })
}

#[test]
fn every_quantisers_layout_gives_its_scalings() {
    use Scaling::{PerGroup, PerToken, Static};
    use WeightScaling::{Block, PerChannel, PerTensor};
    let mistral =
        json!({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null});
    let blocks = json!({"strategy": "block", "block_structure": [128, 128]});
    let mixed = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m.up": {"quant_algo": "fp8_pb_wo"}}});
    let cases: [(Value, &[Scale], _, _); 10] = [
        (
            mistral.clone(),
            &[("weight_scale_inv", &[]), ("activation_scale", &[])],
            PerTensor,
            Static,
        ),
        (
            mistral,
            &[("qscale_weight", &[]), ("qscale_act", &[]), ("k_scale", &[])],
            PerTensor,
            Static,
        ),
        (
            json!({"quant_method": "fp8", "activation_scheme": "Dynamic"}),
            &[BY_TENSOR],
            PerTensor,
            PerToken,
        ),
        (
            json!({"weight_block_size": [128, 128], "fmt": "e4m3"}),
            &[("scale", &[2, 1])],
            Block,
            PerGroup(128),
        ),
        (compressed(json!({}), json!({})), &[BY_TENSOR, INPUT], PerTensor, Static),
        (
            compressed(
                json!({"strategy": "channel"}),
                json!({"strategy": "token", "dynamic": true}),
            ),
            &[BY_CHANNEL],
            PerChannel,
            PerToken,
        ),
        (
            compressed(blocks, json!({"group_size": 128, "dynamic": true})),
            &[BY_BLOCK],
            Block,
            PerGroup(128),
        ),
        (json!({"quantization": {"quant_algo": "FP8"}}), &[BY_TENSOR, INPUT], PerTensor, Static),
        (
            json!({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
            &[("weight_scale", &[130])],
            PerChannel,
            PerToken,
        ),
        (mixed, &[("weight_scale", &[2, 1, 1, 1])], Block, PerGroup(128)),
    ];
    for (config, scales, weights, activations) in cases {
        let found = params(&config, scales).unwrap().config();
        assert_eq!(
            (found.weight_scaling, found.activation_scaling, found.ue8m0),
            (weights, activations, false),
            "{config}"
        );
    }
    let ue8m0 =
        json!({"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]});
    assert!(params(&ue8m0, &[BY_BLOCK]).unwrap().config().ue8m0);
}

#[test]
fn the_bound_comes_from_the_config_or_a_tensor_or_is_fbgemms_default() {
    let (stream, stored) = (stream(), ("input_scale_ub", &[1][..]));
    for (config, scales, expected) in [
        (
            json!({"quant_method": "fbgemm_fp8", "activation_scale_ub": 900}),
            &[BY_CHANNEL][..],
            Some(900.0),
        ),
        (json!({"quant_method": "fbgemm_fp8"}), &[BY_CHANNEL], Some(1200.0)),
        (json!({"quant_method": "fbgemm_fp8"}), &[BY_CHANNEL, stored], Some(2.0)),
        (json!({"quant_method": "fp8"}), &[BY_CHANNEL], None),
    ] {
        let bound = load(&stream, &saved(&config, scales), &["m.up"]).unwrap().input_scale_ub;
        assert_eq!(bound.map(|bound: Tensor| values(&stream, &bound)[0]), expected);
    }
}

#[test]
fn what_changes_the_result_and_is_not_supported_is_named() {
    let with = |key: &str, value| {
        let mut config = compressed(json!({}), json!({}));
        config[key] = value;
        config
    };
    let cases: [(Value, &[Scale], &str); 17] = [
        (json!({"quant_method": "mxfp8"}), &[BY_TENSOR], "mxfp8"),
        (json!({"fmt": "e5m2"}), &[BY_TENSOR], "`fmt`"),
        (json!({"scale_fmt": "ue4m3"}), &[BY_BLOCK], "`scale_fmt`"),
        (json!({"scale_fmt": "ue8m0"}), &[BY_TENSOR], "ue8m0"),
        (
            json!({"activation_scale_ub": 9}),
            &[BY_CHANNEL, ("input_scale_ub", &[])],
            "`activation_scale_ub`",
        ),
        (json!({"activation_scale_ub": 9}), &[BY_TENSOR, INPUT], "bound"),
        (json!({}), &[BY_TENSOR, ("pre_quant_scale", &[16])], "pre_quant_scale"),
        (json!({}), &[BY_TENSOR, ("weight_zero_point", &[])], "weight_zero_point"),
        (json!({"quantization": {"quant_algo": "NVFP4"}}), &[BY_TENSOR], "NVFP4"),
        (json!({"quant_algo": "W8A16_FP8"}), &[BY_TENSOR], "W8A16_FP8"),
        (
            with("transform_config", json!({"config_groups": {"u": {}}})),
            &[BY_TENSOR, INPUT],
            "`transform_config`",
        ),
        (
            with("sparsity_config", json!({"format": "sparse-24-bitmask"})),
            &[BY_TENSOR, INPUT],
            "sparse-24",
        ),
        (compressed(json!({}), Value::Null), &[BY_TENSOR, INPUT], "not quantised"),
        (compressed(json!({}), json!({"type": "int"})), &[BY_TENSOR, INPUT], "8-bit int"),
        (compressed(json!({}), json!({"symmetric": false})), &[BY_TENSOR, INPUT], "`symmetric`"),
        (compressed(json!({"group_size": 32}), json!({})), &[BY_TENSOR, INPUT], "`group` strategy"),
        (compressed(json!({}), json!({})), &[BY_TENSOR], "`m.up.input_scale`"),
    ];
    for (config, scales, expected) in cases {
        assert_names(params(&config, scales), &[expected]);
    }
}

#[test]
fn each_quantiser_leaves_layers_out_in_its_own_way() {
    let mut ignoring = compressed(json!({}), json!({}));
    ignoring["ignore"] = json!(["re:.*up$"]);
    for (config, expected) in [
        (compressed(json!({}), json!({})), true),
        (ignoring, false),
        (json!({"modules_to_not_convert": ["u", "m.up.x"]}), true),
        (json!({"modules_to_not_convert": ["up"]}), false),
        (json!({"quantization": {"quant_algo": "FP8", "exclude_modules": ["m.u*"]}}), false),
    ] {
        assert_eq!(
            Checkpoint::open(saved(&config, &[])).unwrap().is_quantized("m.up"),
            expected,
            "{config}"
        );
    }
}

#[test]
fn a_scheme_with_no_activations_is_weight_only() {
    for (weights, scale) in [(json!({}), BY_TENSOR), (json!({"strategy": "channel"}), BY_CHANNEL)] {
        let config = params(&compressed(weights, Value::Null), &[scale]).unwrap().config();
        assert!(config.weight_only);
        ferromamba::fp8::Linear::new(stream().device(), config).unwrap();
    }
}
