//! Launches of the kernels that make a row of values and store it: quantisers and norms.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{
    MAXIMA, MAXIMA_GENERAL, QUANTIZE, RMS_NORM, ROWWISE_GENERAL, SILU_MUL,
};
use ferromamba_kernels::ops::fp8::rowwise::hopper::{self, MAX_THREADS, MAX_UNITS, UNIT};
use ferromamba_kernels::ops::fp8::rowwise::{MAX_PARTIAL_MAXIMA, Mode, Problem, Producer};

use crate::driver::Launch;
use crate::plan::{
    ACTIVATIONS, FLOATS, MAX_COUNT, Planner, Verdict, decline_unless, extents, grid,
    has_aligned_rows,
};
use crate::{Result, Tier, View};

const WARP: u32 = 32;
/// Threads in a block that takes only a segment of a row.
const SEGMENT_THREADS: u32 = 256;

/// A problem that reads `x`, with its leading axes folded, and has no output yet.
pub fn read<'a>(planner: &mut Planner<'a>, x: View<'a>) -> Result<Problem> {
    let x = x.as_matrix("x")?;
    let [rows, columns] = extents("x", &x, ["rows", "columns"])?;
    Ok(Problem {
        x: planner.array("x", x, [rows, columns], FLOATS)?,
        second: Array::ABSENT,
        weight: Array::ABSENT,
        out: Array::ABSENT,
        scales: Array::ABSENT,
        given: Array::ABSENT,
        bound: Array::ABSENT,
        rows,
        padded_rows: rows,
        columns,
        group: 0,
        given_len: 0,
        epsilon: 0.0,
        producer: Producer::Plain,
        mode: Mode::Unquantized,
        ue8m0: false,
    })
}

/// Picks the kernels. In the per-tensor mode, `given` must have room for the partial maxima.
pub fn launches(
    planner: &mut Planner<'_>,
    mut problem: Problem,
    tier: Option<Tier>,
) -> Result<Vec<Launch>> {
    let multiprocessors = planner.stream().device().info().multiprocessors as u32;
    let has_one_short_row = problem.rows == 1 && problem.columns <= MAX_THREADS * MAX_UNITS * UNIT;
    if problem.mode == Mode::Tensor && has_one_short_row {
        // The same scale, in one pass.
        problem.mode = Mode::Token;
    }
    let is_two_pass = problem.mode == Mode::Tensor;
    let most_partials = multiprocessors.min(MAX_PARTIAL_MAXIMA);

    let mut launches = Vec::new();
    if planner.choose(tier, || hopper_accepts(&problem))? == Tier::General {
        if is_two_pass {
            problem.given_len = problem.rows.min(most_partials);
            launches.push(Launch::new(&MAXIMA_GENERAL, problem.given_len, problem));
        }
        let has_one_scale = matches!(problem.mode, Mode::Static | Mode::Tensor);
        launches.push(Launch::new(
            &ROWWISE_GENERAL,
            problem.padded_rows.max(has_one_scale.into()),
            problem,
        ));
        return Ok(launches);
    }

    let row_units = problem.columns / UNIT;
    // A small input is done soonest with its loads spread over as many threads as it has units.
    let is_small =
        u64::from(problem.rows) * u64::from(row_units) <= u64::from(multiprocessors * MAX_THREADS);
    let (units, threads) = match (needs_whole_rows(&problem), problem.producer) {
        // The order of RMSNorm's sum follows the block's size, so that must not depend on the batch.
        (true, producer) if producer == Producer::RmsNorm || !is_small => (MAX_UNITS, MAX_THREADS),
        (true, _) => (row_units.div_ceil(MAX_THREADS), MAX_THREADS),
        (false, _) => {
            (if is_small { 1 } else { MAX_UNITS }, crate::tune("SEGMENT", SEGMENT_THREADS))
        }
    };
    let segments = row_units.div_ceil(units * threads);
    let threads = row_units.div_ceil(units * segments).next_multiple_of(WARP);
    if is_two_pass {
        problem.given_len = (problem.rows * row_units).div_ceil(MAX_THREADS).min(most_partials);
        let params = hopper::Params { problem, units, segments };
        launches.push(Launch::new(&MAXIMA, problem.given_len, params).early());
    }
    let kernel = match problem.producer {
        Producer::Plain => &QUANTIZE,
        Producer::RmsNorm => &RMS_NORM,
        Producer::SiluMul => &SILU_MUL,
    };
    let blocks = grid("x", &[problem.padded_rows, segments])?;
    let params = hopper::Params { problem, units, segments };
    launches.push(Launch::new(kernel, blocks, params).with_threads(threads).early());
    Ok(launches)
}

fn needs_whole_rows(problem: &Problem) -> bool {
    problem.producer == Producer::RmsNorm || problem.mode == Mode::Token
}

fn hopper_accepts(problem: &Problem) -> Verdict {
    let Problem { x, second, weight, out, rows, columns, group, mode, .. } = *problem;
    decline_unless!(ACTIVATIONS.contains(&x.dtype), "it takes bf16 or f16, not {}", x.dtype);
    decline_unless!(rows > 0 && columns > 0, "the input is empty");
    decline_unless!(
        columns.is_multiple_of(UNIT),
        "it takes rows of a multiple of {UNIT}, not {columns}"
    );
    let longest = MAX_THREADS * MAX_UNITS * UNIT;
    decline_unless!(
        !needs_whole_rows(problem) || columns <= longest,
        "it keeps rows of at most {longest} in registers, not {columns}"
    );
    decline_unless!(
        mode != Mode::Group || group.is_power_of_two() && (UNIT..=UNIT * WARP).contains(&group),
        "it takes groups that are powers of two from {UNIT} to {}, not {group}",
        UNIT * WARP
    );
    decline_unless!(
        mode != Mode::Tensor || rows as usize * (columns / UNIT) as usize <= MAX_COUNT,
        "it takes at most {MAX_COUNT} runs of {UNIT} elements for one scale"
    );
    let holds_units = |array: &Array<2>| {
        !array.is_present()
            || has_aligned_rows(array, u64::from(UNIT) * array.dtype.size_bytes() as u64)
    };
    decline_unless!(
        [x, second, out].iter().all(holds_units)
            && (!weight.is_present() || has_aligned_rows(&weight, 16)),
        "every row must be dense, and aligned to {UNIT} elements"
    );
    Ok(())
}
