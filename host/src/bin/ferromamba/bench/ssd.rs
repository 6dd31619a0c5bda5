//! The prefill benchmarks: the shapes and values of `peers/ssm_peers.py`.

use anyhow::Result;
use ferromamba::Stream;
use ferromamba::harness::ssd::{Case, Model, OnDevice, Placement};
use ferromamba::harness::timing;

use super::{Measure, Timed, shape};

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

pub fn names(small: bool) -> Vec<String> {
    if small {
        return vec!["ssd_prefill/h2p64n128g1/1x128".into()];
    }
    let of = |model: Model, batches: &'static [&str]| {
        batches.iter().map(move |batch| format!("ssd_prefill/{model}/{batch}"))
    };
    let main = MODELS
        .map(|model| of(model, &["1x512", "1x2048", "1x8192", "1x32768", "8x2048", "ragged64"]));
    let others =
        OTHER_MODELS.into_iter().chain([SHARD]).map(|model| of(model, &["1x8192", "8x2048"]));
    let one_long = of(Model::new(32, 64, 128, 2), &["1x8192+63x128"]);
    main.into_iter().chain(others).chain([one_long]).flatten().collect()
}

/// A batch, as groups of rows that `+` parts.
pub struct Batch(Vec<(bool, [usize; 2])>);

impl Batch {
    pub fn parse(text: &str) -> Result<Self> {
        let group = |text| {
            let ragged = shape::sizes(text, "ragged{rows}").map(|[rows]| (true, [rows, 1013]));
            ragged.or_else(|_| Ok((false, shape::sizes(text, "{rows}x{tokens}")?)))
        };
        text.split('+').map(group).collect::<Result<_>>().map(Self)
    }

    /// Its rows, and a bound on their mean tokens.
    pub fn extents(&self) -> [usize; 2] {
        let groups = || self.0.iter().map(|&(_, extents)| extents);
        let rows: usize = groups().map(|[rows, _]| rows).sum();
        [rows, groups().map(|[own, tokens]| (own * tokens).div_ceil(rows)).sum()]
    }

    /// Each row's tokens.
    pub fn lengths(&self) -> Vec<usize> {
        let of_group = |&(is_ragged, [rows, tokens]): &(bool, [usize; 2])| {
            (0..rows).map(move |row| if is_ragged { 17 + 389 * row % 997 } else { tokens })
        };
        self.0.iter().flat_map(of_group).collect()
    }
}

pub fn parse(text: &str) -> Result<Measure> {
    let [model, rows] = shape::parts(text, "MODEL/BATCH")?;
    let batch = Batch::parse(rows)?;
    let (model, lengths) = (shape::model(model, batch.extents())?, batch.lengths());
    let measure = move |stream: &Stream, dtype| {
        let case = Case::random(model, &lengths, 0, 0).cast(dtype);
        let mut call = case.upload(stream, Placement::default())?;
        call.op()?.batch_invariant(false).plan(stream)?.launch()?;
        let sample = [0, model.heads / 3, model.heads / 2, model.heads - 1];
        case.verify_sample(&call.outcome(stream)?, &sample)?;
        time(stream, &case, call)
    };
    Ok(Box::new(measure))
}

/// Times one call of `case`, of which `first` is one copy on the device.
pub fn time(stream: &Stream, case: &Case, first: OnDevice) -> Result<Timed> {
    let footprint = case.tokens() * case.model().token_bytes() + case.pool.bytes.len();
    let mut sets = vec![first];
    for _ in 1..timing::set_count(stream, footprint) {
        sets.push(case.upload(stream, Placement::default())?);
    }
    Timed::in_rotation(stream, sets.len(), case.min_bytes(), |set| {
        sets[set].op()?.batch_invariant(false).plan(stream)?.launch()
    })
}
