//! NVIDIA ModelOpt's configuration.

use std::collections::HashMap;

use serde::Deserialize;
use wildmatch::WildMatch;

use super::{Problem, Scheme};
use crate::fp8::WeightScaling;

#[derive(Debug, Deserialize)]
pub struct Algorithms {
    quant_algo: String,
    exclude_modules: Option<Vec<String>>,
    ignore: Option<Vec<String>>,
    /// With mixed precision, the layers that are quantised.
    quantized_layers: Option<HashMap<String, Algorithm>>,
}

#[derive(Debug, Deserialize)]
struct Algorithm {
    quant_algo: String,
}

impl Algorithms {
    pub fn scheme(&self, layer: &str) -> Result<Option<Scheme>, Problem> {
        let mut excluded = self.exclude_modules.iter().chain(&self.ignore).flatten();
        if excluded.any(|name| layer.contains(name) || WildMatch::new(name).matches(layer)) {
            return Ok(None);
        }
        let own = self.quantized_layers.as_ref().and_then(|layers| layers.get(layer));
        let algorithm = own.map_or(&self.quant_algo, |own| &own.quant_algo).to_uppercase();
        let (weights, is_static) = match algorithm.as_str() {
            "MIXED_PRECISION" => return Ok(None),
            "FP8" => (WeightScaling::PerTensor, true),
            "FP8_PER_CHANNEL_PER_TOKEN" => (WeightScaling::PerChannel, false),
            "FP8_PB_WO" => (WeightScaling::Block, false),
            other => return Err(format!("the `quant_algo` {other} is not supported")),
        };
        Ok(Some(Scheme {
            weights: Some(weights),
            has_static_activations: Some(is_static),
            ..Scheme::default()
        }))
    }
}
