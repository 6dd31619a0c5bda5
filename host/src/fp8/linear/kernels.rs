//! The built-in kernels of the linear layer, and what each accepts.

use ferromamba_kernels::entry::GEMM_GENERAL;

use super::LinearConfig;
use super::kernel::{LinearCall, LinearKernel};
use crate::fp8::{BLOCK, Scaling};
use crate::gemm::{self, Choice};
use crate::runtime::driver::card;
use crate::runtime::plan::{Verdict, decline_unless};
use crate::{DType, Error, Plan, Result};

/// What every kernel needs of a card.
fn runs_on(capability: (u32, u32)) -> Verdict {
    card::target_on(&GEMM_GENERAL.entry, capability).map(drop)
}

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

/// Defines a kernel that takes the best of some of the tuned ones' choices.
macro_rules! tuned_kernel {
    ($kernel:ident, $needs_wgmma:literal, |$own:pat_param| $name:expr, |$call:ident| $choices:expr) => {
        impl LinearKernel for $kernel {
            fn name(&self) -> String {
                let $own = self;
                $name.to_string()
            }

            fn is_supported(&self, compute_capability: Option<(u32, u32)>) -> Verdict {
                compute_capability
                    .map_or(Ok(()), if $needs_wgmma { gemm::wgmma_runs_on } else { runs_on })
            }

            fn can_implement(&self, config: &LinearConfig) -> Verdict {
                decline_unless!(
                    !($needs_wgmma && config.weight_only),
                    "it takes only quantised activations"
                );
                tuned_takes(config)
            }

            fn plan<'a>(&self, $call: &LinearCall<'a>) -> Result<Plan<'a>> {
                #[allow(unused_variables, reason = "only some kernels have fields")]
                let $own = self;
                plan_best(self, $call, $choices)
            }
        }
    };
}

/// For many tokens on Hopper: persistent blocks, TMA multicast, and a tile size from a cost model.
/// It is batch-invariant.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PersistentKernel {}

tuned_kernel!(PersistentKernel, true, |_| "the persistent kernel", |call| Choice::wide(
    DType::F8E4M3
));

/// For few tokens on Hopper: operands swapped for up to 32, K split over a cluster and summed in a
/// fixed order, and for the fewest tokens the quantiser fused in. The split follows the batch, so it is
/// not batch-invariant.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SwapAbKernel {}

tuned_kernel!(SwapAbKernel, true, |_| "the swap-AB kernel", |call| Choice::narrow_for(
    &call.problem
));

/// Whichever of those two the cost model prefers for each call, or where they cannot run, of their twins on `mma`.
pub(super) struct FasterKernel;

tuned_kernel!(FasterKernel, false, |_| "the tuned kernels", |call| {
    Choice::all_for(&call.problem, call.config.batch_invariant, call.device().info())
});

/// One choice, whatever the call.
#[cfg(feature = "cli")]
pub(crate) struct ForcedKernel(pub Choice);

#[cfg(feature = "cli")]
tuned_kernel!(ForcedKernel, false, |ForcedKernel(choice)| choice, |call| std::iter::once(*choice));

fn plan_best<'a>(
    kernel: &impl LinearKernel,
    call: &LinearCall<'a>,
    choices: impl Iterator<Item = Choice>,
) -> Result<Plan<'a>> {
    let source = call.unquantized.as_ref().and_then(|(source, _)| *source);
    let choice = Choice::best(choices, &call.problem, source.as_ref(), call.device().info());
    check(kernel, call, || {
        let is_invariant = choice.is_batch_invariant();
        decline_unless!(is_invariant || !call.config.batch_invariant, "it is not batch-invariant");
        gemm::tuned_reaches(
            &call.problem,
            [if call.config.weight_only { "x" } else { "x.codes" }, "weight.codes"],
        )
    })?;
    let fused = source.filter(|source| choice.fuses(source, call.problem.m));
    let launch = choice.launch(call.device(), call.problem, fused)?;
    // SAFETY: `check` covers the kernel's needs, a source is one that it can take, and it uses the call's arrays.
    Ok(unsafe {
        match fused {
            Some(_) => call.planner.clone().finish(vec![launch]),
            None => call.quantize_and(launch),
        }
    })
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
