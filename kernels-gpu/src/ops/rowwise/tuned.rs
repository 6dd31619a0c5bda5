//! One pass over aligned 16-bit rows, which stay in registers between reading and writing.
//!
//! A *unit* is eight neighbouring columns: one 16-byte load. A thread takes up to four, a block's
//! width apart, and starts all its loads before it uses one. A block takes a segment of a row:
//! all that a sum or maximum is over, if the op has one.

use core::array;

use super::{Mode, NEGATIVE_ZEROS, Problem, Producer, Recipe, block_amax, block_sum};
use crate::abi::{Array, DType};
use crate::isa::target::{self, Target};
use crate::isa::{math, memory, sync, thread};
use crate::ops::fp8::scale::encode_eight;
use crate::tile::global::{load_eight, pack, pack_eight, unpack, unpack_eight};
use crate::tile::reduce::amax_of_eight;
use crate::tile::{fragment, reduce, unrolled};

/// The most threads in a block.
pub const MAX_THREADS: u32 = 1024;
/// Columns in a unit.
pub const UNIT: u32 = 8;
/// The most units that a thread takes.
pub const MAX_UNITS: u32 = 4;

/// The one size of a norm's groups, if the gate comes last.
pub const HEAD_COLUMNS: u32 = 128;

const UNITS: usize = MAX_UNITS as usize;

/// The kernels' parameter. Rows are dense and aligned, whole units long, and groups are a power of
/// two of 4 to 32 units. Only [`gated_norm_shard`] takes `squares`, and a gate aligned to just 4 bytes.
/// [`norm_then_gate`] takes either gate.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The call.
    pub problem: Problem,
    /// Units that each thread takes.
    pub units: u32,
    /// Blocks that a row takes. The grid has this many for each padded row.
    pub segments: u32,
    /// Columns in a segment: whole units and whole groups.
    pub segment_columns: u32,
}

macro_rules! kernels {
    ($($name:ident { producer: $producer:ident, is_shard: $is_shard:literal })+) => {$(
        #[doc = concat!("A kernel for [`Producer::", stringify!($producer), "`].")]
        ///
        /// # Safety
        /// The parameter must be as its documentation says.
        #[inline(always)]
        pub unsafe fn $name(params: &Params) {
            // A small input's time goes with the length of the code, so one unit has its own.
            match (params.problem.x.dtype, params.units) {
                (DType::F16, 1) => run::<$is_shard, true>(params, Producer::$producer, DType::F16),
                (DType::F16, _) => run::<$is_shard, false>(params, Producer::$producer, DType::F16),
                (_, 1) => run::<$is_shard, true>(params, Producer::$producer, DType::BF16),
                _ => run::<$is_shard, false>(params, Producer::$producer, DType::BF16),
            }
        }
    )+};
}

kernels! {
    plain { producer: Plain, is_shard: false }
    rms_norm { producer: RmsNorm, is_shard: false }
    silu_mul { producer: SiluMul, is_shard: false }
    gated_norm { producer: GatedNorm, is_shard: false }
    gated_norm_shard { producer: GatedNorm, is_shard: true }
    norm_then_gate { producer: NormThenSilu, is_shard: false }
}

/// One thread's units of one row. Only [`run`] makes one, so the row is in range.
#[derive(Clone, Copy)]
struct Units {
    row: u32,
    first_column: u32,
    units: u32,
    end_column: u32,
}

impl Units {
    #[inline(always)]
    fn column(self, unit: usize) -> u32 {
        self.first_column + unit as u32 * thread::threads() * UNIT
    }

    #[inline(always)]
    fn has(self, unit: usize) -> bool {
        (unit as u32) < self.units && self.column(unit) < self.end_column
    }

    #[inline(always)]
    fn address(self, array: &Array<2>, unit: usize, element_bytes: u64) -> u64 {
        array.at([self.row, 0]) + u64::from(self.column(unit)) * element_bytes
    }

    /// Runs `body` for each unit that some thread has.
    #[inline(always)]
    fn each_unit(self, mut body: impl FnMut(usize)) {
        unrolled::<UNITS>(|unit| {
            if unit == 0 || (unit as u32) < self.units {
                body(unit);
            }
        });
    }

    /// Starts loading the units of a 16-bit array. Those that are not there read as -0.
    #[inline(always)]
    fn load(self, array: &Array<2>, align: u32) -> [[u32; 4]; UNITS] {
        array::from_fn(|unit| match self.has(unit) && array.is_present() {
            // SAFETY: the unit is inside the row, and aligned.
            true => unsafe { load_eight(self.address(array, unit, 2), align) },
            false => [NEGATIVE_ZEROS; 4],
        })
    }

    /// The units of an f32 array plus `x`, which also replace them.
    #[inline(always)]
    fn add_to_wide(
        self,
        array: &Array<2>,
        dtype: DType,
        x: [[u32; 4]; UNITS],
    ) -> [[f32; 8]; UNITS] {
        let address = |i: usize| self.address(array, i / 2, 4) + 16 * (i as u64 % 2);
        let mut halves = [[0.0; 4]; 2 * UNITS];
        unrolled::<{ 2 * UNITS }>(|i| {
            // SAFETY: each unit is inside the row, and aligned.
            halves[i] = unsafe { memory::load_if(self.has(i / 2), address(i)) }
        });
        let mut sums = [[0.0; 8]; UNITS];
        unrolled::<{ 2 * UNITS }>(|i| {
            for j in 0..4 {
                halves[i][j] += unpack_eight(dtype, x[i / 2])[4 * (i % 2) + j];
                sums[i / 2][4 * (i % 2) + j] = halves[i][j];
            }
            if self.has(i / 2) {
                // SAFETY: as for the load.
                unsafe { memory::store(address(i), halves[i]) };
            }
        });
        sums
    }

    #[inline(always)]
    fn store_floats(self, array: &Array<2>, dtype: DType, values: &[[f32; 8]; UNITS]) {
        unrolled::<UNITS>(|unit| {
            if self.has(unit) {
                // SAFETY: the unit is inside the row, and aligned.
                unsafe {
                    memory::store(self.address(array, unit, 2), pack_eight(dtype, values[unit]))
                };
            }
        });
    }

    #[inline(always)]
    fn store_codes(self, array: &Array<2>, unit: usize, scaled: [f32; 8]) {
        if self.has(unit) {
            // SAFETY: the unit is inside the row, and aligned.
            unsafe { memory::store(self.address(array, unit, 1), encode_eight(scaled)) };
        }
    }
}

#[inline(always)]
fn run<const IS_SHARD: bool, const ONE_UNIT: bool>(
    params: &Params,
    producer: Producer,
    dtype: DType,
) {
    let problem = &params.problem;
    // Backwards, because what the previous kernel touched last is likeliest to be in L2.
    let block = thread::blocks() - 1 - thread::block();
    let segment_start = block % params.segments * params.segment_columns;
    let own = Units {
        row: block / params.segments,
        first_column: segment_start + thread::index() * UNIT,
        units: if ONE_UNIT { 1 } else { params.units },
        end_column: problem.columns.min(segment_start + params.segment_columns),
    };
    sync::prepare(own.row + own.first_column + own.end_column);
    memory::prefetch_parameter(params);
    if ONE_UNIT && producer.is_norm() && !producer.gates_last() && own.row == 0 && own.has(0) {
        // SAFETY: the unit is inside the row.
        unsafe { problem.weight.prefetch([own.first_column]) };
    }
    sync::grid_dependency_wait();

    // Read after the branches, it would take a register.
    let mode = problem.mode;
    let values = if own.row >= problem.rows {
        [[0.0; 8]; UNITS]
    } else if matches!(producer, Producer::RmsNorm | Producer::SiluMul)
        && problem.rounds_as_static()
    {
        produce::<IS_SHARD, ONE_UNIT>(problem, own, Recipe { producer, dtype, is_static: true })
    } else {
        produce::<IS_SHARD, ONE_UNIT>(problem, own, Recipe { producer, dtype, is_static: false })
    };
    match mode {
        Mode::Unquantized if producer.is_norm() => {
            own.store_floats(&problem.out, dtype, &values);
        }
        Mode::Squares if IS_SHARD => {}
        Mode::Group if ONE_UNIT => store_lone_groups(problem, own, values[0]),
        Mode::Group => store_groups(problem, own, &values),
        _ => store_with_one_scale(problem, own, &values),
    }
}

#[inline(always)]
fn combine<const IS_SHARD: bool, const ONE_UNIT: bool>(
    problem: &Problem,
    own: Units,
    recipe: Recipe,
) -> [[f32; 8]; UNITS] {
    let x = own.load(&problem.x, 16);
    if recipe.producer == Producer::RmsNorm && !recipe.is_static && problem.has_wide_residual() {
        return own.add_to_wide(&problem.second, recipe.dtype, x);
    }
    let mut values = [[0.0; 8]; UNITS];
    if recipe.producer == Producer::Plain
        || recipe.producer == Producer::RmsNorm && !problem.second.is_present()
    {
        unrolled::<UNITS>(|unit| values[unit] = unpack_eight(recipe.dtype, x[unit]));
        return values;
    }
    let second = own.load(&problem.second, if IS_SHARD { 4 } else { 16 });
    // Blackwell has no registers for the zeros of units that are skipped.
    let is_blackwell = target::has(Target::Sm90) && !target::has(Target::Sm90a);
    let skips = ONE_UNIT || !(is_blackwell && recipe.producer == Producer::GatedNorm);
    Units { units: if skips { own.units } else { MAX_UNITS }, ..own }.each_unit(|unit| {
        let (x, second) =
            (unpack_eight(recipe.dtype, x[unit]), unpack_eight(recipe.dtype, second[unit]));
        for i in 0..8 {
            values[unit][i] = recipe.combine(x[i], second[i]);
        }
    });
    if recipe.producer == Producer::RmsNorm {
        own.store_floats(&problem.second, recipe.dtype, &values);
    }
    values
}

#[inline(always)]
fn produce<const IS_SHARD: bool, const ONE_UNIT: bool>(
    problem: &Problem,
    own: Units,
    recipe: Recipe,
) -> [[f32; 8]; UNITS] {
    if !recipe.producer.is_norm() {
        return combine::<IS_SHARD, ONE_UNIT>(problem, own, recipe);
    }
    if recipe.producer.gates_last() {
        return norm_each_head(problem, own, recipe);
    }
    let load_weights = || {
        own.load(
            &Array { address: problem.weight.address, stride_bytes: [0, 2], dtype: recipe.dtype },
            16,
        )
    };
    // They are loaded as soon as there are registers for them. Only Hopper has them during the sum.
    let weights = ONE_UNIT.then(load_weights);
    let mut values = combine::<IS_SHARD, ONE_UNIT>(problem, own, recipe);
    let weights = weights.or_else(|| target::has(Target::Sm90a).then(load_weights));
    let mut squares = [0.0; UNITS];
    for i in 0..8 * UNITS {
        squares[i / 8] = math::fma(values[i / 8][i % 8], values[i / 8][i % 8], squares[i / 8]);
    }
    let mut squares = block_sum(squares, own.units);
    if IS_SHARD {
        // SAFETY: a padding row produces nothing.
        squares = unsafe { problem.exchange_squares(own.row, squares) };
    }
    let inverse_rms = problem.inverse_rms(squares);
    let weights = weights.unwrap_or_else(load_weights);
    own.each_unit(|unit| {
        unrolled::<4>(|pair| {
            let (values, weights) = (&mut values[unit], weights[unit][pair]);
            let normalized =
                recipe.normalize_pair(fragment::pair(values, pair), inverse_rms, weights);
            fragment::set_pair(values, pair, normalized);
        });
    });
    values
}

/// A head is half a warp's units, so a thread has the same columns of each of its heads.
#[inline(always)]
fn norm_each_head(problem: &Problem, own: Units, recipe: Recipe) -> [[f32; 8]; UNITS] {
    let (mut x, gates) = (own.load(&problem.x, 16), own.load(&problem.second, 16));
    // SAFETY: the weight has a head's columns, and is aligned.
    let weights: [u32; 4] =
        unsafe { memory::load(problem.weight.at([own.first_column % HEAD_COLUMNS])) };
    let mut inverse_rms = [0.0; UNITS];
    own.each_unit(|unit| {
        let (x, mut squares) = (unpack_eight(recipe.dtype, x[unit]), 0.0);
        unrolled::<8>(|i| squares = math::fma(x[i], x[i], squares));
        inverse_rms[unit] = problem.inverse_rms(reduce::group_sum(squares, HEAD_COLUMNS / UNIT));
    });
    // A pair at a time, since registers are short.
    own.each_unit(|unit| {
        unrolled::<4>(|pair| {
            let [h, gates, weights] = [x[unit][pair], gates[unit][pair], weights[pair]]
                .map(|bits| unpack(recipe.dtype, bits));
            x[unit][pair] = pack(
                recipe.dtype,
                [0, 1].map(|i| h[i] * inverse_rms[unit] * problem.gated(weights[i], gates[i])),
            );
        });
    });
    x.map(|pairs| unpack_eight(recipe.dtype, pairs))
}

/// As [`store_groups`], for a thread with one unit.
#[inline(always)]
fn store_lone_groups(problem: &Problem, own: Units, values: [f32; 8]) {
    let lanes = problem.group / UNIT;
    let scale = problem.rule().scale(reduce::group_amax(amax_of_eight(values), lanes));
    own.store_codes(&problem.out, 0, values.map(|value| scale.divide(value)));
    if own.has(0) && thread::lane() & (lanes - 1) == 0 {
        let group = own.first_column >> problem.group.trailing_zeros();
        // SAFETY: the group starts inside the row.
        unsafe { memory::store(problem.scales.at([own.row, group]), scale.value) };
    }
}

#[inline(always)]
fn store_groups(problem: &Problem, own: Units, values: &[[f32; 8]; UNITS]) {
    // Each of four lanes works out one unit's scale, and lends it to the others.
    let (lane, lanes) = (thread::lane(), problem.group / UNIT);
    let amax =
        reduce::group_amax_of_four(array::from_fn(|unit| amax_of_eight(values[unit])), lanes);
    let (own_scale, own_unit) = (problem.rule().scale(amax), lane as usize % UNITS);
    // A ragged last group may end before this lane's own column does.
    let leader = Units { first_column: own.first_column - lane % MAX_UNITS * UNIT, ..own };
    if leader.has(own_unit) && lane & (lanes - 1) < MAX_UNITS {
        let group = leader.column(own_unit) >> problem.group.trailing_zeros();
        // SAFETY: the group starts inside the row.
        unsafe { memory::store(problem.scales.at([own.row, group]), own_scale.value) };
    }
    own.each_unit(|unit| {
        let scale = own_scale.of_lane(lane & !3 | unit as u32);
        own.store_codes(&problem.out, unit, values[unit].map(|value| scale.divide(value)));
    });
}

#[inline(always)]
fn store_with_one_scale(problem: &Problem, own: Units, values: &[[f32; 8]; UNITS]) {
    let is_padding = own.row >= problem.rows;
    let scale = if problem.mode == Mode::Token {
        let mut amax = 0.0;
        unrolled::<UNITS>(|unit| {
            amax = math::max_nan(amax, amax_of_eight(values[unit]));
        });
        let scale = problem.rule().scale(block_amax(amax));
        if thread::index() == 0 && !is_padding {
            // SAFETY: each row of the input has a scale.
            unsafe { memory::store(problem.scales.at([own.row, 0]), scale.value) };
        }
        scale
    } else {
        problem.tensor_scale()
    };
    unrolled::<UNITS>(|unit| {
        if is_padding {
            own.store_codes(&problem.out, unit, [0.0; 8]);
        } else {
            own.store_codes(
                &problem.out,
                unit,
                values[unit].map(|value| scale.times_reciprocal(value)),
            );
        }
    });
}

/// The first pass of the per-tensor mode. The grid has `given_len` blocks.
///
/// # Safety
/// The problem must be as [`Params`] says, with fewer than `2^31` units.
#[inline(always)]
pub unsafe fn maxima(params: &Params) {
    const IN_FLIGHT: usize = 6;
    let problem = &params.problem;
    let (row_units, threads) = (problem.columns / UNIT, thread::blocks() * thread::threads());
    sync::grid_dependency_wait();

    let mut amax = 0.0;
    let mut first = thread::block() * thread::threads() + thread::index();
    while first < problem.rows * row_units {
        let mut units = [[0; 4]; IN_FLIGHT];
        for i in 0..IN_FLIGHT {
            let unit = first + i as u32 * threads;
            if unit < problem.rows * row_units {
                // SAFETY: the unit is inside the tensor, and aligned.
                units[i] = unsafe {
                    memory::load(problem.x.at([unit / row_units, unit % row_units * UNIT]))
                };
            }
        }
        for i in 0..IN_FLIGHT {
            amax = math::max_nan(amax, amax_of_eight(unpack_eight(problem.x.dtype, units[i])));
        }
        first += IN_FLIGHT as u32 * threads;
    }
    problem.store_partial_maximum(amax);
}
