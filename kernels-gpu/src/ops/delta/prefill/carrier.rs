//! Carries some rows of S from chunk to chunk, in registers, and stores their outputs.
//!
//! A quad has `2 * SLABS` consecutive rows, each in a *tile* of its own. A tile is the right operand of the products
//! with the keys and the queries. So a lane's sums are two tokens' `4 * SLABS` consecutive rows, which is one
//! access to v or to the outputs.

use super::square::{self, column, from_fn, row};
use super::{Layout, Order, Params, Place, STEPS, Stage};
use crate::abi::{DType, Pool};
use crate::isa::{math, memory, thread, warp};
use crate::ops::delta::{DIM, Problem, RUNS};
use crate::recurrence::dither::Dither;
use crate::recurrence::fold::tuned::{Slab, decayed, store_slab};
use crate::recurrence::lanes::{LaneRows, quad, seat};
use crate::recurrence::overflow::Peak;
use crate::tile::fragment::Fragment;
use crate::tile::pipeline::Turn;
use crate::tile::{Smem, scalar, unrolled};

/// For each slab, its two tiles' sums: 16 tokens by 16 rows.
type Sums<const SLABS: usize> = [square::Square; SLABS];

/// Calls `body` with a state's type as a constant.
#[inline(always)]
fn with_constant(dtype: DType, mut body: impl FnMut(DType)) {
    match dtype {
        DType::F32 => body(DType::F32),
        DType::BF16 => body(DType::BF16),
        DType::F16 => body(DType::F16),
        DType::I8 => body(DType::I8),
        _ => body(DType::F8E4M3),
    }
}

/// A factor that moves S between the registers of a wide access and those of a product. Without it `ptxas` keeps
/// both sets for the whole loop.
#[inline(always)]
fn opaque_one() -> f32 {
    f32::from_bits(warp::opaque(1f32.to_bits()))
}

impl<const SLABS: usize, const MAKERS: usize> Smem<Layout<SLABS, MAKERS>> {
    #[inline(always)]
    pub(super) fn carry<const IS_KDA: bool>(self, params: &Params, warp: u32) {
        let Params { problem, segments, .. } = params;
        let (mut turn, mut state) = (Turn::FIRST, [[[[0.0; 8]; RUNS]; 2]; SLABS]);
        let (pool, warp_row) = (&problem.pool, 16 * SLABS as u32 * warp);
        loop {
            self.full().wait(turn);
            let stage = self.stages().at(turn.stage());
            let (place, order) = (stage.place().load(), stage.order().load());
            let first_row =
                place.head * DIM + place.first_row + warp_row + 2 * SLABS as u32 * quad();
            let states_of =
                |slot| if slot < Order::IN_WORKSPACE { pool.states } else { segments.workspace };
            let lane_rows = |slot: u32, dtype| {
                let pool = Pool { states: states_of(slot), ..*pool };
                LaneRows::<RUNS, true>::from_row(
                    &pool,
                    slot & !Order::IN_WORKSPACE,
                    first_row,
                    dtype,
                )
            };
            match warp::uniform(order.source) {
                Order::NONE => {}
                Order::STOP => return,
                Order::ZERO => state = [[[[0.0; 8]; RUNS]; 2]; SLABS],
                Order::IDENTITY if SLABS == 2 => unrolled::<SLABS>(|slab| {
                    state[slab] = identity(first_row % DIM + 2 * slab as u32)
                }),
                slot => with_constant(states_of(slot).dtype, |dtype| {
                    unrolled::<SLABS>(|slab| {
                        // SAFETY: the makers' orders come from the schedule, which checked them.
                        let stored = unsafe { lane_rows(slot, dtype).load_slab(slab as u32) };
                        state[slab] = decayed(dtype, &stored, opaque_one());
                    });
                }),
            }
            // With no tokens, the products would turn a stored -0 into +0.
            if warp::uniform(place.len) > 0 {
                let out = stage.advance::<IS_KDA>(&mut state, warp_row);
                let place = Place { len: place.len * order.has_outputs, ..place };
                // SAFETY: as for the load.
                unsafe { store_outputs(problem, place, warp_row, out) };
            }
            self.empty().of(turn).arrive_as_warp();
            let slot = warp::uniform(order.destination);
            if slot != Order::NONE {
                let mut peak = Peak::NONE;
                with_constant(states_of(slot).dtype, |dtype| {
                    // SAFETY: as for the load.
                    unrolled::<SLABS>(|slab| unsafe {
                        store_slab(
                            lane_rows(slot, dtype),
                            2 * slab as u32,
                            &state[slab],
                            || Dither::NONE,
                            &mut peak,
                        )
                    });
                });
                peak.report(problem.packing.status, order.batch_row);
                if first_row == 0 && seat() == 0 && slot < Order::IN_WORKSPACE {
                    // SAFETY: the same slot.
                    unsafe { pool.pages.note_replaced(slot) };
                }
            }
            turn.advance();
        }
    }
}

/// The slab of the identity in which the lane has `first_row` and the next.
#[inline(always)]
fn identity(first_row: u32) -> Slab<RUNS> {
    let (mut slab, own) = ([[[0.0; 8]; RUNS]; 2], first_row.wrapping_sub(8 * seat()));
    unrolled::<RUNS>(|run| {
        unrolled::<2>(|row| {
            let column = |i: usize| (32 * run + i).wrapping_sub(row) as u32;
            slab[row][run] = from_fn(|i| f32::from(own == column(i)));
        });
    });
    slab
}

/// Which of a lane's consecutive rows an element of a slab's sums is for.
#[inline(always)]
fn row_of<const SLABS: usize>(slab: usize, element: usize) -> usize {
    2 * SLABS * (element % 2) + 2 * slab + element / 4
}

/// A step's 16 columns of a slab.
#[inline(always)]
fn columns(slab: &Slab<RUNS>, step: usize) -> square::Square {
    from_fn(|i| slab[i / 2 % 2][step / 2][step % 2 * 4 + i / 4 * 2 + i % 2])
}

#[inline(always)]
fn set_columns(slab: &mut Slab<RUNS>, step: usize, values: square::Square) {
    unrolled::<8>(|i| slab[i / 2 % 2][step / 2][step % 2 * 4 + i / 4 * 2 + i % 2] = values[i]);
}

impl<const SLABS: usize> Smem<Stage<SLABS>> {
    /// Runs the stage's tokens, and gives their outputs.
    #[inline(always)]
    fn advance<const IS_KDA: bool>(
        self,
        state: &mut [Slab<RUNS>; SLABS],
        warp_row: u32,
    ) -> Sums<SLABS> {
        let (lane, mut by_key, mut by_query) =
            (thread::lane(), [[0.0; 8]; SLABS], [[0.0; 8]; SLABS]);
        let scales = [0, 2].map(|i| self.scales().at(row(i)).load());
        unrolled::<STEPS>(|step| {
            let [keys, queries] =
                [self.keys(), self.queries()].map(|all| all.at(step as u32).at(lane).load());
            let decays = if IS_KDA {
                self.decays().at(step as u32).at(seat()).load()
            } else {
                [scales[0].decay; 4]
            };
            unrolled::<SLABS>(|slab| {
                let values = columns(&state[slab], step);
                let rounded = square::to_bf16(values);
                by_key[slab] = square::add_bf16(by_key[slab], keys, rounded);
                by_query[slab] = square::add_bf16(by_query[slab], queries, rounded);
                set_columns(
                    &mut state[slab],
                    step,
                    from_fn(|i| values[i] * decays[i / 4 * 2 + i % 2]),
                );
            });
        });
        let (values, mut residuals) = (self.own_values(warp_row), [[0; 4]; SLABS]);
        unrolled::<SLABS>(|slab| {
            let own = from_fn(|i| {
                let (scales, index) = (scales[i / 2 % 2], row_of::<SLABS>(slab, i));
                let v = math::unpack_bf16(values[i / 2 % 2][index / 2])[index % 2];
                scales.beta * math::fma(by_key[slab][i], scales.of_key, v)
            });
            residuals[slab] = square::transposed(square::to_bf16(own));
            by_query[slab] = from_fn(|i| by_query[slab][i] * scales[i / 2 % 2].of_query);
        });
        unrolled::<STEPS>(|step| {
            let [a, c, b, d] = self.updates().at(step as u32).at(lane).load();
            unrolled::<SLABS>(|slab| {
                let sums =
                    square::add_bf16(columns(&state[slab], step), residuals[slab], [a, b, c, d]);
                set_columns(&mut state[slab], step, sums);
            });
        });
        add_mixed(by_query, self.mix().at(lane).load(), residuals)
    }

    /// The lane's v, for each of its tokens.
    #[inline(always)]
    fn own_values(self, warp_row: u32) -> [[u32; 4]; 2] {
        let first = warp_row + 4 * SLABS as u32 * seat();
        [0, 1].map(|half| {
            let piece = self
                .values()
                .at(first / 64)
                .at(first / 32 % 2)
                .at(half)
                .at(4 * quad() + first / 8 % 4);
            if SLABS == 2 {
                return piece.load();
            }
            let [low, high] = piece.offset(first % 8 * 2).load();
            [low, high, 0, 0]
        })
    }
}

/// Adds `M R`, given Rᵀ, such that no token's outputs depend on a later token.
#[inline(always)]
fn add_mixed<const SLABS: usize>(
    mut sums: Sums<SLABS>,
    mix: Fragment,
    mut residuals: [Fragment; SLABS],
) -> Sums<SLABS> {
    let mut probe = 0;
    unrolled::<SLABS>(|slab| {
        unrolled::<2>(|i| {
            probe = math::fma_bf16x2(residuals[slab][2 * i], residuals[slab][2 * i + 1], probe)
        })
    });
    // M is zero above its diagonal, but zero times a NaN or an infinity is NaN. So those are taken out, and counted.
    if warp::any(scalar::not_finite_bf16(probe) != 0) {
        const ONES: u32 = 0x3f80_3f80;
        let summing = square::to_bf16(from_fn(|i| if column(i) <= row(i) { 1.0 } else { 0.0 }));
        unrolled::<SLABS>(|slab| {
            let bad = residuals[slab].map(scalar::not_finite_bf16);
            let counts = square::add_bf16([0.0; 8], summing, bad.map(|bad| bad & ONES));
            sums[slab] = from_fn(|i| if counts[i] > 0.0 { f32::NAN } else { sums[slab][i] });
            residuals[slab] = [0, 1, 2, 3].map(|i| residuals[slab][i] & !bad[i]);
        });
    }
    unrolled::<SLABS>(|slab| sums[slab] = square::add_bf16(sums[slab], mix, residuals[slab]));
    sums
}

/// # Safety
/// As for [`super::run`], with the place in range.
#[inline(always)]
unsafe fn store_outputs<const SLABS: usize>(
    problem: &Problem,
    place: Place,
    warp_row: u32,
    sums: Sums<SLABS>,
) {
    let first = place.first_row + warp_row + 4 * SLABS as u32 * seat();
    unrolled::<2>(|half| {
        let mut values = [0.0; 8];
        unrolled::<SLABS>(|slab| {
            unrolled::<4>(|own| {
                let i = own / 2 * 4 + 2 * half + own % 2;
                values[row_of::<SLABS>(slab, i)] = sums[slab][i];
            });
        });
        let packed @ [low, high, ..] = square::to_bf16(values);
        let address =
            problem.out.at([place.start + row(2 * half), place.head, 0]) + u64::from(2 * first);
        if row(2 * half) < place.len {
            // SAFETY: the token is the place's, and the lane's rows are aligned.
            unsafe {
                if SLABS == 2 {
                    memory::store(address, packed)
                } else {
                    memory::store(address, [low, high])
                }
            };
        }
    });
}
