//! Calls that must not wait for the GPU, or disturb a capture. `dist/run test` runs these one at a time:
//! another test's `cuMemFree` would wait for a stream that is held up, and end a capture in global mode.

use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::layers::random_mixer;
use ferromamba::harness::ssd::Placement;
use ferromamba::mixer::{Batcher, BatcherConfig, MixerConfig, Row};
use ferromamba::{DType, Stream, Tensor};

use crate::support::{device, small_case, stream};

/// Holds a stream up until it is sent something, or for five seconds.
struct Barrier(std::sync::mpsc::Sender<()>);

impl Barrier {
    fn on(stream: &Stream) -> Self {
        unsafe extern "C" fn wait(receiver: *mut std::ffi::c_void) {
            // SAFETY: this is the box below, which the driver passes once.
            let receiver =
                unsafe { Box::from_raw(receiver.cast::<std::sync::mpsc::Receiver<()>>()) };
            _ = receiver.recv_timeout(Duration::from_secs(5));
        }
        let (sender, receiver) = std::sync::mpsc::channel::<()>();
        let (raw, receiver) = (stream.as_raw().cast(), Box::into_raw(Box::new(receiver)));
        // SAFETY: the stream is live, and the function calls nothing of CUDA.
        unsafe { sys::cuLaunchHostFunc(raw, Some(wait), receiver.cast()) }.result().unwrap();
        Self(sender)
    }
}

#[test]
#[ignore = "needs a GPU to itself"]
fn a_step_a_fork_an_export_and_an_import_only_enqueue() {
    let (stream, config) = (stream(), MixerConfig::new(32, [2, 64, 64], 1));
    stream.device().warm_up().unwrap();
    let mixers = [random_mixer(&stream, &config, false, 0).unwrap()];
    let cache = StateCache::new(&stream, &config.cache_config(1, 16, 4)).unwrap();
    let mut batcher =
        Batcher::new(&stream, &mixers, cache, BatcherConfig::new(2, 64).block_size(8)).unwrap();
    let [x, mut out] = [(); 2].map(|()| Tensor::zeros(&stream, DType::BF16, &[64, 32]).unwrap());
    let mut other = StateCache::new(&stream, &CacheConfig::new(1, 2, [2, 64, 64])).unwrap();
    let file = other.export(&stream, &[0]).unwrap();

    let Barrier(opener) = Barrier::on(&stream);
    let request = batcher.admit(&[]).unwrap();
    for (tokens, drafts) in [(&[1; 14][..], 0), (&[2; 4], 3), (&[3], 0)] {
        _ = batcher.begin(&[Row::new(request, tokens).drafts(drafts)], None).unwrap();
        let (x, out) =
            (x.view().narrow(0, 0..tokens.len()), out.view_mut().narrow(0, 0..tokens.len()));
        mixers[0]
            .plan(x.unwrap(), out.unwrap(), &mut batcher, 0, &stream)
            .unwrap()
            .launch()
            .unwrap();
        batcher.finish(&[drafts]).unwrap();
    }
    batcher.fork(request).unwrap();
    other.import(&stream, &[1], &file).unwrap();
    let export = other.begin_export(&stream, &[1]).unwrap();
    stream.poll().unwrap();
    assert!(!export.is_ready().unwrap());
    opener.send(()).expect("the stream is still held up");
    assert_eq!(export.finish().unwrap(), file);
    stream.synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU to itself"]
fn a_stream_is_adopted_and_a_kernel_loaded_during_a_capture_in_global_mode() {
    let (owner, case) = (Stream::new(&device(0)).unwrap(), small_case());
    let mut call = case.upload(&owner, Placement::default()).unwrap();
    let (raw, mut graph, mut ready) =
        (owner.as_raw().cast(), std::ptr::null_mut(), std::ptr::null_mut());
    let context = cudarc::driver::CudaContext::new(0).unwrap();
    context.bind_to_thread().unwrap();
    // SAFETY: the stream is live.
    unsafe {
        sys::cuStreamBeginCapture_v2(raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
    }
    .result()
    .unwrap();
    // SAFETY: the owner outlives it, and it and the call outlive the graph's run.
    let adopted = unsafe { Stream::from_raw(owner.device(), raw.cast()) }.unwrap();
    call.op().unwrap().plan(&adopted).unwrap().launch().unwrap();
    adopted.poll().unwrap();
    // SAFETY: the stream is capturing, and the pointers are to locals.
    unsafe {
        sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
        sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result().unwrap();
    }
    assert_eq!(call.outcome(&owner).unwrap().pool, case.pool);
    // SAFETY: all that the graph uses is live.
    unsafe { sys::cuGraphLaunch(ready, raw) }.result().unwrap();
    case.verify(&call.outcome(&adopted).unwrap()).unwrap();
}

#[test]
#[ignore = "needs a GPU to itself"]
fn warming_up_loads_every_kernel_that_the_card_has() {
    let device = device(0);
    let timed = || {
        let start = Instant::now();
        device.warm_up().map(|()| start.elapsed()).unwrap()
    };
    let (first, again) = (timed(), timed());
    assert!(again < first / 2, "{first:?}, and then {again:?}");
}
