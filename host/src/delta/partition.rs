//! How the tuned prefill's work is shared among the SMs.

use std::ops::Range;

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{DELTA_JOIN, DELTA_PREFILL, Kernel};
use ferromamba_kernels::ops::delta::prefill::segments::{
    JOIN_ROWS, JoinParams, MAX_SEGMENTS, Segments,
};
use ferromamba_kernels::ops::delta::prefill::{CHUNK, Params, item_rows};
use ferromamba_kernels::ops::delta::{DIM, Problem};
use ferromamba_kernels::recurrence::ranking::MAX_SORTED_ROWS;

use crate::runtime::driver::Launch;
use crate::runtime::plan::{Verdict, first_on, grid};
use crate::{DType, Device};

// Costs are in units of one chunk of a whole head.
const STRIP_COST: f32 = 0.6;
/// The two further launches that segments take.
const LAUNCHES_COST: f32 = 12.0;
/// Each segment's turn in the join.
const JOIN_COST: f32 = 2.0;

const MATRIX_BYTES: usize = (DIM * DIM) as usize * size_of::<f32>();

/// Each SM leaves at most one matrix.
pub fn workspace_bytes(multiprocessors: usize) -> usize {
    multiprocessors * MATRIX_BYTES
}

/// The launches, given the addresses of a workspace that is aligned to 16 bytes.
pub fn launches(device: &Device, problem: Problem, workspace: Range<u64>) -> Verdict<Vec<Launch>> {
    let (Problem { packing, sizes, .. }, sms) = (&problem, device.info().multiprocessors as u32);
    grid("state_indices", &[packing.rows(), sizes.heads, 2]).map_err(|error| error.to_string())?;
    let with_strips = |strips: u32| {
        let rows = DELTA_PREFILL.iter().filter(|(row, _)| {
            row.rule == problem.recurrence && DIM / item_rows(row.slabs) == strips
        });
        first_on(device, rows.map(|&(_, kernel)| kernel))
    };
    let launch = |(kernel, strips): (&'static Kernel<Params>, u32), segments: Segments| {
        let items = packing.rows() * sizes.heads * segments.items(strips);
        let sorts = items > sms && (2..=MAX_SORTED_ROWS).contains(&packing.batch);
        Launch::new(kernel, items.min(sms), Params { problem, segments, sorts }).early()
    };
    let by_head = (with_strips(1)?, 1);
    let Ok(by_strip) = with_strips(2).map(|kernel| (kernel, 2)) else {
        return Ok(vec![launch(by_head, Segments::NONE)]);
    };

    let heads = packing.batch * sizes.heads;
    let chunks = (packing.tokens.checked_div(packing.batch).unwrap_or(0) / CHUNK) as f32;
    let rounds = |items: u32| (heads * items).div_ceil(sms) as f32;
    let (whole, cost) = match STRIP_COST * rounds(2) {
        cost if cost < rounds(1) => (by_strip, cost),
        _ => (by_head, rounds(1)),
    };
    let stride_bytes = [u64::from(sizes.heads) * MATRIX_BYTES as u64, size_of::<f32>() as u64];
    let slots = Array { address: workspace.start, stride_bytes, dtype: DType::F32 };
    let room = ((workspace.end - workspace.start) / MATRIX_BYTES as u64).min(sms.into());
    let cost_of = |Segments { count, .. }: &Segments| {
        let strips = STRIP_COST * rounds(2 * (count - 1));
        chunks * (1.0 + strips) / *count as f32 + JOIN_COST * (count - 2) as f32 + LAUNCHES_COST
    };
    let best = (3..=MAX_SEGMENTS)
        .map(|count| Segments { count, workspace: slots })
        .filter(|segments| u64::from(heads) * u64::from(segments.matrices()) <= room)
        .min_by(|a, b| cost_of(a).total_cmp(&cost_of(b)));
    Ok(match best.filter(|segments| cost_of(segments) < chunks * cost) {
        Some(segments) => {
            let params = JoinParams { segments, heads: sizes.heads };
            let join = Launch::new(&DELTA_JOIN, heads * DIM / JOIN_ROWS, params).early();
            vec![launch(by_head, segments), join, launch(by_strip, segments)]
        }
        None => vec![launch(whole, Segments::NONE)],
    })
}
