//! Groups of `wgmma`s, with the fences and pins that they need.

use super::fragment::Fragment;
use crate::isa::wgmma;

/// An accumulator that the tensor cores are writing. Only [`Self::wait`] gives it back.
#[must_use]
pub struct InFlight<'a, const REGISTERS: usize>(&'a mut [f32; REGISTERS]);

/// Starts the products that `issue` makes into `accumulator`, as one group.
#[inline(always)]
pub fn start<const REGISTERS: usize>(
    accumulator: &mut [f32; REGISTERS],
    issue: impl FnOnce(&mut [f32; REGISTERS]),
) -> InFlight<'_, REGISTERS> {
    wgmma::pin_accumulator(accumulator);
    wgmma::fence();
    issue(accumulator);
    wgmma::commit();
    InFlight(accumulator)
}

/// Starts one product for each of A's fragments, as one group. `issue` also gets the step.
#[inline(always)]
pub fn start_from_registers<const REGISTERS: usize, const STEPS: usize>(
    accumulator: &mut [f32; REGISTERS],
    mut a: [Fragment; STEPS],
    issue: impl Fn(&mut [f32; REGISTERS], Fragment, u32),
) -> InFlight<'_, REGISTERS> {
    for step in 0..STEPS {
        wgmma::pin_fragment(&mut a[step]);
    }
    start(accumulator, |accumulator| {
        for step in 0..STEPS {
            issue(accumulator, a[step], step as u32);
        }
    })
}

impl<'a, const REGISTERS: usize> InFlight<'a, REGISTERS> {
    /// Starts one more group into the same accumulator, with no wait for those before it.
    #[inline(always)]
    pub fn extend(&mut self, issue: impl FnOnce(&mut [f32; REGISTERS])) {
        wgmma::fence();
        issue(self.0);
        wgmma::commit();
    }

    /// Waits for this group, leaving the `LATER` groups started after it running.
    #[inline(always)]
    pub fn wait<const LATER: usize>(self) -> &'a mut [f32; REGISTERS] {
        wgmma::wait::<LATER>();
        wgmma::pin_accumulator(self.0);
        self.0
    }
}
