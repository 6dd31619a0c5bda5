//! Slots as safetensors, to offload or to move to another GPU. `docs/cache.md` gives the format.

mod container;
mod export;
mod import;

pub use export::Export;

use super::pages::{PageLayout, Placed};
use super::{CacheConfig, Part, Recurrence, SlotId, StateCache};
use crate::runtime::error::require;
use crate::{Error, Result, View};

const STATES: &str = "states";
const RING_CURSOR: &str = "ring.cursor";
const CONV_CURSOR: &str = "conv.cursor";
const ORIGINS: &str = "origins";

/// What a file needs of a cache.
#[derive(Clone, Debug)]
struct Format {
    config: CacheConfig,
    model: Option<String>,
    /// With no gaps.
    page: PageLayout,
}

impl Format {
    fn recurrence(&self) -> &'static str {
        match self.config.recurrence {
            Recurrence::Gdn => "gdn",
            Recurrence::Kda => "kda",
            _ => "mamba2",
        }
    }

    /// The parts of a page that are tensors of a file. The header is not: it gives the cursors.
    fn parts(&self) -> &[Placed] {
        &self.page.parts[1..]
    }
}

impl StateCache<'_> {
    fn format(&self) -> Result<Format> {
        let has_headers = (0..self.config.layers)
            .all(|index| self.layer(index).is_ok_and(|layer| layer.part(Part::Header).is_some()));
        let drops_oldest = self.config.conv.as_ref().is_some_and(|conv| conv.drops_oldest);
        require!(
            has_headers && !drops_oldest,
            "cache",
            format_args!("one that leaves that to the caller"),
            "know which tokens its slots hold, by a header and a whole conv history"
        );
        Ok(Format {
            config: self.config.clone(),
            model: self.model.clone(),
            page: PageLayout::new(&self.config, 1)?,
        })
    }

    /// The slots' states, by slot and then by layer, and then likewise their pages' parts.
    fn contents(&self, format: &Format, slots: &[impl SlotId]) -> Result<Vec<View<'_>>> {
        let (mut states, mut pages) = (Vec::new(), Vec::new());
        for slot in self.indices(slots)? {
            for layer in 0..self.config.layers {
                let (layer, slot) = (self.layer(layer)?, slot as usize);
                states.push(layer.states().select(0, slot)?);
                for placed in &format.page.parts {
                    pages.push(
                        layer
                            .part(placed.part)
                            .expect("a layer has its config's parts")
                            .select(0, slot)?,
                    );
                }
            }
        }
        Ok([states, pages].concat())
    }
}

fn name_of(part: Part) -> &'static str {
    match part {
        Part::RingSteps => "ring.dt",
        Part::RingX => "ring.x",
        Part::RingB => "ring.b",
        Part::Scales => "scales",
        _ => "conv",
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
        _ => None,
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
