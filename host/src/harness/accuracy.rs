//! Relative errors in the 2-norm, and the bounds that results are held to.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};

use super::HostTensor;

/// The sums of squares behind one relative error.
#[derive(Clone, Copy, Debug, Default)]
struct Squares {
    error: f64,
    reference: f64,
}

impl Squares {
    fn add(&mut self, other: Self) {
        self.error += other.error;
        self.reference += other.reference;
    }

    fn relative(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.reference).sqrt() }
    }
}

/// Compares a tensor with its reference, as a whole and in slices such as tokens and heads.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    whole: Squares,
    slices: BTreeMap<(&'static str, usize), Squares>,
}

impl Comparison {
    /// Adds a run of `(result, reference)` that lies in each of `slices`. A value that is not finite
    /// must match, taking all NaNs as equal; otherwise the error is infinite.
    pub fn add(&mut self, slices: &[(&'static str, usize)], run: impl Iterator<Item = (f32, f32)>) {
        let mut squares = Squares::default();
        for (result, reference) in run {
            if result.is_finite() && reference.is_finite() {
                squares.error += (f64::from(result) - f64::from(reference)).powi(2);
                squares.reference += f64::from(reference).powi(2);
            } else if result != reference && !(result.is_nan() && reference.is_nan()) {
                squares.error = f64::INFINITY;
            }
        }
        self.whole.add(squares);
        for &slice in slices {
            self.slices.entry(slice).or_default().add(squares);
        }
    }

    /// Compares two matrices of one shape, row by row.
    pub fn by_row(result: &HostTensor, reference: &HostTensor) -> Self {
        let (mut comparison, columns) = (Self::default(), reference.shape[1]);
        for row in 0..reference.shape[0] {
            let run = row * columns..(row + 1) * columns;
            comparison.add(&[("row", row)], result.values(run.clone()).zip(reference.values(run)));
        }
        comparison
    }

    /// Compares two tensors of `[outer, heads, ..]`, along both of those axes.
    pub fn by_head(outer: &'static str, result: &HostTensor, reference: &HostTensor) -> Self {
        let (heads, len) = (result.shape[1], result.shape[2..].iter().product::<usize>());
        let mut comparison = Self::default();
        for index in 0..result.shape[0] * heads {
            let run = index * len..(index + 1) * len;
            let pairs = result.values(run.clone()).zip(reference.values(run));
            comparison.add(&[(outer, index / heads), ("head", index % heads)], pairs);
        }
        comparison
    }

    /// The error over the whole tensor.
    pub fn error(&self) -> f64 {
        self.whole.relative()
    }

    /// Holds the errors to `bound`, to which each slice and the whole add `factor` times their
    /// error in `rounding`, if that is given.
    pub fn check(
        &self,
        tensor: &'static str,
        bound: Bound,
        rounding: Option<(f64, &Self)>,
    ) -> Result<Measured> {
        let (error, none) = (self.error(), Self::default());
        let (factor, rounding) = rounding.unwrap_or((0.0, &none));
        let limit = bound.whole + factor * rounding.error();
        ensure!(error <= limit, "{tensor} is off by {error:.2e}, and the bound is {limit:.2e}");
        for (slice @ (axis, index), squares) in &self.slices {
            let allowance = rounding.slices.get(slice).map_or(0.0, |squares| squares.relative());
            let (error, limit) = (squares.relative(), bound.slice + factor * allowance);
            ensure!(
                error <= limit,
                "{axis} {index} of {tensor} is off by {error:.2e}, and the bound is {limit:.2e}"
            );
        }
        Ok(Measured { tensor, error })
    }
}

/// The most relative error that a result may have.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub whole: f64,
    /// For the worst single slice.
    pub slice: f64,
}

impl Bound {
    /// For the recurrence's outputs, and for its state before that is rounded for storing.
    pub const SSM: Self = Self { whole: 3e-3, slice: 1e-2 };

    /// The same for the delta rule.
    pub const DELTA: Self = Self { whole: 4e-3, slice: 1.2e-2 };

    /// For a whole layer in bf16 against f32, over each tensor.
    pub const LAYER: f64 = 2e-2;

    /// The bound against a peer's result, which is itself `peer_error` from the truth.
    pub fn against_peer(self, peer_error: f64) -> Self {
        Self { whole: self.whole + 2.0 * peer_error, slice: self.slice + 2.0 * peer_error }
    }
}

/// A tensor's error, which was within its bound.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    pub tensor: &'static str,
    pub error: f64,
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.1e}", self.tensor, self.error)
    }
}

/// Lists errors on one line.
pub fn summary(errors: &[Measured]) -> String {
    errors.iter().map(Measured::to_string).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(tokens: &[(f32, f32)]) -> bool {
        let mut comparison = Comparison::default();
        for (token, &pair) in tokens.iter().enumerate() {
            comparison.add(&[("token", token)], [pair].into_iter());
        }
        comparison.check("out", Bound::SSM, None).is_ok()
    }

    #[test]
    fn a_wrong_token_cannot_hide_among_right_ones() {
        assert!(passes(&[(1000.0, 1000.0), (1.005, 1.0)]));
        assert!(!passes(&[(1000.0, 1000.0), (1.02, 1.0)]));
        assert!(!passes(&[(1000.0, 1000.0), (1e-9, 0.0)]));
        assert!(!passes(&[(1.005, 1.0)]));
    }

    #[test]
    fn a_nan_must_be_where_the_reference_has_one() {
        assert!(passes(&[(f32::NAN, f32::NAN), (f32::INFINITY, f32::INFINITY)]));
        assert!(!passes(&[(f32::NAN, 1.0)]));
        assert!(!passes(&[(1.0, f32::NAN)]));
    }
}
