//! The recurrence: prefill, the plain step, and ReplaySSM's.

use ferromamba::cache::{Cursors, StateCache};
use ferromamba::ssd::{Batch, Decode, Inputs, Materialize, Prefill};
use ferromamba::{View, ViewMut};

use crate::argument::extents;
use crate::call::{Optionally, launch, ops};
use crate::error::{Result, invalid};
use crate::slots::Slots;
use crate::tables::{MAX_TOKENS, count_rows, first_rows, first_slots, snapshots, token_slots};

/// A decode's arguments as vLLM gives them, with each head's values repeated.
struct Expanded<'a> {
    inputs: Inputs<'a>,
    d: Option<View<'a>>,
    dt_bias: Option<View<'a>>,
    z: Option<View<'a>>,
    dt_softplus: bool,
}

/// Drops the axes after the first `rank`. The package checks that they repeat one value.
fn for_each_head(mut view: View<'_>, rank: usize) -> Result<View<'_>> {
    while view.shape().len() > rank {
        view = view.select(rank, 0)?;
    }
    Ok(view)
}

impl<'a> Expanded<'a> {
    fn decode(self, form: impl FnOnce(Inputs<'a>) -> Decode<'a>) -> Result<Decode<'a>> {
        let Self { inputs, d, dt_bias, z, dt_softplus } = self;
        let (dt, a) = (for_each_head(inputs.dt, 2)?, for_each_head(inputs.a, 1)?);
        let dt_bias = dt_bias.map(|bias| for_each_head(bias, 1)).transpose()?;
        let op = form(Inputs { dt, a, ..inputs }).with(d, Decode::d).with(z, Decode::z);
        // vLLM's decode has no clamp.
        let op = op.dt_limit(f32::NEG_INFINITY, f32::INFINITY);
        Ok(op.with(dt_bias, Decode::dt_bias).dt_softplus(dt_softplus))
    }
}

fn count_tokens(x: &View<'_>) -> Result<usize> {
    Ok(extents("x", x, ["tokens", "heads", "headdim"])?[0])
}

ops! {
    fn ssd_prefill(
        call,
        x: View<'_>,
        dt: View<'_>,
        A as "a": View<'_>,
        B as "b": View<'_>,
        C as "c": View<'_>,
        cu_seqlens: View<'_>,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        state_indices: View<'_>,
        has_initial_states: View<'_>,
        out: ViewMut<'_>,
        D as "d": Option<View<'_>>,
        z: Option<View<'_>>,
        dt_bias: Option<View<'_>>,
        dt_softplus: bool,
        dt_min: f32,
        dt_max: f32,
        state_scale as "Scales": Option<ViewMut<'_>>,
        cu_snapshots: Option<View<'_>>,
        offsets: Option<View<'_>>,
        slots: Option<View<'_>>,
        null_block_id: i64,
    ) {
        let snapshots = snapshots([cu_snapshots, offsets, slots]);
        let mut slots = Slots::new(state, state_scale, null_block_id)?;
        let (inputs, batch) = (Inputs { x, dt, a: A, b: B, c: C }, Batch { cu_seqlens, state_indices });
        let op = Prefill::new(inputs, batch, slots.layer()?, out)
            .has_initial_states(has_initial_states)
            .with(snapshots, Prefill::snapshots)
            .with(D, Prefill::d)
            .with(z, Prefill::z)
            .with(dt_bias, Prefill::dt_bias);
        launch(op.dt_softplus(dt_softplus).dt_limit(dt_min, dt_max).plan(call.stream()))
    }

    fn selective_state_update(
        call,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        x: View<'_>,
        dt: View<'_>,
        A as "a": View<'_>,
        B as "b": View<'_>,
        C as "c": View<'_>,
        D as "d": Option<View<'_>>,
        dt_bias: Option<View<'_>>,
        z: Option<View<'_>>,
        dt_softplus: bool,
        state_batch_indices as "state_indices" | "token_slots" | "tokens": View<'_>,
        dst_state_batch_indices as "destination_indices": Option<View<'_>>,
        null_block_id: i64,
        out: ViewMut<'_>,
        num_accepted_tokens as "accepted": Option<View<'_>>,
        cu_seqlens: Option<View<'_>>,
        rounding_key: Option<ViewMut<'_>>,
    ) {
        let (rows, table) = (count_rows(count_tokens(&x)?, cu_seqlens)?, state_batch_indices);
        let mut slots = Slots::new(state, None, null_block_id)?.rounding(rounding_key);
        let (layer, sources) = (slots.layer()?, first_slots(table, rows)?);
        let op = Expanded { inputs: Inputs { x, dt, a: A, b: B, c: C }, d: D, dt_bias, z, dt_softplus }
            .decode(|inputs| Decode::new(inputs, sources, layer, out))?
            .with(cu_seqlens, |op, bounds| op.cu_seqlens(bounds).tokens(MAX_TOKENS));
        let op = match (num_accepted_tokens, dst_state_batch_indices) {
            (None, None) => op,
            (None, Some(destinations)) => op.destination_indices(first_slots(destinations, rows)?),
            (Some(accepted), None) => {
                let table = token_slots("state_batch_indices", table, rows, cu_seqlens)?;
                op.tokens(table.shape()[1]).token_slots(table, accepted)
            }
            (Some(_), Some(_)) => {
                let rule = "be `state_batch_indices` when speculating";
                return Err(invalid("dst_state_batch_indices", rule, format_args!("another")).into());
            }
        };
        launch(op.plan(call.stream()))
    }

    fn replay_linear(
        call,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        x: View<'_>,
        dt: View<'_>,
        A as "a": View<'_>,
        B as "b": View<'_>,
        C as "c": View<'_>,
        D as "d": Option<View<'_>>,
        dt_bias: Option<View<'_>>,
        z: Option<View<'_>>,
        dt_softplus: bool,
        x_cache as "RingX" | "window": ViewMut<'_>,
        dt_cache as "RingSteps": ViewMut<'_>,
        B_cache as "RingB" | "groups": ViewMut<'_>,
        write_pos as "positions": View<'_>,
        is_flush as "flushes": View<'_>,
        state_batch_indices as "state_indices": View<'_>,
        null_block_id: i64,
        out: ViewMut<'_>,
        rounding_key: Option<ViewMut<'_>>,
    ) {
        let rows = count_tokens(&x)?;
        let slots = Slots::new(state, None, null_block_id)?.rounding(rounding_key);
        let mut slots = slots.ring([x_cache, B_cache, dt_cache], Cursors::Linear, 1)?;
        let (layer, sources) = (slots.layer()?, first_slots(state_batch_indices, rows)?);
        let op = Expanded { inputs: Inputs { x, dt, a: A, b: B, c: C }, d: D, dt_bias, z, dt_softplus }
            .decode(|inputs| Decode::replay(inputs, sources, layer, out))?;
        launch(op.positions(first_rows(write_pos, rows)?, first_rows(is_flush, rows)?).plan(call.stream()))
    }

    fn replay_circular(
        call,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        x_cache as "RingX" | "window": ViewMut<'_>,
        B_cache as "RingB" | "groups": ViewMut<'_>,
        dt_cache as "RingSteps": ViewMut<'_>,
        ring_start as "starts": View<'_>,
        prev_num_accepted_tokens as "lives": View<'_>,
        x: View<'_>,
        dt: View<'_>,
        A as "a": View<'_>,
        B as "b": View<'_>,
        C as "c": View<'_>,
        out: ViewMut<'_>,
        cu_seqlens: View<'_>,
        max_seqlen as "tokens" | "max_tokens": usize,
        state_batch_indices as "state_indices": View<'_>,
        D as "d": Option<View<'_>>,
        dt_bias: Option<View<'_>>,
        dt_softplus: bool,
        pad_slot_id: i64,
        state_scale as "Scales": Option<ViewMut<'_>>,
    ) {
        let sources = first_slots(state_batch_indices, count_rows(0, Some(cu_seqlens))?)?;
        let slots = Slots::new(state, state_scale, pad_slot_id)?;
        let mut slots = slots.ring([x_cache, B_cache, dt_cache], Cursors::Shared, max_seqlen)?;
        let layer = slots.layer()?.cursors(ring_start, prev_num_accepted_tokens)?;
        let op = Expanded { inputs: Inputs { x, dt, a: A, b: B, c: C }, d: D, dt_bias, z: None, dt_softplus }
            .decode(|inputs| Decode::replay(inputs, sources, layer, out))?;
        launch(op.tokens(max_seqlen).cu_seqlens(cu_seqlens).plan(call.stream()))
    }

    fn materialize_ssm_state(
        call,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        x_cache as "RingX" | "window": ViewMut<'_>,
        B_cache as "RingB" | "groups": ViewMut<'_>,
        dt_cache as "RingSteps": ViewMut<'_>,
        ring_start as "starts": View<'_>,
        num_live as "lives": View<'_>,
        A as "a": Option<View<'_>>,
        max_seqlen as "max_tokens": usize,
        state_indices: View<'_>,
        dst_state_indices as "destination_indices": Option<View<'_>>,
        null_block_id: i64,
        state_scale as "Scales": Option<ViewMut<'_>>,
    ) {
        let slots = Slots::new(state, state_scale, null_block_id)?;
        let slots = if A.is_some() { slots } else { slots.delta(&dt_cache.view(), 3) };
        let mut slots = slots.ring([x_cache, B_cache, dt_cache], Cursors::Shared, max_seqlen)?;
        let mut cache = StateCache::over_layers(vec![slots.layer()?.cursors(ring_start, num_live)?])?;
        let op = match A.map(|a| for_each_head(a, 1)).transpose()? {
            Some(a) => {
                let a = a.unflatten(0, &[1, extents("A", &a, ["heads"])?[0]])?;
                Materialize::new(&mut cache, a, state_indices)
            }
            None => Materialize::delta(&mut cache, state_indices),
        };
        launch(op.with(dst_state_indices, Materialize::destination_indices).plan(call.stream()))
    }
}
