//! Calls of the convolution, their reference, and case files whose op is `conv_prefill` or `conv_update`.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::Deserialize;

use super::accuracy::{Bound, Comparison, Measured};
use super::case_file::CaseFile;
use super::fp8::verify_exact;
use super::ssd::running_totals;
use super::{HostTensor, Random};
use crate::cache::{CacheConfig, ConvConfig, LayerMut, StateCache};
use crate::conv::{ConvPrefill, ConvUpdate, Filter};
use crate::ssd::Batch;
use crate::{Stream, Tensor, View, ViewMut};

#[derive(Clone, Debug)]
pub struct ConvCase {
    pub x: HostTensor,
    pub weight: HostTensor,
    pub bias: Option<HostTensor>,
    pub silu: bool,
    pub cu_seqlens: Vec<i32>,
    pub state_indices: Vec<i32>,
    pub has_initial_states: Vec<u8>,
    /// `[slots, columns, channels]`.
    pub pool: HostTensor,
}

/// All of a case but its pool.
pub struct ConvOperands {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    silu: bool,
    pub cu_seqlens: Tensor,
    pub state_indices: Tensor,
    flags: Tensor,
    out: Tensor,
    margin: usize,
}

impl ConvCase {
    /// A call with the peers' benchmark values, in which every row continues from a random slot.
    pub fn random(config: &ConvConfig, lengths: &[usize], spare_slots: usize, seed: u64) -> Self {
        let (&ConvConfig { channels, width, dtype, .. }, mut random) = (config, Random::new(seed));
        let slots = lengths.len() + spare_slots;
        Self {
            x: random.normal(dtype, &[lengths.iter().sum(), channels], 0.0, 1.0),
            weight: random.normal(dtype, &[channels, width], 0.0, 0.5),
            bias: Some(random.normal(dtype, &[channels], 0.0, 0.5)),
            silu: true,
            cu_seqlens: running_totals(lengths.iter().copied()),
            state_indices: random.permutation(slots)[..lengths.len()].to_vec(),
            has_initial_states: vec![1; lengths.len()],
            pool: random.normal(dtype, &[slots, config.columns(), channels], 0.0, 1.0),
        }
    }

    fn width(&self) -> usize {
        self.weight.shape[1]
    }

    /// A cache of one layer like the pool, whose recurrent states are as small as can be.
    pub fn cache_config(&self) -> CacheConfig {
        let room = (self.pool.shape[1] + 1).saturating_sub(self.width());
        CacheConfig::new(1, self.pool.shape[0], [1; 3]).conv(
            ConvConfig::new(self.x.shape[1], self.width()).max_tokens(room).dtype(self.x.dtype),
        )
    }

    pub fn upload_pool(
        &self,
        stream: &Stream,
        config: &CacheConfig,
    ) -> crate::Result<StateCache<'static>> {
        let mut cache = StateCache::new(stream, config)?;
        if let Some(states) = cache.layer_mut(0)?.conv_states() {
            self.pool.write_to(stream, states)?;
        }
        Ok(cache)
    }

    /// Uploads the case, with `margin` poisoned columns before each row of x and of the outputs.
    pub fn upload(&self, stream: &Stream, margin: usize) -> crate::Result<ConvOperands> {
        let matrix =
            |part: &HostTensor| HostTensor::side_by_side(&[part], margin, 0).upload(stream);
        Ok(ConvOperands {
            x: matrix(&self.x)?,
            weight: self.weight.upload(stream)?,
            bias: self.bias.as_ref().map(|bias| bias.upload(stream)).transpose()?,
            silu: self.silu,
            cu_seqlens: HostTensor::vector(&self.cu_seqlens).upload(stream)?,
            state_indices: HostTensor::vector(&self.state_indices).upload(stream)?,
            flags: HostTensor::vector(&self.has_initial_states).upload(stream)?,
            out: matrix(&HostTensor::poisoned(self.x.dtype, &self.x.shape))?,
            margin,
        })
    }

    /// A good row's history, and then its inputs.
    pub fn inputs_of(&self, row: usize) -> HostTensor {
        let mut all = self.x.rows(self.cu_seqlens[row] as usize..self.cu_seqlens[row + 1] as usize);
        let mut history = self.pool.row(self.state_indices[row] as usize)
            [..2 * (self.width() - 1) * all.shape[1]]
            .to_vec();
        if self.has_initial_states[row] == 0 {
            history.fill(0);
        }
        all.shape[0] += self.width() - 1;
        all.bytes.splice(..0, history);
        all
    }

    /// The pool once each of `(row, tokens, slot)` has left its history there.
    pub fn pool_after(&self, stores: impl IntoIterator<Item = (usize, usize, i32)>) -> HostTensor {
        let mut pool = self.pool.clone();
        for (row, tokens, slot) in stores {
            let history = self.inputs_of(row).rows(tokens..tokens + self.width() - 1).bytes;
            pool.row_mut(slot as usize)[..history.len()].copy_from_slice(&history);
        }
        pool
    }

    /// `(row, its length, its slot)` for the rows that are neither padding nor idle.
    pub fn live_rows(&self) -> impl Iterator<Item = (usize, usize, i32)> {
        let rows = self.cu_seqlens.windows(2).zip(&self.state_indices).enumerate();
        rows.filter(|(_, (_, slot))| **slot >= 0)
            .map(|(row, (bounds, &slot))| (row, (bounds[1] - bounds[0]) as usize, slot))
            .filter(|&(row, len, _)| len > 0 || self.has_initial_states[row] != 0)
    }

    /// Holds every `stride`-th token of each row to the definition in f64, and any others to zero.
    pub fn verify_outputs(&self, out: &HostTensor, stride: usize) -> Result<Measured> {
        let (channels, width) = (self.x.shape[1], self.width());
        let (mut comparison, mut is_live) = (Comparison::default(), vec![false; self.x.shape[0]]);
        for (row, len, _) in self.live_rows() {
            let (inputs, start) = (self.inputs_of(row), self.cu_seqlens[row] as usize);
            is_live[start..start + len].fill(true);
            for t in (0..len).step_by(stride) {
                let value = |channel: usize| {
                    let term = |tap| {
                        f64::from(self.weight.get(channel * width + tap))
                            * f64::from(inputs.get((t + tap) * channels + channel))
                    };
                    let sum = (0..width).map(term).sum::<f64>()
                        + self.bias.as_ref().map_or(0.0, |bias| bias.get(channel).into());
                    (if self.silu { sum / (1.0 + (-sum).exp()) } else { sum }) as f32
                };
                let expected: Vec<_> =
                    (0..channels).into_par_iter().with_min_len(1024).map(value).collect();
                comparison.add(
                    &[("token", start + t)],
                    out.values((start + t) * channels..(start + t + 1) * channels).zip(expected),
                );
            }
        }
        for token in (0..is_live.len()).filter(|&token| !is_live[token]) {
            ensure!(
                out.row(token).iter().all(|&byte| byte == 0),
                "token {token} is padding, but its output is not zero"
            );
        }
        comparison.check("out", Bound::SSM, None)
    }
}

impl ConvOperands {
    fn parts(&mut self) -> crate::Result<(View<'_>, Filter<'_>, Batch<'_>, View<'_>, ViewMut<'_>)> {
        let columns = self.margin..self.x.view().shape()[1];
        let filter = Filter {
            weight: self.weight.view(),
            bias: self.bias.as_ref().map(Tensor::view),
            silu: self.silu,
        };
        let batch =
            Batch { cu_seqlens: self.cu_seqlens.view(), state_indices: self.state_indices.view() };
        Ok((
            self.x.view().narrow(1, columns.clone())?,
            filter,
            batch,
            self.flags.view(),
            self.out.view_mut().narrow(1, columns)?,
        ))
    }

    pub fn prefill<'a>(&'a mut self, layer: LayerMut<'a>) -> crate::Result<ConvPrefill<'a>> {
        let (x, filter, batch, flags, out) = self.parts()?;
        Ok(ConvPrefill::new(x, filter, batch, layer, out).has_initial_states(flags))
    }

    /// Rows have one token each, or with `max_tokens` their own lengths.
    pub fn update<'a>(
        &'a mut self,
        layer: LayerMut<'a>,
        max_tokens: Option<usize>,
    ) -> crate::Result<ConvUpdate<'a>> {
        let (x, filter, batch, _, out) = self.parts()?;
        let op = ConvUpdate::new(x, filter, batch.state_indices, layer, out);
        Ok(if let Some(tokens) = max_tokens {
            op.tokens(tokens).cu_seqlens(batch.cu_seqlens)
        } else {
            op
        })
    }

    /// Synchronises, and downloads the outputs. Fails if their margin was written.
    pub fn out(&self, stream: &Stream) -> Result<HostTensor> {
        let (all, columns) = (self.out.view(), self.out.view().shape()[1]);
        ensure!(
            HostTensor::download(stream, all.narrow(1, 0..self.margin)?)?
                .bytes
                .iter()
                .all(|&byte| byte == 0xff),
            "written outside out"
        );
        Ok(HostTensor::download(stream, all.narrow(1, self.margin..columns)?)?)
    }
}

/// A layer's conv states.
pub fn download_pool(stream: &Stream, cache: &StateCache<'_>, layer: usize) -> Result<HostTensor> {
    let states = cache.layer(layer)?.conv_states().context("the cache has no conv states")?;
    Ok(HostTensor::download(stream, states)?)
}

#[derive(Default, Deserialize)]
struct Params {
    activation: Option<String>,
}

pub fn check_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let (x, pool, weight) =
        (file.of_rank("x", 2)?, file.of_rank("conv_state_in", 3)?, file.of_rank("weight", 2)?);
    let (is_prefill, state_indices) =
        (file.text("op")? == "conv_prefill", file.indices("state_indices")?);
    let params: Params = file.json("params")?.unwrap_or_default();
    ensure!(pool.dtype == x.dtype, "`conv_state_in` must have the type of `x`");
    let case = ConvCase {
        bias: file.optional("bias")?,
        silu: params.activation.is_some_and(|name| name == "silu" || name == "swish"),
        cu_seqlens: if is_prefill {
            file.indices("cu_seqlens")?
        } else {
            (0..=state_indices.len() as i32).collect()
        },
        has_initial_states: file
            .flags("has_initial_state")?
            .unwrap_or(vec![u8::from(!is_prefill); state_indices.len()]),
        state_indices,
        x,
        weight,
        pool,
    };
    let (mut cache, mut operands) =
        (case.upload_pool(stream, &case.cache_config().null_slot(0))?, case.upload(stream, 0)?);
    let layer = cache.layer_mut(0)?;
    if is_prefill {
        operands.prefill(layer)?.plan(stream)?
    } else {
        operands.update(layer, None)?.plan(stream)?
    }
    .launch()?;

    let (out, expected, mut comparison) =
        (operands.out(stream)?, file.of_shape("out", &case.x.shape)?, Comparison::default());
    for (row, len, _) in case.live_rows().filter(|&(.., slot)| slot != 0) {
        for token in (case.cu_seqlens[row] as usize..).take(len) {
            let run = token * out.shape[1]..(token + 1) * out.shape[1];
            comparison.add(&[("token", token)], out.values(run.clone()).zip(expected.values(run)));
        }
    }
    verify_exact(
        "the conv state",
        &download_pool(stream, &cache, 0)?,
        &file.tensor("conv_state_out")?,
    )?;
    Ok(vec![comparison.check("out", Bound::SSM.against_peer(file.peer_error("out")?), None)?])
}
