//! Folding entries into states: in all layers for materialize and commit, and in one before a prefill.

use ferromamba_kernels::abi::{Array, Marked, Pool};
use ferromamba_kernels::entry::{COMMIT, COMMIT_GENERAL, DELTA_COMMIT, FOLD_FOR_PREFILL};
use ferromamba_kernels::ops::before_prefill;
use ferromamba_kernels::ops::commit::Params;
use ferromamba_kernels::recurrence::schedule::Packing;
use ferromamba_kernels::recurrence::{LANE_ROWS, STRIP, Sizes, WARPS};

use super::kernels::{
    TUNED_PARTS, delta_kernel, for_state, staging_bytes, tuned_kernel, warp_grid,
};
use super::moves::{Moves, move_conv_states, settle};
use super::packing::note_marks;
use crate::cache::{CacheConfig, needs_aligned_parts};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{FLOATS, Planner, decline_unless};
use crate::{Plan, Result, Stream, Tier, View};

/// Only Mamba2 has an `a`.
///
/// # Safety
/// The cache must be borrowed mutably.
pub unsafe fn plan<'a>(
    moves: Moves<'a>,
    a: Option<View<'a>>,
    tier: Option<Tier>,
    stream: &'a Stream,
) -> Result<Plan<'a>> {
    let (mut planner, mut launches) = (Planner::new(stream), Vec::new());
    let ([heads, headdim, dstate], layers) =
        (moves.cache.layer(0)?.state_shape(), moves.cache.config().layers);
    let sizes =
        Sizes { heads, heads_per_group: heads / moves.entries.groups as u32, headdim, dstate };
    let recurrence = moves.cache.config().recurrence;
    require!(
        recurrence.is_delta() == a.is_none(),
        "cache",
        recurrence,
        "hold Mamba2's states for `new`, and a delta rule's for `delta`"
    );
    let a = planner.optional("a", a, [layers as u32, heads], FLOATS)?;
    for (stack, rows) in moves.bind(&mut planner)? {
        let (dither, next_dither) = stack.first.rounding();
        let a = Array { address: a.at([stack.first.index as u32, 0]), ..a };
        let params = Params {
            rows,
            layers: stack.states,
            a,
            dither,
            sizes,
            entry_dtype: moves.entries.dtype,
            recurrence,
        };
        let tuned = planner.choose(tier, || {
            let (device, state) = (stream.device(), rows.pool.states.dtype);
            let kernel = match recurrence.is_delta() {
                true => delta_kernel(device, DELTA_COMMIT, &sizes, state),
                false => tuned_kernel(device, for_state(COMMIT, state), &sizes, LANE_ROWS),
            }?;
            needs_aligned_parts(&rows.pool.pages, TUNED_PARTS)?;
            decline_unless!(
                stack.are_states_aligned,
                "it needs states that start on multiples of 16 bytes"
            );
            Ok(kernel)
        })?;
        let blocks = |warps| warp_grid(&[rows.layer_count, rows.batch, heads, warps]);
        let fold = match tuned {
            Some(kernel) if recurrence.is_delta() => {
                let bytes = staging_bytes(rows.entries(0).window);
                Launch::new(kernel, blocks(WARPS)?, params).with_extra_shared(bytes).early()
            }
            Some(kernel) => Launch::new(kernel, blocks(headdim.div_ceil(STRIP))?, params).early(),
            None => Launch::new(&COMMIT_GENERAL, blocks(1)?, params),
        };
        launches.extend(
            move_conv_states(&stack, rows)?
                .into_iter()
                .chain([fold, settle(rows, true)?])
                .chain(next_dither),
        );
    }
    // SAFETY: the arrays were checked, the tuned kernel has accepted, and the cache is borrowed mutably.
    Ok(unsafe { planner.finish(launches) })
}

/// The launches that must come before a prefill's. If they fold its rings, `packing` is told so.
pub fn before_prefill(
    packing: &mut Packing,
    (config, pool): (&CacheConfig, Pool),
    sizes: Sizes,
    a: Array<1>,
) -> Result<Vec<Launch>> {
    let mut launches = Vec::from_iter(note_marks(packing, pool, Marked::State)?);
    let continues_rings = pool.pages.ring_rows > 0 && packing.has_initial_states.is_present();
    if let Some(ring) = config.replay.as_ref().filter(|_| continues_rings) {
        let (entry_dtype, recurrence) = (ring.dtype, config.recurrence);
        let params =
            before_prefill::Params { packing: *packing, pool, a, sizes, entry_dtype, recurrence };
        launches.push(
            Launch::new(&FOLD_FOR_PREFILL, warp_grid(&[packing.batch, sizes.heads])?, params)
                .early(),
        );
        packing.starts_in_destination = true;
    }
    Ok(launches)
}
