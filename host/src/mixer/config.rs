//! What a mixer is, apart from its weights, and how a batcher serves a stack of them.

use crate::cache::{CacheConfig, ConvConfig, ReplayConfig};
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, MAX_COUNT};
use crate::{DType, Result};

/// A mixer's sizes and options.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct MixerConfig {
    /// Features that go in and come out.
    pub hidden: usize,
    /// The type of its activations: bf16 or f16.
    pub dtype: DType,
    /// One state: `[heads, headdim, dstate]`.
    pub state_shape: [usize; 3],
    /// Groups of B and C.
    pub groups: usize,
    /// Taps of the convolution.
    pub conv_width: usize,
    /// The gated norm's.
    pub epsilon: f32,
    /// How many means the gated norm takes in a row.
    pub norm_groups: usize,
    /// How many shards share the norm's one mean, of which this is one.
    pub norm_shards: usize,
    /// Bounds on the step size in prefill rows.
    pub prefill_dt_limit: [f32; 2],
    /// Bounds on the step size in decode rows.
    pub decode_dt_limit: [f32; 2],
    /// Whether a row's bits must not depend on the rest of the batch. With f32 states, they then do
    /// not depend on which prefixes are cached either.
    pub batch_invariant: bool,
}

impl MixerConfig {
    /// A mixer as vLLM runs it: bf16, four taps, an epsilon of 1e-5, a norm for each group and no limit on
    /// the step size.
    pub fn new(hidden: usize, state_shape: [usize; 3], groups: usize) -> Self {
        Self {
            hidden,
            dtype: DType::BF16,
            state_shape,
            groups,
            conv_width: 4,
            epsilon: 1e-5,
            norm_groups: groups,
            norm_shards: 1,
            prefill_dt_limit: [0.0, f32::INFINITY],
            decode_dt_limit: [0.0, f32::INFINITY],
            batch_invariant: false,
        }
    }

    /// A cache of f32 states for `layers` such mixers, whose decode rows have up to `max_tokens`.
    pub fn cache_config(&self, layers: usize, slots: usize, max_tokens: usize) -> CacheConfig {
        CacheConfig::new(layers, slots, self.state_shape)
            .replay(ReplayConfig::new(self.groups).max_tokens(max_tokens).dtype(self.dtype))
            .conv(
                ConvConfig::new(self.conv_channels(), self.conv_width)
                    .max_tokens(max_tokens)
                    .dtype(self.dtype),
            )
    }

    /// What each of `ranks` has under tensor parallelism: its share of the heads, and of the groups. A
    /// lone group is copied to every rank, and its norm then has two phases.
    pub fn shard(&self, ranks: usize) -> Result<Self> {
        let [heads, headdim, dstate] = self.state_shape;
        require!(
            ranks > 0 && heads.is_multiple_of(ranks),
            "ranks",
            ranks,
            "divide the {heads} heads"
        );
        let share = |groups: usize| {
            require!(
                groups == 1 || groups.is_multiple_of(ranks),
                "ranks",
                ranks,
                "divide the {groups} groups"
            );
            Ok(groups.div_ceil(ranks))
        };
        Ok(Self {
            state_shape: [heads / ranks, headdim, dstate],
            groups: share(self.groups)?,
            norm_groups: share(self.norm_groups)?,
            norm_shards: self.norm_shards * if self.norm_groups == 1 { ranks } else { 1 },
            ..self.clone()
        })
    }

    /// Columns of z, and of x.
    pub(crate) fn inner(&self) -> usize {
        self.state_shape[0].saturating_mul(self.state_shape[1])
    }

    /// Columns of x, B and C.
    pub(crate) fn conv_channels(&self) -> usize {
        self.inner()
            .saturating_add(self.groups.saturating_mul(self.state_shape[2]).saturating_mul(2))
    }

    /// Columns of z, x, B, C and dt.
    pub(crate) fn projected(&self) -> usize {
        self.inner().saturating_add(self.conv_channels()).saturating_add(self.state_shape[0])
    }

    pub(crate) fn check(&self) -> Result<()> {
        let counts = 1..=MAX_COUNT;
        require!(
            ACTIVATIONS.contains(&self.dtype),
            "dtype",
            self.dtype,
            "be one of {ACTIVATIONS:?}"
        );
        require!(counts.contains(&self.hidden), "hidden", self.hidden, "be in {counts:?}");
        require!(
            counts.contains(&self.projected()),
            "state_shape",
            self.state_shape,
            "need a projection of {counts:?} columns"
        );
        self.cache_config(1, 1, 1).check()?;
        let shards = 1..=if self.norm_groups == 1 { MAX_COUNT / self.inner() } else { 1 };
        require!(
            shards.contains(&self.norm_shards),
            "norm_shards",
            self.norm_shards,
            "be in {shards:?}"
        );
        let divides = self.norm_groups > 0 && self.inner().is_multiple_of(self.norm_groups);
        require!(divides, "norm_groups", self.norm_groups, "divide the {} channels", self.inner());
        require!(
            self.epsilon >= 0.0 && self.epsilon.is_finite(),
            "epsilon",
            self.epsilon,
            "be finite and not negative"
        );
        for (argument, limit @ [min, max]) in
            [("prefill_dt_limit", self.prefill_dt_limit), ("decode_dt_limit", self.decode_dt_limit)]
        {
            require!(min <= max, argument, limit, "be a minimum and a maximum, in that order");
        }
        Ok(())
    }
}

/// The largest step, and prefix caching.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct BatcherConfig {
    /// The most decode rows in a step, and the most prefill rows.
    pub max_rows: usize,
    /// The most tokens in a step. A longer prompt goes in several.
    pub max_tokens: usize,
    /// Tokens in a block, if prefixes are cached.
    pub block_size: Option<usize>,
}

impl BatcherConfig {
    /// With no prefix caching.
    pub fn new(max_rows: usize, max_tokens: usize) -> Self {
        Self { max_rows, max_tokens, block_size: None }
    }

    /// Keeps the state at each multiple of `tokens` in a slot that no request needs, for later
    /// requests to start from. It must be at least a decode row's tokens.
    pub fn block_size(self, tokens: usize) -> Self {
        Self { block_size: Some(tokens), ..self }
    }

    pub(super) fn check(&self, row_tokens: usize) -> Result<()> {
        let (&Self { max_rows, max_tokens, block_size }, counts) = (self, 1..=MAX_COUNT);
        require!(counts.contains(&max_rows), "max_rows", max_rows, "be in {counts:?}");
        require!(counts.contains(&max_tokens), "max_tokens", max_tokens, "be in {counts:?}");
        let holds_a_row = block_size.is_none_or(|size| size >= row_tokens);
        require!(
            holds_a_row,
            "block_size",
            block_size,
            "be at least a decode row's {row_tokens} tokens"
        );
        Ok(())
    }
}
