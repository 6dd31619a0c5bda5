//! Asks L2 for what the loader will soon want. A whole warp calls each of these.

use core::ops::Range;

use super::items::{Item, Items};
use super::{CHUNK, Params, STRIP};
use crate::isa::{memory, thread, tma, warp};
use crate::ops::ssd::{Problem, prefetch_rows};
use crate::tile::ragged;

/// # Safety
/// As for [`super::run`], with the head and a chunk's tokens, of which there must be some, in range.
#[inline(always)]
pub unsafe fn prefetch_dt(problem: &Problem, head: u32, tokens: Range<u32>) {
    for i in 0..2 {
        let token = (tokens.start + 2 * thread::lane() + i).min(tokens.end - 1);
        // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise.
    unsafe {
        if warp::elect() {
            tma::prefetch(&params.x, at(item.head, item.strip));
            // A group's heads run together, so they take turns.
            if (item.head + tokens.start / CHUNK).is_multiple_of(8) {
                for panel in 0..PANELS as u32 {
                    tma::prefetch(&params.b, at(group, panel));
                    if has_c {
                        tma::prefetch(&params.c, at(group, panel));
                    }
                }
            }
        }
    }
}

/// What the block will likely load first. It needs no wait for the prior kernels.
///
/// # Safety
/// As for [`super::run`].
#[inline(always)]
pub unsafe fn prefetch_first_item(params: &Params) {
    let (Params { problem, partition, .. }, packing) = (params, &params.problem.packing);
    let first = Items::unsorted(partition).next_place(partition, packing, problem.sizes.heads);
    let Some(Item { row, head, strip }) =
        first.filter(|item| item.row < packing.batch && !partition.sorts)
    else {
        return;
    };
    // SAFETY: the caller's promise, and what is peeked at is checked. An i64's first word is its low one.
    unsafe {
        let (start, slot) =
            (memory::peek(packing.cu_seqlens.at([row])), memory::peek(packing.sources.at([row])));
        let (start, slot) = (warp::uniform(start), warp::uniform(slot));
        if packing.has_initial_states.is_present() && slot < problem.pool.slots {
            let rows = strip * STRIP..problem.sizes.headdim.min((strip + 1) * STRIP);
            prefetch_rows(&problem.pool, &problem.sizes, slot, head, rows);
        }
        if start < packing.tokens {
            prefetch_dt(problem, head, start..packing.tokens.min(start + CHUNK));
        }
        problem.prefetch_head(head);
    }
}
