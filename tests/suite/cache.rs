//! The state cache, and gather and scatter.

use ferromamba::cache::{CacheConfig, Gather, Scatter, StateCache};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Error, Fault, Stream, Tensor};
use proptest::prelude::*;

use crate::support::{assert_invalid, cases, stream};

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn states(stream: &Stream, cache: &StateCache, layer: usize) -> HostTensor {
    HostTensor::download(stream, cache.layer(layer).unwrap().states()).unwrap()
}

#[test]
fn a_slot_is_handed_out_with_nothing_of_its_last_user() {
    use ferromamba::cache::{ConvConfig, ReplayConfig};
    let (made_on, stream) = {
        let first = stream();
        (Stream::new(first.device()).unwrap(), first)
    };
    let config = CacheConfig::new(2, 2, [1, 8, 8]).dtype(DType::I8).replay(ReplayConfig::new(1));
    let mut cache =
        StateCache::new(&made_on, &config.conv(ConvConfig::new(8, 4).max_tokens(1))).unwrap();
    let [mut slot, other] = [(); 2].map(|()| cache.allocate().unwrap());
    let empty = cache.export(&stream, &[slot]).unwrap();
    for layer in 0..2 {
        let mut layer = cache.layer_mut(layer).unwrap();
        let fill = |view: ferromamba::ViewMut| {
            HostTensor::poisoned(view.view().dtype(), view.view().shape())
                .write_to(&stream, view)
                .unwrap()
        };
        fill(layer.reborrow().states());
        fill(layer.reborrow().scales().unwrap());
        fill(layer.conv_states().unwrap());
    }
    let used = cache.export(&stream, &[other]).unwrap();
    for waits in [true, false] {
        // These are still running when the slot is freed.
        (0..20).for_each(|_| cache.copy(&stream, other, slot).unwrap());
        cache.free(slot).unwrap();
        slot = if waits { cache.allocate() } else { cache.allocate_on(&stream) }.unwrap();
        assert!(cache.export(&stream, &[slot]).unwrap() == empty && used != empty);
    }
    assert!(cache.export(&stream, &[other]).unwrap() == used);

    cache.free(slot).unwrap();
    for refusal in [
        stream.capture(|| cache.allocate().map(drop)),
        stream.capture(|| cache.allocate_on(&stream).map(drop)),
    ] {
        assert!(matches!(refusal, Err(Error::Capturing { .. })), "{refusal:?}");
    }
    assert_eq!(cache.available(), 1);
}

#[test]
fn more_slots_or_layers_than_the_limit_are_refused() {
    let new = |layers, slots| StateCache::new(&stream(), &CacheConfig::new(layers, slots, [1; 3]));
    assert_invalid(new(1, 400_000_000), "slots", "1..=16777216");
    assert_invalid(new(400_000_000, 1), "layers", "1..=65536");
}

#[test]
fn slots_run_out_and_come_back() {
    let mut cache =
        StateCache::new(&stream(), &CacheConfig::new(1, 3, [1, 1, 1]).null_slot(0)).unwrap();
    let (first, second) = (cache.allocate().unwrap(), cache.allocate().unwrap());
    assert_eq!(cache.indices(&[first, second]).unwrap(), [1, 2]);
    assert!(matches!(cache.allocate(), Err(Error::CacheFull { capacity: 2, .. })));

    cache.free(first).unwrap();
    assert_eq!(cache.available(), 1);
    let reused = cache.allocate().unwrap();
    assert_eq!(cache.indices(&[reused]).unwrap(), [1]);
}

#[test]
fn stale_foreign_and_repeated_handles_are_refused() {
    let (stream, config) = (stream(), CacheConfig::new(1, 2, [1, 1, 1]));
    let mut cache = StateCache::new(&stream, &config).unwrap();
    let stale = cache.allocate().unwrap();
    cache.free(stale).unwrap();
    assert!(matches!(cache.free(stale), Err(Error::StaleSlot { index: 0, .. })));

    let live = cache.allocate().unwrap();
    let uses = [
        cache.free(stale),
        cache.reset(&stream, stale),
        cache.copy(&stream, stale, live),
        cache.copy(&stream, live, stale),
        cache.indices(&[stale]).map(drop),
    ];
    assert!(uses.iter().all(|result| matches!(result, Err(Error::StaleSlot { .. }))), "{uses:?}");
    assert_eq!(cache.available(), 1);

    assert!(matches!(cache.indices(&[live, live]), Err(Error::DuplicateSlot { index: 0, .. })));
    let foreign = StateCache::new(&stream, &config).unwrap().allocate().unwrap();
    assert!(matches!(cache.free(foreign), Err(Error::ForeignSlot { .. })));
}

#[test]
fn bad_configurations_are_refused() {
    let stream = stream();
    let good = || CacheConfig::new(2, 3, [2, 2, 2]);
    let new = |config: CacheConfig| StateCache::new(&stream, &config);
    assert_invalid(new(CacheConfig::new(0, 3, [2, 2, 2])), "layers", "got 0");
    assert_invalid(new(CacheConfig::new(2, 0, [2, 2, 2])), "slots", "got 0");
    assert_invalid(new(CacheConfig::new(2, 3, [2, 0, 2])), "state_shape", "[2, 0, 2]");
    assert_invalid(new(CacheConfig::new(2, 3, [usize::MAX; 3])), "state_shape", "elements");
    assert_invalid(new(good().dtype(DType::I32)), "dtype", "I32");
    assert_invalid(new(good().null_slot(3)), "null_slot", "below the 3 slots");
    assert_invalid(new(good().slot_stride_bytes(28)), "slot_stride_bytes", "at least a state's 32");
    assert_invalid(new(good().slot_stride_bytes(34)), "slot_stride_bytes", "multiple of 4");
    assert_invalid(new(good()).unwrap().layer(2), "layer", "2 layers");

    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
    let over = |mut second: Tensor, dstate_stop| {
        let mut first = zeros(DType::F32, &[3, 2, 2, 2]);
        let second = second.view_mut().narrow(3, 0..dstate_stop).unwrap().narrow(1, 0..2).unwrap();
        StateCache::over(&stream, &good(), vec![first.view_mut(), second]).map(drop)
    };
    over(zeros(DType::F32, &[3, 2, 2, 2]), 2).unwrap();
    assert_invalid(over(zeros(DType::F32, &[3, 2, 2, 3]), 3), "layers", "the shape [3, 2, 2, 2]");
    assert_invalid(over(zeros(DType::F32, &[3, 2, 2, 3]), 2), "layers", "densely");
    assert_invalid(over(zeros(DType::F32, &[3, 3, 2, 2]), 2), "layers", "slot stride of 32");
    assert_invalid(over(zeros(DType::F16, &[3, 2, 2, 2]), 2), "layers", "type");
    assert_invalid(StateCache::over(&stream, &good(), vec![]), "layers", "number 2");
}

#[test]
fn an_owned_cache_starts_as_zeros_and_pads_its_slots() {
    let stream = stream();
    let cache = StateCache::new(&stream, &CacheConfig::new(2, 3, [1, 3, 5])).unwrap();
    assert_eq!(cache.layer(1).unwrap().states().strides(), [64, 15, 5, 1]);
    assert_eq!(states(&stream, &cache, 1).to_f32(), [0.0; 45]);
}

#[test]
fn gather_and_scatter_skip_bad_rows_and_run_good_ones() {
    let stream = stream();
    let mut cache = StateCache::new(&stream, &CacheConfig::new(1, 2, [1, 1, 1])).unwrap();
    let indices = Tensor::from_slice(&stream, &[3], &[1i64, (1 << 32) + 1, 2]).unwrap();
    let mut dense = Tensor::from_slice(&stream, &[3, 1, 1, 1], &[5f32, 6.0, 7.0]).unwrap();
    let assert_skipped = || {
        let result = stream.synchronize();
        assert!(
            matches!(result, Err(Error::SkippedRow { row: 1, fault: Fault::SlotOutOfRange, .. })),
            "{result:?}"
        );
    };

    Scatter::new(dense.view(), indices.view(), cache.layer_mut(0).unwrap())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    assert_skipped();
    assert_eq!(states(&stream, &cache, 0).to_f32(), [0.0, 5.0]);

    Gather::new(cache.layer(0).unwrap(), indices.view(), dense.view_mut())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    assert_skipped();
    assert_eq!(dense.view().to_vec::<f32>(&stream).unwrap(), [5.0, 0.0, 0.0]);

    let short = dense.view_mut().narrow(0, 0..2).unwrap();
    assert_invalid(
        Gather::new(cache.layer(0).unwrap(), indices.view(), short).plan(&stream),
        "states",
        "[3, 1, 1, 1]",
    );
}

#[test]
fn slots_past_four_gigabytes_are_copied_gathered_and_scattered() {
    let stream = stream();
    let config = CacheConfig::new(1, 4097, [1, 2, 4]).slot_stride_bytes(4 << 20);
    let mut cache = StateCache::new(&stream, &config).unwrap();
    let slots: Vec<_> = (0..4097).map(|_| cache.allocate().unwrap()).collect();
    let values = Random::new(0).normal(DType::F32, &[2, 1, 2, 4], 0.0, 1.0);
    let mut dense = values.upload(&stream).unwrap();
    let indices = Tensor::from_slice(&stream, &[2], &[0, 2048]).unwrap();

    Scatter::new(dense.view(), indices.view(), cache.layer_mut(0).unwrap())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    cache.copy(&stream, slots[2048], slots[4096]).unwrap();
    cache.reset(&stream, slots[2048]).unwrap();
    let after = states(&stream, &cache, 0);
    assert_eq!(
        [after.row(0), after.row(2048), after.row(4096)],
        [values.row(0), &[0; 32], values.row(1)]
    );

    let indices = Tensor::from_slice(&stream, &[2], &[4096, 0]).unwrap();
    Gather::new(cache.layer(0).unwrap(), indices.view(), dense.view_mut())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    assert_eq!(
        HostTensor::download(&stream, dense.view()).unwrap().bytes,
        [values.row(1), values.row(0)].concat()
    );
}

/// A state's shape, and how many foreign elements come before it in each page.
fn page_layouts() -> impl Strategy<Value = ([usize; 3], usize)> {
    let shapes = prop_oneof![[1..4usize, 1..9, 1..9], Just([3, 40, 72]), Just([3, 41, 71])];
    (shapes, prop::sample::select(vec![0, 1, 3, 8]))
}

fn over_pages<'m>(
    stream: &Stream,
    config: &CacheConfig,
    pages: &'m mut [Tensor],
    margin: usize,
) -> StateCache<'m> {
    let layer = |pages: &'m mut Tensor| {
        let width = pages.view().shape()[1];
        pages
            .view_mut()
            .narrow(1, margin..width)
            .unwrap()
            .unflatten(1, &config.state_shape)
            .unwrap()
    };
    StateCache::over(stream, config, pages.iter_mut().map(layer).collect()).unwrap()
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn copy_and_reset_change_one_slot_of_every_layer(
        (shape, margin) in page_layouts(),
        dtype in prop::sample::select(&FLOATS),
    ) {
        let (stream, mut random) = (stream(), Random::new(1));
        let mut layers = [(); 3].map(|()| random.normal(dtype, &[4, shape.iter().product()], 0.0, 1.0));
        let paged = |states: &HostTensor| HostTensor::side_by_side(&[states], margin, 0);
        let mut pages = layers.each_ref().map(|states| paged(states).upload(&stream).unwrap());

        let mut cache = over_pages(&stream, &CacheConfig::new(3, 4, shape).dtype(dtype), &mut pages, margin);
        let slots = [(); 4].map(|()| cache.allocate().unwrap());
        for (index, states) in layers.iter().enumerate() {
            states.write_to(&stream, cache.layer_mut(index).unwrap().states()).unwrap();
        }
        cache.copy(&stream, slots[1], slots[3]).unwrap();

        cache.copy(&stream, slots[0], slots[0]).unwrap();
        cache.reset(&stream, slots[1]).unwrap();
        drop(cache);

        for (states, pages) in layers.iter_mut().zip(&pages) {
            let source = states.row(1).to_vec();
            states.row_mut(3).copy_from_slice(&source);
            states.row_mut(1).fill(0);
            prop_assert_eq!(HostTensor::download(&stream, pages.view()).unwrap(), paged(states));
        }
    }

    #[test]
    fn scatter_and_gather_convert_and_respect_padding(
        (shape, margin) in page_layouts(),
        pool_type in prop::sample::select(&FLOATS),
        dense_type in prop::sample::select(&FLOATS),
    ) {
        let stream = stream();
        let mut pool = HostTensor::poisoned(pool_type, &[4, shape.iter().product()]);
        let mut pages = [HostTensor::side_by_side(&[&pool], margin, 0).upload(&stream).unwrap()];
        let config = CacheConfig::new(1, 4, shape).dtype(pool_type).null_slot(0);
        let mut cache = over_pages(&stream, &config, &mut pages, margin);

        let values = Random::new(2).normal(dense_type, &[4, shape[0], shape[1], shape[2]], 0.0, 1.0);
        let mut dense = values.upload(&stream).unwrap();
        let indices = Tensor::from_slice(&stream, &[4], &[3, -1, 0, 1]).unwrap();
        Scatter::new(dense.view(), indices.view(), cache.layer_mut(0)?).plan(&stream)?.launch()?;

        // Slot 2 is still NaN, which must not leak into a row that has no initial state.
        let indices = Tensor::from_slice(&stream, &[4], &[1, 2, 0, -1]).unwrap();
        let flags = Tensor::from_slice(&stream, &[4], &[1u8, 0, 1, 1]).unwrap();
        let gather = Gather::new(cache.layer(0)?, indices.view(), dense.view_mut());
        gather.has_initial_states(flags.view()).plan(&stream)?.launch()?;
        drop(cache);

        let stored = values.cast(pool_type);
        pool.row_mut(3).copy_from_slice(stored.row(0));
        pool.row_mut(1).copy_from_slice(stored.row(3));
        prop_assert_eq!(HostTensor::download(&stream, pages[0].view())?, HostTensor::side_by_side(&[&pool], margin, 0));
        let gathered = HostTensor::download(&stream, dense.view())?;
        prop_assert_eq!(gathered.rows(0..1), stored.rows(3..4).cast(dense_type));
        prop_assert!(gathered.rows(1..4).bytes.iter().all(|&byte| byte == 0));
    }
}
