//! Case files whose op is `decode`, `replay_decode`, `replay_ring` or `recover_align`.

use anyhow::{Context, Result, ensure};
use ferromamba_kernels::abi::Cursor;
use serde::Deserialize;

use super::file::{compare_outputs, read_call};
use super::{Case, Model, Placement, running_totals};
use crate::cache::Part;
use crate::cache::{ReplayConfig, StateCache};
use crate::harness::HostTensor;
use crate::harness::accuracy::{Bound, Comparison, Measured};
use crate::harness::case_file::CaseFile;
use crate::harness::fp8::verify_exact;
use crate::harness::states::Stored;
use crate::ssd::{Accept, Align, Blocks, VerifiedRows};
use crate::{DType, Stream, Tensor, ViewMut};

/// Every step's tokens as one call, whose rows are those of a single step of `tokens` each.
fn read_steps(file: &CaseFile, leading_axes: usize, tokens: usize) -> Result<Case> {
    let state_indices = file.indices("state_indices")?;
    let case = read_call(file, leading_axes, file.of_rank("state_in", 4)?)?;
    Ok(Case {
        cu_seqlens: running_totals(state_indices.iter().map(|_| tokens)),
        has_initial_states: Some(vec![1; state_indices.len()]),
        null_slot: Some(0),
        state_indices,
        ..case
    })
}

fn expected_out(file: &CaseFile, all: &Case) -> Result<HostTensor> {
    Ok(HostTensor { shape: all.x.shape.clone(), ..file.of_shape("out", &file.tensor("x")?.shape)? })
}

pub fn check_decode_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let case = read_steps(file, 1, 1)?;
    let mut call = case.upload(stream, Placement::default())?;
    call.operands.decode(call.cache.layer_mut(0)?)?.plan(stream)?.launch()?;
    let outcome = call.outcome(stream)?;
    case.verify_untouched(&outcome)?;
    let mut out = Comparison::default();
    compare_outputs(&mut out, &case, &outcome.out, &expected_out(file, &case)?, 0);
    let state =
        Comparison::by_head("slot", &outcome.pool, &file.of_shape("state_out", &case.pool.shape)?);
    Ok(vec![
        out.check("out", Bound::SSM.against_peer(file.peer_error("out")?), None)?,
        state.check("state", Bound::SSM.against_peer(file.peer_error("state")?), None)?,
    ])
}

#[derive(Deserialize)]
struct ReplayParams {
    window: usize,
    tokens_per_step: Option<usize>,
}

/// A file's steps, on their way through a cache with rings.
struct Replay<'a> {
    stream: &'a Stream,
    all: Case,
    expected: HostTensor,
    tokens: usize,
    cache: StateCache<'static>,
    out: Comparison,
}

impl<'a> Replay<'a> {
    fn new(stream: &'a Stream, file: &CaseFile, leading_axes: usize) -> Result<Self> {
        let ReplayParams { window, tokens_per_step } =
            file.json("params")?.context("the metadata has no `params`")?;
        let (tokens, x) = (tokens_per_step.unwrap_or(1), file.of_rank("x", leading_axes + 2)?);
        let all = read_steps(file, leading_axes, tokens)?;
        let rows = [all.state_indices.len(), tokens];
        ensure!(
            x.shape[1..leading_axes] == rows[..leading_axes - 1],
            "`x` must have steps of {rows:?}, not {:?}",
            x.shape
        );
        let ring =
            ReplayConfig::new(all.model().groups).window(window).max_tokens(tokens).dtype(x.dtype);
        let mut cache = StateCache::new(stream, &all.cache_config().replay(ring))?;
        file.pool("in", &all.pool.shape)?.write_to(stream, cache.layer_mut(0)?)?;
        Ok(Self {
            stream,
            expected: expected_out(file, &all)?,
            all,
            tokens,
            cache,
            out: Comparison::default(),
        })
    }

    fn steps(&self) -> usize {
        self.all.tokens() / (self.tokens * self.all.state_indices.len()).max(1)
    }

    fn step(&mut self, step: usize, accept_all: bool) -> Result<()> {
        let len = self.tokens * self.all.state_indices.len();
        let case = self.all.with_tokens(step * len..(step + 1) * len);
        let mut operands = case.upload_operands(self.stream, Placement::default())?;
        let op = operands.replay(self.cache.layer_mut(0)?)?.tokens(self.tokens);
        op.accept_all(accept_all).plan(self.stream)?.launch()?;
        compare_outputs(
            &mut self.out,
            &case,
            &operands.out(self.stream)?,
            &self.expected,
            step * len,
        );
        Ok(())
    }

    fn part(&self, part: Part) -> Result<HostTensor> {
        Ok(HostTensor::download(self.stream, self.cache.layer(0)?.part(part).context("a ring")?)?)
    }

    fn verdict(&self, file: &CaseFile) -> Result<Measured> {
        self.out.check("out", Bound::SSM.against_peer(file.peer_error("out")?), None)
    }
}

/// The linear protocol flushes at other times, so only its outputs can be compared.
pub fn check_replay_decode_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let mut replay = Replay::new(stream, file, 2)?;
    if let Some(positions) = file.optional("write_pos")? {
        let first_step = 0..replay.all.state_indices.len().min(positions.len());
        ensure!(
            positions.values(first_step).all(|position| position == 0.0),
            "`write_pos` must start at 0"
        );
    }
    (0..replay.steps()).try_for_each(|step| replay.step(step, true))?;
    Ok(vec![replay.verdict(file)?])
}

pub fn check_replay_ring_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let mut replay = Replay::new(stream, file, 3)?;
    let (steps, slots, batch) =
        (replay.steps(), replay.all.pool.shape[0], replay.all.state_indices.len());
    let (starts, live) = (
        file.of_shape("ring_start", &[steps, slots])?,
        file.of_shape("prev_num_accepted", &[steps, slots])?,
    );
    let (counts, rows) = (
        file.of_shape("num_accepted", &[steps, batch])?.upload(stream)?,
        replay.part(Part::RingSteps)?.shape[2],
    );
    let cursors = |step: usize| {
        let bits = |slot: usize| {
            let [start, live] = [&starts, &live].map(|all| all.get(step * slots + slot) as u32);
            Cursor { start, live, pending: 0 }.to_bits() as f32
        };
        HostTensor::from_fn(DType::I32, &[slots], bits)
    };
    let is_inside =
        |all: &HostTensor| all.to_f32().iter().all(|count| (0.0..rows as f32).contains(count));
    ensure!(is_inside(&starts) && is_inside(&live), "the cursors are outside the ring");
    if steps > 0 {
        cursors(0).write_to(stream, ViewMut::new(cursor_bits(&replay.cache)?))?;
    }
    let indices = Tensor::from_slice(stream, &[batch], &replay.all.state_indices)?;
    for step in 0..steps {
        verify_exact(
            &format!("the cursors before step {step}"),
            &HostTensor::download(stream, cursor_bits(&replay.cache)?)?,
            &cursors(step),
        )?;
        replay.step(step, false)?;
        Accept::new(&mut replay.cache, indices.view(), counts.view().select(0, step)?)
            .plan(stream)?
            .launch()?;
    }

    for (name, part) in [("x_cache_out", Part::RingX), ("B_cache_out", Part::RingB)] {
        verify_exact(name, &replay.part(part)?, &file.tensor(name)?)?;
    }
    let Model { heads, .. } = replay.all.model();
    let ring_steps = Comparison::by_head(
        "slot",
        &replay.part(Part::RingSteps)?,
        &file.of_shape("dt_cache_out", &[slots, heads, rows])?,
    );
    let (stored, expected) = (
        Stored::download(stream, replay.cache.layer(0)?)?,
        file.pool("out", &replay.all.pool.shape)?,
    );
    Ok(vec![
        replay.verdict(file)?,
        file.check_states(&stored, &expected, Bound::SSM)?,
        ring_steps.check("dt_cache", Bound::SSM, None)?,
    ])
}

#[derive(Deserialize)]
struct AlignParams {
    block_size: usize,
    block_table_width: usize,
    num_spec_decodes: usize,
}

pub fn check_align_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let params: AlignParams = file.json("params")?.context("the metadata has no `params`")?;
    let upload = |name| Ok::<_, anyhow::Error>(file.of_rank(name, 1)?.upload(stream)?);
    let (mapping, computed, sampled, requests) = (
        upload("idx_mapping")?,
        upload("num_computed")?,
        upload("num_sampled")?,
        upload("request_indices")?,
    );
    // The post-process reads neither the slots nor the table, only their sizes.
    let table =
        Tensor::zeros(stream, DType::I32, &[mapping.view().shape()[0], params.block_table_width])?;
    let slots = Tensor::zeros(stream, DType::I32, &[params.num_spec_decodes])?;
    let blocks =
        Blocks { table: table.view(), computed: computed.view(), block_size: params.block_size };
    let dense = VerifiedRows::new(slots.view()).aligned(blocks);
    for (form, rows) in [("dense", dense), ("indexed", dense.request_indices(requests.view()))] {
        let (mut columns, mut accepted) = (upload("state_idx_in")?, upload("num_accepted_in")?);
        Align::new(rows, sampled.view(), mapping.view(), columns.view_mut(), accepted.view_mut())
            .plan(stream)?
            .launch()?;
        for (name, result) in [
            (format!("state_idx_out_{form}"), columns),
            (format!("num_accepted_out_{form}"), accepted),
        ] {
            verify_exact(
                &name,
                &HostTensor::download(stream, result.view())?,
                &file.tensor(&name)?,
            )?;
        }
    }
    Ok(vec![Measured { tensor: "columns", error: 0.0 }])
}

/// Each slot's cursor, as the bits of an i32.
fn cursor_bits<'a>(cache: &'a StateCache<'_>) -> Result<crate::View<'a>> {
    let headers = cache.layer(0)?.part(Part::Header).context("a header")?;
    let (slots, stride) = (headers.shape()[0], 2 * headers.strides()[0]);
    Ok(headers.bytes_as(crate::runtime::tensor::Layout::strided(DType::I32, &[slots], &[stride])?))
}
