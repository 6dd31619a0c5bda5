//! How the tuned prefill's work is shared among the SMs.

use std::ops::Range;

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{DELTA_JOIN, DELTA_PREFILL};
use ferromamba_kernels::isa::target::Target;
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::delta::prefill::Params;
use ferromamba_kernels::ops::delta::prefill::segments::{
    JOIN_ROWS, JoinParams, MAX_SEGMENTS, Segments,
};
use ferromamba_kernels::ops::delta::{DIM, Problem};
use ferromamba_kernels::recurrence::conveyor::CHUNK;
use ferromamba_kernels::recurrence::rounds::MAX_SORTED_ROWS;
use ferromamba_kernels::tile::ragged;

use crate::cache::Recurrence;
use crate::runtime::driver::Launch;
use crate::runtime::plan::{Verdict, first_on, grid};
use crate::{DType, Device, Result};

// Costs are in units of one chunk of a whole head, as timed on an H200.
const STRIP_COST: f32 = 0.75;
/// The two further launches that segments take.
const LAUNCHES_COST: f32 = 10.0;
/// Each segment's turn in the join.
const JOIN_COST: f32 = 4.0;

const MATRIX_BYTES: usize = (DIM * DIM) as usize * size_of::<f32>();

/// Each SM leaves at most one matrix.
pub fn workspace_bytes(multiprocessors: usize) -> usize {
    multiprocessors * MATRIX_BYTES
}

/// The launches, given the addresses of a workspace that is aligned to 16 bytes.
pub fn launches(device: &Device, problem: Problem, workspace: Range<u64>) -> Verdict<Vec<Launch>> {
    let (Problem { packing, sizes, .. }, sms) = (&problem, device.info().multiprocessors as u32);
    grid("state_indices", &[packing.rows(), sizes.heads, 2]).map_err(|error| error.to_string())?;
    let rows = || {
        DELTA_PREFILL
            .iter()
            .filter(|(row, _)| (row.rule, row.activations) == (problem.recurrence, problem.k.dtype))
    };
    let kernel = first_on(device, rows().map(|&(_, kernel)| kernel))?;
    let maps = match kernel.entry.targets {
        [Target::Sm90a] => maps(device, &problem).map_err(|error| error.to_string())?,
        _ => [TensorMap::ABSENT; 4],
    };
    let launch = |segments: Segments| {
        let (strips, _) = strips(packing.batch * sizes.heads * segments.items(), sms);
        let items = packing.rows() * sizes.heads * strips * segments.items();
        let sorts = items > sms && (2..=MAX_SORTED_ROWS).contains(&packing.batch);
        Launch::new(kernel, items.min(sms), Params { maps, problem, segments, strips, sorts })
            .early()
    };
    let Some(segments) = segments(&problem, workspace, sms) else {
        return Ok(vec![launch(Segments::NONE)]);
    };
    let (params, heads) =
        (JoinParams { segments, heads: sizes.heads }, packing.batch * sizes.heads);
    let join = Launch::new(&DELTA_JOIN, heads * DIM / JOIN_ROWS, params).early();
    Ok(vec![launch(segments), join, launch(Segments { are_joined: true, ..segments })])
}

fn maps(device: &Device, problem: &Problem) -> Result<[TensorMap; 4]> {
    let Problem { q, k, v, gate, packing, sizes, recurrence, .. } = problem;
    let map = |array: &Array<3>, heads: u32| {
        device.driver().encode(&ragged::spec(array, [packing.tokens, heads, DIM], CHUNK))
    };
    let (heads, groups) = (sizes.heads, sizes.heads / sizes.heads_per_group);
    let gate = if *recurrence == Recurrence::Kda { map(gate, heads)? } else { TensorMap::ABSENT };
    Ok([map(k, groups)?, map(q, groups)?, map(v, heads)?, gate])
}

/// What to cut each of so many heads into, and the cost of a chunk of them all.
fn strips(heads: u32, sms: u32) -> (u32, f32) {
    let [whole, cut] = [(1, 1.0), (2, STRIP_COST)]
        .map(|(strips, cost)| (strips, cost * (heads * strips).div_ceil(sms) as f32));
    if cut.1 < whole.1 { cut } else { whole }
}

/// The best cut, if any is better than none.
fn segments(
    Problem { packing, sizes, .. }: &Problem,
    workspace: Range<u64>,
    sms: u32,
) -> Option<Segments> {
    let chunks = (packing.tokens.checked_div(packing.batch)? / CHUNK) as f32;
    let stride_bytes = [u64::from(sizes.heads) * MATRIX_BYTES as u64, size_of::<f32>() as u64];
    let slots = Array { address: workspace.start, stride_bytes, dtype: DType::F32 };
    let room = ((workspace.end - workspace.start) / MATRIX_BYTES as u64).min(sms.into());
    let heads = packing.batch * sizes.heads;
    let cost = |segments @ &Segments { count, .. }: &Segments| {
        let [first, last] =
            [segments.matrices(), count - 1].map(|items| strips(heads * items, sms).1);
        chunks * (first + last) / count as f32 + JOIN_COST * (count - 2) as f32 + LAUNCHES_COST
    };
    (3..=MAX_SEGMENTS)
        .map(|count| Segments { count, workspace: slots, are_joined: false })
        .filter(|segments| u64::from(heads) * u64::from(segments.matrices()) <= room)
        .min_by(|a, b| cost(a).total_cmp(&cost(b)))
        .filter(|segments| cost(segments) < chunks * strips(heads, sms).1)
}
