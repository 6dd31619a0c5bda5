//! The prefill benchmarks: the shapes and values of `peers/ssm_peers.py`.

use anyhow::Result;
use ferromamba::Stream;
use ferromamba::harness::ssd::{Case, Model, OnDevice, Placement};
use ferromamba::harness::timing;

use super::{Benchmark, Timed};

const MODELS: [Model; 3] =
    [Model::new(128, 64, 128, 8), Model::new(64, 64, 128, 8), Model::new(80, 64, 128, 1)];

/// Nemotron Nano v2, Zamba2 7B, Nemotron-H 56B and Falcon-H1 7B.
pub const OTHER_MODELS: [Model; 4] = [
    Model::new(128, 80, 128, 8),
    Model::new(112, 64, 64, 2),
    Model::new(256, 64, 256, 8),
    Model::new(24, 128, 256, 1),
];
/// An eighth of Nemotron-H 8B, as under tensor parallelism.
const SHARD: Model = Model::new(16, 64, 128, 1);

pub fn batches() -> [(&'static str, Vec<usize>); 6] {
    [
        ("1x512", vec![512]),
        ("1x2048", vec![2048]),
        ("1x8192", vec![8192]),
        ("1x32768", vec![32768]),
        ("8x2048", vec![2048; 8]),
        ("ragged64", (0..64).map(|i| 17 + 389 * i % 997).collect()),
    ]
}

pub fn benchmarks(small: bool) -> Vec<Benchmark> {
    if small {
        return vec![prefill(Model::new(2, 64, 128, 1), "1x128", vec![128])];
    }
    let main = MODELS
        .into_iter()
        .flat_map(|model| batches().map(|(name, lengths)| prefill(model, name, lengths)));
    let of_other = |model| {
        let some = batches().into_iter().filter(|(name, _)| ["1x8192", "8x2048"].contains(name));
        some.map(move |(name, lengths)| prefill(model, name, lengths))
    };
    main.chain(OTHER_MODELS.into_iter().chain([SHARD]).flat_map(of_other)).collect()
}

fn prefill(model: Model, batch: &str, lengths: Vec<usize>) -> Benchmark {
    let measure = move |stream: &Stream| {
        let case = Case::random(model, &lengths, 0, 0);
        let mut call = case.upload(stream, Placement::default())?;
        call.op()?.plan(stream)?.launch()?;
        let sample = [0, model.heads / 3, model.heads / 2, model.heads - 1];
        case.verify_sample(&call.outcome(stream)?, &sample)?;
        time(stream, &case, call)
    };
    Benchmark::new("ssd_prefill", format!("{model}/{batch}"), measure)
}

/// Times one call of `case`, of which `first` is one copy on the device.
pub fn time(stream: &Stream, case: &Case, first: OnDevice) -> Result<Timed> {
    let footprint = case.tokens() * case.model().token_bytes() + case.pool.bytes.len();
    let mut sets = vec![first];
    for _ in 1..timing::set_count(stream, footprint) {
        sets.push(case.upload(stream, Placement::default())?);
    }
    Timed::in_rotation(stream, sets.len(), case.min_bytes(), |set| {
        sets[set].op()?.plan(stream)?.launch()
    })
}
