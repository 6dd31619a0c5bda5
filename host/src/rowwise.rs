//! Launches of the kernels that make a row of values and store it: quantisers and norms.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{
    GATED_NORM, GATED_NORM_SHARD, MAXIMA, MAXIMA_GENERAL, NORM_THEN_GATE, QUANTIZE, RMS_NORM,
    ROWWISE_GENERAL, SILU_MUL,
};
use ferromamba_kernels::ops::rowwise::tuned::{self, HEAD_COLUMNS, MAX_THREADS, MAX_UNITS, UNIT};
use ferromamba_kernels::ops::rowwise::{MAX_PARTIAL_MAXIMA, Mode, Problem, Producer};

use crate::runtime::driver::Launch;
use crate::runtime::plan::{
    ACTIVATIONS, FLOATS, MAX_COUNT, Planner, Verdict, decline_unless, extents, first_on, grid,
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
        squares: Array::ABSENT,
        rows,
        padded_rows: rows,
        columns,
        group: 0,
        norm_group: columns.max(1),
        mean_columns: columns.max(1),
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
    let kernel = match problem.producer {
        Producer::Plain => &QUANTIZE,
        Producer::RmsNorm => &RMS_NORM,
        Producer::SiluMul => &SILU_MUL,
        Producer::GatedNorm
            if problem.squares.is_present() || !has_aligned_rows(&problem.second, 16) =>
        {
            &GATED_NORM_SHARD
        }
        Producer::GatedNorm => &GATED_NORM,
        Producer::NormThenSilu | Producer::NormThenSigmoid => &NORM_THEN_GATE,
    };
    let device = planner.stream().device();
    let Some(kernel) =
        planner.choose(tier, || tuned_accepts(&problem).and(first_on(device, [kernel])))?
    else {
        if is_two_pass {
            problem.given_len = problem.rows.min(most_partials);
            launches.push(Launch::new(&MAXIMA_GENERAL, problem.given_len, problem));
        }
        let has_one_scale = matches!(problem.mode, Mode::Static | Mode::Tensor);
        let blocks = problem.padded_rows.max(has_one_scale.into());
        let norm_groups =
            if problem.producer.is_norm() { problem.columns / problem.norm_group } else { 0 };
        launches.push(
            Launch::new(&ROWWISE_GENERAL, blocks, problem)
                .with_extra_shared(norm_groups as usize * size_of::<f32>()),
        );
        return Ok(launches);
    };

    let row_units = problem.columns / UNIT;
    // A small input is done soonest with its loads spread over many threads and blocks. Half of each
    // SM's threads stay free, for the next kernel to set itself up.
    let all_units = u64::from(problem.rows) * u64::from(row_units);
    let spread = all_units.div_ceil(u64::from(multiprocessors * MAX_THREADS / 2));
    let is_small = spread <= 2;
    let (units, segment_units) = match fixed_segment(&problem) {
        Some(columns) if is_small => ((columns / UNIT).div_ceil(MAX_THREADS), columns / UNIT),
        Some(columns) => (MAX_UNITS, columns / UNIT),
        None => {
            let units = if is_small { spread as u32 } else { MAX_UNITS };
            let threads = if units == 1 { SEGMENT_THREADS / 2 } else { SEGMENT_THREADS };
            let segments = row_units.div_ceil(units * threads);
            (units, row_units.div_ceil(units * segments).next_multiple_of(WARP) * units)
        }
    };
    let threads = segment_units.div_ceil(units).next_multiple_of(WARP);
    let (segments, segment_columns) = (row_units.div_ceil(segment_units), segment_units * UNIT);
    if is_two_pass {
        problem.given_len = (problem.rows * row_units).div_ceil(MAX_THREADS).min(most_partials);
        let params = tuned::Params { problem, units, segments, segment_columns };
        launches.push(Launch::new(&MAXIMA, problem.given_len, params).early());
    }
    let blocks = grid("x", &[problem.padded_rows, segments])?;
    let params = tuned::Params { problem, units, segments, segment_columns };
    launches.push(Launch::new(kernel, blocks, params).with_threads(threads).early());
    Ok(launches)
}

/// The columns that a sum or a maximum is over, if there is one. One block must have them all.
fn fixed_segment(problem: &Problem) -> Option<u32> {
    match (problem.producer.is_norm() && !problem.producer.gates_last(), problem.mode) {
        (true, _) => Some(problem.norm_group),
        (false, Mode::Token) => Some(problem.columns),
        _ => None,
    }
}

fn tuned_accepts(problem: &Problem) -> Verdict {
    let Problem { x, second, weight, out, rows, columns, group, mode, .. } = *problem;
    decline_unless!(ACTIVATIONS.contains(&x.dtype), "it takes bf16 or f16, not {}", x.dtype);
    decline_unless!(rows > 0 && columns > 0, "the input is empty");
    decline_unless!(
        columns.is_multiple_of(UNIT),
        "it takes rows of a multiple of {UNIT}, not {columns}"
    );
    let longest = MAX_THREADS * MAX_UNITS * UNIT;
    let segment = fixed_segment(problem).unwrap_or(UNIT);
    decline_unless!(
        segment <= longest,
        "it keeps rows of at most {longest} in registers, not {segment}"
    );
    decline_unless!(
        !problem.producer.gates_last() || problem.norm_group == HEAD_COLUMNS,
        "it takes heads of {HEAD_COLUMNS} before a gate, not {}",
        problem.norm_group
    );
    let groups = UNIT * MAX_UNITS..=UNIT * WARP;
    decline_unless!(
        mode != Mode::Group || group.is_power_of_two() && groups.contains(&group),
        "it takes groups that are powers of two in {groups:?}, not {group}"
    );
    let scale_columns = match mode {
        Mode::Group => group,
        Mode::Token => columns,
        _ => UNIT,
    };
    decline_unless!(
        !problem.producer.is_norm()
            || problem.producer.gates_last()
            || segment == columns
            || segment.is_multiple_of(scale_columns),
        "it takes a norm's groups in multiples of {scale_columns} here, not {segment}"
    );
    decline_unless!(
        mode != Mode::Tensor || rows as usize * (columns / UNIT) as usize <= MAX_COUNT,
        "it takes at most {MAX_COUNT} runs of {UNIT} elements for one scale"
    );
    let holds_units = |array: &Array<2>| {
        !array.is_present()
            || has_aligned_rows(array, u64::from(UNIT) * array.dtype.size_bytes().min(2) as u64)
    };
    decline_unless!(
        [x, out].iter().all(holds_units)
            && (holds_units(&second)
                || problem.producer == Producer::GatedNorm && has_aligned_rows(&second, 4))
            && (!weight.is_present() || has_aligned_rows(&weight, 16)),
        "every row must be dense, and aligned to {UNIT} elements"
    );
    Ok(())
}
