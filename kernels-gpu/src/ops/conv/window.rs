//! One lane's channels: their weights, their latest inputs, and their accesses to memory.

use super::Params;
use crate::abi::DType;
use crate::isa::{math, memory};
use crate::tile::global::{load_eight_if, pack_eight, store_eight, unpack_eight};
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
/// parameter that this was made from, and their token, slot and columns in range.
pub struct Filter<const LANE: usize, const TAPS: usize> {
    /// A narrower filter has its taps at the end.
    weights: [[f32; LANE]; TAPS],
    bias: [f32; LANE],
    channel: u32,
    exists: bool,
    dtype: DType,
    /// What the rows of `x` and `out` are aligned to.
    align: u32,
}

/// Reads a lane's values, or gives zeros.
///
/// # Safety
/// If they are `wanted`, they must be readable and aligned to `align`.
#[inline(always)]
pub unsafe fn load_if<const LANE: usize>(wanted: bool, address: u64, align: u32) -> Raw {
    // SAFETY: values that are wanted are readable and aligned.
    unsafe {
        match LANE {
            1 => [memory::load_narrow(address, if wanted { 2 } else { 0 }), 0, 0, 0],
            _ => load_eight_if(wanted, address, align),
        }
    }
}

/// # Safety
/// If they are `wanted`, the lane's values must be writable and aligned to `align`.
#[inline(always)]
pub unsafe fn store_if<const LANE: usize>(wanted: bool, address: u64, align: u32, values: Raw) {
    // SAFETY: values that are wanted are writable and aligned.
    unsafe {
        match (wanted, LANE) {
            (false, _) => {}
            (true, 1) => memory::store(address, values[0] as u16),
            (true, _) => store_eight(address, align, values),
        }
    }
}

#[allow(clippy::missing_safety_doc, reason = "the type's comment covers all its methods")]
impl<const LANE: usize, const TAPS: usize> Filter<LANE, TAPS> {
    #[inline(always)]
    pub fn new(params: &Params, channel: u32, dtype: DType, align: u32) -> Self {
        let exists = channel < params.states.channels;
        Self { weights: [[0.0; LANE]; TAPS], bias: [0.0; LANE], channel, exists, dtype, align }
    }

    /// This waits for its loads, so start any others first.
    #[inline(always)]
    pub fn load_weights(&mut self, params: &Params) {
        if LANE == 8 && params.has_packed_weights() {
            return self.load_packed_weights(params);
        }
        unrolled::<LANE>(|i| {
            let channel = self.channel + i as u32;
            // SAFETY: only a channel that exists is read.
            self.bias[i] = unsafe { params.bias.fetch_if(self.exists, [channel]) }.get();
            for tap in 0..TAPS {
                let own = (tap as u32 + params.states.width).wrapping_sub(TAPS as u32);
                let exists = self.exists && own < TAPS as u32;
                // SAFETY: so is only a tap that exists.
                self.weights[tap][i] =
                    unsafe { params.weight.fetch_if(exists, [channel, own]) }.get();
            }
        });
    }

    /// As [`Self::load_weights`], for eight channels of packed ones: a load has two channels.
    #[inline(always)]
    pub fn load_packed_weights(&mut self, params: &Params) {
        let (Params { weight, bias, .. }, mut pairs) = (params, [Raw::default(); 4]);
        // SAFETY: only channels that exist are read.
        let biases = unsafe {
            for i in 0..4 {
                pairs[i] =
                    memory::load_if(self.exists, weight.at([self.channel, 0]) + 16 * i as u64);
            }
            memory::load_if(self.exists && bias.is_present(), bias.at([self.channel]))
        };
        unrolled::<LANE>(|i| {
            self.bias[i] = unpack_eight(self.dtype, biases)[i];
            for tap in 0..4 {
                self.weights[tap][i] = unpack_eight(self.dtype, pairs[i / 2])[4 * (i % 2) + tap];
            }
        });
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
        // SAFETY: a token that is wanted exists, and so must the channel.
        unsafe {
            load_if::<LANE>(wanted && self.exists, params.x.at([token, self.channel]), self.align)
        }
    }

    #[inline(always)]
    pub unsafe fn write(&self, params: &Params, token: u32, values: Raw) {
        // SAFETY: the token exists, and so must the channel.
        unsafe {
            store_if::<LANE>(self.exists, params.out.at([token, self.channel]), self.align, values)
        };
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
            let address = params.states.at::<LANE>(
                &params.pool.pages,
                slot,
                first_column + column.unwrap_or(0),
                self.channel,
            );
            // SAFETY: the slot has the history's columns from the first, and the channel must
            // exist.
            window.0[tap] =
                unsafe { load_if::<LANE>(self.exists && column.is_some(), address, 16) };
        }
        window
    }

    /// Stores the history from the first column, without its `dropped` oldest inputs.
    #[inline(always)]
    pub unsafe fn store_history(
        &self,
        params: &Params,
        slot: u32,
        window: &Window<TAPS>,
        dropped: u32,
    ) {
        for tap in 1..TAPS {
            if let Some(column) =
                Self::column(params, tap).and_then(|column| column.checked_sub(dropped))
            {
                // SAFETY: the slot is in range, and the column in its history.
                unsafe { self.store_column(params, slot, column, window.0[tap]) };
            }
        }
    }

    /// Whether it starts before the last channel.
    #[inline(always)]
    pub fn has_channels(&self) -> bool {
        self.exists
    }

    /// Whether it has the first channel, and so keeps the slot's header.
    #[inline(always)]
    pub fn is_first(&self) -> bool {
        self.channel == 0
    }

    #[inline(always)]
    pub unsafe fn store_column(&self, params: &Params, slot: u32, column: u32, values: Raw) {
        let address = params.states.at::<LANE>(&params.pool.pages, slot, column, self.channel);
        // SAFETY: the slot and the column are in range, and the channel must exist.
        unsafe { store_if::<LANE>(self.exists, address, 16, values) };
    }
}
