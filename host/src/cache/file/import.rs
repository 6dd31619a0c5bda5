//! From a file to slots. The file's rings and conv states may have other lengths than the cache's.

use ferromamba_kernels::abi::{Cursor, Header, Mark};

use super::container::Opened;
use super::{
    CONV_CURSOR, Format, Lap, ORIGINS, RING_CURSOR, STATES, copy_rows, name_of, refused, row_axis,
};
use crate::cache::pages::Placed;
use crate::cache::{Origin, Part, SlotId, StateCache};
use crate::runtime::tensor::staging;
use crate::{DType, Result, Stream};

const RING_PARTS: [Part; 3] = [Part::RingSteps, Part::RingX, Part::RingB];

/// A file that has been checked, with its pages in a cache's layout.
pub(crate) struct Arrival<'a> {
    states: &'a [u8],
    pages: Vec<u8>,
    /// One for each slot, if the file has them.
    pub origins: Option<Vec<Origin>>,
    pub has_pending_tokens: bool,
}

/// What a file says of one slot in one layer.
#[derive(Clone, Copy, Default)]
struct Cursors {
    ring: Cursor,
    conv_pending: u32,
    is_conv_ahead: bool,
}

impl StateCache<'_> {
    /// Enqueues overwriting these slots with those of an exported file, in order. The file must
    /// come from the same model, with the same shapes and types, and its entries must fit this cache's
    /// rings. If it is refused, nothing has changed.
    pub fn import(&mut self, stream: &Stream, slots: &[impl SlotId], file: &[u8]) -> Result<()> {
        self.indices(slots)?;
        self.write_arrival(stream, slots, &self.read_file(file, slots.len())?)
    }

    pub(crate) fn write_arrival(
        &mut self,
        stream: &Stream,
        slots: &[impl SlotId],
        arrival: &Arrival<'_>,
    ) -> Result<()> {
        let views = self.contents(&self.format()?, slots)?;
        let (states, pages) = views.split_at(slots.len() * self.config.layers);
        staging::upload(stream, states, arrival.states)?;
        staging::upload(stream, pages, &arrival.pages)
    }

    pub(crate) fn read_file<'f>(&self, file: &'f [u8], slots: usize) -> Result<Arrival<'f>> {
        self.format()?.read(file, slots)
    }
}

impl Format {
    fn read<'f>(&self, file: &'f [u8], slots: usize) -> Result<Arrival<'f>> {
        let (file, config, lead) = (Opened::new(file)?, &self.config, [slots, self.config.layers]);
        self.check_names(&file)?;
        let states = file.data(STATES, config.dtype, &[&lead[..], &config.state_shape].concat())?;
        let cursors = self.read_cursors(&file, lead)?;

        let page_bytes = self.page.bytes;
        let mut pages = vec![0; cursors.len() * page_bytes];
        let has_ring = file.shape(RING_CURSOR).is_some();
        for placed in self.parts().iter().filter(|own| has_ring || !RING_PARTS.contains(&own.part))
        {
            self.read_part(&file, lead, placed, &cursors, &mut pages)?;
        }
        for (page, cursors) in pages.chunks_mut(page_bytes).zip(&cursors) {
            page[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&self.header(cursors)));
        }
        let origins = file
            .shape(ORIGINS)
            .map(|_| file.data(ORIGINS, DType::U8, &[slots, size_of::<Origin>()]));
        let origins = origins.transpose()?.map(|bytes| {
            bytes.chunks(size_of::<Origin>()).map(bytemuck::pod_read_unaligned).collect()
        });
        let has_pending_tokens = cursors.iter().any(|own| own.ring.pending + own.conv_pending > 0);
        Ok(Arrival { states, pages, origins, has_pending_tokens })
    }

    fn check_names(&self, file: &Opened<'_>) -> Result<()> {
        // Version 1 names none, since it had only Mamba2.
        if file.version > 1 || self.config.recurrence.is_delta() {
            file.expect("recurrence", self.recurrence())?;
        }
        if let (Some(model), Some(_)) = (&self.model, file.get("model")) {
            file.expect("model", model)?;
        }
        let own = self.parts().iter().map(|placed| placed.part).chain(RING_PARTS).map(name_of);
        let known: Vec<_> = own.chain([STATES, RING_CURSOR, CONV_CURSOR, ORIGINS]).collect();
        match file.tensors.names().into_iter().filter(|name| !known.contains(name)).min() {
            Some(name) => Err(refused(format_args!("this cache has no place for its `{name}`"))),
            None => Ok(()),
        }
    }

    /// Each page's cursors, if its entries fit.
    fn read_cursors(&self, file: &Opened<'_>, [slots, layers]: [usize; 2]) -> Result<Vec<Cursors>> {
        let mut all = vec![Cursors::default(); slots * layers];
        let has_ring = RING_PARTS
            .map(name_of)
            .iter()
            .chain([&RING_CURSOR])
            .any(|name| file.shape(name).is_some());
        if has_ring {
            let words = file.data(RING_CURSOR, DType::I32, &[slots, layers, 4])?.chunks(16);
            for (own, [start, live, pending, _]) in
                all.iter_mut().zip(words.map(bytemuck::pod_read_unaligned::<[u32; 4]>))
            {
                (own.ring, own.conv_pending) = (Cursor { start, live, pending }, pending);
            }
        }
        if self.config.conv.is_some() && file.version > 1 {
            let words = file.data(CONV_CURSOR, DType::I32, &[slots, layers, 2])?.chunks(8);
            for (own, [pending, is_ahead]) in
                all.iter_mut().zip(words.map(bytemuck::pod_read_unaligned::<[u32; 2]>))
            {
                (own.conv_pending, own.is_conv_ahead) = (pending, is_ahead != 0);
            }
        }
        let ring = self.config.replay.as_ref();
        let [window, step] = ring.map_or([0; 2], |ring| [ring.window, ring.max_tokens]);
        let conv_room = self.config.conv.as_ref().map_or(usize::MAX, |conv| conv.max_tokens);
        for own in &all {
            let [live, pending] = [own.ring.live, own.ring.pending].map(|count| count as usize);
            if live + pending > window {
                return Err(refused(format_args!(
                    "it has {} entries in a ring, and this cache has room for {window}",
                    live + pending
                )));
            } else if pending > step || own.conv_pending as usize > conv_room {
                return Err(refused("it has more pending tokens than this cache's steps have"));
            }
        }
        Ok(all)
    }

    /// The cursor's place in this cache's ring.
    fn moved(&self, cursor: Cursor) -> Cursor {
        let rows = self.config.replay.as_ref().map_or(1, |ring| ring.rows());
        Cursor { start: cursor.start % rows as u32, ..cursor }
    }

    fn header(&self, cursors: &Cursors) -> Header {
        let conv = match (cursors.is_conv_ahead, cursors.conv_pending) {
            (true, _) => Mark::AHEAD,
            (false, 0) => Mark::STORED,
            _ => Mark::SPECULATED,
        };
        Header {
            cursor: self.moved(cursors.ring).to_bits(),
            state: Mark::STORED,
            conv,
            conv_pending: cursors.conv_pending,
            ..Header::default()
        }
    }

    fn read_part(
        &self,
        file: &Opened<'_>,
        lead: [usize; 2],
        Placed { part, layout, bytes }: &Placed,
        cursors: &[Cursors],
        pages: &mut [u8],
    ) -> Result<()> {
        let (name, mut shape) = (name_of(*part), [&lead[..], layout.shape()].concat());
        let pages = pages.chunks_mut(self.page.bytes).map(|page| &mut page[bytes.clone()]);
        let Some(axis) = row_axis(*part) else {
            let data = file.data(name, layout.dtype, &shape)?.chunks(bytes.len());
            pages.zip(data).for_each(|(to, from)| to.copy_from_slice(from));
            return Ok(());
        };
        let own_rows = layout.shape()[axis];
        let rows = file.shape(name).and_then(|found| found.get(2 + axis).copied());
        let rows = rows.filter(|&rows| rows > 0).unwrap_or(own_rows);
        shape[2 + axis] = rows;
        let data = file.data(name, layout.dtype, &shape)?;
        let history =
            self.config.conv.as_ref().filter(|_| *part == Part::Conv).map(|conv| conv.width - 1);
        history.map_or(Ok(()), |history| file.expect("conv_width", &(history + 1).to_string()))?;

        let row_bytes = layout.strides()[axis] * layout.dtype.size_bytes();
        for (index, (to, &Cursors { ring, conv_pending, .. })) in pages.zip(cursors).enumerate() {
            let [start, own_start, count] = match history {
                Some(history) => [0, 0, history + conv_pending as usize],
                None => [ring.start, self.moved(ring).start, ring.live + ring.pending]
                    .map(|n| n as usize),
            };
            if start >= rows || count > rows {
                return Err(refused(format_args!("a cursor is outside its `{name}`")));
            }
            let len = data.len() / cursors.len();
            let from = (&data[index * len..][..len], Lap { start, rows });
            copy_rows(from, (to, Lap { start: own_start, rows: own_rows }), count, row_bytes);
        }
        Ok(())
    }
}
