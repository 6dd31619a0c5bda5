//! What each prefill kernel accepts, and how it is launched.

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::{Kernel, Prefill, SSD_GENERAL, SSD_HOPPER};
use ferromamba_kernels::isa::tensor_map::TensorMap;
use ferromamba_kernels::ops::ssd::hopper::{self, MAX_PARTS, Partition, RELAYED_CHUNKS};
use ferromamba_kernels::ops::ssd::{Problem, general};
use ferromamba_kernels::recurrence::Sizes;
use ferromamba_kernels::recurrence::ranking::MAX_SORTED_ROWS;
use ferromamba_kernels::tile::ragged;

use super::is_bf16;
use crate::recurrence::kernels::{holding_rows, tuned_kernel};
use crate::runtime::driver::Launch;
use crate::runtime::plan::{Verdict, decline_unless, grid, suits_tma};
use crate::{Device, DeviceInfo, Result};

/// What a chunk costs when it is run silently, against one with outputs. Measured on an H200.
const SILENT_COST: f64 = 0.45;
/// What one block's turn in a relay costs, in chunks.
const RELAY_COST: f64 = 0.5;

/// A way to share items among a cluster's blocks.
#[derive(Clone, Copy)]
struct Split {
    parts: u32,
    bundle: u32,
    relays: bool,
    /// The chunks in the mean sequence from which it pays.
    least_chunks: u32,
}

/// From the fastest to the one that needs the fewest SMs.
const SPLITS: [Split; 11] = [
    Split::relayed(8),
    Split::relayed(7),
    Split::relayed(6),
    Split::relayed(5),
    Split::relayed(4),
    Split { least_chunks: 24, ..Split::relayed(3) },
    Split { parts: 4, bundle: 1, relays: false, least_chunks: 4 },
    Split { parts: 3, bundle: 1, relays: false, least_chunks: 4 },
    Split { parts: 2, bundle: 1, relays: false, least_chunks: 4 },
    Split { parts: 2, bundle: 2, relays: false, least_chunks: 20 },
    Split { parts: 2, bundle: 3, relays: false, least_chunks: 28 },
];

impl Split {
    const NONE: Self = Self { parts: 1, bundle: 1, relays: false, least_chunks: 0 };

    const fn relayed(parts: u32) -> Self {
        Self { parts, bundle: 1, relays: true, least_chunks: RELAYED_CHUNKS * parts }
    }

    /// Where an item's parts start, in 65,536ths, so that all of a cluster's blocks end together.
    fn starts(self, mean_chunks: u32) -> [u32; MAX_PARTS] {
        let Self { parts, bundle, relays, .. } = self;
        // From the third part on, each waits for one more turn of the relay.
        let waits = |part: u32| RELAY_COST * f64::from((1..part).map(|own| own - 1).sum::<u32>());
        let before = |part: u32| match part {
            0 => 0.0,
            _ if relays => {
                (f64::from(mean_chunks) + waits(parts)) * f64::from(part) / f64::from(parts)
                    - waits(part)
            }
            // In units of a block's time, of which a later part spends some on the tokens before it.
            _ => (1..part).fold(1.0 / f64::from(bundle), |done, _| done + 1.0 - SILENT_COST * done),
        };
        std::array::from_fn(|part| {
            (65_536.0 * before(parts.min(part as u32)) / before(parts)) as u32
        })
    }
}

/// The tuned kernel's launch, unless it declines the problem.
pub fn hopper(device: &Device, problem: Problem, batch_invariant: bool) -> Verdict<Launch> {
    let kernels = SSD_HOPPER.iter().map(|&(row, kernel)| (row.dstate as u32, kernel));
    let kernel = tuned_kernel(device, kernels, &problem.sizes, hopper::WARP_ROWS)?;
    hopper_accepts(&problem)?;
    let has_room = |row: &Prefill| {
        row.dstate as u32 == problem.sizes.dstate && hopper::can_relay(row.dstate, row.writers)
    };
    let may_relay = !batch_invariant && SSD_HOPPER.iter().any(|(row, _)| has_room(row));
    hopper_launch(device, kernel, problem, may_relay).map_err(|error| error.to_string())
}

fn hopper_accepts(problem: &Problem) -> Verdict {
    is_bf16(problem)?;
    decline_unless!(problem.packing.tokens > 0, "TMA cannot address a tensor of no tokens");
    let Problem { x, b, c, z, out, .. } = problem;
    for (argument, array) in [("x", x), ("b", b), ("c", c), ("z", z), ("out", out)] {
        suits_tma(argument, array)?;
    }
    suits_tma("layer", &problem.pool.states)
}

/// How the tuned kernel's grid shares the work, and how many blocks it has.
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

pub fn general(device: &Device, problem: Problem) -> Result<Launch> {
    let params = |rows_per_block| general::Params { problem, rows_per_block };
    holding_rows(device, (&SSD_GENERAL, 0), ("b", problem.sizes), problem.packing.rows(), params)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_relay_is_under_half_of_the_mean() {
        for split in SPLITS.into_iter().filter(|split| split.relays) {
            for mean_chunks in [split.least_chunks, 1 << 25] {
                let starts = split.starts(mean_chunks);
                let bounds: Vec<_> =
                    starts[..split.parts as usize].iter().chain(&[65_536]).collect();
                assert!(
                    bounds.windows(2).all(|part| 2 * split.parts * (part[1] - part[0]) >= 65_536)
                );
            }
        }
    }
}
