//! Streams, contexts and graphs.

use std::panic::{self, AssertUnwindSafe};

use cudarc::driver::sys;
use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::ssd::{Case, Placement};
use ferromamba::{DType, Error, Stream, Tensor};

use crate::support::{device, small_case, stream};

#[test]
fn a_capture_runs_nothing_until_it_is_replayed() {
    // A fresh device, so that the kernel is also loaded during the capture.
    let (stream, case) = (Stream::new(&device(0)).unwrap(), small_case());
    let mut call = case.upload(&stream, Placement::default()).unwrap();
    let graph = stream.capture(|| call.op()?.plan(&stream)?.launch()).unwrap();
    assert_eq!(call.outcome(&stream).unwrap().pool, case.pool);
    graph.replay().unwrap();
    case.verify(&call.outcome(&stream).unwrap()).unwrap();
}

#[test]
fn a_graph_keeps_its_memory_alive() {
    let device = device(0);
    let stream = Stream::new(&device).unwrap();
    let before = device.allocated_bytes();
    let mut call = small_case().upload(&stream, Placement::default()).unwrap();
    let with_call = device.allocated_bytes();
    let graph = stream.capture(|| call.op()?.plan(&stream)?.launch()).unwrap();
    drop(call);
    // Only the cache's table of layers, which prefill does not use, has gone.
    assert_eq!(device.allocated_bytes(), with_call - size_of::<u64>());
    graph.replay().unwrap();
    stream.synchronize().unwrap();
    drop(graph);
    assert_eq!(device.allocated_bytes(), before);
}

#[test]
fn what_a_graph_cannot_hold_is_refused_and_the_stream_survives() {
    let stream = stream();
    let mut tensor = Tensor::from_slice(&stream, &[1], &[7]).unwrap();
    let refusals = [
        stream.capture(|| stream.synchronize()),
        stream.capture(|| Tensor::zeros(&stream, DType::F32, &[1]).map(drop)),
        stream.capture(|| tensor.view_mut().copy_from_slice(&stream, &[8])),
        stream.capture(|| stream.capture(|| Ok(())).map(drop)),
    ];
    for refusal in refusals {
        assert!(matches!(refusal, Err(Error::Capturing { .. })), "{refusal:?}");
    }
    let unwind = || stream.capture(|| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(AssertUnwindSafe(unwind)).is_err());
    assert_eq!(tensor.view().to_vec::<i32>(&stream).unwrap(), [7]);
}

#[test]
fn a_capture_takes_in_no_other_threads_launches() {
    let (stream, done) = (stream(), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(std::sync::atomic::Ordering::Relaxed) {
                let graph = stream.capture(|| Ok(())).unwrap();
                // Replaying a stray launch would write freed memory.
                std::thread::yield_now();
                graph.replay().unwrap();
            }
        });
        let resets = scope.spawn(|| {
            for _ in 0..if cfg!(feature = "gpu") { 3000 } else { 200 } {
                let mut cache =
                    StateCache::new(&stream, &CacheConfig::new(1, 1, [1, 1, 4])).unwrap();
                let slot = cache.allocate().unwrap();
                cache.layer_mut(0).unwrap().states().copy_from_slice(&stream, &[1f32; 4]).unwrap();
                cache.reset(&stream, slot).unwrap();
                assert_eq!(
                    cache.layer(0).unwrap().states().to_vec::<f32>(&stream).unwrap(),
                    [0.0; 4]
                );
            }
        });
        let outcome = resets.join();
        done.store(true, std::sync::atomic::Ordering::Relaxed);
        outcome.unwrap();
    });
    stream.synchronize().unwrap();
}

#[test]
fn memory_dropped_during_a_capture_is_freed_at_the_next_wait() {
    let (stream, case) = (Stream::new(&device(0)).unwrap(), small_case());
    let before = stream.device().allocated_bytes();
    let mut call = case.upload(&stream, Placement::default()).unwrap();
    call.op().unwrap().plan(&stream).unwrap().launch().unwrap();
    let drop_call = || {
        drop(call);
        Ok(())
    };
    stream.capture(drop_call).unwrap().replay().unwrap();
    assert!(stream.device().allocated_bytes() > before);
    stream.synchronize().unwrap();
    assert_eq!(stream.device().allocated_bytes(), before);
}

#[test]
fn each_stream_reports_only_its_own_skipped_rows() {
    let first = stream();
    let second = Stream::new(first.device()).unwrap();
    let case = Case { state_indices: vec![0, 99], ..small_case() };
    case.upload(&first, Placement::default())
        .unwrap()
        .op()
        .unwrap()
        .plan(&first)
        .unwrap()
        .launch()
        .unwrap();
    second.synchronize().unwrap();
    assert!(matches!(first.synchronize(), Err(Error::SkippedRow { row: 1, .. })));
}

#[test]
fn threads_share_a_device() {
    let device = device(0);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let (stream, case) = (Stream::new(&device).unwrap(), small_case());
                case.verify(&case.run(&stream, Placement::default(), None).unwrap()).unwrap();
            });
        }
    });
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "needs a GPU")]
fn a_borrowed_stream_is_used_and_left_open() {
    let (owner, case) = (stream(), small_case());
    for raw in [owner.as_raw(), std::ptr::null_mut()] {
        // SAFETY: both streams are the device's, and outlive the borrower.
        let borrowed = unsafe { Stream::from_raw(owner.device(), raw) }.unwrap();
        assert_eq!(borrowed.as_raw(), raw);
        case.verify(&case.run(&borrowed, Placement::default(), None).unwrap()).unwrap();
    }
    // SAFETY: as above; the borrower and the call outlive the graph.
    let borrowed = unsafe { Stream::from_raw(owner.device(), owner.as_raw()) }.unwrap();
    let mut call = case.upload(&borrowed, Placement::default()).unwrap();
    let graph = owner.capture(|| call.op()?.plan(&borrowed)?.launch()).unwrap();
    // On any other stream, the launch would have run instead of being captured.
    assert_eq!(call.outcome(&borrowed).unwrap().pool, case.pool);
    graph.replay().unwrap();
    case.verify(&call.outcome(&owner).unwrap()).unwrap();
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "needs a GPU")]
fn a_borrowed_context_is_used_and_the_current_one_left_alone() {
    let (_initialised, mut context, mut current) =
        (stream(), std::ptr::null_mut(), std::ptr::dangling_mut());
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, 0) }.result().unwrap();
    // SAFETY: the context is retained and never released.
    let device = unsafe { ferromamba::Device::from_raw_context(context.cast()) }.unwrap();
    let (stream, case) = (Stream::new(&device).unwrap(), small_case());
    case.verify(&case.run(&stream, Placement::default(), None).unwrap()).unwrap();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxGetCurrent(&mut current) }.result().unwrap();
    assert!(current.is_null());
}
