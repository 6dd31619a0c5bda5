//! How activations are quantised: the settings that the GPU op and the CPU version share.

pub mod cpu;
pub mod op;
pub mod weights;

use ferromamba_kernels::ops::rowwise::MAX_PARTIAL_MAXIMA;

use super::QuantizedTensor;
use crate::runtime::error::require;
use crate::runtime::plan::MAX_COUNT;
use crate::runtime::tensor::Layout;
use crate::{DType, Result, Stream, Tensor};

/// What shares a scale. With `amax` the largest magnitude among those values, a dynamic scale is
/// `max(amax / 448, 1 / (448 * 512))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// One scale, which the caller gives. Its shape is `[1]`, and codes are `x * (1 / scale)`.
    Static,
    /// One dynamic scale. Its shape is `[1]`, and codes are `x * (1 / scale)`.
    PerTensor,
    /// A dynamic scale for each row. Their shape is `[rows, 1]`, and codes are `x * (1 / scale)`.
    PerToken,
    /// A dynamic scale for each group of this many columns, of which the last may be short. Their
    /// shape is `[rows, groups]`, and codes are `x / scale`.
    PerGroup(usize),
}

/// Where the scale of row `m` and group `g` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// At `m * groups + g`.
    RowMajor,
    /// At `g * rows + m`.
    ColumnMajor,
    /// As column-major, with the rows rounded up to a multiple of 4, as DeepGEMM wants.
    TmaAligned,
}

/// A way to quantise activations, bit for bit as vLLM's native `QuantFP8` does in IEEE f32, but
/// that UE8M0 takes an exact logarithm.
///
/// [`Quantize`](super::Quantize) applies it on a device, and [`CpuQuantize`](super::CpuQuantize)
/// on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct QuantFp8 {
    /// What shares a scale.
    pub scaling: Scaling,
    /// Whether group scales are rounded up to powers of two.
    pub ue8m0: bool,
    /// How [`Self::allocate`] and the CPU version lay out group scales.
    pub scale_layout: ScaleLayout,
    /// The fewest rows that the codes have.
    pub token_padding: usize,
}

impl QuantFp8 {
    /// Row-major scales, with no rounding and no padding.
    pub fn new(scaling: Scaling) -> Self {
        Self { scaling, ue8m0: false, scale_layout: ScaleLayout::RowMajor, token_padding: 0 }
    }

    /// Rounds group scales up to powers of two. They are still stored as f32.
    pub fn ue8m0(self, ue8m0: bool) -> Self {
        Self { ue8m0, ..self }
    }

    /// Chooses the layout of group scales.
    pub fn scale_layout(self, scale_layout: ScaleLayout) -> Self {
        Self { scale_layout, ..self }
    }

    /// Pads the codes with rows of zeros, to at least `rows`. Scales are not padded, and per-group
    /// scaling ignores this.
    pub fn token_padding(self, rows: usize) -> Self {
        Self { token_padding: rows, ..self }
    }

    /// Allocates the output for an input of `[rows, columns]`.
    pub fn allocate(self, stream: &Stream, [rows, columns]: [usize; 2]) -> Result<QuantizedTensor> {
        let (layout, len) = self.scales(rows, columns)?;
        Ok(QuantizedTensor {
            codes: Tensor::zeros(stream, DType::F8E4M3, &[self.padded_rows(rows), columns])?,
            scales: Tensor::zeros_strided(stream, layout, len)?,
        })
    }

    /// The workspace that the op uses: less than 1 KiB for per-tensor scaling, and otherwise none.
    pub fn workspace_bytes(self) -> usize {
        if self.scaling == Scaling::PerTensor {
            MAX_PARTIAL_MAXIMA as usize * size_of::<f32>()
        } else {
            0
        }
    }

    pub(super) fn check(self) -> Result<()> {
        let Self { scaling, ue8m0, scale_layout, token_padding } = self;
        require!(
            token_padding <= MAX_COUNT,
            "token_padding",
            token_padding,
            "be at most {MAX_COUNT}"
        );
        if let Scaling::PerGroup(size) = scaling {
            require!(size > 0, "scaling", scaling, "have groups of at least one element");
        } else {
            require!(!ue8m0, "ue8m0", scaling, "go with per-group scaling");
            require!(
                scale_layout == ScaleLayout::RowMajor,
                "scale_layout",
                scale_layout,
                "be row-major with {scaling:?}"
            );
        }
        Ok(())
    }

    /// Checks that a call has a scale and a bound only where they belong.
    fn check_call(self, has_scale: bool, has_bound: bool, is_fused: bool) -> Result<()> {
        let scaling = self.scaling;
        match scaling {
            Scaling::Static => {
                require!(has_scale, "scale", format_args!("none"), "be given for static scaling")
            }
            _ => require!(!has_scale, "scale", scaling, "go with static scaling"),
        }
        let takes_bound = matches!(scaling, Scaling::PerToken | Scaling::PerGroup(_));
        require!(
            !has_bound || takes_bound,
            "scale_ub",
            scaling,
            "go with per-token or per-group scaling"
        );
        require!(
            !is_fused || scaling != Scaling::PerTensor,
            "scaling",
            scaling,
            "be static, per-token or per-group when fused"
        );
        Ok(())
    }

    fn padded_rows(self, rows: usize) -> usize {
        match self.scaling {
            Scaling::PerGroup(_) => rows,
            _ => rows.max(self.token_padding),
        }
    }

    /// The layout of the scales, and the length of their buffer.
    pub(super) fn scales(self, rows: usize, columns: usize) -> Result<(Layout, usize)> {
        self.check()?;
        let groups = match self.scaling {
            Scaling::Static | Scaling::PerTensor => {
                return Ok((Layout::dense(DType::F32, &[1])?, 1));
            }
            Scaling::PerToken => 1,
            Scaling::PerGroup(size) => columns.div_ceil(size),
        };
        let height = match self.scale_layout {
            ScaleLayout::TmaAligned => rows.div_ceil(4).saturating_mul(4),
            _ => rows,
        };
        let strides =
            if self.scale_layout == ScaleLayout::RowMajor { [groups, 1] } else { [1, height] };
        Ok((Layout::strided(DType::F32, &[rows, groups], &strides)?, height * groups))
    }
}
