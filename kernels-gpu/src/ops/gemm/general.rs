//! The product in f32, for any size, stride and alignment. A block takes a tile of 64 x 64, and a
//! thread 4 x 4 of that.

use super::Problem;
use crate::abi::{Array, DType};
use crate::isa::e4m3;
use crate::isa::{math, memory, sync, thread};
use crate::ops::fp8::BLOCK;
use crate::tile::{Smem, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The side of a block's tile.
pub const TILE: u32 = 64;

/// Values of K that are staged at a time.
const DEPTH: u32 = 32;

/// An operand's staged values, by K and then by row, with padding that spreads K over the banks.
type Staged = [[f32; TILE as usize + 4]; DEPTH as usize];

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// A.
        activations: Staged,
        /// W.
        weights: Staged,
    }
}

/// The kernel. The grid has a block for each tile.
///
/// # Safety
/// The problem must be as its fields say.
#[inline(always)]
pub unsafe fn run(problem: &Problem) {
    let shared = Smem::<Shared>::whole();
    let down = problem.m.div_ceil(TILE);
    let (first_token, first_feature) =
        (thread::block() % down * TILE, thread::block() / down * TILE);
    let (row, column) = (thread::index() / 16 * 4, thread::index() % 16 * 4);

    let mut sums = [0.0; 16];
    for k_block in 0..problem.k.div_ceil(BLOCK) {
        let mut partial = [0.0; 16];
        for first_k in
            (k_block * BLOCK..problem.k.min((k_block + 1) * BLOCK)).step_by(DEPTH as usize)
        {
            let Problem { activations, weights, m, n, k, .. } = problem;
            // SAFETY: both matrices have the problem's sizes.
            unsafe {
                stage(shared.activations(), activations, [*m, *k], [first_token, first_k]);
                stage(shared.weights(), weights, [*n, *k], [first_feature, first_k]);
            }
            sync::block();
            for k in 0..DEPTH {
                let a: [f32; 4] = shared.activations().at(k).at(row).offset(0).load();
                let w: [f32; 4] = shared.weights().at(k).at(column).offset(0).load();
                for i in 0..16 {
                    partial[i] = math::fma(a[i / 4], w[i % 4], partial[i]);
                }
            }
            sync::block();
        }
        let weight_scale = match problem.block_scales.is_present() {
            // SAFETY: the tile starts inside the weights.
            true => unsafe { problem.block_scales.float([first_feature / BLOCK, k_block]) },
            false => 1.0,
        };
        for i in 0..4 {
            let token = first_token + row + i as u32;
            // SAFETY: only tokens that exist are read.
            let token_scale =
                unsafe { problem.activation_scales.fetch_if(token < problem.m, [token, k_block]) };
            let token_scale =
                if problem.activation_scales.is_present() { token_scale.get() } else { 1.0 };
            for j in 4 * i..4 * i + 4 {
                sums[j] = math::fma(token_scale * weight_scale, partial[j], sums[j]);
            }
        }
    }

    for j in 0..4 {
        let feature = first_feature + column + j as u32;
        let (scale, bias) = problem.affine(feature);
        for i in 0..4 {
            let token = first_token + row + i as u32;
            if token < problem.m && feature < problem.n {
                // SAFETY: just checked.
                unsafe {
                    problem.out.set_float([token, feature], math::fma(sums[4 * i + j], scale, bias))
                };
            }
        }
    }
}

/// Widens part of a matrix into shared memory, with zeros past its edges.
///
/// # Safety
/// `matrix` must have `shape`.
#[inline(always)]
unsafe fn stage(staged: Smem<Staged>, matrix: &Array<2>, shape: [u32; 2], corner: [u32; 2]) {
    let k = thread::index() % DEPTH;
    for pass in 0..TILE * DEPTH / THREADS {
        let row = pass * (THREADS / DEPTH) + thread::index() / DEPTH;
        let at = [corner[0] + row, corner[1] + k];
        let is_inside = at[0] < shape[0] && at[1] < shape[1];
        // SAFETY: only an element inside the matrix is read.
        staged.at(k).at(row).store(unsafe {
            match matrix.dtype {
                DType::F8E4M3 => {
                    e4m3::decode(memory::load_narrow(matrix.at(at), is_inside.into()) as u8)
                }
                _ => matrix.fetch_if(is_inside, at).get(),
            }
        });
    }
}
