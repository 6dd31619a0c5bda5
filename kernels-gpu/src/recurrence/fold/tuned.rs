//! Folds a history into one strip of a base state on the tensor cores, a slab at a time: entries are the
//! product's K. A row of the state lies in four lanes, so its maximum costs two shuffles.
//!
//! For one run, a slab is 16 rows by 32 columns, as four products that each have 8 of those columns.
//! With `(q, s)` the lane of that quad and seat:
//!
//! ```text
//!                  weighted x (A)         B, for product `left`        the slab (sums)
//! entries      0 1 | 2 3 | .. | 14 15
//! row 8q + 2i  q,0 | q,1 | .. |  q,3      (q, s) has entries 2s,       (q, s) has both rows, at
//! and the next q,0 | q,1 | .. |  q,3      2s + 1, 2s + 8, 2s + 9,      places `left` and `left + 4`
//!                                         at one place of the run      of seat s's run
//!              (q, s) has entries 2s,     of seat q / 2: `left`, or
//!              2s + 1, 2s + 8, 2s + 9     `left + 4` if q is odd
//! ```
//!
//! So the sums come out where the stored state went in, and no value changes lanes.

use core::ops::Range;

use crate::abi::{DType, Pool};
use crate::isa::element::{Bf16, F16, Half};
use crate::isa::{math, memory, thread, warp};
use crate::recurrence::Sizes;
use crate::recurrence::codes::{self, RowScale};
use crate::recurrence::dither::{Dither, Key, to_neighbour};
use crate::recurrence::lanes::{self, LaneRows, StoredSlab, Strip, half_start, run_start};
use crate::recurrence::overflow::Peak;
use crate::recurrence::ring::History;
use crate::tile::fragment::{quad, seat};
use crate::tile::reduce::amax_of_eight;
use crate::tile::unrolled;

/// A lane's two rows of a slab.
pub type Slab<const RUNS: usize> = [[[f32; 8]; RUNS]; 2];

/// Stores some slabs of a strip of `source`, with a history of at least one entry folded in, in
/// `destination`. It shows each slab to `inspect` first, with its index.
///
/// # Safety
/// The pool must be of `dtype` and these sizes, and aligned, with the strip and the slots in range.
#[inline(always)]
pub unsafe fn fold<const RUNS: usize>(
    (pool, sizes): (&Pool, &Sizes),
    dtype: DType,
    (strip, slabs): (Strip, Range<u32>),
    [source, destination]: [u32; 2],
    history: &History,
    key: Key,
    mut inspect: impl FnMut(u32, &StoredSlab<RUNS>),
) -> Peak {
    // Registers are short, so what can be is made afresh for each slab.
    let lane_rows = |slot| {
        LaneRows::<RUNS>::new(
            pool,
            sizes,
            warp::opaque(slot),
            Strip { head: warp::opaque(strip.head), ..strip },
            dtype,
        )
    };
    let (mut index, mut peak) = (slabs.start, Peak::NONE);
    // The bound is opaque so that the loop stays rolled: its body is large.
    while index < warp::opaque(slabs.end) {
        let (from, first_row) = (lane_rows(source), 2 * index);
        // SAFETY: the source and the strip exist, and the slab is in the range.
        let stored = unsafe { from.load_slab(index) };
        let later = index + LaneRows::<RUNS>::slabs_at_once(dtype) as u32;
        if later < slabs.end {
            // SAFETY: so is the later one.
            unsafe { from.prefetch_slab(later) };
        }
        inspect(index, &stored);
        let mut slab = decayed(dtype, &stored, history.decay);
        let (own_row, mut first_entry) = (strip.own_row(sizes) + first_row, 0);
        while warp::opaque(first_entry) < history.count {
            let first = warp::opaque(first_entry);
            // SAFETY: the history has entries from this one on, and the row is in range.
            unsafe {
                match history.ring.dtype {
                    DType::F16 => {
                        add_entries::<F16, RUNS>(&mut slab, dtype, history, first, own_row)
                    }
                    _ => add_entries::<Bf16, RUNS>(&mut slab, dtype, history, first, own_row),
                }
            };
            first_entry += 16;
        }
        let dither = || Dither::new(key, pool.layer, destination);
        // SAFETY: the destination has the same rows.
        unsafe { store_slab(lane_rows(destination), first_row, &slab, dither, &mut peak) };
        index += 1;
    }
    peak
}

/// Rounds a slab, and stores it from the lane's `first_row`.
///
/// # Safety
/// As for [`LaneRows::store`].
#[inline(always)]
pub unsafe fn store_slab<const RUNS: usize>(
    to: LaneRows<RUNS>,
    first_row: u32,
    slab: &Slab<RUNS>,
    dither: impl FnOnce() -> Dither,
    peak: &mut Peak,
) {
    let factors = match codes::is_scaled(to.dtype) {
        // SAFETY: the slot has a scale for each row.
        true => unsafe { store_scales(slab, to.dtype, to.scales + u64::from(4 * first_row)) },
        false => [1.0; 2],
    };
    // Read late, or the generator's twenty round keys would hold registers throughout.
    let dither = dither();
    // SAFETY: both rows are the lane's.
    unrolled::<2>(|row| unsafe {
        store_row(to, first_row + row as u32, (slab[row], factors[row]), dither, peak)
    });
}

/// A slab's values, times `decay`.
#[inline(always)]
pub fn decayed<const RUNS: usize>(
    dtype: DType,
    stored: &StoredSlab<RUNS>,
    decay: f32,
) -> Slab<RUNS> {
    let factor =
        |row| if stored.has_nan(dtype, row) { f32::NAN } else { decay * stored.scales[row] };
    let (mut slab, factors) = ([[[0.0; 8]; RUNS]; 2], [factor(0), factor(1)]);
    unrolled::<RUNS>(|run| {
        let values = stored.run_as_f32(dtype, run);
        unrolled::<2>(|row| slab[row][run] = values[row].map(|value| value * factors[row]));
    });
    slab
}

/// Adds 16 entries. Their weighted x goes in as a bf16 and its residue, which is as good as f32.
/// An 8-bit state is too coarse to need the residue. Both factors go in as tf32 for f16, whose range is too small,
/// and for GDN, whose entries cancel one another under a repeated key.
///
/// # Safety
/// As for [`fold`].
#[inline(always)]
unsafe fn add_entries<E: Half, const RUNS: usize>(
    slab: &mut Slab<RUNS>,
    dtype: DType,
    history: &History,
    first_entry: u32,
    row: u32,
) {
    let entry = |i: usize| first_entry + 2 * seat() + [0, 1, 8, 9][i];
    // Past the last entry the weights are 0, so that one is read again. It is cheaper than not reading.
    let live = |i: usize| entry(i).min(history.count - 1);
    // For two products: the residue and the rest, or in tf32 eight entries each.
    let mut x = [[0; 4]; 2];
    let is_delta = history.ring.recurrence.is_delta();
    unrolled::<2>(|half| {
        let weighted = |i: usize| {
            let at = history.ring.x(live(i), row);
            // SAFETY: the entry is live, and the two rows are in range.
            let [upper, lower] =
                unsafe { if is_delta { memory::load(at) } else { E::unpack(memory::load(at)) } };
            let weight = warp::shuffle_f32(history.weight, entry(i));
            [upper * weight, lower * weight]
        };
        let (first, second) = (weighted(2 * half), weighted(2 * half + 1));
        for row in 0..2 {
            let pair = [first[row], second[row]];
            if E::IS_F16 || is_delta {
                [x[half][row], x[half][2 + row]] = pair.map(math::round_tf32);
            } else {
                [x[1][2 * half + row], x[0][2 * half + row]] = Bf16::with_residue(pair);
            }
        }
    });

    // A product has columns `left` and `left + 4` of each seat's run, so its column `quad` is in one
    // half of the run of seat `quad / 2`.
    let own_column = half_start(dtype, 0, quad() % 2, quad() / 2);
    let rows = [0, 1, 2, 3].map(|i| history.ring.b(live(i), own_column));
    unrolled::<RUNS>(|run| {
        let offset = u64::from(2 * run_start(dtype, run, 0));
        // SAFETY: the entries are live, and have this run.
        let b: [[u32; 2]; 4] = rows.map(|row| unsafe { memory::load(row + offset) });
        unrolled::<4>(|left| {
            let right = left + 4;
            let mut sums =
                [slab[0][run][left], slab[0][run][right], slab[1][run][left], slab[1][run][right]];
            unrolled::<2>(|product| {
                if E::IS_F16 || is_delta {
                    let b =
                        [0, 1].map(|i| E::unpack(b[2 * product + i][left / 2])[left % 2].to_bits());
                    sums = warp::mma_m16n8k8_tf32(sums, x[product], b);
                } else if product == 1 || !codes::is_scaled(dtype) {
                    let b = [0, 2].map(|i| {
                        lanes::transpose_halves(b[i][left / 2], b[i + 1][left / 2])[left % 2]
                    });
                    sums = E::mma(sums, x[product], b);
                }
            });
            [slab[0][run][left], slab[0][run][right], slab[1][run][left], slab[1][run][right]] =
                sums;
        });
    });
}

/// Stores both rows' scales, and gives the factors that turn the rows into codes.
///
/// # Safety
/// `scales` must be the address of the rows' scales.
#[inline(always)]
unsafe fn store_scales<const RUNS: usize>(
    slab: &Slab<RUNS>,
    dtype: DType,
    scales: u64,
) -> [f32; 2] {
    let mut amax = [0.0; 2];
    unrolled::<2>(|row| {
        unrolled::<RUNS>(|run| amax[row] = math::max_nan(amax[row], amax_of_eight(slab[row][run])));
    });
    // A scale takes two long divisions, so even and odd lanes each work out one row's.
    let (lane, is_even) = (thread::lane(), seat().is_multiple_of(2));
    let (kept, given) = if is_even { (amax[0], amax[1]) } else { (amax[1], amax[0]) };
    let of_pair = math::max_nan(kept, warp::shuffle_f32(given, lane ^ 1));
    let scale = RowScale::new(dtype, math::max_nan(of_pair, warp::shuffle_f32(of_pair, lane ^ 2)));
    if seat() < 2 {
        // SAFETY: each of the two rows has a scale there.
        unsafe { memory::store(scales + u64::from(4 * seat()), scale.stored) };
    }
    [0, 1].map(|row| warp::shuffle_f32(scale.factor, lane & !1 | row))
}

/// # Safety
/// As for [`LaneRows::store`].
#[inline(always)]
unsafe fn store_row<const RUNS: usize>(
    to @ LaneRows { dtype, .. }: LaneRows<RUNS>,
    row: u32,
    (mut values, factor): ([[f32; 8]; RUNS], f32),
    dither: Dither,
    peak: &mut Peak,
) {
    let dithers = dither.is_on && !matches!(dtype, DType::F32 | DType::BF16);
    unrolled::<RUNS>(|run| {
        if dithers {
            let bits = dither.bits(to.element(row, run) / 8);
            for i in 0..8 {
                let scaled = values[run][i] * factor;
                values[run][i] = to_neighbour(dtype, scaled, bits[i / 2] >> (16 * (i % 2)));
            }
        }
        peak.note(dtype, values[run]);
        // SAFETY: the slot and the strip exist, and the row is one of the lane's.
        unsafe { to.store(row, run, &values, if dithers { 1.0 } else { factor }) };
    });
}
