//! `ferromamba bench`.

pub mod ssd;

use anyhow::{Context, Result, ensure};
use ferromamba::Stream;
use ferromamba::harness::timing;
use indicatif::ProgressBar;
use serde::Serialize;

/// One op at one shape.
pub struct Benchmark {
    op: &'static str,
    shape: String,
    /// Checks the result, then times the op.
    run: Box<dyn Fn(&Stream) -> Result<Timed>>,
}

pub struct Timed {
    us: f64,
    /// Each input read once and each output written once.
    bytes: usize,
}

#[derive(Serialize)]
struct Record {
    op: &'static str,
    shape: String,
    us: f64,
    floor_us: f64,
}

pub fn run(stream: &Stream, filter: Option<&str>, json: bool) -> Result<()> {
    let info = stream.device().info();
    let mut benchmarks = ssd::benchmarks(info.is_emulator);
    let name = |benchmark: &Benchmark| format!("{}/{}", benchmark.op, benchmark.shape);
    let example = name(&benchmarks[0]);
    let filter = filter.unwrap_or_default();
    benchmarks.retain(|benchmark| name(benchmark).contains(filter));
    ensure!(!benchmarks.is_empty(), "no case's name contains `{filter}`; one is {example}");
    if info.is_emulator {
        eprintln!("This is the emulator, so the sizes are small and the times mean nothing.");
    }

    let bytes_per_us = timing::copy_bytes_per_us(stream)?;
    let progress = ProgressBar::new(benchmarks.len() as u64);
    let mut records = Vec::new();
    for benchmark in progress.wrap_iter(benchmarks.into_iter()) {
        let Timed { us, bytes } = (benchmark.run)(stream).with_context(|| name(&benchmark))?;
        let floor_us = bytes as f64 / bytes_per_us;
        if !json {
            let (name, ratio) = (name(&benchmark), us / floor_us);
            progress.suspend(|| println!("{name:<48} {us:>9.2} us {ratio:>6.2} x floor"));
        }
        let [us, floor_us] = [us, floor_us].map(|us| (us * 100.0).round() / 100.0);
        records.push(Record { op: benchmark.op, shape: benchmark.shape, us, floor_us });
    }
    progress.finish_and_clear();
    if json {
        println!("{:#}", serde_json::json!({ "gpu": info.name, "records": records }));
    }
    Ok(())
}
