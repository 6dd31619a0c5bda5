//! Quantising a dense batch of states into 8-bit slots, and back.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{DEQUANTIZE_STATES, Kernel, QUANTIZE_STATES};
use ferromamba_kernels::ops::convert::{BLOCK_ROWS, FAST_DSTATE, Params};

use super::transfer::{bind_dense, holds_runs};
use super::{Layer, LayerMut};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{CODED, FLAGS, INDICES, Planner, extents, grid};
use crate::{Plan, Result, Stream, View, ViewMut};

/// `layer[state_indices[entry]] = states[entry]`, for an INT8 or e4m3 cache.
///
/// Each row of `dstate` values is multiplied by `127 / amax` or `448 / amax` and rounded to nearest,
/// and the factor's reciprocal is its scale. A row that holds NaN or infinity gets a scale of NaN.
/// A padding entry is left out.
#[derive(Debug)]
#[must_use]
pub struct QuantizeStates<'a> {
    conversion: Conversion<'a>,
    source_indices: Option<View<'a>>,
}

impl<'a> QuantizeStates<'a> {
    /// Describes the call. `states` is `[rows, heads, headdim, dstate]` of any float type, each
    /// state dense, and `state_indices` is `[batch]`, i32, u32 or i64.
    pub fn new(states: View<'a>, state_indices: View<'a>, layer: LayerMut<'a>) -> Self {
        Self {
            conversion: Conversion { layer: layer.0, state_indices, states },
            source_indices: None,
        }
    }

    /// `[batch]`, i32, u32 or i64: the row of `states` that each entry takes, instead of its own.
    pub fn source_indices(self, indices: View<'a>) -> Self {
        Self { source_indices: Some(indices), ..self }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, batch) = (Planner::new(stream), self.conversion.batch()?);
        let [rows, ..] =
            extents("states", &self.conversion.states, ["rows", "heads", "headdim", "dstate"])?;
        let selector = planner.optional("source_indices", self.source_indices, [batch], INDICES)?;
        let rows = if self.source_indices.is_some() { rows } else { batch };
        self.conversion.plan(planner, &QUANTIZE_STATES, selector, rows)
    }
}

/// `states[row] = layer[state_indices[row]]`, for an INT8 or e4m3 cache: each code times its row's
/// scale. Padding and rings are treated as in [`Gather`](super::Gather).
#[derive(Debug)]
#[must_use]
pub struct DequantizeStates<'a> {
    conversion: Conversion<'a>,
    has_initial_states: Option<View<'a>>,
}

impl<'a> DequantizeStates<'a> {
    /// Describes the call. `state_indices` is `[batch]`, i32, u32 or i64, and `states` is
    /// `[batch, heads, headdim, dstate]` of any float type, each state dense.
    pub fn new(layer: Layer<'a>, state_indices: View<'a>, states: ViewMut<'a>) -> Self {
        Self {
            conversion: Conversion { layer, state_indices, states: states.into_view() },
            has_initial_states: None,
        }
    }

    /// `[batch]`, u8. A row whose flag is 0 gets zeros, and its index is ignored.
    pub fn has_initial_states(self, flags: View<'a>) -> Self {
        Self { has_initial_states: Some(flags), ..self }
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, batch) = (Planner::new(stream), self.conversion.batch()?);
        self.conversion.layer.check_not_linear()?;
        let selector =
            planner.optional("has_initial_states", self.has_initial_states, [batch], FLAGS)?;
        self.conversion.plan(planner, &DEQUANTIZE_STATES, selector, batch)
    }
}

#[derive(Debug)]
struct Conversion<'a> {
    layer: Layer<'a>,
    state_indices: View<'a>,
    states: View<'a>,
}

impl<'a> Conversion<'a> {
    fn batch(&self) -> Result<u32> {
        extents("state_indices", &self.state_indices, ["batch"]).map(|[batch]| batch)
    }

    fn plan(
        self,
        mut planner: Planner<'a>,
        kernel: &'static Kernel<Params>,
        selector: Array<1>,
        dense_len: u32,
    ) -> Result<Plan<'a>> {
        let (batch, dtype) = (self.batch()?, self.layer.config().dtype);
        require!(CODED.contains(&dtype), "layer", dtype, "hold one of {CODED:?}");
        let [heads, headdim, dstate] = self.layer.state_shape();
        let (dense, pool) = (
            bind_dense(&mut planner, self.states, dense_len, self.layer)?,
            self.layer.bind(&mut planner)?,
        );
        let rows = heads * headdim;
        let params = Params {
            pool,
            dense,
            indices: planner.array("state_indices", self.state_indices, [batch], INDICES)?,
            selector,
            status: planner.stream().status(),
            dense_len,
            rows,
            dstate,
            is_fast: dstate == FAST_DSTATE
                && rows.is_multiple_of(8)
                && holds_runs(&dense)
                && holds_runs(&pool.states),
        };
        let blocks = grid("states", &[batch, rows.div_ceil(BLOCK_ROWS)])?;
        // SAFETY: the arrays were checked above, and the side that is written came in mutably.
        Ok(unsafe { planner.finish(vec![Launch::new(kernel, blocks, params)]) })
    }
}
