//! A step's rows, as the caller's own tables give them.

use crate::View;
use crate::ssd::{Batch, Snapshots};

/// Rows that go on from their slots by a few tokens. The layer decides how: by ReplaySSM if it has a
/// ring, and otherwise by the plain step. The tables are those of [`Decode`](crate::ssd::Decode).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DecodeRows<'a> {
    pub(super) state_indices: View<'a>,
    pub(super) row_tokens: usize,
    pub(super) cu_seqlens: Option<View<'a>>,
    pub(super) is_pending: bool,
    pub(super) accepted: Option<View<'a>>,
    pub(super) token_slots: Option<View<'a>>,
    pub(super) positions: Option<[View<'a>; 2]>,
}

impl<'a> DecodeRows<'a> {
    /// One token for each row, which is kept.
    pub fn new(state_indices: View<'a>) -> Self {
        Self {
            state_indices,
            row_tokens: 1,
            cu_seqlens: None,
            is_pending: false,
            accepted: None,
            token_slots: None,
            positions: None,
        }
    }

    /// Gives each row this many tokens, or with `cu_seqlens` at most this many.
    pub fn tokens(self, row_tokens: usize) -> Self {
        Self { row_tokens, ..self }
    }

    /// Gives rows their own lengths.
    pub fn cu_seqlens(self, cu_seqlens: View<'a>) -> Self {
        Self { cu_seqlens: Some(cu_seqlens), ..self }
    }

    /// Speculates on a ring with its own cursors: the tokens wait for [`Accept`](crate::ssd::Accept).
    pub fn pending(self, is_pending: bool) -> Self {
        Self { is_pending, ..self }
    }

    /// Speculates with shared cursors, or with `token_slots`, given how many of each row's tokens the
    /// step before kept.
    pub fn accepted(self, counts: View<'a>) -> Self {
        Self { accepted: Some(counts), ..self }
    }

    /// With no ring, `[batch, tokens]`: a slot for the state after each token. The conv state stays in
    /// the row's own.
    pub fn token_slots(self, slots: View<'a>) -> Self {
        Self { token_slots: Some(slots), ..self }
    }

    /// Where a linear ring stands.
    pub fn positions(self, positions: View<'a>, flushes: View<'a>) -> Self {
        Self { positions: Some([positions, flushes]), ..self }
    }
}

/// Rows that take in any number of tokens. The tables are those of [`Prefill`](crate::ssd::Prefill), and
/// count from these rows' first token.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PrefillRows<'a> {
    pub(super) batch: Batch<'a>,
    pub(super) has_initial_states: View<'a>,
    pub(super) snapshots: Option<Snapshots<'a>>,
}

impl<'a> PrefillRows<'a> {
    /// Rows that start from their slots where `has_initial_states` says so, and otherwise from zero.
    pub fn new(batch: Batch<'a>, has_initial_states: View<'a>) -> Self {
        Self { batch, has_initial_states, snapshots: None }
    }

    /// Also stores states, and conv states, from inside the sequences.
    pub fn snapshots(self, snapshots: Snapshots<'a>) -> Self {
        Self { snapshots: Some(snapshots), ..self }
    }
}
