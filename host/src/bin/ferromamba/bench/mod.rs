//! `ferromamba bench`.

pub mod decode;
pub mod fp8;
mod pointwise;
pub mod ssd;

use anyhow::{Result, ensure};
use ferromamba::Stream;
use ferromamba::harness::{probe, timing};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::output::{note, say};

/// One op at one shape.
pub struct Benchmark {
    op: &'static str,
    shape: String,
    measure: Box<Measure>,
}

/// Checks an op's result, and times it.
type Measure = dyn Fn(&Stream) -> Result<Timed>;

pub struct Timed {
    pub us: f64,
    /// Each input read once and each output written once.
    pub bytes: usize,
    pub fp8_flops: usize,
}

impl Benchmark {
    fn new(
        op: &'static str,
        shape: String,
        measure: impl Fn(&Stream) -> Result<Timed> + 'static,
    ) -> Self {
        Self { op, shape, measure: Box::new(measure) }
    }
}

impl Timed {
    /// Times `launch(0)` to `launch(calls - 1)` in turn, each of which moves `bytes`.
    fn in_rotation(
        stream: &Stream,
        calls: usize,
        bytes: usize,
        launch: impl FnMut(usize) -> ferromamba::Result<()>,
    ) -> Result<Self> {
        Ok(Self { us: timing::time_rotation(stream, calls, bytes, launch)?, bytes, fp8_flops: 0 })
    }
}

/// What the device was measured to do at best. The emulator has neither.
pub struct Ceilings {
    bytes_per_us: Option<f64>,
    /// Only Hopper's is measured.
    fp8_flops_per_us: Option<f64>,
}

impl Ceilings {
    pub fn measure(stream: &Stream) -> Result<Self> {
        if stream.device().info().is_emulator {
            note!("This is the emulator, so the sizes are small and the times mean nothing.");
            return Ok(Self { bytes_per_us: None, fp8_flops_per_us: None });
        }
        Ok(Self {
            bytes_per_us: Some(timing::copy_bytes_per_us(stream)?),
            fp8_flops_per_us: probe::peak_flops_per_us(stream)?,
        })
    }

    /// The least time for a call, if the ceilings that bound it are known.
    pub fn floor_us(&self, timed: &Timed) -> Option<f64> {
        let multiplying = match timed.fp8_flops {
            0 => 0.0,
            flops => flops as f64 / self.fp8_flops_per_us?,
        };
        Some(f64::max(timed.bytes as f64 / self.bytes_per_us?, multiplying))
    }
}

#[derive(Serialize)]
struct Record {
    op: &'static str,
    shape: String,
    us: f64,
    floor_us: Option<f64>,
}

pub fn run(stream: &Stream, filter: Option<&str>, json: bool) -> Result<()> {
    let info = stream.device().info();
    let mut benchmarks = ssd::benchmarks(info.is_emulator);
    benchmarks.extend(decode::benchmarks(info.is_emulator));
    benchmarks.extend(pointwise::benchmarks(info.is_emulator));
    benchmarks.extend(fp8::benchmarks(info.is_emulator));
    let name = |benchmark: &Benchmark| format!("{}/{}", benchmark.op, benchmark.shape);
    let example = name(&benchmarks[0]);
    let filter = filter.unwrap_or_default();
    benchmarks.retain(|benchmark| filter.split(',').any(|part| name(benchmark).contains(part)));
    ensure!(!benchmarks.is_empty(), "no case's name contains `{filter}`; one is {example}");

    let ceilings = Ceilings::measure(stream)?;
    let progress = ProgressBar::new(benchmarks.len() as u64);
    let (mut records, mut failures) = (Vec::new(), 0);
    for benchmark in progress.wrap_iter(benchmarks.into_iter()) {
        let timed = match (benchmark.measure)(stream) {
            Ok(timed) => timed,
            Err(error) => {
                progress.suspend(|| note!("{}: {error:#}", name(&benchmark)));
                failures += 1;
                continue;
            }
        };
        let (us, floor_us) = (timed.us, ceilings.floor_us(&timed));
        if !json {
            let ratio = floor_us.map(|floor_us| format!(" {:>6.2} x floor", us / floor_us));
            progress.suspend(|| {
                say!("{:<48} {us:>9.2} us{}", name(&benchmark), ratio.unwrap_or_default())
            })?;
        }
        let rounded = |us: f64| (us * 100.0).round() / 100.0;
        let (us, floor_us) = (rounded(us), floor_us.map(rounded));
        records.push(Record { op: benchmark.op, shape: benchmark.shape, us, floor_us });
    }
    progress.finish_and_clear();
    if json {
        say!("{:#}", serde_json::json!({ "gpu": info.name, "records": records }))?;
    }
    ensure!(failures == 0, "{failures} cases failed, and have no time");
    Ok(())
}
