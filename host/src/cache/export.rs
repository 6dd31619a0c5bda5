//! Slots as safetensors, to offload or to move to another GPU. `docs/cache.md` gives the format.

use std::collections::HashMap;

use ferromamba_kernels::abi::Cursor;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::pages::{Part, Placed};
use super::{Slot, StateCache};
use crate::checkpoint::stored_as;
use crate::{DType, Error, Result, Stream, ViewMut};

const FORMAT: &str = "ferromamba-slots";
/// The newest version of the format. Every older one must go on opening.
const VERSION: u32 = 1;
const STATES: &str = "states";

fn name_of(part: Part) -> &'static str {
    match part {
        Part::Cursor => "ring.cursor",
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

impl StateCache<'_> {
    /// Synchronises the stream, and gives all that these slots hold as a safetensors file.
    pub fn export(&self, stream: &Stream, slots: &[Slot]) -> Result<Vec<u8>> {
        let (layers, page_bytes) = (self.config.layers, self.pages.page_bytes());
        let mut states = vec![0; slots.len() * layers * self.config.state_bytes()];
        let mut parts = vec![Vec::new(); self.pages.parts().len()];
        let mut unread = states.chunks_mut(self.config.state_bytes());
        for index in self.indices(slots)? {
            for (layer, state) in (0..layers).zip(&mut unread) {
                self.storage.states(layer)?.select(0, index as usize)?.read_bytes(stream, state)?;
            }
            let mut pages = vec![0; layers * page_bytes];
            self.pages.bytes().select(1, index as usize)?.read_bytes(stream, &mut pages)?;
            for page in pages.chunks_mut(page_bytes.max(1)) {
                self.erase_dead_entries(page);
                for (placed, bytes) in self.pages.parts().iter().zip(&mut parts) {
                    bytes.extend_from_slice(&page[placed.bytes.clone()]);
                }
            }
        }

        let tensors = self.tensors(slots.len()).zip([&states].into_iter().chain(&parts)).map(
            |((name, dtype, shape), bytes)| {
                (
                    name,
                    TensorView::new(stored_as(dtype), shape, bytes)
                        .expect("the shape is the data's"),
                )
            },
        );
        Ok(safetensors::serialize(tensors, Some(self.metadata()))
            .expect("the header is small and valid"))
    }

    /// Overwrites these slots with those of an exported file, in order, and waits. The file must
    /// come from a cache with the same layers, shapes, types and window; if it is refused, nothing
    /// has changed.
    pub fn import(&mut self, stream: &Stream, slots: &[Slot], file: &[u8]) -> Result<()> {
        let indices = self.indices(slots)?;
        let tensors = self.read_tensors(file, slots.len())?;
        let (layers, page_bytes) = (self.config.layers, self.pages.page_bytes());
        let mut pages = vec![0; slots.len() * layers * page_bytes];
        for (index, page) in pages.chunks_mut(page_bytes.max(1)).enumerate() {
            for (Placed { bytes, .. }, all) in self.pages.parts().iter().zip(&tensors[1..]) {
                page[bytes.clone()].copy_from_slice(&all[index * bytes.len()..][..bytes.len()]);
            }
            self.check_cursor(page)?;
        }

        let mut states = tensors[0].chunks(self.config.state_bytes());
        for (row, index) in indices.into_iter().map(|index| index as usize).enumerate() {
            for (layer, state) in (0..layers).zip(&mut states) {
                self.layer_mut(layer)?.states().select(0, index)?.write_bytes(stream, state)?;
            }
            let own = &pages[row * layers * page_bytes..][..layers * page_bytes];
            ViewMut::new(self.pages.bytes()).select(1, index)?.write_bytes(stream, own)?;
        }
        Ok(())
    }

    /// The name, type and shape of each tensor of a file: the states, and then the pages' parts.
    fn tensors(&self, slots: usize) -> impl Iterator<Item = (&'static str, DType, Vec<usize>)> {
        let whole = move |shape: &[usize]| [&[slots, self.config.layers], shape].concat();
        let parts = self.pages.parts().iter().map(move |placed| {
            (name_of(placed.part), placed.layout.dtype, whole(placed.layout.shape()))
        });
        [(STATES, self.config.dtype, whole(&self.config.state_shape))].into_iter().chain(parts)
    }

    fn metadata(&self) -> HashMap<String, String> {
        let window =
            self.config.replay.as_ref().map(|replay| ("window", replay.window.to_string()));
        let width = self.config.conv.as_ref().map(|conv| ("conv_width", conv.width.to_string()));
        let entries = [("format", FORMAT.into()), ("version", VERSION.to_string())];
        entries
            .into_iter()
            .chain(window)
            .chain(width)
            .map(|(key, value)| (key.into(), value))
            .collect()
    }

    /// The data of each of [`Self::tensors`], if the file has just those.
    fn read_tensors<'f>(&self, file: &'f [u8], slots: usize) -> Result<Vec<&'f [u8]>> {
        let unreadable = |error| {
            refused(format_args!("it is truncated, or is not a safetensors file ({error})"))
        };
        let metadata = SafeTensors::read_metadata(file)
            .map_err(unreadable)?
            .1
            .metadata()
            .clone()
            .unwrap_or_default();
        let entry = |key: &str| metadata.get(key).map_or("missing", String::as_str);
        if entry("format") != FORMAT {
            return Err(refused(format_args!(
                "its `format` must be {FORMAT}, but is {}",
                entry("format")
            )));
        }
        if !entry("version").parse().is_ok_and(|version| (1..=VERSION).contains(&version)) {
            return Err(refused(format_args!(
                "its version is {}, and this release reads up to {VERSION}",
                entry("version")
            )));
        }

        let stored = SafeTensors::deserialize(file).map_err(unreadable)?;
        if let Some(name) =
            stored.names().into_iter().find(|&name| self.tensors(slots).all(|own| own.0 != name))
        {
            return Err(refused(format_args!("this cache has no place for its `{name}`")));
        }
        let data = self.tensors(slots).map(|(name, dtype, shape)| match stored.tensor(name) {
            Ok(tensor) if (tensor.dtype(), tensor.shape()) == (stored_as(dtype), &shape[..]) => {
                Ok(tensor.data())
            }
            other => {
                let found = other.map_or("missing".into(), |tensor| {
                    format!("{} {:?}", tensor.dtype(), tensor.shape())
                });
                Err(refused(format_args!(
                    "its `{name}` must be {} {shape:?}, but is {found}",
                    stored_as(dtype)
                )))
            }
        });
        let data = data.collect::<Result<_>>()?;
        match self
            .metadata()
            .into_iter()
            .find(|(key, value)| key != "version" && entry(key) != value)
        {
            Some((key, value)) => {
                Err(refused(format_args!("its `{key}` must be {value}, but is {}", entry(&key))))
            }
            None => Ok(data),
        }
    }

    fn cursor_of(&self, page: &[u8]) -> Cursor {
        let cursor = self.pages.find(Part::Cursor);
        cursor.map_or(Cursor::default(), |placed| {
            bytemuck::pod_read_unaligned(&page[placed.bytes.clone()])
        })
    }

    fn check_cursor(&self, page: &[u8]) -> Result<()> {
        let Some(replay) = &self.config.replay else { return Ok(()) };
        let cursor = self.cursor_of(page);
        let [start, live, pending] =
            [cursor.start, cursor.live, cursor.pending].map(|count| count as usize);
        let fits = start < replay.window + replay.max_tokens
            && pending <= replay.max_tokens
            && live + pending <= replay.window;
        if fits && cursor.readers == 0 {
            Ok(())
        } else {
            Err(refused(format_args!("{cursor:?} is outside its ring")))
        }
    }

    /// Entries that are neither live nor pending may be those of the slot's last user.
    fn erase_dead_entries(&self, page: &mut [u8]) {
        let cursor = self.cursor_of(page);
        let [start, live, pending] =
            [cursor.start, cursor.live, cursor.pending].map(|count| count as usize);
        for Placed { part, layout, bytes } in self.pages.parts() {
            let (axis, first, kept) = match (part, &self.config.conv) {
                (Part::RingSteps | Part::RingX | Part::RingB, _) => (1, start, live + pending),
                (Part::Conv, Some(conv)) => (0, 0, conv.width - 1 + pending),
                _ => continue,
            };
            let (rows, row_bytes) =
                (layout.shape()[axis], layout.strides()[axis] * layout.dtype.size_bytes());
            for (index, row) in page[bytes.clone()].chunks_mut(row_bytes).enumerate() {
                if (index + rows - first % rows) % rows >= kept {
                    row.fill(0);
                }
            }
        }
    }
}
