//! Which recurrence a slot is for.

/// A recurrence. It decides what the entries of a ring, or of records, hold.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recurrence {
    /// Mamba2's.
    #[default]
    Mamba2,
    /// Gated DeltaNet's: the delta rule with a gate for each head.
    Gdn,
    /// Kimi Delta Attention's: the delta rule with a gate for each element of a head's key.
    Kda,
}

impl Recurrence {
    /// Whether it is a delta rule.
    #[inline(always)]
    pub fn is_delta(self) -> bool {
        self != Self::Mamba2
    }

    /// How many decays a head has for each token.
    #[inline(always)]
    pub fn decays(self, dstate: u32) -> u32 {
        if self == Self::Kda { dstate } else { 1 }
    }
}
