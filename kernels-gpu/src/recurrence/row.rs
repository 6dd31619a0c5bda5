//! One stored row of a state, an element at a time, for the general kernels.

use super::codes::{self, RowScale};
use super::dither::Dither;
use super::overflow::Peak;
use crate::abi::Pool;
use crate::isa::thread::{self, WARP};
use crate::isa::{math, memory};
use crate::tile::reduce;

/// A row that exists. Its scale is read when this is made, so the row can be replaced in place.
#[derive(Clone, Copy)]
pub struct StoredRow<'a> {
    pool: &'a Pool,
    slot: u32,
    row: u32,
    dstate: u32,
    scale: f32,
}

impl<'a> StoredRow<'a> {
    /// `row` counts through all heads.
    ///
    /// # Safety
    /// The pool must be live, with the slot and row in range, and rows of `dstate`.
    #[inline(always)]
    pub unsafe fn new(pool: &'a Pool, slot: u32, row: u32, dstate: u32) -> Self {
        let bytes = if codes::is_scaled(pool.states.dtype) { 4 } else { 0 };
        // SAFETY: the slot and the row are in range, and only an 8-bit state's scale is read.
        let scale =
            f32::from_bits(unsafe { memory::load_narrow(pool.pages.scale(slot, row), bytes) });
        Self { pool, slot, row, dstate, scale }
    }

    #[inline(always)]
    fn index(self, column: u32) -> [u32; 2] {
        [self.slot, self.row * self.dstate + column.min(self.dstate - 1)]
    }

    /// One value.
    #[inline(always)]
    pub fn get(self, column: u32) -> f32 {
        let states = &self.pool.states;
        // SAFETY: see `new`; the column is clamped.
        unsafe {
            match codes::is_scaled(states.dtype) {
                true => {
                    codes::decode(
                        states.dtype,
                        memory::load_narrow(states.at(self.index(column)), 1) as u8,
                    ) * self.scale
                }
                false => states.float(self.index(column)),
            }
        }
    }

    /// Replaces the row. A whole warp calls this, and each lane asks for every 32nd `value`, twice
    /// if the row has a scale.
    #[inline(always)]
    pub fn set(self, dither: Dither, peak: &mut Peak, value: impl Fn(u32) -> f32) {
        let (states, dtype) = (&self.pool.states, self.pool.states.dtype);
        let own = (thread::lane()..self.dstate).step_by(WARP as usize);
        if !codes::is_scaled(dtype) {
            for column in own {
                let index = self.index(column);
                let value = dither.apply(dtype, index[1], value(column));
                peak.note(dtype, [value]);
                // SAFETY: `new` was given a row that exists, and the column is in it.
                unsafe { states.set_float(index, value) };
            }
            return;
        }
        let amax = own.clone().fold(0.0, |amax, column| math::max_nan(amax, value(column).abs()));
        let scale = RowScale::new(dtype, reduce::warp_amax(amax));
        for column in own {
            let index = self.index(column);
            let scaled = dither.apply(dtype, index[1], value(column) * scale.factor);
            // SAFETY: the column is in the row.
            unsafe { memory::store_byte(states.at(index), codes::encode(dtype, scaled)) };
        }
        if thread::lane() == 0 {
            // SAFETY: an 8-bit row has a scale.
            unsafe { memory::store(self.pool.pages.scale(self.slot, self.row), scale.stored) };
        }
    }

    /// Copies this row's bits, and its scale, to the same row of another slot. A whole warp calls this.
    ///
    /// # Safety
    /// The slot must be in range.
    #[inline(always)]
    pub unsafe fn copy_to(self, slot: u32) {
        let (states, size) = (&self.pool.states, self.pool.states.dtype.size_bytes() as u32);
        let [from, to] = [self.slot, slot].map(|slot| states.at([slot, self.row * self.dstate]));
        let bytes = u64::from(self.dstate) * u64::from(size);
        let unit = if (from | to | bytes).is_multiple_of(16) { 16 } else { 1 };
        for offset in
            (unit * u64::from(thread::lane())..bytes).step_by(unit as usize * WARP as usize)
        {
            // SAFETY: both slots have this row, and a unit is aligned if it is 16.
            unsafe {
                match unit {
                    1 => {
                        memory::store_byte(to + offset, memory::load_narrow(from + offset, 1) as u8)
                    }
                    _ => memory::store::<[u32; 4]>(to + offset, memory::load(from + offset)),
                }
            }
        }
        if thread::lane() == 0 && codes::is_scaled(states.dtype) {
            // SAFETY: both slots have its scale.
            unsafe { memory::store(self.pool.pages.scale(slot, self.row), self.scale) };
        }
    }
}
