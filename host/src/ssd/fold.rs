//! What materialize and commit share: folding entries into the states of all layers.

use ferromamba_kernels::entry::{COMMIT, COMMIT_GENERAL};
use ferromamba_kernels::ops::commit::Params;
use ferromamba_kernels::recurrence::{LANE_ROWS, STRIP, Sizes};

use super::{for_state, tuned_kernel, warp_grid};
use crate::recurrence::moves::{Moves, settle};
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
    let (mut planner, first_layer) = (Planner::new(stream), moves.cache.layer(0)?);
    let (rows, [heads, headdim, dstate]) = (moves.bind(&mut planner)?, first_layer.state_shape());
    let (layers, are_aligned) = moves.cache.bind_layers(&mut planner)?;
    let (dither, next_dither) = first_layer.bind_rounding(&mut planner)?;
    let heads_per_group = heads / moves.entries.groups as u32;
    let params = Params {
        rows,
        layers,
        a: planner.array("a", a, [rows.layer_count, heads], FLOATS)?,
        dither,
        sizes: Sizes { heads, heads_per_group, headdim, dstate },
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
        decline_unless!(are_aligned, "it needs states that start on multiples of 16 bytes");
        Ok(kernel)
    })?;
    let blocks = |warps| warp_grid(&[rows.layer_count, rows.batch, heads, warps]);
    let fold = match tuned {
        Some(kernel) => Launch::new(kernel, blocks(headdim.div_ceil(STRIP))?, params).early(),
        None => Launch::new(&COMMIT_GENERAL, blocks(1)?, params),
    };
    let launches = moves
        .move_conv_states(rows)?
        .into_iter()
        .chain([fold, settle(rows, true)?])
        .chain(next_dither);
    // SAFETY: the arrays were checked, the tuned kernel has accepted, and the caller's promise.
    Ok(unsafe { planner.finish(launches.collect()) })
}
