//! Case files whose op is `ssd_prefill`, and what the recurrence's other files share with them.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{Case, Model, Placement};
use crate::Stream;
use crate::harness::HostTensor;
use crate::harness::accuracy::{Bound, Comparison, Measured};
use crate::harness::case_file::CaseFile;

#[derive(Default, Deserialize)]
struct Params {
    dt_softplus: Option<bool>,
    /// JSON has no infinity, so `null` stands for it.
    dt_limit: Option<(f32, Option<f32>)>,
}

pub fn check_prefill_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let cu_seqlens = file.indices("cu_seqlens")?;
    let (pool, expected_pool, state_indices) = if file.optional("final_states")?.is_some() {
        let expected = file.of_rank("final_states", 4)?;
        let rows = 0..cu_seqlens.len() as i32 - 1;
        (HostTensor::poisoned(expected.dtype, &expected.shape), expected, rows.collect())
    } else {
        let pool = file.of_rank("state_in", 4)?;
        let expected = file.of_shape("state_out", &pool.shape)?;
        (pool, expected, file.indices("state_indices")?)
    };
    let case = Case {
        cu_seqlens,
        state_indices,
        has_initial_states: file.flags("has_initial_state")?,
        ..read_call(file, 1, pool)?
    };
    let expected_out = file.of_shape("out", &case.x.shape)?;
    let outcome = case.run(stream, Placement::default(), None)?;
    case.verify_untouched(&outcome)?;

    let mut out = Comparison::default();
    compare_outputs(&mut out, &case, &outcome.out, &expected_out, 0);
    let state = Comparison::by_head("slot", &outcome.pool, &expected_pool);
    Ok(vec![
        out.check("out", Bound::SSM.against_peer(file.peer_error("out")?), None)?,
        state.check("state", Bound::SSM.against_peer(file.peer_error("state")?), None)?,
    ])
}

/// A call with no rows yet, whose tokens are the file's `leading_axes` folded together.
pub(super) fn read_call(file: &CaseFile, leading_axes: usize, pool: HostTensor) -> Result<Case> {
    let params: Params = file.json("params")?.unwrap_or_default();
    let (x, b) = (file.of_rank("x", leading_axes + 2)?, file.of_rank("B", leading_axes + 2)?);
    let (leading, by_head, by_group) =
        (&x.shape[..leading_axes], &x.shape[leading_axes..], &b.shape[leading_axes..]);
    let folded = |name, inner: &[usize]| {
        let shape = [&[leading.iter().product()], inner].concat();
        Ok::<_, anyhow::Error>(HostTensor {
            shape,
            ..file.of_shape(name, &[leading, inner].concat())?
        })
    };
    let (b, c, state) =
        (folded("B", by_group)?, folded("C", by_group)?, [by_head[0], by_head[1], by_group[1]]);
    ensure!(b.dtype == x.dtype && c.dtype == x.dtype, "`B` and `C` must have the type of `x`");
    ensure!(
        pool.shape[1..] == state,
        "the states must have the shape {state:?}, not {:?}",
        &pool.shape[1..]
    );
    let (min, max) = params.dt_limit.unwrap_or((0.0, None));
    Ok(Case {
        x: folded("x", by_head)?,
        dt: folded("dt", &by_head[..1])?,
        a: file.tensor("A")?,
        d: file.optional("D")?,
        z: file.optional("z")?.map(|_| folded("z", by_head)).transpose()?,
        dt_bias: file.optional("dt_bias")?,
        dt_softplus: params.dt_softplus.unwrap_or(true),
        dt_limit: [min, max.unwrap_or(f32::INFINITY)],
        cu_seqlens: vec![0],
        state_indices: Vec::new(),
        has_initial_states: None,
        destination_indices: None,
        snapshots: None,
        null_slot: None,
        b,
        c,
        pool,
    })
}

/// Adds the outputs of a case's live rows, which `expected` has from `first_token` on.
pub(super) fn compare_outputs(
    comparison: &mut Comparison,
    case: &Case,
    out: &HostTensor,
    expected: &HostTensor,
    first_token: usize,
) {
    let Model { heads, headdim, .. } = case.model();
    let run = |token: usize, head: usize| {
        (token * heads + head) * headdim..(token * heads + head + 1) * headdim
    };
    for token in case.live_rows().into_iter().flat_map(|row| row.tokens) {
        for head in 0..heads {
            let pairs =
                out.values(run(token, head)).zip(expected.values(run(first_token + token, head)));
            comparison.add(&[("token", first_token + token), ("head", head)], pairs);
        }
    }
}
