//! The decode benchmarks: the shapes and values of `peers/ssm_peers.py`, and the ops with no peer.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use ferromamba::cache::{CacheConfig, DequantizeStates, QuantizeStates, ReplayConfig, StateCache};
use ferromamba::harness::accuracy::Measured;
use ferromamba::harness::fp8::verify_exact;
use ferromamba::harness::ssd::{Case, Model, Operands, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::harness::{HostTensor, Random, timing};
use ferromamba::ssd::{Commit, Records, VerifiedRows};
use ferromamba::{DType, Stream, Tensor};

use super::ssd::OTHER_MODELS;
use super::{Measure, Timed, shape};

pub const WINDOW: usize = 16;
/// Tokens in a speculative step.
pub const DRAFTED: usize = 4;
pub const STATES: [(&str, DType); 5] = [
    ("fp32", DType::F32),
    ("bf16", DType::BF16),
    ("int8", DType::I8),
    ("fp8", DType::F8E4M3),
    ("fp16", DType::F16),
];

#[derive(Clone, Copy)]
pub struct Shape {
    pub model: Model,
    pub batch: usize,
    pub state: DType,
    pub activations: DType,
}

pub fn names(small: bool) -> Vec<String> {
    let (model, batches): (_, &[usize]) =
        if small { ("h2p64n128g1", &[2]) } else { ("h128p64n128g8", &[1, 16, 64, 256]) };
    let (largest, others) =
        (&batches[batches.len() - 1..], if small { &[][..] } else { &OTHER_MODELS });
    let ops = [
        ("decode", &STATES[..2], batches, others),
        ("replay_decode", &STATES[..4], batches, others),
        ("replay_verify", &STATES[..4], batches, &[]),
        ("state_quantize", &STATES[2..4], largest, &[]),
        ("state_dequantize", &STATES[2..4], largest, &[]),
        ("recover_commit", &STATES[..4], largest, &[]),
    ];
    let mut names = Vec::new();
    for (op, states, batches, others) in ops {
        for (state, _) in states {
            names.extend(batches.iter().map(|batch| format!("{op}/{model}/b{batch}/{state}")));
        }
        names.extend(others.iter().map(|model| format!("{op}/{model}/b64/fp32")));
    }
    names
}

pub fn state_type(name: &str) -> Result<DType> {
    let wrong = || format!("the state must be one of {:?}, not `{name}`", STATES.map(|own| own.0));
    Ok(STATES.iter().find(|own| own.0 == name).with_context(wrong)?.1)
}

pub fn parse(op: &str, text: &str) -> Result<Measure> {
    let [model, batch, state] = shape::parts(text, "MODEL/BATCH/STATE")?;
    let [batch] = shape::sizes(batch, "b{rows}")?;
    let (model, dtype) = (shape::model(model, [batch, DRAFTED])?, state_type(state)?);
    let is_coded = dtype.size_bytes() == 1;
    ensure!(is_coded || !op.starts_with("state_"), "the state must be int8 or fp8, not `{state}`");
    let measure: fn(&Stream, Shape) -> Result<Timed> = match op {
        "decode" => plain,
        "replay_decode" => |stream, shape| Ok(replay(stream, shape, 1)?.0),
        "replay_verify" => |stream, shape| Ok(replay(stream, shape, DRAFTED)?.0),
        "state_quantize" => |stream, shape| convert(stream, shape, true),
        "state_dequantize" => |stream, shape| convert(stream, shape, false),
        _ => commit,
    };
    Ok(Box::new(move |stream, activations| {
        measure(stream, Shape { model, batch, state: dtype, activations })
    }))
}

/// Sets of rows with slots of their own, in one cache. To keep the reference cheap, all rows have
/// the same state and tokens.
struct Sets {
    shape: Shape,
    /// One row for a whole window and a step more, from the stored state.
    reference: Case,
    cache: StateCache<'static>,
    slots: Vec<Vec<i32>>,
    operands: Vec<Operands>,
}

impl Shape {
    fn state_bytes(self) -> usize {
        self.model.state_bytes(self.state)
    }

    /// x and B in 16 bits, and δ in 32.
    fn entry_bytes(self) -> usize {
        let Model { heads, headdim, dstate, groups } = self.model;
        2 * (heads * headdim + groups * dstate) + 4 * heads
    }

    fn sets(self, stream: &Stream, tokens: usize, ring: Option<ReplayConfig>) -> Result<Sets> {
        let (Self { model, batch, state, activations }, count) =
            (self, timing::set_count(stream, self.batch * self.state_bytes()));
        let mut config =
            CacheConfig::new(1, count * batch, [model.heads, model.headdim, model.dstate])
                .dtype(state);
        config.replay = ring.map(|ring| ring.dtype(activations));
        let (row, mut cache) = (
            Case::random(model, &[WINDOW + tokens], 0, 0).cast(activations),
            StateCache::new(stream, &config)?,
        );
        let stored = Stored::round(&row.pool, state);
        let first = cache.allocate()?;
        stored.write_to(stream, cache.layer_mut(0)?)?;
        while let Ok(slot) = cache.allocate_on(stream) {
            cache.copy(stream, first, slot)?;
        }

        let slots =
            Random::new(0).permutation(count * batch).chunks(batch).map(<[i32]>::to_vec).collect();
        let reference = Case { pool: stored.values(), ..row };
        let mut sets = Sets { shape: self, reference, cache, slots, operands: Vec::new() };
        sets.operands = sets.upload(stream, count, 0..tokens)?;
        Ok(sets)
    }
}

impl Sets {
    /// Operands for the first `count` sets, with these of the reference's tokens in every row.
    fn upload(&self, stream: &Stream, count: usize, tokens: Range<usize>) -> Result<Vec<Operands>> {
        let (row, batch) = (self.reference.with_tokens(tokens), self.shape.batch);
        let [x, dt, b, c] = [&row.x, &row.dt, &row.b, &row.c].map(|tokens| tokens.repeat(batch));
        let mut step = Case { cu_seqlens: vec![0, x.shape[0] as i32], x, dt, b, c, ..row };
        let upload = |slots: &Vec<i32>| {
            step.state_indices.clone_from(slots);
            Ok(step.upload_operands(stream, Placement::default())?)
        };
        self.slots[..count].iter().map(upload).collect()
    }

    /// Holds the first set's last slot to the reference after `tokens`.
    fn verify_state(&self, stream: &Stream, tokens: usize) -> Result<Measured> {
        self.last_slot(stream)?.verify(&self.reference.state_after(0, tokens), self.cache.config())
    }

    fn last_slot(&self, stream: &Stream) -> Result<Stored> {
        let slot = self.slots[0][self.shape.batch - 1] as usize;
        Ok(Stored::download_slots(stream, self.cache.layer(0)?, slot..slot + 1)?)
    }

    /// Holds the first set's last row to the reference's tokens `done..done + tokens`.
    fn verify_outputs(&self, stream: &Stream, done: usize, tokens: usize) -> Result<Measured> {
        let pool = self.reference.state_after(0, done);
        let step = Case {
            cu_seqlens: vec![0, tokens as i32],
            pool,
            ..self.reference.with_tokens(done..done + tokens)
        };
        step.verify_outputs(
            &self.operands[0]
                .out(stream)?
                .rows((self.shape.batch - 1) * tokens..self.shape.batch * tokens),
        )
    }
}

fn plain(stream: &Stream, shape: Shape) -> Result<Timed> {
    let mut sets = shape.sets(stream, 1, None)?;
    let step = |sets: &mut Sets, set: usize| {
        sets.operands[set].decode(sets.cache.layer_mut(0)?)?.plan(stream)?.launch()
    };
    step(&mut sets, 0)?;
    sets.verify_outputs(stream, 0, 1)?;
    sets.verify_state(stream, 1)?;
    let bytes = shape.batch * (2 * shape.state_bytes() + shape.model.token_bytes());
    Timed::in_rotation(stream, sets.slots.len(), bytes, |set| step(&mut sets, set))
}

/// The mean step of a cycle with one flush, and the errors at that flush.
pub fn replay(stream: &Stream, shape: Shape, tokens: usize) -> Result<(Timed, [Measured; 2])> {
    let ring = ReplayConfig::new(shape.model.groups).window(WINDOW).max_tokens(tokens);
    let mut sets = shape.sets(stream, tokens, Some(ring))?;
    let (count, steps) = (sets.slots.len(), WINDOW / tokens);
    let step = |sets: &mut Sets, call: usize| {
        sets.operands[call % count]
            .replay(sets.cache.layer_mut(0)?)?
            .tokens(tokens)
            .accept_all(true)
            .plan(stream)?
            .launch()
    };
    for done in (0..=WINDOW).step_by(tokens) {
        sets.operands[0] = sets.upload(stream, 1, done..done + tokens)?.remove(0);
        (0..count).try_for_each(|set| step(&mut sets, set))?;
    }
    let errors = [sets.verify_outputs(stream, WINDOW, tokens)?, sets.verify_state(stream, WINDOW)?];

    let entries = (WINDOW + 3 * tokens) * shape.entry_bytes() / 2;
    let bytes = shape.batch
        * (shape.state_bytes() * (steps + 1) / steps
            + tokens * shape.model.token_bytes()
            + entries);
    Ok((Timed::in_rotation(stream, steps * count, bytes, |call| step(&mut sets, call))?, errors))
}

fn convert(stream: &Stream, shape: Shape, times_quantize: bool) -> Result<Timed> {
    let mut sets = shape.sets(stream, 1, None)?;
    let dense_shape = [&[shape.batch], &sets.reference.pool.shape[1..]].concat();
    let of_set = |slots: &Vec<i32>| {
        Ok((
            Tensor::from_slice(stream, &[shape.batch], slots)?,
            Tensor::zeros(stream, DType::F32, &dense_shape)?,
        ))
    };
    let mut tensors = sets.slots.iter().map(of_set).collect::<Result<Vec<_>>>()?;
    let count = tensors.len();
    let launch = |cache: &mut StateCache<'_>,
                  (slots, dense): &mut (Tensor, Tensor),
                  quantizes: bool| match quantizes {
        true => QuantizeStates::new(dense.view(), slots.view(), cache.layer_mut(0)?)
            .plan(stream)?
            .launch(),
        false => DequantizeStates::new(cache.layer(0)?, slots.view(), dense.view_mut())
            .plan(stream)?
            .launch(),
    };
    tensors.iter_mut().try_for_each(|set| launch(&mut sets.cache, set, false))?;
    let last =
        HostTensor::download(stream, tensors[0].1.view().narrow(0, shape.batch - 1..shape.batch)?)?;
    verify_exact("the dequantised state", &last, &sets.reference.pool)?;
    if times_quantize {
        let poison = HostTensor::poisoned(shape.state, &dense_shape[1..]);
        poison.write_to(
            stream,
            sets.cache.layer_mut(0)?.states().select(0, sets.slots[0][shape.batch - 1] as usize)?,
        )?;
        launch(&mut sets.cache, &mut tensors[0], true)?;
        verify_exact(
            "the codes",
            &sets.last_slot(stream)?.states,
            &Stored::round(&last, shape.state).states,
        )?;
    }
    let bytes = shape.batch * (shape.state_bytes() + 4 * shape.model.state_len());
    Timed::in_rotation(stream, count, bytes, |set| {
        launch(&mut sets.cache, &mut tensors[set], times_quantize)
    })
}

/// Records are committed once, so this times a verify and a commit, and takes away the verify.
fn commit(stream: &Stream, shape: Shape) -> Result<Timed> {
    let (Shape { model, batch, .. }, mut sets) = (shape, shape.sets(stream, DRAFTED, None)?);
    let of_set = |slots: &Vec<i32>| {
        let records = Records::new(
            stream,
            sets.cache.config(),
            batch,
            DRAFTED,
            model.groups,
            shape.activations,
        )?;
        Ok((records, Tensor::from_slice(stream, &[batch], slots)?))
    };
    let mut steps = sets.slots.iter().map(of_set).collect::<Result<Vec<_>>>()?;
    let a = sets.reference.a.upload(stream)?;
    let a = a.view().unflatten(0, &[1, model.heads])?;
    let counts = Tensor::from_slice(stream, &[batch], &vec![DRAFTED as i32; batch])?;
    let mut launch = |sets: &mut Sets, set: usize, commits: bool| {
        let (records, slots) = &mut steps[set];
        sets.operands[set]
            .verify(sets.cache.layer(0)?, records)?
            .tokens(DRAFTED)
            .plan(stream)?
            .launch()?;
        let commit = Commit::new(
            &mut sets.cache,
            records,
            a,
            VerifiedRows::new(slots.view()),
            counts.view(),
        );
        if commits { commit.plan(stream)?.launch() } else { Ok(()) }
    };
    launch(&mut sets, 0, true)?;
    sets.verify_outputs(stream, 0, DRAFTED)?;
    sets.verify_state(stream, DRAFTED)?;
    let (count, bytes) = (sets.slots.len(), 2 * batch * shape.state_bytes());
    let [both, verify] = [true, false].map(|commits| {
        Timed::in_rotation(stream, count, bytes, |set| launch(&mut sets, set, commits))
    });
    let both = both?;
    Ok(Timed { us: both.us - verify?.us, ..both })
}
