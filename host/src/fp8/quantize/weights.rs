//! Quantisation of weights, in blocks.

use ferromamba_kernels::entry::QUANTIZE_WEIGHTS;
use ferromamba_kernels::ops::fp8::{BLOCK, weights};

use crate::fp8::QuantizedMut;
use crate::runtime::driver::Launch;
use crate::runtime::plan::{CODES, FLOATS, Planner, SCALES, extents, grid};
use crate::{Plan, Result, Stream, View};

/// Quantises weights in blocks of 128 x 128, each with the scale `max(amax, 1e-4) / 448`.
pub fn plan<'a>(weight: View<'a>, out: QuantizedMut<'a>, stream: &'a Stream) -> Result<Plan<'a>> {
    let mut planner = Planner::new(stream);
    let shape = extents("weight", &weight, ["n", "k"])?;
    let blocks = shape.map(|extent| extent.div_ceil(BLOCK));
    let params = weights::Params {
        weight: planner.array("weight", weight, shape, FLOATS)?,
        codes: planner.array("out.codes", out.codes.into_view(), shape, CODES)?,
        scales: planner.array("out.scales", out.scales.into_view(), blocks, SCALES)?,
        shape,
    };
    let launch = Launch::new(&QUANTIZE_WEIGHTS, grid("weight", &blocks)?, params);
    // SAFETY: every array was checked, and the output is borrowed mutably.
    Ok(unsafe { planner.finish(vec![launch]) })
}
