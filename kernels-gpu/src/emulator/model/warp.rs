//! Instructions that a warp runs together.

use core::array;

use super::shared;
use crate::emulator::machine::{self, Machine, Meeting, Operands, require};
use crate::isa::e4m3;

/// Waits for the warp. The last lane to arrive runs `complete`. Gives the round's parity.
pub fn meet<const WORDS: usize>(
    instruction: &'static str,
    operands: [u32; WORDS],
    complete: impl FnOnce(&mut Machine),
) -> usize {
    let (parity, wait) = machine::with(|machine| {
        let (index, lane) = (machine.current / 32, machine.current % 32);
        let warp = &mut machine.warps[index];
        require!(
            warp.instruction.is_empty() || warp.instruction == instruction,
            "the warp has diverged: some lanes run {} and some {instruction}",
            warp.instruction
        );
        warp.instruction = instruction;
        let parity = warp.attendance.round as usize % 2;
        warp.operands[parity][lane][..WORDS].copy_from_slice(&operands);
        let wait = machine.arrive(Meeting::Warp(index), 32);
        if wait.is_none() {
            machine.warps[index].instruction = "";
            complete(machine);
        }
        (parity, wait)
    });
    if let Some(wait) = wait {
        machine::suspend(wait);
    }
    parity
}

/// Gives `pick` every lane's operands, and this lane's index.
fn exchange<R, const WORDS: usize>(
    instruction: &'static str,
    operands: [u32; WORDS],
    pick: impl FnOnce(&Operands, usize) -> R,
) -> R {
    let parity = meet(instruction, operands, |_| ());
    machine::with(|m| pick(&m.warps[m.current / 32].operands[parity], m.current % 32))
}

pub fn converge(instruction: &'static str) {
    meet(instruction, [], |_| ());
}

pub fn gather(instruction: &'static str, value: u32) -> [u32; 32] {
    exchange(instruction, [value], |all, _| all.map(|operands| operands[0]))
}

/// The hardware's choice is fixed but unspecified, so this one is not lane 0.
pub fn elect() -> u32 {
    exchange("elect", [], |_, lane| u32::from(lane == 5))
}

fn half_of(word: u32, index: usize) -> u32 {
    word >> (16 * (index % 2)) & 0xffff
}

pub fn load_matrices(row_address: u32, transposed: bool) -> [u32; 4] {
    exchange("ldmatrix", shared::load::<[u32; 4]>(row_address), |rows, lane| {
        array::from_fn(|matrix| {
            let at = |pair: usize| {
                let (row, column) = if transposed { (pair, lane / 4) } else { (lane / 4, pair) };
                half_of(rows[8 * matrix + row][column / 2], column)
            };
            at(2 * (lane % 4)) | at(2 * (lane % 4) + 1) << 16
        })
    })
}

pub fn store_matrices(row_address: u32, matrices: [u32; 4]) {
    let row: [u32; 4] = exchange("stmatrix", matrices, |all, lane| {
        array::from_fn(|i| all[4 * (lane % 8) + i][lane / 8])
    });
    shared::store(row_address, row);
}

pub fn transpose(pair: u32) -> u32 {
    exchange("movmatrix", [pair], |all, lane| {
        let at = |row: usize| half_of(all[4 * row + lane / 8][0], lane / 4);
        at(2 * (lane % 4)) | at(2 * (lane % 4) + 1) << 16
    })
}

pub fn bf16_terms(word: u32) -> [f32; 2] {
    [word << 16, word & 0xffff_0000].map(f32::from_bits)
}

pub fn f16_terms(word: u32) -> [f32; 2] {
    bytemuck::cast::<u32, [half::f16; 2]>(word).map(f32::from)
}

pub fn tf32_terms(word: u32) -> [f32; 1] {
    [f32::from_bits(word & !0x1fff)]
}

pub fn e4m3_terms(word: u32) -> [f32; 4] {
    word.to_le_bytes().map(e4m3::decode)
}

/// `terms` gives the values in one register.
pub fn mma<const EACH: usize>(
    sums: [f32; 4],
    a: [u32; 4],
    b: [u32; 2],
    terms: impl Fn(u32) -> [f32; EACH],
) -> [f32; 4] {
    // A row's registers, in the order of K.
    let row = |all: &Operands, index: usize, registers: [usize; 2]| {
        registers.map(|j| [0, 1, 2, 3].map(|i| terms(all[4 * index + i][j])))
    };
    let (rows, columns) = exchange("mma", [a[0], a[1], a[2], a[3], b[0], b[1]], |all, lane| {
        (
            [0, 1].map(|i| row(all, lane / 4, [i, i + 2])),
            [0, 1].map(|i| row(all, 2 * (lane % 4) + i, [4, 5])),
        )
    });
    array::from_fn(|i| {
        let [row, column] =
            [&rows[i / 2], &columns[i % 2]].map(|own| own.as_flattened().as_flattened());
        sums[i] + row.iter().zip(column).map(|(a, b)| a * b).sum::<f32>()
    })
}
