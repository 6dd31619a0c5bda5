//! The fold in f32, for any shape, type and alignment. A warp takes a row of the state at a time, with a
//! lane on every 32nd column.

use crate::abi::Pool;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, warp};
use crate::recurrence::dither::Dither;
use crate::recurrence::overflow::Peak;
use crate::recurrence::ring::{History, x_bytes};
use crate::recurrence::row::StoredRow;
use crate::recurrence::{Sizes, WARPS};
use crate::tile::global::unpack;
use crate::tile::{Smem, scalar};

/// What the block's shared memory must start with: for each warp, each entry's weight times its x, for
/// the row in hand.
pub type Shared = [[f32; WARP as usize]; WARPS as usize];

#[inline(always)]
fn inputs() -> Smem<[f32; WARP as usize]> {
    Smem::<Shared>::whole().at(thread::index() / WARP)
}

/// One row of a base state with a history folded in.
#[derive(Clone, Copy)]
pub(crate) struct FoldedRow<'a> {
    stored: StoredRow<'a>,
    history: &'a History,
}

impl<'a> FoldedRow<'a> {
    /// A whole warp calls this, and is then done with the last one that it made.
    ///
    /// # Safety
    /// `column` must be one of the ring's x.
    #[inline(always)]
    pub unsafe fn new(stored: StoredRow<'a>, history: &'a History, column: u32) -> Self {
        let ring = &history.ring;
        let bytes = if thread::lane() < history.count { x_bytes(ring.recurrence) } else { 0 };
        // SAFETY: the column is in range, and only a live entry is read.
        let x = unsafe { memory::load_narrow(ring.x(thread::lane(), column), bytes) };
        let x =
            if ring.recurrence.is_delta() { f32::from_bits(x) } else { unpack(ring.dtype, x)[0] };
        warp::sync();
        inputs().at(thread::lane()).store(history.weight * x);
        warp::sync();
        Self { stored, history }
    }

    /// One value.
    ///
    /// # Safety
    /// `column` must be below `dstate`.
    #[inline(always)]
    pub unsafe fn get(self, column: u32) -> f32 {
        let History { ring, count, decay, .. } = self.history;
        let mut value = decay * self.stored.get(column);
        for entry in 0..*count {
            if ring.recurrence.is_delta() {
                // SAFETY: the column is in range, and the entry is live.
                value *= scalar::exp(unsafe { memory::load(ring.log_decay(entry, column)) });
            }
            // SAFETY: the column is in range, and the entry is live.
            let b: u16 = unsafe { memory::load(ring.b(entry, column)) };
            value = math::fma(inputs().at(entry).load(), unpack(ring.dtype, b.into())[0], value);
        }
        value
    }
}

/// Stores one head of `source`, with a history folded in, in `destination`.
///
/// # Safety
/// The pool and the history must be of these sizes, with the head and the slots in range.
#[inline(always)]
pub(crate) unsafe fn fold(
    pool: &Pool,
    sizes: &Sizes,
    head: u32,
    [source, destination]: [u32; 2],
    history: &History,
    dither: Dither,
) -> Peak {
    let mut peak = Peak::NONE;
    for column in 0..sizes.headdim {
        // SAFETY: the head and both slots are in range, and `set` asks only for a row's columns.
        unsafe {
            let row =
                |slot| StoredRow::new(pool, slot, head * sizes.headdim + column, sizes.dstate);
            let folded = FoldedRow::new(row(source), history, column);
            row(destination).set(dither, &mut peak, |n| folded.get(n));
        }
    }
    peak
}
