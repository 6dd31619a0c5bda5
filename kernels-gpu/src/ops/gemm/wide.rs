//! The product for many tokens: one persistent block on each SM, taking tiles in turn.
//!
//! | Warps | Job | Registers |
//! |---|---|---|
//! | 0 to 7 | two warpgroups, each with half the tile's tokens in *decks* of 64 | 232 |
//! | 8 | TMA loads of the operands | 40 |
//! | 9 | copies of the scales | 40 |
//!
//! While one warpgroup scales and adds a block's sums, the other has the tensor cores. The ring of
//! stages runs on from one tile to the next, and outputs leave by TMA during the next tile. A
//! cluster of two blocks takes neighbouring tiles, and each loads half of what they share.
//!
//! Every tile size does the same arithmetic for an element, so its bits do not depend on the batch.

use super::{
    Corner, MAX_PANELS, Operands, PANEL, Problem, ScaleSource, Scales, add_scaled, depth,
    is_scaled, start_block,
};
use crate::abi::DType;
use crate::isa::tensor_map::TensorMap;
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::wgmma::{Accumulator, Element};
use crate::isa::{math, mbarrier, memory, sync, tma, warp, wgmma};
use crate::tile::fragment::{self, Seat};
use crate::tile::global::pack;
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::{Smem, Tile, shared_layout, unrolled};

/// Threads in a block.
pub const THREADS: u32 = 3 * WARPGROUP;
/// Rows of the box of the output's map: each warp stores its own.
pub const OUT_BOX_ROWS: u32 = 16;

const MATH_WARPS: u32 = 8;
const MAX_DECKS: usize = 2;

/// The kernel's parameter. The maps are those of [`super::map_spec`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Boxes have a tile's tokens, over `cluster[1]`.
    pub activations: TensorMap,
    /// Boxes have a tile's features, over `cluster[0]`.
    pub weights: TensorMap,
    /// Boxes have [`OUT_BOX_ROWS`] rows. Absent unless the output has whole runs of 16 bytes.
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
    struct Layout<type E, const TOKENS: usize, const FEATURES: usize, const STAGES: usize> {
        operands: [Operands<E, TOKENS, FEATURES>; STAGES],
        /// The tile's 16-bit outputs, as boxes.
        out: [[u16; FEATURES]; TOKENS],
        scales: [Scales<TOKENS>; STAGES],
        full: [Barrier; STAGES],
        /// Every math warp of the cluster is done with the stage.
        empty: [Barrier; STAGES],
    }
}

/// The block's shared memory.
#[repr(transparent)]
pub struct Shared<E, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>(
    Layout<E, TOKENS, FEATURES, STAGES>,
);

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
>(
    params: &Params,
) where
    [f32; REGISTERS]: Accumulator<E>,
{
    const {
        assert!(matches!(TOKENS, 128 | 256) && FEATURES.is_multiple_of(PANEL) && FEATURES <= 192);
        assert!(FEATURES == 2 * REGISTERS);
    };
    let shared = Smem::<Layout<E, TOKENS, FEATURES, STAGES>>::whole();
    let warp = warp::uniform(thread::index() / WARP);
    shared.scales().init();
    if thread::index() == WARP {
        shared.full().init(if const { is_scaled::<E>() } { 1 + WARP } else { 1 });
        shared.empty().init(MATH_WARPS * thread::cluster_blocks());
        mbarrier::fence_init();
    } else if thread::index() == 2 * WARP {
        tma::prefetch_map(&params.activations);
        tma::prefetch_map(&params.weights);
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
#[derive(Clone, Copy, Default)]
struct Factors {
    by_row: [[f32; 2]; MAX_DECKS],
    by_panel: [f32; MAX_PANELS],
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

impl<E: Element, const TOKENS: usize, const FEATURES: usize, const STAGES: usize>
    Smem<Layout<E, TOKENS, FEATURES, STAGES>>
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
            for k_block in 0..params.problem.k_blocks() {
                self.empty().wait_previous_lap(turn);
                if warp::elect() {
                    let (operands, full) = (self.operands().at(turn.stage()), self.full().of(turn));
                    let k = k_block * depth::<E>();
                    full.arrive_expecting(size_of::<Operands<E, TOKENS, FEATURES>>());
                    load_tile(
                        operands.activations(),
                        &params.activations,
                        [k, corner.token],
                        params.cluster[1],
                        full,
                    );
                    load_tile(
                        operands.weights(),
                        &params.weights,
                        [k, corner.feature],
                        params.cluster[0],
                        full,
                    );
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
        (warp / 4 * Self::DECKS as u32 + deck as u32) * 64
    }

    #[inline(always)]
    fn multiply<const REGISTERS: usize>(self, params: &Params, warp: u32)
    where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let mut turn = Turn::FIRST;
        for corner in Self::tiles(params) {
            let mut sums = [[0.0; REGISTERS]; MAX_DECKS];
            let mut k = 0;
            let mut factors = if const { is_scaled::<E>() } {
                self.wait_for_factors(turn, warp, corner)
            } else {
                Factors::default()
            };
            loop {
                // This keeps the test at the top. With it at the bottom, each turn copies the sums.
                warp::sync();
                if k >= params.problem.k {
                    break;
                }
                let current = turn;
                turn.advance();
                k += depth::<E>();
                if const { is_scaled::<E>() } {
                    // Loads from shared memory are slow beside products, and `ptxas` would stall the
                    // next one for them. So a block's scales are read during the block before.
                    self.add_scaled_block(&mut sums, current, warp, factors, || {
                        if k < params.problem.k {
                            factors = self.wait_for_factors(turn, warp, corner);
                        }
                    });
                } else {
                    self.add_block(&mut sums, current, warp);
                }
            }
            self.store_outputs(params, &sums, corner, warp);
            // Unless the warp meets again, `ptxas` keeps descriptors in the wrong registers.
            warp::sync();
        }
        // Shared memory must outlive the last store.
        tma::wait_stores_read::<0>();
    }

    /// Waits for a stage, and reads its scales.
    #[inline(always)]
    fn wait_for_factors(self, turn: Turn<STAGES>, warp: u32, corner: Corner) -> Factors {
        self.full().wait(turn);
        let scales = self.scales().at(turn.stage());
        Factors {
            by_panel: scales.by_panel::<FEATURES>(corner),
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
        Factors { by_row, by_panel }: Factors,
        mut meanwhile: impl FnMut(),
    ) where
        [f32; REGISTERS]: Accumulator<E>,
    {
        let operands = self.operands().at(turn.stage());
        let mut partial = wgmma::unset();
        unrolled::<MAX_DECKS>(|deck| {
            if deck < Self::DECKS {
                let start = Self::deck_start(warp, deck);
                let in_flight = start_block(
                    &mut partial,
                    operands.activations().rows_from(start),
                    operands.weights(),
                );
                let is_last = deck == Self::DECKS - 1;
                if is_last {
                    meanwhile();
                }
                let partial = in_flight.wait::<0>();
                if is_last {
                    self.empty().of(turn).arrive_in_cluster();
                }
                add_scaled(&mut sums[deck], partial, by_row[deck], by_panel);
            }
        });
    }

    #[inline(always)]
    fn add_block<const REGISTERS: usize>(
        self,
        [first, second]: &mut [[f32; REGISTERS]; MAX_DECKS],
        turn: Turn<STAGES>,
        warp: u32,
    ) where
        [f32; REGISTERS]: Accumulator<E>,
    {
        self.full().wait(turn);
        let operands = self.operands().at(turn.stage());
        let rows = |deck| operands.activations().rows_from(Self::deck_start(warp, deck));
        let in_flight = start_block(first, rows(0), operands.weights());
        if Self::DECKS > 1 {
            start_block(second, rows(1), operands.weights()).wait::<0>();
        }
        in_flight.wait::<0>();
        self.empty().of(turn).arrive_in_cluster();
    }

    /// The box for one of a warp's decks and one panel.
    #[inline(always)]
    fn out_box(
        self,
        warp: u32,
        deck: usize,
        panel: usize,
    ) -> Smem<Tile<u16, { OUT_BOX_ROWS as usize }>> {
        let index =
            (warp * Self::DECKS as u32 + deck as u32) * (FEATURES / PANEL) as u32 + panel as u32;
        self.out().offset::<[_; 0]>(0).at(index)
    }

    #[inline(always)]
    fn store_outputs<const REGISTERS: usize>(
        self,
        params: &Params,
        sums: &[[f32; REGISTERS]; MAX_DECKS],
        corner: Corner,
        warp: u32,
    ) {
        let (problem, seat) = (&params.problem, Seat::in_warp(warp));
        // The previous tile's outputs must have left.
        tma::wait_stores_read::<0>();
        warp::sync();
        let is_plain = problem.out.dtype == DType::BF16
            && !problem.channel_scales.is_present()
            && !problem.bias.is_present();
        if is_plain {
            unrolled::<MAX_PANELS>(|panel| {
                self.stage_panel(sums, warp, panel, |_, pair| math::pack_bf16(pair))
            });
        } else {
            unrolled::<MAX_PANELS>(|panel| {
                // Each lane fetches two of the panel's columns, and lends them to the others.
                let first = corner.feature + (panel * PANEL) as u32 + 2 * seat.lane;
                let own = [problem.affine(first), problem.affine(first + 1)];
                self.stage_panel(sums, warp, panel, |index, pair| {
                    let borrow = |value| warp::shuffle_f32(value, seat.column_pair(index));
                    pack(
                        problem.out.dtype,
                        [0, 1].map(|i| math::fma(pair[i], borrow(own[i].0), borrow(own[i].1))),
                    )
                });
            });
        }
        sync::fence_async_proxy();
        warp::sync();
        if !problem.has_whole_runs(16) {
            self.copy_boxes(problem, corner, warp);
        } else if warp::elect() {
            for deck in 0..Self::DECKS {
                for panel in 0..FEATURES / PANEL {
                    let token =
                        corner.token + Self::deck_start(warp, deck) + OUT_BOX_ROWS * seat.warp;
                    let at = [corner.feature + (panel * PANEL) as u32, token];
                    // SAFETY: the map is of the outputs, and TMA drops what is past their edges.
                    unsafe {
                        tma::store(&params.out, at, self.out_box(warp, deck, panel).address())
                    };
                }
            }
            tma::commit_stores();
        }
    }

    /// Stores the warp's boxes where TMA cannot, with a lane for each pair of a row.
    #[inline(always)]
    fn copy_boxes(self, problem: &Problem, corner: Corner, warp: u32) {
        let (panels, lane, mut index) = (FEATURES / PANEL, thread::lane(), 0);
        while index < warp::opaque((Self::DECKS * panels) as u32) {
            let (deck, panel) = (index as usize / panels, index as usize % panels);
            let first = corner.token + Self::deck_start(warp, deck) + OUT_BOX_ROWS * (warp % 4);
            let feature = corner.feature + (panel * PANEL) as u32 + 2 * lane;
            unrolled::<{ OUT_BOX_ROWS as usize }>(|row| {
                let pair: u32 =
                    self.out_box(warp, deck, panel).element(row as u32, 4 * lane).load();
                if first + (row as u32) < problem.m && feature < problem.n {
                    // SAFETY: the token exists, and so does the whole pair, which is aligned.
                    unsafe { memory::store(problem.out.at([first + row as u32, feature]), pair) };
                }
            });
            index += 1;
        }
    }

    /// Puts one panel, if the tile has it, into the warp's boxes. `finish` rounds a pair, given its
    /// index in the panel. The sums stay as they are, or `ptxas` would copy them in every block of K.
    #[inline(always)]
    fn stage_panel<const REGISTERS: usize>(
        self,
        sums: &[[f32; REGISTERS]; MAX_DECKS],
        warp: u32,
        panel: usize,
        finish: impl Fn(usize, [f32; 2]) -> u32,
    ) {
        const STEPS: usize = PANEL / 16;
        let alone = Seat { warp: 0, lane: thread::lane() };
        unrolled::<{ MAX_DECKS * STEPS }>(|i| {
            let (deck, step) = (i / STEPS, i % STEPS);
            if deck < Self::DECKS && panel < FEATURES / PANEL {
                let mut packed = [0; 4];
                unrolled::<4>(|i| {
                    packed[i] = finish(
                        4 * step + i,
                        fragment::pair(&sums[deck], 4 * (panel * STEPS + step) + i),
                    )
                });
                self.out_box(warp, deck, panel).store_fragment(alone, step as u32, packed);
            }
        });
    }
}

/// Loads a tile, or this block's half of one that `sharers` blocks need.
#[inline(always)]
fn load_tile<E, const ROWS: usize>(
    tile: Smem<Tile<E, ROWS>>,
    map: &TensorMap,
    [k, row]: [u32; 2],
    sharers: u32,
    full: Smem<Barrier>,
) {
    if sharers == 1 {
        // SAFETY: the map is of an operand, and TMA fills what is past its edges with zeros.
        unsafe { tma::load(tile.address(), map, [k, row], full.address()) };
    } else {
        let (skipped, both) = (thread::cluster_rank() * ROWS as u32 / 2, 0b11);
        // SAFETY: as for the whole tile.
        unsafe {
            tma::load_multicast(
                tile.rows_from(skipped).address(),
                map,
                [k, row + skipped],
                full.address(),
                both,
            )
        };
    }
}
