//! Moves accepted inputs into the conv states' histories, for all layers in one launch.

use super::window::{Raw, load_if, store_if};
use super::{MAX_WIDTH, States, THREADS, TUNED_LANE};
use crate::abi::{Mark, Pages};
use crate::isa::thread;
use crate::recurrence::moves::{Move, Rows};

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// What the recurrent states are about to do. Bad rows are theirs to report.
    pub rows: Rows,
    /// The conv states, which keep their whole history.
    pub states: States,
    /// They are whole lanes of dense channels, aligned to 16 bytes.
    pub are_aligned: bool,
}

impl Params {
    #[inline(always)]
    fn lane(&self) -> u32 {
        if self.are_aligned { TUNED_LANE } else { 1 }
    }

    /// Blocks that one row of one layer takes.
    #[inline(always)]
    pub fn blocks_per_row(&self) -> u32 {
        self.states.channels.div_ceil(THREADS * self.lane())
    }
}

/// The kernel. The grid has `blocks_per_row()` for each row of each layer.
///
/// # Safety
/// The parameter must be as its fields say, with room for as many pending inputs as a step has.
#[inline(always)]
pub unsafe fn run(params: &Params) {
    let (rows, item) = (&params.rows, thread::block() / params.blocks_per_row());
    let channel =
        (thread::block() % params.blocks_per_row() * THREADS + thread::index()) * params.lane();
    let (row, layer) = (item % rows.batch, item / rows.batch);
    // SAFETY: the grid has only these layers and rows, and the channel is checked.
    unsafe {
        if let (Ok(found), true) = (rows.read(layer, row), channel < params.states.channels) {
            let pages = rows.pool.pages.skip_layers(layer);
            match params.lane() {
                1 => shift::<1>(&params.states, &pages, &found, channel),
                _ => shift::<{ TUNED_LANE as usize }>(&params.states, &pages, &found, channel),
            }
        }
    }
}

/// # Safety
/// As for [`run`], with the move and the channel in range.
#[inline(always)]
unsafe fn shift<const LANE: usize>(states: &States, pages: &Pages, found: &Move, channel: u32) {
    const COLUMNS: usize = MAX_WIDTH as usize - 1;
    let mut targets = found.targets();
    while let Some(target) = targets.next() {
        let accepted = (target.count - found.cursor.live).min(states.max_pending);
        let accepted = if found.conv == Mark::AHEAD { 0 } else { accepted };
        let moves = |column: usize| {
            (column as u32) < states.width - 1 && (accepted > 0 || target.slot != found.source)
        };
        let mut history = [Raw::default(); COLUMNS];
        for column in 0..COLUMNS {
            // SAFETY: the move's source is in range, and the accepted columns within its room.

            history[column] = unsafe {
                load_if::<LANE>(
                    moves(column),
                    states.at::<LANE>(pages, found.source, accepted + column as u32, channel),
                    16,
                )
            };
        }
        for column in 0..COLUMNS {
            // SAFETY: the target is in range, and the column in its history.

            unsafe {
                store_if::<LANE>(
                    moves(column),
                    states.at::<LANE>(pages, target.slot, column as u32, channel),
                    16,
                    history[column],
                )
            };
        }
    }
}
