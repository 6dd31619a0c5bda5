//! What every test needs.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use ferromamba::harness::HostTensor;
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::ssd::{Case, Model};
use ferromamba::{Card, DType, Device, Error, Fault, Result, Stream, Tensor, Tier};
use proptest::test_runner::{Config, RngSeed};

pub const TIERS: [Tier; 2] = [Tier::Tuned, Tier::General];

/// A compute capability for each family of tuned products: `wgmma`, `mma` with e4m3, and `mma` without.
pub const FAMILIES: [u32; 3] = [90, 89, 80];

/// The compute capability whose kernels a test gets unless it names one: `FERROMAMBA_SM`, or Hopper's.
pub fn sm() -> u32 {
    std::env::var("FERROMAMBA_SM").map_or(90, |sm| sm.parse().expect("FERROMAMBA_SM is a number"))
}

/// A device that no other test has a handle to. The seed is the emulator's.
pub fn device(seed: u64) -> Device {
    device_as(Card::sm(sm()).unwrap(), seed)
}

/// A GPU keeps its own number of SMs.
fn device_as(card: Card, seed: u64) -> Device {
    if !cfg!(feature = "gpu") {
        return Device::emulating(card, seed).unwrap();
    }
    // Holding the context open spares each test its creation.
    static FIRST: OnceLock<Device> = OnceLock::new();
    FIRST.get_or_init(|| Device::cuda(0).unwrap());
    Device::cuda_posing_as(0, card).unwrap()
}

pub fn stream() -> Stream {
    seeded_stream(0)
}

pub fn seeded_stream(seed: u64) -> Stream {
    seeded_stream_of(sm(), seed)
}

/// A stream that runs the kernels which a card of this compute capability gets.
pub fn stream_of(capability: u32) -> Stream {
    seeded_stream_of(capability, 0)
}

pub fn seeded_stream_of(capability: u32, seed: u64) -> Stream {
    // On a GPU they share a device, and so its loaded kernels.
    static GPUS: Mutex<BTreeMap<u32, Device>> = Mutex::new(BTreeMap::new());
    let new = || device_as(Card::sm(capability).unwrap(), seed);
    let device = if cfg!(feature = "gpu") {
        GPUS.lock().unwrap().entry(capability).or_insert_with(new).clone()
    } else {
        new()
    };
    Stream::new(&device).unwrap()
}

pub fn stream_on(card: Card) -> Stream {
    Stream::new(&device_as(card, 0)).unwrap()
}

/// Factors for x, B, C and δ that leave the outputs inside f16's range. In turn they take out of it the state at
/// either end, `C Bᵀ` at either end, and `δ x`.
pub const F16_EXTREMES: [[f32; 4]; 5] = [
    [2e3, 2e3, 2e-4, 1.0],
    [1e-3, 1e-3, 8e3, 0.1],
    [1e-3, 2e3, 2e3, 1.0],
    [1e4, 1e-3, 1e-3, 0.1],
    [8e3, 5e-3, 5e-3, 1e3],
];

/// Makes a case's activations f16, with those factors. Its decays stay as they were, and it has no skip to hide an error.
pub fn stretch(case: &mut Case, [of_x, of_b, of_c, of_step]: [f32; 4]) {
    let times = |all: &HostTensor, dtype, factor: f32| {
        HostTensor::from_fn(dtype, &all.shape, |i| all.get(i) * factor)
    };
    let steps =
        HostTensor::from_fn(DType::F32, &case.dt.shape, |i| 0.02 * of_step * case.dt.get(i).exp());
    for (all, factor) in [(&mut case.x, of_x), (&mut case.b, of_b), (&mut case.c, of_c)] {
        *all = times(all, DType::F16, factor);
    }
    case.a = times(&case.a, DType::F32, of_step.recip());
    (case.dt, case.dt_bias, case.dt_softplus, case.d) = (steps, None, false, None);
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
