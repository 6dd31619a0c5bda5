//! `bench`: our times and the peers' from one card, merged into the docs.

mod chart;
mod drift;
mod engine;
mod profile;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xshell::{Shell, cmd};

use crate::machine::{has_gpu, root, scratch};
use crate::pack;

/// `docs/benchmarks.json`, and without the peers what `ferromamba bench --json` prints.
#[derive(Deserialize, Serialize)]
struct Report {
    gpu: String,
    records: Vec<Record>,
}

#[derive(Deserialize, Serialize)]
struct Record {
    op: String,
    shape: String,
    us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    floor_us: Option<f64>,
    peer: Option<String>,
    peer_us: Option<f64>,
    /// The card, for a record that is not from the report's own run.
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<String>,
}

impl Record {
    fn speedup(&self) -> Option<f64> {
        Some(self.peer_us? / self.us)
    }

    /// No peer has 8-bit states for the delta rule, so those are set against their 16-bit ones.
    fn peers_shape(&self) -> String {
        let is_delta = self.op.starts_with("gdn_") || self.op.starts_with("kda_");
        if is_delta { self.shape.replace("/int8", "/bf16") } else { self.shape.clone() }
    }

    /// Its op, and what sets it apart from that op's other shapes.
    fn class(&self) -> String {
        let (op, shape) = (self.op.as_str(), self.shape.as_str());
        let is_8_bit = shape.ends_with("int8") || shape.ends_with("fp8");
        let tokens = shape.split('x').next().and_then(|tokens| tokens.parse::<u32>().ok());
        let kind = match op {
            _ if shape.starts_with("h16p") => ", 16 heads",
            _ if shape.starts_with('h')
                && !op.starts_with("kda_")
                && !shape.contains("p64n128") =>
            {
                ", other state shapes"
            }
            "gemm" | "linear" | "gemm_sweep" | "gemm_bf16"
                if tokens.is_some_and(|tokens| tokens <= 128) =>
            {
                ", M to 128"
            }
            "gemm_sweep" => ", M above 128",
            "gemm" | "linear" | "gemm_bf16" => ", M from 512",
            "replay_decode" | "replay_verify" if shape.ends_with("fp32") => ", f32",
            "replay_decode" | "replay_verify" if shape.ends_with("bf16") => ", bf16",
            _ if is_8_bit && shape.contains("/b1/") => ", 8-bit, batch 1",
            _ if is_8_bit => ", 8-bit, batch from 16",
            _ => "",
        };
        format!("{op}{kind}")
    }
}

/// What a script in `peers/` writes.
#[derive(Deserialize)]
struct PeerReport {
    gpu: String,
    records: Vec<PeerRecord>,
}

#[derive(Deserialize)]
struct PeerRecord {
    op: String,
    shape: Option<String>,
    m: Option<u32>,
    n: Option<u32>,
    k: Option<u32>,
    peer: String,
    /// Missing if the peer failed.
    us: Option<f64>,
}

impl PeerRecord {
    /// The FP8 peers give sizes instead of a name.
    fn shape(&self) -> String {
        let sizes = [self.m, self.n, self.k].into_iter().flatten().map(|size| size.to_string());
        self.shape.clone().unwrap_or_else(|| sizes.collect::<Vec<_>>().join("x"))
    }
}

pub fn run(sh: &Shell, from: Option<PathBuf>) -> Result<()> {
    let (folder, docs) = (from.map_or_else(|| measure(sh), Ok)?, root().join("docs"));
    let mut report: Report = read(sh, &docs.join("benchmarks.json"))?;
    let mut engines = report.records.extract_if(.., |record| record.is_engines()).collect();

    let runs = files(sh, &folder, "engine-")?;
    if runs.is_empty() || folder.join("ours.json").exists() {
        report = write_kernels(sh, &folder, &docs)?;
    }
    for run in &runs {
        engine::merge(&mut engines, read(sh, run)?);
    }
    if !runs.is_empty() {
        write_after_marker(sh, &docs.join("vllm.md"), &engine::table(&engines))?;
    }
    report.records.extend(engines);
    Ok(sh.write_file(docs.join("benchmarks.json"), serde_json::to_string_pretty(&report)? + "\n")?)
}

/// Writes the kernels' tables and charts, and gives their report.
fn write_kernels(sh: &Shell, folder: &Path, docs: &Path) -> Result<Report> {
    let (mut report, peers): (Report, _) =
        (read(sh, &folder.join("ours.json"))?, files(sh, folder, "peers-")?);
    ensure!(!peers.is_empty(), "{} holds no peers-*.json", folder.display());
    for file in peers {
        report.add_peers(&read(sh, &file)?)?;
    }
    chart::draw(&report, &docs.join("benchmarks.svg"))?;
    let profile = read(sh, &folder.join("profile.json"))?;
    write_after_marker(sh, &docs.join("benchmarks.md"), &table::all(&report, &profile))?;
    drift::draw(&read(sh, &folder.join("drift.json"))?, &docs.join("drift.svg"))?;
    println!("{}", table::summary(&report));
    Ok(report)
}

fn files(sh: &Shell, folder: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let is_meant = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    };
    Ok(sh.read_dir(folder)?.into_iter().filter(is_meant).collect())
}

fn write_after_marker(sh: &Shell, path: &Path, text: &str) -> Result<()> {
    const MARKER: &str = "<!-- The rest is written by `cargo xtask bench`. -->\n";
    let page = sh.read_file(path)?;
    let (prose, _) =
        page.split_once(MARKER).with_context(|| format!("{path:?} has lost its marker"))?;
    Ok(sh.write_file(path, format!("{prose}{MARKER}\n{text}"))?)
}

fn measure(sh: &Shell) -> Result<PathBuf> {
    ensure!(
        has_gpu(),
        "benchmarks need a GPU. To time another machine's: cargo xtask pack --peers, then \
         dist/run bench FOLDER there, then cargo xtask bench --from FOLDER"
    );
    let (dist, folder) = (pack::dist(), scratch().join("bench"));
    pack::run(sh, &pack::KERNEL_PEERS)?;
    sh.remove_path(&folder)?;
    cmd!(sh, "{dist}/run bench {folder}").run()?;
    Ok(folder)
}

fn read<T: DeserializeOwned>(sh: &Shell, path: &Path) -> Result<T> {
    serde_json::from_str(&sh.read_file(path)?).with_context(|| path.display().to_string())
}

impl Report {
    /// Gives each record the fastest peer so far.
    fn add_peers(&mut self, peers: &PeerReport) -> Result<()> {
        ensure!(peers.gpu == self.gpu, "ours ran on {}, but the peers on {}", self.gpu, peers.gpu);
        for record in &mut self.records {
            for peer in &peers.records {
                if let Some(us) = peer.us
                    && (&peer.op, &peer.shape()) == (&record.op, &record.peers_shape())
                    && record.peer_us.is_none_or(|best| us < best)
                {
                    (record.peer, record.peer_us) = (Some(peer.peer.clone()), Some(us));
                }
            }
        }
        Ok(())
    }

    /// The records that the summary takes together, in the order of their first, with their names.
    fn classes(&self) -> Vec<(String, Vec<&Record>)> {
        let mut classes: Vec<(String, Vec<&Record>)> = Vec::new();
        for record in self.records.iter().filter(|record| record.peer.is_some()) {
            let name = record.class();
            match classes.iter_mut().find(|class| class.0 == name) {
                Some((_, records)) => records.push(record),
                None => classes.push((name, vec![record])),
            }
        }
        classes
    }

    /// The records of each op, which are consecutive.
    fn ops(&self) -> impl Iterator<Item = &[Record]> {
        self.records.chunk_by(|a, b| a.op == b.op)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_shape_gets_its_fastest_peer_from_the_same_card() {
        let ours = |shape, us| json!({"op": "scan", "shape": shape, "us": us, "floor_us": 1.0});
        let peer = |shape, peer, us: Option<f64>| json!({"op": "scan", "shape": shape, "peer": peer, "us": us});
        let mut report: Report =
            from_value(json!({"gpu": "H100", "records": [ours("a", 2.0), ours("b", 4.0)]}))
                .unwrap();
        let records = [
            peer("a", "slow", Some(32.0)),
            peer("a", "fast", Some(16.0)),
            peer("a", "failed", None),
            peer("b", "slow", Some(2.0)),
        ];
        let on = |gpu| from_value(json!({"gpu": gpu, "records": records})).unwrap();

        assert!(report.add_peers(&on("H200")).is_err());
        report.add_peers(&on("H100")).unwrap();
        assert_eq!(report.records[0].peer.as_deref(), Some("fast"));
        assert!(table::summary(&report).contains("| scan | 2 | 2.00 | 0.50 | 8.00 |"));
    }
}
