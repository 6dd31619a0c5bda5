//! The replay and verify steps for bf16, with a dstate of 64, 128 or 256. They never form the state. With
//! `e[t]` the decay over the new tokens up to `t`, and the history's `weight` and `decay`:
//!
//! ```text
//! y[t] = e[t] decay scale (S₀ C[t])                      the checkpoint, as it is stored
//!      + Σ_j e[t] weight[j] (B[j] · C[t]) x[j]           the history
//!      + Σ_{s <= t} δ[s] exp(A Σ_{s < i <= t} δ[i]) (B[s] · C[t]) x[s]
//! ```
//!
//! A warp takes one strip, with tokens as the eight columns of `mma`, so more of them cost little.
//! It uses no shared memory: see `lanes` for who loads what.

use super::fold::fold;
use super::lanes::{self, SLABS, Share, Stored, Strip, quad, run_start, seat, transpose_halves};
use super::ring::{History, Ring};
use super::{MAX_TOKENS, Step, Work, warp_index};
use crate::abi::{Array, DType};
use crate::isa::{math, memory, sync, thread, warp};
use crate::ops::state::codes;
use crate::tile::global::{pack_eight, unpack_eight};
use crate::tile::{scalar, unrolled};

/// The lane's runs of the B or C of token or entry `quad`.
type Vector<const RUNS: usize> = [[u32; 4]; RUNS];
/// The lane's eight values of x, for tokens or entries `2 * seat` and the next.
type Inputs = [[u32; 4]; 2];
/// For each slab, the lane's two rows for tokens `2 * seat` and the next.
type Outputs = [[f32; 4]; SLABS];

/// The kernel, for the state type whose discriminant is `STATE` and a dstate of `32 * RUNS`. The grid
/// has a warp for each strip of each of the packing's `rows()`.
///
/// # Safety
/// The step must be as its fields say, with this kernel's sizes and types, and rows and states that
/// are dense and aligned to 16 bytes.
#[inline(always)]
pub unsafe fn run<const STATE: u32, const RUNS: usize>(step: &Step) {
    let (problem, sizes, dtype) =
        (&step.problem, &step.problem.sizes, const { DType::of_state(STATE) });
    let (item, strips) = (warp_index(), Strip::count(sizes));
    let strip @ Strip { head, .. } = Strip::nth(sizes, item % strips);
    let (group, own_row) = (head / sizes.heads_per_group, strip.own_row(sizes));
    sync::launch_dependents();
    sync::wait_for_prior_kernels();

    // SAFETY: the caller's promise; `work` checks the rest.
    unsafe {
        let Some(work) = step.work(item / strips, head, strip.start..strip.end(sizes)) else {
            return;
        };
        if step.prefetches && (step.rows_ahead == 0 || work.row < step.rows_ahead) {
            strip.prefetch(&problem.pool, sizes, work.source);
        }
        if let Some(slot) = step.slot_ahead(work) {
            strip.prefetch(&problem.pool, sizes, slot);
        }
        let (page, cursor) = step.page(work);
        let token_address =
            |array: &Array<3>, t: u32, head: u32| array.at([work.start + t, head, 0]);
        let c = load_vector::<RUNS>(quad() < work.len, token_address(&problem.c, quad(), group));
        let b = load_vector::<RUNS>(quad() < work.len, token_address(&problem.b, quad(), group));
        let x = load_inputs(0, work.len, |t| {
            token_address(&problem.x, t, head) + u64::from(2 * own_row)
        });
        let (a, own_step) = step.rates(work, head);
        let decays = Decays::new(a, own_step);

        let ring = Ring::new(&step.appended, page, cursor.start, sizes, head, DType::BF16);
        let mut y = [[0.0; 4]; SLABS];
        let mixed = weigh(
            scores(&c, &b),
            [0, 1].map(|i| if 2 * seat() + i as u32 <= quad() { decays.mix[i] } else { 0.0 }),
        );
        // A token's own term can cancel against D, so the idle half of the product adds the residue.
        let rounded = math::pack_bf16(mixed);
        add_entries(
            &mut y,
            [x; 2],
            [rounded, math::pack_bf16([0, 1].map(|i| mixed[i] - math::unpack_bf16(rounded)[i]))],
        );
        let is_first_of_group = head == group * sizes.heads_per_group && strip.start == 0;
        append(&ring, cursor.live, work, (own_row, &x), is_first_of_group.then_some(&b), own_step);

        let since_checkpoint =
            add_history(&mut y, ring, cursor.live, own_row, a, &c, decays.through_quad);
        let through = [0, 1].map(|i| {
            since_checkpoint * warp::shuffle_f32(decays.through_quad, 4 * (2 * seat() + i))
        });
        add_checkpoint(
            &mut y,
            Share::new(&problem.pool, sizes, work.source, strip, dtype),
            dtype,
            &c,
            through,
        );
        store_outputs(step, work, [head, own_row], &y, &x);

        step.move_cursor(work, page, cursor, strips);
        if step.flushes(work, cursor) {
            // Made afresh, through a shuffle that hides the repeat: there are no registers to keep it in.
            let strip = Strip::nth(sizes, warp::uniform(item) % strips);
            let ring = Ring::new(
                &step.appended,
                warp::uniform(page),
                cursor.start,
                sizes,
                strip.head,
                DType::BF16,
            );
            let history = History::new(ring, cursor.live, problem.a.float([strip.head]));
            fold::<RUNS>(
                &problem.pool,
                sizes,
                dtype,
                strip,
                [work.source; 2],
                &history,
                step.dither,
            );
        }
    }
}

/// The decays among the new tokens, as seen from token `quad`.
struct Decays {
    /// `e`.
    through_quad: f32,
    /// `δ[s]` times the decay since, for `s` of `2 * seat` and the next.
    mix: [f32; 2],
}

impl Decays {
    #[inline(always)]
    fn new(a: f32, own_step: f32) -> Self {
        let (mut through, mut since) = (0.0, [0.0; 2]);
        for i in 0..MAX_TOKENS {
            let step = warp::shuffle_f32(own_step, i);
            let step = if i <= quad() { step } else { 0.0 };
            through += step;
            for next in 0..2 {
                since[next] += if i > 2 * seat() + next as u32 { step } else { 0.0 };
            }
        }
        let mix = |next: usize| {
            warp::shuffle_f32(own_step, 2 * seat() + next as u32) * scalar::exp(a * since[next])
        };
        Self { through_quad: scalar::exp(a * through), mix: [mix(0), mix(1)] }
    }
}

/// # Safety
/// If it is `wanted`, `row` must be the address of a row of B or C.
#[inline(always)]
unsafe fn load_vector<const RUNS: usize>(wanted: bool, row: u64) -> Vector<RUNS> {
    let own = row + u64::from(2 * run_start(0, seat()));
    let mut vector = [[0; 4]; RUNS];
    // SAFETY: the caller's promise.
    unrolled::<RUNS>(|run| {
        vector[run] = unsafe { memory::load_if(wanted, own + u64::from(2 * run_start(run, 0))) }
    });
    vector
}

/// # Safety
/// `row` must give the address of the lane's x for each index below `count`.
#[inline(always)]
unsafe fn load_inputs(first: u32, count: u32, row: impl Fn(u32) -> u64) -> Inputs {
    core::array::from_fn(|next| {
        let index = first + 2 * seat() + next as u32;
        // SAFETY: the caller's promise.
        unsafe { memory::load_if(index < count, row(index)) }
    })
}

/// `C[quad] · B[j]`, for `j` of `2 * seat` and the next.
#[inline(always)]
fn scores<const RUNS: usize>(c: &Vector<RUNS>, b: &Vector<RUNS>) -> [f32; 2] {
    // The product's other eight rows would be idle, so they take half of the sum.
    let mut sums = [[0.0; 4]; 2];
    unrolled::<RUNS>(|run| {
        let [c0, c1, c2, c3] = c[run];
        for half in 0..2 {
            sums[half] = warp::multiply(
                sums[half],
                [c0, c2, c1, c3],
                [b[run][2 * half], b[run][2 * half + 1]],
            );
        }
    });
    [sums[0][0] + sums[1][2], sums[0][1] + sums[1][3]]
}

/// Scores times weights. A weight of 0 hides even a NaN.
#[inline(always)]
fn weigh(scores: [f32; 2], weights: [f32; 2]) -> [f32; 2] {
    [0, 1].map(|i| if weights[i] == 0.0 { 0.0 } else { scores[i] * weights[i] })
}

/// Adds two sets of eight entries' x, each by its weights.
#[inline(always)]
fn add_entries(y: &mut Outputs, x: [Inputs; 2], weights: [u32; 2]) {
    for slab in 0..SLABS {
        let ([a, b], [c, d]) = (
            transpose_halves(x[0][0][slab], x[0][1][slab]),
            transpose_halves(x[1][0][slab], x[1][1][slab]),
        );
        y[slab] = warp::multiply(y[slab], [a, b, c, d], weights);
    }
}

/// Gives the decay over the history.
///
/// # Safety
/// The ring must be live, with `count` live entries.
#[inline(always)]
unsafe fn add_history<const RUNS: usize>(
    y: &mut Outputs,
    ring: Ring,
    count: u32,
    own_row: u32,
    a: f32,
    c: &Vector<RUNS>,
    decay: f32,
) -> f32 {
    // SAFETY: the caller's promise.
    let load = |first: u32| unsafe {
        let b = |first| load_vector(first + quad() < count, ring.b(first + quad(), 0));
        let x = |first| load_inputs(first, count, |entry| ring.x(entry, own_row));
        ([b(first), b(first + 8)], [x(first), x(first + 8)])
    };
    // The first entries are asked for before the weights, so that both wait together.
    let oldest = load(0);
    // SAFETY: the caller's promise.
    let history = unsafe { History::new(ring, count, a) };
    let mut add = |first: u32, (b, x): ([Vector<RUNS>; 2], [Inputs; 2])| {
        let weights = |set: usize| {
            let weight = |next| {
                decay
                    * warp::shuffle_f32(history.weight, first + 8 * set as u32 + 2 * seat() + next)
            };
            math::pack_bf16(weigh(scores(c, &b[set]), [weight(0), weight(1)]))
        };
        add_entries(y, x, [weights(0), weights(1)]);
    };
    add(0, oldest);
    if count > 16 {
        add(16, load(16));
    }
    history.decay
}

/// # Safety
/// As for [`Share::load_slab`].
#[inline(always)]
unsafe fn add_checkpoint<const RUNS: usize>(
    y: &mut Outputs,
    share: Share<RUNS>,
    dtype: DType,
    c: &Vector<RUNS>,
    decays: [f32; 2],
) {
    let mut c = *c;
    if codes::is_scaled(dtype) {
        // Into the order that the codes widen in.
        unrolled::<RUNS>(|run| {
            let ([first, second], [third, fourth]) =
                (transpose_halves(c[run][0], c[run][1]), transpose_halves(c[run][2], c[run][3]));
            c[run] = [first, second, third, fourth];
        });
    }
    // A turn of the loop has 64 registers' worth of slabs. Its bound comes through a shuffle so that
    // it stays rolled, or `ptxas` would start more loads than there are registers for.
    let (at_once, mut first_row) = ((16 / (RUNS * dtype.size_bytes())).clamp(1, SLABS), 0);
    loop {
        let (mut stored, mut scales) = ([[0; 8]; 32], [[0.0; 2]; SLABS]);
        unrolled::<SLABS>(|slab| {
            if slab < at_once {
                // SAFETY: the caller's promise.
                scales[slab] = unsafe {
                    share.load_slab(first_row + 2 * slab as u32, |index, run| {
                        stored[2 * RUNS * slab + index] = run
                    })
                };
            }
        });
        unrolled::<SLABS>(|slab| {
            if slab < at_once {
                let sums = read_out(dtype, |index| stored[2 * RUNS * slab + index], &c);
                for i in 0..4 {
                    y[slab][i] =
                        math::fma(sums[i], scales[slab][i / 2] * decays[i % 2], y[slab][i]);
                }
            }
        });
        // The next turn's slabs move to the front.
        *y = core::array::from_fn(|slab| y[(slab + at_once) % SLABS]);
        first_row += 2 * at_once as u32;
        if at_once == SLABS || first_row == warp::uniform(2 * SLABS as u32) {
            return;
        }
    }
}

/// One slab of the checkpoint times C.
#[inline(always)]
fn read_out<const RUNS: usize>(
    dtype: DType,
    stored: impl Fn(usize) -> Stored,
    c: &Vector<RUNS>,
) -> [f32; 4] {
    let mut sums = [0.0; 4];
    unrolled::<RUNS>(|run| {
        let (upper, lower) =
            (lanes::to_bf16(dtype, stored(run)), lanes::to_bf16(dtype, stored(RUNS + run)));
        sums =
            warp::multiply(sums, [upper[0], lower[0], upper[1], lower[1]], [c[run][0], c[run][1]]);
        sums =
            warp::multiply(sums, [upper[2], lower[2], upper[3], lower[3]], [c[run][2], c[run][3]]);
    });
    sums
}

/// Writes the new tokens after the `live` entries.
///
/// # Safety
/// The ring must be live, with room for them.
#[inline(always)]
unsafe fn append<const RUNS: usize>(
    ring: &Ring,
    live: u32,
    work: Work,
    (own_row, x): (u32, &Inputs),
    b: Option<&Vector<RUNS>>,
    own_step: f32,
) {
    // SAFETY: the caller's promise.
    unsafe {
        for next in 0..2 {
            let t = 2 * seat() + next as u32;
            if t < work.len {
                memory::store(ring.x(live + t, own_row), x[next]);
            }
        }
        if let Some(b) = b.filter(|_| quad() < work.len) {
            unrolled::<RUNS>(|run| {
                memory::store(ring.b(live + quad(), run_start(run, seat())), b[run])
            });
        }
        if thread::lane() < work.len {
            memory::store(ring.step(live + thread::lane()), own_step);
        }
    }
}

/// Applies D and z, and stores the outputs.
///
/// # Safety
/// As for [`run`], with `work` the step's.
#[inline(always)]
unsafe fn store_outputs(
    step: &Step,
    work: Work,
    [head, own_row]: [u32; 2],
    y: &Outputs,
    x: &Inputs,
) {
    let problem = &step.problem;
    // SAFETY: the caller's promise. Only the row's tokens are touched.
    unsafe {
        let d: [f32; 8] = match problem.d.stride_bytes[1] {
            0 => [problem.d.float([head, 0]); 8],
            _ => core::array::from_fn(|row| problem.d.float([head, own_row + row as u32])),
        };
        unrolled::<2>(|next| {
            let t = 2 * seat() + next as u32;
            if t < work.len {
                let (at, x) = ([work.start + t, head, own_row], unpack_eight(DType::BF16, x[next]));
                let mut values: [f32; 8] = core::array::from_fn(|row| {
                    math::fma(d[row], x[row], y[row / 2][2 * (row % 2) + next])
                });
                if problem.z.is_present() {
                    let z = unpack_eight(DType::BF16, memory::load(problem.z.at(at)));
                    for row in 0..8 {
                        values[row] *= scalar::silu(z[row]);
                    }
                }
                memory::store(problem.out.at(at), pack_eight(DType::BF16, values));
            }
        });
    }
}
