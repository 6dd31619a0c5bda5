//! Kernels that are wrong on purpose: the emulator must catch each.

use core::ptr;
use std::string::String;
use std::vec;
use std::vec::Vec;

use super::*;
use crate::abi::{Array, DType};
use crate::isa::element::Bf16;
use crate::isa::tensor_map::TensorMap;
use crate::isa::wgmma::Accumulator;
use crate::isa::{mbarrier, memory, sync, thread, tma, warp, wgmma};
use crate::tile::pipeline::Barrier;
use crate::tile::{Smem, Tile, product, ragged};

const WORDS: usize = 64 * 32;

struct World {
    buffer: u64,
    map: TensorMap,
    kernel: fn(&World),
}

fn tile() -> Smem<Tile<Bf16, 64>> {
    Smem::whole()
}

fn barrier() -> Smem<Barrier> {
    tile().offset(8192)
}

/// Runs `kernel` on a buffer that is one tile of ones, and gives the buffer back.
fn try_kernel(tweak: impl FnOnce(&mut Launch), kernel: fn(&World)) -> Result<Vec<u32>, String> {
    let mut words = vec![1u32; WORDS];
    let buffer = words.as_mut_ptr().expose_provenance() as u64;
    let array = Array { address: buffer, stride_bytes: [128, 128, 2], dtype: DType::BF16 };
    let map = encode_tensor_map(&ragged::spec(&array, [64, 1, 64], 64)).unwrap();
    let allocation = buffer..buffer + 4 * WORDS as u64;
    let mut launch = Launch {
        target: Target::Sm90a,
        blocks: 1,
        cluster_blocks: 1,
        threads: 128,
        shared_bytes: 8200,
        early: false,
        allocations: core::slice::from_ref(&allocation),
        seed: 1,
    };
    tweak(&mut launch);
    let world = World { buffer, map, kernel };
    let body: unsafe fn(*const ()) = |world| {
        // SAFETY: the parameter is the `World` above.
        let world = unsafe { &*world.cast::<World>() };
        (world.kernel)(world);
    };
    // SAFETY: the emulator checks every access that the kernel makes.
    unsafe { run(&launch, body, ptr::from_ref(&world).cast()) }.map(|()| words)
}

#[track_caller]
fn assert_caught(expected: &str, kernel: fn(&World)) {
    let message = try_kernel(|_| (), kernel).unwrap_err();
    assert!(message.contains(expected), "{message}");
}

fn write(address: u64, value: u32) {
    // SAFETY: the emulator checks the address.
    unsafe { memory::store(address, value) }
}

fn start_load(world: &World, expected_bytes: usize) {
    mbarrier::init(barrier().address(), 1);
    barrier().arrive_expecting(expected_bytes);
    let at = ragged::coordinates(0, 64, 0, 0);
    // SAFETY: the box is the whole buffer.
    unsafe { tma::load(tile().address(), &world.map, at, barrier().address()) };
}

fn start_store(world: &World) {
    // SAFETY: the box is the whole buffer.
    unsafe { tma::store(&world.map, ragged::coordinates(0, 64, 0, 0), tile().address()) };
    tma::commit_stores();
}

fn multiply(d: &mut [f32; 32]) {
    d.shared_by_shared(tile().k_major(0), tile().k_major(0), false);
}

#[test]
fn bad_addresses_are_caught() {
    assert_caught("outside every allocation", |w| write(w.buffer + 4 * WORDS as u64, 0));
    assert_caught("outside every allocation", |w| write(w.buffer - 4, 0));
    assert_caught("not aligned", |w| write(w.buffer + 2, 0));
    assert_caught("out of range", |_| tile().offset(8200).store(0u32));
    assert_caught("not aligned", |_| tile().offset(8).store([0u32; 4]));
}

#[test]
fn hangs_are_caught() {
    assert_caught("deadlock", |_| {
        if thread::index() > 0 {
            sync::block();
        }
    });
    assert_caught("deadlock", |w| {
        if thread::index() == 0 {
            start_load(w, 8192 + 16);
            mbarrier::wait(barrier().address(), 0);
        }
    });
    assert_caught("not initialised", |_| mbarrier::wait(barrier().address(), 0));
    assert_caught("diverged", |_| if thread::lane() < 7 { warp::sync() } else { _ = warp::max(0) });
}

#[test]
fn a_load_poisons_its_destination_until_it_is_waited_for() {
    let words = try_kernel(
        |_| (),
        |w| {
            if thread::index() == 0 {
                let word = tile().offset::<u32>(0);
                let fresh = word.load();
                word.store(7);
                start_load(w, 8192);
                let in_flight = word.load();
                mbarrier::wait(barrier().address(), 0);
                for (i, value) in [fresh, in_flight, word.load()].into_iter().enumerate() {
                    write(w.buffer + 4 * i as u64, value);
                }
            }
        },
    );
    assert_eq!(words.unwrap()[..3], [u32::MAX, u32::MAX, 1]);
}

#[test]
fn work_left_in_flight_is_caught() {
    assert_caught("TMA store in flight", start_store);
    assert_caught("wgmma in flight", |_| _ = product::start(&mut [0.0; 32], multiply));
    assert_caught("outlives its block", |w| {
        if thread::index() == 0 {
            start_load(w, 8192);
        }
    });
}

#[test]
fn missing_fences_and_waits_are_caught() {
    assert_caught("no proxy fence", |w| {
        tile().offset(0).store(0u32);
        start_store(w);
    });
    assert_caught("no proxy fence", |_| {
        tile().offset(0).store(0u32);
        product::start(&mut [0.0; 32], multiply).wait::<0>();
    });
    assert_caught("no wgmma.fence", |_| multiply(&mut [0.0; 32]));
    assert_caught("before its wgmma was waited for", |_| {
        product::start(&mut [0.0; 32], multiply).wait::<1>();
    });
    assert_caught("written while its wgmma was in flight", |_| {
        let mut d = [0.0; 32];
        _ = product::start(&mut d, multiply);
        d[3] = 0.0;
        wgmma::wait::<0>();
        wgmma::pin_accumulator(&mut d);
    });
    let early = try_kernel(|launch| launch.early = true, |w| write(w.buffer, 0));
    assert!(early.unwrap_err().contains("before waiting for the prior kernels"));
}

#[test]
fn the_seed_decides_who_wins_a_race() {
    let winner = |seed| {
        try_kernel(|launch| launch.seed = seed, |w| write(w.buffer, thread::index())).unwrap()[0]
    };
    assert_eq!(winner(3), winner(3));
    assert!((4..12).any(|seed| winner(seed) / 32 != winner(3) / 32));
}
