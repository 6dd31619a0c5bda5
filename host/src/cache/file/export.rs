//! From slots to a file.

use ferromamba_kernels::abi::{Cursor, Header, Mark};

use super::container::{self, Entry};
use super::{
    CONV_CURSOR, Lap, ORIGINS, RECURRENCE, RING_CURSOR, STATES, copy_rows, name_of, row_axis,
};
use crate::cache::pages::{Part, Placed};
use crate::cache::{Note, Origin, Slot, StateCache};
use crate::{DType, Error, Result, Stream};

impl StateCache<'_> {
    /// Synchronises the stream, and gives all that these slots hold as a safetensors file.
    pub fn export(&self, stream: &Stream, slots: &[Slot]) -> Result<Vec<u8>> {
        let (config, indices, origins) = (&self.config, self.indices(slots)?, self.origins(slots)?);
        let (page_bytes, count) = (self.pages.page_bytes(), slots.len() * config.layers);
        let (mut states, mut pages) =
            (vec![0; count * config.state_bytes()], vec![0; count * page_bytes]);
        let mut unread = states.chunks_mut(config.state_bytes());
        for (index, pages) in indices.into_iter().zip(pages.chunks_mut(config.layers * page_bytes))
        {
            for (layer, state) in (0..config.layers).zip(&mut unread) {
                self.storage.states(layer)?.select(0, index as usize)?.read_bytes(stream, state)?;
            }
            self.pages.bytes().select(1, index as usize)?.read_bytes(stream, pages)?;
        }

        let shaped = |shape: &[usize]| [&[slots.len(), config.layers], shape].concat();
        let words = |name, len, of: &dyn Fn(&Header) -> Vec<u32>| -> Entry {
            let words = pages.chunks(page_bytes).flat_map(|page| of(&header_of(page)));
            (name, DType::I32, shaped(&[len]), words.flat_map(u32::to_le_bytes).collect())
        };
        let mut tensors = vec![(STATES, config.dtype, shaped(&config.state_shape), states)];
        for placed @ Placed { part, layout, .. } in self.pages.parts() {
            let data = pages.chunks(page_bytes).flat_map(|page| self.live_part(page, placed));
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
                vec![self.conv_pending(header), is_ahead.into()]
            }));
        }
        tensors.extend(origins.map(|origins| {
            let shape = vec![slots.len(), size_of::<Origin>()];
            (ORIGINS, DType::U8, shape, bytemuck::cast_slice(&origins).to_vec())
        }));
        let metadata = [
            Some(("recurrence", RECURRENCE.into())),
            self.model.clone().map(|name| ("model", name)),
            config.replay.as_ref().map(|ring| ("window", ring.window.to_string())),
            config.conv.as_ref().map(|conv| ("conv_width", conv.width.to_string())),
        ];
        Ok(container::write(&tensors, metadata.into_iter().flatten()))
    }

    /// The slots' origins, if all are known.
    fn origins(&self, slots: &[Slot]) -> Result<Option<Vec<Origin>>> {
        let origin = |&slot| match self.slots.note(slot)? {
            Some(Note::Holds(origin)) => Ok(Some(origin)),
            Some(Note::InStep) => {
                Err(Error::out_of_order("export a slot", "its last step was not finished"))
            }
            None => Ok(None),
        };
        slots.iter().map(origin).collect()
    }

    /// Inputs after a conv state's history that may yet be accepted.
    fn conv_pending(&self, header: &Header) -> u32 {
        match (header.conv, &self.config.replay) {
            (Mark::AHEAD, _) => 0,
            (_, Some(_)) => Cursor::from_bits(header.cursor).pending,
            (Mark::SPECULATED, None) => header.conv_pending,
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
