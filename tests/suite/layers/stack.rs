//! Two mixers, and each request's outputs when it runs alone.

use ferromamba::cache::StateCache;
use ferromamba::harness::layers::{AnyMixer, random_mixer, run_step};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::mixer::{Batcher, BatcherConfig, Mamba2Mixer, MixerConfig, Request, Row};
use ferromamba::{DType, Stream};

use crate::support::{assert_close, stream};

pub const HIDDEN: usize = 32;
pub const BLOCK: usize = 8;

/// A stack of mixers, whose input is an embedding of the tokens.
pub struct Stack<M = Mamba2Mixer> {
    pub stream: Stream,
    pub mixers: Vec<M>,
    pub embeddings: HostTensor,
}

/// A request, its next tokens, how many of them are drafts, and how many of those it keeps.
pub type Part<'a> = (Request, &'a [u32], usize, usize);

impl Stack {
    pub fn new(state: [usize; 3], fp8: bool) -> Self {
        Self::of(&MixerConfig::new(HIDDEN, state, 2), fp8)
    }

    pub fn of(config: &MixerConfig, fp8: bool) -> Self {
        let stream = stream();
        let mixers =
            (0..2).map(|layer| random_mixer(&stream, config, fp8, layer).unwrap()).collect();
        Self::with(stream, mixers)
    }

    pub fn small() -> Self {
        Self::new([4, 6, 10], false)
    }
}

impl<M: AnyMixer> Stack<M> {
    pub fn with(stream: Stream, mixers: Vec<M>) -> Self {
        Self {
            stream,
            mixers,
            embeddings: Random::new(0).normal(DType::BF16, &[100, HIDDEN], 0.0, 1.0),
        }
    }

    pub fn batcher(&self, slots: usize, state: DType) -> Batcher<'static> {
        let cache = StateCache::new(
            &self.stream,
            &self.mixers[0].cache_config(self.mixers.len(), slots, 4).dtype(state),
        )
        .unwrap();
        Batcher::new(&self.stream, &self.mixers, cache, BatcherConfig::new(3, 64).block_size(BLOCK))
            .unwrap()
    }

    pub fn embed(&self, tokens: &[u32]) -> HostTensor {
        HostTensor::stack(
            &tokens
                .iter()
                .map(|&id| self.embeddings.rows(id as usize..id as usize + 1))
                .collect::<Vec<_>>(),
        )
    }

    /// The outputs for `tokens`, from one prefill of them and all before them in a fresh cache.
    pub fn alone(&self, before: &[u32], tokens: &[u32]) -> HostTensor {
        let (mut batcher, all) = (self.batcher(1, DType::F32), [before, tokens].concat());
        let row = (Row::new(batcher.admit(&all).unwrap(), &all), self.embed(&all));
        run_step(&self.stream, &self.mixers, &mut batcher, &[row], None).unwrap()[0]
            .rows(before.len()..all.len())
    }

    /// Runs and finishes a step, and checks each row.
    #[track_caller]
    pub fn step(&self, batcher: &mut Batcher<'_>, parts: &[Part<'_>]) {
        let rows: Vec<_> = parts
            .iter()
            .map(|&(request, tokens, drafts, _)| {
                (Row::new(request, tokens).drafts(drafts), self.embed(tokens))
            })
            .collect();
        let outputs = run_step(&self.stream, &self.mixers, batcher, &rows, None).unwrap();
        for (&(request, tokens, ..), out) in parts.iter().zip(outputs) {
            assert_close(&out, &self.alone(batcher.tokens(request).unwrap(), tokens), 1.0);
        }
        batcher.finish(&parts.iter().map(|part| part.3).collect::<Vec<_>>()).unwrap();
    }
}

pub fn ids(range: std::ops::Range<u32>) -> Vec<u32> {
    range.collect()
}
