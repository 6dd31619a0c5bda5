//! The built-in kernels of the linear layer: what each accepts, and how it is launched.

mod persistent;
mod swap_ab;

use ferromamba_kernels::abi::{Array, TensorMap};
use ferromamba_kernels::entry::GEMM_GENERAL;
use ferromamba_kernels::ops::fp8::gemm::{self, Problem, general};
pub use persistent::PersistentKernel;
pub use swap_ab::{SwapAbKernel, swap_ab_threshold};

use super::LinearConfig;
use super::kernel::{LinearCall, LinearKernel};
use crate::driver::Launch;
use crate::fp8::{BLOCK, Scaling};
use crate::plan::{Verdict, decline_unless, grid, suits_tma};
use crate::{Error, Plan, Result};

/// For any size, stride and alignment, on Ampere and newer. It multiplies in f32, without the
/// tensor cores, and is batch-invariant.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GeneralKernel {}

impl LinearKernel for GeneralKernel {
    fn name(&self) -> String {
        "the general kernel".into()
    }

    fn is_supported(&self, compute_capability: Option<(u32, u32)>) -> Verdict {
        let (major, minor) = compute_capability.unwrap_or((8, 0));
        decline_unless!(major >= 8, "it needs compute capability 8.0 or more, not {major}.{minor}");
        Ok(())
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        takes_scaling(config)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        check(self, call, || Ok(()))?;
        let Problem { m, n, .. } = call.problem;
        let blocks = grid("out", &[m, n].map(|extent| extent.div_ceil(general::TILE)))?;
        // SAFETY: the call's arrays were checked, and the kernel needs nothing more of them.
        Ok(unsafe { call.quantize_and(Launch::new(&GEMM_GENERAL, blocks, call.problem)) })
    }
}

/// Asks a kernel every question about a call. A kernel that wraps it may not have.
fn check(
    kernel: &impl LinearKernel,
    call: &LinearCall<'_>,
    suits_call: impl FnOnce() -> Verdict,
) -> Result<()> {
    (kernel.is_supported(Some(call.device().info().compute_capability)))
        .and_then(|()| kernel.can_implement(&call.config))
        .and_then(|()| suits_call())
        .map_err(|reason| Error::unsupported(kernel.name(), reason))
}

fn takes_scaling(config: &LinearConfig) -> Verdict {
    if let Scaling::PerGroup(size) = config.activation_scaling {
        decline_unless!(size == BLOCK, "it takes activations in groups of {BLOCK}, not {size}");
    }
    Ok(())
}

/// What both tuned kernels need of a layer, so that its rows can be aligned to 16 bytes.
fn tuned_takes(config: &LinearConfig) -> Verdict {
    let LinearConfig { n, k, .. } = *config;
    decline_unless!(k.is_multiple_of(16), "k must be a multiple of 16, not {k}");
    decline_unless!(n.is_multiple_of(8), "n must be a multiple of 8, not {n}");
    takes_scaling(config)
}

/// What both tuned kernels need of a call.
fn tuned_reaches(problem: &Problem) -> Verdict {
    suits_tma("x.codes", &problem.activations)?;
    suits_tma("weight.codes", &problem.weights)?;
    suits_tma("out", &problem.out)
}

fn encode(
    call: &LinearCall<'_>,
    matrix: &Array<2>,
    shape: [u32; 2],
    box_rows: u32,
) -> Result<TensorMap> {
    call.device().driver().encode(&gemm::map_spec(matrix, shape, box_rows))
}
