//! What each prefill kernel accepts, and how it is launched.

use ferromamba_kernels::abi::{Array, TensorMap};
use ferromamba_kernels::entry::{SSD_GENERAL, SSD_HOPPER};
use ferromamba_kernels::ops::ssd::{Problem, Sizes, general, hopper};
use ferromamba_kernels::tile::ragged;

use crate::driver::Launch;
use crate::error::require;
use crate::plan::{Verdict, decline_unless, grid, suits_tma};
use crate::{DType, Device, Result};

pub fn hopper_accepts(problem: &Problem) -> Verdict {
    let Sizes { tokens, headdim, dstate, .. } = problem.sizes;
    decline_unless!(
        (headdim, dstate) == (hopper::HEADDIM, hopper::DSTATE),
        "it takes headdim {} with dstate {}, not {headdim} with {dstate}",
        hopper::HEADDIM,
        hopper::DSTATE
    );
    decline_unless!(problem.x.dtype == DType::BF16, "it takes bf16, not {}", problem.x.dtype);
    decline_unless!(tokens > 0, "TMA cannot address a tensor of no tokens");
    let Problem { x, b, c, z, out, .. } = problem;
    for (argument, array) in [("x", x), ("b", b), ("c", c), ("z", z), ("out", out)] {
        suits_tma(argument, array)?;
    }
    suits_tma("layer", &problem.pool.states)
}

pub fn hopper(device: &Device, problem: Problem) -> Result<Launch> {
    let Sizes { tokens, heads, heads_per_group, headdim, dstate, .. } = problem.sizes;
    let map = |array: &Array<3>, shape| match array.is_present() {
        true => device.driver().encode(&ragged::spec(array, shape)),
        false => Ok(TensorMap::ABSENT),
    };
    let (by_head, by_group) = ([tokens, heads, headdim], [tokens, heads / heads_per_group, dstate]);
    let params = hopper::Params {
        x: map(&problem.x, by_head)?,
        b: map(&problem.b, by_group)?,
        c: map(&problem.c, by_group)?,
        z: map(&problem.z, by_head)?,
        out: map(&problem.out, by_head)?,
        problem,
        tune: crate::tune("TUNE", 1),
    };
    let cluster = if heads_per_group.is_multiple_of(hopper::CLUSTER) {
        crate::tune("CLUSTER", hopper::CLUSTER)
    } else {
        1
    };
    let resident = device.info().multiprocessors as u32 / cluster * cluster;
    let blocks = grid("state_indices", &[problem.sizes.rows(), heads])?.min(resident);
    Ok(Launch::new(&SSD_HOPPER, blocks, params).in_clusters_of(cluster).early())
}

pub fn general(device: &Device, problem: Problem) -> Result<Launch> {
    let Sizes { heads, headdim, dstate, .. } = problem.sizes;
    let room = device.info().shared_bytes_per_block - SSD_GENERAL.entry.shared_bytes;
    let row_bytes = general::Params::row_bytes(dstate);
    require!(row_bytes <= room, "b", dstate, "have a dstate below {} on this device", room / 4);
    let rows_per_block = general::MAX_ROWS.min(headdim).min((room / row_bytes) as u32);
    let params = general::Params { problem, rows_per_block };
    let blocks = grid("state_indices", &[problem.sizes.rows(), heads, params.blocks_per_head()])?;
    Ok(Launch::new(&SSD_GENERAL, blocks, params)
        .with_extra_shared(rows_per_block as usize * row_bytes))
}
