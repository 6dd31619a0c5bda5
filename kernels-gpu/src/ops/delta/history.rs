//! Folds a ring's entries into one head's state on the tensor cores, for the tuned replay and commit:
//!
//! ```text
//! S = S₀ diag(d) + Σ_j x[j] (k[j] ⊙ d[j])ᵀ       d[j] = exp(Σ_{i > j} g[i])
//! ```
//!
//! A block has the head. First each thread *stages* one column of the keys, from the newest entry back, and one
//! row of x. No factor is above 1, whatever the gates. Then each warp takes slabs as
//! `fold::tuned` does, but in tf32: under a repeated key the entries cancel one
//! another, and bf16 would leave their errors.
//!
//! A slab is 16 *tiles* of eight columns, one for each product. A column's *place* is its index in that order.

use super::{DIM, RUNS};
use crate::abi::{DType, Recurrence};
use crate::isa::{math, memory, thread, warp};
use crate::recurrence::THREADS;
use crate::recurrence::fold::tuned::{Slab, decayed};
use crate::recurrence::lanes::{StoredSlab, half_start};
use crate::recurrence::ring::Ring;
use crate::tile::fragment::seat;
use crate::tile::global::unpack;
use crate::tile::{Smem, scalar, shared_layout, unrolled};

/// Entries in a product.
pub const DEPTH: u32 = 8;
pub(super) const TILES: usize = 4 * RUNS;
const _: () = assert!(THREADS == DIM);

/// Something in tf32 for each entry of a product, by pairs.
type ByEntry = [[u32; 2]; DEPTH as usize / 2];

shared_layout! {
    /// One product's entries.
    pub struct Entries {
        /// By place.
        keys: [ByEntry; DIM as usize],
        /// By row.
        x: [ByEntry; DIM as usize],
    }
}

shared_layout! {
    /// It ends the block's shared memory, and the launch adds the entries.
    #[repr(align(16))]
    pub struct Staged {
        /// `d`, by place.
        decays: [f32; DIM as usize],
        /// The oldest first.
        entries: [Entries; 0],
    }
}

/// The column at the running thread's place, for a state of `dtype`.
#[inline(always)]
pub(super) fn own_column(dtype: DType) -> u32 {
    let (tile, column) = (thread::index() / 8, thread::index() % 8);
    half_start(dtype, tile as usize / 4, column % 2, column / 2) + tile % 4
}

/// A tile of a slab, as the sums of a product.
#[inline(always)]
pub(super) fn tile_of(slab: &Slab<RUNS>, tile: usize) -> [f32; 4] {
    core::array::from_fn(|i| slab[i / 2][tile / 4][tile % 4 + i % 2 * 4])
}

#[inline(always)]
fn set_tile(slab: &mut Slab<RUNS>, tile: usize, sums: [f32; 4]) {
    for i in 0..4 {
        slab[i / 2][tile / 4][tile % 4 + i % 2 * 4] = sums[i];
    }
}

impl Smem<Staged> {
    /// Stages `count` entries, with the x of the thread's row if that is `wanted`. The whole block calls this, and
    /// then passes a barrier.
    ///
    /// # Safety
    /// The ring must have those entries, of the tuned sizes, and shared memory room for them.
    #[inline(always)]
    pub(crate) unsafe fn stage(self, ring: &Ring, count: u32, dtype: DType, wanted: bool) {
        let (own, column, mut decay) = (thread::index(), own_column(dtype), 1.0);
        let mut product = count.div_ceil(DEPTH);
        if product > 1 {
            // SAFETY: the ring has these entries.
            unsafe { prefetch(ring, count) };
        }
        while product > 0 {
            product -= 1;
            let mut loaded = [[0; 3]; DEPTH as usize];
            unrolled::<{ DEPTH as usize }>(|i| {
                let entry = DEPTH * product + i as u32;
                let bytes = |size: u32| if entry < count { size } else { 0 };
                // SAFETY: only live entries are read, and the column and the row are in range.
                loaded[i] = unsafe {
                    [
                        memory::load_narrow(ring.log_decay(entry, column), bytes(4)),
                        memory::load_narrow(ring.b(entry, column), bytes(2)),
                        memory::load_narrow(ring.x(entry, own), bytes(if wanted { 4 } else { 0 })),
                    ]
                };
            });
            let (mut keys, mut x) = ([[0; 4]; 2], [[0; 4]; 2]);
            unrolled::<{ DEPTH as usize }>(|back| {
                let i = DEPTH as usize - 1 - back;
                let [g, key, own_x] = loaded[i];
                keys[i / 4][i % 4] = math::round_tf32(unpack(ring.dtype, key)[0] * decay);
                x[i / 4][i % 4] = math::round_tf32(f32::from_bits(own_x));
                decay *= scalar::exp(f32::from_bits(g));
            });
            let entries = self.entries().at(product);
            unrolled::<2>(|half| {
                entries.keys().at(own).offset(16 * half as u32).store(keys[half]);
                entries.x().at(own).offset(16 * half as u32).store(x[half]);
            });
        }
        self.decays().at(own).store(decay);
    }

    /// A slab with the `count` staged entries folded in. The lane has the head's `row` and the next.
    #[inline(always)]
    pub(crate) fn fold(
        self,
        dtype: DType,
        stored: &StoredSlab<RUNS>,
        row: u32,
        count: u32,
    ) -> Slab<RUNS> {
        let mut slab = decayed(dtype, stored, 1.0);
        unrolled::<TILES>(|tile| {
            let decays: [f32; 2] = self.decays().at(8 * tile as u32 + 2 * seat()).offset(0).load();
            let sums = tile_of(&slab, tile);
            set_tile(&mut slab, tile, core::array::from_fn(|i| sums[i] * decays[i % 2]));
        });
        let mut product = 0;
        while DEPTH * warp::opaque(product) < count {
            let entries = self.entries().at(product);
            let [[a, c], [b, d]] = [row, row + 1].map(|row| entries.x().at(row).at(seat()).load());
            unrolled::<TILES>(|tile| {
                let keys = entries.keys().at(8 * tile as u32).offset(8 * thread::lane()).load();
                let sums = warp::mma_m16n8k8_tf32(tile_of(&slab, tile), [a, b, c, d], keys);
                set_tile(&mut slab, tile, sums);
            });
            product += 1;
        }
        slab
    }
}

/// Asks L2 for up to 32 entries. The whole block calls this.
///
/// # Safety
/// The ring must have `count` entries, of the tuned sizes.
#[inline(always)]
pub(super) unsafe fn prefetch(ring: &Ring, count: u32) {
    let (entry, column) = (thread::index() / 4, thread::index() % 4 * 32);
    if entry < count {
        // SAFETY: the entry is live, and has this column.
        unsafe {
            memory::prefetch(ring.x(entry, column));
            memory::prefetch(ring.b(entry, column));
            if ring.recurrence == Recurrence::Kda || column == 0 {
                memory::prefetch(ring.log_decay(entry, column));
            }
        }
    }
}
