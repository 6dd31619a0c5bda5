//! Loading FP8 layers from safetensors.

use std::fs;
use std::path::Path;

use ferromamba::checkpoint::Checkpoint;
use ferromamba::fp8::{Linear, LinearParams, Scaling, WeightScaling};
use ferromamba::harness::HostTensor;
use ferromamba::harness::fp8::{HostQuantized, LinearCase};
use ferromamba::{DType, Result, Stream, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::{TempDir, tempdir};

use super::normal;
use crate::support::stream;

pub type Entry = (String, Dtype, HostTensor);

pub fn floats(name: &str, shape: &[usize], values: &[f32]) -> Entry {
    (name.into(), Dtype::F32, HostTensor::new(shape, values))
}

pub fn weight(layer: &str, shape: [usize; 2]) -> Entry {
    (format!("{layer}.weight"), Dtype::F8_E4M3, normal(&shape).cast(DType::F8E4M3))
}

fn save(path: &Path, entries: &[Entry]) {
    let views = entries.iter().map(|(name, dtype, t)| {
        (name, TensorView::new(*dtype, t.shape.clone(), &t.bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

pub fn folder(entries: &[Entry]) -> TempDir {
    let folder = tempdir().unwrap();
    save(&folder.path().join("model.safetensors"), entries);
    folder
}

pub fn load(stream: &Stream, folder: &TempDir, layers: &[&str]) -> Result<LinearParams> {
    Checkpoint::open(folder.path())?.linear(stream, layers)
}

pub fn values(stream: &Stream, tensor: &Tensor) -> Vec<f32> {
    tensor.view().to_vec(stream).unwrap()
}

#[track_caller]
pub fn assert_names(result: Result<LinearParams>, parts: &[&str]) {
    let error = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn sharded_projections_stack_and_run() {
    let (stream, folder) = (stream(), tempdir().unwrap());
    let first =
        [weight("q", [128, 144]), weight("k", [72, 144]), floats("k.bias", &[72], &[3.0; 72])];
    let second = [
        floats("q.weight_scale_inv", &[1, 2], &[1.0, 2.0]),
        floats("q.weight_scale", &[1, 2], &[9.0, 9.0]),
        (
            "k.weight_scale".into(),
            Dtype::BF16,
            HostTensor::new(&[1, 2], &[4f32, 0.5]).cast(DType::BF16),
        ),
    ];
    let mut map = serde_json::Map::new();
    for (file, entries) in [("a.safetensors", &first), ("b.safetensors", &second)] {
        save(&folder.path().join(file), entries);
        map.extend(entries.iter().map(|(name, ..)| (name.clone(), file.into())));
    }
    fs::write(
        folder.path().join("model.safetensors.index.json"),
        serde_json::json!({"weight_map": map}).to_string(),
    )
    .unwrap();
    fs::write(folder.path().join("unlisted.safetensors"), "not read").unwrap();

    let params = load(&stream, &folder, &["q", "k"]).unwrap();
    let expected = HostQuantized {
        codes: HostTensor {
            shape: vec![200, 144],
            bytes: [&*first[0].2.bytes, &first[1].2.bytes].concat(),
            dtype: DType::F8E4M3,
        },
        scales: HostTensor::new(&[2, 2], &[1f32, 2.0, 4.0, 0.5]),
    };
    assert_eq!(HostQuantized::download(&stream, params.weight.view()).unwrap(), expected);

    let bias = Some(HostTensor::from_fn(DType::F32, &[200], |n| if n < 128 { 0.0 } else { 3.0 }));
    let case = LinearCase {
        bias,
        ..LinearCase::new(params.config(), normal(&[5, 144]), expected, None).unwrap()
    };
    let layer = Linear::new(stream.device(), params.config()).unwrap();
    let mut call = case.upload(&stream, &layer, 0).unwrap();
    call.params = params;
    call.plan(&stream, &layer, false).unwrap().launch().unwrap();
    case.verify(&call.outcome(&stream).unwrap()).unwrap();
}

#[test]
fn e8m0_scales_are_powers_of_two() {
    let stream = stream();
    let scales = (
        "l.weight_scale_inv".into(),
        Dtype::F8_E8M0,
        HostTensor::new(&[1, 4], &[127u8, 120, 254, 0]),
    );
    let params = load(&stream, &folder(&[weight("l", [8, 512]), scales]), &["l"]).unwrap();
    assert_eq!(
        values(&stream, &params.weight.scales),
        [1.0, 1.0 / 128.0, 2f32.powi(127), f32::MIN_POSITIVE / 2.0]
    );
}

#[test]
fn other_scalings_load_with_their_input_scales() {
    let stream = stream();
    let folder = folder(&[
        weight("a", [2, 16]),
        floats("a.weight_scale", &[], &[2.0]),
        floats("a.input_scale", &[], &[0.25]),
        weight("b", [3, 16]),
        floats("b.weight_scale", &[1], &[5.0]),
        floats("b.input_scale", &[1], &[0.5]),
        weight("c", [2, 16]),
        floats("c.weight_scale", &[2, 1], &[7.0, 8.0]),
        floats("c.input_scale_ub", &[1], &[1200.0]),
    ]);
    let scalings = |params: &LinearParams| {
        (params.config().weight_scaling, params.config().activation_scaling)
    };
    assert_eq!(
        scalings(&load(&stream, &folder, &["a"]).unwrap()),
        (WeightScaling::PerTensor, Scaling::Static)
    );

    let stacked = load(&stream, &folder, &["a", "b"]).unwrap();
    assert_eq!(scalings(&stacked), (WeightScaling::PerChannel, Scaling::Static));
    assert_eq!(values(&stream, &stacked.weight.scales), [2.0, 2.0, 5.0, 5.0, 5.0]);
    assert_eq!(values(&stream, &stacked.input_scale.unwrap()), [0.5]);

    let bounded = load(&stream, &folder, &["c"]).unwrap();
    assert_eq!(scalings(&bounded), (WeightScaling::PerChannel, Scaling::PerToken));
    assert_eq!(values(&stream, &bounded.input_scale_ub.unwrap()), [1200.0]);
    assert_names(load(&stream, &folder, &["a", "c"]), &["`a.input_scale_ub`", "missing"]);
}

#[test]
fn errors_name_the_file_the_tensor_and_what_was_expected() {
    let stream = stream();
    let (w, scales) =
        (|| weight("l", [130, 16]), || floats("l.weight_scale_inv", &[2, 1], &[1.0; 2]));
    let try_load = |entries: &[Entry], layers: &[&str]| load(&stream, &folder(entries), layers);
    let file = "model.safetensors";
    assert_names(try_load(&[w(), scales()], &["m"]), &["`m.weight`", "missing"]);
    assert_names(try_load(&[w()], &["l"]), &["`l.weight_scale_inv`", "`weight_scale`", "missing"]);
    assert_names(
        try_load(&[w(), floats("l.weight_scale_inv", &[1, 2], &[1.0; 2])], &["l"]),
        &[file, "`l.weight_scale_inv`", "[2, 1]", "[1, 2]"],
    );
    assert_names(
        try_load(&[w(), floats("l.weight_scale", &[3], &[1.0; 3])], &["l"]),
        &[file, "[130, 1]", "[3]"],
    );
    assert_names(
        try_load(&[floats("l.weight", &[1, 1], &[1.0])], &["l"]),
        &[file, "F8_E4M3", "F32"],
    );
    assert_names(
        try_load(&[w(), scales(), floats("l.bias", &[1], &[1.0])], &["l"]),
        &[file, "`l.bias`", "[130]"],
    );
    assert_names(
        try_load(&[w(), scales(), floats("l.input_scale", &[], &[1.0])], &["l"]),
        &[file, "`l.input_scale`", "dynamic"],
    );
    assert_names(
        try_load(&[w(), scales()], &["l", "l"]),
        &[file, "`l.weight`", "multiple of 128 rows"],
    );

    let folder = folder(&[w(), scales()]);
    let path = folder.path().join(file);
    let whole = fs::read(&path).unwrap();
    let damaged: [(&[u8], &[&str]); 4] = [
        (
            &whole[..whole.len() - 1],
            &[file, "`l.weight`", &format!("end at byte {}", whole.len()), "truncated"],
        ),
        (&whole[..20], &[file, "truncated"]),
        (b"", &[file, "truncated"]),
        (b"version https://git-lfs.github.com/spec/v1\n", &[file, "git lfs pull"]),
    ];
    for (bytes, parts) in damaged {
        fs::write(&path, bytes).unwrap();
        assert_names(load(&stream, &folder, &["l"]), parts);
    }
    fs::remove_file(path).unwrap();
    assert_names(load(&stream, &folder, &["l"]), &["no .safetensors file"]);
}

#[test]
fn the_config_is_read_as_it_is_really_saved_and_obeyed() {
    let stream = stream();
    let head = ("lm_head.weight".into(), Dtype::BF16, normal(&[2, 2]));
    let folder =
        folder(&[weight("m.l", [8, 16]), floats("m.l.weight_scale", &[1, 1], &[1.0]), head]);
    let configure = |fields: &str| {
        let text = format!(
            "\u{feff}{{\"time_step_limit\": [0.0, Infinity],\r\n\"quantization_config\": {{{fields}}}}}"
        );
        fs::write(folder.path().join("config.json"), text).unwrap();
        load(&stream, &folder, &["m.l"])
    };
    let blocks = r#""quant_method": "fp8", "weight_block_size": [128, 128]"#;
    assert_eq!(
        configure(&format!(r#"{blocks}, "modules_to_not_convert": null"#)).unwrap().weight_scaling,
        WeightScaling::Block
    );
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert!(checkpoint.is_quantized("m.l") && !checkpoint.is_quantized("lm_head"));
    let head = checkpoint.tensor(&stream, "lm_head.weight").unwrap();
    assert_eq!(HostTensor::download(&stream, head.view()).unwrap(), normal(&[2, 2]));

    assert_names(
        configure(&format!(r#"{blocks}, "activation_scheme": "static""#)),
        &["config.json", "dynamic"],
    );
    assert_names(configure(r#""weight_block_size": [64, 64]"#), &["config.json", "[64, 64]"]);
    assert_names(configure(r#""activation_scheme": "static""#), &["`m.l.input_scale`", "missing"]);
    assert_names(configure("oops"), &["config.json"]);
    configure(r#""ignored_layers": ["m.l"]"#).unwrap();
    assert!(!Checkpoint::open(folder.path()).unwrap().is_quantized("m.l"));
}

#[test]
fn opening_takes_time_in_proportion_to_the_tensors() {
    let folders = [16, 160].map(|shards| {
        let (folder, mut map) = (tempdir().unwrap(), serde_json::Map::new());
        for shard in 0..shards {
            let file = format!("{shard}.safetensors");
            let entries: Vec<_> =
                (0..100).map(|i| floats(&format!("{shard}.{i}"), &[], &[0.0])).collect();
            save(&folder.path().join(&file), &entries);
            map.extend(entries.into_iter().map(|(name, ..)| (name, file.clone().into())));
        }
        let index = serde_json::json!({"weight_map": map}).to_string();
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        folder
    });
    crate::support::assert_linear(160, |shards| {
        let start = std::time::Instant::now();
        Checkpoint::open(&folders[shards / 160]).unwrap().tensor(&stream(), "15.99").unwrap();
        start.elapsed()
    });
}
