//! Calls that look at work without waiting for it.

use std::time::{Duration, Instant};

use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::ssd::{Case, Placement};
use ferromamba::{Error, Fault};

use crate::support::{faults, small_case, stream};

#[test]
fn polling_reports_a_skipped_row_and_leaves_the_report() {
    let (stream, case) = (stream(), Case { state_indices: vec![0, 99], ..small_case() });
    let mut call = case.upload(&stream, Placement::default()).unwrap();
    stream.poll().unwrap();
    call.op().unwrap().plan(&stream).unwrap().launch().unwrap();
    let start = Instant::now();
    while stream.poll().is_ok() {
        assert!(start.elapsed() < Duration::from_secs(20));
    }
    let is_reported = || matches!(stream.poll(), Err(Error::SkippedRow { row: 1, .. }));
    stream
        .capture(|| {
            assert!(is_reported());
            Ok(())
        })
        .unwrap();
    assert_eq!(faults(&stream), [(1, Fault::SlotOutOfRange)]);
    stream.poll().unwrap();
}

#[test]
fn an_export_has_the_slot_as_it_was_when_it_began() {
    let stream = stream();
    let mut cache = StateCache::new(&stream, &CacheConfig::new(1, 1, [1, 1, 4])).unwrap();
    cache.layer_mut(0).unwrap().states().copy_from_slice(&stream, &[1f32; 4]).unwrap();
    let (expected, export) =
        (cache.export(&stream, &[0]).unwrap(), cache.begin_export(&stream, &[0]).unwrap());
    cache.reset(&stream, 0).unwrap();
    assert!(cache.export(&stream, &[0]).unwrap() != expected && export.is_ready().unwrap());
    drop(cache);
    assert_eq!(export.finish().unwrap(), expected);
}
