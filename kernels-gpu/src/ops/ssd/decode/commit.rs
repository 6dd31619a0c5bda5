//! Folds rings or records into states, for all layers in one launch. A warp takes one head, or in the
//! tuned kernels one strip, of one row of one layer.

use super::lanes::{SLABS, Share, Strip};
use super::ring::{History, Ring};
use super::{fold, general, warp_index};
use crate::abi::{Array, Cursor, DType, Fault, Lookup, Pages, Pool, Status};
use crate::isa::{sync, thread, warp};
use crate::ops::schedule::Row;
use crate::ops::ssd::{Problem, Sizes};
use crate::ops::state::dither::{Dither, Key};
use crate::ops::state::row::StoredRow;

/// Which entries each row folds, and into which slots. A *request* is a row of the engine's whole
/// batch.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The cache's first layer.
    pub pool: Pool,
    /// The first layer's records, with a page for each row. Without them, slots' own rings are folded.
    pub records: Pages,
    /// `[batch]`.
    pub sources: Array<1>,
    /// `[batch]`.
    pub destinations: Array<1>,
    /// `[requests]`, optional: how many pending entries to fold after the live ones.
    pub counts: Array<1>,
    /// `[batch]`, optional: each row's request.
    pub request_indices: Array<1>,
    /// `[requests, table_width]`, optional: slots by block, which then replace the destinations.
    pub block_table: Array<2>,
    /// `[requests]`, with the block table: tokens in the state before the step.
    pub computed: Array<1>,
    /// Where skipped rows are reported.
    pub status: Status,
    /// Rows.
    pub batch: u32,
    /// Layers of the cache.
    pub layer_count: u32,
    /// Extent of the tables by request.
    pub requests: u32,
    /// Columns of the block table.
    pub table_width: u32,
    /// Tokens in a block.
    pub block_size: u32,
}

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The rows.
    pub rows: Rows,
    /// `[layers]`: the address of each layer's states.
    pub layers: Array<1>,
    /// `[layers, heads]`.
    pub a: Array<2>,
    /// How stores round.
    pub dither: Key,
    /// The states' extents.
    pub sizes: Sizes,
    /// The type of the entries' x and B.
    pub entry_dtype: DType,
}

/// A state to store: the source, advanced by `count` entries.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub slot: u32,
    pub count: u32,
}

/// What one row does in one layer. Its slots are in range.
pub(crate) struct Move {
    pub source: u32,
    /// The page that has its entries.
    page: u32,
    pub cursor: Cursor,
    last: Target,
    /// The state at a block's boundary.
    boundary: Option<Target>,
}

/// One or two targets.
pub(crate) struct Targets(Option<Target>, Option<Target>);

impl Targets {
    #[inline(always)]
    pub fn next(&mut self) -> Option<Target> {
        core::mem::replace(&mut self.0, self.1.take())
    }
}

impl Move {
    /// Whichever replaces the source comes last.
    #[inline(always)]
    pub fn targets(&self) -> Targets {
        match self.boundary {
            Some(boundary) if boundary.slot != self.source => {
                Targets(Some(boundary), Some(self.last))
            }
            boundary => Targets(Some(self.last), boundary),
        }
    }
}

impl Rows {
    #[inline(always)]
    fn has_records(&self) -> bool {
        self.records.address != 0
    }

    /// The pages that have a layer's entries.
    #[inline(always)]
    fn entries(&self, layer: u32) -> Pages {
        if self.has_records() { self.records } else { self.pool.pages }.skip_layers(layer)
    }

    /// A row's move, or else what is wrong with it, if anything.
    ///
    /// # Safety
    /// This must be as its fields say, with `layer` and `row` in range.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, layer: u32, row: u32) -> Result<Move, Option<Fault>> {
        let slot = |index| match self.pool.lookup(index) {
            Lookup::Slot(slot) => Ok(slot),
            Lookup::Padding => Err(None),
            Lookup::OutOfRange => Err(Some(Fault::SlotOutOfRange)),
        };
        // SAFETY: the caller's promise; the request, the slots and the columns are checked before use.
        unsafe {
            let (source, destination) =
                (self.sources.integer([row]), self.destinations.integer([row]));
            let request = self.request_indices.integer_or([row], row.into());
            let source = slot(source)?;
            if !(0..self.requests.into()).contains(&request) {
                return Err((request >= 0).then_some(Fault::IndexOutOfRange));
            }
            let (request, page) = (request as u32, if self.has_records() { row } else { source });
            let (wanted, computed) =
                (self.counts.integer([request]), self.computed.integer([request]));
            let cursor = self.entries(layer).cursor(page);
            let count = cursor.live + wanted.clamp(0, cursor.pending.into()) as u32;
            if self.has_records() && count == 0 {
                return Err(None);
            }
            let moved = |slot, boundary| Move {
                source,
                page,
                cursor,
                last: Target { slot, count },
                boundary,
            };
            if !self.block_table.is_present() {
                return Ok(moved(slot(destination)?, None));
            }

            let computed = u32::try_from(computed)
                .ok()
                .filter(|&c| c < 1 << 31)
                .ok_or(Some(Fault::IndexOutOfRange))?;
            let of_block = |position: u32| {
                slot(
                    self.block_table
                        .integer([request, (position / self.block_size).min(self.table_width - 1)]),
                )
            };
            let last = of_block(computed + count - 1)?;
            let to_boundary = self.block_size - computed % self.block_size;
            let boundary = match of_block(computed) {
                Ok(slot) if count >= to_boundary && slot != last => {
                    Some(Target { slot, count: to_boundary })
                }
                Err(Some(fault)) if count >= to_boundary => return Err(Some(fault)),
                _ => None,
            };
            Ok(moved(last, boundary))
        }
    }
}

/// The kernel: tuned for the state type whose discriminant is `STATE` and a dstate of `32 * RUNS`,
/// or general if that is 0. The grid has a warp for
/// each strip or head of each row of each layer.
///
/// # Safety
/// The parameter must be as its fields say, and as the tuned fold needs if that is used.
#[inline(always)]
pub unsafe fn run<const STATE: u32, const RUNS: usize>(params: &Params) {
    let (Params { rows, sizes, .. }, item) = (params, warp_index());
    let warps = if RUNS > 0 { Strip::count(sizes) } else { sizes.heads };
    let strip @ Strip { head, .. } = if RUNS > 0 {
        Strip::nth(sizes, item % warps)
    } else {
        Strip { head: item % warps, start: 0 }
    };
    let (row, layer) = (item / warps % rows.batch, item / warps / rows.batch);
    if RUNS > 0 {
        sync::take_over();
    }
    if layer >= rows.layer_count {
        return;
    }
    // SAFETY: the caller's promise; `read` checks the rest.
    unsafe {
        let states = Array { address: params.layers.integer([layer]) as u64, ..rows.pool.states };
        let pool = Pool { states, pages: rows.pool.pages.skip_layers(layer), layer, ..rows.pool };
        let a = params.a.fetch_if(true, [layer, head]);
        let found @ Move { source, page, cursor, last, .. } = match rows.read(layer, row) {
            Ok(found) => found,
            Err(Some(fault)) if thread::lane() == 0 => return rows.status.report(fault, row),
            Err(_) => return,
        };
        if RUNS > 0 && last.count > 0 {
            let dtype = const { DType::of_state(STATE) };
            let share = Share::<RUNS>::new(&pool, sizes, source, strip, dtype);
            for slab in 0..Share::<RUNS>::slabs_at_once(dtype) {
                share.prefetch_slab(slab as u32);
            }
        }
        warp::sync();
        if !rows.has_records()
            && thread::lane() == 0
            && pool.pages.count_reader(source, warps) == warps - 1
        {
            let pending = if rows.counts.is_present() { 0 } else { cursor.pending };
            match last.slot == source {
                true => pool.pages.set_cursor(source, cursor.start + last.count, 0, pending),
                false => pool.pages.clear_cursor(last.slot),
            }
        }
        let ring =
            Ring::new(&rows.entries(layer), page, cursor.start, sizes, head, params.entry_dtype);
        if RUNS > 0 {
            ring.prefetch::<RUNS>(last.count, strip.start);
        }
        // The fold needs nearly every register, so each target is kept in a lane of its own.
        let mut targets = found.targets();
        let (first, second) = (targets.next().unwrap_or(last), targets.next());
        let own = if thread::lane() == 0 { first } else { second.unwrap_or(first) };
        let (a, mut left, mut lane) = (a.get(), 1 + u32::from(second.is_some()), 0);
        while left > 0 {
            let [slot, count] = [own.slot, own.count].map(|value| warp::shuffle(value, lane));
            let history = History::new(ring, count, a);
            store::<STATE, RUNS>(&pool, sizes, strip, [source, slot], &history, params.dither);
            (lane, left) = (1, left - 1);
        }
    }
}

/// Folds a history in. With no entries it copies the bits, so that nothing is rounded again.
///
/// # Safety
/// As for [`run`], with the head and the slots in range.
#[inline(always)]
unsafe fn store<const STATE: u32, const RUNS: usize>(
    pool: &Pool,
    sizes: &Sizes,
    strip: Strip,
    slots: [u32; 2],
    history: &History,
    key: Key,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if history.count == 0 {
            let end = if RUNS > 0 { strip.end(sizes) } else { sizes.headdim };
            for row in strip.start..if slots[0] == slots[1] { 0 } else { end } {
                StoredRow::new(pool, slots[0], strip.head * sizes.headdim + row, sizes.dstate)
                    .copy_to(slots[1]);
            }
        } else if RUNS == 0 {
            general::fold(
                pool,
                sizes,
                strip.head,
                slots,
                history,
                Dither::new(key, pool.layer, slots[1]),
            );
        } else {
            fold::fold::<RUNS>(
                (pool, sizes),
                const { DType::of_state(STATE) },
                (strip, 0..SLABS as u32),
                slots,
                history,
                key,
                |_, _| {},
            );
        }
    }
}

/// Puts the whole state of each row that continues from a slot with a ring into its destination,
/// where the prefill that follows finds it and empties the ring. The grid has a warp for each head
/// of each row.
///
/// # Safety
/// The problem must be as its fields say, with rings of its type.
#[inline(always)]
pub unsafe fn before_prefill(problem: &Problem) {
    let (pool, sizes, item) = (&problem.pool, &problem.sizes, warp_index());
    let (head, row) = (item % sizes.heads, item / sizes.heads);
    // SAFETY: the caller's promise; the schedule checks the rest.
    unsafe {
        if row < problem.packing.batch
            && let Row::Scan(sequence) = Row::read(&problem.packing, &problem.pool, row)
            && let Some(source) = sequence.source
        {
            let cursor = pool.pages.cursor(source);
            let ring = Ring::new(&pool.pages, source, cursor.start, sizes, head, problem.x.dtype);
            let history = History::new(ring, cursor.live, problem.a.float([head]));
            store::<0, 0>(
                pool,
                sizes,
                Strip { head, start: 0 },
                [source, sequence.destination],
                &history,
                Key::NONE,
            );
        }
    }
}
