//! The product for many tokens. A block takes a tile of 128 features, and a warp one deck of some of them.
//!
//! Every thread copies its share of each block of K into a ring of stages, and one barrier a block keeps them
//! together. Every tile size does the same arithmetic for an element, so its bits do not depend on the batch.

use core::array;

use super::{Pairing, Piece, piece};
use crate::abi::Array;
use crate::isa::element::Element;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory, sync, warp};
use crate::ops::fp8::BLOCK;
use crate::ops::gemm::{Corner, DECK, Problem, Scales};
use crate::tile::fragment::{Seat, quad, seat};
use crate::tile::global::{pack_eight, store_eight};
use crate::tile::pipeline::Turn;
use crate::tile::{ROW_BYTES, Smem, Tile, shared_layout, unrolled};

/// Features in a tile, which so has one scale for each block of weights.
pub const FEATURES: u32 = BLOCK;
/// Tiles along the tokens in a band. A band is finished before the next starts, so that its operands stay in L2.
const BAND: u32 = 8;
const SLABS: usize = DECK as usize / 16;
const RUNS: u32 = ROW_BYTES / 16;

/// Threads in a block, if each warp has `groups` of 8 features.
pub const fn threads(tokens: usize, groups: usize) -> u32 {
    tokens as u32 / DECK * FEATURES / (8 * groups as u32) * WARP
}

shared_layout! {
    struct Operands<const TOKENS: usize, const WIDTH: usize> {
        /// Pieces of 32 bytes have a half in each.
        activations: [Tile<u8, TOKENS>; WIDTH],
        weights: [Tile<u8, { FEATURES as usize }>; 1],
    }
}

shared_layout! {
    struct Layout<const TOKENS: usize, const WIDTH: usize, const STAGES: usize> {
        operands: [Operands<TOKENS, WIDTH>; STAGES],
        scales: [Scales<TOKENS>; STAGES],
    }
}

/// The block's shared memory. `WIDTH` is how many times as long as the weights' a row of the activations is.
#[repr(transparent)]
pub struct Shared<const TOKENS: usize, const WIDTH: usize, const STAGES: usize>(
    Layout<TOKENS, WIDTH, STAGES>,
);

type Sums<const GROUPS: usize> = [[[f32; 4]; GROUPS]; SLABS];

/// An eighth of a warp's products for a block of K. Its copies are spread among them, since each stalls the warp.
#[derive(Clone, Copy)]
struct Part {
    half: u32,
    slab: usize,
}

impl Part {
    #[inline(always)]
    fn each(body: impl Fn(Self)) {
        unrolled::<{ 2 * SLABS }>(|i| body(Self { half: (i / SLABS) as u32, slab: i % SLABS }));
    }
}

/// The kernel. `AHEAD` is two less than `STAGES`. The grid has a block for each tile.
///
/// # Safety
/// As for [`streaming::run`](super::streaming::run), with `n` even, and the output's rows dense and aligned to 4 bytes.
#[inline(always)]
pub unsafe fn run<
    A: Element,
    W: Element,
    const TOKENS: usize,
    const GROUPS: usize,
    const WIDTH: usize,
    const STAGES: usize,
    const AHEAD: usize,
>(
    problem: &Problem,
) {
    const { assert!(WIDTH == Pairing::<A, W>::WIDTH && AHEAD + 2 == STAGES && GROUPS.is_multiple_of(4)) };
    let (shared, (corner, own)) =
        (Smem::<Layout<TOKENS, WIDTH, STAGES>>::whole(), corners::<TOKENS, GROUPS>(problem));
    sync::grid_dependency_wait();

    let fill = |turn: Turn<STAGES>, k_block: u32, part: Part| {
        // SAFETY: the corner is in range.
        unsafe {
            shared.fill::<A, W>(
                turn.stage(),
                problem,
                (corner, k_block),
                (threads(TOKENS, GROUPS), part),
            )
        }
    };
    let mut filled = Turn::<STAGES>::FIRST;
    for k_block in 0..warp::opaque(STAGES as u32 - 1) {
        Part::each(|part| fill(filled, k_block, part));
        memory::commit_copies();
        filled.advance();
    }
    let (mut sums, mut turn, mut k_block) = ([[[0.0; 4]; GROUPS]; SLABS], Turn::<STAGES>::FIRST, 0);
    while k_block < Pairing::<A, W>::k_blocks(problem) {
        memory::wait_for_copies::<AHEAD>();
        // Everyone's copies of this block are there, and everyone is done with the one before.
        sync::block();
        shared.add_block::<A, W, GROUPS>(&mut sums, problem, (turn.stage(), own), |part| {
            fill(filled, k_block + STAGES as u32 - 1, part)
        });
        memory::commit_copies();
        filled.advance();
        turn.advance();
        k_block += 1;
    }
    memory::wait_for_copies::<0>();
    let (corner, own) = corners::<TOKENS, GROUPS>(problem);
    store(
        problem,
        &sums,
        Corner { token: corner.token + own.token, feature: corner.feature + own.feature },
    );
}

/// The block's corner of the output, and the warp's within that. It is worked out at each call, to spare registers.
#[inline(always)]
fn corners<const TOKENS: usize, const GROUPS: usize>(problem: &Problem) -> (Corner, Corner) {
    let (block, warp) = (warp::opaque(thread::block()), warp::uniform(thread::index() / WARP));
    let (down, across) = (problem.m.div_ceil(TOKENS as u32), problem.n.div_ceil(FEATURES));
    let band_start = block / (BAND * across) * BAND;
    let (in_band, height) = (block - band_start * across, BAND.min(down - band_start));
    let (token, decks) = ((band_start + in_band % height) * TOKENS as u32, TOKENS as u32 / DECK);
    (
        Corner { token, feature: in_band / height * FEATURES },
        Corner { token: warp % decks * DECK, feature: warp / decks * 8 * GROUPS as u32 },
    )
}

/// The feature in a row of the weights' stage, such that four groups of 8 rows leave a lane eight neighbours.
#[inline(always)]
fn feature(row: u32) -> u32 {
    row & !0b11110 | (row & 0b110) << 2 | (row & 0b11000) >> 2
}

impl<const TOKENS: usize, const WIDTH: usize, const STAGES: usize>
    Smem<Layout<TOKENS, WIDTH, STAGES>>
{
    /// Starts copying a part of the thread's share of a block of K, which past the last is zeros.
    ///
    /// # Safety
    /// As for [`run`], with the corner in range.
    #[inline(always)]
    unsafe fn fill<A: Element, W: Element>(
        self,
        stage: u32,
        problem: &Problem,
        (corner, k_block): (Corner, u32),
        (threads, part): (u32, Part),
    ) {
        let (operands, scales, own) =
            (self.operands().at(stage), self.scales().at(stage), thread::index());
        let along = ([k_block * ROW_BYTES, Pairing::<A, W>::row_bytes(problem), threads], part);
        let Problem { activations, activation_scales, weights, block_scales, m, n, .. } = problem;
        // SAFETY: each matrix has the rows that it is said to.
        unsafe {
            copy(operands.activations(), activations, [corner.token, *m], along, |row| row);
            copy(operands.weights(), weights, [corner.feature, *n], along, feature);
        }
        let has_scales =
            part.slab == 0 && part.half == 0 && k_block < Pairing::<A, W>::k_blocks(problem);
        if A::BYTES == 1 && has_scales && activation_scales.is_present() && own < TOKENS as u32 {
            let from = activation_scales.at([(corner.token + own).min(m - 1), k_block]);
            // SAFETY: the token was clamped, and the block is in range.
            unsafe { memory::copy_word(scales.tokens().at(own).address(), from) };
        }
        if W::BYTES == 1 && has_scales && block_scales.is_present() && own == 0 {
            let from = block_scales.at([corner.feature / BLOCK, k_block]);
            // SAFETY: the corner and the block are in range.
            unsafe { memory::copy_word(scales.weights().address(), from) };
        }
    }

    /// Adds a stage's products, for the warp's `own` corner of the tile. `meanwhile` runs after each part, or
    /// first if there are scales, which leave it no registers.
    #[inline(always)]
    fn add_block<A: Element, W: Element, const GROUPS: usize>(
        self,
        sums: &mut Sums<GROUPS>,
        problem: &Problem,
        (stage, own): (u32, Corner),
        meanwhile: impl Fn(Part),
    ) {
        let (operands, scales) = (self.operands().at(stage), self.scales().at(stage));
        // Operands of one width take a word of every run. The others' pieces alternate, so that two rows cover the banks.
        let (lane, own_byte) = (thread::lane(), |half: u32| 16 * (2 * seat() + half));
        let weights = |half: u32| {
            let mut all = [[0; 8]; GROUPS];
            unrolled::<GROUPS>(|group| {
                let rows = operands.weights().at(0).rows_from(own.feature + 8 * group as u32);
                let stored = match WIDTH {
                    1 => piece(1, |_| {
                        warp::load_matrices(
                            rows.element::<u32>(lane % 8, 64 * half + lane / 8 * 16).address(),
                        )
                    }),
                    _ => piece(1, |_| rows.element(quad(), own_byte(half)).load()),
                };
                all[group] = Pairing::<A, W>::ready::<W>(stored);
            });
            all
        };
        let token = |slab: usize, row: u32| own.token + 16 * slab as u32 + 8 * row + quad();
        let multiply = |sums: &mut [[f32; 4]; GROUPS],
                        slab: usize,
                        half: u32,
                        right: &[Piece; GROUPS]| {
            let rows =
                |run: u32| operands.activations().at(run).rows_from(own.token + 16 * slab as u32);
            let stored = if WIDTH == 1 {
                let [first, second] = [0, 1]
                    .map(|step| rows(0).load_fragment(Seat { warp: 0, lane }, 2 * half + step));
                [0, 1].map(|row| {
                    piece(1, |_| [first[row], first[row + 2], second[row], second[row + 2]])
                })
            } else {
                [0, 8].map(|row| {
                    piece(2, |run| rows(run).rows_from(row).element(quad(), own_byte(half)).load())
                })
            };
            let left = stored.map(Pairing::<A, W>::ready::<A>);
            Pairing::<A, W>::steps(|step| {
                unrolled::<GROUPS>(|group| {
                    sums[group] = Pairing::<A, W>::multiply(sums[group], &left, &right[group], step)
                });
            });
        };
        let scale = |is_there: bool, place: Smem<f32>| if is_there { place.load() } else { 1.0 };
        let weight_scale =
            scale(W::BYTES == 1 && problem.block_scales.is_present(), scales.weights().at(0));
        // Each half is scaled on its own, which halves the registers that the weights take.
        let mut add_half = |half: u32| {
            let right = weights(half);
            unrolled::<SLABS>(|slab| {
                let is_scaled = Pairing::<A, W>::IS_SCALED;
                let mut partial = if is_scaled { [[0.0; 4]; GROUPS] } else { sums[slab] };
                multiply(&mut partial, slab, half, &right);
                let by_row = [0, 1].map(|row| {
                    let is_there = A::BYTES == 1 && problem.activation_scales.is_present();
                    weight_scale
                        * Pairing::<A, W>::excess()
                        * scale(is_there, scales.tokens().at(token(slab, row)))
                });
                unrolled::<GROUPS>(|group| {
                    let scaled = array::from_fn(|i| {
                        math::fma(by_row[i / 2], partial[group][i], sums[slab][group][i])
                    });
                    sums[slab][group] = if is_scaled { scaled } else { partial[group] };
                });
                if !is_scaled {
                    meanwhile(Part { half, slab });
                }
            });
        };
        if Pairing::<A, W>::IS_SCALED {
            Part::each(&meanwhile);
        }
        // As straight code, `ptxas` would run ahead with the loads, and spill.
        let mut half = 0;
        while half < warp::opaque(2) {
            add_half(half);
            half += 1;
        }
    }
}

/// Starts copying a part of the thread's share of a tile's rows, with zeros past either edge. Bytes along K are the weights'.
/// `source_row` may only move a row's bits about.
///
/// # Safety
/// The matrix must have `rows` of `WIDTH * row_bytes`, dense and aligned to 16 bytes.
#[inline(always)]
unsafe fn copy<const ROWS: usize, const WIDTH: usize>(
    to: Smem<[Tile<u8, ROWS>; WIDTH]>,
    from: &Array<2>,
    [first_row, rows]: [u32; 2],
    ([first_byte, row_bytes, threads], part): ([u32; 3], Part),
    source_row: impl Fn(u32) -> u32,
) {
    let (width, at_once) = (WIDTH as u32, threads / (RUNS * WIDTH as u32));
    let (row, run) = (thread::index() / (RUNS * width), thread::index() % (RUNS * width));
    let row = row + part.half * (ROWS as u32 / 2);
    let byte = 16 * (run / width);
    let to = to.at(run % width).element::<u32>(row, byte);
    let first = from.at([first_row + source_row(row), 0])
        + u64::from(first_byte) * WIDTH as u64
        + u64::from(16 * run);
    let left = if first_byte + byte < row_bytes {
        (rows - first_row).saturating_sub(source_row(row))
    } else {
        0
    };
    unrolled::<8>(|turn| {
        let later = turn as u32 * at_once;
        if later < ROWS as u32 / 2 && turn % SLABS == part.slab {
            let source = first + u64::from(source_row(later)) * from.stride_bytes[0];
            // SAFETY: only a run that exists is read, and it is aligned.
            unsafe {
                memory::copy_piece_or_zeros(
                    source_row(later) < left,
                    to.address() + later * ROW_BYTES,
                    source,
                )
            };
        }
    });
}

/// Stores the outputs that exist, from a warp's corner on.
#[inline(always)]
fn store<const GROUPS: usize>(problem: &Problem, sums: &Sums<GROUPS>, corner: Corner) {
    unrolled::<GROUPS>(|first| {
        if first % 4 > 0 {
            return;
        }
        let column = corner.feature + 8 * first as u32 + 8 * seat();
        let affine: [(f32, f32); 8] = array::from_fn(|i| problem.affine(column + i as u32));
        unrolled::<{ 2 * SLABS }>(|half| {
            let values = array::from_fn(|i| {
                math::fma(
                    sums[half / 2][first + i / 2][half % 2 * 2 + i % 2],
                    affine[i].0,
                    affine[i].1,
                )
            });
            let (token, pairs) =
                (corner.token + 8 * half as u32 + quad(), pack_eight(problem.out.dtype, values));
            let (address, left) =
                (problem.out.at([token, column]), if token < problem.m { problem.n } else { 0 });
            if problem.has_whole_runs(16) && column < left {
                // SAFETY: the token exists, and so does the whole run, which is aligned.
                return unsafe { store_eight(address, 16, pairs) };
            }
            unrolled::<4>(|pair| {
                if column + 2 * (pair as u32) < left {
                    // SAFETY: the same for a pair.
                    unsafe { memory::store(address + 4 * pair as u64, pairs[pair]) };
                }
            });
        });
    });
}
