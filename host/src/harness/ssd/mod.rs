//! Calls of the recurrence described on the host, to run on a device and to check.

mod decode_files;
mod file;
mod on_device;
mod reference;
mod verify;

use std::fmt;
use std::ops::Range;

pub use decode_files::{
    check_align_file, check_decode_file, check_replay_decode_file, check_replay_ring_file,
};
pub use file::check_prefill_file;
pub use on_device::{OnDevice, Operands, Outcome, Placement};

use super::{HostTensor, Random};
use crate::DType;
use crate::cache::CacheConfig;

/// The sizes of one layer.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub heads: usize,
    pub headdim: usize,
    pub dstate: usize,
    pub groups: usize,
}

impl Model {
    pub const fn new(heads: usize, headdim: usize, dstate: usize, groups: usize) -> Self {
        Self { heads, headdim, dstate, groups }
    }

    /// Elements in one slot.
    pub fn state_len(self) -> usize {
        self.heads * self.headdim * self.dstate
    }

    /// One slot's state, with its scales if it has any.
    pub fn state_bytes(self, dtype: DType) -> usize {
        let scale_bytes = if dtype.size_bytes() == 1 { 4 } else { 0 };
        self.heads * self.headdim * (self.dstate * dtype.size_bytes() + scale_bytes)
    }

    /// x, B, C and dt in, and y out, at 16 bits.
    pub fn token_bytes(self) -> usize {
        2 * (2 * self.heads * self.headdim + 2 * self.groups * self.dstate + self.heads)
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { heads, headdim, dstate, groups } = self;
        f.pad(&format!("h{heads}p{headdim}n{dstate}g{groups}"))
    }
}

/// Everything that one call reads. The names are those of [`crate::ssd::Prefill`].
#[derive(Clone, Debug)]
pub struct Case {
    pub x: HostTensor,
    pub dt: HostTensor,
    pub a: HostTensor,
    pub b: HostTensor,
    pub c: HostTensor,
    pub d: Option<HostTensor>,
    pub z: Option<HostTensor>,
    pub dt_bias: Option<HostTensor>,
    pub dt_softplus: bool,
    pub dt_limit: [f32; 2],
    pub cu_seqlens: Vec<i32>,
    pub state_indices: Vec<i32>,
    pub destination_indices: Option<Vec<i32>>,
    pub has_initial_states: Option<Vec<u8>>,
    /// For each row, its `(offset, slot)`s.
    pub snapshots: Option<Vec<Vec<(i32, i32)>>>,
    /// `[slots, heads, headdim, dstate]`.
    pub pool: HostTensor,
    pub null_slot: Option<usize>,
}

/// A row that is neither padding nor bad.
pub(crate) struct LiveRow {
    pub tokens: Range<usize>,
    pub source: Option<usize>,
    /// Each state that it stores, as `(offset, slot)`, ending with the last one.
    pub stores: Vec<(usize, usize)>,
}

/// The `cu_seqlens` of sequences of these lengths.
pub fn running_totals(lengths: impl IntoIterator<Item = usize>) -> Vec<i32> {
    let totals = lengths.into_iter().scan(0, |total, length| {
        *total += length as i32;
        Some(*total)
    });
    [0].into_iter().chain(totals).collect()
}

impl Case {
    /// A call with the peers' benchmark values, in which every sequence continues from an f32
    /// state in a random slot. `spare_slots` more slots are unused.
    pub fn random(model: Model, lengths: &[usize], spare_slots: usize, seed: u64) -> Self {
        use DType::{BF16, F32};
        let Model { heads, headdim, dstate, groups } = model;
        let (tokens, batch) = (lengths.iter().sum(), lengths.len());
        let slots = batch + spare_slots;
        let mut random = Random::new(seed);
        Self {
            x: random.normal(BF16, &[tokens, heads, headdim], 0.0, 1.0),
            dt: random.normal(BF16, &[tokens, heads], 0.0, 0.5),
            a: random.uniform(F32, &[heads], |u| -1.0 - 15.0 * u),
            b: random.normal(BF16, &[tokens, groups, dstate], 0.0, 1.0),
            c: random.normal(BF16, &[tokens, groups, dstate], 0.0, 1.0),
            d: Some(random.normal(BF16, &[heads], 1.0, 0.25)),
            z: None,
            dt_bias: Some(
                random.uniform(BF16, &[heads], |u| (1e-3 * 100f32.powf(u)).exp_m1().ln()),
            ),
            dt_softplus: true,
            dt_limit: [0.0, f32::INFINITY],
            cu_seqlens: running_totals(lengths.iter().copied()),
            state_indices: random.permutation(slots)[..batch].to_vec(),
            destination_indices: None,
            has_initial_states: Some(vec![1; batch]),
            snapshots: None,
            pool: random.normal(F32, &[slots, heads, headdim, dstate], 0.0, 0.1),
            null_slot: None,
        }
    }

    pub fn model(&self) -> Model {
        Model::new(self.x.shape[1], self.x.shape[2], self.b.shape[2], self.b.shape[1])
    }

    pub fn tokens(&self) -> usize {
        self.x.shape[0]
    }

    /// The same call with only some of its tokens, and its rows as they are.
    pub fn with_tokens(&self, tokens: Range<usize>) -> Self {
        let [x, dt, b, c] =
            [&self.x, &self.dt, &self.b, &self.c].map(|all| all.rows(tokens.clone()));
        Self { x, dt, b, c, z: self.z.as_ref().map(|z| z.rows(tokens)), ..self.clone() }
    }

    /// The same with activations of another type.
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.x.dtype {
            return self;
        }
        let [x, dt, b, c] = [&self.x, &self.dt, &self.b, &self.c].map(|all| all.cast(dtype));
        Self { x, dt, b, c, z: self.z.map(|z| z.cast(dtype)), ..self }
    }

    /// A cache of one layer like the pool.
    pub fn cache_config(&self) -> CacheConfig {
        let Model { heads, headdim, dstate, .. } = self.model();
        let mut config = CacheConfig::new(1, self.pool.shape[0], [heads, headdim, dstate])
            .dtype(self.pool.dtype);
        config.null_slot = self.null_slot;
        config
    }

    /// The fewest bytes that the call can move, if each row reads and writes a state.
    pub fn min_bytes(&self) -> usize {
        let model = self.model();
        let state_bytes = model.state_len() * self.pool.dtype.size_bytes();
        self.tokens() * model.token_bytes()
            + 2 * self.state_indices.len() * state_bytes
            + 8 * model.heads
    }

    /// The rows that must run.
    pub(crate) fn live_rows(&self) -> Vec<LiveRow> {
        let is_padding = |slot: i32| slot < 0 || Some(slot as usize) == self.null_slot;
        let live = |row: usize| {
            let start = usize::try_from(self.cu_seqlens[row]).ok()?;
            let len = usize::try_from(self.cu_seqlens[row + 1]).ok()?.checked_sub(start)?;
            let source = self.state_indices[row];
            let destination = self.destination_indices.as_ref().map_or(source, |all| all[row]);
            let snapshots = self.snapshots.iter().flat_map(|all| &all[row]);
            let stores: Vec<_> = (snapshots
                .filter(|&&(offset, slot)| offset > 0 && !is_padding(slot)))
            .map(|&(offset, slot)| (offset as usize, slot as usize))
            .chain([(len, destination as usize)])
            .collect();
            let is_good = start + len <= self.tokens()
                && !is_padding(source)
                && !is_padding(destination)
                && (source as usize) < self.pool.shape[0]
                && stores.iter().all(|&(_, slot)| slot < self.pool.shape[0])
                && stores.is_sorted_by_key(|&(offset, _)| offset);
            let has_initial = self.has_initial_states.as_ref().is_some_and(|all| all[row] != 0);
            let source = has_initial.then_some(source as usize);
            (is_good && (len > 0 || has_initial)).then_some(LiveRow {
                tokens: start..start + len,
                source,
                stores,
            })
        };
        (0..self.state_indices.len()).filter_map(live).collect()
    }
}
