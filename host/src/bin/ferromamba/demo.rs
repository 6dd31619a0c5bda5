//! What the program does with no command: each op at a real model's shape, checked and timed.

use anyhow::Result;
use ferromamba::fp8::Linear;
use ferromamba::harness::accuracy::{self, Measured};
use ferromamba::harness::fp8::LinearCase;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::{Plan, Stream};

use crate::bench::{self, Ceilings};

pub fn run(stream: &Stream) -> Result<()> {
    let ceilings = Ceilings::measure(stream)?;
    prefill(stream, ceilings.bytes_per_us)?;
    let shapes = match stream.device().info().is_emulator {
        true => [[4, 256, 512], [160, 256, 512]],
        false => [[4, 4096, 7168], [4096, 4096, 7168]],
    };
    shapes.into_iter().try_for_each(|shape| linear(stream, &ceilings, shape))
}

fn linear(stream: &Stream, ceilings: &Ceilings, shape @ [m, n, k]: [usize; 3]) -> Result<()> {
    println!("\nFP8 linear layer from bf16: {m} tokens, {k} features to {n}");
    let case = LinearCase::normal(stream, shape)?;
    let layer = Linear::new(stream.device(), case.config.clone())?;
    let mut call = case.upload(stream, &layer, 0)?;
    launch(&call.plan(stream, &layer, false)?)?;
    report_errors(&case.verify_sample(&call.outcome(stream)?)?);

    let us = bench::fp8::time_linear(stream, &layer, &case, call, false)?;
    let floor_us = ceilings.floor_us(n * k + 2 * m * (k + n), 2 * m * n * k);
    println!("  time     {us:.1} us, {:.2} times the floor of {floor_us:.1} us", us / floor_us);
    Ok(())
}

fn launch(plan: &Plan<'_>) -> Result<()> {
    println!("  kernel   {}", plan.kernels().collect::<Vec<_>>().join(" + "));
    Ok(plan.launch()?)
}

fn report_errors(errors: &[Measured]) {
    println!("  correct  relative error against f64: {}", accuracy::summary(errors));
}

fn prefill(stream: &Stream, bytes_per_us: f64) -> Result<()> {
    let (model, lengths): (_, &[usize]) = match stream.device().info().is_emulator {
        true => (Model::new(4, 64, 128, 2), &[150, 17, 70]),
        false => (Model::new(128, 64, 128, 8), &[2048, 17, 1300, 406, 3000, 795, 187, 439]),
    };
    let Model { heads, headdim, dstate, groups } = model;
    println!("\nSSD prefill: {heads} heads x {headdim}, dstate {dstate}, {groups} groups");
    println!("  lengths  {lengths:?}, from and to f32 slots");

    let case = Case::random(model, lengths, 2, 0);
    let mut call = case.upload(stream, Placement::default())?;
    launch(&call.op()?.plan(stream)?)?;
    report_errors(&case.verify(&call.outcome(stream)?)?);

    let us = bench::ssd::time(stream, &case, call)?;
    let floor_us = case.min_bytes() as f64 / bytes_per_us;
    println!(
        "  time     {us:.1} us, {:.2} times the memory floor of {floor_us:.1} us at {:.2} TB/s",
        us / floor_us,
        bytes_per_us / 1e6
    );
    Ok(())
}
