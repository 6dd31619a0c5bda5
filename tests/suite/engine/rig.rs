//! A mixer's core over a pager, and what each text gives in one prefill.

use std::collections::BTreeSet;
use std::ops::Range;

use ferromamba::cache::{CacheConfig, ConvConfig, LayerMut, StateCache};
use ferromamba::harness::layers::random_mixer;
use ferromamba::harness::{HostTensor, Random};
use ferromamba::mixer::{Core, DecodeRows, Mamba2Mixer, MixerConfig, PrefillRows};
use ferromamba::ssd::Batch;
use ferromamba::{DType, Result, Stream, Tensor, Tier};

use crate::support::{download, stream, vector};

pub const SLOTS: usize = 12;

pub struct Rig {
    pub stream: Stream,
    pub mixer: Mamba2Mixer,
    /// All that have run, but for [`Self::text`]'s.
    pub kernels: BTreeSet<String>,
}

/// One request's projected tokens, and their outputs.
pub struct Text {
    pub projected: HostTensor,
    pub expected: HostTensor,
}

impl Rig {
    /// Its projected rows are aligned to 4 bytes, as a shard's may be.
    pub fn new(tier: Tier) -> Self {
        let (stream, state) =
            (stream(), if tier == Tier::Tuned { [2, 64, 64] } else { [2, 5, 24] });
        let mixer = random_mixer(&stream, &MixerConfig::new(8, state, 1), false, 0).unwrap();
        Self { stream, mixer, kernels: BTreeSet::new() }
    }

    pub fn conv(&self) -> ConvConfig {
        ConvConfig::new(self.mixer.weights().conv_weight.view().shape()[0], 4)
    }

    pub fn cache_config(&self) -> CacheConfig {
        CacheConfig::new(1, SLOTS, self.mixer.config().state_shape).conv(self.conv()).null_slot(0)
    }

    /// The columns of a projected token, and of an output.
    pub fn widths(&self) -> [usize; 2] {
        let [heads, headdim, _] = self.mixer.config().state_shape;
        [heads * headdim + self.conv().channels + heads, heads * headdim]
    }

    pub fn text(&mut self, tokens: usize, seed: u64) -> Text {
        let projected =
            Random::new(seed).normal(DType::BF16, &[tokens, self.widths()[0]], 0.5, 1.0);
        let mut cache = StateCache::new(&self.stream, &self.cache_config()).unwrap();
        let kernels = self.kernels.clone();
        self.launch(cache.layer_mut(0).unwrap(), None, &[(1, tokens)], &projected)
            .map(|out| {
                self.kernels = kernels;
                Text { expected: download(&self.stream, &out), projected }
            })
            .unwrap()
    }

    /// Runs decode rows, and then new prompts, each with its slot and length.
    pub fn launch(
        &mut self,
        layer: LayerMut<'_>,
        decode: Option<DecodeRows<'_>>,
        prompts: &[(i32, usize)],
        projected: &HostTensor,
    ) -> Result<Tensor> {
        let (stream, config, tokens) = (&self.stream, self.mixer.config(), projected.shape[0]);
        let (slots, lengths): (Vec<_>, Vec<_>) = prompts.iter().copied().unzip();
        let (slots, cu_seqlens) = (vector(stream, &slots), vector(stream, &bounds(&lengths)));
        let fresh = Tensor::zeros(stream, DType::U8, &[prompts.len()])?;
        let [projected, mut out, mut workspace] = [
            projected,
            &HostTensor::poisoned(DType::BF16, &[tokens, self.widths()[1]]),
            &HostTensor::poisoned(DType::U8, &[config.workspace_bytes(tokens)]),
        ]
        .map(|all| all.upload(stream).unwrap());
        let (weights, prefilled) = (self.mixer.weights().core(), lengths.iter().sum());
        let mut core = Core::new(config, weights, projected.view(), layer, workspace.view_mut());
        if let Some(rows) = decode {
            core = core.decode(tokens - prefilled, rows);
        }
        if !prompts.is_empty() {
            let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: slots.view() };
            core = core.prefill(prefilled, PrefillRows::new(batch, fresh.view()));
        }
        let plan = core.plan(out.view_mut(), stream)?;
        self.kernels.extend(plan.kernels().map(String::from));
        plan.launch()?;
        drop(plan);
        Ok(out)
    }
}

impl Text {
    /// These tokens, and then drafts of NaN, up to `len` in all.
    pub fn row(&self, kept: Range<usize>, len: usize) -> HostTensor {
        let drafts =
            HostTensor::poisoned(DType::BF16, &[len - kept.len(), self.projected.shape[1]]);
        HostTensor::stack(&[self.projected.rows(kept), drafts])
    }
}

pub fn bounds(lengths: &[usize]) -> Vec<i32> {
    (0..=lengths.len()).map(|rows| lengths[..rows].iter().sum::<usize>() as i32).collect()
}
