//! A block for each row, an element at a time, for any type, stride and group size. Values are not
//! kept: each pass over the row makes them again.

use core::iter::StepBy;
use core::ops::Range;

use super::{Mode, Problem, Producer, Recipe, Shared, block_amax, block_sum};
use crate::isa::e4m3;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, sync};
use crate::ops::fp8::scale::Scale;
use crate::tile::{Smem, reduce};

/// Threads in a block.
pub const THREADS: u32 = 256;

type Columns = StepBy<Range<u32>>;

/// One row of the input. Only [`run`] makes one, and gives it only columns that are in range.
struct Row<'a> {
    problem: &'a Problem,
    recipe: Recipe,
    index: u32,
    inverse_rms: f32,
}

/// The kernel. The grid has a block for each padded row, and at least one.
///
/// # Safety
/// The problem must be as its fields say.
#[inline(always)]
pub unsafe fn run(problem: &Problem) {
    let Problem { producer, mode, columns, .. } = *problem;
    let (index, own) = (thread::block(), (thread::index()..columns).step_by(THREADS as usize));
    let (rule, tensor_scale) = (
        problem.rule(),
        matches!(mode, Mode::Static | Mode::Tensor).then(|| problem.tensor_scale()),
    );
    if index >= problem.rows {
        for column in own.filter(|_| index < problem.padded_rows) {
            // SAFETY: the row is one of the output's.
            unsafe { memory::store_byte(problem.out.at([index, column]), 0) };
        }
        return;
    }

    let dtype = if producer.is_norm() { problem.weight.dtype } else { problem.x.dtype };
    let recipe = Recipe { producer, dtype, is_static: problem.rounds_as_static() };
    let mut row = Row { problem, recipe, index, inverse_rms: 0.0 };
    if producer == Producer::RmsNorm {
        row.inverse_rms =
            problem.inverse_rms(block_sum([row.squares(own.clone()), 0.0, 0.0, 0.0], 1));
    } else if producer.is_norm() {
        for group in (thread::index() / WARP..columns / problem.norm_group)
            .step_by((THREADS / WARP) as usize)
        {
            let start = group * problem.norm_group;
            let squares = row.squares(
                (start + thread::lane()..start + problem.norm_group).step_by(WARP as usize),
            );
            // SAFETY: padding rows have returned.
            let squares = unsafe { problem.exchange_squares(index, reduce::warp_sum(squares)) };
            let inverse_rms = problem.inverse_rms(squares);
            if thread::lane() == 0 {
                Smem::<Shared>::whole().inverse_rms().at(group).store(inverse_rms);
            }
        }
        sync::block();
    }
    match mode {
        Mode::Squares => {}
        Mode::Token => {
            let scale = rule.scale(block_amax(row.amax(own.clone())));
            row.store_scale(thread::index() == 0, 0, scale);
            row.store(own, |value| scale.times_reciprocal(value));
        }
        Mode::Group => {
            let groups = columns.div_ceil(problem.group);
            for group in (thread::index() / WARP..groups).step_by((THREADS / WARP) as usize) {
                let start = group * problem.group;
                let own = (start + thread::lane()..columns.min(start + problem.group))
                    .step_by(WARP as usize);
                let scale = rule.scale(reduce::warp_amax(row.amax(own.clone())));
                row.store_scale(thread::lane() == 0, group, scale);
                row.store(own, |value| value / scale.value);
            }
        }
        _ => row
            .store(own, |value| tensor_scale.map_or(value, |scale| scale.times_reciprocal(value))),
    }
}

impl Row<'_> {
    #[inline(always)]
    fn combined(&self, column: u32) -> f32 {
        let (problem, at) = (self.problem, [self.index, column]);
        // SAFETY: see `Row`.
        let (x, second) =
            unsafe { (problem.x.fetch_if(true, at), problem.second.fetch_if(true, at)) };
        self.recipe.combine(x.get(), if problem.second.is_present() { second.get() } else { -0.0 })
    }

    #[inline(always)]
    fn value(&self, combined: f32, column: u32) -> f32 {
        let (problem, producer) = (self.problem, self.recipe.producer);
        let inverse_rms = match producer {
            Producer::Plain | Producer::SiluMul => return combined,
            Producer::RmsNorm => self.inverse_rms,
            _ => Smem::<Shared>::whole().inverse_rms().at(column / problem.norm_group).load(),
        };
        // SAFETY: see `Row`.
        let weight = unsafe {
            if producer.gates_last() {
                let gate = problem.second.float([self.index, column]);
                problem.gated(problem.weight.float([column % problem.norm_group]), gate)
            } else {
                problem.weight.float([column])
            }
        };
        self.recipe.normalize(combined, inverse_rms, weight)
    }

    #[inline(always)]
    fn squares(&self, columns: Columns) -> f32 {
        columns.map(|column| self.combined(column)).fold(0.0, |sum, h| math::fma(h, h, sum))
    }

    #[inline(always)]
    fn amax(&self, columns: Columns) -> f32 {
        let values = columns.map(|column| self.value(self.combined(column), column));
        values.fold(0.0, |amax, value| math::max_nan(amax, value.abs()))
    }

    #[inline(always)]
    fn store_scale(&self, is_writer: bool, group: u32, scale: Scale) {
        if is_writer {
            // SAFETY: see `Row`; the group is one of the row's.
            unsafe { memory::store(self.problem.scales.at([self.index, group]), scale.value) };
        }
    }

    /// The last pass, after which the old residual is no longer needed.
    #[inline(always)]
    fn store(&self, columns: Columns, scaled: impl Fn(f32) -> f32) {
        let problem = self.problem;
        for column in columns {
            let (at, combined) = ([self.index, column], self.combined(column));
            let value = scaled(self.value(combined, column));
            // SAFETY: see `Row`.
            unsafe {
                if problem.producer == Producer::RmsNorm && problem.second.is_present() {
                    problem.second.set_float(at, combined);
                }
                match problem.mode {
                    Mode::Unquantized => problem.out.set_float(at, value),
                    _ => memory::store_byte(problem.out.at(at), e4m3::encode(value)),
                }
            }
        }
    }
}

/// The first pass of the per-tensor mode. The grid has `given_len` blocks.
///
/// # Safety
/// The problem must be as its fields say.
#[inline(always)]
pub unsafe fn maxima(problem: &Problem) {
    let mut amax = 0.0;
    for row in (thread::block()..problem.rows).step_by(thread::blocks() as usize) {
        for column in (thread::index()..problem.columns).step_by(THREADS as usize) {
            // SAFETY: the loops' bounds.
            amax = math::max_nan(amax, unsafe { problem.x.float([row, column]) }.abs());
        }
    }
    problem.store_partial_maximum(amax);
}
