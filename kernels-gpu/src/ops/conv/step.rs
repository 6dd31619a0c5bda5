//! The commonest update: one token in each row, with no speculation. It is all latency, so this does
//! without the schedule that the other kernels follow.

use super::window::{Filter, Raw};
use super::{Params, States, TUNED_LANE, WARPS};
use crate::abi::{DType, Fault, Lookup, Mark, Marked, Part};
use crate::isa::thread::{self, WARP};
use crate::isa::{memory, sync, warp};
use crate::tile::unrolled;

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
pub unsafe fn run<const ALIGN: u32>(whole: &Params) {
    let params = &Params { states: States { width: 4, ..whole.states }, ..*whole };
    let bands = params.states.channels.div_ceil(WARP * TUNED_LANE);
    let warp = thread::block() * WARPS + warp::uniform(thread::index() / WARP);
    let (row, channel) = (warp / bands, (warp % bands * WARP + thread::lane()) * TUNED_LANE);
    sync::prepare(row + channel);
    memory::prefetch_parameter(whole);
    if row < params.packing.batch && channel < params.states.channels {
        // SAFETY: both are in range.
        unsafe { prefetch(params, row, channel) };
    }
    sync::grid_dependency_wait();
    // SAFETY: only a row of the batch is advanced.
    unsafe {
        match params.x.dtype {
            _ if row >= params.packing.batch => {}
            DType::F16 => advance(params, row, Filter::new(params, channel, DType::F16, ALIGN)),
            _ => advance(params, row, Filter::new(params, channel, DType::BF16, ALIGN)),
        }
    }
}

/// Asks L2 for a lane's weights, and for its history in the slot that the row likely has.
///
/// # Safety
/// As for [`run`], with the row and the channel in range.
#[inline(always)]
unsafe fn prefetch(params: &Params, row: u32, channel: u32) {
    // SAFETY: both are in range. An i64's first word is its low one.
    let slot = unsafe {
        params.weight.prefetch([channel, 0]);
        params.bias.prefetch([channel]);
        memory::peek(params.packing.sources.at([row]))
    };
    if slot < params.pool.slots {
        let at = |column| {
            params.states.at::<{ TUNED_LANE as usize }>(&params.pool.pages, slot, column, channel)
        };
        // SAFETY: the slot was checked, and has these columns.
        unrolled::<3>(|column| unsafe { memory::prefetch(at(column as u32)) });
        if params.pool.pages.has(Part::Header) {
            // SAFETY: the slot was checked.
            unsafe { memory::prefetch(params.pool.pages.at(Part::Header, slot)) };
        }
    }
}

/// # Safety
/// As for [`run`], with the row in range.
#[inline(always)]
unsafe fn advance(params: &Params, row: u32, mut filter: Filter<{ TUNED_LANE as usize }, 4>) {
    // SAFETY: each row has one token.
    let input = unsafe { filter.read(params, row, true) };
    // SAFETY: the row is in the batch.
    let slot = unsafe { params.packing.sources.integer([row]) };
    filter.load_packed_weights(params);
    let skip = |fault| {
        if let (Some(fault), 0) = (fault, thread::lane()) {
            params.packing.status.report(fault, row);
        }
        // SAFETY: each row has one token.
        unsafe { filter.write(params, row, Raw::default()) }
    };
    let (pages, slot) = match params.pool.lookup(slot) {
        Lookup::Slot(slot) => (&params.pool.pages, slot),
        Lookup::Padding => return skip(None),
        Lookup::OutOfRange => return skip(Some(Fault::SlotOutOfRange)),
    };
    // SAFETY: the slot is in range.
    let mut window = unsafe { filter.load_history(params, slot, 0) };
    // SAFETY: the same slot.
    unsafe {
        if pages.has_pending(slot) {
            return skip(Some(Fault::NotAccepted));
        }
        pages.claim(row, None, Some(slot));
        window.push(input);
        filter.store_history(params, slot, &window, 0);
        if filter.is_first() {
            pages.set_mark(slot, Marked::Conv, Mark::AHEAD);
        }
    }
    // SAFETY: each row has one token.
    unsafe { filter.write(params, row, filter.apply(params, &window)) };
}
