//! Work on whole slots: copies between them, and to and from a dense batch.

use crate::abi::{Array, Fault, Lookup, Marked, Pool, Status};
use crate::isa::{memory, thread};
use crate::recurrence::overflow::Peak;
use crate::tile::global::{load_four, store_four, widen_four};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// Bytes that one block of [`copy`] moves.
pub const COPY_BLOCK_BYTES: u64 = THREADS as u64 * 16 * IN_FLIGHT as u64;
/// Elements that one block of [`transfer`] moves.
pub const TRANSFER_BLOCK_ELEMENTS: u32 = THREADS * 4 * IN_FLIGHT as u32;

/// Loads that a thread starts before its first store.
const IN_FLIGHT: usize = 4;

/// The parameter of [`copy`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CopyParams {
    /// `[layers]`, optional: the address of each layer's slot 0.
    pub layers: Array<1>,
    /// Without that, the first layer's.
    pub address: u64,
    /// And the distance to the next one's.
    pub layer_bytes: u64,
    /// Where the source is within a layer.
    pub from_bytes: u64,
    /// Where the destination is within a layer.
    pub to_bytes: u64,
    /// The size of a state.
    pub state_bytes: u64,
    /// Blocks that one state takes.
    pub blocks_per_layer: u32,
    /// Write zeros, and ignore the source.
    pub zero: bool,
    /// Every address and size is a multiple of 16.
    pub aligned: bool,
}

/// Copies or zeroes one part of one slot in every layer. The grid has `layers * blocks_per_layer` blocks.
///
/// # Safety
/// Both slots must lie inside every layer.
#[inline(always)]
pub unsafe fn copy(params: &CopyParams) {
    let index = thread::block() / params.blocks_per_layer;
    let evenly_spaced = params.address + u64::from(index) * params.layer_bytes;
    // SAFETY: the grid has no more layers than the table.
    let layer = unsafe { params.layers.integer_or([index], evenly_spaced as i64) } as u64;
    let start = u64::from(thread::block() % params.blocks_per_layer) * COPY_BLOCK_BYTES;
    if params.aligned {
        // SAFETY: the parameter says that everything is aligned.
        unsafe { copy_vectors(params, layer, start) };
    } else {
        let end = params.state_bytes.min(start + COPY_BLOCK_BYTES);
        for offset in (start + u64::from(thread::index())..end).step_by(THREADS as usize) {
            // SAFETY: the offset is inside the source.
            let byte = unsafe {
                memory::load_narrow(layer + params.from_bytes + offset, u32::from(!params.zero))
            };
            // SAFETY: and inside the destination.
            unsafe { memory::store_byte(layer + params.to_bytes + offset, byte as u8) };
        }
    }
}

/// Moves [`IN_FLIGHT`] vectors for each thread, from byte `start` of the state on.
///
/// # Safety
/// As for [`copy`], with everything aligned to 16 bytes.
#[inline(always)]
unsafe fn copy_vectors(params: &CopyParams, layer: u64, start: u64) {
    let offset = |i: usize| start + u64::from(i as u32 * THREADS + thread::index()) * 16;
    let mut units = [[0u32; 4]; IN_FLIGHT];
    for i in 0..IN_FLIGHT {
        if !params.zero && offset(i) < params.state_bytes {
            // SAFETY: the offset is inside the source.
            units[i] = unsafe { memory::load(layer + params.from_bytes + offset(i)) };
        }
    }
    for i in 0..IN_FLIGHT {
        if offset(i) < params.state_bytes {
            // SAFETY: the offset is inside the destination.
            unsafe { memory::store(layer + params.to_bytes + offset(i), units[i]) };
        }
    }
}

/// The parameter of [`transfer`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TransferParams {
    /// The slots.
    pub pool: Pool,
    /// `[batch, elements]`, each row dense.
    pub dense: Array<2>,
    /// `[batch]`: each row's slot.
    pub indices: Array<1>,
    /// `[batch]`, optional: the rows that a gather reads. Without it, all are read.
    pub has_initial_states: Array<1>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Elements in a state.
    pub elements: u32,
    /// Blocks that one state takes.
    pub blocks_per_row: u32,
    /// Write the pool (scatter), rather than read it (gather).
    pub to_pool: bool,
    /// Every state is a whole number of aligned runs of four elements.
    pub aligned: bool,
}

/// Gathers or scatters states, converting them. The grid has `batch * blocks_per_row` blocks.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn transfer(params: &TransferParams) {
    let row = thread::block() / params.blocks_per_row;
    let start = thread::block() % params.blocks_per_row * TRANSFER_BLOCK_ELEMENTS;
    // SAFETY: the grid has no more rows than the batch.
    let (index, flagged) =
        unsafe { (params.indices.integer([row]), params.has_initial_states.flag([row])) };
    let index = if flagged || !params.has_initial_states.is_present() { index } else { -1 };
    let found = match params.pool.lookup(index) {
        Lookup::Slot(slot) if params.to_pool => Ok(Some(slot)),
        _ => params.pool.whole_state(index),
    };
    let slot = found.unwrap_or(None);
    if start == 0 && thread::index() == 0 {
        // SAFETY: the slot was checked.
        unsafe { note_transfer(params, row, found) };
    }
    let (pool, dense) = (params.pool.states, params.dense);
    let ((from, from_row), (to, to_row)) = match (slot, params.to_pool) {
        (Some(slot), true) => ((dense, row), (pool, slot)),
        (None, true) => return,
        (Some(slot), false) => ((pool, slot), (dense, row)),
        (None, false) => ((Array::ABSENT, 0), (dense, row)),
    };

    let end = params.elements.min(start + TRANSFER_BLOCK_ELEMENTS);
    let mut peak = Peak::NONE;
    if params.aligned {
        let first = |i: usize| start + 4 * (i as u32 * THREADS + thread::index());
        let mut runs = [[0; 4]; IN_FLIGHT];
        for i in 0..IN_FLIGHT {
            if first(i) < end && from.is_present() {
                // SAFETY: the row was checked, and the run is inside it and aligned.
                runs[i] = unsafe { load_four(&from, [from_row, first(i)]) };
            }
        }
        for i in 0..IN_FLIGHT {
            if first(i) < end {
                let values = widen_four(from.dtype, runs[i]);
                peak.note(to.dtype, values);
                // SAFETY: as for the load.
                unsafe { store_four(&to, [to_row, first(i)], values) };
            }
        }
    } else {
        for element in (start + thread::index()..end).step_by(THREADS as usize) {
            // SAFETY: the rows were checked, and the element is inside them.
            unsafe {
                let value = from.float([from_row, element]);
                peak.note(to.dtype, [value]);
                to.set_float([to_row, element], value);
            }
        }
    }
    peak.report(params.status, row);
}

/// # Safety
/// As for [`transfer`], with any slot in range.
#[inline(always)]
unsafe fn note_transfer(params: &TransferParams, row: u32, found: Result<Option<u32>, Fault>) {
    // SAFETY: the slot is in range.
    unsafe {
        match found {
            Ok(Some(slot)) if params.to_pool => {
                params.pool.pages.claim(row, None, Some(slot));
                params.pool.pages.note_replaced(slot);
            }
            Err(fault) => params.status.report(fault, row),
            Ok(_) => {}
        }
    }
}

/// The parameter of [`note_marks`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MarksParams {
    /// The slots.
    pub pool: Pool,
    /// `[batch]`: each row's slot.
    pub indices: Array<1>,
    /// Rows.
    pub batch: u32,
    /// The part that the prefill will store.
    pub marked: Marked,
}

/// Keeps each row's mark as a prefill finds it. The grid has a thread for each row.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn note_marks(params: &MarksParams) {
    let (row, pages) = (thread::block() * THREADS + thread::index(), &params.pool.pages);
    // SAFETY: the row and the slot are checked before use.
    unsafe {
        if row < params.batch
            && let Lookup::Slot(slot) = params.pool.lookup(params.indices.integer([row]))
        {
            pages.set_mark(slot, Marked::BeforePrefill, pages.mark(slot, params.marked));
        }
    }
}

/// Adds 1 to the `u64` at an address, also in each replay of a graph.
///
/// # Safety
/// The address must be writable.
#[inline(always)]
pub unsafe fn count(address: &u64) {
    if thread::index() == 0 {
        // SAFETY: the address is of a writable `u64`.
        unsafe { memory::atomic_add_if(true, *address, 1) };
    }
}
