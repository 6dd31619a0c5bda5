//! The examples in the last release's docs must go on working. They are frozen: only an upgrade step of
//! the changelog may change one.
//!
//! They open folders by relative paths, so they have a process and a working folder of their own.

use std::sync::LazyLock;

use ferromamba::cache::{CacheConfig, ReplayConfig};
use ferromamba::harness::ssd::{Case, Model};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::ssd::Inputs;
use ferromamba::{DType, Device, Stream, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

fn stream() -> Stream {
    let device = if cfg!(feature = "gpu") { Device::cuda(0) } else { Device::emulator(0) };
    Stream::new(&device.unwrap()).unwrap()
}

/// Enters a folder that has small models under the examples' names.
fn enter_models() {
    static ENTERED: LazyLock<()> = LazyLock::new(|| {
        let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/released");
        _ = std::fs::remove_dir_all(folder);
        std::fs::create_dir_all(format!("{folder}/Qwen3-8B-FP8")).unwrap();
        std::env::set_current_dir(folder).unwrap();
        let nemotron = concat!(env!("CARGO_MANIFEST_DIR"), "/suite/layers/checkpoints/nemotron_h");
        std::os::unix::fs::symlink(nemotron, "Nemotron-H-8B").unwrap();

        let (ones, scale) = ([0x38; 128 * 128], 0.5f32.to_le_bytes());
        let tensors = ["gate", "up"].into_iter().flat_map(|name| {
            let name = format!("model.layers.0.mlp.{name}_proj.weight");
            [
                (
                    format!("{name}_scale_inv"),
                    TensorView::new(Dtype::F32, vec![1, 1], &scale).unwrap(),
                ),
                (name, TensorView::new(Dtype::F8_E4M3, vec![128, 128], &ones).unwrap()),
            ]
        });
        let file = safetensors::serialize(tensors, None).unwrap();
        std::fs::write("Qwen3-8B-FP8/model.safetensors", file).unwrap();
    });
    *ENTERED
}

/// Rows that start from zero, in the first slots, with no options. Gives their inputs too.
fn plain_case(stream: &Stream, lengths: [usize; 2]) -> (Case, [Tensor; 5]) {
    let random = Case::random(Model::new(2, 64, 128, 1), &lengths, 0, 0);
    let case = Case {
        d: None,
        dt_bias: None,
        has_initial_states: None,
        state_indices: vec![0, 1],
        ..random
    };
    let tensors =
        [&case.x, &case.dt, &case.a, &case.b, &case.c].map(|own| own.upload(stream).unwrap());
    (case, tensors)
}

fn inputs(tensors: &[Tensor; 5]) -> Inputs<'_> {
    let [x, dt, a, b, c] = tensors.each_ref().map(Tensor::view);
    Inputs { x, dt, a, b, c }
}

fn filled(stream: &Stream, shape: &[usize], value: f32) -> Tensor {
    HostTensor::from_fn(DType::BF16, shape, |_| value).upload(stream).unwrap()
}

fn download(stream: &Stream, tensor: &Tensor) -> HostTensor {
    HostTensor::download(stream, tensor.view()).unwrap()
}

mod readme {
    include!("examples/readme.rs");

    #[test]
    fn it_prefills() {
        let stream = crate::stream();
        let (case, tensors) = crate::plain_case(&stream, [100, 28]);
        let mut cache = StateCache::new(&stream, &case.cache_config()).unwrap();
        let out = prefill(&stream, &mut cache, crate::inputs(&tensors)).unwrap();
        case.verify_outputs(&crate::download(&stream, &out)).unwrap();
    }
}

mod cache {
    include!("examples/cache.rs");

    #[test]
    fn it_forks() {
        assert_eq!(fork(&crate::stream()).unwrap(), [1, 2]);
    }
}

mod decode {
    include!("examples/decode.rs");

    #[test]
    fn it_steps_and_accepts() {
        let stream = crate::stream();
        let (case, tensors) = crate::plain_case(&stream, [4, 4]);
        let config = crate::CacheConfig::new(1, 2, [2, 64, 128])
            .replay(crate::ReplayConfig::new(1).max_tokens(4));
        let mut cache = StateCache::new(&stream, &config).unwrap();
        let [slots, none] = [[0, 1], [0, 0]]
            .map(|values| crate::Tensor::from_slice(&stream, &[2], &values).unwrap());
        // With nothing accepted, the second step starts where the first did.
        for _ in 0..2 {
            let mut out = crate::filled(&stream, &case.x.shape, f32::NAN);
            step(&stream, &mut cache, crate::inputs(&tensors), slots.view(), out.view_mut())
                .unwrap();
            accept(&stream, &mut cache, slots.view(), none.view()).unwrap();
            case.verify_outputs(&crate::download(&stream, &out)).unwrap();
        }
    }
}

#[expect(unused_must_use, reason = "it has one row, and so needs no order of tokens")]
mod layers {
    include!("examples/layers.rs");

    #[test]
    fn it_serves_a_prompt() {
        crate::enter_models();
        let (stream, checkpoint) = (crate::stream(), Checkpoint::open("Nemotron-H-8B").unwrap());
        let mixer =
            checkpoint.mixer(&stream, checkpoint.mixer_layers().unwrap()[0], Default::default());
        let shape = [9, mixer.unwrap().config().hidden];
        let x = crate::Random::new(0)
            .normal(crate::DType::BF16, &shape, 0.0, 1.0)
            .upload(&stream)
            .unwrap();
        let mut out = crate::filled(&stream, &shape, f32::NAN);
        serve(&stream, &[7; 9], x.view(), out.view_mut()).unwrap();
        assert!(crate::download(&stream, &out).to_f32().into_iter().all(f32::is_normal));
    }
}

mod linear {
    include!("examples/linear.rs");

    #[test]
    fn it_multiplies() {
        crate::enter_models();
        let stream = crate::stream();
        let out = gate_and_up(&stream, crate::filled(&stream, &[3, 128], 7.0).view()).unwrap();
        assert_eq!(crate::download(&stream, &out).to_f32(), [448.0; 3 * 256]);
    }
}

mod quantization {
    include!("examples/quantization.rs");

    #[test]
    fn it_quantises() {
        let stream = crate::stream();
        let out = quantize(&stream, crate::filled(&stream, &[3, 256], 7.0).view()).unwrap();
        assert_eq!(crate::download(&stream, &out.codes).to_f32(), [448.0; 3 * 256]);
        assert_eq!(crate::download(&stream, &out.scales).to_f32(), [1.0 / 64.0; 3 * 2]);
    }
}
