//! RecoverSSM's protocol on the host: a step is recorded once, and committed at most once.

use std::collections::HashMap;

use super::{Align, VerifiedRows};
use crate::{Error, Result, Stream, View, ViewMut};

/// A group of layers' metadata for one step. Implement it to commit other recurrences than
/// Mamba2's, or to wrap several kinds in one type.
///
/// `States` is whatever a commit changes. It is lent only then, because the step itself needs it
/// between the recording and the commit.
pub trait Recoverable<States: ?Sized> {
    /// Whether the layers use RecoverSSM at all. Attention's metadata says no.
    fn supports_recovery(&self) -> bool {
        true
    }

    /// Enqueues committing each request's `num_sampled` tokens. Gives the rows, if the step had any
    /// and they are in align mode.
    fn commit(
        &self,
        states: &mut States,
        num_sampled: View<'_>,
        stream: &Stream,
    ) -> Result<Option<VerifiedRows<'_>>>;
}

/// How many tokens of each request a step kept.
#[derive(Clone, Copy, Debug)]
pub enum Sampled<'a> {
    /// `[requests]`, i32, u32 or i64.
    Device(View<'a>),
    /// One count for all, from a step that verified nothing. It commits nothing.
    Host(usize),
}

/// The engine's tables that align mode updates, as [`Align`] describes.
#[derive(Debug)]
pub struct RequestTables<'a> {
    /// Where each request is in the other two.
    pub idx_mapping: View<'a>,
    /// The block-table column of each running state. Only align mode needs it.
    pub state_columns: Option<ViewMut<'a>>,
    /// The counts that the next step starts from.
    pub num_accepted: ViewMut<'a>,
}

/// Holds a step's metadata from its recording to its commit. Nothing here waits for the device.
#[derive(Debug)]
pub struct Coordinator<Metadata> {
    pending: Option<Vec<Metadata>>,
}

impl<Metadata> Default for Coordinator<Metadata> {
    fn default() -> Self {
        Self { pending: None }
    }
}

impl<Metadata: Clone> Coordinator<Metadata> {
    /// Replaces what is pending with the metadata of each group's first layer, where that supports
    /// recovery. `groups` gives the layers' names for each attention group of each cache group, in
    /// order. A step that is `for_capture` into a graph leaves nothing pending.
    pub fn record_step<States: ?Sized>(
        &mut self,
        metadata: &HashMap<String, Metadata>,
        groups: &[Vec<Vec<String>>],
        for_capture: bool,
    ) -> Result<()>
    where
        Metadata: Recoverable<States>,
    {
        self.pending = None;
        if for_capture {
            return Ok(());
        }
        let mut pending = Vec::new();
        for layers in groups.iter().flatten() {
            let entry = layers.first().and_then(|first| metadata.get(first));
            let entry = entry.ok_or_else(|| {
                Error::invalid("groups", "each start with a layer that has metadata", layers)
            })?;
            pending.extend(entry.supports_recovery().then(|| entry.clone()));
        }
        self.pending = Some(pending);
        Ok(())
    }

    /// Enqueues each pending group's commit, followed in align mode by its [`Align`]. Afterwards
    /// nothing is pending, even after an error, so no group is committed twice.
    pub fn commit_step<States: ?Sized>(
        &mut self,
        states: &mut States,
        num_sampled: Sampled<'_>,
        mut tables: RequestTables<'_>,
        stream: &Stream,
    ) -> Result<()>
    where
        Metadata: Recoverable<States>,
    {
        let (Some(pending), Sampled::Device(counts)) = (self.pending.take(), num_sampled) else {
            return Ok(());
        };
        for entry in &pending {
            let Some(rows) = entry.commit(states, counts, stream)? else { continue };
            let missing =
                || Error::invalid("state_columns", "be given in align mode", format_args!("none"));
            let columns = tables.state_columns.as_mut().ok_or_else(missing)?.reborrow();
            Align::new(rows, counts, tables.idx_mapping, columns, tables.num_accepted.reborrow())
                .plan(stream)?
                .launch()?;
        }
        Ok(())
    }
}
