//! The gated delta rule, of Gated DeltaNet (GDN) and Kimi Delta Attention (KDA). For each sequence and
//! head, and each token in order:
//!
//! ```text
//! k̂ = k / sqrt(Σ k² + 1e-6)       q̂ = scale q / sqrt(Σ q² + 1e-6)
//! g = -exp(a_log) softplus(gate + dt_bias)
//! S = S diag(exp(g))                            (value_dim x key_dim)
//! S = S + sigmoid(beta) (v - S k̂) k̂ᵀ
//! out = S q̂
//! ```
//!
//! Head `h` takes q and k from key head `h / (heads / key_heads)`. GDN has one g for a head, and KDA one for
//! each element of its key. The cache's [`recurrence`](crate::cache::CacheConfig::recurrence) says which
//! it is.
//!
//! Rows, slots and speculation work as in [`ssd`](crate::ssd), whose types serve here too, by
//! [`Commit::delta`](crate::ssd::Commit::delta) and [`Materialize::delta`](crate::ssd::Materialize::delta).

mod call;
mod decode;
mod kernels;
mod partition;
mod prefill;

pub use decode::Decode;
pub use prefill::Prefill;

use crate::View;

/// The rule's inputs, before any norm or activation. They may have any strides.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// `[tokens, key_heads, key_dim]`, of the type of `v`.
    pub q: View<'a>,
    /// `[tokens, key_heads, key_dim]`, of the type of `v`.
    pub k: View<'a>,
    /// `[tokens, heads, value_dim]`, bf16 or f16.
    pub v: View<'a>,
    /// `[tokens, heads]`, or for KDA `[tokens, heads, key_dim]`, of any float type.
    pub gate: View<'a>,
    /// `[tokens, heads]`, any float type.
    pub beta: View<'a>,
    /// `[heads]`, any float type.
    pub a_log: View<'a>,
    /// `[heads]`, or for KDA `[heads, key_dim]`, of any float type.
    pub dt_bias: View<'a>,
}
