//! From slots to a file.

use ferromamba_kernels::abi::{Cursor, Header, Mark};

use ferromamba_kernels::recurrence::MAX_TOKENS;

use super::container::{self, Entry};
use super::{CONV_CURSOR, Format, Lap, ORIGINS, RING_CURSOR, STATES, copy_rows, name_of, row_axis};
use crate::cache::pages::Placed;
use crate::cache::{Note, Origin, Part, SlotId, StateCache};
use crate::runtime::driver::Download;
use crate::runtime::tensor::staging;
use crate::{DType, Error, Result, Stream};

/// Slots on their way to a file. Later work on the stream may change them, or free them.
#[must_use]
pub struct Export {
    format: Format,
    slots: usize,
    origins: Option<Vec<Origin>>,
    contents: Box<dyn Download>,
}

impl std::fmt::Debug for Export {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Export({} slots)", self.slots)
    }
}

impl StateCache<'_> {
    /// Synchronises the stream, and gives all that these slots hold as a safetensors file.
    pub fn export(&self, stream: &Stream, slots: &[impl SlotId]) -> Result<Vec<u8>> {
        let export = self.begin_export(stream, slots)?;
        stream.synchronize()?;
        export.finish()
    }

    /// As [`Self::export`], but it only enqueues the copies.
    pub fn begin_export(&self, stream: &Stream, slots: &[impl SlotId]) -> Result<Export> {
        let (format, origins) = (self.format()?, self.origins(slots)?);
        let contents = staging::download(stream, &self.contents(&format, slots)?)?;
        Ok(Export { format, slots: slots.len(), origins, contents })
    }

    /// The slots' origins, if all are known.
    fn origins(&self, slots: &[impl SlotId]) -> Result<Option<Vec<Origin>>> {
        let origin = |&slot| match self.slots.note(slot)? {
            Some(Note::Holds(origin)) => Ok(Some(origin)),
            Some(Note::InStep) => {
                Err(Error::out_of_order("export a slot", "its last step was not finished"))
            }
            None => Ok(None),
        };
        slots.iter().map(origin).collect()
    }
}

impl Export {
    /// Whether [`Self::finish`] would not wait.
    pub fn is_ready(&self) -> Result<bool> {
        self.contents.is_ready()
    }

    /// Waits for the copies, but for no later work, and gives the file.
    pub fn finish(self) -> Result<Vec<u8>> {
        let (Self { format, slots, origins, contents }, page_bytes) =
            (&self, self.format.page.bytes);
        let (config, slots) = (&format.config, *slots);
        let (states, pages) =
            contents.wait()?.split_at(slots * config.layers * config.state_bytes());
        let shaped = |shape: &[usize]| [&[slots, config.layers], shape].concat();
        let words = |name, len, of: &dyn Fn(&Header) -> Vec<u32>| -> Entry {
            let words = pages.chunks(page_bytes).flat_map(|page| of(&header_of(page)));
            (name, DType::I32, shaped(&[len]), words.flat_map(u32::to_le_bytes).collect())
        };
        let mut tensors = vec![(STATES, config.dtype, shaped(&config.state_shape), states.into())];
        for placed @ Placed { part, layout, .. } in format.parts() {
            let data = pages.chunks(page_bytes).flat_map(|page| format.live_part(page, placed));
            tensors.push((name_of(*part), layout.dtype, shaped(layout.shape()), data.collect()));
        }
        if config.replay.is_some() {
            tensors.push(words(RING_CURSOR, 4, &|header| {
                let Cursor { start, live, pending } = Cursor::from_bits(header.cursor);
                vec![start, live, pending, 0]
            }));
        }
        if config.conv.is_some() {
            tensors.push(words(CONV_CURSOR, 2, &|header| {
                let is_ahead =
                    header.conv == Mark::AHEAD && Cursor::from_bits(header.cursor).pending > 0;
                vec![format.conv_pending(header), is_ahead.into()]
            }));
        }
        tensors.extend(origins.as_ref().map(|origins| {
            let shape = vec![slots, size_of::<Origin>()];
            (ORIGINS, DType::U8, shape, bytemuck::cast_slice(origins).to_vec())
        }));
        let metadata = [
            Some(("recurrence", format.recurrence().into())),
            format.model.clone().map(|name| ("model", name)),
            config.replay.as_ref().map(|ring| ("window", ring.window.to_string())),
            config.conv.as_ref().map(|conv| ("conv_width", conv.width.to_string())),
        ];
        Ok(container::write(&tensors, metadata.into_iter().flatten()))
    }
}

impl Format {
    /// Inputs after a conv state's history that may yet be accepted.
    fn conv_pending(&self, header: &Header) -> u32 {
        match (header.conv, &self.config.replay) {
            (Mark::AHEAD, _) => 0,
            (_, Some(_)) => Cursor::from_bits(header.cursor).pending,
            (Mark::SPECULATED, None) => header.conv_pending.min(MAX_TOKENS),
            _ => 0,
        }
    }

    /// One part of a page, with zeros for the rows that are neither live nor pending: those may be
    /// an earlier request's.
    fn live_part(&self, page: &[u8], Placed { part, layout, bytes }: &Placed) -> Vec<u8> {
        let (header, stored) = (header_of(page), &page[bytes.clone()]);
        let Some(axis) = row_axis(*part) else { return stored.into() };
        let Cursor { start, live, pending } = Cursor::from_bits(header.cursor);
        let (start, count) = match (part, &self.config.conv) {
            (Part::Conv, Some(conv)) => (0, conv.width as u32 - 1 + self.conv_pending(&header)),
            _ => (start, live + pending),
        };
        let (lap, mut kept) =
            (Lap { start: start as usize, rows: layout.shape()[axis] }, vec![0; stored.len()]);
        let row_bytes = layout.strides()[axis] * layout.dtype.size_bytes();
        copy_rows((stored, lap), (&mut kept, lap), count as usize, row_bytes);
        kept
    }
}

fn header_of(page: &[u8]) -> Header {
    bytemuck::pod_read_unaligned(&page[..size_of::<Header>()])
}
