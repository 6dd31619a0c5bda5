//! The prefill benchmarks: the shapes and values of `peers/ssm_peers.py`.

use anyhow::Result;
use ferromamba::Stream;
use ferromamba::harness::ssd::{Case, Model, OnDevice, Placement};
use ferromamba::harness::timing;

use super::{Benchmark, Timed};

const MODELS: [Model; 3] =
    [Model::new(128, 64, 128, 8), Model::new(64, 64, 128, 8), Model::new(80, 64, 128, 1)];

pub fn benchmarks(small: bool) -> Vec<Benchmark> {
    if small {
        return vec![prefill(Model::new(2, 64, 128, 1), "1x128", vec![128])];
    }
    let batches = [
        ("1x512", vec![512]),
        ("1x2048", vec![2048]),
        ("1x8192", vec![8192]),
        ("1x32768", vec![32768]),
        ("8x2048", vec![2048; 8]),
        ("ragged64", (0..64).map(|i| 17 + 389 * i % 997).collect()),
    ];
    let of_model = |model| batches.clone().map(|(name, lengths)| prefill(model, name, lengths));
    MODELS.into_iter().flat_map(of_model).collect()
}

fn prefill(model: Model, batch: &str, lengths: Vec<usize>) -> Benchmark {
    let run = move |stream: &Stream| {
        let case = Case::random(model, &lengths, 0, 0);
        let mut call = case.upload(stream, Placement::default())?;
        call.op()?.plan(stream)?.launch()?;
        let sample = [0, model.heads / 3, model.heads / 2, model.heads - 1];
        case.verify_sample(&call.outcome(stream)?, &sample)?;
        Ok(Timed { us: time(stream, &case, call)?, bytes: case.min_bytes(), fp8_flops: 0 })
    };
    Benchmark { op: "ssd_prefill", shape: format!("{model}/{batch}"), run: Box::new(run) }
}

/// Microseconds for one call of `case`, of which `first` is one copy on the device.
pub fn time(stream: &Stream, case: &Case, first: OnDevice) -> Result<f64> {
    let footprint = case.tokens() * case.model().token_bytes() + case.pool.bytes.len();
    let mut sets = vec![first];
    for _ in 1..timing::set_count(stream, footprint) {
        sets.push(case.upload(stream, Placement::default())?);
    }
    // TUNE
    for variant in std::env::var("VARIANTS").unwrap_or_default().split_whitespace() {
        let pairs: Vec<_> = variant.split(',').map(|p| p.split_once('=').unwrap()).collect();
        // SAFETY: TUNE
        pairs.iter().for_each(|(k, v)| unsafe { std::env::set_var(k, v) });
        print!(
            "{:8.1}",
            timing::time_rotation(stream, sets.len(), case.min_bytes(), |set| sets[set]
                .op()?
                .plan(stream)?
                .launch())?
        );
        // SAFETY: TUNE
        pairs.iter().for_each(|(k, _)| unsafe { std::env::remove_var(k) });
    }
    let count = sets.len();
    let launch = |set: usize| sets[set].op()?.plan(stream)?.launch();
    Ok(timing::time_rotation(stream, count, case.min_bytes(), launch)?)
}
