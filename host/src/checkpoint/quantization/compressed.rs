//! The configuration of `compressed-tensors`.

use std::collections::{BTreeMap, HashSet};

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::{Problem, Scheme, blocks};
use crate::fp8::{BLOCK, WeightScaling};

#[derive(Deserialize)]
pub struct Keys {
    config_groups: Option<BTreeMap<String, Group>>,
    ignore: Option<Vec<String>>,
    transform_config: Option<BTreeMap<String, Value>>,
    sparsity_config: Option<BTreeMap<String, Value>>,
}

#[derive(Debug, Deserialize)]
struct Group {
    targets: Option<Vec<String>>,
    weights: Option<Arguments>,
    input_activations: Option<Arguments>,
    output_activations: Option<Arguments>,
}

/// A missing key has the package's default.
#[derive(Debug, Deserialize)]
struct Arguments {
    num_bits: Option<u32>,
    #[serde(rename = "type")]
    kind: Option<String>,
    symmetric: Option<bool>,
    strategy: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<Vec<usize>>,
    /// A flag, or "local".
    dynamic: Option<Value>,
}

/// Layers' names, and after `re:` patterns for the start of one.
#[derive(Debug)]
struct Targets {
    names: HashSet<String>,
    patterns: Vec<Regex>,
}

#[derive(Debug)]
pub struct Groups {
    groups: Vec<(Targets, Group)>,
    ignored: Targets,
}

impl Targets {
    fn new(targets: &[String]) -> Result<Self, Problem> {
        let compile = |pattern| {
            Regex::new(&format!("^(?:{pattern})"))
                .map_err(|error| format!("the target `re:{pattern}` is invalid: {error}"))
        };
        let patterns = targets.iter().filter_map(|target| target.strip_prefix("re:")).map(compile);
        Ok(Self {
            names: targets.iter().cloned().collect(),
            patterns: patterns.collect::<Result<_, _>>()?,
        })
    }

    fn contains(&self, layer: &str) -> bool {
        self.names.contains(layer)
            || self.patterns.iter().any(|pattern| pattern.is_match(layer).unwrap_or(false))
    }
}

impl Groups {
    pub fn new(keys: Keys) -> Result<Self, Problem> {
        let is_empty =
            |value: &Value| value.is_null() || value.as_object().is_some_and(|all| all.is_empty());
        if keys.transform_config.is_some_and(|config| !config.values().all(is_empty)) {
            return Err("a `transform_config` is not supported".into());
        }
        let format =
            keys.sparsity_config.as_ref().and_then(|config| config.get("format")?.as_str());
        if let Some(format) = format.filter(|&format| format != "dense") {
            return Err(format!("the `sparsity_config` format {format} is not supported"));
        }
        let with_targets = |group: Group| {
            Ok((Targets::new(group.targets.as_deref().unwrap_or(&["Linear".into()]))?, group))
        };
        let groups = keys.config_groups.unwrap_or_default().into_values().map(with_targets);
        Ok(Self {
            groups: groups.collect::<Result<_, Problem>>()?,
            ignored: Targets::new(&keys.ignore.unwrap_or_default())?,
        })
    }

    pub fn scheme(&self, layer: &str) -> Result<Option<Scheme>, Problem> {
        // A group that names the layer comes before one for its class.
        let named = self.groups.iter().find(|(targets, _)| targets.contains(layer));
        let group = named
            .or_else(|| self.groups.iter().find(|(targets, _)| targets.names.contains("Linear")));
        group.filter(|_| !self.ignored.contains(layer)).map(|(_, group)| group.scheme()).transpose()
    }
}

impl Group {
    fn scheme(&self) -> Result<Scheme, Problem> {
        let weights = self.weights.as_ref().ok_or("a scheme must have `weights`")?;
        if self.output_activations.is_some() {
            return Err("`output_activations` is not supported".into());
        }
        let scaling = match weights.strategy("weights")? {
            ("tensor", false) => WeightScaling::PerTensor,
            ("channel", false) => WeightScaling::PerChannel,
            ("block", false) => {
                blocks("block_structure", weights.block_structure.as_deref().unwrap_or_default())?
            }
            other => return Err(unsupported("weights", other)),
        };
        let Some(activations) = &self.input_activations else {
            return Ok(Scheme { weights: Some(scaling), weight_only: true, ..Scheme::default() });
        };
        let has_blocks = scaling == WeightScaling::Block;
        // As in vLLM, dynamic activations are by group with blocks, and otherwise by token.
        let is_static = match activations.strategy("input_activations")? {
            ("tensor", false) if !has_blocks => true,
            ("token" | "tensor", true) => false,
            ("group", true) if has_blocks && activations.group_size == Some(BLOCK as i64) => false,
            other => return Err(unsupported("input_activations", other)),
        };
        Ok(Scheme {
            weights: Some(scaling),
            has_static_activations: Some(is_static),
            ..Scheme::default()
        })
    }
}

fn unsupported(key: &str, (strategy, is_dynamic): (&str, bool)) -> Problem {
    let when = if is_dynamic { "dynamic" } else { "static" };
    format!("`{key}` with this {when} `{strategy}` strategy is not supported")
}

impl Arguments {
    /// The strategy, and whether it is dynamic, if the format is FP8.
    fn strategy(&self, key: &str) -> Result<(&str, bool), Problem> {
        let (bits, kind) = (self.num_bits.unwrap_or(8), self.kind.as_deref().unwrap_or("int"));
        if (bits, kind) != (8, "float") {
            return Err(format!("`{key}` of {bits}-bit {kind} is not supported, only FP8"));
        } else if self.symmetric == Some(false) {
            return Err(format!("`{key}` must be `symmetric`"));
        }
        let is_dynamic = match &self.dynamic {
            None => false,
            Some(Value::Bool(is_dynamic)) => *is_dynamic,
            Some(other) => {
                return Err(format!("`{key}` with a `dynamic` of {other} is not supported"));
            }
        };
        let implied = match self.group_size {
            None => "tensor",
            Some(-1) => "channel",
            Some(_) => "group",
        };
        Ok((self.strategy.as_deref().unwrap_or(implied), is_dynamic))
    }
}
