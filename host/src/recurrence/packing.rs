//! How a call's tokens are packed into rows, for the ops that run over slots.

use ferromamba_kernels::abi::{Array, Marked, Part, Pool};
use ferromamba_kernels::entry::NOTE_MARKS;
use ferromamba_kernels::ops::slots::{MarksParams, THREADS};
use ferromamba_kernels::recurrence::schedule::Packing;

use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{FLAGS, INDICES, Planner, extents};
use crate::{Result, View};

/// How tokens are packed into sequences, and where their states are. Both are i32, u32 or i64, and are
/// read on the device, so a replayed graph sees their new values.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// `[batch + 1]`: row `i` has the tokens `cu_seqlens[i]..cu_seqlens[i + 1]`. It starts at 0, and
    /// may end before the tokens do; the outputs beyond it are zero.
    pub cu_seqlens: View<'a>,
    /// `[batch]`: each row's slot. A padding row changes no state, and its outputs are zero.
    pub state_indices: View<'a>,
}

/// States to store on the way through the sequences, for prefix caching. All three are i32, u32 or i64.
///
/// An entry whose offset is not positive, or whose slot is padding, is left out.
#[derive(Clone, Copy, Debug)]
pub struct Snapshots<'a> {
    /// `[batch + 1]`: row `i` has the entries `cu_snapshots[i]..cu_snapshots[i + 1]`.
    pub cu_snapshots: View<'a>,
    /// `[entries]`: after how many of its row's tokens each state is taken. Within a row they must
    /// not decrease, nor exceed its length.
    pub offsets: View<'a>,
    /// `[entries]`: the slot that each state goes to.
    pub slots: View<'a>,
}

#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    pub state_indices: View<'a>,
    pub destination_indices: Option<View<'a>>,
    pub cu_seqlens: Option<View<'a>>,
    pub has_initial_states: Option<View<'a>>,
    pub snapshots: Option<Snapshots<'a>>,
    /// A snapshot whose slot is padding still ends a chunk.
    pub cuts_at_padding: bool,
    /// The most tokens in a row, unless this is prefill.
    pub max_tokens: Option<usize>,
}

/// The builder methods of a prefill op whose `$rows` are these.
macro_rules! prefill_options {
    ($a:lifetime, $($rows:tt).+) => {
        /// `[batch]`, u8: the rows that start from their slot. The others start from zero whatever
        /// the slot holds. Left out, every row must have an empty slot, or it is skipped and reported.
        pub fn has_initial_states(mut self, flags: View<$a>) -> Self {
            self.$($rows).+.has_initial_states = Some(flags);
            self
        }

        /// `[batch]`, i32, u32 or i64: stores the last states in these slots instead, so that several rows
        /// can start from one. A row is padding if either of its indices is.
        pub fn destination_indices(mut self, indices: View<$a>) -> Self {
            self.$($rows).+.destination_indices = Some(indices);
            self
        }

        /// Also stores states from inside the sequences.
        pub fn snapshots(mut self, snapshots: $crate::recurrence::Snapshots<$a>) -> Self {
            self.$($rows).+.snapshots = Some(snapshots);
            self
        }
    };
}

/// The builder methods of a decode op whose `$rows` are these.
macro_rules! decode_options {
    ($a:lifetime, $($rows:tt).+) => {
        /// Gives each row this many consecutive tokens, or with `cu_seqlens` at most this many.
        pub fn tokens(mut self, max_tokens: usize) -> Self {
            self.$($rows).+.max_tokens = Some(max_tokens);
            self
        }

        /// Gives rows their own lengths, as in a [`Batch`](crate::ssd::Batch).
        pub fn cu_seqlens(mut self, cu_seqlens: View<$a>) -> Self {
            self.$($rows).+.cu_seqlens = Some(cu_seqlens);
            self
        }
    };
}

pub(crate) use {decode_options, prefill_options};

impl<'a> Rows<'a> {
    /// One token for each row.
    pub fn decode(state_indices: View<'a>) -> Self {
        Self {
            state_indices,
            destination_indices: None,
            cu_seqlens: None,
            has_initial_states: None,
            snapshots: None,
            cuts_at_padding: false,
            max_tokens: Some(1),
        }
    }

    pub fn prefill(batch: Batch<'a>) -> Self {
        Self {
            cu_seqlens: Some(batch.cu_seqlens),
            max_tokens: None,
            ..Self::decode(batch.state_indices)
        }
    }

    /// `argument` has the `tokens`, and `room` is the most that a row of decode may be given.
    pub fn bind(
        &self,
        planner: &mut Planner<'a>,
        (argument, tokens): (&'static str, u32),
        room: usize,
    ) -> Result<Packing> {
        let [batch] = extents("state_indices", &self.state_indices, ["batch"])?;
        if let Some(length) = self.max_tokens {
            require!((1..=room).contains(&length), "tokens", length, "be in 1..={room}");
            let dense = batch as usize * length;
            require!(
                self.cu_seqlens.is_some() || tokens as usize == dense,
                argument,
                tokens,
                "have {dense} tokens, {length} for each row"
            );
        }
        let destinations = self.destination_indices.unwrap_or(self.state_indices);
        let mut packing = Packing {
            cu_seqlens: planner.optional("cu_seqlens", self.cu_seqlens, [batch + 1], INDICES)?,
            sources: planner.array("state_indices", self.state_indices, [batch], INDICES)?,
            destinations: planner.array("destination_indices", destinations, [batch], INDICES)?,
            has_initial_states: planner.optional(
                "has_initial_states",
                self.has_initial_states,
                [batch],
                FLAGS,
            )?,
            cu_snapshots: Array::ABSENT,
            snapshot_offsets: Array::ABSENT,
            snapshot_slots: Array::ABSENT,
            status: planner.stream().status(),
            tokens,
            batch,
            snapshots: 0,
            max_tokens: self.max_tokens.unwrap_or(0) as u32,
            starts_in_destination: false,
            cuts_at_padding: self.cuts_at_padding,
        };
        if let Some(Snapshots { cu_snapshots, offsets, slots }) = self.snapshots {
            [packing.snapshots] = extents("snapshots.offsets", &offsets, ["entries"])?;
            packing.cu_snapshots =
                planner.array("snapshots.cu_snapshots", cu_snapshots, [batch + 1], INDICES)?;
            packing.snapshot_offsets =
                planner.array("snapshots.offsets", offsets, [packing.snapshots], INDICES)?;
            packing.snapshot_slots =
                planner.array("snapshots.slots", slots, [packing.snapshots], INDICES)?;
        }
        Ok(packing)
    }
}

/// The launch that must come before a prefill of the `marked` part, if that has no flags.
pub fn note_marks(packing: &Packing, pool: Pool, marked: Marked) -> Result<Option<Launch>> {
    let params = MarksParams { pool, indices: packing.sources, batch: packing.batch, marked };
    let is_needed = packing.max_tokens == 0 && !packing.has_initial_states.is_present();
    require!(
        !is_needed || pool.pages.has(Part::Header),
        "has_initial_states",
        format_args!("none"),
        "be given for a layer with no header"
    );
    Ok(is_needed.then(|| Launch::new(&NOTE_MARKS, packing.batch.div_ceil(THREADS), params)))
}
