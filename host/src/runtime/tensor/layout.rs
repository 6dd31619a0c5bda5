//! Shapes and strides, and the arithmetic of slicing them.

use std::ops::Range;

use crate::runtime::error::require;
use crate::{DType, Error, Result};

const MAX_RANK: usize = 6;

/// Where each element of a tensor is, relative to the first. Its span fits an `isize` in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    /// In elements.
    strides: [usize; MAX_RANK],
}

impl Layout {
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = shape.len();
        require!(rank <= MAX_RANK, "shape", shape, "have at most {MAX_RANK} axes");
        require!(
            strides.len() == rank,
            "strides",
            strides,
            "have one entry for each of {rank} axes"
        );
        let fits = |elements: Option<usize>| {
            let bytes = elements.and_then(|elements| elements.checked_mul(dtype.size_bytes()));
            bytes.is_some_and(|bytes| isize::try_from(bytes).is_ok())
        };
        let len = shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent.max(1)));
        require!(fits(len), "shape", shape, "fit the address space");
        let span = shape.iter().zip(strides).try_fold(0usize, |span, (&extent, &stride)| {
            span.checked_add(extent.max(1).checked_mul(stride)?)
        });
        require!(fits(span), "strides", strides, "fit the address space");

        let mut layout = Self { dtype, rank, shape: [0; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        Ok(layout)
    }

    pub fn dense(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self::strided(dtype, shape, &strides)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size of its elements, without any gaps.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size_bytes()
    }

    /// From the start of its first element to the end of its last.
    pub fn span_bytes(&self) -> u64 {
        let last =
            (0..self.rank).map(|axis| self.offset_bytes(axis, self.shape[axis].saturating_sub(1)));
        last.sum::<u64>() + (self.dtype.size_bytes() * self.len().min(1)) as u64
    }

    /// The first axis from which on the elements are dense and row-major.
    pub fn dense_from(&self) -> usize {
        let mut run = 1;
        for axis in (0..self.rank).rev() {
            if self.shape[axis] > 1 && self.strides[axis] != run {
                return axis + 1;
            }
            run *= self.shape[axis];
        }
        0
    }

    /// Whether two indices may name one element.
    pub fn may_overlap(&self) -> bool {
        let mut axes: Vec<_> = self.strides().iter().zip(self.shape()).collect();
        axes.sort();
        let mut span = 1;
        let overlaps =
            axes.into_iter().filter(|&(_, &extent)| extent > 1).any(|(&stride, &extent)| {
                let inner = span;
                span += stride * (extent - 1);
                stride < inner
            });
        overlaps && self.len() > 0
    }

    /// The byte offset of each dense run, in row-major order.
    pub fn run_offsets(&self) -> Vec<u64> {
        (0..self.dense_from()).fold(vec![0], |starts, axis| {
            let steps = (0..self.shape[axis]).map(|index| self.offset_bytes(axis, index));
            starts.iter().flat_map(|start| steps.clone().map(move |step| start + step)).collect()
        })
    }

    fn offset_bytes(&self, axis: usize, index: usize) -> u64 {
        (index * self.strides[axis] * self.dtype.size_bytes()) as u64
    }

    fn extent(&self, axis: usize) -> Result<usize> {
        let rule = || format!("be below the rank, {}", self.rank);
        self.shape().get(axis).copied().ok_or_else(|| Error::invalid("axis", rule(), axis))
    }

    /// The part with `range` along `axis`, and its offset in bytes.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<(Self, u64)> {
        let extent = self.extent(axis)?;
        let is_inside = range.start <= range.end && range.end <= extent;
        require!(is_inside, "range", range, "lie within 0..{extent}");
        self.shape[axis] = range.len();
        Ok((self, self.offset_bytes(axis, range.start)))
    }

    /// The part with `index` along `axis`, without that axis, and its offset in bytes.
    pub fn select(mut self, axis: usize, index: usize) -> Result<(Self, u64)> {
        let extent = self.extent(axis)?;
        require!(index < extent, "index", index, "be below {extent}");
        let offset = self.offset_bytes(axis, index);
        self.shape.copy_within(axis + 1.., axis);
        self.strides.copy_within(axis + 1.., axis);
        self.rank -= 1;
        Ok((self, offset))
    }

    /// The same elements as a matrix, with the leading axes folded into rows, if one stride can
    /// step through them.
    pub fn as_matrix(self) -> Option<Self> {
        let (&columns, leading) = self.shape().split_last()?;
        let (mut rows, mut row_stride) = (1, 0);
        for (&extent, &stride) in leading.iter().zip(self.strides()).rev() {
            if rows == 1 {
                row_stride = stride;
            } else if extent > 1 && rows > 0 && stride != rows * row_stride {
                return None;
            }
            rows *= extent;
        }
        Self::strided(self.dtype, &[rows, columns], &[row_stride, self.strides[self.rank - 1]]).ok()
    }

    /// The same elements with `axis` split into several.
    pub fn unflatten(self, axis: usize, extents: &[usize]) -> Result<Self> {
        let extent = self.extent(axis)?;
        let inner = Self::dense(self.dtype, extents)?;
        require!(inner.len() == extent, "extents", extents, "multiply to {extent}");
        let strides: Vec<_> =
            inner.strides().iter().map(|s| s.saturating_mul(self.strides[axis])).collect();
        let splice = |all: &[usize], new: &[usize]| [&all[..axis], new, &all[axis + 1..]].concat();
        Self::strided(self.dtype, &splice(self.shape(), extents), &splice(self.strides(), &strides))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_slice_splits_into_heads() {
        let (columns, offset) =
            Layout::dense(DType::BF16, &[3, 20]).unwrap().narrow(1, 4..16).unwrap();
        let heads = columns.unflatten(1, &[2, 6]).unwrap();
        assert_eq!((offset, heads.shape(), heads.strides()), (8, &[3, 2, 6][..], &[20, 6, 1][..]));
        assert_eq!(heads.run_offsets(), [0, 40, 80]);
        let (head, offset) = heads.select(1, 1).unwrap();
        assert_eq!((offset, head.shape(), head.strides()), (12, &[3, 6][..], &[20, 1][..]));
    }

    #[test]
    fn leading_axes_fold_only_if_evenly_spaced() {
        let fold =
            |shape, strides| Layout::strided(DType::F32, shape, strides).unwrap().as_matrix();
        let folded = fold(&[2, 1, 3, 4], &[18, 99, 6, 1]).unwrap();
        assert_eq!((folded.shape(), folded.strides()), (&[6, 4][..], &[6, 1][..]));
        assert_eq!(fold(&[4], &[1]).unwrap().shape(), [1, 4]);
        assert!(fold(&[2, 3, 4], &[19, 6, 1]).is_none());
    }

    #[test]
    fn overlap_is_seen() {
        let overlaps =
            |shape, strides| Layout::strided(DType::F32, shape, strides).unwrap().may_overlap();
        assert!(overlaps(&[2, 4], &[3, 1]));
        assert!(overlaps(&[2, 4], &[0, 1]));
        assert!(!overlaps(&[2, 4], &[1, 2]));
        assert!(!overlaps(&[1, 4], &[0, 1]));
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::dense(DType::F32, &[1 << 40, 1 << 40]).is_err());
        assert!(Layout::dense(DType::F32, &[0, 1 << 62]).is_err());
        assert!(Layout::strided(DType::F32, &[4], &[1 << 61]).is_err());
    }
}
