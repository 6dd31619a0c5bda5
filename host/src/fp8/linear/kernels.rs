//! The built-in kernels of the linear layer, and what each accepts.

use ferromamba_kernels::entry::GEMM_GENERAL;
use ferromamba_kernels::ops::gemm::narrow::MAX_FUSED_TOKENS;

use super::LinearConfig;
use super::kernel::{LinearCall, LinearKernel};
use crate::fp8::{BLOCK, Scaling};
use crate::gemm::{self, narrow, wide};
use crate::runtime::driver::card;
use crate::runtime::plan::{ACTIVATIONS, Verdict, decline_unless, has_aligned_rows};
use crate::{DType, Error, Plan, Result};

const OPERANDS: [&str; 2] = ["x.codes", "weight.codes"];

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
        let runs_on = |capability| card::target_on(&GEMM_GENERAL.entry, capability).map(drop);
        compute_capability.map_or(Ok(()), runs_on)
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        takes_scaling(config)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        check(self, call, || Ok(()))?;
        // SAFETY: the call's arrays were checked, and the kernel needs nothing more of them.
        Ok(unsafe { call.quantize_and(gemm::general(call.problem)?) })
    }
}

/// For many tokens on Hopper: persistent blocks, TMA multicast, and a tile size from a cost model.
/// It is batch-invariant.
#[derive(Clone, Debug, Default)]
pub struct PersistentKernel {
    forced: Option<[u32; 2]>,
}

impl PersistentKernel {
    /// The kernel with each of its tile sizes forced.
    #[cfg(feature = "cli")]
    pub(crate) fn variants() -> impl Iterator<Item = Self> {
        wide::tiles(DType::F8E4M3).map(|tile| Self { forced: Some(tile) })
    }
}

impl LinearKernel for PersistentKernel {
    fn name(&self) -> String {
        let tile = self.forced.map(|tile| format!(" with tiles of {tile:?}"));
        format!("the persistent kernel{}", tile.unwrap_or_default())
    }

    fn is_supported(&self, compute_capability: Option<(u32, u32)>) -> Verdict {
        compute_capability.map_or(Ok(()), gemm::tuned_runs_on)
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        tuned_takes(config)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        check(self, call, || gemm::tuned_reaches(&call.problem, OPERANDS))?;
        // SAFETY: `check` covers the kernel's needs, and the maps are of the call's arrays.
        Ok(unsafe { call.quantize_and(wide::launch(call.device(), call.problem, self.forced)?) })
    }
}

/// For few tokens on Hopper: operands swapped for up to 32, K split over a cluster and summed in a
/// fixed order, and for the fewest tokens the quantiser fused in. The split follows the batch, so it is
/// not batch-invariant.
#[derive(Clone, Debug, Default)]
pub struct SwapAbKernel {
    forced_split: Option<u32>,
}

impl SwapAbKernel {
    /// The kernel with each of its splits forced.
    #[cfg(feature = "cli")]
    pub(crate) fn variants() -> impl Iterator<Item = Self> {
        (1..=ferromamba_kernels::ops::gemm::narrow::MAX_SPLIT)
            .map(|split| Self { forced_split: Some(split) })
    }
}

/// The activations, if the kernel can quantise them itself.
fn fusable(call: &LinearCall<'_>) -> Option<narrow::Fused> {
    let x = call.unquantized.as_ref()?.0.as_ref()?;
    let is_grouped = matches!(call.config.activation_scaling, Scaling::PerGroup(_));
    let is_few = call.problem.m <= MAX_FUSED_TOKENS;
    (is_few && is_grouped && ACTIVATIONS.contains(&x.dtype) && has_aligned_rows(x, 16))
        .then_some((*x, call.config.ue8m0))
}

impl LinearKernel for SwapAbKernel {
    fn name(&self) -> String {
        let split = self.forced_split.map(|split| format!(" with K split {split} ways"));
        format!("the swap-AB kernel{}", split.unwrap_or_default())
    }

    fn is_supported(&self, compute_capability: Option<(u32, u32)>) -> Verdict {
        compute_capability.map_or(Ok(()), gemm::tuned_runs_on)
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        tuned_takes(config)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        check(self, call, || {
            decline_unless!(!call.config.batch_invariant, "it is not batch-invariant");
            gemm::tuned_reaches(&call.problem, OPERANDS)
        })?;
        let fused = fusable(call);
        let launch = narrow::launch(call.device(), call.problem, self.forced_split, fused)?;
        // SAFETY: `check` and `fusable` cover the kernel's needs, and it uses the call's arrays.
        Ok(unsafe {
            if fused.is_some() {
                call.planner.clone().finish(vec![launch])
            } else {
                call.quantize_and(launch)
            }
        })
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

fn tuned_takes(config: &LinearConfig) -> Verdict {
    gemm::tuned_takes(config.n, config.k, DType::F8E4M3).and_then(|()| takes_scaling(config))
}
