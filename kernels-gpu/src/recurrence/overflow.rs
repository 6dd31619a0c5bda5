//! Noticing a state that f16 cannot hold. Every other type has f32's range, or a scale.

use crate::abi::{DType, Fault, Status};

/// The least magnitude that rounds to infinity.
const F16_LIMIT: f32 = 65520.0;

/// The largest magnitude that a thread has stored as f16. A NaN is not counted: it came in as one.
#[derive(Clone, Copy)]
#[must_use]
pub struct Peak(f32);

impl Peak {
    /// Nothing has been stored.
    pub const NONE: Self = Self(0.0);

    /// Notes values that are stored as `dtype`.
    #[inline(always)]
    pub fn note<const COUNT: usize>(&mut self, dtype: DType, values: [f32; COUNT]) {
        if dtype == DType::F16 {
            for i in 0..COUNT {
                self.0 = self.0.max(values[i].abs());
            }
        }
    }

    /// Reports a row of the batch, if anything overflowed.
    #[inline(always)]
    pub fn report(self, status: Status, row: u32) {
        if self.0 >= F16_LIMIT {
            status.report(Fault::StateOverflow, row);
        }
    }
}
