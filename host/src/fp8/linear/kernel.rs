//! How a linear layer chooses among kernels.

use ferromamba_kernels::ops::gemm::Problem;
use ferromamba_kernels::ops::gemm::narrow::Source;

use super::LinearConfig;
use crate::runtime::driver::Launch;
use crate::runtime::plan::{Planner, Verdict};
use crate::{Device, Plan, Result};

/// A way to run a linear layer. Implement it to choose among the built-in kernels by your own rule.
pub trait LinearKernel: Send + Sync {
    /// What errors call it.
    fn name(&self) -> String;

    /// Whether a device of this compute capability can run it, or why not. `None` asks whether any
    /// device can.
    fn is_supported(
        &self,
        compute_capability: Option<(u32, u32)>,
    ) -> std::result::Result<(), String>;

    /// Whether it can run this layer, or why not.
    fn can_implement(&self, config: &LinearConfig) -> std::result::Result<(), String>;

    /// Plans one call. [`Error::Unsupported`](crate::Error::Unsupported) passes the call to the
    /// layer's next kernel, as when a tensor turns out to be misaligned.
    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>>;
}

/// One call of a layer, whose arguments have been checked.
pub struct LinearCall<'a> {
    pub(super) config: LinearConfig,
    pub(super) planner: Planner<'a>,
    pub(super) problem: Problem,
    /// For activations that are not yet quantised: their source, if a kernel could take that, and the
    /// launches that would make them.
    pub(super) unquantized: Option<(Option<Source>, Vec<Launch>)>,
}

impl<'a> LinearCall<'a> {
    /// The layer.
    pub fn config(&self) -> &LinearConfig {
        &self.config
    }

    /// Rows of the input.
    pub fn tokens(&self) -> usize {
        self.problem.m as usize
    }

    pub(super) fn device(&self) -> &'a Device {
        self.planner.stream().device()
    }

    /// The plan that quantises, if need be, and then runs `product`.
    ///
    /// # Safety
    /// `product` must meet its kernel's contract, using only this call's arrays.
    pub(super) unsafe fn quantize_and(&self, product: Launch) -> Plan<'a> {
        let quantize = self.unquantized.iter().flat_map(|(_, launches)| launches.iter().cloned());
        // SAFETY: `product` meets its contract with this call's arrays, and the quantiser checked its own.
        unsafe { self.planner.clone().finish(quantize.chain([product]).collect()) }
    }
}

/// Two kernels, of which each call takes one by its number of tokens.
#[derive(Clone, Debug)]
pub struct DynamicKernel<Base, Fallback> {
    base: Base,
    fallback: Fallback,
    threshold: usize,
}

impl<Base: LinearKernel, Fallback: LinearKernel> DynamicKernel<Base, Fallback> {
    /// Calls with fewer than `threshold` tokens take `base`. The rest, and all in batch-invariant
    /// mode, take `fallback`.
    pub fn new(base: Base, fallback: Fallback, threshold: usize) -> Self {
        Self { base, fallback, threshold }
    }
}

fn both(base: Verdict, fallback: Verdict, verb: &str) -> Verdict {
    let refusal =
        |(part, verdict): (&str, Verdict)| Some(format!("{part} {verb} due to {}", verdict.err()?));
    let refusals: Vec<_> =
        [("base", base), ("fallback", fallback)].into_iter().filter_map(refusal).collect();
    if refusals.is_empty() { Ok(()) } else { Err(refusals.join("; ")) }
}

impl<Base: LinearKernel, Fallback: LinearKernel> LinearKernel for DynamicKernel<Base, Fallback> {
    fn name(&self) -> String {
        format!("{} or {}", self.base.name(), self.fallback.name())
    }

    fn is_supported(&self, capability: Option<(u32, u32)>) -> Verdict {
        both(
            self.base.is_supported(capability),
            self.fallback.is_supported(capability),
            "is not supported",
        )
    }

    fn can_implement(&self, config: &LinearConfig) -> Verdict {
        both(
            self.base.can_implement(config),
            self.fallback.can_implement(config),
            "cannot implement",
        )
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> Result<Plan<'a>> {
        if call.tokens() < self.threshold && !call.config.batch_invariant {
            self.base.plan(call)
        } else {
            self.fallback.plan(call)
        }
    }
}
