//! The `ferromamba` program.

#![warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic: use `output`")]

mod bench;
mod check;
mod demo;
mod generate;
mod info;
mod output;
mod profile;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use ferromamba::cache::Recurrence;
use ferromamba::harness::drift::measure_drift;
use ferromamba::harness::ssd::Model;
use ferromamba::{Card, Device, Stream};

use crate::output::{note, say};

/// GPU kernels for serving Mamba2 and FP8 models. With no command, runs a real model's shape, checks the
/// result and prints the time against its floor.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The GPU to use.
    #[arg(long, global = true, value_name = "ORDINAL", conflicts_with = "emulator")]
    gpu: Option<usize>,
    /// Use the emulator, as a build without the `cuda` feature always does.
    #[arg(long, global = true)]
    emulator: bool,
    /// Run the kernels that a card of this compute capability gets: 80, 86, 89, 90, 100 or 120.
    #[arg(long, global = true, value_name = "N")]
    sm: Option<u32>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Shows the device, and the kernel that each op would get.
    Info,
    /// Runs case files, and compares with the results that they hold.
    Check {
        /// Safetensors files in the format of docs/case-files.md.
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// Times the ops, checking each result.
    Bench(bench::Arguments),
    /// Prints as JSON how far 16,384 decoded tokens drift, for each way to store the state.
    Drift {
        #[arg(default_value = "mamba2", value_parser = ["mamba2", "gdn", "kda"])]
        recurrence: String,
    },
    /// Prints as JSON a layer's time by kernel, and tokens a second, at the size of Mamba2-2.7B.
    Profile,
    /// Continues prompts with a pure Mamba2 language model, greedily.
    Generate(generate::Arguments),
}

impl Arguments {
    fn device(&self) -> Result<Device> {
        let card = self.sm.map(Card::sm).transpose()?;
        #[cfg(feature = "cuda")]
        if !self.emulator {
            let ordinal = self.gpu.unwrap_or(0);
            let device = card.map_or_else(
                || Device::cuda(ordinal),
                |card| Device::cuda_posing_as(ordinal, card),
            );
            return anyhow::Context::context(
                device,
                "could not open the GPU (--emulator needs none)",
            );
        }
        anyhow::ensure!(self.gpu.is_none(), "--gpu needs a build with the `cuda` feature");
        Ok(card.map_or_else(|| Device::emulator(0), |card| Device::emulating(card, 0))?)
    }

    fn run(self) -> Result<ExitCode> {
        let stream = Stream::new(&self.device()?)?;
        note!("Device: {}", stream.device().info().name);
        match self.command {
            None => demo::run(&stream)?,
            Some(Command::Info) => info::run(&stream)?,
            Some(Command::Check { files }) => return check::run(&stream, &files),
            Some(Command::Bench(arguments)) => arguments.run(&stream, self.sm)?,
            Some(Command::Drift { recurrence }) => drift(&stream, &recurrence)?,
            Some(Command::Profile) => profile::run(&stream)?,
            Some(Command::Generate(arguments)) => arguments.run(&stream)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn drift(stream: &Stream, recurrence: &str) -> Result<()> {
    let info = stream.device().info();
    let (heads, tokens) = if info.is_emulator { (1, 64) } else { (16, 16_384) };
    let (recurrence, model) = match recurrence {
        "gdn" => (Recurrence::Gdn, Model::new(heads, 128, 128, heads.div_ceil(2))),
        "kda" => (Recurrence::Kda, Model::new(heads, 128, 128, heads)),
        _ => (Recurrence::Mamba2, Model::new(heads, 64, 128, 1)),
    };
    let runs = measure_drift(stream, recurrence, model, tokens)?;
    say!("{}", serde_json::json!({ "gpu": info.name, "runs": runs }))?;
    Ok(())
}

fn main() -> ExitCode {
    Arguments::parse().run().unwrap_or_else(|error| {
        note!("error: {error:#}");
        ExitCode::FAILURE
    })
}
