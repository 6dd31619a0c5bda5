//! Which cards a build of a kernel is for.

/// A PTX target. Each has all the instructions of those before it.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// Ampere and every later card.
    Sm80,
    /// Ada and every later card, which have e4m3.
    Sm89,
    /// Hopper and every later card.
    Sm90,
    /// Hopper alone, which has `wgmma`.
    Sm90a,
}

impl Target {
    /// PTX's name for it.
    pub fn name(self) -> &'static str {
        ["sm_80", "sm_89", "sm_90", "sm_90a"][self as usize]
    }

    /// Whether a card of this compute capability can load such a build.
    pub fn runs_on(self, capability: (u32, u32)) -> bool {
        match self {
            Self::Sm80 => capability >= (8, 0),
            Self::Sm89 => capability >= (8, 9),
            Self::Sm90 => capability >= (9, 0),
            Self::Sm90a => capability == (9, 0),
        }
    }

    /// Those compute capabilities, in words.
    pub fn capabilities(self) -> &'static str {
        ["8.0 or more", "8.9 or more", "9.0 or more", "9.0"][self as usize]
    }
}

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    /// The PTX build defines this for each target, so that a branch on it folds away.
    fn ferromamba_target() -> u32;
}

/// Whether the running build has the instructions of `target`.
#[inline(always)]
pub fn has(target: Target) -> bool {
    instruction!(ptx: ferromamba_target() >= target as u32, model: TARGET.get() >= target)
}
