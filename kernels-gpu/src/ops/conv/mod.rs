//! The causal depthwise convolution over packed sequences:
//!
//! ```text
//! out[t] = silu(bias + Σ_j weight[j] x[t - width + 1 + j])
//! ```
//!
//! Inputs from before the call come from the slot's state. A lane takes `LANE` neighbouring channels
//! and slides a window of `TAPS` inputs down them. Warps work alone, in two jobs:
//!
//! - a **row** warp has the tokens that need the state, and stores the state;
//! - a **tile** warp, in prefill only, has [`TILE_TOKENS`] of the others. It touches no slot, so it
//!   cannot race with a store.
//!
//! The tuned kernels have eight channels and four taps, and the general one has one and eight.

pub mod commit;
pub mod step;
mod window;

use window::{Filter, Raw, Window};

use crate::abi::{Array, DType, Mark, Marked, Pages, Part, Pool};
use crate::isa::thread::{self, WARP};
use crate::isa::{sync, warp};
use crate::recurrence::schedule::{Packing, Row, Sequence};
use crate::tile::unrolled;

/// Threads in a block.
pub const THREADS: u32 = WARPS * WARP;
/// Warps in a block.
pub const WARPS: u32 = 4;
/// The most taps.
pub const MAX_WIDTH: u32 = 8;
/// The most taps in the tuned kernels.
pub const TUNED_WIDTH: u32 = 4;
/// Channels that a lane takes in the tuned kernels.
pub const TUNED_LANE: u32 = 8;
/// Tokens that a tile warp takes.
pub const TILE_TOKENS: u32 = 8;

/// How a conv state is laid out: `[columns, channels]` of 16-bit inputs, with `width - 1` of history
/// and then any pending ones.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct States {
    /// The distance between columns, and between channels.
    pub stride_bytes: [u32; 2],
    /// 1 if a speculative step leaves out the history's oldest column, and else 0.
    pub dropped: u32,
    /// Room for pending inputs.
    pub max_pending: u32,
    /// Channels.
    pub channels: u32,
    /// Taps.
    pub width: u32,
}

impl States {
    /// Whether its channels are dense, and as many as whole lanes of the tuned kernels take.
    pub fn is_whole_lanes(&self) -> bool {
        self.channels.is_multiple_of(TUNED_LANE) && self.stride_bytes[1] == 2
    }

    #[inline(always)]
    fn at<const LANE: usize>(&self, pages: &Pages, slot: u32, column: u32, channel: u32) -> u64 {
        let offset = match LANE {
            1 => column * self.stride_bytes[0] + channel * self.stride_bytes[1],
            _ => 2 * (column * self.channels + channel),
        };
        pages.at(Part::Conv, slot) + u64::from(offset)
    }
}

/// One call's arguments.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// `[tokens, channels]`, of the states' type.
    pub x: Array<2>,
    /// Like `x`, written.
    pub out: Array<2>,
    /// `[channels, width]`.
    pub weight: Array<2>,
    /// `[channels]`, optional.
    pub bias: Array<1>,
    /// `[batch]`, optional: how many of its pending inputs each row's history takes in first.
    pub accepted: Array<1>,
    /// The rows.
    pub packing: Packing,
    /// The slots.
    pub pool: Pool,
    /// Their conv states.
    pub states: States,
    /// Whether the sum goes through SiLU.
    pub silu: bool,
    /// The inputs are stored as pending, and the history stays.
    pub speculative: bool,
}

impl Params {
    /// Row warps for each band of channels.
    #[inline(always)]
    pub fn rows(&self) -> u32 {
        self.packing.rows()
    }

    /// Whether the weights are as models have them: dense, of four taps and of the inputs' type.
    #[inline(always)]
    pub fn has_packed_weights(&self) -> bool {
        let Self { weight, bias, x, .. } = self;
        weight.dtype == x.dtype
            && self.states.width == 4
            && weight.stride_bytes[0] == 8
            && weight.stride_bytes[1] == 2
            && (!bias.is_present() || bias.dtype == x.dtype && bias.stride_bytes[0] == 2)
            && (weight.address | bias.address).is_multiple_of(16)
    }

    /// Tile warps for each band of channels.
    #[inline(always)]
    pub fn tiles(&self) -> u32 {
        if self.packing.is_decode() { 0 } else { self.packing.tokens.div_ceil(TILE_TOKENS) }
    }
}

/// The tuned kernel for prefill, or for decode.
///
/// # Safety
/// The parameter must be as its fields say, with at most [`TUNED_WIDTH`] taps, whole lanes of
/// channels, the states dense and aligned to 16 bytes, and `x` and `out` dense and aligned to `ALIGN`.
#[inline(always)]
pub unsafe fn tuned<const PREFILL: bool, const ALIGN: u32>(params: &Params) {
    sync::grid_dependency_wait();
    const LANE: usize = TUNED_LANE as usize;
    match params.x.dtype {
        DType::F16 => run::<LANE, { TUNED_WIDTH as usize }>(params, (DType::F16, ALIGN), PREFILL),
        _ => run::<LANE, { TUNED_WIDTH as usize }>(params, (DType::BF16, ALIGN), PREFILL),
    }
}

/// The general kernel.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn general(params: &Params) {
    run::<1, { MAX_WIDTH as usize }>(params, (params.x.dtype, 2), !params.packing.is_decode())
}

/// The grid has a warp for each band of `32 * LANE` channels, of each row and then of each tile.
#[inline(always)]
fn run<const LANE: usize, const TAPS: usize>(
    params: &Params,
    (dtype, align): (DType, u32),
    is_prefill: bool,
) {
    let bands = params.states.channels.div_ceil(WARP * LANE as u32);
    let warp = thread::block() * WARPS + warp::uniform(thread::index() / WARP);
    let (item, channel) = (warp / bands, (warp % bands * WARP + thread::lane()) * LANE as u32);
    let filter = Filter::<LANE, TAPS>::new(params, channel, dtype, align);
    if item < params.rows() {
        // SAFETY: the item is below the rows.
        match unsafe { Row::read(&params.packing, &params.pool, item) } {
            Row::Scan(sequence) => run_row(params, filter, sequence, is_prefill),
            // In prefill the tiles do this.
            Row::Zero(tokens) if !is_prefill => {
                // SAFETY: the schedule checked the tokens.
                tokens.for_each(|token| unsafe { filter.write(params, token, Raw::default()) })
            }
            Row::Zero(_) => {}
        }
    } else if is_prefill && item - params.rows() < params.tiles() {
        run_tile(params, filter, (item - params.rows()) * TILE_TOKENS);
    }
}

#[inline(always)]
fn run_row<const LANE: usize, const TAPS: usize>(
    params: &Params,
    mut filter: Filter<LANE, TAPS>,
    mut sequence: Sequence,
    is_prefill: bool,
) {
    let (States { width, dropped, max_pending, .. }, tokens) = (params.states, sequence.tokens());
    let history = width - 1;
    let own_end = if is_prefill { tokens.start + history } else { tokens.end };
    // SAFETY: only a token of the sequence is read.
    let mut next = unsafe { filter.read(params, tokens.start, !tokens.is_empty()) };
    let mut window = Window::<TAPS>::ZEROS;
    if let Some(slot) = sequence.source {
        // SAFETY: the sequence's row is in the batch.
        let accepted = unsafe { params.accepted.integer([sequence.row]) }
            .clamp(dropped.into(), max_pending.into());
        // SAFETY: the schedule checked the slot, and the column is clamped.
        window = unsafe { filter.load_history(params, slot, accepted as u32 - dropped) };
    }
    filter.load_weights(params);
    if params.speculative && params.accepted.is_present() {
        // SAFETY: the schedule checked the destination.
        unsafe { filter.store_history(params, sequence.destination, &window, dropped) };
    }
    while let Some(chunk) = sequence.next_chunk::<{ 1 << 31 }>(&params.packing, &params.pool) {
        let (mut token, end) = (chunk.start, chunk.start + chunk.len);
        while token < end {
            // Between its own tokens and those that the next store keeps, it needs none.
            if token >= own_end && end - token > history {
                token = end - history;
                // SAFETY: the token is one of the chunk's.
                next = unsafe { filter.read(params, token, true) };
            }
            window.push(next);
            if params.speculative {
                // SAFETY: a speculative call has a column for each of a row's tokens.
                unsafe {
                    filter.store_column(
                        params,
                        sequence.destination,
                        history - dropped + token - tokens.start,
                        next,
                    )
                };
            }
            // SAFETY: only a token of the sequence is read.
            next = unsafe { filter.read(params, token + 1, token + 1 < tokens.end) };
            if token < own_end {
                // SAFETY: the token is one of the chunk's.
                unsafe { filter.write(params, token, filter.apply(params, &window)) };
            }
            token += 1;
        }
        let (pages, marks) = (&params.pool.pages, filter.is_first());
        match chunk.store {
            // SAFETY: the schedule checked each slot that a chunk stores to.
            Some(slot) if params.speculative && marks => unsafe {
                pages.set_conv_pending(slot, chunk.len)
            },
            Some(slot) if !params.speculative => {
                // SAFETY: the schedule checked the slot.
                unsafe { filter.store_history(params, slot, &window, 0) };
                if marks {
                    let mark = if is_prefill { Mark::STORED } else { Mark::AHEAD };
                    // SAFETY: the schedule checked the slot.
                    unsafe { pages.set_mark(slot, Marked::Conv, mark) };
                }
            }
            _ => {}
        }
    }
}

#[inline(always)]
fn run_tile<const LANE: usize, const TAPS: usize>(
    params: &Params,
    mut filter: Filter<LANE, TAPS>,
    first: u32,
) {
    const TOKENS: usize = TILE_TOKENS as usize;
    const TOGETHER: usize = 4;
    let exists = |token: u32| token < params.packing.tokens;
    let mut window = Window::<TAPS>::ZEROS;
    // SAFETY: only tokens that exist are read.
    let read =
        |filter: &Filter<LANE, TAPS>, token| unsafe { filter.read(params, token, exists(token)) };
    for tap in 1..TAPS as u32 {
        window.push(read(&filter, (first + tap).wrapping_sub(TAPS as u32)));
    }
    let mut inputs = [Raw::default(); TOKENS];
    for i in 0..TOKENS {
        inputs[i] = read(&filter, first + i as u32);
    }
    let (in_rows, needing_state) = classify(params, first);

    // The time goes in issuing instructions, so what models mostly have is done with no branch.
    let is_plain = in_rows & !needing_state == (1 << TOKENS) - 1;
    if LANE > 1 && is_plain && params.has_packed_weights() && params.silu {
        let usual = &Params {
            states: States { width: TUNED_WIDTH, ..params.states },
            silu: true,
            ..*params
        };
        filter.load_packed_weights(params);
        unrolled::<{ TOKENS / TOGETHER }>(|turn| {
            // Without this branch, `ptxas` starts on every token at once, and spills.
            if filter.has_channels() && exists(first + (turn * TOGETHER) as u32) {
                unrolled::<TOGETHER>(|i| {
                    let i = turn * TOGETHER + i;
                    window.push(inputs[i]);
                    // SAFETY: the token is in a good row.
                    unsafe { filter.write(params, first + i as u32, filter.apply(usual, &window)) };
                });
            } else {
                unrolled::<TOGETHER>(|i| window.push(inputs[turn * TOGETHER + i]));
            }
        });
        return;
    }
    filter.load_weights(params);
    let mut i = 0;
    while i < warp::opaque(TILE_TOKENS) && exists(first + i) {
        window.push(read(&filter, first + i));
        if needing_state >> i & 1 == 0 {
            let result =
                if in_rows >> i & 1 == 0 { Raw::default() } else { filter.apply(params, &window) };
            // SAFETY: the token exists.
            unsafe { filter.write(params, first + i, result) };
        }
        i += 1;
    }
}

/// A bit for each token of a tile that is in a good row, and for each of those that its row warp has.
#[inline(always)]
fn classify(params: &Params, first: u32) -> (u32, u32) {
    let packing = &params.packing;
    let before = |token: u32| (1 << token.saturating_sub(first).min(TILE_TOKENS)) - 1;
    let (mut in_rows, mut needing_state, mut first_row) = (0, 0, 0);
    while first_row < packing.batch {
        let row = (first_row + thread::lane()).min(packing.batch - 1);
        // SAFETY: the row is clamped to the batch.
        let [start, end] = unsafe { packing.bounds(row) };
        let overlaps = start < end && end > first.into() && start < (first + TILE_TOKENS).into();
        let mut mark = if overlaps { row + 1 } else { 0 };
        while let found @ 1.. = warp::max(mark) {
            // SAFETY: as above.
            if let Row::Scan(sequence) = unsafe { Row::read(packing, &params.pool, found - 1) } {
                let tokens = sequence.tokens();
                let own = before(tokens.end) & !before(tokens.start);
                in_rows |= own;
                needing_state |= own & before(tokens.start + params.states.width - 1);
            }
            mark = if mark == found { 0 } else { mark };
        }
        first_row += WARP;
    }
    (in_rows, needing_state)
}
