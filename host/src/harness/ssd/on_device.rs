//! A case's tensors on a device.

use std::ops::Range;

use super::{Case, Model, running_totals};
use crate::cache::{Layer, LayerMut, StateCache};
use crate::harness::HostTensor;
use crate::ssd::{Batch, Decode, Inputs, Prefill, Records, Snapshots};
use crate::{Result, Stream, Tensor, Tier, View, ViewMut};

/// Where the tensors lie. By default x, B and C are column slices of one aligned matrix.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// Poisoned columns before each row of x, B and C, of dt, of z and of out.
    pub margin: usize,
    /// Elements between one slot and the next.
    pub slot_gap: usize,
    /// Indices are i64, and a column of a wider table.
    pub wide_indices: bool,
}

/// What a call leaves behind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub out: HostTensor,
    pub pool: HostTensor,
}

/// A case with a cache of its own.
pub struct OnDevice {
    pub operands: Operands,
    pub cache: StateCache<'static>,
}

/// All of a case but its pool.
pub struct Operands {
    /// The tokens that a call takes: all of them, at first.
    pub tokens: Range<usize>,
    /// Decode is given `cu_seqlens`.
    pub is_ragged: bool,
    model: Model,
    placement: Placement,
    dt_softplus: bool,
    dt_limit: [f32; 2],
    xbc: Tensor,
    dt: Tensor,
    a: Tensor,
    d: Option<Tensor>,
    z: Option<Tensor>,
    dt_bias: Option<Tensor>,
    /// `[batch + 1, 1 or 2]`, as are the other indices.
    pub cu_seqlens: Tensor,
    pub state_indices: Tensor,
    destination_indices: Option<Tensor>,
    has_initial_states: Option<Tensor>,
    snapshots: Option<[Tensor; 3]>,
    out: Tensor,
}

impl Case {
    /// Uploads the case. The outputs start as NaN.
    pub fn upload(&self, stream: &Stream, placement: Placement) -> Result<OnDevice> {
        let slot_len = self.model().state_len() + placement.slot_gap;
        let mut cache = StateCache::new(
            stream,
            &self.cache_config().slot_stride_bytes(slot_len * self.pool.dtype.size_bytes()),
        )?;
        self.pool.write_to(stream, cache.layer_mut(0)?.states())?;
        Ok(OnDevice { operands: self.upload_operands(stream, placement)?, cache })
    }

    pub fn upload_operands(&self, stream: &Stream, placement: Placement) -> Result<Operands> {
        let model = self.model();
        let matrix = |parts: &[&HostTensor]| {
            HostTensor::side_by_side(parts, placement.margin, 0).upload(stream)
        };
        let indices = |values: &[i32]| match placement.wide_indices {
            true => {
                let wide: Vec<i64> = values.iter().map(|&value| value.into()).collect();
                HostTensor::side_by_side(&[&HostTensor::vector(&wide)], 0, 1).upload(stream)
            }
            false => Tensor::from_slice(stream, &[values.len(), 1], values),
        };
        let optional =
            |tensor: &Option<HostTensor>| tensor.as_ref().map(|t| t.upload(stream)).transpose();
        let snapshots = |rows: &Vec<Vec<(i32, i32)>>| {
            let (offsets, slots): (Vec<_>, Vec<_>) = rows.iter().flatten().copied().unzip();
            Ok([
                indices(&running_totals(rows.iter().map(Vec::len)))?,
                indices(&offsets)?,
                indices(&slots)?,
            ])
        };
        Ok(Operands {
            tokens: 0..self.tokens(),
            is_ragged: false,
            model,
            placement,
            dt_softplus: self.dt_softplus,
            dt_limit: self.dt_limit,
            xbc: matrix(&[&self.x, &self.b, &self.c])?,
            dt: matrix(&[&self.dt])?,
            a: self.a.upload(stream)?,
            d: optional(&self.d)?,
            z: self.z.as_ref().map(|z| matrix(&[z])).transpose()?,
            dt_bias: optional(&self.dt_bias)?,
            cu_seqlens: indices(&self.cu_seqlens)?,
            state_indices: indices(&self.state_indices)?,
            destination_indices: self.destination_indices.as_deref().map(indices).transpose()?,
            has_initial_states: optional(
                &self.has_initial_states.as_deref().map(HostTensor::vector),
            )?,
            snapshots: self.snapshots.as_ref().map(snapshots).transpose()?,
            out: matrix(&[&HostTensor::poisoned(self.x.dtype, &self.x.shape)])?,
        })
    }

    /// Uploads the case, runs it once and downloads the results.
    pub fn run(
        &self,
        stream: &Stream,
        placement: Placement,
        tier: Option<Tier>,
    ) -> Result<Outcome> {
        let mut on_device = self.upload(stream, placement)?;
        let op = on_device.op()?;
        match tier {
            Some(tier) => op.tier(tier).plan(stream)?.launch()?,
            None => op.plan(stream)?.launch()?,
        }
        on_device.outcome(stream)
    }
}

fn columns<'a>(matrix: &'a Tensor, start: usize, extents: &[usize]) -> Result<View<'a>> {
    matrix.view().narrow(1, start..start + extents.iter().product::<usize>())?.unflatten(1, extents)
}

fn first_column(table: &Tensor) -> Result<View<'_>> {
    table.view().select(1, 0)
}

/// Describes a call on some operands. `$new` makes the op from the inputs and the outputs, and this
/// adds the options that prefill and decode share.
macro_rules! call {
    ($operands:ident, |$inputs:ident, $out:ident| $new:expr) => {{
        let Model { heads, headdim, dstate, groups } = $operands.model;
        let (margin, inner) = ($operands.placement.margin, heads * headdim);
        let part = |matrix, start, extents: &[usize]| {
            columns(matrix, margin + start, extents)?.narrow(0, $operands.tokens.clone())
        };
        let $inputs = Inputs {
            x: part(&$operands.xbc, 0, &[heads, headdim])?,
            dt: part(&$operands.dt, 0, &[heads])?,
            a: $operands.a.view(),
            b: part(&$operands.xbc, inner, &[groups, dstate])?,
            c: part(&$operands.xbc, inner + groups * dstate, &[groups, dstate])?,
        };
        let $out = ViewMut::new(part(&$operands.out, 0, &[heads, headdim])?);
        let mut op = $new
            .dt_softplus($operands.dt_softplus)
            .dt_limit($operands.dt_limit[0], $operands.dt_limit[1]);
        if let Some(d) = &$operands.d {
            op = op.d(d.view());
        }
        if let Some(z) = &$operands.z {
            op = op.z(part(z, 0, &[heads, headdim])?);
        }
        if let Some(bias) = &$operands.dt_bias {
            op = op.dt_bias(bias.view());
        }
        if let Some(indices) = &$operands.destination_indices {
            op = op.destination_indices(first_column(indices)?);
        }
        op
    }};
}

impl Operands {
    pub fn prefill<'a>(&'a mut self, layer: LayerMut<'a>) -> Result<Prefill<'a>> {
        let batch = Batch {
            cu_seqlens: first_column(&self.cu_seqlens)?,
            state_indices: first_column(&self.state_indices)?,
        };
        let mut op = call!(self, |inputs, out| Prefill::new(inputs, batch, layer, out));
        if let Some(flags) = &self.has_initial_states {
            op = op.has_initial_states(flags.view());
        }
        if let Some(tables) = &self.snapshots {
            let [cu_snapshots, offsets, slots] = tables.each_ref().map(first_column);
            op = op.snapshots(Snapshots {
                cu_snapshots: cu_snapshots?,
                offsets: offsets?,
                slots: slots?,
            });
        }
        Ok(op)
    }

    fn step<'a>(
        &'a mut self,
        new: impl FnOnce(Inputs<'a>, View<'a>, ViewMut<'a>) -> Decode<'a>,
    ) -> Result<Decode<'a>> {
        let op = call!(self, |inputs, out| new(inputs, first_column(&self.state_indices)?, out));
        Ok(if self.is_ragged { op.cu_seqlens(first_column(&self.cu_seqlens)?) } else { op })
    }

    pub fn decode<'a>(&'a mut self, layer: LayerMut<'a>) -> Result<Decode<'a>> {
        self.step(|inputs, slots, out| Decode::new(inputs, slots, layer, out))
    }

    pub fn replay<'a>(&'a mut self, layer: LayerMut<'a>) -> Result<Decode<'a>> {
        self.step(|inputs, slots, out| Decode::replay(inputs, slots, layer, out))
    }

    pub fn verify<'a>(
        &'a mut self,
        layer: Layer<'a>,
        records: &'a mut Records,
    ) -> Result<Decode<'a>> {
        self.step(|inputs, slots, out| Decode::verify(inputs, slots, layer, records, out))
    }

    /// Synchronises, and downloads the outputs. Panics if their margin was written.
    pub fn out(&self, stream: &Stream) -> Result<HostTensor> {
        let (Model { heads, headdim, .. }, margin) = (self.model, self.placement.margin);
        let before = HostTensor::download(stream, self.out.view().narrow(1, 0..margin)?)?;
        assert!(before.bytes.iter().all(|&byte| byte == 0xff), "written between the rows of out");
        HostTensor::download(stream, columns(&self.out, margin, &[heads, headdim])?)
    }
}

impl OnDevice {
    /// The prefill.
    pub fn op(&mut self) -> Result<Prefill<'_>> {
        self.operands.prefill(self.cache.layer_mut(0)?)
    }

    /// Synchronises, and downloads the results.
    pub fn outcome(&self, stream: &Stream) -> Result<Outcome> {
        Ok(Outcome {
            out: self.operands.out(stream)?,
            pool: HostTensor::download(stream, self.cache.layer(0)?.states())?,
        })
    }
}
