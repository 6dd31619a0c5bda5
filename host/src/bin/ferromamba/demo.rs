//! What the program does with no command: each op at a real model's shape, checked and timed.

use anyhow::Result;
use ferromamba::cache::{ReplayConfig, StateCache};
use ferromamba::fp8::{Linear, LinearConfig};
use ferromamba::harness::accuracy::{self, Measured};
use ferromamba::harness::fp8::LinearCase;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::ssd::Accept;
use ferromamba::{DType, Plan, Stream, Tensor};

use crate::bench::decode::{DRAFTED, Shape};
use crate::bench::{self, Ceilings, Timed};
use crate::output::say;

pub fn run(stream: &Stream) -> Result<()> {
    let ceilings = Ceilings::measure(stream)?;
    prefill(stream, &ceilings)?;
    speculate(stream, &ceilings)?;
    let shapes = match stream.device().info().is_emulator {
        true => [[4, 256, 512], [160, 256, 512]],
        false => [[4, 4096, 7168], [4096, 4096, 7168]],
    };
    shapes.into_iter().try_for_each(|shape| linear(stream, &ceilings, shape))
}

fn linear(stream: &Stream, ceilings: &Ceilings, shape @ [m, n, k]: [usize; 3]) -> Result<()> {
    say!("\nFP8 linear layer from bf16: {m} tokens, {k} features to {n}")?;
    let case = LinearCase::normal(stream, LinearConfig::new(shape[1], shape[2]), shape[0])?;
    let layer = Linear::new(stream.device(), case.config.clone())?;
    let mut call = case.upload(stream, &layer, 0)?;
    launch(&call.plan(stream, &layer, false)?)?;
    report_errors(&case.verify_sample(&call.outcome(stream)?)?)?;

    report_time(&bench::products::measure(stream, "linear", shape, DType::BF16)?, ceilings)
}

fn launch(plan: &Plan<'_>) -> Result<()> {
    say!("  kernel   {}", plan.kernels().collect::<Vec<_>>().join(" + "))?;
    Ok(plan.launch()?)
}

fn report_errors(errors: &[Measured]) -> Result<()> {
    say!("  correct  relative error against f64: {}", accuracy::summary(errors))
}

fn prefill(stream: &Stream, ceilings: &Ceilings) -> Result<()> {
    let (model, lengths): (_, &[usize]) = match stream.device().info().is_emulator {
        true => (Model::new(4, 64, 128, 2), &[150, 17, 70]),
        false => (Model::new(128, 64, 128, 8), &[2048, 17, 1300, 406, 3000, 795, 187, 439]),
    };
    let Model { heads, headdim, dstate, groups } = model;
    say!("\nSSD prefill: {heads} heads x {headdim}, dstate {dstate}, {groups} groups")?;
    say!("  lengths  {lengths:?}, from and to f32 slots")?;

    let case = Case::random(model, lengths, 2, 0);
    let mut call = case.upload(stream, Placement::default())?;
    launch(&call.op()?.batch_invariant(false).plan(stream)?)?;
    report_errors(&case.verify(&call.outcome(stream)?)?)?;

    report_time(&bench::ssd::time(stream, &case, call)?, ceilings)
}

/// Prefills into 8-bit slots and goes on from them, keeping some of each step's drafts.
fn speculate(stream: &Stream, ceilings: &Ceilings) -> Result<()> {
    let (model, batch) = if stream.device().info().is_emulator {
        (Model::new(2, 64, 128, 1), 2)
    } else {
        (Model::new(128, 64, 128, 8), 16)
    };
    say!(
        "\nSpeculative decode: {batch} prompts into INT8 slots, then ReplaySSM steps of {DRAFTED} tokens"
    )?;
    let prompts = Case { has_initial_states: None, ..Case::random(model, &vec![40; batch], 0, 0) };
    let ring = ReplayConfig::new(model.groups).max_tokens(DRAFTED);
    let mut cache = StateCache::new(stream, &prompts.cache_config().dtype(DType::I8).replay(ring))?;
    launch(
        &prompts
            .upload_operands(stream, Placement::default())?
            .prefill(cache.layer_mut(0)?)?
            .plan(stream)?,
    )?;

    let counts: Vec<_> = (0..batch as i32).map(|row| 1 + row % DRAFTED as i32).collect();
    let [slots, accepted] = [&prompts.state_indices, &counts]
        .map(|values| Tensor::from_slice(stream, &[batch], values));
    let (slots, accepted) = (slots?, accepted?);
    let drafts = Case::random(model, &vec![DRAFTED; batch], 0, 1);
    let pool = Stored::download(stream, cache.layer(0)?)?.values();
    let mut step = Case { a: prompts.a, state_indices: prompts.state_indices, pool, ..drafts };
    let mut operands = step.upload_operands(stream, Placement::default())?;
    for _ in 0..2 {
        launch(&operands.replay(cache.layer_mut(0)?)?.tokens(DRAFTED).plan(stream)?)?;
        report_errors(&[step.verify_outputs(&operands.out(stream)?)?])?;
        Accept::new(&mut cache, slots.view(), accepted.view()).plan(stream)?.launch()?;
        say!("  accepted {counts:?}")?;
        for (row, &count) in counts.iter().enumerate() {
            let state = step.state_after(row, count as usize);
            step.pool.row_mut(step.state_indices[row] as usize).copy_from_slice(&state.bytes);
        }
    }
    let (timed, _) = bench::decode::replay(
        stream,
        Shape { model, batch, state: DType::I8, activations: DType::BF16 },
        DRAFTED,
    )?;
    report_time(&timed, ceilings)
}

fn report_time(timed: &Timed, ceilings: &Ceilings) -> Result<()> {
    let against =
        |floor_us| format!(", {:.2} times the floor of {floor_us:.1} us", timed.us / floor_us);
    say!(
        "  time     {:.1} us{}",
        timed.us,
        ceilings.floor_us(timed).map(against).unwrap_or_default()
    )
}
