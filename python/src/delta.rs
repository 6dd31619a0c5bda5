//! The gated delta rule: prefill, the plain step, and ReplaySSM's.

use ferromamba::cache::Cursors;
use ferromamba::delta::{Decode, Inputs, Prefill};
use ferromamba::ssd::Batch;
use ferromamba::{View, ViewMut};

use crate::argument::extents;
use crate::call::{Optionally, launch, ops};
use crate::slots::Slots;
use crate::tables::{MAX_TOKENS, count_rows, first_slots, snapshots, token_slots};

ops! {
    fn delta_prefill(
        call,
        q: View<'_>,
        k: View<'_>,
        v: View<'_>,
        gate: View<'_>,
        beta: View<'_>,
        A_log as "a_log": View<'_>,
        dt_bias: View<'_>,
        lower_bound: Option<f32>,
        beta_scale: f32,
        scale: Option<f32>,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        state_scale as "Scales": Option<ViewMut<'_>>,
        state_indices: View<'_>,
        null_block_id: i64,
        cu_seqlens: View<'_>,
        out: ViewMut<'_>,
        has_initial_states: View<'_>,
        cu_snapshots: Option<View<'_>>,
        offsets: Option<View<'_>>,
        slots: Option<View<'_>>,
        batch_invariant: bool,
    ) {
        let (snapshots, mut call) = (snapshots([cu_snapshots, offsets, slots]), call);
        let mut slots = Slots::new(state, state_scale, null_block_id)?.delta(&gate, 2);
        let bytes = Prefill::workspace_bytes(call.stream().device());
        let workspace = (!batch_invariant).then(|| call.workspace(bytes)).transpose()?;
        let inputs = Inputs { q, k, v, gate, beta, a_log: A_log, dt_bias };
        let op = Prefill::new(inputs, Batch { cu_seqlens, state_indices }, slots.layer()?, out)
            .has_initial_states(has_initial_states)
            .with(snapshots, Prefill::snapshots)
            .with(workspace, Prefill::workspace)
            .with(scale, Prefill::scale);
        launch(op.lower_bound(lower_bound).beta_scale(beta_scale).plan(call.stream()))
    }

    fn delta_step(
        call,
        q: View<'_>,
        k: View<'_>,
        v: View<'_>,
        gate: View<'_>,
        beta: View<'_>,
        A_log as "a_log": View<'_>,
        dt_bias: View<'_>,
        lower_bound: Option<f32>,
        beta_scale: f32,
        scale: Option<f32>,
        initial_state as "layer" | "dtype" | "State" | "state": ViewMut<'_>,
        state_indices as "token_slots" | "tokens": View<'_>,
        null_block_id: i64,
        cu_seqlens: Option<View<'_>>,
        out: ViewMut<'_>,
        num_accepted_tokens as "accepted": Option<View<'_>>,
    ) {
        let rows = count_rows(extents("v", &v, ["tokens", "heads", "value_dim"])?[0], cu_seqlens)?;
        let mut slots = Slots::new(initial_state, None, null_block_id)?.delta(&gate, 2);
        let drafts = num_accepted_tokens.map(|counts| {
            token_slots("state_indices", state_indices, rows, cu_seqlens).map(|table| (table, counts))
        });
        let inputs = Inputs { q, k, v, gate, beta, a_log: A_log, dt_bias };
        let op = Decode::new(inputs, first_slots(state_indices, rows)?, slots.layer()?, out)
            .with(cu_seqlens, |op, bounds| op.cu_seqlens(bounds).tokens(MAX_TOKENS))
            .with(drafts.transpose()?, |op, (table, counts)| op.tokens(table.shape()[1]).token_slots(table, counts))
            .with(scale, Decode::scale);
        launch(op.lower_bound(lower_bound).beta_scale(beta_scale).plan(call.stream()))
    }

    fn delta_replay(
        call,
        q: View<'_>,
        k: View<'_>,
        v: View<'_>,
        gate: View<'_>,
        beta: View<'_>,
        A_log as "a_log": View<'_>,
        dt_bias: View<'_>,
        lower_bound: Option<f32>,
        beta_scale: f32,
        scale: Option<f32>,
        state as "layer" | "dtype" | "State": ViewMut<'_>,
        state_scale as "Scales": Option<ViewMut<'_>>,
        state_indices: View<'_>,
        null_block_id: i64,
        cu_seqlens: View<'_>,
        out: ViewMut<'_>,
        x_cache as "RingX" | "window": ViewMut<'_>,
        k_cache as "RingB" | "groups" | "B_cache": ViewMut<'_>,
        g_cache as "RingSteps": ViewMut<'_>,
        ring_start as "starts": View<'_>,
        num_live as "lives": View<'_>,
        max_seqlen as "tokens" | "max_tokens": usize,
    ) {
        let slots = Slots::new(state, state_scale, null_block_id)?.delta(&gate, 2);
        let mut slots = slots.ring([x_cache, k_cache, g_cache], Cursors::Shared, max_seqlen)?;
        let inputs = Inputs { q, k, v, gate, beta, a_log: A_log, dt_bias };
        let layer = slots.layer()?.cursors(ring_start, num_live)?;
        let op = Decode::replay(inputs, state_indices, layer, out).tokens(max_seqlen).cu_seqlens(cu_seqlens);
        let op = op.with(scale, Decode::scale).lower_bound(lower_bound).beta_scale(beta_scale);
        launch(op.plan(call.stream()))
    }
}
