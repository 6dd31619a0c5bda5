//! What every test needs.

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use ferromamba::harness::HostTensor;
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::ssd::{Case, Model};
use ferromamba::{Card, Device, Error, Fault, Result, Stream, Tensor, Tier};
use proptest::test_runner::{Config, RngSeed};

pub const TIERS: [Tier; 2] = [Tier::Tuned, Tier::General];

/// A device that no other test has a handle to. The seed is the emulator's.
pub fn device(seed: u64) -> Device {
    if !cfg!(feature = "gpu") {
        return Device::emulator(seed).unwrap();
    }
    // Holding the context open spares each test its creation.
    static FIRST: std::sync::OnceLock<Device> = std::sync::OnceLock::new();
    FIRST.get_or_init(|| Device::cuda(0).unwrap());
    Device::cuda(0).unwrap()
}

pub fn stream() -> Stream {
    seeded_stream(0)
}

pub fn seeded_stream(seed: u64) -> Stream {
    static GPU: std::sync::OnceLock<Device> = std::sync::OnceLock::new();
    match cfg!(feature = "gpu") {
        true => Stream::new(GPU.get_or_init(|| device(0))).unwrap(),
        false => Stream::new(&device(seed)).unwrap(),
    }
}

/// A stream that runs the kernels which a card of this compute capability gets.
pub fn stream_of(capability: u32) -> Stream {
    stream_on(Card::sm(capability).unwrap())
}

/// A GPU keeps its own number of SMs.
pub fn stream_on(card: Card) -> Stream {
    let device = if cfg!(feature = "gpu") {
        Device::cuda_posing_as(0, card)
    } else {
        Device::emulating(card, 0)
    };
    Stream::new(&device.unwrap()).unwrap()
}

/// One of the suite's folders of files, wherever the suite has been unpacked.
pub fn fixtures(folder: &str) -> PathBuf {
    let in_checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("suite");
    std::env::var_os("FERROMAMBA_SUITE").map_or(in_checkout, PathBuf::from).join(folder)
}

pub fn small_case() -> Case {
    Case::random(Model::new(2, 64, 128, 1), &[70, 3], 1, 0)
}

pub fn vector(stream: &Stream, values: &[i32]) -> Tensor {
    Tensor::from_slice(stream, &[values.len()], values).unwrap()
}

pub fn download(stream: &Stream, tensor: &Tensor) -> HostTensor {
    HostTensor::download(stream, tensor.view()).unwrap()
}

/// Asserts that a layer's outputs are within this many of its bounds.
#[track_caller]
pub fn assert_close(out: &HostTensor, expected: &HostTensor, layer_bounds: f64) {
    let bound = layer_bounds * Bound::LAYER;
    Comparison::by_row(out, expected)
        .check("out", Bound { whole: bound, slice: 2.0 * bound }, None)
        .unwrap();
}

/// A property test's settings: a fixed seed, and five times the cases on a GPU.
pub fn cases(on_emulator: u32) -> Config {
    Config {
        cases: if cfg!(feature = "gpu") { 5 * on_emulator } else { on_emulator },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 40,
        ..Config::default()
    }
}

/// Asserts that a call was refused because of `expected`, with `detail` in the message.
#[track_caller]
pub fn assert_invalid<T: Debug>(result: Result<T>, expected: &str, detail: &str) {
    match result {
        Err(error @ Error::InvalidArgument { argument, .. }) => {
            assert_eq!(argument, expected, "{error}");
            assert!(error.to_string().contains(detail), "{error}");
        }
        other => panic!("expected `{expected}` to be refused, but got {other:?}"),
    }
}

/// Synchronises, and gives the rows that kernels have reported.
pub fn faults(stream: &Stream) -> Vec<(usize, Fault)> {
    match stream.synchronize() {
        Err(Error::SkippedRow { rows, .. }) => rows,
        other => other.map(|()| Vec::new()).unwrap(),
    }
}

/// Asserts that ten times the job takes far less than a hundred times as long.
#[track_caller]
pub fn assert_linear(size: usize, mut job: impl FnMut(usize) -> std::time::Duration) {
    // The best of a few, since other tests share the machine.
    let [small, large] = [size / 10, size].map(|size| (0..3).map(|_| job(size)).min().unwrap());
    assert!(large < 40 * small, "{small:?}, and then {large:?}");
}
