//! How the recurrences' kernels are chosen, and their grids sized.

use ferromamba_kernels::entry::{ByState, Family, Kernel};
use ferromamba_kernels::ops::delta::{DIM, history};
use ferromamba_kernels::recurrence::step::{OverSlots, Step};
use ferromamba_kernels::recurrence::{SLABS, STRIP, Sizes, WARPS, held, sweeps};

use crate::cache::Part;
use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::plan::{Verdict, decline_unless, first_on, grid};
use crate::{DType, Device, Result};

/// How many warps of the tuned steps an SM holds.
const WARPS_PER_MULTIPROCESSOR: usize = 16;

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

/// The launch of a tuned plain step.
pub fn in_sweeps<P: OverSlots + Send + Sync>(
    device: &Device,
    kernel: &'static Kernel<Step<P>>,
    mut step: Step<P>,
) -> Result<Launch> {
    step.warp_rows = warp_rows(&step.problem, device.info().multiprocessors);
    let Sizes { heads, headdim, .. } = *step.problem.sizes();
    step.early_blocks = early_blocks(&step.problem, headdim / step.warp_rows);
    let blocks = warp_grid(&[step.problem.packing().rows(), heads, headdim / step.warp_rows])?;
    Ok(Launch::new(kernel, blocks, step).early())
}

/// Shares a replay's strips among warps that work alone, and gives the size of its grid.
pub fn in_shares(device: &Device, step: &mut Step<impl OverSlots>) -> Result<u32> {
    let (Sizes { heads, headdim, .. }, rows) =
        (*step.problem.sizes(), step.problem.packing().rows());
    let strips = headdim.div_ceil(STRIP);
    let all = rows as usize * heads as usize * strips as usize;
    step.splits_strips = all * SLABS <= device.info().multiprocessors * WARPS_PER_MULTIPROCESSOR;
    let warps = strips * if step.splits_strips { SLABS as u32 } else { 1 };
    step.early_blocks = early_blocks(&step.problem, warps);
    warp_grid(&[rows, heads, warps])
}

/// More parts for a warp spread the cost of its start, but lengthen the grid's end, so they need more waves of it.
/// A 16-bit state has the most starts for its bytes, which matters where DRAM is as fast as an H200's.
fn warp_rows(problem: &impl OverSlots, multiprocessors: usize) -> u32 {
    let Sizes { heads, headdim, dstate, .. } = *problem.sizes();
    let (part, all) = (
        sweeps::ELEMENTS / dstate,
        problem.packing().batch as usize * heads as usize * headdim as usize,
    );
    let most = all / (multiprocessors * WARPS_PER_MULTIPROCESSOR);
    let fits = |parts: u32, waves: usize| {
        headdim.is_multiple_of(parts * part) && (parts * part) as usize * waves <= most
    };
    match problem.pool().states.dtype.size_bytes() {
        2 if fits(4, 3) => 4 * part,
        _ if fits(2, 1) => 2 * part,
        _ => part,
    }
}

/// How many blocks prefetch their states, given the warps that a head has.
pub fn early_blocks(problem: &impl OverSlots, warps: u32) -> u32 {
    let (sizes, pool) = (problem.sizes(), problem.pool());
    let element_bytes = pool.states.dtype.size_bytes();
    // More than this slows the prior kernel by as much as it saves. Measured on an H100 and an H200.
    let early_bytes = if element_bytes == 4 { 4 << 20 } else { 8 << 20 };
    let head_bytes = (sizes.headdim * sizes.dstate) as usize * element_bytes;
    (early_bytes * warps as usize / (head_bytes * WARPS as usize)) as u32
}

/// Whether the delta rule's tuned kernels take these sizes.
pub fn suits_delta(&Sizes { headdim, dstate, .. }: &Sizes) -> Verdict {
    decline_unless!(
        [headdim, dstate] == [DIM; 2],
        "it takes heads of {DIM} x {DIM}, not {headdim} x {dstate}"
    );
    Ok(())
}

/// The delta rule's kernel for one type of state.
pub fn delta_kernel<P>(
    device: &Device,
    family: Family<ByState, P>,
    sizes: &Sizes,
    state: DType,
) -> Verdict<&'static Kernel<P>> {
    suits_delta(sizes)
        .and_then(|()| first_on(device, for_state(family, state).map(|(_, kernel)| kernel)))
}

/// The shared memory in which those stage this many entries.
pub fn staging_bytes(entries: u32) -> usize {
    entries.div_ceil(history::DEPTH) as usize * size_of::<history::Entries>()
}
