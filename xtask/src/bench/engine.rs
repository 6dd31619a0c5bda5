//! The vLLM engine's times with and without the plug-in, which end `docs/vllm.md`.

use super::{Record, Report};

impl Record {
    pub fn is_engines(&self) -> bool {
        self.op.starts_with("vllm_")
    }
}

/// Adds a run's records, in place of any of the same name. Each names its card, since runs differ.
pub fn merge(records: &mut Vec<Record>, run: Report) {
    for record in run.records {
        records.retain(|old| (&old.op, &old.shape) != (&record.op, &record.shape));
        records.push(Record { gpu: Some(run.gpu.clone()), ..record });
    }
    records.sort_by(|a, b| a.op.cmp(&b.op));
}

pub fn table(records: &[Record]) -> String {
    let line = |record: &Record| {
        let Record { op, shape, .. } = record;
        let [stock, ours] = [record.peer_us?, record.us].map(|us| us / 1e3);
        let (ratio, gpu) = (record.speedup()?, record.gpu.as_ref()?);
        Some(format!("| `{op}` | {shape} | {stock:.2} | {ours:.2} | {ratio:.2} | {gpu} |\n"))
    };
    let lines: String = records.iter().filter_map(line).collect();
    format!(
        "| Record | Work | Stock, ms | With the plug-in, ms | Speed-up | Card |\n\
         |---|---|--:|--:|--:|---|\n{lines}"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_run_replaces_only_its_own_records() {
        let run = |gpu, shapes: &[&str], us| {
            let record =
                |shape| json!({"op": "vllm_decode", "shape": shape, "us": us, "peer_us": 6e3});
            from_value(json!({"gpu": gpu, "records": Vec::from_iter(shapes.iter().map(record))}))
                .unwrap()
        };
        let mut records = Vec::new();
        merge(&mut records, run("H200", &["a", "b"], 2e3));
        merge(&mut records, run("H100", &["b"], 4e3));
        let expected = "| `vllm_decode` | a | 6.00 | 2.00 | 3.00 | H200 |\n\
                        | `vllm_decode` | b | 6.00 | 4.00 | 1.50 | H100 |\n";
        assert!(table(&records).ends_with(&format!("---|\n{expected}")));
    }
}
