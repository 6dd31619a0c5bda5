//! The `ferromamba` program.

mod bench;
mod check;
mod demo;
mod info;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use ferromamba::{Device, Stream};

/// GPU kernels for serving Mamba2 and FP8 models. With no command, runs a real model's shape, checks the
/// result and prints the time against the memory floor.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The GPU to use.
    #[arg(long, global = true, value_name = "ORDINAL", conflicts_with = "emulator")]
    gpu: Option<usize>,
    /// Use the emulator, as a build without the `cuda` feature always does.
    #[arg(long, global = true)]
    emulator: bool,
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
    Bench {
        /// Only the cases whose `op/shape` contains this.
        filter: Option<String>,
        /// Print the records as JSON.
        #[arg(long)]
        json: bool,
    },
}

impl Arguments {
    #[cfg(feature = "cuda")]
    fn device(&self) -> Result<Device> {
        use anyhow::Context;
        if self.emulator {
            return Ok(Device::emulator(0)?);
        }
        Device::cuda(self.gpu.unwrap_or(0))
            .context("could not open the GPU (--emulator needs none)")
    }

    #[cfg(not(feature = "cuda"))]
    fn device(&self) -> Result<Device> {
        anyhow::ensure!(self.gpu.is_none(), "--gpu needs a build with the `cuda` feature");
        Ok(Device::emulator(0)?)
    }

    fn run(self) -> Result<ExitCode> {
        let stream = Stream::new(&self.device()?)?;
        eprintln!("Device: {}", stream.device().info().name);
        match self.command {
            None => demo::run(&stream)?,
            Some(Command::Info) => info::run(&stream)?,
            Some(Command::Check { files }) => return Ok(check::run(&stream, &files)),
            Some(Command::Bench { filter, json }) => bench::run(&stream, filter.as_deref(), json)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn main() -> ExitCode {
    Arguments::parse().run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
