//! The commonest update: one token in each row, with no speculation. It is all latency, so this does
//! without the schedule that the other kernels follow.

use super::window::{Filter, Raw};
use super::{Params, States, TUNED_LANE, WARPS};
use crate::abi::{DType, Fault, Lookup, Mark, Marked};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, sync, warp};

/// Whether a call that the tuned kernels accept is such a one.
pub fn takes(params: &Params) -> bool {
    params.packing.max_tokens == 1
        && !params.packing.cu_seqlens.is_present()
        && !params.speculative
        && !params.accepted.is_present()
        && params.has_packed_weights()
}

/// The kernel. Its grid is that of [`super::tuned`].
///
/// # Safety
/// As for that, with a call that this [`takes`].
#[inline(always)]
pub unsafe fn run(whole: &Params) {
    let params = &Params { states: States { width: 4, ..whole.states }, ..*whole };
    let bands = params.states.channels.div_ceil(WARP * TUNED_LANE);
    let warp = thread::block() * WARPS + warp::uniform(thread::index() / WARP);
    let (row, channel) = (warp / bands, (warp % bands * WARP + thread::lane()) * TUNED_LANE);
    sync::prepare(row + channel);
    memory::prefetch_parameter(whole);
    sync::grid_dependency_wait();
    // SAFETY: the caller's promise, and the row is checked.
    unsafe {
        match params.x.dtype {
            _ if row >= params.packing.batch => {}
            DType::F16 => advance(params, row, Filter::new(params, channel, DType::F16)),
            _ => advance(params, row, Filter::new(params, channel, DType::BF16)),
        }
    }
}

/// # Safety
/// As for [`run`], with the row in range.
#[inline(always)]
unsafe fn advance(params: &Params, row: u32, mut filter: Filter<{ TUNED_LANE as usize }, 4>) {
    // SAFETY: the caller's promise, and the slot is checked.
    unsafe {
        let input = filter.read(params, row, true);
        let slot = params.packing.sources.integer([row]);
        filter.load_packed_weights(params);
        let skip = |fault| {
            if let (Some(fault), 0) = (fault, thread::lane()) {
                params.packing.status.report(fault, row);
            }
            filter.write(params, row, Raw::default())
        };
        let (pages, slot) = match params.pool.lookup(slot) {
            Lookup::Slot(slot) => (&params.pool.pages, slot),
            Lookup::Padding => return skip(None),
            Lookup::OutOfRange => return skip(Some(Fault::SlotOutOfRange)),
        };
        let mut window = filter.load_history(params, slot, 0);
        if pages.ring_rows > 0 && pages.cursor(slot).pending > 0 {
            return skip(Some(Fault::NotAccepted));
        }
        pages.claim(row, None, Some(slot));
        window.push(input);
        filter.store_history(params, slot, &window);
        if filter.is_first() {
            pages.set_mark(slot, Marked::Conv, Mark::AHEAD);
        }
        filter.write(params, row, filter.apply(params, &window));
    }
}
