//! An op's arguments: how each is taken from Python, and how PyTorch's schemas spell it.

use std::ffi::c_void;
use std::slice;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLTensor};
use dlpark::python::consumer::exchange::ExchangeApi;
use ferromamba::{DType, View, ViewMut};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::error::{Failure, Result, invalid};

const MAX_RANK: usize = 6;

/// Where a tensor's elements are. Axes can be rearranged here, at no cost, before it becomes a view.
#[derive(Clone, Copy)]
pub struct Strided {
    pub address: u64,
    pub dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Strided {
    fn of(view: &View<'_>) -> Self {
        let (mut shape, mut strides, rank) = ([0; MAX_RANK], [0; MAX_RANK], view.shape().len());
        shape[..rank].copy_from_slice(view.shape());
        strides[..rank].copy_from_slice(view.strides());
        Self { address: view.address(), dtype: view.dtype(), rank, shape, strides }
    }

    /// With its last two axes exchanged, if it has them.
    fn transposed(mut self) -> Self {
        if let Some(axis) = self.rank.checked_sub(2) {
            self.shape.swap(axis, axis + 1);
            self.strides.swap(axis, axis + 1);
        }
        self
    }

    /// # Safety
    /// It must describe memory that outlives the work on the view.
    unsafe fn view<'a>(&self) -> ferromamba::Result<View<'a>> {
        let Self { address, dtype, rank, ref shape, ref strides } = *self;
        // SAFETY: the memory outlives the work.
        unsafe { View::from_raw(address, dtype, &shape[..rank], &strides[..rank]) }
    }

    /// # Safety
    /// As for [`Self::view`], and the memory must be writable.
    unsafe fn view_mut<'a>(&self) -> ferromamba::Result<ViewMut<'a>> {
        let Self { address, dtype, rank, ref shape, ref strides } = *self;
        // SAFETY: the memory is writable, and outlives the work.
        unsafe { ViewMut::from_raw(address, dtype, &shape[..rank], &strides[..rank]) }
    }
}

pub fn transposed(view: View<'_>) -> Result<View<'_>> {
    // SAFETY: these are the view's own elements.
    Ok(unsafe { Strided::of(&view).transposed().view() }?)
}

pub fn transposed_mut(view: ViewMut<'_>) -> Result<ViewMut<'_>> {
    // SAFETY: these are the view's own elements, and it is given up.
    Ok(unsafe { Strided::of(&view.view()).transposed().view_mut() }?)
}

/// The same elements, for an op whose kernels read each before they write it.
pub fn in_place<'a>(view: &ViewMut<'a>) -> Result<View<'a>> {
    // SAFETY: these are the view's own elements.
    Ok(unsafe { Strided::of(&view.view()).view() }?)
}

/// The same elements, as a part of a layer.
///
/// # Safety
/// Nothing may write them.
pub unsafe fn as_mut(view: View<'_>) -> Result<ViewMut<'_>> {
    // SAFETY: these are the view's own elements, and they are only read.
    Ok(unsafe { Strided::of(&view).view_mut() }?)
}

/// A tensor's extents, if it has one for each of `axes`.
pub fn extents<const RANK: usize>(
    name: &str,
    view: &View<'_>,
    axes: [&str; RANK],
) -> Result<[usize; RANK]> {
    let wrong = |_| invalid(name, &format!("have the shape [{}]", axes.join(", ")), view.shape());
    Ok(view.shape().try_into().map_err(wrong)?)
}

/// A torch tensor, and the current stream of its device.
pub struct Described {
    pub strided: Strided,
    pub device: DLDevice,
    pub handle: *mut c_void,
}

impl Described {
    pub fn of(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let Some(exchange) = ExchangeApi::from_object(value.as_borrowed())? else {
            let found = value.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "`{name}` must be a tensor, but got {found}"
            )));
        };
        exchange.with_tensor_view_no_sync(value.as_borrowed(), |tensor, handle| {
            Ok(Self { strided: strided(name, tensor)?, device: tensor.device, handle })
        })?
    }
}

fn strided(name: &str, tensor: &DLTensor) -> PyResult<Strided> {
    let DLDataType { code, bits, .. } = tensor.dtype;
    let dtype = match (code, bits) {
        (DLDataTypeCode::BFLOAT, 16) => DType::BF16,
        (DLDataTypeCode::FLOAT, 16) => DType::F16,
        (DLDataTypeCode::FLOAT, 32) => DType::F32,
        (DLDataTypeCode::FLOAT8_E4M3FN, 8) => DType::F8E4M3,
        (DLDataTypeCode::INT, 8) => DType::I8,
        (DLDataTypeCode::INT, 32) => DType::I32,
        (DLDataTypeCode::INT, 64) => DType::I64,
        (DLDataTypeCode::UINT | DLDataTypeCode::BOOL, 8) => DType::U8,
        (DLDataTypeCode::UINT, 32) => DType::U32,
        _ => {
            let rule = "be float32, bfloat16, float16, float8_e4m3fn, bool, or integers of 8, 32 or 64 bits";
            return Err(invalid(name, rule, format_args!("another type of {bits} bits")));
        }
    };
    let (rank, address) = (tensor.ndim as usize, tensor.data as u64 + tensor.byte_offset);
    if rank > MAX_RANK {
        return Err(invalid(name, &format!("have at most {MAX_RANK} axes"), rank));
    }
    let [shape, strides] = [tensor.shape, tensor.strides].map(|from| {
        let mut all = [0; MAX_RANK];
        if rank > 0 {
            // SAFETY: since DLPack 1.2, a tensor with axes has an extent and a stride for each.
            let from = unsafe { slice::from_raw_parts(from, rank) };
            all.iter_mut().zip(from).for_each(|(to, &from)| *to = from as usize);
        }
        all
    });
    Ok(Strided { address, dtype, rank, shape, strides })
}

pub trait Argument<'py>: Sized {
    /// Its type in a schema, as the argument called `name`.
    fn spelling(name: &str) -> String;

    fn take(call: &mut Call<'py>, name: &'static str, value: &Bound<'py, PyAny>) -> Result<Self>;
}

/// Blames the tensor for what the library finds wrong with its address or strides.
fn blame<T>(name: &'static str, view: ferromamba::Result<T>) -> Result<T> {
    Ok(view.map_err(|error| Failure::from(error).renamed(&[(name, &["address", "strides"])]))?)
}

impl<'py> Argument<'py> for View<'py> {
    fn spelling(_: &str) -> String {
        "Tensor".into()
    }

    fn take(call: &mut Call<'py>, name: &'static str, value: &Bound<'py, PyAny>) -> Result<Self> {
        let strided = call.admit(name, value, false)?;
        // SAFETY: PyTorch reuses a tensor's memory only for later work on the stream, as its own ops need.
        blame(name, unsafe { strided.view() })
    }
}

impl<'py> Argument<'py> for ViewMut<'py> {
    fn spelling(name: &str) -> String {
        format!("Tensor({name}_!)")
    }

    fn take(call: &mut Call<'py>, name: &'static str, value: &Bound<'py, PyAny>) -> Result<Self> {
        let strided = call.admit(name, value, true)?;
        // SAFETY: as for a view to read, and every torch tensor is writable.
        blame(name, unsafe { strided.view_mut() })
    }
}

impl<'py, T: Argument<'py>> Argument<'py> for Option<T> {
    fn spelling(name: &str) -> String {
        T::spelling(name) + "?"
    }

    fn take(call: &mut Call<'py>, name: &'static str, value: &Bound<'py, PyAny>) -> Result<Self> {
        (!value.is_none()).then(|| T::take(call, name, value)).transpose()
    }
}

macro_rules! scalars {
    ($($type:ty: $spelling:literal, $rule:literal;)*) => {$(
        impl<'py> Argument<'py> for $type {
            fn spelling(_: &str) -> String {
                $spelling.into()
            }

            fn take(_: &mut Call<'py>, name: &'static str, value: &Bound<'py, PyAny>) -> Result<Self> {
                Ok(value.extract().map_err(|_| invalid(name, $rule, value))?)
            }
        }
    )*};
}

scalars! {
    bool: "bool", "be a bool";
    f32: "float", "be a number";
    i64: "SymInt", "be an integer";
    usize: "SymInt", "be an integer that is not negative";
}

/// Defines arguments that are tuples of others. A tuple's fields come in the order of the struct's.
macro_rules! groups {
    ($($visibility:vis struct $group:ident<$life:lifetime> { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        $visibility struct $group<$life> {
            $($field: $type),+
        }

        impl<$life> $crate::argument::Argument<$life> for $group<$life> {
            fn spelling(_: &str) -> String {
                "Any".into()
            }

            fn take(
                call: &mut $crate::call::Call<$life>,
                _: &'static str,
                value: &pyo3::Bound<$life, pyo3::PyAny>,
            ) -> $crate::error::Result<Self> {
                use pyo3::types::{PyTuple, PyTupleMethods};

                let (tuple, mut indices) = (value.cast::<PyTuple>().map_err(pyo3::PyErr::from)?, 0..);
                let mut next = || tuple.get_item(indices.next().unwrap_or_default());
                Ok(Self { $($field: $crate::argument::Argument::take(call, stringify!($field), &next()?)?),+ })
            }
        }
    )+};
}

pub(crate) use groups;
