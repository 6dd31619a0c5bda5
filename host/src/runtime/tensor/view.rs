//! Borrowed device memory with a shape and strides.

use std::ops::Range;
use std::sync::Arc;

use super::{Element, Layout};
use crate::runtime::error::require;
use crate::runtime::memory::Allocation;
use crate::{DType, Error, Result, Stream};

/// A tensor to read. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    address: u64,
    pub(crate) layout: Layout,
    /// `None` for foreign memory.
    pub(crate) owner: Option<&'a Arc<Allocation>>,
}

impl<'a> View<'a> {
    /// Adopts foreign device memory. The emulator's is any of the host's.
    ///
    /// # Safety
    /// Every element must be readable on the device that the view is used with, until the work that
    /// uses it has finished and any graph that captured it is dropped.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = Layout::strided(dtype, shape, strides)?;
        let size = dtype.size_bytes() as u64;
        let is_valid = address.is_multiple_of(size) && (address != 0 || layout.len() == 0);
        require!(
            is_valid,
            "address",
            format_args!("{address:#x}"),
            "be a nonzero multiple of {size}"
        );
        Ok(Self { address, layout, owner: None })
    }

    pub(crate) fn whole(memory: &'a Arc<Allocation>, layout: Layout) -> Self {
        Self::at(memory.block.address, layout, Some(memory))
    }

    /// Memory that an earlier view has shown to be there.
    pub(crate) fn at(address: u64, layout: Layout, owner: Option<&'a Arc<Allocation>>) -> Self {
        Self { address, layout, owner }
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The extent of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The distance between neighbours along each axis.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The part with `range` along `axis`.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        Ok(self.moved(self.layout.narrow(axis, range)?))
    }

    /// The part with `index` along `axis`, without that axis: a column of a block table, say.
    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        Ok(self.moved(self.layout.select(axis, index)?))
    }

    /// Splits `axis` into several, such as channels into heads.
    pub fn unflatten(self, axis: usize, extents: &[usize]) -> Result<Self> {
        Ok(self.moved((self.layout.unflatten(axis, extents)?, 0)))
    }

    /// `[rows, columns]`, with the leading axes folded into rows.
    pub(crate) fn as_matrix(self, argument: &'static str) -> Result<Self> {
        let layout = self.layout.as_matrix().ok_or_else(|| {
            let value = format_args!("{:?} with the strides {:?}", self.shape(), self.strides());
            Error::invalid(argument, "have a last axis, and evenly spaced rows", value)
        })?;
        Ok(Self { layout, ..self })
    }

    /// Dense bytes, taken as a tensor that starts at their first.
    pub(crate) fn bytes_as(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    fn moved(self, (layout, offset): (Layout, u64)) -> Self {
        Self { address: self.address + offset, layout, ..self }
    }

    /// Synchronises the stream, and copies the elements to the host in row-major order.
    pub fn to_vec<T: Element>(&self, stream: &Stream) -> Result<Vec<T>> {
        require!(T::DTYPE == self.dtype(), "T", T::DTYPE, "be the view's type, {}", self.dtype());
        let mut values = vec![T::zeroed(); self.layout.len()];
        self.read_bytes(stream, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub(crate) fn read_bytes(&self, stream: &Stream, bytes: &mut [u8]) -> Result<()> {
        let runs = self.runs(stream, bytes.len())?;
        stream.synchronize()?;
        if !bytes.is_empty() {
            // SAFETY: the runs are the view's, and together as long as `bytes`.
            unsafe { stream.idle_queue("copy to the host")?.read(&runs, bytes) }?;
        }
        Ok(())
    }

    /// The address of each dense run, for a copy of `bytes` bytes.
    fn runs(&self, stream: &Stream, bytes: usize) -> Result<Vec<u64>> {
        self.check_device("view", stream)?;
        let (len, size) = (self.layout.len(), self.dtype().size_bytes());
        require!(bytes == len * size, "values", bytes / size, "number {len}");
        Ok(self.layout.run_offsets().into_iter().map(|offset| self.address + offset).collect())
    }

    pub(crate) fn check_device(&self, argument: &'static str, stream: &Stream) -> Result<()> {
        let is_local = self.owner.is_none_or(|owner| owner.block.device.is(stream.device()));
        let value = format_args!("memory of another `Device`");
        require!(is_local, argument, value, "be on the stream's device");
        Ok(())
    }
}

/// A tensor to write. Nothing else can use its memory meanwhile.
#[derive(Debug)]
pub struct ViewMut<'a>(View<'a>);

impl<'a> ViewMut<'a> {
    /// Adopts foreign device memory. Strides that make elements overlap are refused.
    ///
    /// # Safety
    /// As for [`View::from_raw`], and the elements must be writable too.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the elements are readable for as long as they are used.
        let view = unsafe { View::from_raw(address, dtype, shape, strides) }?;
        require!(!view.layout.may_overlap(), "strides", strides, "keep {shape:?} from overlapping");
        Ok(Self(view))
    }

    /// The caller must hold the only borrow of the memory.
    pub(crate) fn new(view: View<'a>) -> Self {
        Self(view)
    }

    /// The same tensor, to read. It also tells the shape, strides, type and address.
    pub fn view(&self) -> View<'_> {
        self.0
    }

    pub(crate) fn into_view(self) -> View<'a> {
        self.0
    }

    /// Lends the view to one call without giving it up.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// As [`View::narrow`].
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(axis, range).map(Self)
    }

    /// As [`View::select`].
    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        self.0.select(axis, index).map(Self)
    }

    /// As [`View::unflatten`].
    pub fn unflatten(self, axis: usize, extents: &[usize]) -> Result<Self> {
        self.0.unflatten(axis, extents).map(Self)
    }

    /// Overwrites the elements in row-major order, after the stream's earlier work, and waits.
    pub fn copy_from_slice<T: Element>(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        let dtype = self.0.dtype();
        require!(T::DTYPE == dtype, "values", T::DTYPE, "have the view's type, {dtype}");
        self.write_bytes(stream, bytemuck::cast_slice(values))
    }

    pub(crate) fn write_bytes(&mut self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        let runs = self.0.runs(stream, bytes.len())?;
        let queue = stream.idle_queue("copy from the host")?;
        if !bytes.is_empty() {
            // SAFETY: the runs are the view's, and together as long as `bytes`.
            unsafe { queue.write(&runs, bytes) }?;
        }
        Ok(())
    }
}
