//! The project's automation. Each command first fetches the tools that it needs and cannot find.

mod aarch64;
mod bench;
mod layers;
mod lint;
mod machine;
mod outside;
mod pack;
mod ptx;
mod python;
mod safety;
mod tools;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs the `ferromamba` program, on the GPU if there is one and else on the emulator.
    #[command(disable_help_flag = true)]
    Run {
        /// The program's arguments.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Runs the Rust tests, on the GPU if there is one and else on the emulator.
    Test {
        /// Arguments for `cargo test`, such as a name to filter by.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Installs the wheel in a new environment, and runs mypy and the Python tests there.
    Python {
        /// Build the last commit by its git URL, and not the working tree.
        #[arg(long)]
        git: bool,
    },
    /// Runs rustfmt, clippy, rustdoc, ruff and mypy, and checks the layers and the `unsafe` blocks.
    Lint,
    /// Compiles the kernels to the PTX that the library ships.
    BuildPtx {
        /// Change nothing, and fail if the shipped PTX is stale.
        #[arg(long)]
        check: bool,
        /// Only the kernels whose `target/name` contains this, or one of several parted by commas.
        filter: Option<String>,
    },
    /// Writes dist/, which runs the tests and benchmarks on a GPU machine that has no Rust.
    Pack {
        /// Include the peers that the benchmarks compare with: those of these families, or else all.
        #[arg(long, num_args = 0.., value_parser = pack::KERNEL_PEERS, default_missing_values = pack::KERNEL_PEERS)]
        peers: Vec<String>,
        /// Include the vLLM engine instead.
        #[arg(long, conflicts_with = "peers")]
        vllm: bool,
    },
    /// Builds a new crate against the library and installs the program, as a user would.
    Outside {
        #[arg(value_enum)]
        route: outside::Route,
    },
    /// Builds the program and the wheel's module for aarch64, and runs the demonstration under QEMU.
    Aarch64,
    /// Times ours and the peers on one card, and writes the results into docs/.
    Bench {
        /// Time nothing, and take what `dist/run bench` or `dist/run vllm timing` wrote into this folder.
        #[arg(long, value_name = "FOLDER")]
        from: Option<PathBuf>,
    },
}

fn perform(task: Task) -> Result<ExitCode> {
    let sh = Shell::new()?;
    // Paths among the arguments are relative to where the user is.
    let user_folder = sh.current_dir();
    sh.change_dir(machine::root());
    match task {
        Task::Run { arguments } => {
            let mut cargo =
                Command::from(cmd!(sh, "cargo run --locked --package ferromamba --features cli"));
            cargo.arg("--manifest-path").arg(machine::root().join("Cargo.toml"));
            let needs_flag =
                !arguments.iter().any(|word| word == "--emulator") && !machine::has_gpu();
            cargo.arg("--").args(needs_flag.then_some("--emulator"));
            let status = cargo.args(arguments).current_dir(user_folder).status()?;
            return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
        }
        Task::Test { arguments } => {
            let features = machine::has_gpu().then_some("--features=gpu");
            cmd!(sh, "cargo test --locked --workspace {features...} {arguments...}").run()?;
        }
        Task::Python { git } => python::run(&sh, git)?,
        Task::Lint => lint::run(&sh)?,
        Task::BuildPtx { check, filter } => ptx::build(&sh, check, &filter.unwrap_or_default())?,
        Task::Pack { vllm: true, .. } => pack::run(&sh, &pack::ENGINE)?,
        Task::Pack { peers, .. } => {
            pack::run(&sh, &Vec::from_iter(peers.iter().map(String::as_str)))?
        }
        Task::Outside { route } => outside::run(&sh, route)?,
        Task::Aarch64 => aarch64::run(&sh)?,
        Task::Bench { from } => bench::run(&sh, from.map(|folder| user_folder.join(folder)))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    perform(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
