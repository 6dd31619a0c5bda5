//! How TMA reaches the activations or the weights.
//!
//! It takes three times as long to fill a row past the edge with zeros as to load one, on an H200. So the last
//! box ends at the edge. The rest of its tile keeps what it held, which reaches only outputs that are not stored.

use crate::isa::tensor_map::TensorMap;
use crate::isa::tma;

/// The maps of one operand, by [`map_spec`](super::map_spec). Boxes start at multiples of their rows.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// Absent if the operand has too few rows for one.
    pub whole_box: TensorMap,
    /// With the rows that whole boxes leave, and absent if there are none.
    pub last_box: TensorMap,
}

impl Operand {
    /// For a kernel that makes its own.
    pub const ABSENT: Self = Self { whole_box: TensorMap::ABSENT, last_box: TensorMap::ABSENT };

    /// The map for a box that starts `left` rows before the edge, of which there must be some.
    #[inline(always)]
    pub(super) fn map(&self, left: u32, box_rows: u32) -> &TensorMap {
        if left >= box_rows { &self.whole_box } else { &self.last_box }
    }

    /// Starts fetching the maps that an operand of `rows` has.
    #[inline(always)]
    pub(super) fn prefetch_maps(&self, rows: u32, box_rows: u32) {
        tma::prefetch_map(self.map(rows, box_rows));
        if rows > box_rows && !rows.is_multiple_of(box_rows) {
            tma::prefetch_map(&self.last_box);
        }
    }
}
