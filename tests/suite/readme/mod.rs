//! The README's example.

mod example;

use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Outcome};
use ferromamba::ssd::Inputs;

use crate::support::stream;

#[test]
fn the_readme_shows_the_example_as_it_is_compiled() {
    assert!(include_str!("../../../README.md").contains(include_str!("example.rs")));
}

#[test]
fn the_example_is_right() {
    let stream = stream();
    let random = Case::random(Model::new(2, 64, 128, 1), &[100, 28], 0, 0);
    let case = Case {
        d: None,
        dt_bias: None,
        has_initial_states: None,
        state_indices: vec![0, 1],
        ..random
    };
    let tensors =
        [&case.x, &case.dt, &case.a, &case.b, &case.c].map(|t| t.upload(&stream).unwrap());
    let [x, dt, a, b, c] = tensors.each_ref().map(|tensor| tensor.view());
    let mut cache = StateCache::new(&stream, &CacheConfig::new(1, 2, [2, 64, 128])).unwrap();

    let out = example::prefill(&stream, &mut cache, Inputs { x, dt, a, b, c }).unwrap();
    let [out, pool] = [out.view(), cache.layer(0).unwrap().states()]
        .map(|view| HostTensor::download(&stream, view).unwrap());
    case.verify(&Outcome { out, pool }).unwrap();
}
