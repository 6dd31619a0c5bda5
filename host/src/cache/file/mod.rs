//! Slots as safetensors, to offload or to move to another GPU. `docs/cache.md` gives the format.

mod container;
mod export;
mod import;

use super::pages::Part;
use crate::Error;

const RECURRENCE: &str = "mamba2";
const STATES: &str = "states";
const RING_CURSOR: &str = "ring.cursor";
const CONV_CURSOR: &str = "conv.cursor";
const ORIGINS: &str = "origins";

fn name_of(part: Part) -> &'static str {
    match part {
        Part::RingSteps => "ring.dt",
        Part::RingX => "ring.x",
        Part::RingB => "ring.b",
        Part::Scales => "scales",
        Part::Conv => "conv",
    }
}

fn refused(problem: impl ToString) -> Error {
    Error::Import { problem: problem.to_string() }
}

/// The axis of a part that has a row for each entry or input, if it has one.
fn row_axis(part: Part) -> Option<usize> {
    match part {
        Part::RingSteps | Part::RingX | Part::RingB => Some(1),
        Part::Conv => Some(0),
        Part::Scales => None,
    }
}

/// Where the rows of a ring lie in one page's part.
#[derive(Clone, Copy)]
struct Lap {
    start: usize,
    /// All the rows that each head or group has.
    rows: usize,
}

/// Copies `count` rows of each head or group.
fn copy_rows(
    (from, source): (&[u8], Lap),
    (to, target): (&mut [u8], Lap),
    count: usize,
    row_bytes: usize,
) {
    let lanes = from.chunks(source.rows * row_bytes).zip(to.chunks_mut(target.rows * row_bytes));
    for (from, to) in lanes {
        for row in 0..count {
            let bytes = |lap: Lap| {
                let start = (lap.start + row) % lap.rows * row_bytes;
                start..start + row_bytes
            };
            to[bytes(target)].copy_from_slice(&from[bytes(source)]);
        }
    }
}
