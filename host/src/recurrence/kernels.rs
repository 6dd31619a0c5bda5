//! How the recurrences' kernels are chosen, and their grids sized.

use ferromamba_kernels::entry::{ByState, Family, Kernel};
use ferromamba_kernels::recurrence::{Sizes, WARPS, held};

use crate::cache::Part;
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{Verdict, decline_unless, first_on, grid};
use crate::{DType, Device, Result};

/// What the tuned replay and fold read in wide runs, besides the states.
pub const TUNED_PARTS: &[Part] = &[Part::RingX, Part::RingB, Part::Scales];

/// The size of a grid with one warp for each combination of `factors`.
pub fn warp_grid(factors: &[u32]) -> Result<u32> {
    Ok(grid("state_indices", factors)?.div_ceil(WARPS))
}

/// The kernel for this dstate, among some that take rows of the state `rows` at a time.
pub fn tuned_kernel<P>(
    device: &Device,
    by_dstate: impl Iterator<Item = (u32, &'static Kernel<P>)> + Clone,
    &Sizes { headdim, dstate, .. }: &Sizes,
    rows: u32,
) -> Verdict<&'static Kernel<P>> {
    let dstates = by_dstate.clone().map(|(dstate, _)| dstate);
    decline_unless!(
        dstates.clone().any(|own| own == dstate),
        "it takes a dstate of {:?}, not {dstate}",
        Vec::from_iter(dstates)
    );
    decline_unless!(
        headdim.is_multiple_of(rows),
        "it takes a headdim that is a multiple of {rows}, not {headdim}"
    );
    first_on(device, by_dstate.filter(|&(own, _)| own == dstate).map(|(_, kernel)| kernel))
}

/// A family's kernels for one type of state, by dstate.
pub fn for_state<P>(
    family: Family<ByState, P>,
    state: DType,
) -> impl Iterator<Item = (u32, &'static Kernel<P>)> + Clone {
    family
        .iter()
        .filter(move |(row, _)| row.state == state)
        .map(|&(row, kernel)| (row.dstate, kernel))
}

/// The launch of a kernel whose blocks hold rows of the state in shared memory, beside `column_bytes` for
/// each column. `argument` has the dstate, and `params` is given the rows that a block takes.
pub fn holding_rows<P: Send + Sync>(
    device: &Device,
    (kernel, column_bytes): (&'static Kernel<P>, usize),
    (argument, Sizes { heads, headdim, dstate, .. }): (&'static str, Sizes),
    batch_rows: u32,
    params: impl FnOnce(u32) -> P,
) -> Result<Launch> {
    let room = device.info().shared_bytes_per_block - kernel.entry.shared_bytes;
    let (row_bytes, fixed_bytes) = (held::row_bytes(dstate), dstate as usize * column_bytes);
    let limit = room / (column_bytes + size_of::<f32>());
    require!(
        fixed_bytes + row_bytes <= room,
        argument,
        dstate,
        "have a dstate below {limit} on this device"
    );
    let rows = held::MAX_ROWS.min(headdim).min(((room - fixed_bytes) / row_bytes) as u32);
    let blocks = grid("state_indices", &[batch_rows, heads, headdim.div_ceil(rows)])?;
    Ok(Launch::new(kernel, blocks, params(rows))
        .with_extra_shared(fixed_bytes + rows as usize * row_bytes))
}
