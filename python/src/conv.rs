//! The causal convolution, on conv states of `[slots, channels, columns]`.

use ferromamba::conv::{ConvPrefill, ConvUpdate, Filter};
use ferromamba::ssd::Batch;
use ferromamba::{View, ViewMut};

use crate::argument::{as_mut, extents, in_place, transposed, transposed_mut};
use crate::call::{Optionally, launch, ops};
use crate::error::Result;
use crate::slots::Slots;
use crate::tables::{count_rows, first_slots};

fn slots<'a>(states: ViewMut<'a>, weight: &View<'_>, null_slot: i64) -> Result<Slots<'a>> {
    extents("conv_state", &states.view(), ["slots", "channels", "columns"])?;
    // Every layer has a recurrent state, so each slot's first element stands in for one.
    let first = in_place(&states)?.select(2, 0)?.narrow(1, 0..1)?.unflatten(1, &[1; 3])?;
    // SAFETY: a convolution never touches the recurrent state.
    Slots::new(unsafe { as_mut(first) }?, None, null_slot)?.conv(transposed_mut(states)?, weight)
}

ops! {
    fn causal_conv1d_fn(
        call,
        x: View<'_>,
        weight as "width": View<'_>,
        bias: Option<View<'_>>,
        conv_states as "layer" | "dtype" | "Conv" | "max_tokens": ViewMut<'_>,
        query_start_loc as "cu_seqlens": View<'_>,
        cache_indices as "state_indices": View<'_>,
        has_initial_state as "has_initial_states": View<'_>,
        silu: bool,
        null_block_id: i64,
        out: ViewMut<'_>,
    ) {
        let (mut slots, filter) = (slots(conv_states, &weight, null_block_id)?, Filter { weight, bias, silu });
        let batch = Batch { cu_seqlens: query_start_loc, state_indices: cache_indices };
        let op = ConvPrefill::new(transposed(x)?, filter, batch, slots.layer()?, transposed_mut(out)?);
        launch(op.has_initial_states(has_initial_state).plan(call.stream()))
    }

    /// With no `x`, the inputs are in `out`.
    fn causal_conv1d_update(
        call,
        out: ViewMut<'_>,
        x: Option<View<'_>>,
        conv_state as "layer" | "dtype" | "Conv" | "max_tokens": ViewMut<'_>,
        weight as "width": View<'_>,
        bias: Option<View<'_>>,
        silu: bool,
        conv_state_indices as "state_indices": View<'_>,
        num_accepted_tokens as "accepted": Option<View<'_>>,
        query_start_loc as "cu_seqlens": Option<View<'_>>,
        max_query_len as "tokens": usize,
        null_block_id: i64,
    ) {
        let x = x.map_or_else(|| in_place(&out), Ok)?;
        let [tokens, _] = extents("x", &x, ["tokens", "channels"])?;
        let rows = count_rows(tokens / max_query_len.max(1), query_start_loc)?;
        let (mut slots, filter) = (slots(conv_state, &weight, null_block_id)?, Filter { weight, bias, silu });
        let op = ConvUpdate::new(x, filter, first_slots(conv_state_indices, rows)?, slots.layer()?, out)
            .tokens(max_query_len)
            .with(query_start_loc, ConvUpdate::cu_seqlens)
            .with(num_accepted_tokens, |op, counts| op.speculative(true).accepted(counts));
        launch(op.plan(call.stream()))
    }
}
