//! The optional parts of a slot: ReplaySSM's ring, and the convolution's state.

use ferromamba_kernels::recurrence::{MAX_TOKENS, MAX_WINDOW};

use super::Cursors;
use crate::runtime::error::require;
use crate::runtime::plan::{ACTIVATIONS, MAX_COUNT};
use crate::{DType, Result};

/// The ring of recent tokens that [`Decode::replay`](crate::ssd::Decode::replay) keeps beside each
/// state. What is stored is then a *base state*: the true one is that, advanced by the ring's live entries.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ReplayConfig {
    /// Groups of B, or the delta rule's key heads.
    pub groups: usize,
    /// The most live entries, up to 32. A longer window flushes less often but reads more.
    pub window: usize,
    /// The most tokens that a row has in one step, up to 16 and to the window.
    pub max_tokens: usize,
    /// The type of x and B, or of the delta rule's keys.
    pub dtype: DType,
    /// Who keeps its cursors.
    pub cursors: Cursors,
}

impl ReplayConfig {
    /// A window of 16, for single bf16 tokens.
    pub fn new(groups: usize) -> Self {
        Self { groups, window: 16, max_tokens: 1, dtype: DType::BF16, cursors: Cursors::Own }
    }

    /// Sets the most live entries.
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Sets the most tokens in a step: 1 more than the drafts.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Sets the type of x and B: bf16 or f16.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Leaves the cursors to the caller, who must then own the layers' memory too.
    pub fn cursors(self, cursors: Cursors) -> Self {
        Self { cursors, ..self }
    }

    /// A linear ring takes a step's token into its window. A circular one has room for a step beyond that.
    pub(crate) fn rows(&self) -> usize {
        self.window + if self.cursors == Cursors::Linear { 0 } else { self.max_tokens }
    }

    pub(crate) fn check(&self, heads: usize) -> Result<()> {
        let Self { groups, window, max_tokens, dtype, cursors } = *self;
        require!(
            groups > 0 && heads.is_multiple_of(groups),
            "groups",
            groups,
            "divide the {heads} heads"
        );
        let windows = 1..=MAX_WINDOW as usize;
        require!(windows.contains(&window), "window", window, "be in {windows:?}");
        let lengths =
            1..=if cursors == Cursors::Linear { 1 } else { window.min(MAX_TOKENS as usize) };
        require!(lengths.contains(&max_tokens), "max_tokens", max_tokens, "be in {lengths:?}");
        require!(
            ACTIVATIONS.contains(&dtype),
            "dtype",
            dtype,
            "be one of {ACTIVATIONS:?} for x and B"
        );
        Ok(())
    }
}

/// The convolution's state: its last `width - 1` inputs, oldest first, and after them room for a
/// speculative step's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ConvConfig {
    /// Channels.
    pub channels: usize,
    /// Taps, from 2 to 8.
    pub width: usize,
    /// The most tokens in a speculative step, up to 16.
    pub max_tokens: usize,
    /// The type of the inputs.
    pub dtype: DType,
    /// Whether a speculative step leaves out the history's oldest input.
    pub drops_oldest: bool,
}

impl ConvConfig {
    /// The state for bf16 inputs, with no room to speculate.
    pub fn new(channels: usize, width: usize) -> Self {
        Self { channels, width, max_tokens: 0, dtype: DType::BF16, drops_oldest: false }
    }

    /// Makes room for speculative steps of this many tokens.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Sets the type of the inputs: bf16 or f16.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Makes the state a column shorter, as vLLM's is, for an engine that always keeps a step's first
    /// token. Each speculative step must then be told [how many](crate::conv::ConvUpdate::accepted) the
    /// last one kept.
    pub fn drops_oldest(self, drops_oldest: bool) -> Self {
        Self { drops_oldest, ..self }
    }

    pub(crate) fn columns(&self) -> usize {
        self.width - 1 + self.max_tokens - usize::from(self.drops_oldest)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { channels, width, max_tokens, dtype, drops_oldest } = *self;
        require!(
            max_tokens > 0 || !drops_oldest,
            "max_tokens",
            max_tokens,
            "be at least 1 with `drops_oldest`"
        );
        let (counts, widths) =
            (1..=MAX_COUNT, 2..=ferromamba_kernels::ops::conv::MAX_WIDTH as usize);
        require!(counts.contains(&channels), "channels", channels, "be in {counts:?}");
        require!(widths.contains(&width), "width", width, "be in {widths:?}");
        require!(
            max_tokens <= MAX_TOKENS as usize,
            "max_tokens",
            max_tokens,
            "be at most {MAX_TOKENS}"
        );
        require!(
            ACTIVATIONS.contains(&dtype),
            "dtype",
            dtype,
            "be one of {ACTIVATIONS:?} for the conv"
        );
        Ok(())
    }
}
