//! The tables in `docs/benchmarks.md`.

use super::{Record, Report};

pub fn all(report: &Report) -> String {
    let details: String = report.ops().map(detail).collect();
    let chart = "![Speed against the fastest peer](benchmarks.svg)";
    format!(
        "## Results on {}\n\n{}\n{chart}\n\n### Other cards' kernels, and f16\n\n{}{}{details}",
        report.gpu,
        summary(report, false),
        summary(report, true),
        report.profile.tables()
    )
}

/// A line for each class of shapes that has a peer.
pub fn summary(report: &Report, are_forced: bool) -> String {
    let line = |(name, records): (String, Vec<&Record>)| {
        let speedups: Vec<f64> = records.into_iter().filter_map(Record::speedup).collect();
        let worst = speedups.iter().copied().reduce(f64::min)?;
        let best = speedups.iter().copied().reduce(f64::max)?;
        let mean =
            (speedups.iter().map(|ratio| ratio.ln()).sum::<f64>() / speedups.len() as f64).exp();
        Some(format!("| {name} | {} | {mean:.2} | {worst:.2} | {best:.2} |\n", speedups.len()))
    };
    let lines: String = report.classes(are_forced).into_iter().filter_map(line).collect();
    format!(
        "| Op | Shapes | Speed-up, geometric mean | Worst | Best |\n|---|--:|--:|--:|--:|\n{lines}"
    )
}

fn detail(records: &[Record]) -> String {
    let line = |record: &Record| {
        let Record { shape, us, .. } = record;
        let number = |value: Option<f64>| value.map_or("".into(), |value| format!("{value:.2}"));
        let [floor_us, peer_us, speedup] =
            [record.floor_us, record.peer_us, record.speedup()].map(number);
        let peer = record.peer.as_deref().unwrap_or("none");
        format!("| {shape} | {us:.2} | {floor_us} | {peer} | {peer_us} | {speedup} |\n")
    };
    format!(
        "\n### `{}`{}\n\n| Shape | Ours, µs | Floor, µs | Fastest peer | Peer, µs | Speed-up |\n\
         |---|--:|--:|---|--:|--:|\n{}",
        records[0].op,
        records[0].card(),
        records.iter().map(line).collect::<String>()
    )
}
