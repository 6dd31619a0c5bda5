//! Records of times, and what each is set against.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::profile::Profile;

/// `docs/benchmarks.json`, and without the peers what `ferromamba bench --json` prints.
#[derive(Deserialize, Serialize)]
pub struct Report {
    pub gpu: String,
    pub records: Vec<Record>,
    #[serde(default)]
    pub profile: Profile,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Record {
    /// With `@` and each thing that was forced.
    pub op: String,
    pub shape: String,
    pub us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_us: Option<f64>,
    pub peer: Option<String>,
    pub peer_us: Option<f64>,
    /// The card, if it may not be the report's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
}

/// What a script in `peers/` writes.
#[derive(Deserialize)]
pub struct PeerReport {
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

/// The peer of most forced records: this library's own choice for Hopper and bf16.
const UNFORCED: &str = "unforced";

impl PeerRecord {
    /// The FP8 peers give sizes instead of a name.
    fn shape(&self) -> String {
        let sizes = [self.m, self.n, self.k].into_iter().flatten().map(|size| size.to_string());
        self.shape.clone().unwrap_or_else(|| sizes.collect::<Vec<_>>().join("x"))
    }
}

impl Record {
    pub fn speedup(&self) -> Option<f64> {
        Some(self.peer_us? / self.us)
    }

    /// Its op alone, and what was forced.
    fn op_and_forced(&self) -> (&str, &str) {
        self.op.split_once('@').unwrap_or((&self.op, ""))
    }

    /// For a product, whether it has at most this many tokens.
    fn has_at_most(&self, most: u32) -> bool {
        let tokens = self.shape.split('x').next().and_then(|tokens| tokens.parse::<u32>().ok());
        tokens.is_some_and(|tokens| tokens <= most)
    }

    fn is_set_against(&self, peer: &PeerRecord) -> bool {
        let (op, forced) = self.op_and_forced();
        // An older card's prefill meets only the peers that such a card can run.
        let counts = match (op, forced.starts_with("sm")) {
            _ if forced.is_empty() => peer.peer != UNFORCED,
            ("ssd_prefill", true) => peer.peer == "vllm",
            ("gdn_prefill" | "kda_prefill", true) => peer.peer == "vllm_triton",
            ("gemm_bf16", true) if !self.has_at_most(128) => peer.peer == "cublas",
            _ => peer.peer == UNFORCED,
        };
        // No peer has 8-bit states for the delta rule, so those are set against their 16-bit ones.
        let is_delta = op.starts_with("gdn_") || op.starts_with("kda_");
        let int8 = if is_delta && forced.is_empty() { "/bf16" } else { "/int8" };
        counts && peer.op == op && peer.shape() == self.shape.replace("/int8", int8)
    }

    /// Its op, and what sets it apart from that op's other shapes.
    fn class(&self) -> String {
        let ((op, forced), shape) = (self.op_and_forced(), self.shape.as_str());
        let is_8_bit = shape.ends_with("int8") || shape.ends_with("fp8");
        let is_product = op.starts_with("gemm") || op.starts_with("linear");
        let kind = match op {
            _ if is_product && forced.starts_with("sm") && self.has_at_most(64) => ", M to 64",
            _ if is_product && forced.starts_with("sm") && self.has_at_most(128) => ", M of 128",
            _ if is_product && self.has_at_most(128) => ", M to 128",
            "gemm_sweep" => ", M above 128",
            _ if is_product => ", M from 512",
            _ if shape.starts_with("h16p") => ", 16 heads",
            _ if !forced.is_empty() => "",
            _ if shape.starts_with('h')
                && !op.starts_with("kda_")
                && !shape.contains("p64n128") =>
            {
                ", other state shapes"
            }
            "replay_decode" | "replay_verify" if shape.ends_with("fp32") => ", f32",
            "replay_decode" | "replay_verify" if shape.ends_with("bf16") => ", bf16",
            _ if is_8_bit && shape.contains("/b1/") => ", 8-bit, batch 1",
            _ if is_8_bit && shape.contains("/b16/") && op.starts_with(['g', 'k']) => {
                ", 8-bit, batch 16"
            }
            _ if is_8_bit && op.starts_with(['g', 'k']) => ", 8-bit, batch from 64",
            _ if is_8_bit => ", 8-bit, batch from 16",
            _ => "",
        };
        format!("{}{kind}{}", self.op, self.card())
    }

    /// What to add to its name, if it is from another card than the report.
    pub fn card(&self) -> String {
        self.gpu.as_ref().map(|gpu| format!(", on {gpu}")).unwrap_or_default()
    }
}

impl Report {
    /// Gives each record the fastest peer so far.
    pub fn add_peers(&mut self, peers: &PeerReport) -> Result<()> {
        ensure!(peers.gpu == self.gpu, "ours ran on {}, but the peers on {}", self.gpu, peers.gpu);
        for record in &mut self.records {
            for peer in &peers.records {
                if let Some(us) = peer.us
                    && record.is_set_against(peer)
                    && record.peer_us.is_none_or(|best| us < best)
                {
                    (record.peer, record.peer_us) = (Some(peer.peer.clone()), Some(us));
                }
            }
        }
        Ok(())
    }

    /// Its own records, as peers for the forced ones.
    pub fn as_peers(&self) -> PeerReport {
        let peer = |record: &Record| PeerRecord {
            op: record.op.clone(),
            shape: Some(record.shape.clone()),
            m: None,
            n: None,
            k: None,
            peer: UNFORCED.into(),
            us: Some(record.us),
        };
        PeerReport { gpu: self.gpu.clone(), records: self.records.iter().map(peer).collect() }
    }

    /// Takes a run's ops in place of those of the same name.
    pub fn merge(&mut self, run: &Self) {
        if self.ops().all(|old| run.ops().any(|new| new[0].op == old[0].op)) {
            self.gpu.clone_from(&run.gpu);
        }
        let gpu = (run.gpu != self.gpu).then_some(&run.gpu);
        for new in run.ops() {
            let is_old = |record: &Record| record.op == new[0].op;
            let start = self.records.iter().position(is_old).unwrap_or(self.records.len());
            self.records.retain(|record| !is_old(record));
            let named = new.iter().map(|record| Record { gpu: gpu.cloned(), ..record.clone() });
            self.records.splice(start..start, named);
        }
        self.records.sort_by_key(|record| record.op_and_forced().1.to_owned());
    }

    /// The records that the summary takes together, in the order of their first, with their names.
    pub fn classes(&self, are_forced: bool) -> Vec<(String, Vec<&Record>)> {
        let is_meant =
            |record: &&Record| record.peer.is_some() && record.op.contains('@') == are_forced;
        let mut classes: Vec<(String, Vec<&Record>)> = Vec::new();
        for record in self.records.iter().filter(is_meant) {
            let name = record.class();
            match classes.iter_mut().find(|class| class.0 == name) {
                Some((_, records)) => records.push(record),
                None => classes.push((name, vec![record])),
            }
        }
        classes
    }

    /// The records of each op, which are consecutive.
    pub fn ops(&self) -> impl Iterator<Item = &[Record]> {
        self.records.chunk_by(|a, b| a.op == b.op)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::super::table;
    use super::*;

    fn ours(gpu: &str, records: &[(&str, &str, f64)]) -> Report {
        let record = |&(op, shape, us): &_| json!({"op": op, "shape": shape, "us": us});
        from_value(json!({"gpu": gpu, "records": Vec::from_iter(records.iter().map(record))}))
            .unwrap()
    }

    fn peers(gpu: &str, op: &str, records: &[(&str, &str, Option<f64>)]) -> PeerReport {
        let record =
            |&(shape, peer, us): &_| json!({"op": op, "shape": shape, "peer": peer, "us": us});
        from_value(json!({"gpu": gpu, "records": Vec::from_iter(records.iter().map(record))}))
            .unwrap()
    }

    #[test]
    fn each_shape_gets_its_fastest_peer_from_the_same_card() {
        let mut report = ours("H100", &[("scan", "a", 2.0), ("scan", "b", 4.0)]);
        let records = [
            ("a", "slow", Some(32.0)),
            ("a", "fast", Some(16.0)),
            ("a", "failed", None),
            ("b", "slow", Some(2.0)),
        ];
        assert!(report.add_peers(&peers("H200", "scan", &records)).is_err());
        report.add_peers(&peers("H100", "scan", &records)).unwrap();
        assert_eq!(report.records[0].peer.as_deref(), Some("fast"));
        assert!(table::summary(&report, false).contains("| scan | 2 | 2.00 | 0.50 | 8.00 |"));
    }

    #[test]
    fn a_forced_record_meets_a_portable_peer_or_else_the_unforced_one() {
        let ops = ["gdn_prefill", "gdn_prefill@sm80", "gdn_prefill@f16"];
        let mut report =
            ours("H100", &[(ops[0], "a", 1.0), (ops[1], "a", 2.0), (ops[2], "a", 3.0)]);
        let records = [("a", "flashinfer", Some(4.0)), ("a", "vllm_triton", Some(8.0))];
        report.add_peers(&report.as_peers()).unwrap();
        report.add_peers(&peers("H100", ops[0], &records)).unwrap();
        let times = Vec::from_iter(report.records.iter().map(|record| record.peer_us));
        assert_eq!(times, [Some(4.0), Some(8.0), Some(1.0)]);
    }

    #[test]
    fn a_run_replaces_only_its_own_ops_and_names_another_card() {
        let mut report =
            ours("H100", &[("scan", "a", 1.0), ("scan", "b", 1.0), ("conv", "a", 2.0)]);
        let listed = |report: &Report| {
            let line = |own: &Record| format!("{} {}{}", own.op, own.us, own.card());
            Vec::from_iter(report.records.iter().map(line))
        };
        report.merge(&ours("H200", &[("norm", "a", 3.0), ("scan", "a", 4.0)]));
        assert_eq!(listed(&report), ["scan 4, on H200", "conv 2", "norm 3, on H200"]);
        report.merge(&ours("A100", &[("scan", "a", 5.0), ("conv", "a", 6.0), ("norm", "a", 7.0)]));
        assert_eq!(listed(&report), ["scan 5", "conv 6", "norm 7"]);
        assert_eq!(report.gpu, "A100");
    }
}
