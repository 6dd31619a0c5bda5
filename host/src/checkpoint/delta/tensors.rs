//! Where each family keeps a mixer's parameters, and which rows of them a rank takes.

use std::ops::Range;

use super::keys::{Architecture, Family};
use crate::checkpoint::Cut;
use crate::mixer::MixerConfig;

/// Parts of stored tensors, one below another, by their names within the mixer.
pub type Stack = Vec<(&'static str, Cut)>;

/// The sources of a [`DeltaWeights`](crate::mixer::delta::DeltaWeights).
pub struct Tensors {
    pub projections: Vec<Stack>,
    pub conv_weight: Stack,
    pub a_log: Stack,
    pub dt_bias: Stack,
    pub norm_weight: Stack,
    pub out_proj: Stack,
}

/// One rank's share of something that each head, or each key head, has `each` rows of.
#[derive(Clone)]
struct Share {
    heads: Range<usize>,
    all_heads: usize,
    each: usize,
}

impl Share {
    fn all(&self) -> usize {
        self.all_heads * self.each
    }

    fn own(&self, start: usize) -> Range<usize> {
        start + self.heads.start * self.each..start + self.heads.end * self.each
    }
}

/// The rank's rows of a matrix that has all of each of these, one after another.
fn in_turn(shares: &[&Share], columns: usize) -> Cut {
    let mut end = 0;
    let rows = Vec::from_iter(shares.iter().map(|share| {
        end += share.all();
        (share.own(end - share.all()), 1.0)
    }));
    Cut::rows_of([end, columns], &rows)
}

/// The same in `order`, for a matrix that has each key head's rows of all of these together.
fn by_key_head(shares: &[&Share], order: &[usize], key_heads: usize, columns: usize) -> Cut {
    let runs = Vec::from_iter(shares.iter().map(|share| share.all() / key_heads));
    let (stride, mut rows) = (runs.iter().sum::<usize>(), Vec::new());
    for &index in order {
        let (share, before, run) =
            (shares[index], runs[..index].iter().sum::<usize>(), runs[index]);
        rows.extend(share.own(0).step_by(share.each).map(|row| {
            let start = row / run * stride + before + row % run;
            (start..start + share.each, 1.0)
        }));
    }
    Cut::rows_of([stride * key_heads, columns], &rows)
}

impl Tensors {
    pub fn new(architecture: &Architecture, own: &MixerConfig, rank: usize) -> Self {
        let whole @ &MixerConfig { hidden, groups, conv_width, .. } = &architecture.mixer.common;
        let [heads, value_dim, key_dim] = whole.state_shape;
        let share = |own: usize, all_heads: usize, each| {
            let first = rank * own % all_heads;
            Share { heads: first..first + own, all_heads, each }
        };
        let (key, value, one) = (
            &share(own.groups, groups, key_dim),
            &share(own.state_shape[0], heads, value_dim),
            &share(own.state_shape[0], heads, 1),
        );
        let every_row = |rows, columns| Cut::rows_of([rows, columns], &[(0..rows, 1.0)]);
        let of_input = |name, share| (name, in_turn(&[share], hidden));
        let out_proj = Cut { columns: value.own(0), ..every_row(hidden, value.all()) };
        let qwen = |in_proj, gates_proj| Self {
            projections: vec![in_proj, gates_proj],
            conv_weight: vec![("conv1d.weight", in_turn(&[key, key, value], conv_width))],
            a_log: vec![("A_log", in_turn(&[one], 1))],
            dt_bias: vec![("dt_bias", in_turn(&[one], 1))],
            norm_weight: vec![("norm.weight", every_row(value_dim, 1))],
            out_proj: vec![("out_proj", out_proj.clone())],
        };
        match architecture.family {
            Family::Qwen3Next => qwen(
                vec![(
                    "in_proj_qkvz",
                    by_key_head(&[key, key, value, value], &[3, 0, 1, 2], groups, hidden),
                )],
                vec![("in_proj_ba", by_key_head(&[one, one], &[1, 0], groups, hidden))],
            ),
            Family::Qwen3_5 => qwen(
                vec![
                    of_input("in_proj_z", value),
                    ("in_proj_qkv", in_turn(&[key, key, value], hidden)),
                ],
                vec![of_input("in_proj_a", one), of_input("in_proj_b", one)],
            ),
            Family::Kimi => {
                let narrow = |name| (name, every_row(key_dim, hidden));
                let widening = |name| vec![(name, in_turn(&[key], key_dim))];
                let mut projections = vec![
                    ["q_proj", "k_proj", "v_proj"].map(|name| of_input(name, key)).into(),
                    vec![narrow("f_a_proj"), of_input("b_proj", one)],
                    widening("f_b_proj"),
                ];
                if architecture.mixer.has_narrow_z {
                    projections[1].insert(1, narrow("g_a_proj"));
                    projections.push(widening("g_b_proj"));
                } else {
                    projections[0].insert(0, of_input("g_proj", key));
                }
                let filters = ["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"];
                Self {
                    projections,
                    conv_weight: filters.map(|name| (name, in_turn(&[key], conv_width))).into(),
                    a_log: vec![("A_log", in_turn(&[one], 1))],
                    dt_bias: vec![("dt_bias", in_turn(&[key], 1))],
                    norm_weight: vec![("o_norm.weight", every_row(value_dim, 1))],
                    out_proj: vec![("o_proj", out_proj)],
                }
            }
        }
    }

    /// Whether a tensor of the mixer is one of these, or a scale of one of the projections.
    pub fn uses(&self, name: &str) -> bool {
        let mut others = [&self.conv_weight, &self.a_log, &self.dt_bias, &self.norm_weight]
            .into_iter()
            .flatten();
        let mut layers = self.projections.iter().chain([&self.out_proj]).flatten();
        let is_linear = |(layer, part)| part != "bias" && layers.any(|own| own.0 == layer);
        others.any(|own| own.0 == name) || name.split_once('.').is_some_and(is_linear)
    }
}
