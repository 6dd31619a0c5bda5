//! What the program does with no command: each op at a real model's shape, checked and timed.

use anyhow::Result;
use ferromamba::Stream;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::{accuracy, timing};

use crate::bench;

pub fn run(stream: &Stream) -> Result<()> {
    if stream.device().info().is_emulator {
        println!("This is the emulator, so the sizes are small and the times mean nothing.");
    }
    let bytes_per_us = timing::copy_bytes_per_us(stream)?;
    prefill(stream, bytes_per_us)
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
    let plan = call.op()?.plan(stream)?;
    println!("  kernel   {}", plan.kernels().collect::<Vec<_>>().join(" + "));
    plan.launch()?;
    let errors = case.verify(&call.outcome(stream)?)?;
    println!("  correct  relative error against f64: {}", accuracy::summary(&errors));

    let us = bench::ssd::time(stream, &case, call)?;
    let floor_us = case.min_bytes() as f64 / bytes_per_us;
    println!(
        "  time     {us:.1} us, {:.2} times the memory floor of {floor_us:.1} us at {:.2} TB/s",
        us / floor_us,
        bytes_per_us / 1e6
    );
    Ok(())
}
