//! One lane's channels: their weights, their latest inputs, and their accesses to memory.

use super::Params;
use crate::abi::DType;
use crate::isa::{math, memory};
use crate::tile::global::{pack_eight, unpack_eight};
use crate::tile::{scalar, unrolled};

/// Up to eight 16-bit values.
pub type Raw = [u32; 4];

/// The latest inputs, newest last.
pub struct Window<const TAPS: usize>([Raw; TAPS]);

impl<const TAPS: usize> Window<TAPS> {
    pub const ZEROS: Self = Self([[0; 4]; TAPS]);

    #[inline(always)]
    pub fn push(&mut self, input: Raw) {
        for tap in 1..TAPS {
            self.0[tap - 1] = self.0[tap];
        }
        self.0[TAPS - 1] = input;
    }
}

/// A lane past the last channel reads zeros and writes nothing. The `unsafe` methods need the
/// parameter that this was loaded from, and their token, slot and columns in range.
pub struct Filter<const LANE: usize, const TAPS: usize> {
    /// A narrower filter has its taps at the end.
    weights: [[f32; LANE]; TAPS],
    bias: [f32; LANE],
    channel: u32,
    exists: bool,
    dtype: DType,
}

/// Reads a lane's values, or gives zeros.
///
/// # Safety
/// If they are `wanted`, they must be readable and aligned.
#[inline(always)]
pub unsafe fn load_if<const LANE: usize>(wanted: bool, address: u64) -> Raw {
    // SAFETY: the caller's promise.
    unsafe {
        match LANE {
            1 => [memory::load_narrow(address, if wanted { 2 } else { 0 }), 0, 0, 0],
            _ => memory::load_if(wanted, address),
        }
    }
}

/// # Safety
/// If they are `wanted`, the lane's values must be writable and aligned.
#[inline(always)]
pub unsafe fn store_if<const LANE: usize>(wanted: bool, address: u64, values: Raw) {
    // SAFETY: the caller's promise.
    unsafe {
        match (wanted, LANE) {
            (false, _) => {}
            (true, 1) => memory::store(address, values[0] as u16),
            (true, _) => memory::store(address, values),
        }
    }
}

#[allow(clippy::missing_safety_doc, reason = "the type's comment covers all its methods")]
impl<const LANE: usize, const TAPS: usize> Filter<LANE, TAPS> {
    #[inline(always)]
    pub unsafe fn load(params: &Params, channel: u32, dtype: DType) -> Self {
        let (weight, bias, exists) =
            (&params.weight, &params.bias, channel < params.states.channels);
        let mut filter =
            Self { weights: [[0.0; LANE]; TAPS], bias: [0.0; LANE], channel, exists, dtype };
        // Models' weights are dense, of four taps and of the inputs' type, so a load has two channels.
        let is_packed = LANE == 8
            && weight.dtype == dtype
            && params.states.width == 4
            && weight.stride_bytes[0] == 8
            && weight.stride_bytes[1] == 2
            && (!bias.is_present() || bias.dtype == dtype && bias.stride_bytes[0] == 2)
            && (weight.address | bias.address).is_multiple_of(16);
        // SAFETY: only channels and taps that exist are read.
        unsafe {
            if is_packed {
                let mut pairs = [Raw::default(); 4];
                for i in 0..4 {
                    pairs[i] = memory::load_if(exists, weight.at([channel, 0]) + 16 * i as u64);
                }
                let biases = unpack_eight(
                    dtype,
                    memory::load_if(exists && bias.is_present(), bias.at([channel])),
                );
                unrolled::<LANE>(|i| {
                    filter.bias[i] = biases[i];
                    for tap in 0..4 {
                        filter.weights[tap][i] =
                            unpack_eight(dtype, pairs[i / 2])[4 * (i % 2) + tap];
                    }
                });
            } else {
                unrolled::<LANE>(|i| {
                    filter.bias[i] = bias.fetch_if(exists, [channel + i as u32]).get();
                    for tap in 0..TAPS {
                        let own = (tap as u32 + params.states.width).wrapping_sub(TAPS as u32);
                        filter.weights[tap][i] = weight
                            .fetch_if(exists && own < TAPS as u32, [channel + i as u32, own])
                            .get();
                    }
                });
            }
        }
        filter
    }

    /// The output for the newest input.
    #[inline(always)]
    pub fn apply(&self, params: &Params, window: &Window<TAPS>) -> Raw {
        let mut sums = [0.0; 8];
        sums[..LANE].copy_from_slice(&self.bias);
        unrolled::<TAPS>(|tap| {
            // Skipped, not multiplied by 0: the input may be another sequence's NaN.
            if tap + 2 >= TAPS || tap as u32 + params.states.width >= TAPS as u32 {
                let inputs = unpack_eight(self.dtype, window.0[tap]);
                for i in 0..LANE {
                    sums[i] = math::fma(self.weights[tap][i], inputs[i], sums[i]);
                }
            }
        });
        if params.silu {
            for i in 0..LANE {
                sums[i] = scalar::silu(sums[i]);
            }
        }
        pack_eight(self.dtype, sums)
    }

    #[inline(always)]
    pub unsafe fn read(&self, params: &Params, token: u32, wanted: bool) -> Raw {
        // SAFETY: the caller's promise.
        unsafe { load_if::<LANE>(wanted && self.exists, params.x.at([token, self.channel])) }
    }

    #[inline(always)]
    pub unsafe fn write(&self, params: &Params, token: u32, values: Raw) {
        // SAFETY: the caller's promise.
        unsafe { store_if::<LANE>(self.exists, params.out.at([token, self.channel]), values) };
    }

    /// The state's column that a window has at `tap`, if its history reaches that far.
    #[inline(always)]
    fn column(params: &Params, tap: usize) -> Option<u32> {
        (tap as u32 + params.states.width - 1).checked_sub(TAPS as u32)
    }

    /// The history that starts at `first_column` of a slot.
    #[inline(always)]
    pub unsafe fn load_history(
        &self,
        params: &Params,
        slot: u32,
        first_column: u32,
    ) -> Window<TAPS> {
        let mut window = Window::ZEROS;
        for tap in 1..TAPS {
            let column = Self::column(params, tap);
            let address = params.states.at(
                &params.pool.pages,
                slot,
                first_column + column.unwrap_or(0),
                self.channel,
            );
            // SAFETY: the caller's promise.
            window.0[tap] = unsafe { load_if::<LANE>(self.exists && column.is_some(), address) };
        }
        window
    }

    #[inline(always)]
    pub unsafe fn store_history(&self, params: &Params, slot: u32, window: &Window<TAPS>) {
        for tap in 1..TAPS {
            if let Some(column) = Self::column(params, tap) {
                // SAFETY: the caller's promise.
                unsafe { self.store_column(params, slot, column, window.0[tap]) };
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store_column(&self, params: &Params, slot: u32, column: u32, values: Raw) {
        let address = params.states.at(&params.pool.pages, slot, column, self.channel);
        // SAFETY: the caller's promise.
        unsafe { store_if::<LANE>(self.exists, address, values) };
    }
}
