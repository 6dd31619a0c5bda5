//! Moving states between a layer's slots and a dense batch.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::TRANSFER_STATES;
use ferromamba_kernels::ops::slots::{TRANSFER_BLOCK_ELEMENTS, TransferParams};

use super::{Layer, LayerMut, not_dense};
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{FLAGS, FLOATS, INDICES, Planner, extents, grid, has_aligned_rows};
use crate::{Plan, Result, Stream, View, ViewMut};

/// `states[row] = layer[state_indices[row]]`, rounded to the type of `states`.
///
/// `states` is `[batch, heads, headdim, dstate]`, each state dense. A padding row gets zeros. So does
/// one whose ring is not empty, which is reported: [`Materialize`](crate::ssd::Materialize) it first.
#[derive(Debug)]
pub struct Gather<'a>(Transfer<'a>);

impl<'a> Gather<'a> {
    /// Describes the call. `state_indices` is `[batch]`, i32, u32 or i64.
    pub fn new(layer: Layer<'a>, state_indices: View<'a>, states: ViewMut<'a>) -> Self {
        let states = states.into_view();
        Self(Transfer { layer, state_indices, states, has_initial_states: None, to_pool: false })
    }

    /// `[batch]`, u8. A row whose flag is 0 gets zeros, and its index is ignored.
    pub fn has_initial_states(self, flags: View<'a>) -> Self {
        Self(Transfer { has_initial_states: Some(flags), ..self.0 })
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        self.0.plan(stream)
    }
}

/// `layer[state_indices[row]] = states[row]`, rounded to the cache's type.
///
/// `states` is `[batch, heads, headdim, dstate]`, each state dense. A padding row is left out.
#[derive(Debug)]
pub struct Scatter<'a>(Transfer<'a>);

impl<'a> Scatter<'a> {
    /// Describes the call. `state_indices` is `[batch]`, i32, u32 or i64.
    pub fn new(states: View<'a>, state_indices: View<'a>, layer: LayerMut<'a>) -> Self {
        let layer = layer.0;
        Self(Transfer { layer, state_indices, states, has_initial_states: None, to_pool: true })
    }

    /// Checks the call.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        self.0.plan(stream)
    }
}

#[derive(Debug)]
struct Transfer<'a> {
    layer: Layer<'a>,
    state_indices: View<'a>,
    states: View<'a>,
    has_initial_states: Option<View<'a>>,
    to_pool: bool,
}

impl<'a> Transfer<'a> {
    fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        let [batch] = extents("state_indices", &self.state_indices, ["batch"])?;
        let [heads, headdim, dstate] = self.layer.state_shape();
        let dtype = self.layer.config().dtype;
        require!(
            FLOATS.contains(&dtype),
            "layer",
            dtype,
            "hold floats (`QuantizeStates` and `DequantizeStates` take 8 bits)"
        );
        if !self.to_pool {
            self.layer.check_not_linear()?;
        }
        let dense = bind_dense(&mut planner, self.states, batch, self.layer)?;
        let pool = self.layer.bind(&mut planner)?;
        let elements = heads * headdim * dstate;
        let params = TransferParams {
            pool,
            dense,
            indices: planner.array("state_indices", self.state_indices, [batch], INDICES)?,
            has_initial_states: planner.optional(
                "has_initial_states",
                self.has_initial_states,
                [batch],
                FLAGS,
            )?,
            status: stream.status(),
            elements,
            blocks_per_row: elements.div_ceil(TRANSFER_BLOCK_ELEMENTS),
            to_pool: self.to_pool,
            aligned: elements.is_multiple_of(4) && holds_runs(&dense) && holds_runs(&pool.states),
        };
        let blocks = grid("states", &[batch, params.blocks_per_row])?;
        // SAFETY: the arrays were checked above, and the side that is written came in mutably.
        Ok(unsafe { planner.finish(vec![Launch::new(&TRANSFER_STATES, blocks, params)]) })
    }
}

/// `rows` dense states of the layer's shape, by row and element.
pub(super) fn bind_dense<'a>(
    planner: &mut Planner<'a>,
    states: View<'a>,
    rows: u32,
    layer: Layer<'_>,
) -> Result<Array<2>> {
    let [heads, headdim, dstate] = layer.state_shape();
    let Array { address, stride_bytes: [row_bytes, ..], dtype } =
        planner.array("states", states, [rows, heads, headdim, dstate], FLOATS)?;
    if states.layout.dense_from() > 1 {
        return Err(not_dense("states", &states));
    }
    Ok(Array { address, stride_bytes: [row_bytes, dtype.size_bytes() as u64], dtype })
}

/// Whether states start on runs of four elements.
pub(super) fn holds_runs(states: &Array<2>) -> bool {
    has_aligned_rows(states, 4 * states.dtype.size_bytes() as u64)
}
