//! Walks the block's schedule, and starts each chunk's way into its stage.

use super::{Layout, Params, helpers};
use crate::isa::{memory, thread, warp};
use crate::ops::ssd::Problem;
use crate::recurrence::conveyor::{CHUNK, Loader, Order, Place, Task, zero_outputs};
use crate::recurrence::lanes::Strip;
use crate::recurrence::rounds::{Rounds, Sharing};
use crate::recurrence::schedule::{Row, Sequence};
use crate::recurrence::{STRIP, prefetch_rows};
use crate::tile::matrix::Matrix;
use crate::tile::pipeline::Turn;
use crate::tile::{ROW_BYTES, Smem};

/// Tokens by which L2 is asked ahead, since the stages are too few to wait for DRAM.
const AHEAD: u32 = 64;

impl<const PANELS: usize, const STAGES: usize> Smem<Layout<PANELS, STAGES>> {
    #[inline(always)]
    pub(super) fn load_chunks(self, Params { problem, parts, sorts }: &Params, own: u32) {
        let [makers, loaders] = helpers(PANELS);
        let (Problem { packing, pool, sizes, out, .. }, strips) =
            (problem, Strip::count(&problem.sizes));
        let sharing = Sharing::by_block(strips * parts.count);
        let (mut loader, mut rounds) =
            (Loader::new(own, loaders), Rounds::new(packing, sharing, *sorts));
        while let Some([row, item]) = rounds.next(packing, sharing) {
            // The first parts come last, so that spare blocks take two each.
            let (strip, part) = (Strip::nth(sizes, item % strips), parts.count - 1 - item / strips);
            // SAFETY: the row is one of the packing's.
            match unsafe { Row::read(packing, pool, row) } {
                Row::Scan(sequence) => {
                    if let Some(task) = parts.task(part, &sequence, (packing, sizes.dstate)) {
                        self.load_task(problem, strip, (sequence, task), &mut loader);
                    }
                }
                // SAFETY: the schedule checked the tokens.
                Row::Zero(tokens) if part == 0 && own == 0 && !parts.stashes => unsafe {
                    zero_outputs::<STRIP>(out, tokens, [strip.head, strip.start, sizes.headdim])
                },
                Row::Zero(_) => {}
            }
            warp::sync();
        }
        self.conveyor().stop(loader, makers);
    }

    #[inline(always)]
    fn load_task(
        self,
        problem: &Problem,
        strip: Strip,
        (sequence, mut task): (Sequence, Task),
        loader: &mut Loader,
    ) {
        let (Problem { packing, pool, sizes, .. }, conveyor, head) =
            (problem, self.conveyor(), strip.head);
        let (first_row, own_row) =
            (head * sizes.headdim + strip.start, strip.start + 2 * thread::lane());
        if task.source < Order::ASIDE {
            // SAFETY: the schedule checked the slot, and the strip is one of the state's.
            unsafe { prefetch_rows(pool, sizes, task.source, head, strip.start..strip.end(sizes)) };
        }
        // SAFETY: the head is in range, and only rows that exist are read.
        let (rates, skips) = unsafe {
            (
                [&problem.a, &problem.dt_bias].map(|by_head| by_head.fetch_if(true, [head])),
                [0, 1].map(|i| problem.d.fetch_if(own_row < sizes.headdim, [head, own_row + i])),
            )
        };
        if task.source == Order::ASIDE || task.result == Order::ASIDE {
            let place = Place { start: task.silent_until, len: 0, first_row, outputs: 0 };
            let order = Order {
                source: task.source,
                destination: task.result,
                batch_row: sequence.row,
                chunks: 1,
            };
            conveyor.claim(loader, (place, order), |turn| conveyor.finish_copies(turn));
            if task.result == Order::ASIDE {
                return;
            }
            task.source = Order::NONE;
        }
        let ([a, bias], skips) =
            (rates.map(|rate| rate.get().to_bits()), skips.map(|skip| skip.get()));
        let group = head / sizes.heads_per_group;
        let fill = |turn: Turn<STAGES>, place: Place| {
            let notes = self.notes().at(turn.stage());
            notes.subject().store([head, a, bias, 0]);
            notes.skips().at(thread::lane()).store(skips);
            if place.len > 0 {
                // SAFETY: the schedule checked the tokens.
                unsafe { self.load_tiles(problem, turn, place, (strip, group)) };
            }
            conveyor.finish_copies(turn);
        };
        conveyor.load_task((packing, pool), (sequence, task), (first_row, loader), fill);
    }

    /// # Safety
    /// As for [`super::run`], with at least one token, and those, the strip and its group in range.
    #[inline(always)]
    unsafe fn load_tiles(
        self,
        problem: &Problem,
        turn: Turn<STAGES>,
        place: Place,
        (strip, group): (Strip, u32),
    ) {
        let (tiles, tokens) =
            (self.tiles().at(turn.stage()), || place.start..place.start + place.len);
        let (by_head, by_group) =
            ([strip.head, strip.start, problem.sizes.headdim], [group, 0, u32::MAX]);
        // SAFETY: each array has those tokens, and that head or group.
        unsafe {
            prefetch(problem, place.start.saturating_add(AHEAD), (strip, group), PANELS as u32);
            Matrix::of(tiles.b(), 0).copy::<PANELS>(&problem.b, tokens(), by_group);
            Matrix::of(tiles.x(), 0).copy::<1>(&problem.x, tokens(), by_head);
            if place.outputs > 0 {
                Matrix::of(tiles.c(), 0).copy::<PANELS>(&problem.c, tokens(), by_group);
            }
            if place.outputs > 0 && problem.z.is_present() {
                Matrix::of(tiles.z(), 0).copy::<1>(&problem.z, tokens(), by_head);
            }
        }
    }
}

/// Asks L2 for a chunk's worth of tokens, or for the call's last.
///
/// # Safety
/// The call must have a token, and the strip and its group must be in range.
#[inline(always)]
unsafe fn prefetch(problem: &Problem, start: u32, (strip, group): (Strip, u32), panels: u32) {
    let Problem { x, dt, b, c, packing, .. } = problem;
    let token = start.saturating_add(thread::lane() % CHUNK).min(packing.tokens - 1);
    let is_first = thread::lane() < CHUNK;
    let own =
        if is_first { x.at([token, strip.head, strip.start]) } else { dt.at([token, strip.head]) };
    let shared = if is_first { b.at([token, group, 0]) } else { c.at([token, group, 0]) };
    // SAFETY: the token was clamped, and a row of B or C has those panels.
    unsafe {
        memory::prefetch(own);
        for panel in 0..panels {
            memory::prefetch(shared + u64::from(panel * ROW_BYTES));
        }
    }
}
