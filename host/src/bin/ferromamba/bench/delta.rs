//! The delta rule's benchmarks. Every head is 128 x 128, and each copy of the tensors is a layer of one cache.

use anyhow::{Result, ensure};
use ferromamba::cache::{CacheConfig, Recurrence, ReplayConfig, StateCache};
use ferromamba::delta::Prefill;
use ferromamba::harness::accuracy::{Bound, Comparison};
use ferromamba::harness::delta::{Case, Operands};
use ferromamba::harness::ssd::{Model, running_totals};
use ferromamba::harness::states::Stored;
use ferromamba::harness::{HostTensor, Random, timing};
use ferromamba::ssd::{Batch, Commit, Records, VerifiedRows};
use ferromamba::{DType, Stream, Tensor};

use super::decode::{DRAFTED, STATES, WINDOW, state_type};
use super::{Measure, Timed, shape, ssd};

const DIM: usize = 128;
/// Kimi Linear's heads. It is the one model whose gate has no lower bound.
const UNBOUNDED_HEADS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Plain,
    SlotForEachToken,
    Replay,
    Verify,
    VerifyAndCommit,
}

/// Each step's name, form and tokens.
const STEPS: [(&str, Form, usize); 6] = [
    ("decode", Form::Plain, 1),
    ("verify", Form::SlotForEachToken, DRAFTED),
    ("replay_decode", Form::Replay, 1),
    ("replay_verify", Form::Replay, DRAFTED),
    ("recover_verify", Form::Verify, DRAFTED),
    ("recover", Form::VerifyAndCommit, DRAFTED),
];

pub fn names(small: bool) -> Vec<String> {
    let (rules, prompts, batches): ([(_, &[_], _); 2], &[_], &[_]) = match small {
        true => ([("gdn", &["k1v2"], "k1v2"), ("kda", &["h1"], "h1")], &["1x8"], &[1]),
        false => (
            [("gdn", &["k16v32", "k16v48", "k2v8"], "k16v32"), ("kda", &["h64", "h12"], "h12")],
            &["1x2048", "1x8192", "1x32768", "8x2048", "ragged64"],
            &[1, 16, 64, 256],
        ),
    };
    let mut names =
        Vec::from_iter((!small).then(|| format!("kda_prefill/h{UNBOUNDED_HEADS}/1x2048")));
    for (rule, models, stepped) in rules {
        for model in models {
            names.extend(prompts.iter().map(|batch| format!("{rule}_prefill/{model}/{batch}")));
        }
        for (op, form, _) in STEPS {
            for (state, _) in
                &STATES[..if small { 1 } else { 2 + usize::from(form == Form::Replay) }]
            {
                names.extend(
                    batches.iter().map(|rows| format!("{rule}_{op}/{stepped}/b{rows}/{state}")),
                );
            }
        }
    }
    names
}

pub fn parse(op: &str, text: &str) -> Result<Measure> {
    let (rule, op) = op.split_once('_').expect("the name is one of `names`");
    let layer = |text, [rows, tokens]: [usize; 2]| {
        let (recurrence, [groups, heads]) = match rule {
            "gdn" => (Recurrence::Gdn, shape::sizes(text, "k{key_heads}v{heads}")?),
            _ => (Recurrence::Kda, shape::sizes(text, "h{heads}").map(|[heads]| [heads; 2])?),
        };
        ensure!(heads.is_multiple_of(groups), "{groups} key heads do not divide {heads} heads");
        shape::limit(&[rows, heads, DIM, DIM.max(3 * tokens)])?;
        Ok(move |dtype| Layer { recurrence, model: Model::new(heads, DIM, DIM, groups), dtype })
    };
    let Some((_, form, tokens)) = STEPS.into_iter().find(|step| step.0 == op) else {
        let [model, rows] = shape::parts(text, "MODEL/BATCH")?;
        let batch = ssd::Batch::parse(rows)?;
        let (layer, lengths) = (layer(model, batch.extents())?, batch.lengths());
        return Ok(Box::new(move |stream, dtype| layer(dtype).time_prefill(stream, &lengths)));
    };
    let [model, batch, state] = shape::parts(text, "MODEL/BATCH/STATE")?;
    let ([batch], state) = (shape::sizes(batch, "b{rows}")?, state_type(state)?);
    let layer = layer(model, [batch, tokens])?;
    Ok(Box::new(move |stream, dtype| layer(dtype).time_step(stream, form, [batch, tokens], state)))
}

#[derive(Clone, Copy)]
struct Layer {
    recurrence: Recurrence,
    model: Model,
    dtype: DType,
}

/// Copies of a call's tensors. Every slot starts with the same state.
struct Sets<'c> {
    case: &'c Case,
    state: HostTensor,
    cache: StateCache<'static>,
    operands: Vec<Operands<'c>>,
}

impl Layer {
    /// q, k and v have been through SiLU, as a layer's conv leaves them, so keys are correlated.
    fn case(self, tokens: usize) -> Case {
        let mut case = Case::random(self.recurrence, self.model, tokens, 0);
        for all in [&mut case.q, &mut case.k, &mut case.v] {
            *all = HostTensor::from_fn(all.dtype, &all.shape, |i| {
                all.get(i) / (1.0 + (-all.get(i)).exp())
            });
        }
        if self.recurrence == Recurrence::Kda && self.model.heads != UNBOUNDED_HEADS {
            case.a_log =
                Random::new(1).uniform(DType::F32, &case.a_log.shape, |u| (0.5 + 1.5 * u).ln());
            case.lower_bound = Some(-5.0);
        }
        case.cast(self.dtype)
    }

    fn decays(self) -> usize {
        self.model.heads * self.recurrence.decays(DIM as u32) as usize
    }

    /// q, k, v, the gate and β in, and the output out, at 16 bits.
    fn token_bytes(self) -> usize {
        self.model.token_bytes() + 2 * self.decays()
    }

    /// The least that an entry could take: its correction and its key in 16 bits, and its decays in 32.
    fn entry_bytes(self) -> usize {
        2 * DIM * (self.model.heads + self.model.groups) + 4 * self.decays()
    }

    fn timed(self, timed: Timed, tokens: usize) -> Timed {
        // The rule's three products, in bf16.
        Timed { fp8_flops: 2 * 6 * tokens * self.model.state_len(), ..timed }
    }

    fn time_prefill(self, stream: &Stream, lengths: &[usize]) -> Result<Timed> {
        let (case, rows) = (self.case(lengths.iter().sum()), lengths.len());
        let bytes =
            case.tokens() * self.token_bytes() + 2 * rows * self.model.state_bytes(DType::F32);
        let mut sets = Sets::new(stream, &case, case.cache_config(rows), bytes)?;
        let cu_seqlens =
            HostTensor::vector(&running_totals(lengths.iter().copied())).upload(stream)?;
        let slots = HostTensor::vector(&Vec::from_iter(0..rows as i32)).upload(stream)?;
        let flags = HostTensor::vector(&vec![1u8; rows]).upload(stream)?;
        let mut workspace =
            Tensor::zeros(stream, DType::U8, &[Prefill::workspace_bytes(stream.device())])?;
        let mut launch = |sets: &mut Sets<'_>, set: usize| {
            let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: slots.view() };
            let op = sets.operands[set].prefill(batch, sets.cache.layer_mut(set)?)?;
            op.has_initial_states(flags.view())
                .workspace(workspace.view_mut())
                .plan(stream)?
                .launch()
        };
        launch(&mut sets, 0)?;
        sets.verify_last_row(stream, lengths[rows - 1])?;
        let timed =
            Timed::in_rotation(stream, sets.operands.len(), bytes, |set| launch(&mut sets, set))?;
        Ok(self.timed(timed, case.tokens()))
    }

    /// For replay this is the mean step of a cycle with one flush. One commit covers all the layers.
    fn time_step(
        self,
        stream: &Stream,
        form: Form,
        [batch, tokens]: [usize; 2],
        state: DType,
    ) -> Result<Timed> {
        let (case, groups) = (self.case(batch * tokens), self.model.groups);
        let (each, steps) = match form {
            Form::SlotForEachToken => (tokens, 1),
            Form::Replay => (1, WINDOW / tokens),
            _ => (1, 1),
        };
        let (state_bytes, entry_bytes) = (self.model.state_bytes(state), self.entry_bytes());
        let row_bytes = match form {
            Form::Plain | Form::SlotForEachToken => (1 + each) * state_bytes,
            Form::Replay => {
                state_bytes * (steps + 1) / steps + (WINDOW + 3 * tokens) * entry_bytes / 2
            }
            Form::Verify => state_bytes + tokens * entry_bytes,
            Form::VerifyAndCommit => 3 * state_bytes + 2 * tokens * entry_bytes,
        };
        let (bytes, mut config) =
            (batch * (row_bytes + tokens * self.token_bytes()), case.cache_config(batch * each));
        config.replay = (form == Form::Replay)
            .then(|| ReplayConfig::new(groups).window(WINDOW).max_tokens(tokens).dtype(self.dtype));
        let mut sets = Sets::new(stream, &case, config.dtype(state), bytes)?;
        let layers = sets.operands.len();
        let mut records =
            Records::new(stream, sets.cache.config(), batch, tokens, groups, self.dtype)?;
        let table =
            Tensor::from_slice(stream, &[batch, each], &Random::new(0).permutation(batch * each))?;
        let (slots, counts) = (
            table.view().select(1, 0)?,
            HostTensor::vector(&vec![tokens as i32; batch]).upload(stream)?,
        );

        let mut launch = |Sets { cache, operands, .. }: &mut Sets<'_>, call: usize| {
            let (layer, operands) = (call % layers, &mut operands[call % layers]);
            let op = match form {
                Form::Plain => operands.decode(slots, cache.layer_mut(layer)?)?,
                Form::SlotForEachToken => operands
                    .decode(slots, cache.layer_mut(layer)?)?
                    .token_slots(table.view(), counts.view()),
                Form::Replay => operands.replay(slots, cache.layer_mut(layer)?)?.accept_all(true),
                _ => operands.verify(slots, cache.layer(layer)?, &mut records)?,
            };
            op.tokens(tokens).plan(stream)?.launch()?;
            if form == Form::VerifyAndCommit && layer == layers - 1 {
                Commit::delta(cache, &records, VerifiedRows::new(slots), counts.view())
                    .plan(stream)?
                    .launch()?;
            }
            Ok(())
        };
        (0..layers).try_for_each(|call| launch(&mut sets, call))?;
        sets.verify_last_row(stream, tokens)?;
        let timed =
            Timed::in_rotation(stream, steps * layers, bytes, |call| launch(&mut sets, call))?;
        Ok(self.timed(timed, case.tokens()))
    }
}

impl<'c> Sets<'c> {
    fn new(stream: &Stream, case: &'c Case, mut config: CacheConfig, bytes: usize) -> Result<Self> {
        config.layers = timing::set_count(stream, bytes);
        let values =
            Random::new(0).normal(DType::F32, &[&[1][..], &config.state_shape].concat(), 0.0, 0.1);
        let (stored, mut cache) =
            (Stored::round(&values, config.dtype), StateCache::new(stream, &config)?);
        (0..config.layers)
            .try_for_each(|layer| stored.write_to(stream, cache.layer_mut(layer)?))?;
        (1..config.slots).try_for_each(|slot| cache.copy(stream, 0usize, slot))?;
        let operands = (0..config.layers).map(|_| case.upload(stream)).collect::<Result<_, _>>()?;
        Ok(Self { case, state: stored.values(), cache, operands })
    }

    /// Holds the last head of the first set's last row, which has run once, to the reference.
    fn verify_last_row(&self, stream: &Stream, len: usize) -> Result<()> {
        let (tokens, head) =
            (self.case.tokens() - len..self.case.tokens(), self.case.model().heads - 1);
        let expected = self
            .case
            .with_tokens(tokens.clone())
            .with_head(head)
            .reference(0..len, &self.state.column(head))
            .0;
        let out = self.operands[0].out(stream)?.rows(tokens).column(head);
        Comparison::by_head("token", &out, &expected).check("out", Bound::DELTA, None).map(drop)
    }
}
