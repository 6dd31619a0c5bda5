//! A case's tensors on a device.

use std::ops::Range;

use super::Case;
use crate::cache::{Layer, LayerMut};
use crate::delta::{Decode, Inputs, Prefill};
use crate::harness::HostTensor;
use crate::ssd::{Batch, Records};
use crate::{Result, Stream, Tensor, View, ViewMut};

/// q, k and v are column slices of one matrix, as a layer's convolution leaves them.
pub struct Operands<'c> {
    /// Those that the next op takes: at first, all.
    pub tokens: Range<usize>,
    case: &'c Case,
    qkv: Tensor,
    /// `gate`, `beta`, `a_log` and `dt_bias`.
    others: [Tensor; 4],
    out: Tensor,
}

impl Case {
    /// Uploads the case. The outputs start as NaN.
    pub fn upload(&self, stream: &Stream) -> Result<Operands<'_>> {
        let [gate, beta, a_log, dt_bias] = [&self.gate, &self.beta, &self.a_log, &self.dt_bias]
            .map(|tensor| tensor.upload(stream));
        Ok(Operands {
            tokens: 0..self.tokens(),
            case: self,
            qkv: HostTensor::side_by_side(&[&self.q, &self.k, &self.v], 0, 0).upload(stream)?,
            others: [gate?, beta?, a_log?, dt_bias?],
            out: HostTensor::poisoned(self.v.dtype, &self.v.shape).upload(stream)?,
        })
    }
}

/// `$new` makes an op from the inputs and the outputs, and this adds the case's options.
macro_rules! call {
    ($operands:ident, |$inputs:ident, $out:ident| $new:expr) => {{
        let ($inputs, $out) = ($operands.inputs()?, ViewMut::new($operands.own(&$operands.out)?));
        let Case { lower_bound, beta_scale, scale, tier, .. } = *$operands.case;
        let op = $new.lower_bound(lower_bound).beta_scale(beta_scale);
        let op = tier.into_iter().fold(op, |op, tier| op.tier(tier));
        Ok(scale.into_iter().fold(op, |op, scale| op.scale(scale)))
    }};
}

impl Operands<'_> {
    pub fn inputs(&self) -> Result<Inputs<'_>> {
        let mut end = 0;
        let [q, k, v] = [&self.case.q, &self.case.k, &self.case.v].map(|part| {
            let start = end;
            end += part.shape[1] * part.shape[2];
            self.own(&self.qkv)?.narrow(1, start..end)?.unflatten(1, &part.shape[1..])
        });
        let [gate, beta, a_log, dt_bias] = &self.others;
        let (gate, beta) = (self.own(gate)?, self.own(beta)?);
        Ok(Inputs { q: q?, k: k?, v: v?, gate, beta, a_log: a_log.view(), dt_bias: dt_bias.view() })
    }

    fn own<'a>(&self, all: &'a Tensor) -> Result<View<'a>> {
        all.view().narrow(0, self.tokens.clone())
    }

    pub fn prefill<'a>(&'a mut self, batch: Batch<'a>, layer: LayerMut<'a>) -> Result<Prefill<'a>> {
        call!(self, |inputs, out| Prefill::new(inputs, batch, layer, out))
    }

    pub fn decode<'a>(&'a mut self, slots: View<'a>, layer: LayerMut<'a>) -> Result<Decode<'a>> {
        call!(self, |inputs, out| Decode::new(inputs, slots, layer, out))
    }

    pub fn replay<'a>(&'a mut self, slots: View<'a>, layer: LayerMut<'a>) -> Result<Decode<'a>> {
        call!(self, |inputs, out| Decode::replay(inputs, slots, layer, out))
    }

    pub fn verify<'a>(
        &'a mut self,
        slots: View<'a>,
        layer: Layer<'a>,
        records: &'a mut Records,
    ) -> Result<Decode<'a>> {
        call!(self, |inputs, out| Decode::verify(inputs, slots, layer, records, out))
    }

    /// Synchronises, and downloads the outputs.
    pub fn out(&self, stream: &Stream) -> Result<HostTensor> {
        HostTensor::download(stream, self.out.view())
    }
}
