//! From plain requests to slots, tables and cursors.

mod begin;
mod finish;

use std::collections::HashMap;
use std::sync::Arc;

use super::prefixes::Prefixes;
use super::progress::Progress;
use super::request::Text;
use super::stack::{Outline, check_stack};
use super::step::{Activations, Buffers, Views};
use super::{BatcherConfig, Mixer, Request, StepShape};
use crate::cache::{Note, Origin, Slot, StateCache};
use crate::runtime::error::require;
use crate::{DType, Error, Plan, Result, Stream, Tensor};

/// What is known of an admitted request.
#[derive(Debug)]
struct Admitted {
    text: Text,
    /// If it starts from a cached block, the rest of its prompt, until its first step.
    rest_of_prompt: Option<Vec<u32>>,
    /// Other requests may start from its blocks.
    shares_blocks: bool,
    is_running: bool,
    /// A step was aborted when only some layers had run it.
    is_lost: bool,
}

/// A row of the step in progress.
#[derive(Debug)]
struct Running {
    request: Request,
    tokens: Vec<u32>,
    drafts: usize,
    is_decode: bool,
    /// The blocks that its prefill stores.
    snapshots: Vec<(Origin, Slot)>,
}

/// Serves requests with a stack of mixers: it owns their cache, and works out each step's tables.
///
/// A request that has a state and few enough tokens is a decode row, and any other a prefill row.
#[derive(Debug)]
pub struct Batcher<'m> {
    config: BatcherConfig,
    /// Each layer's.
    mixer_ids: Vec<u64>,
    /// The most tokens in a decode row.
    row_tokens: usize,
    is_invariant: bool,
    stream: Stream,
    cache: StateCache<'m>,
    /// Mamba2's, `[layers, heads]`.
    a: Option<Tensor>,
    buffers: Buffers,
    /// `[3, max_rows]`: sources, counts and destinations, for what follows a step.
    moves: Tensor,
    requests: HashMap<Request, Admitted>,
    prefixes: Prefixes,
    step: Option<(StepShape, Vec<Running>)>,
    progress: Arc<Progress>,
}

impl<'m> Batcher<'m> {
    /// Takes a cache with a layer for each of `mixers`, as their [`cache_config`](super::MixerConfig::cache_config) describes it.
    /// Its state type, window and rounding are free. All the batcher's work goes on `stream`.
    ///
    /// Unless the cache [names its model](crate::cache::CacheConfig::model), exported slots name it by
    /// a hash of the mixers' weights, which this reads once.
    pub fn new(
        stream: &Stream,
        mixers: &[impl Mixer],
        cache: StateCache<'m>,
        config: BatcherConfig,
    ) -> Result<Self> {
        let stack: Vec<_> = mixers.iter().map(|mixer| mixer.outline()).collect();
        let row_tokens = check_stack(&stack, cache.config())?;
        config.check(row_tokens)?;
        #[cfg(feature = "checkpoint")]
        let cache = super::fingerprint::name_model(stream, mixers, cache)?;

        let a = mixers.iter().filter_map(|mixer| mixer.a()).map(|a| a.view().to_vec::<f32>(stream));
        let (a, shape) = (
            a.collect::<Result<Vec<_>>>()?.concat(),
            [mixers.len(), stack[0].config.state_shape[0]],
        );
        let block_ends = config.block_size.map_or(0, |size| config.max_tokens / size);
        Ok(Self {
            mixer_ids: stack.iter().map(|mixer| mixer.id).collect(),
            row_tokens,
            is_invariant: stack.iter().any(|mixer| mixer.config.batch_invariant),
            stream: stream.clone(),
            a: (!a.is_empty()).then(|| Tensor::from_slice(stream, &shape, &a)).transpose()?,
            buffers: Buffers::new(stream, mixers, config.max_rows + block_ends, config.max_tokens)?,
            moves: Tensor::zeros(stream, DType::I32, &[3, config.max_rows])?,
            requests: HashMap::new(),
            prefixes: Prefixes::default(),
            step: None,
            progress: Progress::new(stream, mixers.len())?,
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
        self.admit_salted(prompt, b"")
    }

    /// As [`Self::admit`], but it shares blocks only with requests of the same `salt`. That should
    /// name all that its states depend on besides its tokens, such as an adapter or an image, and the
    /// tenant, if others must not learn what it has sent.
    pub fn admit_salted(&mut self, prompt: &[u32], salt: &[u8]) -> Result<Request> {
        self.stream.idle_queue("admit a request")?;
        let mut text = Text::new(blake3::hash(salt).into(), self.config.block_size);
        let blocks = text.blocks_of(&prompt[..prompt.len().saturating_sub(1)]);
        let cached =
            blocks.into_iter().rev().find_map(|block| Some((block, self.prefixes.take(&block)?)));
        self.prefixes.make_room(&mut self.cache)?;
        let Some((block, block_slot)) = cached else {
            let slot = self.cache.allocate_on(&self.stream)?;
            return self.start(slot, text, None, true);
        };
        // With no other slot to be had, the request takes the block's.
        let slot = if self.cache.available() == 0 {
            block_slot
        } else {
            self.prefixes.insert(&mut self.cache, block, block_slot)?;
            self.cache.allocate_with(|cache, slot| cache.copy(&self.stream, block_slot, slot))?
        };
        let (prefix, rest) = prompt.split_at(block.tokens as usize);
        text.extend(prefix);
        self.start(slot, text, Some(rest.into()), true)
    }

    /// Admits a request whose state after `tokens` is in a file from [`StateCache::export`]. It keeps
    /// its salt. A file that no batcher's cache wrote does not say which tokens it has seen, so no
    /// other request starts from this one's blocks.
    #[cfg(feature = "checkpoint")]
    pub fn import(&mut self, tokens: &[u32], file: &[u8]) -> Result<Request> {
        let arrival = self.cache.read_file(file, 1)?;
        let origin = arrival.origins.as_ref().map(|origins| origins[0]);
        let mut text =
            Text::new(origin.map_or([0; 32], |origin| origin.salt), self.config.block_size);
        text.extend(tokens);
        let problem = match origin {
            _ if arrival.has_pending_tokens => Some("it has tokens that are still pending".into()),
            Some(Origin { tokens: seen, .. }) if seen != tokens.len() as u64 => {
                Some(format!("its state has seen {seen} tokens, not {}", tokens.len()))
            }
            Some(origin) if origin != text.origin() => {
                Some("its state has seen other tokens".into())
            }
            _ => None,
        };
        problem.map_or(Ok(()), |problem| Err(Error::Import { problem }))?;
        self.prefixes.make_room(&mut self.cache)?;
        let slot = self
            .cache
            .allocate_with(|cache, slot| cache.write_arrival(&self.stream, &[slot], &arrival))?;
        self.start(slot, text, None, origin.is_some() && !self.is_invariant)
    }

    fn start(
        &mut self,
        slot: Slot,
        text: Text,
        rest_of_prompt: Option<Vec<u32>>,
        shares_blocks: bool,
    ) -> Result<Request> {
        self.cache.set_note(slot, Note::Holds(text.origin()))?;
        let admitted =
            Admitted { text, rest_of_prompt, shares_blocks, is_running: false, is_lost: false };
        self.requests.insert(Request(slot), admitted);
        Ok(Request(slot))
    }

    /// Admits a copy of a request, as for beam search or several samples. It enqueues copying the slot.
    pub fn fork(&mut self, request: Request) -> Result<Request> {
        self.stream.idle_queue("fork a request")?;
        let Admitted { text, rest_of_prompt, shares_blocks, is_running, .. } =
            self.admitted(request)?;
        require!(!is_running, "request", request, "not be in an unfinished step");
        let (text, rest_of_prompt, shares_blocks) =
            (text.clone(), rest_of_prompt.clone(), *shares_blocks);
        self.prefixes.make_room(&mut self.cache)?;
        let slot =
            self.cache.allocate_with(|cache, slot| cache.copy(&self.stream, request.0, slot))?;
        self.start(slot, text, rest_of_prompt, shares_blocks)
    }

    /// Frees a request's slot. The blocks that it finished stay cached.
    pub fn release(&mut self, request: Request) -> Result<()> {
        let is_running = self.requests.get(&request).is_some_and(|admitted| admitted.is_running);
        require!(!is_running, "request", request, "not be in an unfinished step");
        self.cache.free(request.0)?;
        self.requests.remove(&request);
        Ok(())
    }

    fn admitted(&self, request: Request) -> Result<&Admitted> {
        self.cache.indices(&[request.0])?;
        let admitted = &self.requests[&request];
        require!(
            !admitted.is_lost,
            "request",
            request,
            "not have lost its state in an aborted step"
        );
        Ok(admitted)
    }

    /// The tokens that a request's state holds. Its next row goes on from there.
    pub fn tokens(&self, request: Request) -> Result<&[u32]> {
        Ok(self.admitted(request)?.text.tokens())
    }

    /// For each block that a request has finished, the slot with the state at its end, while that
    /// is cached.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn block_table(&self, request: Request) -> Result<Vec<Option<Slot>>> {
        let blocks = self.admitted(request)?.text.blocks();
        Ok(blocks.iter().map(|&hash| self.prefixes.find(hash)).collect())
    }

    /// The step in progress for a layer's mixer, and the plan that its launches must follow.
    pub(super) fn current<'a>(
        &'a self,
        mixer: &Outline,
        layer: usize,
        stream: &'a Stream,
    ) -> Result<(Views<'a>, Activations<'a>, Plan<'a>)> {
        let &(shape, _) = self.step.as_ref().ok_or_else(no_step)?;
        require!(stream.is(&self.stream), "stream", stream, "be the batcher's");
        let own = self.mixer_ids.iter().position(|&id| id == mixer.id);
        let own = own.ok_or_else(|| {
            Error::invalid("batcher", "have been made with this mixer", format_args!("another's"))
        })?;
        require!(
            layer == own,
            "layer",
            layer,
            "be this mixer's place in the batcher's stack, {own}"
        );
        Ok((
            self.buffers.views(shape)?,
            self.buffers.activations(mixer, shape.tokens())?,
            self.progress.turn(layer, shape, stream)?,
        ))
    }

    fn check_no_step(&self, argument: &'static str) -> Result<()> {
        let value = format_args!("a step in progress");
        require!(
            self.step.is_none(),
            argument,
            value,
            "wait for the last step's `finish` or `abort`"
        );
        Ok(())
    }
}

fn no_step() -> Error {
    Error::invalid("batcher", "have begun a step", format_args!("none"))
}
