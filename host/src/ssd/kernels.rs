//! What each prefill kernel accepts, and how it is launched.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{Kernel, SSD_GENERAL, SSD_HOPPER, SSD_MMA};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::ssd::hopper::{self, Partition};
use ferromamba_kernels::ops::ssd::mma::{self, MAX_SPLIT_ROWS, Parts, least_part_tokens};
use ferromamba_kernels::ops::ssd::{Problem, general};
use ferromamba_kernels::recurrence::rounds::MAX_SORTED_ROWS;
use ferromamba_kernels::recurrence::{STRIP, Sizes};
use ferromamba_kernels::tile::ragged;

use super::gives_activations;
use super::split::{SPLITS, Split};
use crate::recurrence::kernels::{holding_rows, tuned_kernel};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{Verdict, decline_unless, grid, suits_tma};
use crate::{Device, DeviceInfo, Error, Result};

/// The launches of the best tuned kernel that the card has, unless that declines the problem.
pub fn tuned(device: &Device, problem: Problem, batch_invariant: bool) -> Verdict<Vec<Launch>> {
    let (Problem { x, sizes, .. }, failed) = (problem, |error: Error| error.to_string());
    let on_hopper = SSD_HOPPER.iter().filter(|(row, _)| row.activations == x.dtype);
    let by_dstate = on_hopper.clone().map(|&(row, kernel)| (row.dstate as u32, kernel));
    if let Ok(kernel) = tuned_kernel(device, by_dstate, &sizes, hopper::WARP_ROWS) {
        accepts(&problem)?;
        let mut rows =
            on_hopper.map(|(row, _)| row).filter(|row| row.dstate as u32 == sizes.dstate);
        let may_relay =
            !batch_invariant && rows.any(|row| hopper::can_relay(row.dstate, row.writers));
        return Ok(vec![hopper_launch(device, kernel, problem, may_relay).map_err(failed)?]);
    }
    let elsewhere = SSD_MMA.iter().filter(|(row, _)| row.activations == x.dtype);
    let kernel = tuned_kernel(
        device,
        elsewhere.map(|&(row, kernel)| (row.dstate as u32, kernel)),
        &sizes,
        mma::WARP_ROWS,
    )?;
    accepts(&problem)?;
    mma_launches(device.info(), kernel, problem).map_err(failed)
}

/// Both take what TMA can address, so that a call is tuned on every card or on none.
fn accepts(problem: &Problem) -> Verdict {
    gives_activations(problem)?;
    decline_unless!(problem.packing.tokens > 0, "TMA cannot address a tensor of no tokens");
    let Problem { x, b, c, z, out, .. } = problem;
    for (argument, array) in [("x", x), ("b", b), ("c", c), ("z", z), ("out", out)] {
        suits_tma(argument, array)?;
    }
    suits_tma("layer", &problem.pool.states)
}

/// How the Hopper kernel's grid shares the work, and how many blocks it has.
fn partition(problem: &Problem, info: &DeviceInfo, may_relay: bool) -> Result<(Partition, u32)> {
    let multiprocessors = info.multiprocessors as u32;
    let (Sizes { heads, heads_per_group, headdim, .. }, packing) =
        (problem.sizes, &problem.packing);
    let strips = headdim.div_ceil(hopper::STRIP);
    let (with_tail, items) =
        (grid("state_indices", &[packing.rows(), heads, strips])?, packing.batch * heads * strips);
    let mean_chunks = packing.tokens.checked_div(packing.batch).unwrap_or(0) / hopper::CHUNK;
    let fits = |&Split { parts, bundle, relays, least_chunks }: &Split| {
        let has_room = items.div_ceil(bundle) <= info.clusters_at_once(parts + bundle - 1);
        has_room && mean_chunks >= least_chunks && (may_relay || !relays)
    };
    let split @ Split { parts, bundle, relays, .. } =
        SPLITS.into_iter().find(fits).unwrap_or(Split::NONE);
    let sharers = if parts == 1 && (heads_per_group * strips).is_multiple_of(2) { 2 } else { 1 };
    let starts = split.starts(mean_chunks);
    let sorts = items > multiprocessors && (2..=MAX_SORTED_ROWS).contains(&packing.batch);
    let partition = Partition { strips, sharers, parts, bundle, starts, relays, sorts };
    let blocks = match parts {
        1 => with_tail.min(multiprocessors / sharers * sharers),
        _ => items.div_ceil(bundle) * partition.team(),
    };
    Ok((partition, blocks))
}

fn hopper_launch(
    device: &Device,
    kernel: &'static Kernel<hopper::Params>,
    problem: Problem,
    may_relay: bool,
) -> Result<Launch> {
    let (Sizes { heads, heads_per_group, headdim, dstate }, tokens) =
        (problem.sizes, problem.packing.tokens);
    let map = |array: &Array<3>, shape, box_rows| match array.is_present() {
        true => device.driver().encode(&ragged::spec(array, shape, box_rows)),
        false => Ok(TensorMap::ABSENT),
    };
    let (by_head, by_group) = ([tokens, heads, headdim], [tokens, heads / heads_per_group, dstate]);
    let (partition, blocks) = partition(&problem, device.info(), may_relay)?;
    let params = hopper::Params {
        x: map(&problem.x, by_head, hopper::CHUNK)?,
        b: map(&problem.b, by_group, hopper::CHUNK)?,
        c: map(&problem.c, by_group, hopper::CHUNK)?,
        z: map(&problem.z, by_head, hopper::CHUNK)?,
        out: map(&problem.out, by_head, hopper::WARP_ROWS)?,
        states: match problem.packing.has_initial_states.is_present() {
            true => device.driver().encode(&hopper::states_map_spec(&problem))?,
            false => TensorMap::ABSENT,
        },
        problem,
        partition,
    };

    Ok(Launch::new(kernel, blocks, params)
        .in_clusters_of(partition.sharers * partition.team())
        .early())
}

fn mma_launches(
    info: &DeviceInfo,
    kernel: &'static Kernel<mma::Params>,
    problem: Problem,
) -> Result<Vec<Launch>> {
    let (Problem { packing, sizes, .. }, multiprocessors) = (problem, info.multiprocessors as u32);
    let strips = sizes.headdim.div_ceil(STRIP);
    let with_tail = grid("state_indices", &[packing.rows(), sizes.heads, strips])?;
    let (items, mean_tokens) = (
        packing.batch * sizes.heads * strips,
        packing.tokens.checked_div(packing.batch).unwrap_or(0),
    );
    let pays = |split: &Split| {
        let starts = split.starts(0);
        let shares = starts[..=split.parts as usize].windows(2).map(|part| part[1] - part[0]);
        let least_tokens = (u64::from(mean_tokens) * u64::from(shares.min().unwrap_or(0))) >> 16;
        // Only one row's items come in the order that gives spare blocks the first parts.
        let has_room = match split.bundle {
            1 => items <= multiprocessors / split.parts && packing.batch <= MAX_SPLIT_ROWS,
            bundle => bundle == 2 && items <= multiprocessors * 2 / 3 && packing.batch == 1,
        };
        has_room && least_tokens >= least_part_tokens(sizes.dstate).into()
    };
    let mut silent = SPLITS.into_iter().filter(|split| !split.relays);
    let split = silent.find(pays).unwrap_or(Split::NONE);
    let sorts = items > multiprocessors && (2..=MAX_SORTED_ROWS).contains(&packing.batch);
    let launch = |stashes| {
        let parts = Parts { count: split.parts, starts: split.starts(0), stashes };
        Launch::new(
            kernel,
            (with_tail * split.parts).min(multiprocessors),
            mma::Params { problem, parts, sorts },
        )
        .early()
    };
    let stashes = split.parts > 1 && packing.has_initial_states.is_present();
    Ok(stashes.then(|| launch(true)).into_iter().chain([launch(false)]).collect())
}

pub fn general(device: &Device, problem: Problem) -> Result<Launch> {
    let params = |rows_per_block| general::Params { problem, rows_per_block };
    holding_rows(device, (&SSD_GENERAL, 0), ("b", problem.sizes), problem.packing.rows(), params)
}
