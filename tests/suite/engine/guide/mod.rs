//! The example of `docs/engines.md`.

mod example;

use ferromamba::cache::StateCache;
use ferromamba::dense::DenseLinear;
use ferromamba::harness::layers::{random_mixer, run_step};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::mixer::{Batcher, BatcherConfig, Projection, Row};
use ferromamba::ssd::Batch;
use ferromamba::{DType, Stream, Tensor};

use crate::support::{assert_close, download, stream, vector};

#[test]
fn the_guide_shows_the_example_as_it_is_compiled() {
    assert!(include_str!("../../../../docs/engines.md").contains(include_str!("example.rs")));
}

fn project(stream: &Stream, projection: &Projection, x: &Tensor) -> Tensor {
    let Projection::Dense(weight, None) = projection else { panic!("{projection:?}") };
    let shape = [x.view().shape()[0], weight.view().shape()[0]];
    let mut out = Tensor::zeros(stream, DType::BF16, &shape).unwrap();
    let plan = DenseLinear::new(x.view(), weight.view(), out.view_mut()).plan(stream).unwrap();
    assert_eq!(plan.declined(), None);
    plan.launch().unwrap();
    drop(plan);
    out
}

#[test]
fn the_example_gives_what_a_mixer_does_under_a_batcher() {
    const PAGE_BYTES: usize = 80 << 10;
    let (stream, (config, cache)) = (stream(), example::configs(3));
    let mixers = [random_mixer(&stream, &config, false, 0).unwrap()];
    let (weights, mut random) = (mixers[0].weights(), Random::new(0));
    let [first, second] = [21, 70].map(|len| random.normal(DType::BF16, &[len, 128], 0.0, 1.0));

    let ours = StateCache::new(&stream, &config.cache_config(1, 2, 1)).unwrap();
    let mut batcher = Batcher::new(&stream, &mixers, ours, BatcherConfig::new(2, 99)).unwrap();
    let rows = [&first, &second]
        .map(|x| (Row::new(batcher.admit(&[]).unwrap(), &[0; 99][..x.shape[0]]), x.clone()));
    let expected =
        HostTensor::stack(&run_step(&stream, &mixers, &mut batcher, &rows, None).unwrap());

    let pages = HostTensor::poisoned(DType::U8, &[3, PAGE_BYTES]).upload(&stream).unwrap();
    let step = |decode_slots: &[i32], prompt_slot: i32, x: HostTensor| {
        let (tokens, x) = (x.shape[0], x.upload(&stream).unwrap());
        let prompt = (tokens - decode_slots.len()) as i32;
        let [decode_slots, bounds, slots] =
            [decode_slots, &[0, prompt], &[prompt_slot]].map(|table| vector(&stream, table));
        let [flags, mut out, mut workspace] = [
            (DType::U8, &[1][..]),
            (DType::BF16, &[tokens, 256]),
            (DType::U8, &[config.workspace_bytes(tokens)]),
        ]
        .map(|(dtype, shape)| Tensor::zeros(&stream, dtype, shape).unwrap());
        let step = example::Step {
            decode_slots: decode_slots.view(),
            prompts: Batch { cu_seqlens: bounds.view(), state_indices: slots.view() },
            has_initial_states: flags.view(),
        };
        // SAFETY: the pages outlive the download.
        let layer = unsafe { example::layer(&cache, pages.view().address(), PAGE_BYTES) }.unwrap();
        let (projected, buffers) =
            (project(&stream, &weights.in_proj, &x), [out.view_mut(), workspace.view_mut()]);
        example::run((&config, weights.core()), layer, step, projected.view(), buffers, &stream)
            .unwrap();
        download(&stream, &project(&stream, &weights.out_proj, &out))
    };
    let outputs = [
        step(&[], 2, first.rows(0..20)),
        step(&[2], 1, HostTensor::stack(&[first.rows(20..21), second])),
    ];
    assert_close(&HostTensor::stack(&outputs), &expected, 0.5);
}
