//! From plain requests to slots, tables and cursors.

use std::collections::HashMap;
use std::ops::Range;

use super::prefixes::Prefixes;
use super::step::{Activations, Buffers, Table, Tables, Views};
use super::{Mamba2Mixer, MixerConfig, Step, StepShape};
use crate::cache::{Slot, StateCache};
use crate::error::require;
use crate::plan::MAX_COUNT;
use crate::ssd::{Accept, Materialize};
use crate::{DType, Error, Result, Stream, Tensor};

/// The largest step, and prefix caching.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct BatcherConfig {
    /// The most decode rows in a step, and the most prefill rows.
    pub max_rows: usize,
    /// The most tokens in a step. A longer prompt goes in several.
    pub max_tokens: usize,
    /// Tokens in a block, if prefixes are cached.
    pub block_size: Option<usize>,
}

impl BatcherConfig {
    /// With no prefix caching.
    pub fn new(max_rows: usize, max_tokens: usize) -> Self {
        Self { max_rows, max_tokens, block_size: None }
    }

    /// Keeps the state at each multiple of `tokens` in a slot that no request needs, for later
    /// requests to start from. It must be at least a decode row's tokens.
    pub fn block_size(self, tokens: usize) -> Self {
        Self { block_size: Some(tokens), ..self }
    }
}

/// An admitted request. Once it is released, using the handle is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(Slot);

impl Request {
    /// The slot that holds its running state.
    pub fn slot(self) -> Slot {
        self.0
    }
}

/// One request's part of a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Row<'a> {
    /// The request.
    pub request: Request,
    /// Its next tokens: some of its prompt, or its latest token and any drafts.
    pub tokens: &'a [u32],
    /// How many of those, at the end, are drafts.
    pub drafts: usize,
}

impl<'a> Row<'a> {
    /// A row with no drafts.
    pub fn new(request: Request, tokens: &'a [u32]) -> Self {
        Self { request, tokens, drafts: 0 }
    }

    /// Marks the last tokens as drafts, which [`Batcher::finish`] may reject.
    pub fn drafts(self, drafts: usize) -> Self {
        Self { drafts, ..self }
    }
}

/// A row of the step in progress.
#[derive(Debug)]
struct Running {
    request: Request,
    tokens: Vec<u32>,
    drafts: usize,
    is_decode: bool,
    /// The blocks that its prefill stores, by their ends.
    snapshots: Vec<(usize, Slot)>,
}

/// Serves requests with a stack of mixers: it owns their cache, and works out each step's tables.
///
/// A request that has a state and few enough tokens is a decode row, and any other a prefill row.
#[derive(Debug)]
pub struct Batcher<'m> {
    config: BatcherConfig,
    mixer: MixerConfig,
    stream: Stream,
    cache: StateCache<'m>,
    /// `[layers, heads]`.
    a: Tensor,
    buffers: Buffers,
    /// `[3, max_rows]`: sources, counts and destinations, for what follows a step.
    moves: Tensor,
    /// The tokens that each request's state holds.
    requests: HashMap<Request, Vec<u32>>,
    prefixes: Prefixes,
    step: Option<(StepShape, Vec<Running>)>,
}

impl<'m> Batcher<'m> {
    /// Takes a cache with a layer for each of `mixers`, as [`MixerConfig::cache_config`] describes it.
    /// Its state type, window and rounding are free. All the batcher's work goes on `stream`.
    pub fn new(
        stream: &Stream,
        mixers: &[Mamba2Mixer],
        cache: StateCache<'m>,
        config: BatcherConfig,
    ) -> Result<Self> {
        let (held, counts) = (cache.config(), 1..=MAX_COUNT);
        require!(
            mixers.len() == held.layers,
            "mixers",
            mixers.len(),
            "number the cache's {} layers",
            held.layers
        );
        let (mixer, row_tokens) =
            (&mixers[0].config, held.replay.as_ref().map_or(1, |ring| ring.max_tokens));
        let mut expected = mixer.cache_config(1, 1, row_tokens);
        expected.replay =
            expected.replay.zip(held.replay.as_ref()).map(|(ring, held)| ring.window(held.window));
        let fits = held.replay.is_some()
            && (held.state_shape, &held.replay, &held.conv)
                == (expected.state_shape, &expected.replay, &expected.conv);
        require!(
            fits,
            "cache",
            held,
            "have the states, rings and conv states of `MixerConfig::cache_config`"
        );
        mixers.iter().try_for_each(|other| check_alike(mixer, &other.config))?;
        require!(
            counts.contains(&config.max_rows),
            "max_rows",
            config.max_rows,
            "be in {counts:?}"
        );
        require!(
            counts.contains(&config.max_tokens),
            "max_tokens",
            config.max_tokens,
            "be in {counts:?}"
        );
        require!(
            config.block_size.is_none_or(|size| size >= row_tokens),
            "block_size",
            config.block_size,
            "be at least a decode row's {row_tokens} tokens"
        );

        let a = mixers
            .iter()
            .map(|mixer| mixer.a.view().to_vec::<f32>(stream))
            .collect::<Result<Vec<_>>>()?;
        let snapshots = config
            .block_size
            .map_or(0, |size| held.slots.min(config.max_rows + config.max_tokens / size));
        Ok(Self {
            a: Tensor::from_slice(stream, &[mixers.len(), mixer.state_shape[0]], &a.concat())?,
            buffers: Buffers::new(
                stream,
                mixers,
                config.max_rows.max(snapshots),
                config.max_tokens,
            )?,
            moves: Tensor::zeros(stream, DType::I32, &[3, config.max_rows])?,
            mixer: mixer.clone(),
            stream: stream.clone(),
            requests: HashMap::new(),
            prefixes: Prefixes::default(),
            step: None,
            config,
            cache,
        })
    }

    /// The cache, to read or to export from.
    pub fn cache(&self) -> &StateCache<'m> {
        &self.cache
    }

    /// Gives a request a slot. It starts from the longest cached prefix that leaves at least one of
    /// its prompt's tokens to run: see [`Self::tokens`].
    pub fn admit(&mut self, prompt: &[u32]) -> Result<Request> {
        let Some((len, block)) =
            self.prefixes.take_longest(&prompt[..prompt.len().saturating_sub(1)])
        else {
            let slot = self.prefixes.allocate(&mut self.cache)?;
            return Ok(self.start(slot, &[]));
        };
        // With no other slot to be had, the request takes the block's.
        let Ok(slot) = self.prefixes.allocate(&mut self.cache) else {
            return Ok(self.start(block, &prompt[..len]));
        };
        self.prefixes.insert(&mut self.cache, &prompt[..len], block)?;
        self.cache.copy(&self.stream, block, slot).inspect_err(|_| drop(self.cache.free(slot)))?;
        Ok(self.start(slot, &prompt[..len]))
    }

    /// Admits a request whose state after `tokens` is in a file from [`StateCache::export`].
    #[cfg(feature = "checkpoint")]
    pub fn import(&mut self, tokens: &[u32], file: &[u8]) -> Result<Request> {
        let slot = self.prefixes.allocate(&mut self.cache)?;
        self.cache
            .import(&self.stream, &[slot], file)
            .inspect_err(|_| drop(self.cache.free(slot)))?;
        Ok(self.start(slot, tokens))
    }

    fn start(&mut self, slot: Slot, tokens: &[u32]) -> Request {
        self.requests.insert(Request(slot), tokens.into());
        Request(slot)
    }

    /// Frees a request's slot. The blocks that it finished stay cached.
    pub fn release(&mut self, request: Request) -> Result<()> {
        let is_running =
            self.step.iter().flat_map(|(_, rows)| rows).any(|row| row.request == request);
        require!(!is_running, "request", request, "not be in an unfinished step");
        self.cache.free(request.0)?;
        self.requests.remove(&request);
        Ok(())
    }

    /// The tokens that a request's state holds. Its next row goes on from there.
    pub fn tokens(&self, request: Request) -> Result<&[u32]> {
        self.cache.indices(&[request.0]).map(|_| &self.requests[&request][..])
    }

    /// For each block that a request has finished, the slot with the state at its end, while that
    /// is cached.
    pub fn block_table(&self, request: Request) -> Result<Vec<Option<Slot>>> {
        let tokens = self.tokens(request)?;
        Ok(self.block_ends(0..tokens.len()).map(|end| self.prefixes.find(&tokens[..end])).collect())
    }

    /// The ends of blocks that these positions reach.
    fn block_ends(
        &self,
        positions: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let size = self.config.block_size.unwrap_or(usize::MAX);
        (positions.start / size..positions.end / size).map(move |block| (block + 1) * size)
    }

    fn is_decode(&self, row: &Row<'_>) -> bool {
        !self.requests[&row.request].is_empty() && row.tokens.len() <= self.row_tokens()
    }

    fn row_tokens(&self) -> usize {
        self.cache.config().replay.as_ref().map_or(1, |ring| ring.max_tokens)
    }

    /// The least shape that holds the rows, whose requests must be valid.
    fn least_shape(&self, rows: &[Row<'_>]) -> Result<StepShape> {
        let mut shape = StepShape::default();
        for row in rows {
            let len = row.tokens.len();
            require!(
                row.drafts < len,
                "rows",
                (len, row.drafts),
                "each have more tokens than drafts"
            );
            if self.is_decode(row) {
                (shape.decode_rows, shape.decode_tokens, shape.row_tokens) =
                    (shape.decode_rows + 1, shape.decode_tokens + len, shape.row_tokens.max(len));
            } else {
                require!(
                    row.drafts == 0,
                    "rows",
                    len,
                    "have drafts only after a prompt, in at most {} tokens",
                    self.row_tokens()
                );
                shape = shape.prefill(shape.prefill_rows + 1, shape.prefill_tokens + len);
            }
        }
        Ok(shape)
    }

    /// Begins a step, and uploads its tables. With `padded_to`, it has that shape, so that a graph
    /// captured for an earlier one can run it.
    pub fn begin(&mut self, rows: &[Row<'_>], padded_to: Option<StepShape>) -> Result<Step> {
        require!(
            self.step.is_none(),
            "rows",
            format_args!("a step in progress"),
            "wait for the last step's `finish`"
        );
        let slots =
            self.cache.indices(&rows.iter().map(|row| row.request.0).collect::<Vec<_>>())?;
        let (needed, BatcherConfig { max_rows, max_tokens, .. }) =
            (self.least_shape(rows)?, &self.config);
        let shape = padded_to.unwrap_or(needed);
        require!(shape.holds(&needed), "padded_to", shape, "hold {needed:?}");
        let row_tokens = usize::from(shape.decode_rows > 0)..=self.row_tokens();
        let fits = shape.decode_rows.max(shape.prefill_rows) <= *max_rows
            && shape.tokens() <= *max_tokens
            && row_tokens.contains(&shape.row_tokens);
        require!(
            fits,
            "rows",
            shape,
            "have at most {max_rows} rows of each kind and {max_tokens} tokens, {row_tokens:?} in a decode row"
        );

        let (mut tables, mut step, mut running) =
            (Tables::default(), Step { shape, rows: Vec::new() }, Vec::new());
        for (row, slot) in rows.iter().zip(slots) {
            let (len, is_decode, mut snapshots) =
                (row.tokens.len(), self.is_decode(row), Vec::new());
            tables.push(
                if is_decode { Table::DecodeSlots } else { Table::PrefillSlots },
                slot as usize,
            );
            step.rows.push(if is_decode {
                tables.push_run(Table::DecodeBounds, len)
            } else {
                snapshots = self.add_snapshots(&mut tables, row)?;
                tables.push(Table::Continues, usize::from(!self.requests[&row.request].is_empty()));
                let start = shape.decode_tokens + tables.push_run(Table::PrefillBounds, len).start;
                start..start + len
            });
            running.push(Running {
                request: row.request,
                tokens: row.tokens.into(),
                drafts: row.drafts,
                is_decode,
                snapshots,
            });
        }
        if let Err(error) = self.buffers.upload(&self.stream, &tables) {
            running
                .iter()
                .flat_map(|row| &row.snapshots)
                .try_for_each(|&(_, slot)| self.cache.free(slot))?;
            return Err(error);
        }
        self.step = Some((shape, running));
        Ok(step)
    }

    /// Finds slots for the blocks that a prefill row finishes. If they are short, later blocks win.
    fn add_snapshots(&mut self, tables: &mut Tables, row: &Row<'_>) -> Result<Vec<(usize, Slot)>> {
        let done = &self.requests[&row.request];
        let (start, tokens) = (done.len(), [done, row.tokens].concat());
        let ends = self
            .block_ends(start..tokens.len())
            .rev()
            .filter(|&end| self.prefixes.find(&tokens[..end]).is_none());
        let ends: Vec<_> =
            ends.take(self.buffers.table_len() - tables.end(Table::SnapshotBounds)).collect();
        let mut snapshots: Vec<_> = ends
            .into_iter()
            .map_while(|end| Some((end, self.prefixes.allocate(&mut self.cache).ok()?)))
            .collect();
        snapshots.reverse();
        for &(end, slot) in &snapshots {
            tables.push(Table::SnapshotOffsets, end - start);
            tables.push(Table::SnapshotSlots, self.cache.indices(&[slot])?[0] as usize);
        }
        tables.push_run(Table::SnapshotBounds, snapshots.len());
        Ok(snapshots)
    }

    /// The step in progress, for one of the batcher's mixers.
    pub(super) fn current(&self, mixer: &MixerConfig) -> Result<(Views<'_>, Activations<'_>)> {
        let (shape, _) = self.step.as_ref().ok_or_else(no_step)?;
        check_alike(&self.mixer, mixer)?;
        Ok((self.buffers.views(*shape)?, self.buffers.activations(mixer, shape.tokens())?))
    }

    /// Ends the step once every layer has been launched. `accepted_drafts` has, for each row, how
    /// many of its drafts to keep.
    pub fn finish(&mut self, accepted_drafts: &[usize]) -> Result<()> {
        let (_, rows) = self.step.as_ref().ok_or_else(no_step)?;
        let drafts: Vec<_> = rows.iter().map(|row| row.drafts).collect();
        let fits = accepted_drafts.len() == drafts.len()
            && accepted_drafts.iter().zip(&drafts).all(|(kept, all)| kept <= all);
        require!(
            fits,
            "accepted_drafts",
            accepted_drafts,
            "be at most the rows' drafts, {drafts:?}"
        );
        self.stream.idle_queue("finish a step")?;

        let (shape, rows) = self.step.take().ok_or_else(no_step)?;
        let (mut accepted, mut finishing, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for (row, kept_drafts) in rows.into_iter().zip(accepted_drafts) {
            let (tokens, kept) = (
                self.requests.entry(row.request).or_default(),
                row.tokens.len() - row.drafts + kept_drafts,
            );
            let start = tokens.len();
            tokens.extend(&row.tokens[..kept]);
            blocks.extend(row.snapshots.into_iter().map(|(end, slot)| (row.request, end, slot)));
            if row.is_decode {
                accepted.push((row.request.0, kept, row.request.0));
                let end = self
                    .block_ends(start..start + kept)
                    .find(|&end| self.prefixes.find(&self.requests[&row.request][..end]).is_none());
                if let Some((end, slot)) =
                    end.and_then(|end| Some((end, self.prefixes.allocate(&mut self.cache).ok()?)))
                {
                    finishing.push((row.request.0, end - start, slot));
                    blocks.push((row.request, end, slot));
                }
            }
        }
        // A block that ends inside the step is stored first, while those tokens are still pending.
        self.fold(&finishing)?;
        if shape.speculates() && !accepted.is_empty() {
            self.upload_moves(&accepted)?;
            let [slots, counts] = [0, 1]
                .map(|table| self.moves.view().select(0, table)?.narrow(0, 0..accepted.len()));
            Accept::new(&mut self.cache, slots?, counts?).plan(&self.stream)?.launch()?;
        }
        blocks.into_iter().try_for_each(|(request, end, slot)| {
            self.prefixes.insert(&mut self.cache, &self.requests[&request][..end], slot)
        })
    }

    /// Enqueues folding a request's ring into its slot, whose state is then the true one. Serving
    /// never needs this, but reading the state does.
    pub fn materialize(&mut self, request: Request) -> Result<()> {
        require!(
            self.step.is_none(),
            "request",
            format_args!("a step in progress"),
            "wait for the last step's `finish`"
        );
        self.fold(&[(request.0, 0, request.0)])
    }

    /// Stores each source, with its live entries and this many pending ones, in its destination.
    fn fold(&mut self, moves: &[(Slot, usize, Slot)]) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        self.upload_moves(moves)?;
        let [sources, counts, destinations] =
            [0, 1, 2].map(|table| self.moves.view().select(0, table)?.narrow(0, 0..moves.len()));
        let op = Materialize::new(&mut self.cache, self.a.view(), sources?);
        op.accepted(counts?).destination_indices(destinations?).plan(&self.stream)?.launch()
    }

    fn upload_moves(&mut self, moves: &[(Slot, usize, Slot)]) -> Result<()> {
        let (sources, destinations): (Vec<_>, Vec<_>) =
            moves.iter().map(|&(source, _, destination)| (source, destination)).unzip();
        let mut tables = [
            self.cache.indices(&sources)?,
            moves.iter().map(|row| row.1 as i32).collect(),
            self.cache.indices(&destinations)?,
        ];
        tables.iter_mut().for_each(|table| table.resize(self.config.max_rows, -1));
        self.moves.view_mut().copy_from_slice(&self.stream, &tables.concat())
    }
}

fn no_step() -> Error {
    Error::invalid("batcher", "have begun a step", format_args!("none"))
}

fn check_alike(first: &MixerConfig, other: &MixerConfig) -> Result<()> {
    let sizes = |config: &MixerConfig| {
        (config.hidden, config.state_shape, config.groups, config.conv_width)
    };
    require!(
        sizes(first) == sizes(other),
        "mixers",
        sizes(other),
        "all have the sizes {:?}",
        sizes(first)
    );
    Ok(())
}
