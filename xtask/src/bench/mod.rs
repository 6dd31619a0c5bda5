//! `bench`: our times and the peers' from one card, merged into the docs.

mod chart;
mod drift;
mod engine;
mod profile;
mod report;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use xshell::{Shell, cmd};

use self::report::{Record, Report};
use crate::machine::{has_gpu, root, scratch};
use crate::pack;

pub fn run(sh: &Shell, from: Option<PathBuf>) -> Result<()> {
    let (folder, docs) = (from.map_or_else(|| measure(sh), Ok)?, root().join("docs"));
    let mut report: Report = read(sh, &docs.join("benchmarks.json"))?;
    let mut engines = report.records.extract_if(.., |record| record.is_engines()).collect();

    let (kernels, runs) = (files(sh, &folder, "ours-")?, files(sh, &folder, "engine-")?);
    ensure!(kernels.len() + runs.len() > 0, "{} holds no results", folder.display());
    if !kernels.is_empty() {
        report.merge(&beside_peers(sh, &kernels, &files(sh, &folder, "peers-")?)?);
    }
    if folder.join("profile.json").exists() {
        report.profile = read(sh, &folder.join("profile.json"))?;
        drift::draw(&read(sh, &folder.join("drift.json"))?, &docs.join("drift.svg"))?;
    }
    chart::draw(&report, &docs.join("benchmarks.svg"))?;
    write_after_marker(sh, &docs.join("benchmarks.md"), &table::all(&report))?;
    println!("{}\n{}", table::summary(&report, false), table::summary(&report, true));

    for run in &runs {
        engine::merge(&mut engines, read(sh, run)?);
    }
    write_after_marker(sh, &docs.join("vllm.md"), &engine::table(&engines))?;
    report.records.extend(engines);
    Ok(sh.write_file(docs.join("benchmarks.json"), serde_json::to_string_pretty(&report)? + "\n")?)
}

/// One run's records, each with its peer. There is at least one file of ours.
fn beside_peers(sh: &Shell, ours: &[PathBuf], peers: &[PathBuf]) -> Result<Report> {
    let mut parts = ours.iter().map(|file| read(sh, file)).collect::<Result<Vec<Report>>>()?;
    // A forced card's name goes on to say as what.
    parts.sort_by_key(|part| part.gpu.len());
    let mut run = parts.remove(0);
    for part in parts {
        ensure!(part.gpu.starts_with(&run.gpu), "ours ran on {} and on {}", run.gpu, part.gpu);
        run.records.extend(part.records);
    }
    let ops = Vec::from_iter(run.records.iter().map(|record| record.op.clone()));
    run.records.sort_by_cached_key(|record| ops.iter().position(|op| *op == record.op));
    run.add_peers(&run.as_peers())?;
    for file in peers {
        run.add_peers(&read(sh, file)?)?;
    }
    Ok(run)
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
