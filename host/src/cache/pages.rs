//! What a slot holds besides its state, as one *page* in each layer.

use std::ops::Range;
use std::sync::Arc;

use ferromamba_kernels::abi::{Pages, Part};

use super::config::PARTS;
use super::{CacheConfig, ReplayConfig};
use crate::runtime::error::require;
use crate::runtime::memory::Allocation;
use crate::runtime::plan::{MAX_COUNT, Planner};
use crate::runtime::tensor::Layout;
use crate::{DType, Result, Stream, View};

/// Parts start on cache lines, so that counting a cursor's readers slows no other access.
const ALIGN_BYTES: usize = 128;

/// Where a part is in each page.
#[derive(Clone, Debug)]
pub(crate) struct Placed {
    pub part: Part,
    #[cfg_attr(not(feature = "checkpoint"), expect(dead_code, reason = "only files need it"))]
    pub layout: Layout,
    pub bytes: Range<usize>,
}

/// A page's parts, one after another.
#[derive(Clone, Debug)]
pub(crate) struct PageLayout {
    pub parts: Vec<Placed>,
    pub bytes: usize,
}

impl PageLayout {
    /// The parts of a valid `config`'s slots, each on a multiple of `align_bytes`.
    pub fn new(config: &CacheConfig, align_bytes: usize) -> Result<Self> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for &part in &PARTS[..Pages::PARTS] {
            let Some((dtype, shape)) = config.shape_of(part) else { continue };
            let layout = Layout::dense(dtype, &shape[1..])?;
            let bytes = end..end + layout.bytes();
            end = bytes.end.next_multiple_of(align_bytes);
            require!(
                end <= MAX_COUNT,
                "config",
                end,
                "need at most {MAX_COUNT} bytes beside each state"
            );
            parts.push(Placed { part, layout, bytes });
        }
        Ok(Self { parts, bytes: end })
    }
}

/// Pages for many layers, in memory that the library owns.
#[derive(Debug)]
pub(crate) struct PageStore {
    pub(super) memory: Arc<Allocation>,
    pub(super) page: PageLayout,
    pub(super) layer_bytes: usize,
}

impl PageStore {
    /// The pages of a cache's slots.
    pub fn new(stream: &Stream, config: &CacheConfig) -> Result<Self> {
        let page = PageLayout::new(config, ALIGN_BYTES)?;
        let all = Layout::dense(DType::U8, &[config.layers, config.slots, page.bytes])?;
        Ok(Self { memory: stream.allocate_zeroed(all.len())?, layer_bytes: all.strides()[0], page })
    }

    /// For each of `rows`, a ring that holds one step and no history.
    pub fn for_records(
        stream: &Stream,
        cache: &CacheConfig,
        rows: usize,
        step: &ReplayConfig,
    ) -> Result<Self> {
        let config = CacheConfig::new(cache.layers, rows, cache.state_shape);
        Self::new(stream, &config.recurrence(cache.recurrence).replay(step.clone().window(0)))
    }

    /// The address of a layer's first page.
    pub(super) fn address(&self, layer: usize) -> u64 {
        self.memory.block.address + (layer * self.layer_bytes) as u64
    }

    /// One layer's records of `tokens` entries, for a kernel.
    pub fn bind_records<'a>(
        &'a self,
        planner: &mut Planner<'a>,
        layer: usize,
        tokens: u32,
    ) -> Result<Pages> {
        planner.keep("records", View::whole(&self.memory, Layout::dense(DType::U8, &[])?))?;
        let mut pages = Pages {
            layer_bytes: self.layer_bytes as u64,
            ring_rows: tokens,
            window: tokens,
            ..Pages::default()
        };
        for Placed { part, bytes, .. } in &self.page.parts {
            pages.addresses[*part as usize] = self.address(layer) + bytes.start as u64;
            pages.slot_bytes[*part as usize] = self.page.bytes as u32;
        }
        Ok(pages)
    }
}
