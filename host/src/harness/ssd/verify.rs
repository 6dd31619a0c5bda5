//! Holds a call's results to the reference.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{Case, LiveRow, Model, Outcome, reference};
use crate::DType;
use crate::harness::HostTensor;
use crate::harness::accuracy::{Bound, Comparison, Measured};

/// A stored state may add this many times the error of rounding the reference's.
const ROUNDING_FACTOR: f64 = 1.1;

impl Case {
    /// Checks every output and every slot.
    pub fn verify(&self, outcome: &Outcome) -> Result<Vec<Measured>> {
        self.verify_heads(outcome, &(0..self.model().heads).collect::<Vec<_>>())
    }

    /// As [`Self::verify`], except that the other heads' values need only be finite.
    pub fn verify_sample(&self, outcome: &Outcome, heads: &[usize]) -> Result<Vec<Measured>> {
        for (name, tensor) in [("out", &outcome.out), ("state", &outcome.pool)] {
            let is_finite = (0..tensor.len()).into_par_iter().all(|i| tensor.get(i).is_finite());
            ensure!(is_finite, "{name} is unwritten or not finite");
        }
        self.verify_heads(outcome, heads)
    }

    fn verify_heads(&self, outcome: &Outcome, sample: &[usize]) -> Result<Vec<Measured>> {
        self.verify_untouched(outcome)?;
        let Model { heads, headdim, dstate, .. } = self.model();
        let (mut out, mut state, mut rounding) = <(Comparison, Comparison, Comparison)>::default();
        for row in self.live_rows() {
            let scans: Vec<_> =
                sample.par_iter().map(|&head| reference::scan(self, &row, head)).collect();
            for (&head, scan) in sample.iter().zip(scans) {
                for (token, expected) in row.tokens.clone().zip(scan.out.chunks(headdim)) {
                    let slices = [("token", token), ("head", head)];
                    out.add(&slices, paired(&outcome.out, token * heads + head, expected));
                }
                for (&(_, slot), expected) in row.stores.iter().zip(&scan.states) {
                    let slices = [("slot", slot), ("head", head)];
                    state.add(&slices, paired(&outcome.pool, slot * heads + head, expected));
                    if self.pool.dtype != DType::F32 {
                        let rounded =
                            HostTensor::from_fn(self.pool.dtype, &[headdim * dstate], |i| {
                                expected[i]
                            });
                        rounding.add(&slices, paired(&rounded, 0, expected));
                    }
                }
            }
        }
        Ok(vec![
            out.check("out", Bound::SSM, None)?,
            state.check("state", Bound::SSM, Some((ROUNDING_FACTOR, &rounding)))?,
        ])
    }

    /// Checks every output, and no state.
    pub fn verify_outputs(&self, out: &HostTensor) -> Result<Measured> {
        let (Model { heads, headdim, .. }, mut comparison) = (self.model(), Comparison::default());
        self.verify_untouched(&Outcome { out: out.clone(), pool: self.pool.clone() })?;
        for row in self.live_rows() {
            let scans: Vec<_> = (0..heads)
                .into_par_iter()
                .map(|head| reference::scan(self, &row, head).out)
                .collect();
            for (head, scan) in scans.iter().enumerate() {
                for (token, expected) in row.tokens.clone().zip(scan.chunks(headdim)) {
                    comparison.add(
                        &[("token", token), ("head", head)],
                        paired(out, token * heads + head, expected),
                    );
                }
            }
        }
        comparison.check("out", Bound::SSM, None)
    }

    /// The reference's `[1, heads, headdim, dstate]` after a good row's first `count` tokens.
    pub fn state_after(&self, row: usize, count: usize) -> HostTensor {
        let start = self.cu_seqlens[row] as usize;
        let continues = self.has_initial_states.as_ref().is_some_and(|all| all[row] != 0);
        let source = continues.then_some(self.state_indices[row] as usize);
        let row = LiveRow { tokens: start..start + count, source, stores: vec![(count, 0)] };
        let heads: Vec<_> = (0..self.model().heads)
            .into_par_iter()
            .flat_map(|head| reference::scan(self, &row, head).states)
            .collect();
        HostTensor::new(&[&[1], &self.pool.shape[1..]].concat(), &heads.concat())
    }

    /// The reference's outputs for a batch of one sequence.
    pub fn reference_outputs(&self) -> Vec<f32> {
        let (Model { heads, headdim, .. }, row) = (self.model(), &self.live_rows()[0]);
        let scans: Vec<_> =
            (0..heads).into_par_iter().map(|head| reference::scan(self, row, head).out).collect();
        let of_token =
            |token: usize| scans.iter().flat_map(move |out| &out[token * headdim..][..headdim]);
        (0..row.tokens.len()).flat_map(of_token).copied().collect()
    }

    /// Checks that slots which no row stores are unchanged, and outputs which no row has are zero.
    pub(super) fn verify_untouched(&self, outcome: &Outcome) -> Result<()> {
        let rows = self.live_rows();
        for slot in 0..self.pool.shape[0] {
            let is_stored = rows.iter().flat_map(|row| &row.stores).any(|store| store.1 == slot);
            ensure!(
                is_stored || outcome.pool.row(slot) == self.pool.row(slot),
                "slot {slot} changed"
            );
        }
        for token in 0..self.tokens() {
            let is_live = rows.iter().any(|row| row.tokens.contains(&token));
            let is_zero = || outcome.out.row(token).iter().all(|&byte| byte == 0);
            ensure!(is_live || is_zero(), "token {token} is padding, but its output is not zero");
        }
        Ok(())
    }
}

/// `(result, reference)` for the `index`-th run of a tensor.
fn paired(tensor: &HostTensor, index: usize, expected: &[f32]) -> impl Iterator<Item = (f32, f32)> {
    tensor
        .values(index * expected.len()..(index + 1) * expected.len())
        .zip(expected.iter().copied())
}
