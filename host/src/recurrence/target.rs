//! A call's rows and its layer, and the checks that its tokens suit that layer.

use ferromamba_kernels::abi::Pool;
use ferromamba_kernels::recurrence::Sizes;
use ferromamba_kernels::recurrence::schedule::Packing;

use super::packing::Rows;
use crate::cache::{Layer, ReplayConfig};
use crate::runtime::error::require;
use crate::runtime::plan::{Planner, extents};
use crate::{Result, View};

/// The two arguments whose outer product a token adds to a state, by name.
#[derive(Clone, Copy, Debug)]
pub struct Factors<'a> {
    /// `[tokens, heads, headdim]`.
    pub x: (&'static str, View<'a>),
    /// `[tokens, groups, dstate]`.
    pub b: (&'static str, View<'a>),
}

/// Where a call's states are, and what it adds to them.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub factors: Factors<'a>,
    pub rows: Rows<'a>,
    pub layer: Layer<'a>,
}

impl<'a> Target<'a> {
    /// The call's sizes, if they are the layer's.
    pub fn sizes(&self) -> Result<Sizes> {
        let Factors { x: (x_name, x), b: (b_name, b) } = self.factors;
        let [_, heads, headdim] = extents(x_name, &x, ["tokens", "heads", "headdim"])?;
        let [_, groups, dstate] = extents(b_name, &b, ["tokens", "groups", "dstate"])?;
        let (state, cached) = ([heads, headdim, dstate], self.layer.state_shape());
        require!(
            cached == state,
            "layer",
            cached,
            "hold states of {state:?}, to match `{x_name}` and `{b_name}`"
        );
        let divides = groups > 0 && heads.is_multiple_of(groups);
        require!(divides, b_name, groups, "have a number of groups that divides the {heads} heads");
        if let Some(ring) = &self.layer.config().replay {
            self.check_entries("the cache's ring", ring)?;
        }
        Ok(Sizes { heads, heads_per_group: heads / groups, headdim, dstate })
    }

    /// Checks that the tokens are like the entries of a ring or of records. The shapes must be valid.
    pub fn check_entries(&self, holder: &str, entries: &ReplayConfig) -> Result<()> {
        let Factors { x: (x_name, x), b: (b_name, b) } = self.factors;
        let (dtype, groups) = (x.dtype(), b.shape()[1]);
        require!(
            dtype == entries.dtype,
            x_name,
            dtype,
            "have the type of {holder}, {:?}",
            entries.dtype
        );
        require!(
            groups == entries.groups,
            b_name,
            groups,
            "have the {} groups of {holder}",
            entries.groups
        );
        Ok(())
    }

    /// `room` is the most tokens that a row of decode may be given. The shapes must be valid.
    pub fn bind(&self, planner: &mut Planner<'a>, room: usize) -> Result<(Packing, Pool)> {
        let (name, x) = self.factors.x;
        Ok((self.rows.bind(planner, (name, x.shape()[0] as u32), room)?, self.layer.bind(planner)?))
    }
}
