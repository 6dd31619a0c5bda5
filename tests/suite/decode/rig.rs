//! A cache, and beside it what the f64 recurrence says that it holds. Every op is checked.
//!
//! The reference starts again from the stored state at each store, so errors do not add up.

use ferromamba::cache::{CacheConfig, Slot, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::ssd::{Accept, Commit, Materialize, Records, VerifiedRows};
use ferromamba::{DType, Stream, Tensor, Tier};

use super::vector;

/// A row's slot and length.
pub type Row = (i32, usize);

/// One slot of one layer.
#[derive(Clone)]
pub struct Shadow {
    /// The true state after each count of pending tokens, from 0 on.
    states: Vec<HostTensor>,
    live: usize,
    /// What the slot's base state must be, bit for bit.
    stored: Stored,
}

pub struct Rig {
    pub stream: Stream,
    pub cache: StateCache<'static>,
    pub records: Option<Records>,
    /// `[layers, heads]`.
    pub a: Tensor,
    pub tier: Option<Tier>,
    /// Applied to every call.
    pub edit: fn(&mut Case),
    /// By slot, and then by layer.
    pub shadows: Vec<Vec<Shadow>>,
    /// The last call's outputs in each layer.
    pub outputs: Vec<HostTensor>,
    /// Seeds the next call's tokens.
    pub seed: u64,
    model: Model,
    handles: Vec<Slot>,
}

macro_rules! launch {
    ($rig:ident, $op:expr) => {{
        let op = $op;
        let op = if let Some(tier) = $rig.tier { op.tier(tier) } else { op };
        op.plan(&$rig.stream).unwrap().launch().unwrap();
    }};
}

impl Rig {
    /// A cache whose slots all hold random states.
    pub fn new(stream: Stream, model: Model, config: &CacheConfig, tier: Option<Tier>) -> Self {
        let mut cache = StateCache::new(&stream, config).unwrap();
        let handles = std::iter::from_fn(|| cache.allocate().ok()).collect();
        let mut shadows = vec![Vec::new(); config.slots];
        let layers: Vec<_> = (0..config.layers)
            .map(|layer| Case::random(model, &[], config.slots, layer as u64))
            .collect();
        for (layer, case) in layers.iter().enumerate() {
            let stored = Stored::round(&case.pool, config.dtype);
            stored.write_to(&stream, cache.layer_mut(layer).unwrap()).unwrap();
            (0..config.slots).for_each(|slot| shadows[slot].push(Shadow::of(stored.slot(slot))));
        }
        let a: Vec<f32> = layers.iter().flat_map(|case| case.a.to_f32()).collect();
        let a = Tensor::from_slice(&stream, &[config.layers, model.heads], &a).unwrap();
        Self {
            stream,
            cache,
            records: None,
            a,
            tier,
            edit: |_| {},
            shadows,
            outputs: Vec::new(),
            seed: 100,
            model,
            handles,
        }
    }

    pub fn with_records(self, rows: usize, max_tokens: usize) -> Self {
        let records = Records::new(
            &self.stream,
            self.cache.config(),
            rows,
            max_tokens,
            self.model.groups,
            DType::BF16,
        );
        Self { records: Some(records.unwrap()), ..self }
    }

    /// The handle of a slot. The cache must have no null slot.
    pub fn handle(&self, slot: i32) -> Slot {
        self.handles[slot as usize]
    }

    /// Frees a slot and takes it again.
    pub fn reuse(&mut self, slot: i32) {
        self.cache.free(self.handle(slot)).unwrap();
        self.handles[slot as usize] = self.cache.allocate().unwrap();
        self.expect_zeros(slot);
    }

    fn layers(&self) -> std::ops::Range<usize> {
        0..self.cache.config().layers
    }

    fn is_real(&self, slot: i32) -> bool {
        slot >= 0 && Some(slot as usize) != self.cache.config().null_slot
    }

    /// New tokens for some rows, whose pool is the true states.
    pub fn case(&mut self, layer: usize, rows: &[Row]) -> Case {
        self.seed += 1;
        let mut case = Case::random(
            self.model,
            &rows.iter().map(|row| row.1).collect::<Vec<_>>(),
            0,
            self.seed,
        );
        let states: Vec<_> =
            self.shadows.iter().flat_map(|slot| &slot[layer].states[0].bytes).copied().collect();
        case.pool = HostTensor {
            dtype: DType::F32,
            shape: [&[self.shadows.len()], &case.pool.shape[1..]].concat(),
            bytes: states,
        };
        case.a =
            HostTensor::download(&self.stream, self.a.view().select(0, layer).unwrap()).unwrap();
        (case.state_indices, case.null_slot) =
            (rows.iter().map(|row| row.0).collect(), self.cache.config().null_slot);
        (self.edit)(&mut case);
        case
    }

    /// Checks that a slot now stores `expected`, rounded, and starts its reference again.
    #[track_caller]
    fn expect_store(&mut self, layer: usize, slot: i32, expected: &HostTensor) {
        let slot = slot as usize;
        let stored =
            Stored::download_slots(&self.stream, self.cache.layer(layer).unwrap(), slot..slot + 1)
                .unwrap();
        stored
            .verify(expected, self.cache.config())
            .unwrap_or_else(|error| panic!("slot {slot} of layer {layer}: {error}"));
        self.shadows[slot][layer] = Shadow::of(stored);
    }

    /// Takes the cache's base states as the expected bits, and keeps the true states.
    pub fn adopt_base_states(&mut self) {
        for layer in self.layers() {
            let stored = Stored::download(&self.stream, self.cache.layer(layer).unwrap()).unwrap();
            for (slot, shadows) in self.shadows.iter_mut().enumerate() {
                shadows[layer].stored = stored.slot(slot);
            }
        }
    }

    /// Checks that no base state has changed, apart from the stores that were expected.
    #[track_caller]
    pub fn assert_in_step(&self) {
        for layer in self.layers() {
            let stored = Stored::download(&self.stream, self.cache.layer(layer).unwrap()).unwrap();
            for (slot, shadows) in self.shadows.iter().enumerate() {
                assert!(
                    stored.slot(slot) == shadows[layer].stored,
                    "slot {slot} of layer {layer} changed"
                );
            }
        }
    }

    pub fn prefill(&mut self, rows: &[Row], continues: bool) {
        // A continued slot is folded and rounded first, so the reference does the same, on a copy.
        if continues && self.cache.config().replay.is_some() {
            let handles: Vec<_> = rows.iter().map(|row| self.handle(row.0)).collect();
            let (file, tier) = (
                self.cache.export(&self.stream, &handles).unwrap(),
                self.tier.replace(Tier::General),
            );
            self.materialize(&rows.iter().map(|row| [row.0; 2]).collect::<Vec<_>>(), None);
            // Prefill rounds to nearest, which a stochastic materialize does not.
            if self.cache.config().stochastic_rounding.is_none() {
                self.cache.import(&self.stream, &handles, &file).unwrap();
            }
            self.tier = tier;
        }
        for layer in self.layers() {
            let case = Case {
                has_initial_states: Some(vec![continues.into(); rows.len()]),
                ..self.case(layer, rows)
            };
            let mut operands = case.upload_operands(&self.stream, Placement::default()).unwrap();
            // The tuned kernel declines a call with no tokens.
            let tier = self.tier;
            self.tier = tier.filter(|_| case.tokens() > 0);
            launch!(self, operands.prefill(self.cache.layer_mut(layer).unwrap()).unwrap());
            self.tier = tier;
            case.verify_outputs(&operands.out(&self.stream).unwrap()).unwrap();
            for (row, &(slot, len)) in rows.iter().enumerate() {
                self.expect_store(layer, slot, &case.state_after(row, len));
            }
        }
        self.assert_in_step();
    }

    /// A step in the form that the rig is made for. Only the plain one leaves nothing pending.
    pub fn step(&mut self, rows: &[Row], accept_all: bool) {
        let max_tokens = rows.iter().map(|row| row.1).max().unwrap_or(1).max(1);
        let window = self.cache.config().replay.as_ref().map(|ring| ring.window);
        self.outputs.clear();
        for layer in self.layers() {
            let mut case = self.case(layer, rows);
            let mut operands = case.upload_operands(&self.stream, Placement::default()).unwrap();
            operands.is_ragged = rows.iter().any(|row| row.1 != max_tokens);
            let op = match (&mut self.records, window) {
                (Some(records), _) => operands.verify(self.cache.layer(layer).unwrap(), records),
                (_, Some(_)) => operands
                    .replay(self.cache.layer_mut(layer).unwrap())
                    .map(|op| op.accept_all(accept_all)),
                _ => operands.decode(self.cache.layer_mut(layer).unwrap()),
            };
            launch!(self, op.unwrap().tokens(max_tokens));
            self.outputs.push(operands.out(&self.stream).unwrap());
            case.verify_outputs(&self.outputs[layer]).unwrap();

            let ran: Vec<_> = rows
                .iter()
                .copied()
                .enumerate()
                .filter(|&(_, (slot, len))| self.is_real(slot) && len > 0)
                .collect();
            for (row, (slot, len)) in ran {
                if self.records.is_none() && window.is_none() {
                    self.expect_store(layer, slot, &case.state_after(row, len));
                    continue;
                }
                let shadow = &self.shadows[slot as usize][layer];
                if window.is_some_and(|window| shadow.live + len > window) {
                    self.expect_store(layer, slot, &shadow.states[0].clone());
                    case.pool
                        .row_mut(slot as usize)
                        .copy_from_slice(&self.shadows[slot as usize][layer].states[0].bytes);
                }
                let shadow = &mut self.shadows[slot as usize][layer];
                shadow.states = (0..=len).map(|count| case.state_after(row, count)).collect();
                if accept_all {
                    shadow.accept(len as i32);
                }
            }
        }
        self.assert_in_step();
    }

    /// Expects the first layer of a slot to have a lone row's first `count` tokens pending.
    pub fn expect_pending(&mut self, slot: usize, case: &Case, count: usize) {
        self.shadows[slot][0].states =
            (0..=count).map(|count| case.state_after(0, count)).collect();
    }

    /// Rows are `[slot, count]`.
    pub fn accept(&mut self, rows: &[[i32; 2]]) {
        let [slots, counts] = self.columns(rows);
        Accept::new(&mut self.cache, slots.view(), counts.view())
            .plan(&self.stream)
            .unwrap()
            .launch()
            .unwrap();
        for &[slot, count] in rows.iter().filter(|row| row[0] >= 0) {
            self.shadows[slot as usize].iter_mut().for_each(|shadow| shadow.accept(count));
        }
        self.assert_in_step();
    }

    /// Rows are `[source, destination]`.
    pub fn materialize(&mut self, rows: &[[i32; 2]], accepted: Option<&[i32]>) {
        let ([sources, destinations], counts) =
            (self.columns(rows), accepted.map(|counts| vector(&self.stream, counts)));
        let op = Materialize::new(&mut self.cache, self.a.view(), sources.view())
            .destination_indices(destinations.view());
        launch!(self, if let Some(counts) = &counts { op.accepted(counts.view()) } else { op });
        let moves = rows.iter().enumerate().filter(|(_, row)| row.iter().all(|&slot| slot >= 0));
        self.expect_folds(
            &moves
                .map(|(row, &[from, to])| [from, to, accepted.map_or(0, |all| all[row])])
                .collect::<Vec<_>>(),
        );
    }

    /// Rows are `[slot, count]`, as the last step had them.
    pub fn commit(&mut self, rows: &[[i32; 2]]) {
        let ([slots, counts], records) = (self.columns(rows), self.records.as_ref().unwrap());
        launch!(
            self,
            Commit::new(
                &mut self.cache,
                records,
                self.a.view(),
                VerifiedRows::new(slots.view()),
                counts.view()
            )
        );
        self.expect_folds(
            &rows
                .iter()
                .filter(|row| row[0] >= 0)
                .map(|&[slot, count]| [slot, slot, count])
                .collect::<Vec<_>>(),
        );
    }

    /// Checks that each `[source, destination, count]` has been stored, and nothing else.
    pub fn expect_folds(&mut self, moves: &[[i32; 3]]) {
        let before = self.shadows.clone();
        for &[source, destination, count] in moves {
            for (layer, mut shadow) in before[source as usize].iter().cloned().enumerate() {
                shadow.accept(count);
                self.expect_store(layer, destination, &shadow.states[0]);
                let is_copy = self.shadows[destination as usize][layer].stored == shadow.stored;
                assert!(
                    shadow.live > 0 || is_copy,
                    "with nothing to fold, the bits must be copied"
                );
            }
        }
        self.assert_in_step();
    }

    pub fn copy(&mut self, from: i32, to: i32) {
        self.cache.copy(&self.stream, self.handle(from), self.handle(to)).unwrap();
        self.shadows[to as usize] = self.shadows[from as usize].clone();
        self.assert_in_step();
    }

    pub fn reset(&mut self, slot: i32) {
        self.cache.reset(&self.stream, self.handle(slot)).unwrap();
        self.expect_zeros(slot);
    }

    fn expect_zeros(&mut self, slot: i32) {
        for shadow in &mut self.shadows[slot as usize] {
            let mut zeros = shadow.stored.clone();
            zeros.scales.iter_mut().chain([&mut zeros.states]).for_each(|part| part.bytes.fill(0));
            *shadow = Shadow::of(zeros);
        }
        self.assert_in_step();
    }

    /// All that some slots hold.
    pub fn export(&self, slots: &[i32]) -> Vec<u8> {
        self.cache
            .export(&self.stream, &slots.iter().map(|&slot| self.handle(slot)).collect::<Vec<_>>())
            .unwrap()
    }

    fn columns(&self, rows: &[[i32; 2]]) -> [Tensor; 2] {
        [0, 1].map(|column| {
            vector(&self.stream, &rows.iter().map(|row| row[column]).collect::<Vec<_>>())
        })
    }
}

impl Shadow {
    fn of(stored: Stored) -> Self {
        Self { states: vec![stored.values()], live: 0, stored }
    }

    fn accept(&mut self, count: i32) {
        let count = count.clamp(0, self.states.len() as i32 - 1) as usize;
        (self.states, self.live) = (vec![self.states[count].clone()], self.live + count);
    }
}

/// A file's tensors.
pub fn tensors_of(file: &[u8]) -> std::collections::BTreeMap<String, Vec<u8>> {
    let tensors = safetensors::SafeTensors::deserialize(file).unwrap();
    tensors.iter().map(|(name, tensor)| (name.to_owned(), tensor.data().to_vec())).collect()
}
