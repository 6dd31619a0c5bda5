//! What a checkpoint's configuration says of how each linear layer is quantised. Every quantiser
//! has its own words for that, and what would change the result and is not supported is refused.

mod compressed;
mod modelopt;

use std::collections::HashSet;
use std::path::PathBuf;

use serde::Deserialize;

use super::file_error;
use super::json::Json;
use crate::Result;
use crate::fp8::{BLOCK, WeightScaling};

/// Where `config.json` may have it.
const PLACES: [&str; 3] =
    ["/quantization_config", "/text_config/quantization_config", "/compression_config"];
/// `transformers`' default for `fbgemm_fp8`.
const FBGEMM_BOUND: f32 = 1200.0;

type Problem = String;

/// What is said of one layer. Its tensors decide what is not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scheme {
    pub weights: Option<WeightScaling>,
    pub has_static_activations: Option<bool>,
    pub activation_bound: Option<f32>,
    pub default_bound: Option<f32>,
    pub ue8m0: bool,
    pub weight_only: bool,
}

#[derive(Debug)]
enum Method {
    /// One scheme for all layers but those with any of these stretches of dotted names.
    Uniform(Scheme, HashSet<String>),
    Compressed(compressed::Groups),
    ModelOpt(modelopt::Algorithms),
}

#[derive(Debug)]
pub struct Quantization {
    path: PathBuf,
    method: Method,
}

#[derive(Deserialize)]
struct Keys {
    quant_method: Option<String>,
    quant_algo: Option<String>,
    activation_scheme: Option<String>,
    activation_scale_ub: Option<f32>,
    weight_block_size: Option<Vec<usize>>,
    fmt: Option<String>,
    scale_fmt: Option<String>,
    ignored_layers: Option<Vec<String>>,
    modules_to_not_convert: Option<Vec<String>>,
}

impl Quantization {
    /// From `config.json`, or else from ModelOpt's `hf_quant_config.json`.
    pub fn new(
        config: Option<&Json>,
        modelopt: impl FnOnce() -> Result<Option<Json>>,
    ) -> Result<Self> {
        let json =
            match config.and_then(|config| PLACES.iter().find_map(|place| config.part(place))) {
                Some(json) => json,
                None => match modelopt()? {
                    Some(json) => json,
                    None => {
                        return Ok(Self {
                            path: PathBuf::new(),
                            method: Method::Uniform(Scheme::default(), HashSet::new()),
                        });
                    }
                },
            };
        let json = json.part("/quantization").unwrap_or(json);
        let refused = |problem: Problem| file_error(&json.path, problem);
        let keys: Keys = json.keys()?;
        let method = match keys.quant_method.as_deref().map(str::to_lowercase).as_deref() {
            _ if keys.quant_algo.is_some() => Method::ModelOpt(json.keys()?),
            Some("compressed-tensors" | "compressed_tensors") => {
                Method::Compressed(compressed::Groups::new(json.keys()?).map_err(refused)?)
            }
            None if json.part("/config_groups").is_some() => {
                Method::Compressed(compressed::Groups::new(json.keys()?).map_err(refused)?)
            }
            method @ (None | Some("fp8" | "fbgemm_fp8" | "modelopt")) => {
                keys.uniform(method == Some("fbgemm_fp8")).map_err(refused)?
            }
            Some(other) => {
                return Err(refused(format!(
                    "the `quant_method` {other} is not supported, only FP8"
                )));
            }
        };
        Ok(Self { path: json.path, method })
    }

    /// A layer's scheme, unless it is left unquantised.
    pub fn scheme(&self, layer: &str) -> Result<Option<Scheme>> {
        let scheme = match &self.method {
            Method::Uniform(scheme, ignored) => {
                let names: Vec<_> = layer.split('.').collect();
                let mut stretches = (1..=names.len()).flat_map(|len| names.windows(len));
                Ok((!stretches.any(|stretch| ignored.contains(&stretch.join("."))))
                    .then_some(*scheme))
            }
            Method::Compressed(groups) => groups.scheme(layer),
            Method::ModelOpt(algorithms) => algorithms.scheme(layer),
        };
        scheme.map_err(|problem| file_error(&self.path, format_args!("for `{layer}`, {problem}")))
    }
}

impl Keys {
    fn uniform(self, is_fbgemm: bool) -> std::result::Result<Method, Problem> {
        let one_of = |key: &str, value: &Option<String>, known: &[&str]| {
            let Some(value) = value else { return Ok(None) };
            let index = known.iter().position(|known| known.eq_ignore_ascii_case(value));
            index
                .map(Some)
                .ok_or_else(|| format!("`{key}` must be one of {known:?}, not {value:?}"))
        };
        one_of("fmt", &self.fmt, &["e4m3"])?;
        let is_static =
            one_of("activation_scheme", &self.activation_scheme, &["dynamic", "static"])?
                .map(|index| index == 1);
        let weights = self
            .weight_block_size
            .as_deref()
            .map(|size| blocks("weight_block_size", size))
            .transpose()?;
        if weights.is_some() && is_static == Some(true) {
            return Err("`activation_scheme` must be \"dynamic\" for block-scaled weights".into());
        }
        let scheme = Scheme {
            weights,
            has_static_activations: is_static.or(is_fbgemm.then_some(false)),
            activation_bound: self.activation_scale_ub,
            default_bound: is_fbgemm.then_some(FBGEMM_BOUND),
            ue8m0: one_of("scale_fmt", &self.scale_fmt, &["float", "ue8m0"])? == Some(1),
            weight_only: false,
        };
        let ignored = self.ignored_layers.into_iter().chain(self.modules_to_not_convert).flatten();
        Ok(Method::Uniform(scheme, ignored.collect()))
    }
}

fn blocks(key: &str, size: &[usize]) -> std::result::Result<WeightScaling, Problem> {
    let problem = || format!("`{key}` must be [{BLOCK}, {BLOCK}], not {size:?}");
    (size == [BLOCK; 2]).then_some(WeightScaling::Block).ok_or_else(problem)
}
