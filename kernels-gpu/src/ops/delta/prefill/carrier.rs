//! Carries 16 rows of S from chunk to chunk, in a warp's registers, and stores their outputs.
//!
//! S is on the left of its products, so their results are transposed: a column for each token. A lane's two rows
//! are neighbours in the head, so that they share an access to v and to the outputs.

use super::{Layout, Params, STEPS, Stage};
use crate::abi::Pool;
use crate::isa::element::{Bf16, Half};
use crate::isa::target::{self, Target};
use crate::isa::wgmma::{self, RegisterAccumulator};
use crate::isa::{math, memory, thread, warp};
use crate::ops::delta::{DIM, Problem};
use crate::recurrence::accumulator::{Rows, each_pair};
use crate::recurrence::conveyor::{CHUNK, Order, Place};
use crate::tile::fragment::{self, Fragment, Seat, quad, seat};
use crate::tile::pipeline::Turn;
use crate::tile::square::{self, BY_TOKEN, Square, column, from_fn, row, token_of};
use crate::tile::{Smem, product, unrolled};

const STATE: usize = 8 * STEPS;
type State = [f32; STATE];

impl<const STAGES: usize> Smem<Layout<STAGES>> {
    #[inline(always)]
    pub(super) fn carry<E: Half, const IS_KDA: bool>(self, params: &Params, warp: u32) {
        let Params { problem, segments, .. } = params;
        let (mut count, mut state, seat) = (0, [0.0; STATE], Seat::in_warp(warp));
        let pool_of = |slot: u32| Pool {
            states: if slot < Order::ASIDE { problem.pool.states } else { segments.workspace },
            ..problem.pool
        };
        loop {
            count = warp::uniform(count);
            self.conveyor().full().wait(Turn::after(count));
            let (place, order) = self.conveyor().read(Turn::after(count));
            let row = place.first_row + 16 * warp + 2 * quad();
            let (rows, own_row) = (|pool| Rows::<1> { pool, row, seat, exist: true }, row % DIM);
            match warp::uniform(order.source) {
                Order::NONE => {}
                Order::STOP => return,
                source @ (Order::ZERO | Order::IDENTITY) => {
                    let one = if source == Order::IDENTITY { 1.0 } else { 0.0 };
                    each_pair::<STATE>(|pair| {
                        let distance = (own_row + pair as u32 % 2).wrapping_sub(seat.column(pair));
                        fragment::set_pair(
                            &mut state,
                            pair,
                            [0, 1].map(|i| if distance == i { one } else { 0.0 }),
                        );
                    });
                }
                // SAFETY: the loader's orders come from the schedule, which checked them.
                slot => unsafe { rows(&pool_of(slot)).load(&mut state, slot & !Order::ASIDE) },
            }
            // With no tokens, the products would turn a stored -0 into +0.
            if warp::uniform(place.len) == 0 {
                self.conveyor().empty().of(Turn::after(count)).arrive_as_warp();
            } else {
                let turns = (Turn::after(count), warp::uniform(order.chunks));
                // SAFETY: as for the load.
                unsafe { self.stretch::<E, IS_KDA>(problem, (&mut state, own_row), turns, place) };
            }
            count += order.chunks;
            let slot = warp::uniform(order.destination);
            if slot != Order::NONE {
                let pool = pool_of(slot);
                let rows = Rows::<1> { pool: &pool, row, seat, exist: true };
                // SAFETY: as for the load.
                unsafe {
                    rows.store(&state, slot & !Order::ASIDE)
                        .report(problem.packing.status, order.batch_row);
                    if slot < Order::ASIDE {
                        rows.note_replaced(slot);
                    }
                }
            }
            warp::sync();
        }
    }

    /// Runs an order's chunks, of which the first is full. Every chunk waits for this loop, so it is short and straight.
    ///
    /// # Safety
    /// As for [`super::run`], with those chunks in range.
    #[inline(always)]
    unsafe fn stretch<E: Half, const IS_KDA: bool>(
        self,
        problem: &Problem,
        (state, own_row): (&mut State, u32),
        (mut turn, mut chunks): (Turn<STAGES>, u32),
        place: Place,
    ) {
        let (out, token_bytes) = (&problem.out, problem.out.stride_bytes[0]);
        let mut address =
            out.at([place.start + column(0), place.first_row / DIM, 0]) + u64::from(2 * own_row);
        loop {
            let stage = self.stage(turn);
            let (residuals, by_query) = stage.read::<E, IS_KDA>(state, own_row);
            let (done, is_last) = (turn, chunks == 1);
            stage.update(state, residuals, || {
                let sums =
                    add_mixed(by_query, residuals, stage.notes.mix().at(thread::lane()).load());
                unrolled::<4>(|token| {
                    let i = BY_TOKEN[token];
                    if column(i) < place.outputs {
                        let to = address + u64::from(column(i) - column(0)) * token_bytes;
                        // SAFETY: the token is the chunk's, and the lane's rows are aligned.
                        unsafe { memory::store(to, E::pack([sums[i], sums[i + 2]])) };
                    }
                });
                // The last chunk waits for its own stage again, which spares the loop a branch.
                turn = if is_last { turn } else { turn.next() };
                self.conveyor().full().wait(turn);
            });
            self.conveyor().empty().of(done).arrive_as_warp();
            if is_last {
                return;
            }
            (address, chunks) = (address + u64::from(CHUNK) * token_bytes, chunks - 1);
        }
    }
}

impl Stage {
    /// Gives Rᵀ and the outputs' first term, and decays S.
    #[inline(always)]
    fn read<E: Half, const IS_KDA: bool>(
        self,
        state: &mut State,
        own_row: u32,
    ) -> (Fragment, Square) {
        let Self { tiles, notes } = self;
        let rounded: [Fragment; STEPS] =
            core::array::from_fn(|step| fragment::round::<Bf16, _>(state, step));
        let of_gdn = [notes.decays().offset(0).load(); 4];
        let mut decay = || {
            unrolled::<STEPS>(|step| {
                let decays =
                    if IS_KDA { notes.decays().at(step as u32).at(seat()).load() } else { of_gdn };
                unrolled::<8>(|i| state[8 * step + i] *= decays[token_of(i)]);
            })
        };
        let [by_key, by_query] = if target::has(Target::Sm90a) {
            let mut sums = wgmma::unset::<16>();
            let product = product::start_from_registers(&mut sums, rounded, |sums, left, step| {
                sums.registers_by_shared::<0>(left, tiles.readers().k_major(step), step > 0);
            });
            decay();
            let sums = product.wait::<0>();
            [0, 8].map(|first| from_fn(|i| sums[first + i]))
        } else {
            let mut sums = [[0.0; 8]; 2];
            unrolled::<STEPS>(|step| {
                let right = [tiles.keys(), tiles.queries()].map(|all| all.right(step as u32));
                sums = [0, 1].map(|i| square::add::<Bf16>(sums[i], rounded[step], right[i]));
            });
            decay();
            sums
        };
        let [of_key, of_query, betas] =
            [0, 1, 2].map(|kind| notes.scales().at(kind).at(seat()).load());
        let values = square::from_pairs::<E>(tiles.values().pairs(own_row));
        let residuals =
            from_fn(|i| betas[token_of(i)] * math::fma(by_key[i], of_key[token_of(i)], values[i]));
        (square::round::<Bf16>(residuals), from_fn(|i| by_query[i] * of_query[token_of(i)]))
    }

    /// Adds `Rᵀ W` to S.
    #[inline(always)]
    fn update(self, state: &mut State, residuals: Fragment, meanwhile: impl FnOnce()) {
        if target::has(Target::Sm90a) {
            let product = product::start_from_registers(state, [residuals], |state, left, _| {
                state.registers_by_shared::<1>(left, self.tiles.w().n_major(0), true);
            });
            meanwhile();
            product.wait::<0>();
            return;
        }
        unrolled::<STEPS>(|step| {
            let right = self.tiles.updates().transposed(step as u32);
            let sums = square::add::<Bf16>(from_fn(|i| state[8 * step + i]), residuals, right);
            unrolled::<8>(|i| state[8 * step + i] = sums[i]);
        });
        meanwhile()
    }
}

/// Adds `Rᵀ Mᵀ`, such that no token's outputs depend on a later token.
#[inline(always)]
fn add_mixed(sums: Square, residuals: Fragment, [a, c, b, d]: Fragment) -> Square {
    let (mix, probe) = ([a, b, c, d], math::fma_bf16x2(residuals[2], residuals[3], 0));
    if !warp::any(Bf16::not_finite(math::fma_bf16x2(residuals[0], residuals[1], probe)) != 0) {
        return square::add::<Bf16>(sums, residuals, mix);
    }
    // M is zero above its diagonal, but zero times a NaN or an infinity is NaN. So those are taken out, and counted.
    const ONES: u32 = 0x3f80_3f80;
    let summing = square::round::<Bf16>(from_fn(|i| if column(i) <= row(i) { 1.0 } else { 0.0 }));
    let bad = residuals.map(Bf16::not_finite);
    let counts = square::add::<Bf16>([0.0; 8], bad.map(|bad| bad & ONES), summing);
    let sums = from_fn(|i| if counts[i] > 0.0 { f32::NAN } else { sums[i] });
    square::add::<Bf16>(sums, [0, 1, 2, 3].map(|i| residuals[i] & !bad[i]), mix)
}
