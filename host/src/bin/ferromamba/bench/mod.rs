//! `ferromamba bench`.

pub mod decode;
mod delta;
pub mod layer;
mod pointwise;
pub mod products;
mod quantize;
mod shape;
pub mod ssd;
mod sweep;

use anyhow::{Context, Result, bail, ensure};
use ferromamba::harness::{probe, timing};
use ferromamba::{DType, Stream};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::output::{note, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// An `op/shape` with any sizes, such as gemm/96x5120x25600, or else part of the usual cases' names.
    /// Commas part several.
    filter: Option<String>,
    /// Print the records as JSON.
    #[arg(long)]
    json: bool,
    /// Print the cases' names, and time nothing.
    #[arg(long, conflicts_with_all = ["json", "each"])]
    list: bool,
    /// For products, time each likely tile and split against the cost model's estimate.
    #[arg(long)]
    each: bool,
    /// Use activations of f16, and not of bf16.
    #[arg(long)]
    f16: bool,
    /// Which shapes `gemm_sweep` draws.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Checks an op's result for activations of a type, and times it.
type Measure = Box<dyn Fn(&Stream, DType) -> Result<Timed>>;
/// Makes one from an op's name and a shape.
type Parse = fn(&str, &str) -> Result<Measure>;

/// One op at one shape.
struct Benchmark {
    op: String,
    shape: String,
    measure: Measure,
}

pub struct Timed {
    pub us: f64,
    /// Each input read once and each output written once.
    pub bytes: usize,
    /// One in bf16 counts as two.
    pub fp8_flops: usize,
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
struct Record<'a> {
    /// With `@` and each of `--sm` and `--f16`.
    op: String,
    shape: &'a str,
    us: f64,
    floor_us: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tried: Vec<products::Tried>,
}

impl Benchmark {
    fn record(
        &self,
        stream: &Stream,
        (dtype, ending): (DType, &str),
        ceilings: Option<&Ceilings>,
    ) -> Result<Record<'_>> {
        let (Self { op, shape, measure }, rounded) = (self, |us: f64| (us * 100.0).round() / 100.0);
        let record = |us, floor_us, tried| Record {
            op: format!("{op}{ending}"),
            shape,
            us: rounded(us),
            floor_us,
            tried,
        };
        let Some(ceilings) = ceilings else {
            let tried = products::try_each(stream, op, shape, dtype)?;
            return Ok(record(tried[0].us, None, tried));
        };
        let timed = measure(stream, dtype)?;
        Ok(record(timed.us, ceilings.floor_us(&timed).map(rounded), Vec::new()))
    }
}

impl Record<'_> {
    fn say(&self) -> Result<()> {
        let (name, us) = (format!("{}/{}", self.op, self.shape), self.us);
        let ratio = self.floor_us.map(|floor_us| format!(" {:>6.2} x floor", us / floor_us));
        say!("{name:<48} {us:>9.2} us{}", ratio.unwrap_or_default())?;
        for products::Tried { choice, us, estimate_us } in &self.tried {
            say!("    {choice:<44} {us:>9.2} us, estimated at {estimate_us:.2}")?;
        }
        Ok(())
    }
}

impl Arguments {
    /// The cases that the filter names, or whose names it is part of.
    fn select(&self, small: bool) -> Result<Vec<Benchmark>> {
        let families: [(_, Parse); 7] = [
            (ssd::names(small), |_, shape| ssd::parse(shape)),
            (decode::names(small), decode::parse),
            (delta::names(small), delta::parse),
            (pointwise::names(small), pointwise::parse),
            (products::names(small, self.seed), products::parse),
            (quantize::names(small), quantize::parse),
            (layer::names(small), |_, shape| layer::parse(shape)),
        ];
        let usual = || families.iter().flat_map(|(names, _)| names);
        let parse = |name: &str| {
            let (op, shape) = name.split_once('/').unwrap_or((name, ""));
            let has_op =
                |names: &[String]| names.iter().any(|own| own.split('/').next() == Some(op));
            let family = families.iter().find(|(names, _)| has_op(names));
            let (_, parse) = family.with_context(|| format!("there is no op called `{op}`"))?;
            Ok::<_, anyhow::Error>(Benchmark {
                op: op.into(),
                shape: shape.into(),
                measure: parse(op, shape)?,
            })
        };
        let mut benchmarks: Vec<Benchmark> = Vec::new();
        for part in self.filter.as_deref().unwrap_or_default().split(',') {
            let containing: Vec<_> = usual().filter(|name| name.contains(part)).collect();
            let found = match parse(part) {
                Ok(own) => vec![own],
                Err(why) if containing.is_empty() => {
                    bail!(
                        "no case's name contains `{part}`, and {why:#}; --list gives the usual ones"
                    )
                }
                Err(_) => containing.into_iter().map(|name| parse(name)).collect::<Result<_>>()?,
            };
            for new in found {
                if !benchmarks.iter().any(|old| (&old.op, &old.shape) == (&new.op, &new.shape)) {
                    benchmarks.push(new);
                }
            }
        }
        Ok(benchmarks)
    }

    /// `sm` is the card whose kernels are forced, if any.
    pub fn run(&self, stream: &Stream, sm: Option<u32>) -> Result<()> {
        let (dtype, of_type) = if self.f16 { (DType::F16, "@f16") } else { (DType::BF16, "") };
        let ending = sm.map(|sm| format!("@sm{sm}")).unwrap_or_default() + of_type;
        let info = stream.device().info();
        let benchmarks = self.select(info.is_emulator)?;
        if self.list {
            return benchmarks.iter().try_for_each(|own| say!("{}/{}", own.op, own.shape));
        }
        let ceilings = (!self.each).then(|| Ceilings::measure(stream)).transpose()?;
        let (progress, mut records) = (ProgressBar::new(benchmarks.len() as u64), Vec::new());
        for benchmark in progress.wrap_iter(benchmarks.iter()) {
            match benchmark.record(stream, (dtype, &ending), ceilings.as_ref()) {
                Ok(record) => {
                    progress.suspend(|| if self.json { Ok(()) } else { record.say() })?;
                    records.push(record);
                }
                Err(error) => {
                    progress.suspend(|| note!("{}/{}: {error:#}", benchmark.op, benchmark.shape))
                }
            }
        }
        progress.finish_and_clear();
        if self.json {
            say!("{:#}", serde_json::json!({ "gpu": info.name, "records": records }))?;
        }
        let failures = benchmarks.len() - records.len();
        ensure!(failures == 0, "{failures} cases failed, and have no time");
        Ok(())
    }
}
