//! Case files whose op is `ssd_prefill`.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::verify::paired;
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

pub fn check_file(stream: &Stream, file: &CaseFile) -> Result<Vec<Measured>> {
    let (case, expected_pool) = read(file)?;
    let expected_out = file.of_shape("out", &case.x.shape)?;
    let outcome = case.run(stream, Placement::default(), None)?;
    case.verify_untouched(&outcome)?;

    let Model { heads, headdim, dstate, .. } = case.model();
    let (mut out, mut state) = (Comparison::default(), Comparison::default());
    let run = |tensor: &HostTensor, index: usize, len: usize| -> Vec<f32> {
        tensor.values(index * len..(index + 1) * len).collect()
    };
    for head in 0..heads {
        for token in case.live_rows().into_iter().flat_map(|row| row.tokens) {
            let (index, slices) = (token * heads + head, [("token", token), ("head", head)]);
            out.add(&slices, paired(&outcome.out, index, &run(&expected_out, index, headdim)));
        }
        for slot in 0..case.pool.shape[0] {
            let (index, slices) = (slot * heads + head, [("slot", slot), ("head", head)]);
            state.add(
                &slices,
                paired(&outcome.pool, index, &run(&expected_pool, index, headdim * dstate)),
            );
        }
    }
    Ok(vec![
        out.check("out", Bound::SSM.against_peer(file.peer_error("out")?), None)?,
        state.check("state", Bound::SSM.against_peer(file.peer_error("state")?), None)?,
    ])
}

/// The call, and the pool that it should leave.
fn read(file: &CaseFile) -> Result<(Case, HostTensor)> {
    let params: Params = file.json("params")?.unwrap_or_default();
    let (x, b) = (file.of_rank("x", 3)?, file.of_rank("B", 3)?);
    let (tokens, cu_seqlens) = (x.shape[0], file.indices("cu_seqlens")?);
    let (b, c) = (file.of_shape("B", &[tokens, b.shape[1], b.shape[2]])?, b.shape);
    let c = file.of_shape("C", &c)?;
    ensure!(b.dtype == x.dtype && c.dtype == x.dtype, "`B` and `C` must have the type of `x`");
    let pool_shape = |slots| [slots, x.shape[1], x.shape[2], b.shape[2]];

    let batch = cu_seqlens.len().saturating_sub(1);
    let (pool, expected_pool, state_indices) = if file.optional("final_states")?.is_some() {
        let expected = file.of_shape("final_states", &pool_shape(batch))?;
        (
            HostTensor::poisoned(expected.dtype, &expected.shape),
            expected,
            (0..batch as i32).collect(),
        )
    } else {
        let shape = pool_shape(file.of_rank("state_in", 4)?.shape[0]);
        (
            file.of_shape("state_in", &shape)?,
            file.of_shape("state_out", &shape)?,
            file.indices("state_indices")?,
        )
    };
    let (min, max) = params.dt_limit.unwrap_or((0.0, None));
    let flags = file.optional("has_initial_state")?;
    let case = Case {
        dt: file.of_shape("dt", &x.shape[..2])?,
        a: file.tensor("A")?,
        d: file.optional("D")?,
        z: file.optional("z")?.map(|_| file.of_shape("z", &x.shape)).transpose()?,
        dt_bias: file.optional("dt_bias")?,
        dt_softplus: params.dt_softplus.unwrap_or(true),
        dt_limit: [min, max.unwrap_or(f32::INFINITY)],
        has_initial_states: flags
            .map(|flags| flags.to_f32().iter().map(|&flag| u8::from(flag != 0.0)).collect()),
        destination_indices: None,
        snapshots: None,
        null_slot: None,
        x,
        b,
        c,
        cu_seqlens,
        state_indices,
        pool,
    };
    Ok((case, expected_pool))
}
