//! Makes the activations of one or two tokens straight into the stages, which spares a kernel before this
//! one. Every block repeats that work.

use core::array;
use core::ops::Range;

use super::{Layout, Params};
use crate::abi::{Array, DType};
use crate::isa::element::Element;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, sync, warp};
use crate::ops::fp8::scale::{Rule, encode_eight};
use crate::ops::gemm::{Problem, depth, is_scaled};
use crate::tile::global::{pack_eight, unpack_eight};
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, reduce, scalar, shared_layout, unrolled};

/// The most tokens.
pub const MAX_FUSED_TOKENS: u32 = 2;
/// Columns that half a warp loads at once. A norm's groups are whole ones.
pub const NORM_UNIT: u32 = 128;
/// The most of those in a row.
pub const MAX_NORM_UNITS: u32 = 128;
/// The most groups in a row.
pub const MAX_NORM_GROUPS: u32 = 8;

pub(super) const WARPS: u32 = 4;
const BARRIER: u32 = 2;

/// Where the activations come from.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// They are the problem's.
    None,
    /// They are [`Source::x`], quantised by groups.
    Quantize,
    /// They are its gated norm, rounded to its type, and quantised if the weights are.
    Norm,
}

/// What a fused kernel makes its activations of. All rows are dense, and aligned to 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// `[m, k]` of 16 bits.
    pub x: Array<2>,
    /// A norm's gate, like `x`.
    pub gate: Array<2>,
    /// A norm's weight: `[k]` of that type.
    pub weight: Array<1>,
    /// Columns that a norm takes each mean over.
    pub group: u32,
    /// A norm's ε.
    pub epsilon: f32,
    /// Whether scales are rounded up to powers of two.
    pub ue8m0: bool,
}

impl Source {
    /// For a kernel that is not fused.
    pub const ABSENT: Self = Self {
        x: Array::ABSENT,
        gate: Array::ABSENT,
        weight: Array::ABSENT,
        group: 0,
        epsilon: 0.0,
        ue8m0: false,
    };

    /// Asks L2 for some columns of a norm's weight. A whole warp calls this.
    #[inline(always)]
    pub(super) fn prefetch_weight(&self, columns: Range<u32>) {
        let range = || (self.weight.at([columns.start]), 2 * (columns.end - columns.start));
        // SAFETY: the columns are whole blocks of K, or end with the weight, which is aligned.
        unsafe { memory::prefetch_range(range) };
    }

    /// Starts loading eight columns of a token's `x`, and for a norm of its gate, or zeros past an edge.
    #[inline(always)]
    fn fetch(&self, problem: &Problem, at @ [token, k]: [u32; 2], is_norm: bool) -> [[u32; 4]; 2] {
        let exists = token < problem.m && k < problem.k;
        // SAFETY: only what exists is read, and the rows are aligned.
        unsafe {
            [
                memory::load_if(exists, self.x.at(at)),
                memory::load_if(is_norm && exists, self.gate.at(at)),
            ]
        }
    }
}

shared_layout! {
    /// A norm's sums, token after token.
    pub(super) struct Sums {
        /// Of `h²`, by unit.
        squares: [f32; (MAX_FUSED_TOKENS * MAX_NORM_UNITS) as usize],
        /// By group.
        inverse_rms: [f32; (MAX_FUSED_TOKENS * MAX_NORM_GROUPS) as usize],
    }
}

/// A norm's `h`.
#[inline(always)]
fn gated(dtype: DType, loaded: [[u32; 4]; 2]) -> [f32; 8] {
    let [x, gate] = loaded.map(|bits| unpack_eight(dtype, bits));
    array::from_fn(|i| x[i] * scalar::silu(gate[i]))
}

impl Smem<Sums> {
    /// Works out every `inverse_rms`. All the fused warps call this.
    #[inline(always)]
    fn measure(self, Params { problem, source, .. }: &Params, warp: u32, dtype: DType) {
        const IN_FLIGHT: usize = 5;
        const LANES: u32 = NORM_UNIT / 8;
        const AT_ONCE: u32 = WARPS * WARP / LANES;
        let (lane, row_units) = (thread::lane(), problem.k / NORM_UNIT);
        let mut first = 0;
        while first < problem.m * row_units {
            let unit = |turn: usize| first + turn as u32 * AT_ONCE + (warp * WARP + lane) / LANES;
            let mut loaded = [[[0; 4]; 2]; IN_FLIGHT];
            unrolled::<IN_FLIGHT>(|turn| {
                let token = u32::from(unit(turn) >= row_units);
                let k = (unit(turn) - token * row_units) * NORM_UNIT + lane % LANES * 8;
                loaded[turn] = source.fetch(problem, [token, k], true);
            });
            unrolled::<IN_FLIGHT>(|turn| {
                let (h, mut sum) = (gated(dtype, loaded[turn]), 0.0);
                for i in 0..8 {
                    sum = math::fma(h[i], h[i], sum);
                }
                for level in 0..LANES.ilog2() {
                    sum += warp::shuffle_f32(sum, lane ^ (1 << level));
                }
                if lane.is_multiple_of(LANES) && unit(turn) < problem.m * row_units {
                    self.squares().at(unit(turn)).store(sum);
                }
            });
            first += IN_FLIGHT as u32 * AT_ONCE;
        }
        sync::named(BARRIER, WARPS * WARP);

        let (units, mut group) = (source.group / NORM_UNIT, warp);
        while group * units < problem.m * row_units {
            let mut sum = 0.0;
            for turn in 0..MAX_NORM_UNITS / WARP {
                if turn * WARP + lane < units {
                    sum += self.squares().at(group * units + turn * WARP + lane).load();
                }
            }
            let mean = reduce::warp_sum(sum) / source.group as f32;
            self.inverse_rms().at(group).store(math::rsqrt(mean + source.epsilon));
            group += WARPS;
        }
        sync::named(BARRIER, WARPS * WARP);
    }
}

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
{
    /// Each warp makes every fourth block of K, with eight columns to a lane. The tile's other rows reach
    /// only columns that are not stored.
    #[inline(always)]
    pub(super) fn make_activations(
        self,
        params: &Params,
        k_blocks: Range<u32>,
        warp: u32,
        (is_norm, dtype): (bool, DType),
    ) {
        let (Params { problem, source, .. }, lanes) = (params, depth::<E>() / 8);
        let (token, own_k) = (thread::lane() / lanes, thread::lane() % lanes * 8);
        let load = |k_block: u32| {
            let k = k_block * depth::<E>() + own_k;
            // SAFETY: only a norm's weights that exist are read, and they are aligned.
            let weights: [u32; 4] =
                unsafe { memory::load_if(is_norm && k < problem.k, source.weight.at([k])) };
            (source.fetch(problem, [token, k], is_norm), weights)
        };
        // They follow the layout, in a norm's kernel only.
        let sums = self.offset::<Sums>(size_of::<Layout<E, TOKENS, FEATURES, STAGES>>() as u32);
        let mut k_block = k_blocks.start + warp;
        let mut next = load(k_block);
        if is_norm {
            sums.measure(params, warp, dtype);
        }
        while k_block < k_blocks.end {
            let ((loaded, weights), turn) = (next, Turn::after(k_block - k_blocks.start));
            let bits = if is_norm {
                let group =
                    (token.min(problem.m - 1) * problem.k + k_block * depth::<E>()) / source.group;
                let (h, weights) = (gated(dtype, loaded), unpack_eight(dtype, weights));
                let inverse_rms = sums.inverse_rms().at(group).load();
                pack_eight(dtype, array::from_fn(|i| h[i] * inverse_rms * weights[i]))
            } else {
                loaded[0]
            };
            let values = unpack_eight(dtype, bits);
            k_block += WARPS;
            next = load(k_block);

            let tile = self.operands().at(turn.stage()).activations();
            if const { is_scaled::<E>() } {
                let amax = reduce::group_amax(reduce::amax_of_eight(values), lanes);
                let scale = Rule::unbounded(source.ue8m0).scale(amax);
                let codes = encode_eight(values.map(|value| scale.divide(value)));
                self.empty().wait_previous_lap(turn);
                tile.element(token, own_k).store(codes);
                if own_k == 0 {
                    self.scales().at(turn.stage()).tokens().at(token).store(scale.value);
                }
            } else {
                self.empty().wait_previous_lap(turn);
                tile.element(token, 2 * own_k).store(bits);
            }
            sync::fence_async_proxy();
            self.full().of(turn).arrive_as_warp();
        }
    }
}
