//! The delta rule's case files.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Case;
use crate::cache::{CacheConfig, Recurrence, ReplayConfig, StateCache};
use crate::harness::HostTensor;
use crate::harness::accuracy::{Bound, Comparison, Measured};
use crate::harness::case_file::CaseFile;
use crate::harness::states::Stored;
use crate::ssd::{Accept, Batch, Blocks, Commit, Records, VerifiedRows};
use crate::{Stream, Tensor};

#[derive(Deserialize)]
struct Params {
    rule: String,
    lower_bound: Option<f32>,
    beta_scale: Option<f32>,
    window: Option<usize>,
    max_tokens: Option<usize>,
    block_size: Option<usize>,
}

/// What all of these files have. Their tokens' leading axes are folded together.
struct Opened<'a> {
    stream: &'a Stream,
    file: &'a CaseFile,
    params: Params,
    case: Case,
    leading: Vec<usize>,
    expected: HostTensor,
}

impl<'a> Opened<'a> {
    fn new(stream: &'a Stream, file: &'a CaseFile) -> Result<Self> {
        let params: Params = file.json("params")?.context("the metadata has no `params`")?;
        let (v, k) = (file.tensor("v")?, file.tensor("k")?);
        let (leading, by_head) = v.shape.split_last_chunk::<2>().context("`v` has too few axes")?;
        let by_group = k.shape.last_chunk::<2>().context("`k` has too few axes")?;
        let (recurrence, gates) = match params.rule.as_str() {
            "gdn" => (Recurrence::Gdn, vec![by_head[0]]),
            "kda" => (Recurrence::Kda, vec![by_head[0], by_group[1]]),
            other => bail!("the rule must be gdn or kda, not {other}"),
        };
        let folded = |name, inner: &[usize]| {
            let shape = [&[leading.iter().product()], inner].concat();
            file.of_shape(name, &[leading, inner].concat())
                .map(|tensor| HostTensor { shape, ..tensor })
        };
        let case = Case {
            q: folded("q", by_group)?,
            k: folded("k", by_group)?,
            v: folded("v", by_head)?,
            gate: folded("gate", &gates)?,
            beta: folded("beta", &by_head[..1])?,
            a_log: file.tensor("A_log")?,
            dt_bias: file.tensor("dt_bias")?,
            recurrence,
            lower_bound: params.lower_bound,
            beta_scale: params.beta_scale.unwrap_or(1.0),
            scale: None,
            tier: None,
        };
        ensure!(
            case.q.dtype == v.dtype && k.dtype == v.dtype,
            "`q` and `k` must have the type of `v`"
        );
        Ok(Self {
            stream,
            file,
            params,
            case,
            leading: leading.into(),
            expected: folded("out", by_head)?,
        })
    }

    fn upload(&self, name: &str) -> Result<Tensor> {
        Ok(self.file.tensor(name)?.upload(self.stream)?)
    }

    /// The pool's shape, if it has as many slots as the tensor `name`.
    fn pool_shape(&self, name: &str) -> Result<Vec<usize>> {
        let slots = self.file.of_rank(name, 4)?.shape[0];
        Ok([&[slots][..], &self.case.cache_config(slots).state_shape].concat())
    }

    /// A cache that holds the file's pool.
    fn cache(
        &self,
        configure: impl FnOnce(CacheConfig) -> CacheConfig,
    ) -> Result<StateCache<'static>> {
        let pool = self.file.pool("in", &self.pool_shape("state_in")?)?;
        let config = self.case.cache_config(pool.states.shape[0]).dtype(pool.states.dtype);
        let mut cache = StateCache::new(self.stream, &configure(config))?;
        pool.write_to(self.stream, cache.layer_mut(0)?)?;
        Ok(cache)
    }

    fn check_out(&self, out: &HostTensor) -> Result<Measured> {
        let bound = Bound::DELTA.against_peer(self.file.peer_error("out")?);
        Comparison::by_head("token", out, &self.expected).check("out", bound, None)
    }

    /// Checks the outputs and the pool, in which a slot that the file leaves alone must keep its bits.
    fn verdict(&self, out: &HostTensor, cache: &StateCache<'_>) -> Result<Vec<Measured>> {
        let (pool, shape) =
            (Stored::download(self.stream, cache.layer(0)?)?, self.pool_shape("state_in")?);
        let (before, after) = (self.file.pool("in", &shape)?, self.file.pool("out", &shape)?);
        for slot in (0..shape[0]).filter(|&slot| before.slot(slot) == after.slot(slot)) {
            ensure!(pool.slot(slot) == before.slot(slot), "slot {slot} changed");
        }
        Ok(vec![self.check_out(out)?, self.file.check_states(&pool, &after, Bound::DELTA)?])
    }
}

pub fn check_prefill_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let opened = Opened::new(stream, file)?;
    let (mut operands, cu_seqlens) = (opened.case.upload(stream)?, opened.upload("cu_seqlens")?);
    let mut run = |cache: &mut StateCache<'_>, slots: &[i32], flags: Option<Vec<u8>>| {
        let flags = HostTensor::vector(&flags.unwrap_or(vec![0; slots.len()])).upload(stream)?;
        let slots = HostTensor::vector(slots).upload(stream)?;
        let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: slots.view() };
        operands
            .prefill(batch, cache.layer_mut(0)?)?
            .has_initial_states(flags.view())
            .plan(stream)?
            .launch()?;
        operands.out(stream)
    };
    if file.optional("final_states")?.is_none() {
        let mut cache = opened.cache(|config| config)?;
        let out =
            run(&mut cache, &file.indices("state_indices")?, file.flags("has_initial_state")?)?;
        return opened.verdict(&out, &cache);
    }
    let states = file.of_shape("final_states", &opened.pool_shape("final_states")?)?;
    let mut cache = StateCache::new(stream, &opened.case.cache_config(states.shape[0]))?;
    let out = run(&mut cache, &Vec::from_iter(0..states.shape[0] as i32), None)?;
    let (pool, expected) =
        (Stored::download(stream, cache.layer(0)?)?, Stored { states, scales: None });
    Ok(vec![opened.check_out(&out)?, file.check_states(&pool, &expected, Bound::DELTA)?])
}

pub fn check_decode_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let opened = Opened::new(stream, file)?;
    let (mut operands, mut cache) =
        (opened.case.upload(stream)?, opened.cache(|config| config.null_slot(0))?);
    let slots = opened.upload("state_indices")?;
    operands.decode(slots.view(), cache.layer_mut(0)?)?.plan(stream)?.launch()?;
    opened.verdict(&operands.out(stream)?, &cache)
}

pub fn check_verify_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let opened = Opened::new(stream, file)?;
    let (mut operands, mut cache) =
        (opened.case.upload(stream)?, opened.cache(|config| config.null_slot(0))?);
    let (cu_seqlens, accepted) =
        (opened.upload("cu_seqlens")?, opened.upload("prev_num_accepted")?);
    let slots = file.of_rank("state_indices", 2)?.upload(stream)?;
    let op = operands
        .decode(slots.view().select(1, 0)?, cache.layer_mut(0)?)?
        .tokens(slots.view().shape()[1]);
    op.cu_seqlens(cu_seqlens.view())
        .token_slots(slots.view(), accepted.view())
        .plan(stream)?
        .launch()?;
    opened.verdict(&operands.out(stream)?, &cache)
}

/// A file of single tokens is of the linear protocol, which flushes at other times: only its outputs can be
/// compared.
pub fn check_replay_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let opened @ Opened { case, params, leading, .. } = &Opened::new(stream, file)?;
    let (steps, batch, tokens, counts) = match leading[..] {
        [steps, batch] => (steps, batch, 1, None),
        [steps, batch, tokens] => {
            (steps, batch, tokens, Some(file.of_shape("num_accepted", &[steps, batch])?))
        }
        _ => bail!("`v` must have 4 or 5 axes"),
    };
    ensure!(case.tokens() > 0, "the file has no tokens");
    let window = params.window.context("`params` has no `window`")?;
    let ring = ReplayConfig::new(case.model().groups)
        .window(window)
        .max_tokens(tokens)
        .dtype(case.v.dtype);
    let (mut cache, slots) =
        (opened.cache(|config| config.null_slot(0).replay(ring))?, opened.upload("state_indices")?);
    let (counts, mut out) =
        (counts.map(|counts| counts.upload(stream)).transpose()?, opened.expected.clone());
    for step in 0..steps {
        let own = step * batch * tokens..(step + 1) * batch * tokens;
        let case = case.with_tokens(own.clone());
        let mut operands = case.upload(stream)?;
        let op = operands.replay(slots.view(), cache.layer_mut(0)?)?.tokens(tokens);
        op.accept_all(counts.is_none()).plan(stream)?.launch()?;
        out.set_rows(own.start, &operands.out(stream)?.cast(out.dtype));
        if let Some(counts) = &counts {
            Accept::new(&mut cache, slots.view(), counts.view().select(0, step)?)
                .plan(stream)?
                .launch()?;
        }
    }
    if counts.is_some() { opened.verdict(&out, &cache) } else { Ok(vec![opened.check_out(&out)?]) }
}

pub fn check_recover_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let opened @ Opened { case, params, .. } = &Opened::new(stream, file)?;
    let (mut operands, mut cache) =
        (case.upload(stream)?, opened.cache(|config| config.null_slot(0))?);
    let (cu_seqlens, counts) = (opened.upload("cu_seqlens")?, opened.upload("num_accepted")?);
    let slots = file.of_rank("state_indices", 1)?.upload(stream)?;
    let (batch, tokens) =
        (slots.view().shape()[0], params.max_tokens.context("`params` has no `max_tokens`")?);
    let mut records =
        Records::new(stream, cache.config(), batch, tokens, case.model().groups, case.v.dtype)?;
    let op = operands.verify(slots.view(), cache.layer(0)?, &mut records)?;
    op.tokens(tokens).cu_seqlens(cu_seqlens.view()).plan(stream)?.launch()?;

    let (mut rows, table, computed);
    rows = VerifiedRows::new(slots.view());
    if let Some(block_size) = params.block_size {
        (table, computed) = (opened.upload("block_table")?, opened.upload("num_computed")?);
        rows = rows.aligned(Blocks { table: table.view(), computed: computed.view(), block_size });
    }
    Commit::delta(&mut cache, &records, rows, counts.view()).plan(stream)?.launch()?;
    opened.verdict(&operands.out(stream)?, &cache)
}
