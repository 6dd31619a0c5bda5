//! What a slot holds besides its state: one *page* in each layer, in memory that the library owns.

use std::ops::Range;
use std::sync::Arc;

use ferromamba_kernels::abi::{Header, Pages};

use super::{CacheConfig, ReplayConfig};
use crate::runtime::error::require;
use crate::runtime::memory::Allocation;
use crate::runtime::plan::{CODED, MAX_COUNT, Planner};
use crate::runtime::tensor::Layout;
use crate::{DType, Device, Result, Stream, View};

/// Parts start on cache lines, so that counting a cursor's readers slows no other access.
const ALIGN_BYTES: usize = 128;

/// One array of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Scales,
    RingSteps,
    RingX,
    RingB,
    Conv,
}

/// Where a part is in each page.
#[derive(Clone, Debug)]
pub(crate) struct Placed {
    pub part: Part,
    pub layout: Layout,
    pub bytes: Range<usize>,
}

/// Pages for many layers. Each starts with a [`Header`].
#[derive(Debug)]
pub(crate) struct PageStore {
    memory: Arc<Allocation>,
    /// `[layers, pages, bytes]`.
    layout: Layout,
    parts: Vec<Placed>,
    ring_rows: usize,
    window: usize,
}

impl PageStore {
    /// The pages of a cache's slots.
    pub fn for_slots(stream: &Stream, config: &CacheConfig) -> Result<Self> {
        let [heads, headdim, _] = config.state_shape;
        let mut parts = Vec::new();
        if let Some(replay) = &config.replay {
            parts.extend(ring_parts(config, replay, replay.window + replay.max_tokens));
        }
        if CODED.contains(&config.dtype) {
            parts.push((Part::Scales, DType::F32, vec![heads, headdim]));
        }
        if let Some(conv) = &config.conv {
            parts.push((Part::Conv, conv.dtype, vec![conv.columns(), conv.channels]));
        }
        let window = config.replay.as_ref().map_or(0, |replay| replay.window);
        Self::new(stream, [config.layers, config.slots], parts, window)
    }

    /// For each of `rows`, a ring that holds one step and no history.
    pub fn for_records(
        stream: &Stream,
        config: &CacheConfig,
        rows: usize,
        step: &ReplayConfig,
    ) -> Result<Self> {
        Self::new(
            stream,
            [config.layers, rows],
            ring_parts(config, step, step.max_tokens).into(),
            step.max_tokens,
        )
    }

    fn new(
        stream: &Stream,
        [layers, pages]: [usize; 2],
        shapes: Vec<(Part, DType, Vec<usize>)>,
        window: usize,
    ) -> Result<Self> {
        let (mut parts, mut end) = (Vec::new(), size_of::<Header>().next_multiple_of(ALIGN_BYTES));
        for (part, dtype, shape) in shapes {
            let layout = Layout::dense(dtype, &shape)?;
            let bytes = end..end + layout.len() * dtype.size_bytes();
            end = bytes.end.next_multiple_of(ALIGN_BYTES);
            require!(
                end <= MAX_COUNT,
                "config",
                end,
                "need at most {MAX_COUNT} bytes beside each state"
            );
            parts.push(Placed { part, layout, bytes });
        }
        let steps = parts.iter().find(|placed| placed.part == Part::RingSteps);
        let ring_rows = steps.map_or(0, |steps| steps.layout.shape()[1]);
        let layout = Layout::dense(DType::U8, &[layers, pages, end])?;
        Ok(Self { memory: stream.allocate_zeroed(layout.len())?, layout, parts, ring_rows, window })
    }

    /// Waits for all work on these pages, and so on the states that they go with.
    pub fn wait_for_users(&self, action: &'static str) -> Result<()> {
        self.memory.wait_for_users(action)
    }

    pub fn device(&self) -> &Device {
        &self.memory.block.device
    }

    pub fn parts(&self) -> &[Placed] {
        &self.parts
    }

    pub fn find(&self, part: Part) -> Option<&Placed> {
        self.parts().iter().find(|placed| placed.part == part)
    }

    pub fn page_bytes(&self) -> usize {
        self.layout.shape()[2]
    }

    /// `[layers, pages, bytes]`.
    pub fn bytes(&self) -> View<'_> {
        View::whole(&self.memory, self.layout)
    }

    /// One part of each of a layer's pages, if they have it.
    pub fn part(&self, layer: usize, part: Part) -> Option<View<'_>> {
        let Placed { layout, bytes, .. } = self.find(part)?;
        let shape = [&self.layout.shape()[1..2], layout.shape()].concat();
        let strides = [&[self.page_bytes() / layout.dtype.size_bytes()], layout.strides()].concat();
        let start = self.bytes().select(0, layer).ok()?.narrow(1, bytes.clone()).ok()?;
        Some(start.bytes_as(Layout::strided(layout.dtype, &shape, &strides).ok()?))
    }

    /// One layer's pages, for a kernel.
    pub fn bind<'a>(
        &'a self,
        planner: &mut Planner<'a>,
        argument: &'static str,
        layer: usize,
    ) -> Result<Pages> {
        planner.keep(argument, self.bytes())?;
        let offset = |part| self.find(part).map_or(0, |placed| placed.bytes.start as u32);
        Ok(Pages {
            address: self.bytes().select(0, layer)?.address(),
            layer_bytes: self.layout.strides()[0] as u64,
            page_bytes: self.page_bytes() as u32,
            scales: offset(Part::Scales),
            steps: offset(Part::RingSteps),
            x: offset(Part::RingX),
            b: offset(Part::RingB),
            ring_rows: self.ring_rows as u32,
            window: self.window as u32,
        })
    }
}

fn ring_parts(
    config: &CacheConfig,
    ring: &ReplayConfig,
    rows: usize,
) -> [(Part, DType, Vec<usize>); 3] {
    let [heads, headdim, dstate] = config.state_shape;
    [
        (Part::RingSteps, DType::F32, vec![heads, rows]),
        (Part::RingX, ring.dtype, vec![heads, rows, headdim]),
        (Part::RingB, ring.dtype, vec![ring.groups, rows, dstate]),
    ]
}
