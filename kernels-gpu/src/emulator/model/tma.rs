//! Asynchronous copies, and the tensor maps that most of them use.

use core::{mem, ptr};
use std::collections::VecDeque;
use std::string::String;
use std::vec::Vec;

use super::{global, shared};
use crate::emulator::machine::{self, Block, Machine, require};
use crate::isa::tensor_map::{Swizzle, TensorMap, TensorMapSpec};

type Piece = [u8; 16];

/// A box, or some words, on the way to shared memory.
pub struct Load {
    barrier: u32,
    pieces: Vec<(u32, Piece)>,
    words: Vec<(u32, u32)>,
}

/// One thread's stores: for each piece, where it is in shared memory and where it goes.
#[derive(Default)]
pub struct Stores {
    open: Vec<Span>,
    committed: VecDeque<Vec<Span>>,
}

impl Stores {
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.committed.is_empty()
    }
}

/// One piece of a box.
struct Span {
    shared: u32,
    global: *mut u8,
    /// How much of it is inside the tensor.
    bytes: usize,
}

/// Checks a spec against the driver's rules and packs it.
pub fn encode_tensor_map(spec: &TensorMapSpec) -> Result<TensorMap, String> {
    let rank = spec.rank as usize;
    let row_bytes = spec.box_shape[0] * spec.element_bytes;
    let is_aligned = |value: u64| value.is_multiple_of(TensorMapSpec::ALIGN_BYTES);
    let is_stride = |&bytes: &u64| is_aligned(bytes) && bytes < TensorMapSpec::STRIDE_LIMIT_BYTES;
    let is_valid = is_aligned(spec.address)
        && spec.stride_bytes[..rank - 1].iter().all(is_stride)
        && spec.shape[..rank].iter().all(|extent| (1..=1 << 32).contains(extent))
        && spec.box_shape[..rank].iter().all(|extent| (1..=256).contains(extent))
        && is_aligned(row_bytes.into())
        && (spec.swizzle == Swizzle::None || row_bytes == 128);
    if !is_valid {
        return Err(std::format!("the driver would refuse {spec:?}"));
    }
    const { assert!(size_of::<TensorMapSpec>() < size_of::<TensorMap>()) };
    let mut map = TensorMap::ABSENT;
    map.0[15] = ENCODED;
    // SAFETY: the spec fits before the last word, and has no padding.
    unsafe { ptr::from_mut(&mut map).cast::<TensorMapSpec>().write(*spec) };
    Ok(map)
}

const ENCODED: u64 = u64::from_le_bytes(*b"encoded!");

fn spans(machine: &Machine, map: &TensorMap, at: &[u32], shared: u32) -> Vec<Span> {
    require!(map.0[15] == ENCODED, "the tensor map was never encoded");
    // SAFETY: the mark says that `encode_tensor_map` wrote a spec here.
    let spec = unsafe { ptr::from_ref(map).cast::<TensorMapSpec>().read() };
    require!(at.len() == spec.rank as usize, "{} coordinates for rank {}", at.len(), spec.rank);
    let swizzled = spec.swizzle == Swizzle::Bytes128;
    let align = if swizzled { 1024 } else { 128 };
    require!(shared.is_multiple_of(align), "a box at {shared:#x} is not aligned to {align}");

    let element_bytes = u64::from(spec.element_bytes);
    let row_pieces = spec.box_shape[0] * spec.element_bytes / 16;
    let rows: u32 = spec.box_shape[1..at.len()].iter().product();
    let span = |piece: u32| {
        let column_bytes = u64::from(at[0]) * element_bytes + u64::from(piece % row_pieces) * 16;
        let mut bytes = (spec.shape[0] * element_bytes).saturating_sub(column_bytes).min(16);
        let mut address = spec.address.wrapping_add(column_bytes);
        let mut row = piece / row_pieces;
        for axis in 1..at.len() {
            let index = u64::from(at[axis]) + u64::from(row % spec.box_shape[axis]);
            row /= spec.box_shape[axis];
            address = address.wrapping_add(index * spec.stride_bytes[axis - 1]);
            bytes = if index < spec.shape[axis] { bytes } else { 0 };
        }
        let linear = shared + 16 * piece;
        Span {
            shared: if swizzled { shared::swizzle(linear) } else { linear },
            global: match bytes {
                0 => ptr::dangling_mut(),
                _ => global::checked(machine, address, bytes, 16),
            },
            bytes: bytes as usize,
        }
    };
    let spans: Vec<_> = (0..rows * row_pieces).map(span).collect();
    if spans.iter().all(|span| span.bytes == 0) {
        // For a box with nothing inside the shape, Hopper touches the map's own address.
        global::checked(machine, spec.address, 1, 16);
    }
    spans
}

pub fn load(to: u32, map: &TensorMap, at: &[u32], barrier: u32, ranks: u16) {
    machine::with(|machine| {
        let read = |span: Span| {
            let mut piece = [0; 16];
            // SAFETY: `spans` checked the source.
            unsafe { span.global.copy_to(piece.as_mut_ptr(), span.bytes) };
            (span.shared, piece)
        };
        let pieces: Vec<_> = spans(machine, map, at, to).into_iter().map(read).collect();
        for rank in (0..16).filter(|rank| ranks >> rank & 1 != 0) {
            let block = machine.peer(rank);
            for &(address, _) in &pieces {
                block.shared.write(address, [shared::POISON; 16]);
            }
            block.loads.push(Load { barrier, pieces: pieces.clone(), words: Vec::new() });
        }
    });
}

pub fn copy_word(to: u32, word: u32) {
    machine::with(|machine| {
        machine.peer(machine.rank()).shared.write(to, [shared::POISON; 4]);
        machine.thread().words.push((to, word));
    });
}

pub fn commit_words() {
    machine::with(|machine| {
        let thread = machine.thread();
        thread.groups_of_words.push_back(mem::take(&mut thread.words));
    });
}

pub fn wait_for_words(pending: usize) {
    machine::with(|machine| {
        while machine.thread().groups_of_words.len() > pending {
            for (to, word) in machine.thread().groups_of_words.pop_front().unwrap_or_default() {
                machine.peer(machine.rank()).shared.write(to, word);
            }
        }
    });
}

/// Makes this thread's words a load that counts on `barrier`, and gives their size.
pub fn count_words_on(barrier: u32) -> u32 {
    machine::with(|machine| {
        let words = mem::take(&mut machine.thread().words);
        let bytes = 4 * words.len() as u32;
        if bytes > 0 {
            machine.peer(machine.rank()).loads.push(Load { barrier, pieces: Vec::new(), words });
        }
        bytes
    })
}

/// Completes the loads that count on `barrier`, and gives their size.
pub fn land_loads(block: &mut Block, barrier: u32) -> usize {
    let mut bytes = 0;
    for load in block.loads.extract_if(.., |load| load.barrier == barrier) {
        bytes += load.pieces.len() * size_of::<Piece>() + load.words.len() * 4;
        for (address, word) in load.words {
            block.shared.write(address, word);
        }
        for (address, piece) in load.pieces {
            block.shared.write(address, piece);
        }
    }
    bytes
}

pub fn prefetch(map: &TensorMap, at: &[u32]) {
    global::hint(|machine| spans(machine, map, at, 0));
}

pub fn prefetch_range(address: u64, bytes: u32) {
    require!(bytes.is_multiple_of(16), "a prefetch of {bytes} bytes");
    global::hint(|machine| global::checked(machine, address, bytes.into(), 16));
}

pub fn store(map: &TensorMap, at: &[u32], from: u32) {
    machine::with(|machine| {
        let spans = spans(machine, map, at, from);
        // The fences are due now, though the data is read only when the store is waited for.
        for span in &spans {
            shared::read_async(machine, span.shared);
        }
        machine.thread().stores.open.extend(spans);
    });
}

pub fn commit_stores() {
    machine::with(|machine| {
        let stores = &mut machine.thread().stores;
        stores.committed.push_back(mem::take(&mut stores.open));
    });
}

pub fn wait_stores(pending: usize) {
    machine::with(|machine| {
        while machine.thread().stores.committed.len() > pending {
            for span in machine.thread().stores.committed.pop_front().unwrap_or_default() {
                let piece = shared::read_async(machine, span.shared);
                // SAFETY: `spans` checked the destination.
                unsafe { span.global.copy_from(piece.as_ptr(), span.bytes) };
            }
        }
    });
}
