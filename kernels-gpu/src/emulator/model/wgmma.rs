//! Asynchronous matrix products.
//!
//! Starting a product takes the accumulator's values away and leaves a *ticket*, a signalling NaN,
//! in each register. The product is computed when it is waited for, and `settle` trades the tickets
//! for the result. So a kernel that touches an accumulator too early gets NaN or an error. Sums of e4m3 are in
//! f32, which is more exact than the hardware.

use std::collections::{BTreeMap, VecDeque};
use std::vec;
use std::vec::Vec;

use super::{shared, warp};
use crate::emulator::machine::{self, Machine, require};
use crate::isa::e4m3;
use crate::isa::element::Kind;

const TICKET_MARK: u32 = 0x7f90_0000;
const TICKET_NUMBER: u32 = 0x000f_ffff;

#[derive(Clone, Copy)]
pub enum A {
    Shared(u64),
    Registers([u32; 4]),
}

#[derive(Clone, Copy)]
struct Product {
    ticket: u32,
    group: usize,
    a: A,
    b: u64,
    kind: Kind,
    transposes_b: bool,
    add: bool,
}

/// One thread's products.
#[derive(Default)]
pub struct Queue {
    products: VecDeque<Product>,
    accumulators: BTreeMap<u32, Vec<f32>>,
    tickets: u32,
    groups: usize,
    fenced: bool,
}

impl Queue {
    pub fn is_idle(&self) -> bool {
        self.products.is_empty()
    }

    fn ticket_in(&self, d: &[f32]) -> Option<u32> {
        let ticket = d[0].to_bits();
        let is_ticket =
            ticket & !TICKET_NUMBER == TICKET_MARK && self.accumulators.contains_key(&ticket);
        require!(
            !is_ticket || d.iter().all(|value| value.to_bits() == ticket),
            "an accumulator was written while its wgmma was in flight"
        );
        is_ticket.then_some(ticket)
    }
}

fn with_queue(step: impl FnOnce(&mut Queue)) {
    machine::with(|machine| step(&mut machine.thread().products));
}

pub fn fence() {
    with_queue(|queue| queue.fenced = true);
}

pub fn commit() {
    with_queue(|queue| {
        queue.groups += 1;
        queue.fenced = false;
    });
}

pub fn issue(d: &mut [f32], a: A, (b, transposes_b): (u64, bool), kind: Kind, add: bool) {
    with_queue(|queue| {
        let ticket = queue.ticket_in(d).unwrap_or_else(|| {
            require!(queue.fenced, "a wgmma starts with no wgmma.fence before it");
            queue.tickets += 1;
            let ticket = TICKET_MARK | queue.tickets & TICKET_NUMBER;
            queue.accumulators.insert(ticket, d.to_vec());
            d.fill(f32::from_bits(ticket));
            ticket
        });
        queue.products.push_back(Product {
            ticket,
            group: queue.groups,
            a,
            b,
            kind,
            transposes_b,
            add,
        });
    });
}

pub fn wait(pending: usize) {
    warp::meet("wgmma.wait_group", [], |machine| {
        let is_due = |queue: &Queue| {
            queue.products.front().is_some_and(|product| product.group + pending < queue.groups)
        };
        while is_due(&machine.thread().products) {
            run_next(machine);
        }
    });
}

pub fn settle(d: &mut [f32]) {
    with_queue(|queue| {
        if let Some(ticket) = queue.ticket_in(d) {
            let is_done = queue.products.iter().all(|product| product.ticket != ticket);
            require!(is_done, "an accumulator is used before its wgmma was waited for");
            d.copy_from_slice(&queue.accumulators.remove(&ticket).unwrap_or_default());
        }
    });
}

fn widen(kind: Kind, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(if kind == Kind::E4m3 { 1 } else { 2 }).map(move |element| match *element {
        [low, high] if kind == Kind::F16 => half::f16::from_le_bytes([low, high]).into(),
        [low, high] => f32::from_le_bytes([0, 0, low, high]),
        _ => e4m3::decode(element[0]),
    })
}

/// The piece at `offset` bytes into row `row` of panel `panel` of an operand.
fn piece(machine: &Machine, descriptor: u64, panel: usize, row: usize, offset: usize) -> [u8; 16] {
    require!(descriptor >> 62 == 1, "only the 128-byte swizzle is modelled");
    let field = |shift: u32| (descriptor >> shift & 0x3fff) as usize * 16;
    let address = field(0) + panel * field(16) + row / 8 * field(32) + row % 8 * 128 + offset;
    shared::read_async(machine, shared::swizzle(address as u32))
}

/// Computes the running warp's 16 rows of its oldest product.
fn run_next(machine: &mut Machine) {
    let first = machine.current / 32 * 32;
    let next = |lane: usize| machine.threads[first + lane].products.products.pop_front();
    let products: Vec<Product> = (0..32).filter_map(next).collect();
    let Product { ticket, b, kind, transposes_b, add, .. } = products[0];
    let agrees = |other: &&Product| (other.ticket, other.b, other.add) == (ticket, b, add);
    require!(products.iter().filter(agrees).count() == 32, "the lanes' wgmma operands differ");
    let columns = 2 * machine.thread().products.accumulators[&ticket].len();
    let depth = if kind == Kind::E4m3 { 32 } else { 16 };

    let mut a = vec![0.0; 16 * depth];
    for (lane, product) in products.iter().enumerate() {
        let mut put = |row: usize, k: usize, bytes: &[u8]| {
            a[row * depth + k..]
                .iter_mut()
                .zip(widen(kind, bytes))
                .for_each(|(to, from)| *to = from);
        };
        match product.a {
            A::Shared(descriptor) => {
                let (row, half) = (lane / 2, lane % 2);
                let tile_row = first % machine.block_threads / 32 % 4 * 16 + row;
                put(row, half * depth / 2, &piece(machine, descriptor, 0, tile_row, 16 * half));
            }
            A::Registers(registers) => {
                for (j, register) in registers.iter().enumerate() {
                    let k = j / 2 * depth / 2 + lane % 4 * depth / 8;
                    put(lane / 4 + 8 * (j % 2), k, &register.to_le_bytes());
                }
            }
        }
    }

    let mut b_by_k = vec![0.0; depth * columns];
    for index in 0..2 * columns {
        let (first, stride, piece) = if transposes_b {
            let (k, n) = (index % 16, index / 16 * 8);
            (k * columns + n, 1, piece(machine, b, n / 64, k, n % 64 * 2))
        } else {
            let (n, half) = (index / 2, index % 2);
            (half * depth / 2 * columns + n, columns, piece(machine, b, 0, n, 16 * half))
        };
        for (i, value) in widen(kind, &piece).enumerate() {
            b_by_k[first + i * stride] = value;
        }
    }

    let mut sums = vec![0.0f32; 16 * columns];
    for (sums, a) in sums.chunks_exact_mut(columns).zip(a.chunks_exact(depth)) {
        for (a, b) in a.iter().zip(b_by_k.chunks_exact(columns)) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    for (lane, thread) in machine.threads[first..first + 32].iter_mut().enumerate() {
        let d = thread.products.accumulators.get_mut(&ticket).expect("issued with this ticket");
        for (i, value) in d.iter_mut().enumerate() {
            let (row, column) = (lane / 4 + 8 * (i / 2 % 2), i / 4 * 8 + lane % 4 * 2 + i % 2);
            *value = sums[row * columns + column] + if add { *value } else { 0.0 };
        }
    }
}
