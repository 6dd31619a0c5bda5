//! How the matrix products are launched, for every type of operands.

mod choice;
mod mma;
mod narrow;
mod wide;

pub use choice::Choice;
use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{GEMM_GENERAL, GEMM_NARROW, GEMM_WIDE};
use ferromamba_kernels::isa::tensor_map::{TensorMap, TensorMapSpec};
use ferromamba_kernels::ops::gemm::{self, Operand, Problem, general};
pub use narrow::normed;

use crate::runtime::driver::{Launch, card};
use crate::runtime::plan::{Verdict, decline_unless, grid, needs_aligned_rows, suits_tma};
use crate::{DType, Device, Result};

/// The general kernel, which needs nothing of the problem's arrays.
pub fn general(problem: Problem) -> Result<Launch> {
    let blocks = grid("out", &[problem.m, problem.n].map(|extent| extent.div_ceil(general::TILE)))?;
    Ok(Launch::new(&GEMM_GENERAL, blocks, problem))
}

/// What the narrow and the wide kernels need of a card.
pub fn wgmma_runs_on(capability: (u32, u32)) -> Verdict {
    let entries = [&GEMM_NARROW[0].1.entry, &GEMM_WIDE[0].1.entry];
    entries.into_iter().try_for_each(|entry| card::target_on(entry, capability).map(drop))
}

/// What the tuned kernels need of a layer, so that its operands' rows can be aligned to 16 bytes, and its
/// outputs' to 4.
pub fn tuned_takes(n: usize, k: usize, operands: DType) -> Verdict {
    let unit = 16 / operands.size_bytes();
    decline_unless!(k.is_multiple_of(unit), "k must be a multiple of {unit}, not {k}");
    decline_unless!(n.is_multiple_of(2), "n must be even, not {n}");
    Ok(())
}

/// What the tuned kernels need of a call, given what its two operands are called.
pub fn tuned_reaches(problem: &Problem, [x, weight]: [&str; 2]) -> Verdict {
    suits_tma(x, &problem.activations)?;
    suits_tma(weight, &problem.weights)?;
    let stride = problem.out.stride_bytes[0];
    decline_unless!(
        stride < TensorMapSpec::STRIDE_LIMIT_BYTES,
        "`out` has rows {stride} bytes apart"
    );
    needs_aligned_rows("out", &problem.out, 4)
}

/// What a product reads and writes.
fn bytes(&Problem { m, n, k, activations, weights, .. }: &Problem) -> f32 {
    let [m, n, k] = [m, n, k].map(|extent| extent as f32);
    (m * activations.dtype.size_bytes() as f32 + n * weights.dtype.size_bytes() as f32) * k
        + 2.0 * m * n
}

fn encode(device: &Device, matrix: &Array<2>, shape: [u32; 2], box_rows: u32) -> Result<TensorMap> {
    device.driver().encode(&gemm::map_spec(matrix, shape, box_rows))
}

fn operand(device: &Device, matrix: &Array<2>, shape: [u32; 2], box_rows: u32) -> Result<Operand> {
    let map = |rows: u32| match (1..=shape[0]).contains(&rows) {
        true => encode(device, matrix, shape, rows),
        false => Ok(TensorMap::ABSENT),
    };
    Ok(Operand { whole_box: map(box_rows)?, last_box: map(shape[0] % box_rows)? })
}
