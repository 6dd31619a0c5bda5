//! Small kernels that each show what one instruction does. The tests run them on the GPU and on
//! the emulator against the same expectations, which keeps the emulator honest.

use core::array;

use crate::isa::element::{Bf16, E4m3};
use crate::isa::target::{self, Target};
use crate::isa::tensor_map::TensorMap;
use crate::isa::thread::{self, WARP, WARPGROUP};
use crate::isa::wgmma::{Accumulator, RegisterAccumulator};
use crate::isa::{math, mbarrier, memory, sync, tma, warp};
use crate::tile::fragment::{self, Fragment, Seat};
use crate::tile::pipeline::{Barrier, Turn};
use crate::tile::{Smem, Tile, product, ragged, scalar, shared_layout};

/// Threads in a block.
pub const THREADS: u32 = WARPGROUP;

/// What to try.
#[repr(u32)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is named for the function that it tries")]
pub enum Probe {
    Fma,
    Exp2,
    Log2,
    Reciprocal,
    MaxNan,
    MinNan,
    PackBf16,
    PackF16,
    UnpackF16,
    FmaBf16x2,
    FmaF16x2,
    Rsqrt,
    PackE4m3,
    Floor,
    PickBytes,
    MaskInto,
    E4m3ToF16,
    RoundTf32,
    WarpMma,
    WarpMmaF16,
    WarpMmaTf32,
    WarpMmaE4m3,
    Transpose,
    AtomicAdd,
    Softplus,
    Shuffle,
    WarpMax,
    WarpAny,
    Elect,
    LoadNarrow,
    CopyPiece,
    TmaLoad,
    TmaMulticast,
    TmaStore,
    LoadTransposed,
    StoreFragment,
    LoadFragment,
    SharedByShared,
    RegistersByShared,
    RegistersByTransposed,
    E4m3Product,
    CopyWordToPeer,
    SendToPeer,
}

/// Every probe's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// The ragged map of `input`, for [`tiles`].
    pub input_map: TensorMap,
    /// The ragged map of `output`, for [`tiles`].
    pub output_map: TensorMap,
    /// For [`lanes`], four words a thread. For [`tiles`], 16-bit values of `[tokens, 1, 128]`.
    pub input: u64,
    /// For [`lanes`], a word a thread. For [`tiles`], `[64, 128]` words a block.
    pub output: u64,
    /// What to try.
    pub probe: Probe,
    /// The first token that [`tiles`] loads.
    pub start: u32,
    /// How many tokens [`tiles`] loads.
    pub len: u32,
}

shared_layout! {
    /// The block's shared memory.
    pub struct Shared {
        /// The input's two panels.
        panels: [Tile<Bf16, 64>; 2],
        /// The panels are there.
        full: [Barrier; 1],
        /// Every block of the cluster is ready for them.
        ready: [Barrier; 1],
        /// A word passed between threads.
        word: u32,
    }
}

/// Two branches on one condition, with a barrier between them. A compiler that does not know that
/// barriers are convergent merges the branches and copies the barrier into each side; the build
/// checks that one is left. The last thread writes the first input word.
///
/// # Safety
/// `input` and `output` must each hold a word.
#[inline(always)]
pub unsafe fn barrier_between_branches(params: &Params) {
    let word = Smem::<Shared>::whole().word();
    let is_first = thread::index() == 0;
    if is_first {
        // SAFETY: the input holds a word.
        word.store(unsafe { memory::load(params.input) });
    }
    sync::block();
    if is_first {
        // Only the branch matters here.
        sync::launch_dependents();
    }
    if thread::index() == THREADS - 1 {
        // SAFETY: the output holds a word.
        unsafe { memory::store(params.output, word.load()) };
    }
}

/// Applies one instruction to each thread's words.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn lanes(params: &Params) {
    let index = u64::from(thread::block() * THREADS + thread::index());
    let input = params.input + 16 * index;
    // SAFETY: the input has four words for each thread.
    let words: [u32; 4] = unsafe { memory::load(input) };
    let [a, b, c, d] = words.map(f32::from_bits);
    let result = match params.probe {
        Probe::Fma => math::fma(a, b, c).to_bits(),
        Probe::Exp2 => math::exp2(a).to_bits(),
        Probe::Log2 => math::log2(a).to_bits(),
        Probe::Reciprocal => math::reciprocal(a).to_bits(),
        Probe::MaxNan => math::max_nan(a, b).to_bits(),
        Probe::MinNan => math::min_nan(a, b).to_bits(),
        Probe::PackBf16 => math::pack_bf16([a, b]),
        Probe::PackF16 => math::pack_f16([a, b]),
        Probe::UnpackF16 => math::unpack_f16(words[0])[usize::from(words[1] != 0)].to_bits(),
        Probe::FmaBf16x2 => math::fma_bf16x2(words[0], words[1], words[2]),
        Probe::FmaF16x2 => math::fma_f16x2(words[0], words[1], words[2]),
        Probe::Rsqrt => math::rsqrt(a).to_bits(),
        Probe::PackE4m3 => math::pack_e4m3([a, b, c, d]),
        Probe::Floor => math::floor(a).to_bits(),
        Probe::PickBytes => math::pick_bytes(words[0], words[1], words[2]),
        Probe::MaskInto => math::mask_into(words[0], words[1], words[2]),
        Probe::E4m3ToF16 => math::e4m3_to_f16(words[0]),
        // The words are A's fragment, and the first two B's. Block `i` gives register `i`.
        Probe::WarpMma | Probe::WarpMmaF16 | Probe::WarpMmaTf32 | Probe::WarpMmaE4m3 => {
            let (sums, right) = ([1.0; 4], [words[0], words[1]]);
            let [a, b, c, d] = match params.probe {
                Probe::WarpMma => warp::mma_m16n8k16(sums, words, right),
                Probe::WarpMmaF16 => warp::mma_m16n8k16_f16(sums, words, right),
                Probe::WarpMmaE4m3 if target::has(Target::Sm89) => {
                    warp::mma_m16n8k32_e4m3(sums, words, right)
                }
                _ => warp::mma_m16n8k8_tf32(sums, words, right),
            };
            match thread::block() {
                0 => a,
                1 => b,
                2 => c,
                _ => d,
            }
            .to_bits()
        }
        // SAFETY: the input's last two words for thread 0, which nothing else uses.
        Probe::AtomicAdd => unsafe {
            memory::atomic_add_if(true, params.input + 8, words[0].into()) as u32
        },
        Probe::RoundTf32 => math::round_tf32(a),
        Probe::Transpose => warp::transpose(words[0]),
        Probe::Softplus => scalar::softplus(a).to_bits(),
        Probe::Shuffle => warp::shuffle(words[0], words[1]),
        Probe::WarpMax => warp::max(words[0]),
        Probe::WarpAny => warp::any(words[0] != 0).into(),
        Probe::Elect => warp::elect().into(),
        // The last word, through shared memory, or 0 if the first is.
        Probe::CopyPiece => {
            let piece = Smem::<[[u32; 4]; THREADS as usize]>::whole().at(thread::index());
            // SAFETY: it is the thread's four words, or nothing.
            unsafe {
                memory::copy_piece_or_zeros(
                    words[0] != 0,
                    piece.address(),
                    if words[0] != 0 { input } else { 0 },
                )
            };
            memory::commit_copies();
            memory::commit_copies();
            memory::wait_for_copies::<1>();
            piece.load()[3]
        }
        // SAFETY: at most the thread's first word is read.
        _ => unsafe { memory::load_narrow(input, words[1]) },
    };
    // SAFETY: the output has a word for each thread.
    unsafe { memory::store(params.output + 4 * index, result) };
}

/// Loads a chunk of 128 columns, `L` and then `R`, applies one instruction and writes the result.
///
/// # Safety
/// The parameter must be as its fields say.
#[inline(always)]
pub unsafe fn tiles(params: &Params) {
    let shared = Smem::<Shared>::whole();
    let seat = Seat::in_warp(warp::uniform(thread::index() / WARP));
    load_panels(params, shared);
    let (panels, left, right) = (shared.panels(), shared.panels().at(0), shared.panels().at(1));
    let transposed: [Fragment; 4] = array::from_fn(|step| left.load_transposed(seat, step as u32));

    let output = params.output + u64::from(thread::block()) * 64 * 128 * 4;
    let write = |values: &[f32]| {
        for pair in 0..values.len() / 2 {
            let offset = 4 * (seat.row(pair) * 128 + seat.column(pair));
            let values = [values[2 * pair], values[2 * pair + 1]];
            // SAFETY: the pair is inside the block's output.
            unsafe { memory::store(output + u64::from(offset), values) };
        }
    };
    let (mut narrow, mut wide) = ([1.0; 32], [1.0; 64]);
    match params.probe {
        // Lᵀ.
        Probe::LoadTransposed => {
            for pair in 0..16 {
                let values = math::unpack_bf16(transposed[pair / 4][pair % 4]);
                fragment::set_pair(&mut narrow, pair, values);
            }
            write(&narrow);
        }
        // L Rᵀ.
        Probe::SharedByShared => write(
            product::start(&mut narrow, |d| {
                for step in 0..4 {
                    d.shared_by_shared(left.k_major(step), right.k_major(step), step > 0);
                }
            })
            .wait::<0>(),
        ),
        // L Rᵀ, with each taken as 128 columns of e4m3.
        Probe::E4m3Product => write(
            product::start(&mut narrow, |d| {
                for step in 0..4 {
                    d.shared_by_shared(
                        as_e4m3(left).k_major(step),
                        as_e4m3(right).k_major(step),
                        step > 0,
                    );
                }
            })
            .wait::<0>(),
        ),
        // Everywhere, the input word whose index is the other block's rank.
        Probe::CopyWordToPeer => {
            let (word, rank) = (shared.word(), thread::cluster_rank());
            if thread::index() == 0 {
                // SAFETY: the input has more than two words.
                unsafe { memory::copy_word(word.address(), params.input + 4 * u64::from(rank)) };
                shared.full().at(0).arrive_after_copies();
                mbarrier::wait(shared.full().at(0).address(), 1);
            }
            sync::cluster_ordered();
            write(&[f32::from_bits(word.load_of(1 - rank)); 32]);
        }
        // Everywhere, the other block's rank plus 1.
        Probe::SendToPeer => {
            let (full, rank) = (shared.full().at(0), thread::cluster_rank());
            // Both blocks' loads have ended the barrier's first phase.
            sync::cluster();
            if thread::index() == 0 {
                full.arrive_expecting(8);
                mbarrier::send(left.address(), [0.0, rank as f32 + 1.0], full.address(), 1 - rank);
            }
            mbarrier::wait_for_peer(full.address(), 1);
            write(&[left.offset::<f32>(4).load(); 32]);
        }
        // Lᵀ Rᵀ + 1.
        Probe::RegistersByShared => write(
            product::start_from_registers(&mut narrow, transposed, |d, a, step| {
                d.registers_by_shared::<0>(a, right.k_major(step), true);
            })
            .wait::<0>(),
        ),
        // Lᵀ [L R] + 1.
        Probe::RegistersByTransposed => write(
            product::start_from_registers(&mut wide, transposed, |d, a, step| {
                d.registers_by_shared::<1>(a, panels.n_major(step), true);
            })
            .wait::<0>(),
        ),
        // L, to the same tokens of the output.
        Probe::TmaStore if thread::index() == 0 => {
            let at = ragged::coordinates(params.start, params.len, 0, 0);
            // SAFETY: the map is of the output, which has the chunk's tokens.
            unsafe { tma::store(&params.output_map, at, left.address()) };
            tma::commit_stores();
            tma::wait_stores_read::<0>();
        }
        Probe::TmaStore => {}
        // Shared memory as it lies, after R is replaced by Lᵀ, by L or not at all.
        probe => {
            for step in 0..4 {
                match probe {
                    Probe::StoreFragment => {
                        right.store_fragment(seat, step, transposed[step as usize])
                    }
                    Probe::LoadFragment => {
                        right.store_fragment(seat, step, left.load_fragment(seat, step))
                    }
                    _ => {}
                }
            }
            sync::named(1, THREADS);
            for piece in 0..8 {
                let offset = 16 * (piece * THREADS + thread::index());
                let bits: [u32; 4] = panels.offset(offset).load();
                // SAFETY: two tiles are smaller than the block's output.
                unsafe { memory::store(output + u64::from(offset), bits) };
            }
        }
    }
    sync::cluster();
}

#[inline(always)]
fn as_e4m3(tile: Smem<Tile<Bf16, 64>>) -> Smem<Tile<E4m3, 64>> {
    tile.offset(0)
}

/// Products that each block of [`peak`] runs, and the FLOPs in one.
pub const PEAK_PRODUCTS: (u32, u32) = (4096, 2 * 64 * 128 * 32);

/// Keeps the tensor cores busy with e4m3 products of a loaded chunk, to measure their peak.
///
/// # Safety
/// As for [`tiles`], though only one word of the output is written.
#[inline(always)]
pub unsafe fn peak(params: &Params) {
    let shared = Smem::<Shared>::whole();
    load_panels(params, shared);
    let tile = as_e4m3(shared.panels().at(0));
    let mut sums = [0.0; 64];
    for _ in 0..PEAK_PRODUCTS.0 / 16 {
        let in_flight = product::start(&mut sums, |d| {
            for step in 0..16 {
                d.shared_by_shared(tile.k_major(step % 4), tile.k_major(3 - step % 4), true);
            }
        });
        in_flight.wait::<0>();
    }
    // SAFETY: the output holds a word.
    unsafe { memory::store(params.output, sums[0]) };
}

#[inline(always)]
fn load_panels(params: &Params, shared: Smem<Shared>) {
    let (full, ready) = (shared.full(), shared.ready());
    if thread::index() == 0 {
        full.init(1);
        ready.init(thread::cluster_blocks() * THREADS / WARP);
        mbarrier::fence_init();
    }
    sync::block();
    sync::cluster();
    ready.at(0).arrive_in_cluster();
    ready.wait(Turn::FIRST);
    if thread::index() == 0 {
        full.at(0).arrive_expecting(size_of::<[Tile<Bf16, 64>; 2]>());
        for panel in 0..2 {
            let (to, barrier) = (shared.panels().at(panel).address(), full.at(0).address());
            let at = ragged::coordinates(params.start, params.len, 0, panel);
            // SAFETY: the map is of the input, which has the chunk's tokens.
            unsafe {
                if !matches!(params.probe, Probe::TmaMulticast) {
                    tma::load(to, &params.input_map, at, barrier);
                } else if panel == thread::cluster_rank() {
                    tma::load_multicast(to, &params.input_map, at, barrier, 0b11);
                }
            }
        }
    }
    full.wait(Turn::FIRST);
    sync::block();
}
