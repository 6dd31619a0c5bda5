//! Asks L2 for what the loader will soon want. A whole warp calls each of these.

use core::ops::Range;

use super::items::{Item, Items};
use super::{CHUNK, Params, STRIP};
use crate::isa::{memory, thread, tma, warp};
use crate::ops::ssd::Problem;
use crate::recurrence::prefetch_rows;
use crate::tile::ragged;

/// # Safety
/// As for [`super::run`], with the head and a chunk's tokens, of which there must be some, in range.
#[inline(always)]
pub unsafe fn prefetch_dt(problem: &Problem, head: u32, tokens: Range<u32>) {
    for i in 0..2 {
        let token = (tokens.start + 2 * thread::lane() + i).min(tokens.end - 1);
        // SAFETY: the head is in range, and the token is clamped to the chunk.
        unsafe { memory::prefetch(problem.dt.at([token, head])) };
    }
}

/// # Safety
/// As for [`prefetch_dt`], with the item and its group in range.
#[inline(always)]
pub unsafe fn prefetch_tiles<const PANELS: usize>(
    params: &Params,
    item: Item,
    group: u32,
    tokens: Range<u32>,
    has_c: bool,
) {
    let at =
        |head, panel| ragged::coordinates(tokens.start, tokens.end - tokens.start, head, panel);
    if warp::elect() {
        // SAFETY: a ragged box holds only these tokens, of the item's head.
        unsafe { tma::prefetch(&params.x, at(item.head, item.strip)) };
        // A group's heads run together, so they take turns.
        if (item.head + tokens.start / CHUNK).is_multiple_of(8) {
            for panel in 0..PANELS as u32 {
                // SAFETY: the same tokens, of its group.
                unsafe { tma::prefetch(&params.b, at(group, panel)) };
                if has_c {
                    // SAFETY: the same for C.
                    unsafe { tma::prefetch(&params.c, at(group, panel)) };
                }
            }
        }
    }
}

/// What the block will likely load first. It needs no wait for the prior kernels.
#[inline(always)]
pub fn prefetch_first_item(params: &Params) {
    let (Params { problem, partition, .. }, packing) = (params, &params.problem.packing);
    let heads = problem.sizes.heads;
    let first = Items::unsorted(partition, heads).next(partition, packing, heads);
    let Some(Item { row, head, strip }) =
        first.filter(|item| item.row < packing.batch && !partition.sorts)
    else {
        return;
    };
    // SAFETY: the row is in the batch. An i64's first word is its low one.
    let (start, slot) = (unsafe { memory::peek(packing.cu_seqlens.at([row])) }, unsafe {
        memory::peek(packing.sources.at([row]))
    });
    let (start, slot) = (warp::uniform(start), warp::uniform(slot));
    if packing.has_initial_states.is_present() && slot < problem.pool.slots {
        let rows = strip * STRIP..problem.sizes.headdim.min((strip + 1) * STRIP);
        // SAFETY: the slot was checked, and the rows are the item's.
        unsafe { prefetch_rows(&problem.pool, &problem.sizes, slot, head, rows) };
    }
    if start < packing.tokens {
        // SAFETY: the tokens were clamped to the buffer.
        unsafe { prefetch_dt(problem, head, start..packing.tokens.min(start + CHUNK)) };
    }
    // SAFETY: the item's head is in range.
    unsafe { problem.prefetch_head(head) };
}
