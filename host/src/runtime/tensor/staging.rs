//! Copies between the host and views that are enqueued like any other work.

use std::ops::Range;

use super::View;
use crate::runtime::timeline::Needs;
use crate::{Result, Stream};

/// The views' elements in order. Their memory will outlive what the stream is given next.
fn ranges(stream: &Stream, views: &[View<'_>]) -> Result<Vec<Range<u64>>> {
    let (mut ranges, mut needs) = (Vec::new(), Needs::default());
    for view in views.iter().filter(|view| view.layout.len() > 0) {
        view.check_device("view", stream)?;
        needs.memory.extend(view.owner.cloned());
        let offsets = view.layout.run_offsets();
        let bytes = (view.layout.bytes() / offsets.len()) as u64;
        ranges.extend(
            offsets
                .into_iter()
                .map(|offset| view.address() + offset)
                .map(|start| start..start + bytes),
        );
    }
    // SAFETY: there is nothing to launch.
    unsafe { stream.enqueue(&[], &needs) }.map(|()| ranges)
}

/// Enqueues overwriting views, which the caller holds mutably, with `data`, which must fill them.
pub fn upload(stream: &Stream, views: &[View<'_>], data: &[u8]) -> Result<()> {
    assert_eq!(data.len(), views.iter().map(|view| view.layout.bytes()).sum::<usize>());
    let ranges = ranges(stream, views)?;
    // SAFETY: the ranges are the views', and together as long as the data.
    unsafe { stream.idle_queue("copy from the host")?.upload(&ranges, data) }
}

/// Enqueues reading views.
#[cfg(feature = "checkpoint")]
pub fn download(
    stream: &Stream,
    views: &[View<'_>],
) -> Result<Box<dyn crate::runtime::driver::Download>> {
    let ranges = ranges(stream, views)?;
    // SAFETY: the ranges are the views'.
    unsafe { stream.idle_queue("copy to the host")?.download(&ranges) }
}
