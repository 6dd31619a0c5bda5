//! Stored states of every type, on the host: rounding them, reading them back, and their bounds.

use anyhow::Result;

use super::HostTensor;
use super::accuracy::{Bound, Comparison, Measured};
use crate::cache::{CacheConfig, Layer, LayerMut};
use crate::{DType, Stream};

/// Every type that a state can have.
pub const STATE_TYPES: [DType; 5] = [DType::F32, DType::BF16, DType::F16, DType::I8, DType::F8E4M3];

/// States as a cache stores them: `[.., dstate]`, with a scale for each row if they are codes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub states: HostTensor,
    pub scales: Option<HostTensor>,
}

impl Stored {
    /// Rounds to nearest, by the definition. Rows of 8 bits must be finite.
    pub fn round(values: &HostTensor, dtype: DType) -> Self {
        let largest: f32 = match dtype {
            DType::I8 => 127.0,
            DType::F8E4M3 => 448.0,
            _ => return Self { states: values.cast(dtype), scales: None },
        };
        let (&dstate, rows) = values.shape.split_last().expect("a state has an axis");
        let factors = HostTensor::from_fn(DType::F32, rows, |row| {
            match values
                .values(row * dstate..(row + 1) * dstate)
                .fold(0.0, |amax, value| value.abs().max(amax))
            {
                0.0 => 1.0,
                amax if dtype == DType::I8 => (largest / amax).min(2f32.powi(126)),
                amax => largest / amax.max(largest * 2f32.powi(-117)),
            }
        });
        let code = |i: usize| {
            let scaled = (values.get(i) * factors.get(i / dstate)).clamp(-largest, largest);
            if dtype == DType::I8 { scaled.round_ties_even() } else { scaled }
        };
        let scales = HostTensor::from_fn(DType::F32, rows, |row| factors.get(row).recip());
        Self { states: HostTensor::from_fn(dtype, &values.shape, code), scales: Some(scales) }
    }

    /// The values, in f32.
    pub fn values(&self) -> HostTensor {
        let dstate = self.states.shape[self.states.shape.len() - 1];
        let scale = |i: usize| self.scales.as_ref().map_or(1.0, |scales| scales.get(i / dstate));
        HostTensor::from_fn(DType::F32, &self.states.shape, |i| self.states.get(i) * scale(i))
    }

    /// One slot, as a pool of one.
    pub fn slot(&self, slot: usize) -> Self {
        Self {
            states: self.states.rows(slot..slot + 1),
            scales: self.scales.as_ref().map(|all| all.rows(slot..slot + 1)),
        }
    }

    /// Reads some of a layer's slots.
    pub fn download_slots(
        stream: &Stream,
        layer: Layer<'_>,
        slots: std::ops::Range<usize>,
    ) -> crate::Result<Self> {
        let download =
            |all: crate::View<'_>| HostTensor::download(stream, all.narrow(0, slots.clone())?);
        Ok(Self {
            states: download(layer.states())?,
            scales: layer.scales().map(download).transpose()?,
        })
    }

    pub fn download(stream: &Stream, layer: Layer<'_>) -> crate::Result<Self> {
        Self::download_slots(stream, layer, 0..layer.config().slots)
    }

    /// Overwrites a layer's first slots.
    pub fn write_to(&self, stream: &Stream, mut layer: LayerMut<'_>) -> crate::Result<()> {
        let slots = 0..self.states.shape[0];
        self.states.write_to(stream, layer.reborrow().states().narrow(0, slots.clone())?)?;
        match (&self.scales, layer.scales()) {
            (Some(scales), Some(view)) => scales.write_to(stream, view.narrow(0, slots)?),
            _ => Ok(()),
        }
    }

    /// Holds one stored state, `[1, heads, headdim, dstate]`, to its unrounded reference. `cache` says
    /// how it may have been rounded.
    pub fn verify(&self, expected: &HostTensor, cache: &CacheConfig) -> Result<Measured> {
        let by_head = |values: &HostTensor| Comparison::by_head("slot", values, expected);
        let (factor, rounded) = match cache.stochastic_rounding {
            Some(_) => (1.13, with_stochastic_error(expected, cache.dtype)),
            None => (1.1, Self::round(expected, cache.dtype).values()),
        };
        let bound = if cache.recurrence.is_delta() { Bound::DELTA } else { Bound::SSM };
        by_head(&self.values()).check("state", bound, Some((factor, &by_head(&rounded))))
    }
}

/// Each value plus the RMS error that exact stochastic rounding has for it. For values spread evenly
/// that is √2 times the error of rounding to nearest, but close to the grid it is many times more.
fn with_stochastic_error(values: &HostTensor, dtype: DType) -> HostTensor {
    let (scales, dstate) =
        (Stored::round(values, dtype).scales, values.shape[values.shape.len() - 1]);
    HostTensor::from_fn(DType::F32, &values.shape, |i| {
        let scale = scales.as_ref().map_or(1.0, |scales| scales.get(i / dstate));
        let magnitude = values.get(i).abs() / scale;
        let spacing = match dtype {
            DType::F16 => (magnitude.log2().floor().max(-14.0) - 10.0).exp2(),
            DType::F8E4M3 => (magnitude.log2().floor().max(-6.0) - 3.0).exp2(),
            _ => 1.0,
        };
        let past_grid = magnitude % spacing;
        values.get(i) + (past_grid * (spacing - past_grid)).sqrt() * scale
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::Random;

    #[test]
    fn for_normal_values_the_stochastic_allowance_is_1_6_times_rounding_to_nearest() {
        let values = Random::new(0).normal(DType::F32, &[512, 128], 0.0, 1.0);
        let error = |rounded: HostTensor| {
            let mut comparison = Comparison::default();
            comparison
                .add(&[], rounded.values(0..values.len()).zip(values.values(0..values.len())));
            comparison.error()
        };
        for dtype in [DType::F16, DType::I8, DType::F8E4M3] {
            let allowance = 1.13 * error(with_stochastic_error(&values, dtype));
            let ratio = allowance / error(Stored::round(&values, dtype).values());
            assert!((ratio - 1.6).abs() < 0.02, "{dtype}: {ratio}");
        }
    }
}
