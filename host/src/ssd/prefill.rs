//! The prefill op: its options, and their validation.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::ops::ssd::{Problem, Sizes};

use super::{Batch, Inputs, kernels};
use crate::cache::LayerMut;
use crate::error::require;
use crate::plan::{ACTIVATIONS, FLAGS, FLOATS, INDICES, Planner, extents};
use crate::{Plan, Result, Stream, Tier, View, ViewMut};

/// States to store on the way through the sequences, for prefix caching. All three are i32 or i64.
///
/// An entry whose offset is not positive, or whose slot is padding, is left out.
#[derive(Clone, Copy, Debug)]
pub struct Snapshots<'a> {
    /// `[batch + 1]`: row `i` has the entries `cu_snapshots[i]..cu_snapshots[i + 1]`.
    pub cu_snapshots: View<'a>,
    /// `[entries]`: after how many of its row's tokens each state is taken. Within a row they must
    /// not decrease, nor exceed its length.
    pub offsets: View<'a>,
    /// `[entries]`: the slot that each state goes to.
    pub slots: View<'a>,
}

/// Runs the [recurrence](super) over packed sequences in one launch, with no workspace.
///
/// Each sequence starts from zero or from its slot, and its last state is stored there. An empty
/// sequence stores the state that it starts from.
///
/// A row whose bounds, slots or snapshots are out of range is skipped: it changes no state, and the
/// next synchronisation reports [`Error::SkippedRow`](crate::Error::SkippedRow).
#[derive(Debug)]
#[must_use]
pub struct Prefill<'a> {
    inputs: Inputs<'a>,
    batch: Batch<'a>,
    layer: LayerMut<'a>,
    out: ViewMut<'a>,
    d: Option<View<'a>>,
    z: Option<View<'a>>,
    dt_bias: Option<View<'a>>,
    dt_softplus: bool,
    dt_limit: [f32; 2],
    has_initial_states: Option<View<'a>>,
    destination_indices: Option<View<'a>>,
    snapshots: Option<Snapshots<'a>>,
    tier: Option<Tier>,
}

impl<'a> Prefill<'a> {
    /// Describes the call. `out` has the shape and type of `x`.
    pub fn new(
        inputs: Inputs<'a>,
        batch: Batch<'a>,
        layer: LayerMut<'a>,
        out: ViewMut<'a>,
    ) -> Self {
        Self {
            inputs,
            batch,
            layer,
            out,
            d: None,
            z: None,
            dt_bias: None,
            dt_softplus: false,
            dt_limit: [0.0, f32::INFINITY],
            has_initial_states: None,
            destination_indices: None,
            snapshots: None,
            tier: None,
        }
    }

    /// Adds the skip term. `d` is `[heads]` or `[heads, headdim]`, of any float type.
    pub fn d(self, d: View<'a>) -> Self {
        Self { d: Some(d), ..self }
    }

    /// Gates the outputs. `z` has the shape and type of `x`.
    pub fn z(self, z: View<'a>) -> Self {
        Self { z: Some(z), ..self }
    }

    /// Adds `[heads]` of any float type to `dt`.
    pub fn dt_bias(self, dt_bias: View<'a>) -> Self {
        Self { dt_bias: Some(dt_bias), ..self }
    }

    /// Whether the step size goes through softplus, as it does in every Mamba2 model. Off by
    /// default, as in vLLM.
    pub fn dt_softplus(self, dt_softplus: bool) -> Self {
        Self { dt_softplus, ..self }
    }

    /// Clamps the step size, with or without softplus. The default is 0 to infinity.
    pub fn dt_limit(self, min: f32, max: f32) -> Self {
        Self { dt_limit: [min, max], ..self }
    }

    /// `[batch]`, u8: the rows that start from their slot. The others, and all rows by default,
    /// start from zero whatever the slot holds.
    pub fn has_initial_states(self, flags: View<'a>) -> Self {
        Self { has_initial_states: Some(flags), ..self }
    }

    /// `[batch]`, i32 or i64: stores the last states in these slots instead, so that several rows
    /// can start from one. A row is padding if either of its indices is.
    pub fn destination_indices(self, indices: View<'a>) -> Self {
        Self { destination_indices: Some(indices), ..self }
    }

    /// Also stores states from inside the sequences.
    pub fn snapshots(self, snapshots: Snapshots<'a>) -> Self {
        Self { snapshots: Some(snapshots), ..self }
    }

    /// Uses this kernel or fails, instead of choosing.
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Checks the call and picks a kernel.
    pub fn plan(self, stream: &'a Stream) -> Result<Plan<'a>> {
        let (mut planner, forced) = (Planner::new(stream), self.tier);
        let problem = self.bind(&mut planner, stream)?;
        let launch = match planner.choose(forced, || kernels::hopper_accepts(&problem))? {
            Tier::Tuned => kernels::hopper(stream.device(), problem)?,
            Tier::General => kernels::general(stream.device(), problem)?,
        };
        // SAFETY: `bind` checked every array against the sizes, and the tuned kernel has accepted
        // the call. `out` and the layer, which are all that is written, are borrowed mutably.
        Ok(unsafe { planner.finish(vec![launch]) })
    }

    fn sizes(&self) -> Result<Sizes> {
        let [tokens, heads, headdim] =
            extents("x", &self.inputs.x, ["tokens", "heads", "headdim"])?;
        let [_, groups, dstate] = extents("b", &self.inputs.b, ["tokens", "groups", "dstate"])?;
        let [batch] = extents("state_indices", &self.batch.state_indices, ["batch"])?;
        let offsets =
            self.snapshots.map(|all| extents("snapshots.offsets", &all.offsets, ["entries"]));
        let [snapshots] = offsets.transpose()?.unwrap_or([0]);

        let (state, cached) = ([heads, headdim, dstate], self.layer.0.state_shape());
        require!(
            cached == state,
            "layer",
            cached,
            "hold states of {state:?}, to match `x` and `b`"
        );
        let divides = groups > 0 && heads.is_multiple_of(groups);
        require!(divides, "b", groups, "have a number of groups that divides the {heads} heads");
        Ok(Sizes {
            tokens,
            batch,
            snapshots,
            heads,
            heads_per_group: heads / groups,
            headdim,
            dstate,
        })
    }

    fn bind(self, planner: &mut Planner<'a>, stream: &Stream) -> Result<Problem> {
        let sizes = self.sizes()?;
        let Sizes { tokens, batch, snapshots, heads, headdim, dstate, .. } = sizes;
        let [min, max] = self.dt_limit;
        require!(
            min <= max,
            "dt_limit",
            self.dt_limit,
            "be a minimum and a maximum, in that order"
        );

        let Inputs { x, dt, a, b, c } = self.inputs;
        let Batch { cu_seqlens, state_indices } = self.batch;
        let by_head = [tokens, heads, headdim];
        let by_group = [tokens, heads / sizes.heads_per_group, dstate];
        let like_x = &[x.dtype()];
        let destinations = self.destination_indices.unwrap_or(state_indices);
        let snapshot = |part: fn(Snapshots<'a>) -> View<'a>| self.snapshots.map(part);
        Ok(Problem {
            x: planner.array("x", x, by_head, ACTIVATIONS)?,
            z: planner.optional("z", self.z, by_head, like_x)?,
            out: planner.array("out", self.out.into_view(), by_head, like_x)?,
            b: planner.array("b", b, by_group, like_x)?,
            c: planner.array("c", c, by_group, like_x)?,
            dt: planner.array("dt", dt, [tokens, heads], FLOATS)?,
            a: planner.array("a", a, [heads], FLOATS)?,
            dt_bias: planner.optional("dt_bias", self.dt_bias, [heads], FLOATS)?,
            d: bind_skip(planner, self.d, heads, headdim)?,
            cu_seqlens: planner.array("cu_seqlens", cu_seqlens, [batch + 1], INDICES)?,
            sources: planner.array("state_indices", state_indices, [batch], INDICES)?,
            destinations: planner.array("destination_indices", destinations, [batch], INDICES)?,
            has_initial_states: planner.optional(
                "has_initial_states",
                self.has_initial_states,
                [batch],
                FLAGS,
            )?,
            cu_snapshots: planner.optional(
                "snapshots.cu_snapshots",
                snapshot(|all| all.cu_snapshots),
                [batch + 1],
                INDICES,
            )?,
            snapshot_offsets: planner.optional(
                "snapshots.offsets",
                snapshot(|all| all.offsets),
                [snapshots],
                INDICES,
            )?,
            snapshot_slots: planner.optional(
                "snapshots.slots",
                snapshot(|all| all.slots),
                [snapshots],
                INDICES,
            )?,
            pool: self.layer.0.bind(planner)?,
            status: stream.status(),
            sizes,
            dt_limit: self.dt_limit,
            softplus: self.dt_softplus,
        })
    }
}

/// D as `[heads, headdim]`: one value a head is repeated by a stride of 0.
fn bind_skip<'a>(
    planner: &mut Planner<'a>,
    d: Option<View<'a>>,
    heads: u32,
    headdim: u32,
) -> Result<Array<2>> {
    match d {
        Some(d) if d.shape().len() == 1 => {
            let Array { address, stride_bytes: [stride], dtype } =
                planner.array("d", d, [heads], FLOATS)?;
            Ok(Array { address, stride_bytes: [stride, 0], dtype })
        }
        d => planner.optional("d", d, [heads, headdim], FLOATS),
    }
}
