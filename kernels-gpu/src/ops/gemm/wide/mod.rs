//! The product for many tokens: one persistent block on each SM, taking tiles in turn.
//!
//! | Warps | Job | Registers |
//! |---|---|---|
//! | 0 to 7 | two warpgroups, each with half the tile's decks | 232 |
//! | 8 | TMA loads of the operands | 40 |
//! | 9 | copies of the scales | 40 |
//!
//! While one warpgroup scales and adds a block's sums, the other has the tensor cores. With no scales, a
//! warpgroup starts each block's products before the last one's have ended. The ring of
//! stages runs on from one tile to the next, and outputs leave by TMA during the next tile. A
//! cluster of two blocks takes neighbouring tiles, and each loads half of what they share.
//!
//! Every tile size does the same arithmetic for an element, so its bits do not depend on the batch.

mod outputs;

pub use outputs::OUT_BOX_ROWS;
use outputs::OutBox;

use super::{
    Corner, DECK, MAX_SPANS, Operand, Operands, Problem, ScaleSource, Scales, add_scaled,
    block_products, depth, is_scaled, suits_scales,
};
use crate::isa::element::Element;
use crate::isa::tensor_map::TensorMap;
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::wgmma::Accumulator;
use crate::isa::{mbarrier, sync, tma, warp, wgmma};
use crate::tile::fragment::Seat;
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::{ROW_BYTES, Smem, Tile, product, shared_layout, unrolled};

/// Threads in a block.
pub const THREADS: u32 = 3 * WARPGROUP;

const MATH_WARPS: u32 = 8;
const MAX_DECKS: usize = 2;

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Boxes have a tile's tokens, over `cluster[1]`.
    pub activations: Operand,
    /// Boxes have a tile's features, over `cluster[0]`.
    pub weights: Operand,
    /// By [`super::map_spec`], with boxes of [`OUT_BOX_ROWS`] rows. Absent unless the output has whole runs of 16 bytes.
    pub out: TensorMap,
    /// The call.
    pub problem: Problem,
    /// Tiles in a cluster, along the tokens and along the features. At most one of them is 2.
    pub cluster: [u32; 2],
    /// Clusters' worth of tiles along the tokens and along the features.
    pub steps: [u32; 2],
    /// Steps along the tokens in a band. A band is finished before the next starts, so that the
    /// tiles in progress are close to a square, whose operands stay in L2.
    pub band: u32,
}

shared_layout! {
    struct Layout<type E, const TOKENS: usize, const FEATURES: usize, const STAGES: usize, const BOXES: usize> {
        operands: [Operands<E, TOKENS, FEATURES>; STAGES],
        /// Each warp's outputs on their way out.
        out: [[OutBox; BOXES]; MATH_WARPS as usize],
        scales: [Scales<TOKENS>; STAGES],
        full: [Barrier; STAGES],
        /// Every math warp of the cluster is done with the stage.
        empty: [Barrier; STAGES],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<
    E,
    const TOKENS: usize,
    const FEATURES: usize,
    const STAGES: usize,
    const BOXES: usize,
>(Layout<E, TOKENS, FEATURES, STAGES, BOXES>);

/// The kernel, for tiles of `TOKENS` x `FEATURES`. `REGISTERS` is half of `FEATURES`.
///
/// # Safety
/// The parameter must be as its fields say, with no size 0, `n` even, and the output's rows dense
/// and aligned to 4 bytes.
#[inline(always)]
pub unsafe fn run<
    E: Element,
    const TOKENS: usize,
    const FEATURES: usize,
    const REGISTERS: usize,
    const STAGES: usize,
    const BOXES: usize,
>(
    params: &Params,
) where
    [f32; REGISTERS]: Accumulator<E>,
{
    const {
        assert!(matches!(TOKENS, 128 | 256) && FEATURES.is_multiple_of(16) && FEATURES >= 64);
        assert!(FEATURES == 2 * REGISTERS && (suits_scales(FEATURES) || !is_scaled::<E>()));
    };
    let shared = Smem::<Layout<E, TOKENS, FEATURES, STAGES, BOXES>>::whole();
    let warp = warp::uniform(thread::index() / WARP);
    shared.scales().init();
    if thread::index() == WARP {
        shared.full().init(if const { is_scaled::<E>() } { 1 + WARP } else { 1 });
        shared.empty().init(MATH_WARPS * thread::cluster_blocks());
        mbarrier::fence_init();
    } else if thread::index() == 2 * WARP {
        let [down, across] = params.cluster;
        params.activations.prefetch_maps(params.problem.m, TOKENS as u32 >> (across - 1));
        params.weights.prefetch_maps(params.problem.n, FEATURES as u32 >> (down - 1));
        if params.problem.has_whole_runs(16) {
            tma::prefetch_map(&params.out);
        }
    }
    sync::block();
    sync::cluster();
    sync::grid_dependency_wait();

    if warp < MATH_WARPS {
        thread::claim_registers::<232>();
        shared.multiply::<REGISTERS>(params, warp);
    } else {
        thread::release_registers::<40>();
        if warp == MATH_WARPS {
            shared.load_operands(params);
        } else if const { is_scaled::<E>() } && warp == MATH_WARPS + 1 {
            shared.load_scales(params);
        }
    }
    // A block must outlive the arrivals that its peer sends it.
    sync::cluster();
}

/// A thread's scales for one block of K.
#[derive(Clone, Copy)]
struct Factors {
    by_row: [[f32; 2]; MAX_DECKS],
    by_span: [f32; MAX_SPANS],
}

/// The tiles of one block, in order.
struct Tiles<'a, const TOKENS: usize, const FEATURES: usize> {
    params: &'a Params,
    step: u32,
}

impl<const TOKENS: usize, const FEATURES: usize> Iterator for Tiles<'_, TOKENS, FEATURES> {
    type Item = Corner;

    #[inline(always)]
    fn next(&mut self) -> Option<Corner> {
        let Params { cluster, steps: [down, across], band, .. } = *self.params;
        // Unless `ptxas` sees that this is uniform, it keeps descriptors in the wrong registers.
        if warp::uniform(self.step) >= down * across {
            return None;
        }
        let band_start = self.step / (band * across) * band;
        let (in_band, height) = (self.step - band_start * across, band.min(down - band_start));
        let rank = thread::cluster_rank();
        let row = (band_start + in_band % height) * cluster[0] + (rank & (cluster[0] - 1));
        let column = in_band / height * cluster[1] + (rank & (cluster[1] - 1));
        self.step += thread::blocks() >> (thread::cluster_blocks() - 1);
        Some(Corner { token: row * TOKENS as u32, feature: column * FEATURES as u32 })
    }
}

impl<
    E: Element,
    const TOKENS: usize,
    const FEATURES: usize,
    const STAGES: usize,
    const BOXES: usize,
> Smem<Layout<E, TOKENS, FEATURES, STAGES, BOXES>>
{
    /// Decks that a warpgroup has.
    const DECKS: usize = TOKENS / 128;

    #[inline(always)]
    fn tiles(params: &Params) -> Tiles<'_, TOKENS, FEATURES> {
        Tiles { params, step: thread::block() >> (thread::cluster_blocks() - 1) }
    }

    #[inline(always)]
    fn load_operands(self, params: &Params) {
        let mut turn = Turn::FIRST;
        for corner in Self::tiles(params) {
            let [tokens, features] = corner.extents::<TOKENS, FEATURES>(&params.problem);
            let activations =
                OwnBox::<TOKENS>::new(&params.activations, corner.token, tokens, params.cluster[1]);
            let weights = OwnBox::<FEATURES>::new(
                &params.weights,
                corner.feature,
                features,
                params.cluster[0],
            );
            for k_block in 0..params.problem.k_blocks() {
                self.empty().wait_previous_lap(turn);
                if warp::elect() {
                    let (operands, full) = (self.operands().at(turn.stage()), self.full().of(turn));
                    full.arrive_expecting(((tokens + features) * ROW_BYTES) as usize);
                    activations.load(operands.activations(), k_block, full);
                    weights.load(operands.weights(), k_block, full);
                }
                turn.advance();
            }
        }
    }

    #[inline(always)]
    fn load_scales(self, params: &Params) {
        let mut turn = Turn::FIRST;
        for corner in Self::tiles(params) {
            let mut source = ScaleSource::new(&params.problem, corner, 0);
            for _ in 0..params.problem.k_blocks() {
                self.empty().wait_previous_lap(turn);
                // SAFETY: the source starts at the first block of K, and is asked once for each.
                unsafe {
                    source.fetch_next(
                        &params.problem,
                        self.scales().at(turn.stage()),
                        self.full().of(turn),
                    )
                };
                turn.advance();
            }
        }
    }

    /// The first of the tile's tokens in one of a warp's decks.
    #[inline(always)]
    fn deck_start(warp: u32, deck: usize) -> u32 {
        (warp / 4 * Self::DECKS as u32 + deck as u32) * DECK
    }

    #[inline(always)]
    fn multiply<const REGISTERS: usize>(self, params: &Params, warp: u32)
    where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let mut turn = Turn::FIRST;
        for corner in Self::tiles(params) {
            let mut sums = [[0.0; REGISTERS]; MAX_DECKS];
            if const { is_scaled::<E>() } {
                self.add_scaled_blocks(&mut sums, &mut turn, (params.problem.k, corner), warp);
            } else {
                self.add_blocks(&mut sums, &mut turn, params.problem.k, warp);
            }
            self.store_outputs(params, &sums, corner, warp);
            // Unless the warp meets again, `ptxas` keeps descriptors in the wrong registers.
            warp::sync();
        }
        // Shared memory must outlive the last store.
        tma::wait_stores_read::<0>();
    }

    /// Sums a tile's `k` values of K, from this turn on.
    #[inline(always)]
    fn add_scaled_blocks<const REGISTERS: usize>(
        self,
        sums: &mut [[f32; REGISTERS]; MAX_DECKS],
        turn: &mut Turn<STAGES>,
        (k, corner): (u32, Corner),
        warp: u32,
    ) where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let (mut done, mut factors) = (0, self.wait_for_factors(*turn, warp, corner));
        loop {
            // This keeps the test at the top. With it at the bottom, each turn copies the sums.
            warp::sync();
            if done >= k {
                break;
            }
            let current = *turn;
            turn.advance();
            done += depth::<E>();
            // Loads from shared memory are slow beside products, and `ptxas` would stall the
            // next one for them. So a block's scales are read during the block before.
            self.add_scaled_block(sums, current, warp, factors, || {
                if done < k {
                    factors = self.wait_for_factors(*turn, warp, corner);
                }
            });
        }
    }

    /// Waits for a stage, and reads its scales.
    #[inline(always)]
    fn wait_for_factors(self, turn: Turn<STAGES>, warp: u32, corner: Corner) -> Factors {
        self.full().wait(turn);
        let scales = self.scales().at(turn.stage());
        Factors {
            by_span: scales.by_span::<FEATURES>(corner),
            by_row: core::array::from_fn(|deck| match deck < Self::DECKS {
                true => scales.by_row(Self::deck_start(warp, deck), Seat::in_warp(warp)),
                false => [0.0; 2],
            }),
        }
    }

    /// The stage must be full. `meanwhile` runs during its last product.
    #[inline(always)]
    fn add_scaled_block<const REGISTERS: usize>(
        self,
        sums: &mut [[f32; REGISTERS]; MAX_DECKS],
        turn: Turn<STAGES>,
        warp: u32,
        Factors { by_row, by_span }: Factors,
        mut meanwhile: impl FnMut(),
    ) where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let operands = self.operands().at(turn.stage());
        let mut partial = wgmma::unset();
        unrolled::<MAX_DECKS>(|deck| {
            if deck < Self::DECKS {
                let tokens = operands.activations().rows_from(Self::deck_start(warp, deck));
                let in_flight =
                    product::start(&mut partial, block_products(tokens, operands.weights()));
                let is_last = deck == Self::DECKS - 1;
                if is_last {
                    meanwhile();
                }
                let partial = in_flight.wait::<0>();
                if is_last {
                    self.empty().of(turn).arrive_in_cluster();
                }
                add_scaled(&mut sums[deck], partial, by_row[deck], by_span);
            }
        });
    }

    /// The same with no scales, where a stage is given back during the next one's products.
    #[inline(always)]
    fn add_blocks<const REGISTERS: usize>(
        self,
        [first, second]: &mut [[f32; REGISTERS]; MAX_DECKS],
        turn: &mut Turn<STAGES>,
        k: u32,
        warp: u32,
    ) where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let products = |turn: Turn<STAGES>, deck| {
            let operands = self.operands().at(turn.stage());
            block_products(
                operands.activations().rows_from(Self::deck_start(warp, deck)),
                operands.weights(),
            )
        };
        self.full().wait(*turn);
        let mut first = product::start(first, products(*turn, 0));
        let mut second = (Self::DECKS > 1).then(|| product::start(second, products(*turn, 1)));
        let mut done = depth::<E>();
        loop {
            warp::sync();
            if done >= k {
                break;
            }
            let previous = core::mem::replace(turn, turn.next());
            done += depth::<E>();
            self.full().wait(*turn);
            first.extend(products(*turn, 0));
            // That leaves all of the previous block done, and the tensor cores busy.
            wgmma::wait::<1>();
            if let Some(second) = &mut second {
                second.extend(products(*turn, 1));
            }
            self.empty().of(previous).arrive_in_cluster();
        }
        first.wait::<0>();
        second.map(product::InFlight::wait::<0>);
        self.empty().of(*turn).arrive_in_cluster();
        turn.advance();
    }
}

/// What the running block loads of an operand's tile: all of it, or its half of one that both blocks need.
struct OwnBox<'a, const ROWS: usize> {
    /// None if it lies past the edge.
    map: Option<&'a TensorMap>,
    /// Its first row, in the operand and in the tile.
    first: [u32; 2],
    is_shared: bool,
}

impl<'a, const ROWS: usize> OwnBox<'a, ROWS> {
    /// The tile has `rows` of the operand's from `start`, and `sharers` blocks need it.
    #[inline(always)]
    fn new(operand: &'a Operand, start: u32, rows: u32, sharers: u32) -> Self {
        let (is_shared, box_rows) = (sharers > 1, ROWS as u32 >> (sharers - 1));
        let skipped = if is_shared { thread::cluster_rank() * box_rows } else { 0 };
        let map = (skipped < rows).then(|| operand.map(rows - skipped, box_rows));
        Self { map, first: [start + skipped, skipped], is_shared }
    }

    #[inline(always)]
    fn load<E: Element>(&self, tile: Smem<Tile<E, ROWS>>, k_block: u32, full: Smem<Barrier>) {
        let (to, at) =
            (tile.rows_from(self.first[1]).address(), [k_block * depth::<E>(), self.first[0]]);
        match self.map {
            None => {}
            // SAFETY: the box's rows are the operand's, and TMA fills what is past K with zeros.
            Some(map) if !self.is_shared => unsafe { tma::load(to, map, at, full.address()) },
            // SAFETY: the same box, for both blocks.
            Some(map) => unsafe { tma::load_multicast(to, map, at, full.address(), 0b11) },
        }
    }
}
