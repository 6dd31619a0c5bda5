//! The tables of a whole layer and a whole model in `docs/benchmarks.md`.

use serde::{Deserialize, Serialize};

/// What `ferromamba profile` prints.
#[derive(Default, Deserialize, Serialize)]
pub struct Profile {
    layers: Vec<Layer>,
    models: Vec<Model>,
}

#[derive(Deserialize, Serialize)]
struct Layer {
    weights: String,
    state: String,
    rows: u32,
    tokens: u32,
    us: f64,
    kernels: Vec<(String, f64)>,
    host_plan_us: f64,
    host_launch_us: f64,
}

#[derive(Deserialize, Serialize)]
struct Model {
    weights: String,
    state: String,
    batch: u32,
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
}

impl Layer {
    fn line(&self) -> String {
        let Self { weights, state, rows, tokens, us, host_plan_us, host_launch_us, .. } = self;
        let kernels: Vec<_> =
            self.kernels.iter().map(|(name, us)| format!("`{name}` {us:.1}")).collect();
        format!(
            "| {weights}, {state} | {rows}x{tokens} | {us:.1} | {} | {host_plan_us:.1} + {host_launch_us:.1} |\n",
            kernels.join(", ")
        )
    }
}

impl Model {
    fn line(&self) -> String {
        let Self { weights, state, batch, prefill_tokens_per_s, decode_tokens_per_s } = self;
        format!(
            "| {weights}, {state} | {batch} | {prefill_tokens_per_s} | {decode_tokens_per_s} |\n"
        )
    }
}

impl Profile {
    pub fn tables(&self) -> String {
        format!(
            "\n### A whole layer\n\n\
             | Weights, state | Rows x tokens | Layer, µs | Each kernel alone, µs | Host's plan + launch, µs a kernel |\n\
             |---|---|--:|---|--:|\n{}\
             \n### A whole model\n\n\
             | Weights, state | Batch | Prefill, tokens/s | Decode, tokens/s |\n|---|--:|--:|--:|\n{}",
            self.layers.iter().map(Layer::line).collect::<String>(),
            self.models.iter().map(Model::line).collect::<String>()
        )
    }
}
