//! Quantises dense states into 8-bit slots, and back.
//!
//! If the rows are aligned and 128 long, a warp moves one with a single access a lane, eight rows at
//! a time. Otherwise it goes an element at a time.

use crate::abi::{Array, DType, Fault, Lookup, Pool, Status};
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory};
use crate::recurrence::codes::{self, RowScale};
use crate::recurrence::dither::Dither;
use crate::recurrence::overflow::Peak;
use crate::recurrence::row::StoredRow;
use crate::tile::global::{load_four, store_four, widen_four};
use crate::tile::{reduce, unrolled};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// Rows of a state that a block takes.
pub const BLOCK_ROWS: u32 = THREADS / WARP * WARP_ROWS as u32;
/// The `dstate` of the fast path.
pub const FAST_DSTATE: u32 = 4 * WARP;

const WARP_ROWS: usize = 8;

/// The kernels' parameter. The grid has `batch * ceil(rows / BLOCK_ROWS)` blocks.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The slots.
    pub pool: Pool,
    /// `[dense_len, rows * dstate]`, each state dense.
    pub dense: Array<2>,
    /// `[batch]`: each entry's slot.
    pub indices: Array<1>,
    /// `[batch]`, optional: which dense state each entry quantises, or whether it dequantises.
    pub selector: Array<1>,
    /// Where skipped entries are reported.
    pub status: Status,
    /// States in `dense`.
    pub dense_len: u32,
    /// Heads times headdim.
    pub rows: u32,
    /// Columns of a row.
    pub dstate: u32,
    /// `dstate` is [`FAST_DSTATE`], `rows` a multiple of 8, and everything aligned to four elements.
    pub is_fast: bool,
}

impl Params {
    /// The entry, and the first of this warp's rows.
    #[inline(always)]
    fn place(&self) -> (u32, u32) {
        let blocks = self.rows.div_ceil(BLOCK_ROWS);
        (
            thread::block() / blocks,
            thread::block() % blocks * BLOCK_ROWS + thread::index() / WARP * WARP_ROWS as u32,
        )
    }

    #[inline(always)]
    fn skip(&self, fault: Fault, entry: u32) {
        if thread::index() == 0 {
            self.status.report(fault, entry);
        }
    }
}

/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn quantize(params: &Params) {
    let (Params { pool, dense, dstate, .. }, (entry, first_row)) = (params, params.place());
    // SAFETY: the grid has only the batch's entries.
    let (index, source) = (unsafe { params.indices.integer([entry]) }, unsafe {
        params.selector.integer_or([entry], entry.into())
    });
    let slot = match pool.lookup(index) {
        Lookup::Padding => return,
        Lookup::OutOfRange => return params.skip(Fault::SlotOutOfRange, entry),
        _ if !(0..params.dense_len.into()).contains(&source) => {
            return params.skip(Fault::IndexOutOfRange, entry);
        }
        Lookup::Slot(slot) => slot,
    };
    pool.pages.claim(entry, None, Some(slot));
    if first_row == 0 && thread::lane() == 0 {
        // SAFETY: the slot was checked.
        unsafe { pool.pages.note_replaced(slot) };
    }
    if !params.is_fast {
        for row in first_row..params.rows.min(first_row + WARP_ROWS as u32) {
            // SAFETY: the source and the row were checked, and a row's columns are all that is
            // asked for.
            let value = |column| unsafe { dense.float([source as u32, row * dstate + column]) };
            // SAFETY: the slot and the row were checked.
            unsafe { StoredRow::new(pool, slot, row, *dstate) }.set(
                Dither::NONE,
                &mut { Peak::NONE },
                value,
            );
        }
    } else if first_row < params.rows {
        // SAFETY: the source and the slot were checked, and the fast path has whole warps of
        // rows.
        unsafe {
            match pool.states.dtype {
                DType::I8 => quantize_rows(params, source as u32, slot, first_row, DType::I8),
                _ => quantize_rows(params, source as u32, slot, first_row, DType::F8E4M3),
            }
        }
    }
}

#[inline(always)]
fn element(first_row: u32, row: usize) -> u32 {
    (first_row + row as u32) * FAST_DSTATE + 4 * thread::lane()
}

/// # Safety
/// The parameter must allow the fast path, with `source`, `slot` and the rows in range.
#[inline(always)]
unsafe fn quantize_rows(params: &Params, source: u32, slot: u32, first_row: u32, dtype: DType) {
    let Params { pool, dense, .. } = params;
    let mut runs = [[0; 4]; WARP_ROWS];
    for row in 0..WARP_ROWS {
        // SAFETY: the source has these rows, in aligned runs.
        runs[row] = unsafe { load_four(dense, [source, element(first_row, row)]) };
    }
    unrolled::<WARP_ROWS>(|row| {
        let values @ [a, b, c, d] = widen_four(dense.dtype, runs[row]);
        let amax = math::max_nan(math::max_nan(a.abs(), b.abs()), math::max_nan(c.abs(), d.abs()));
        let scale = RowScale::new(dtype, reduce::warp_amax(amax));
        let four =
            u32::from_le_bytes(values.map(|value| codes::encode(dtype, value * scale.factor)));
        // SAFETY: so has the slot, with a scale for each.
        unsafe {
            memory::store(pool.states.at([slot, element(first_row, row)]), four);
            if thread::lane() == 0 {
                memory::store(pool.pages.scale(slot, first_row + row as u32), scale.stored);
            }
        }
    });
}

/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn dequantize(params: &Params) {
    let (Params { pool, dense, dstate, .. }, (entry, first_row)) = (params, params.place());
    // SAFETY: the grid has only the batch's entries.
    let (index, flagged) =
        (unsafe { params.indices.integer([entry]) }, unsafe { params.selector.flag([entry]) });
    let index = if flagged || !params.selector.is_present() { index } else { -1 };
    let slot = pool.whole_state(index).inspect_err(|&fault| params.skip(fault, entry));
    let (slot, mut peak) = (slot.unwrap_or(None), Peak::NONE);
    if let Some(slot) = slot.filter(|_| params.is_fast && first_row < params.rows) {
        let mut stored = [(0u32, 0f32); WARP_ROWS];
        for row in 0..WARP_ROWS {
            let scale = pool.pages.scale(slot, first_row + row as u32);
            // SAFETY: the slot was checked, and the fast path has whole warps of aligned rows.
            stored[row] = (
                unsafe { memory::load(pool.states.at([slot, element(first_row, row)])) },
                unsafe { memory::load(scale) },
            );
        }
        unrolled::<WARP_ROWS>(|row| {
            let (four, scale) = stored[row];
            let values =
                four.to_le_bytes().map(|code| codes::decode(pool.states.dtype, code) * scale);
            peak.note(dense.dtype, values);
            // SAFETY: the entry has the same rows.
            unsafe { store_four(dense, [entry, element(first_row, row)], values) };
        });
        return peak.report(params.status, entry);
    }
    for row in first_row..params.rows.min(first_row + WARP_ROWS as u32) {
        // SAFETY: the slot and the row were checked.
        let stored = slot.map(|slot| unsafe { StoredRow::new(pool, slot, row, *dstate) });
        for column in (thread::lane()..*dstate).step_by(WARP as usize) {
            let value = stored.map_or(0.0, |stored| stored.get(column));
            peak.note(dense.dtype, [value]);
            // SAFETY: the entry, the row and the column are in range.
            unsafe { dense.set_float([entry, row * dstate + column], value) };
        }
    }
    peak.report(params.status, entry);
}
