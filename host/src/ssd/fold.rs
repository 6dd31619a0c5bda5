//! What materialize and commit share: folding entries into the states of all layers.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{COMMIT, COMMIT_GENERAL};
use ferromamba_kernels::ops::commit::Params;
use ferromamba_kernels::recurrence::{LANE_ROWS, STRIP, Sizes};

use super::{TUNED_PARTS, for_state, tuned_kernel, warp_grid};
use crate::cache::needs_aligned_parts;
use crate::recurrence::moves::{Moves, move_conv_states, settle};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{FLOATS, Planner, decline_unless};
use crate::{DType, Plan, Result, Stream, Tier, View};

/// # Safety
/// The cache must be borrowed mutably.
pub unsafe fn plan<'a>(
    moves: Moves<'a>,
    a: View<'a>,
    tier: Option<Tier>,
    stream: &'a Stream,
) -> Result<Plan<'a>> {
    let (mut planner, mut launches) = (Planner::new(stream), Vec::new());
    let ([heads, headdim, dstate], layers) =
        (moves.cache.layer(0)?.state_shape(), moves.cache.config().layers);
    let sizes =
        Sizes { heads, heads_per_group: heads / moves.entries.groups as u32, headdim, dstate };
    let a = planner.array("a", a, [layers as u32, heads], FLOATS)?;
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
        };
        let tuned = planner.choose(tier, || {
            let kernels = for_state(COMMIT, rows.pool.states.dtype);
            let kernel = tuned_kernel(stream.device(), kernels, &params.sizes, LANE_ROWS)?;
            decline_unless!(
                params.entry_dtype == DType::BF16,
                "it takes bf16, not {}",
                params.entry_dtype
            );
            needs_aligned_parts(&rows.pool.pages, TUNED_PARTS)?;
            decline_unless!(
                stack.are_states_aligned,
                "it needs states that start on multiples of 16 bytes"
            );
            Ok(kernel)
        })?;
        let blocks = |warps| warp_grid(&[rows.layer_count, rows.batch, heads, warps]);
        let fold = match tuned {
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
