//! All that lies between a layer's projections, in one call on an engine's pages and tables.

use ferromamba::delta::Prefill;
use ferromamba::mixer::{Core, CoreWeights, DeltaCore, DeltaInputs, MixerConfig};
use ferromamba::norm::Gate;
use ferromamba::{View, ViewMut};

use crate::argument::{extents, groups};
use crate::batch::{Decodes, Page, Prefills, Step};
use crate::call::{Optionally, launch, ops};
use crate::error::Result;

groups! {
    struct Mamba2Weights<'a> {
        conv_weight: View<'a>,
        conv_bias: Option<View<'a>>,
        a: View<'a>,
        d: View<'a>,
        dt_bias: View<'a>,
        norm_weight: Option<View<'a>>,
        epsilon: f32,
        groups: usize,
        batch_invariant: bool,
    }

    struct DeltaWeights<'a> {
        conv_weight: View<'a>,
        a_log: View<'a>,
        dt_bias: View<'a>,
        lower_bound: Option<f32>,
        beta_scale: f32,
        norm_weight: View<'a>,
        has_sigmoid: bool,
        epsilon: f32,
        groups: usize,
        batch_invariant: bool,
    }
}

fn config(
    step: &Step<'_>,
    conv_weight: &View<'_>,
    (groups, epsilon, batch_invariant): (usize, f32, bool),
) -> Result<MixerConfig> {
    // A core never sees the hidden size.
    let mut config = MixerConfig::new(1, step.slots.state_shape(), groups);
    [_, config.conv_width] = extents("conv_weight", conv_weight, ["channels", "width"])?;
    (config.epsilon, config.batch_invariant) = (epsilon, batch_invariant);
    Ok(config)
}

ops! {
    /// Unless `is_gated`, `projected` may leave out z, and the gate and the norm are the caller's.
    fn mamba2_core(
        call,
        projected: View<'_>,
        out: ViewMut<'_>,
        is_gated: bool,
        weights: Mamba2Weights<'_>,
        page: Page<'_>,
        decodes: Decodes<'_>,
        prefills: Prefills<'_>,
    ) {
        let Mamba2Weights { conv_weight, conv_bias, a, d, dt_bias, norm_weight, .. } = weights;
        let (step, mut call, mut out) = (Step::new(page, &conv_weight, decodes, prefills)?, call, out);
        let config = config(&step, &conv_weight, (weights.groups, weights.epsilon, weights.batch_invariant))?;
        let [_, columns] = extents("projected", &projected, ["tokens", "columns"])?;
        let ungated = conv_weight.shape()[0] + config.state_shape[0];
        let projected = projected.narrow(1, if is_gated { 0 } else { columns.saturating_sub(ungated) }..columns)?;
        let weights = CoreWeights { conv_weight, conv_bias, a, d, dt_bias, norm_weight };
        let mut workspace = call.workspace(config.workspace_bytes(step.tokens))?;
        step.run(|layer, tokens, rows| {
            let (projected, out) = (projected.narrow(0, tokens.clone())?, out.reborrow().narrow(0, tokens)?);
            let core = Core::new(&config, weights, projected, layer, workspace.reborrow())
                .with(rows.decode, |core, (tokens, rows)| core.decode(tokens, rows))
                .with(rows.prefill, |core, (tokens, rows)| core.prefill(tokens, rows));
            launch(if is_gated { core.plan(out, call.stream()) } else { core.plan_scan(out, call.stream()) })
        })
    }

    /// Without `z`, the norm and the gate are the caller's.
    fn delta_core(
        call,
        qkv: View<'_>,
        gate: View<'_>,
        beta: View<'_>,
        z: Option<View<'_>>,
        out: ViewMut<'_>,
        weights: DeltaWeights<'_>,
        page: Page<'_>,
        decodes: Decodes<'_>,
        prefills: Prefills<'_>,
    ) {
        let DeltaWeights { conv_weight, a_log, dt_bias, norm_weight, .. } = weights;
        let (mut step, mut call, mut out) = (Step::new(page, &conv_weight, decodes, prefills)?, call, out);
        step.slots = step.slots.delta(&gate, 2);
        let config = config(&step, &conv_weight, (weights.groups, weights.epsilon, weights.batch_invariant))?;
        let may_cut = step.has_prefill() && !config.batch_invariant;
        let segments = if may_cut { Prefill::workspace_bytes(call.stream().device()) } else { 0 };
        let mut workspace = call.workspace(config.workspace_bytes(step.tokens).saturating_add(segments))?;
        let activation = if weights.has_sigmoid { Gate::Sigmoid } else { Gate::Silu };
        step.run(|layer, tokens, rows| {
            let [qkv, gate, beta] = [qkv, gate, beta].map(|all| all.narrow(0, tokens.clone()));
            let inputs = DeltaInputs { qkv: qkv?, conv_weight, gate: gate?, beta: beta?, a_log, dt_bias };
            let z = z.map(|z| z.narrow(0, tokens.clone())).transpose()?;
            let core = DeltaCore::new(&config, inputs, layer, workspace.reborrow())
                .lower_bound(weights.lower_bound)
                .beta_scale(weights.beta_scale)
                .with(z, |core, z| core.norm(z, norm_weight, activation))
                .with(rows.decode, |core, (tokens, rows)| core.decode(tokens, rows))
                .with(rows.prefill, |core, (tokens, rows)| core.prefill(tokens, rows));
            launch(core.plan(out.reborrow().narrow(0, tokens)?, call.stream()))
        })
    }
}
