//! Stores a tile's outputs. Each warp sends its own, through its boxes of shared memory.
//!
//! A *piece* is what fills a box: the warp's rows of one deck, and a *panel* of 64 features. A tile's last
//! panel ends at its edge, so it may repeat features of the one before. A warp with fewer boxes than pieces
//! waits for them to leave and fills them again, which leaves room for one more stage.

use super::{Layout, MAX_DECKS, Params};
use crate::abi::DType;
use crate::isa::element::{Element, Kind};
use crate::isa::{math, memory, sync, thread, tma, warp};
use crate::ops::gemm::{Corner, Problem};
use crate::tile::fragment::{self, Seat};
use crate::tile::global::pack;
use crate::tile::{Smem, Tile, unrolled};

/// Rows of the box of the output's map.
pub const OUT_BOX_ROWS: u32 = 16;
const PANEL: usize = 64;
const MAX_PIECES: usize = 6;

pub type OutBox = Tile<u16, { OUT_BOX_ROWS as usize }>;

impl<
    E: Element,
    const TOKENS: usize,
    const FEATURES: usize,
    const STAGES: usize,
    const BOXES: usize,
> Smem<Layout<E, TOKENS, FEATURES, STAGES, BOXES>>
{
    const PIECES: usize = Self::DECKS * FEATURES.div_ceil(PANEL);

    /// A piece's deck, and the first of its features in the tile.
    #[inline(always)]
    fn piece(index: usize) -> (usize, usize) {
        (index % Self::DECKS, (index / Self::DECKS * PANEL).min(FEATURES - PANEL))
    }

    /// Where a warp's piece starts in the output.
    #[inline(always)]
    fn place(index: usize, corner: Corner, warp: u32) -> Corner {
        let (deck, feature) = Self::piece(index);
        Corner {
            token: corner.token + Self::deck_start(warp, deck) + OUT_BOX_ROWS * (warp % 4),
            feature: corner.feature + feature as u32,
        }
    }

    #[inline(always)]
    pub(super) fn store_outputs<const REGISTERS: usize>(
        self,
        params: &Params,
        sums: &[[f32; REGISTERS]; MAX_DECKS],
        corner: Corner,
        warp: u32,
    ) {
        const { assert!(Self::PIECES <= MAX_PIECES && Self::PIECES.is_multiple_of(BOXES)) };
        unrolled::<MAX_PIECES>(|first| {
            if first < Self::PIECES && first.is_multiple_of(BOXES) {
                // What the boxes held must have left.
                tma::wait_stores_read::<0>();
                warp::sync();
                self.fill_boxes(&params.problem, sums, first, corner, warp);
                sync::fence_async_proxy();
                warp::sync();
                self.send_boxes(params, first, corner, warp);
            }
        });
    }

    /// Rounds the pieces from `first` on into the warp's boxes.
    #[inline(always)]
    fn fill_boxes<const REGISTERS: usize>(
        self,
        problem: &Problem,
        sums: &[[f32; REGISTERS]; MAX_DECKS],
        first: usize,
        corner: Corner,
        warp: u32,
    ) {
        let is_plain = !problem.channel_scales.is_present() && !problem.bias.is_present();
        let fill_plain = |dtype| {
            unrolled::<BOXES>(|index| {
                self.fill_box(sums, first + index, warp, |_, pair| pack(dtype, pair))
            })
        };
        // Operands of 16 bits have the outputs' type.
        match (E::KIND, problem.out.dtype) {
            (Kind::F16, _) | (Kind::E4m3, DType::F16) if is_plain => return fill_plain(DType::F16),
            _ if is_plain => return fill_plain(DType::BF16),
            _ => {}
        }
        let seat = Seat::in_warp(warp);
        unrolled::<BOXES>(|index| {
            // Each lane fetches two of the panel's columns, and lends them to the others.
            let column = Self::place(first + index, corner, warp).feature + 2 * seat.lane;
            let own = [problem.affine(column), problem.affine(column + 1)];
            self.fill_box(sums, first + index, warp, |index, pair| {
                let borrow = |value| warp::shuffle_f32(value, seat.column_pair(index));
                let values = [0, 1].map(|i| math::fma(pair[i], borrow(own[i].0), borrow(own[i].1)));
                pack(problem.out.dtype, values)
            });
        });
    }

    /// `finish` rounds a pair, given its index in the panel. The sums stay as they are, or `ptxas` would
    /// copy them in every block of K.
    #[inline(always)]
    fn fill_box<const REGISTERS: usize>(
        self,
        sums: &[[f32; REGISTERS]; MAX_DECKS],
        piece: usize,
        warp: u32,
        finish: impl Fn(usize, [f32; 2]) -> u32,
    ) {
        let ((deck, feature), alone) = (Self::piece(piece), Seat { warp: 0, lane: thread::lane() });
        unrolled::<{ PANEL / 16 }>(|step| {
            let mut packed = [0; 4];
            unrolled::<4>(|i| {
                let pair = 4 * step + i;
                packed[i] = finish(pair, fragment::pair(&sums[deck], feature / 4 + pair))
            });
            self.out().at(warp).at((piece % BOXES) as u32).store_fragment(
                alone,
                step as u32,
                packed,
            );
        });
    }

    #[inline(always)]
    fn send_boxes(self, params: &Params, first: usize, corner: Corner, warp: u32) {
        let boxes = self.out().at(warp);
        if !params.problem.has_whole_runs(16) {
            let mut index = 0;
            while index < warp::opaque(BOXES as u32) {
                let place = Self::place(first + index as usize, corner, warp);
                copy_box(&params.problem, boxes.at(index), place);
                index += 1;
            }
        } else if warp::elect() {
            unrolled::<BOXES>(|index| {
                let Corner { token, feature } = Self::place(first + index, corner, warp);
                // SAFETY: the map is of the outputs, and TMA drops what is past their edges.
                unsafe {
                    tma::store(&params.out, [feature, token], boxes.at(index as u32).address())
                };
            });
            tma::commit_stores();
        }
    }
}

/// Stores a box where TMA cannot, with a lane for each pair of a row.
#[inline(always)]
fn copy_box(problem: &Problem, from: Smem<OutBox>, to: Corner) {
    let lane = thread::lane();
    unrolled::<{ OUT_BOX_ROWS as usize }>(|row| {
        let pair: u32 = from.element(row as u32, 4 * lane).load();
        let at @ [token, feature] = [to.token + row as u32, to.feature + 2 * lane];
        if token < problem.m && feature < problem.n {
            // SAFETY: the token exists, and so does the whole pair, which is aligned.
            unsafe { memory::store(problem.out.at(at), pair) };
        }
    });
}
