//! Shared memory, and the fence between ordinary writes and asynchronous reads.

use core::ops::Range;
use std::vec;
use std::vec::Vec;

use bytemuck::Pod;

use crate::emulator::machine::{self, Machine, require};

/// The address of the first byte. As on the hardware, it is not 0.
pub const BASE: u32 = 1024;
/// NaN in every floating-point type.
pub const POISON: u8 = 0xff;

const PIECE: usize = 16;

pub struct Memory {
    bytes: Vec<u8>,
    /// For each piece, the thread that last wrote it and how many fences that thread had run.
    writers: Vec<Option<(usize, u32)>>,
}

impl Memory {
    pub fn new(bytes: usize) -> Self {
        Self { bytes: vec![POISON; bytes], writers: vec![None; bytes.div_ceil(PIECE)] }
    }

    fn range(&self, address: u32, bytes: usize) -> Range<usize> {
        let start = address.wrapping_sub(BASE) as usize;
        require!(start + bytes <= self.bytes.len(), "shared address {address:#x} is out of range");
        require!(
            start.is_multiple_of(bytes),
            "shared address {address:#x} is not aligned to {bytes}"
        );
        start..start + bytes
    }

    pub fn read<T: Pod>(&self, address: u32) -> T {
        bytemuck::pod_read_unaligned(&self.bytes[self.range(address, size_of::<T>())])
    }

    /// A write that needs no proxy fence.
    pub fn write<T: Pod>(&mut self, address: u32, value: T) {
        let range = self.range(address, size_of::<T>());
        self.writers[range.start / PIECE] = None;
        self.bytes[range].copy_from_slice(bytemuck::bytes_of(&value));
    }
}

/// Applies the 128-byte swizzle, which acts on address bits.
pub fn swizzle(address: u32) -> u32 {
    address ^ (address >> 7 & 7) << 4
}

pub fn load<T: Pod>(address: u32) -> T {
    machine::with(|machine| machine.blocks[machine.rank()].shared.read(address))
}

pub fn load_of<T: Pod>(address: u32, rank: u32) -> T {
    machine::with(|machine| machine.peer(rank as usize).shared.read(address))
}

pub fn store<T: Pod>(address: u32, value: T) {
    machine::with(|machine| {
        let (rank, writer) = (machine.rank(), (machine.current, machine.thread().fences));
        let memory = &mut machine.blocks[rank].shared;
        memory.write(address, value);
        memory.writers[(address - BASE) as usize / PIECE] = Some(writer);
    });
}

pub fn fence_async_proxy() {
    machine::with(|machine| machine.thread().fences += 1);
}

/// Reads a piece as TMA or `wgmma` does.
pub fn read_async(machine: &Machine, address: u32) -> [u8; PIECE] {
    let memory = &machine.blocks[machine.rank()].shared;
    let piece = memory.read(address);
    if let Some((writer, fences)) = memory.writers[(address - BASE) as usize / PIECE] {
        require!(
            machine.threads[writer].fences > fences,
            "shared address {address:#x} is read asynchronously with no proxy fence after its write"
        );
    }
    piece
}
