//! A case's tensors on a device.

use super::{Case, Model, running_totals};
use crate::cache::{CacheConfig, StateCache};
use crate::harness::HostTensor;
use crate::ssd::{Batch, Inputs, Prefill, Snapshots};
use crate::{DType, Result, Stream, Tensor, Tier, View};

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

pub struct OnDevice {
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
    pub cache: StateCache<'static>,
}

impl Case {
    /// Uploads the case. The outputs start as NaN.
    pub fn upload(&self, stream: &Stream, placement: Placement) -> Result<OnDevice> {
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
        Ok(OnDevice {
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
            cache: self.upload_pool(stream, placement)?,
        })
    }

    fn upload_pool(&self, stream: &Stream, placement: Placement) -> Result<StateCache<'static>> {
        let (model, dtype): (Model, DType) = (self.model(), self.pool.dtype);
        let mut config =
            CacheConfig::new(1, self.pool.shape[0], [model.heads, model.headdim, model.dstate])
                .dtype(dtype)
                .slot_stride_bytes((model.state_len() + placement.slot_gap) * dtype.size_bytes());
        config.null_slot = self.null_slot;
        let mut cache = StateCache::new(stream, &config)?;
        self.pool.write_to(stream, cache.layer_mut(0)?.states())?;
        Ok(cache)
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

impl OnDevice {
    /// The call.
    pub fn op(&mut self) -> Result<Prefill<'_>> {
        let Model { heads, headdim, dstate, groups } = self.model;
        let (margin, inner) = (self.placement.margin, heads * headdim);
        let inputs = Inputs {
            x: columns(&self.xbc, margin, &[heads, headdim])?,
            dt: columns(&self.dt, margin, &[heads])?,
            a: self.a.view(),
            b: columns(&self.xbc, margin + inner, &[groups, dstate])?,
            c: columns(&self.xbc, margin + inner + groups * dstate, &[groups, dstate])?,
        };
        let batch = Batch {
            cu_seqlens: first_column(&self.cu_seqlens)?,
            state_indices: first_column(&self.state_indices)?,
        };
        let out = self
            .out
            .view_mut()
            .narrow(1, margin..margin + inner)?
            .unflatten(1, &[heads, headdim])?;
        let mut op = Prefill::new(inputs, batch, self.cache.layer_mut(0)?, out)
            .dt_softplus(self.dt_softplus)
            .dt_limit(self.dt_limit[0], self.dt_limit[1]);
        if let Some(d) = &self.d {
            op = op.d(d.view());
        }
        if let Some(z) = &self.z {
            op = op.z(columns(z, margin, &[heads, headdim])?);
        }
        if let Some(bias) = &self.dt_bias {
            op = op.dt_bias(bias.view());
        }
        if let Some(flags) = &self.has_initial_states {
            op = op.has_initial_states(flags.view());
        }
        if let Some(indices) = &self.destination_indices {
            op = op.destination_indices(first_column(indices)?);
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

    /// Synchronises, and downloads the results. Panics if the outputs' margin was written.
    pub fn outcome(&self, stream: &Stream) -> Result<Outcome> {
        let Model { heads, headdim, .. } = self.model;
        let margin =
            HostTensor::download(stream, self.out.view().narrow(1, 0..self.placement.margin)?)?;
        assert!(margin.bytes.iter().all(|&byte| byte == 0xff), "written between the rows of out");
        Ok(Outcome {
            out: HostTensor::download(
                stream,
                columns(&self.out, self.placement.margin, &[heads, headdim])?,
            )?,
            pool: HostTensor::download(stream, self.cache.layer(0)?.states())?,
        })
    }
}
