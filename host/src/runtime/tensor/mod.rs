//! Device memory with a shape: owned, or borrowed through a view.

mod e4m3;
mod layout;
pub(crate) mod staging;
#[cfg(feature = "checkpoint")]
pub(crate) mod stored;
mod view;

use std::sync::Arc;

use bytemuck::Pod;
pub use e4m3::F8E4M3;
use half::{bf16, f16};
pub(crate) use layout::Layout;
pub use view::{View, ViewMut};

use crate::runtime::memory::Allocation;
use crate::{DType, Result, Stream};

/// A Rust type that is one of the [`DType`]s.
pub trait Element: Pod + sealed::Sealed {
    /// Which one.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, bf16 => BF16, f16 => F16, F8E4M3 => F8E4M3, i8 => I8, i32 => I32, i64 => I64, u8 => U8, u32 => U32);

/// A tensor that owns its device memory. Those made here are dense and row-major.
#[derive(Debug)]
pub struct Tensor {
    memory: Arc<Allocation>,
    layout: Layout,
}

impl Tensor {
    /// Allocates a tensor of zeros, and waits for the stream.
    pub fn zeros(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::dense(dtype, shape)?;
        let memory = stream.allocate_zeroed(layout.len() * dtype.size_bytes())?;
        Ok(Self { memory, layout })
    }

    /// Allocates zeros with gaps between them.
    pub(crate) fn zeros_strided(stream: &Stream, layout: Layout, len: usize) -> Result<Self> {
        Ok(Self { layout, ..Self::zeros(stream, layout.dtype, &[len])? })
    }

    /// Allocates a tensor that holds `values`, and waits for the stream.
    pub fn from_slice<T: Element>(stream: &Stream, shape: &[usize], values: &[T]) -> Result<Self> {
        let mut tensor = Self::zeros(stream, T::DTYPE, shape)?;
        tensor.view_mut().copy_from_slice(stream, values)?;
        Ok(tensor)
    }

    /// The whole tensor, to read.
    pub fn view(&self) -> View<'_> {
        View::whole(&self.memory, self.layout)
    }

    /// The whole tensor, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.view())
    }
}
