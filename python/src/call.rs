//! One call of an op, from its arguments to its launch, and the macro that defines ops.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use dlpark::ffi::DLDevice;
use ferromamba::{DType, Plan, Stream, ViewMut};
use pyo3::intern;
use pyo3::prelude::*;

use crate::argument::{Described, Strided};
use crate::error::{Result, invalid};
use crate::streams::{self, describe, lock};

static COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// While [`declined`] runs, calls are only planned, and this gathers their reasons.
    static REASONS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// The first tensor decides where a call runs.
struct First<'py> {
    name: &'static str,
    tensor: Bound<'py, PyAny>,
    device: DLDevice,
    stream: Stream,
    element_bytes: usize,
}

#[derive(Default)]
pub struct Call<'py> {
    first: Option<First<'py>>,
    /// Each tensor's name and address, and whether it is written.
    seen: Vec<(&'static str, u64, bool)>,
    workspace: Option<Bound<'py, PyAny>>,
}

impl<'py> Call<'py> {
    /// Checks a tensor against those before it.
    pub fn admit(
        &mut self,
        name: &'static str,
        tensor: &Bound<'py, PyAny>,
        is_written: bool,
    ) -> Result<Strided> {
        let Described { strided, device, handle } = Described::of(name, tensor)?;
        match &self.first {
            Some(first) if first.device == device => {}
            Some(first) => {
                let rule = format!("be on {}, as `{}` is", describe(first.device), first.name);
                return Err(invalid(name, &rule, format_args!("{}", describe(device))).into());
            }
            None => {
                let stream = streams::current(name, device, handle)?;
                let (tensor, element_bytes) = (tensor.clone(), strided.dtype.size_bytes());
                self.first = Some(First { name, tensor, device, stream, element_bytes });
            }
        }
        let clashes = |&&(_, address, was_written): &&(&str, u64, bool)| {
            address == strided.address && address != 0 && (is_written || was_written)
        };
        if let Some((other, ..)) = self.seen.iter().find(clashes) {
            let rule = format!("not share its memory with `{other}`");
            return Err(invalid(name, &rule, format_args!("the same address")).into());
        }
        self.seen.push((name, strided.address, is_written));
        Ok(strided)
    }

    fn first(&self) -> &First<'py> {
        self.first.as_ref().expect("every op takes a tensor")
    }

    pub fn stream(&self) -> &Stream {
        &self.first().stream
    }

    /// Memory from PyTorch's allocator, so that graphs and other streams each get their own.
    pub fn workspace(&mut self, bytes: usize) -> Result<ViewMut<'py>> {
        let like = &self.first().tensor;
        // Naming a type would take longer than the allocation.
        let len = bytes.div_ceil(self.first().element_bytes);
        let tensor = like.call_method1(intern!(like.py(), "new_empty"), (len,))?;
        let address = Described::of("workspace", &tensor)?.strided.address;
        self.workspace = Some(tensor);
        // SAFETY: the tensor is this long, and the call keeps it until its work is on the stream.
        Ok(unsafe { ViewMut::from_raw(address, DType::U8, &[bytes], &[1]) }?)
    }
}

pub fn launch(plan: ferromamba::Result<Plan<'_>>) -> Result {
    let plan = plan?;
    let note = |reasons: &mut Vec<String>| reasons.extend(plan.declined().map(String::from));
    if REASONS.with_borrow_mut(|reasons| reasons.as_mut().map(note)).is_some() {
        return Ok(());
    }
    plan.launch()?;
    let mut counts = lock(&COUNTS);
    for kernel in plan.kernels() {
        match counts.get_mut(kernel) {
            Some(count) => *count += 1,
            None => _ = counts.insert(kernel.into(), 1),
        }
    }
    Ok(())
}

/// Runs `action` with ops that are checked but not launched, and says why a tuned kernel declined one.
#[pyfunction]
pub fn declined(action: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
    let outer = REASONS.replace(Some(Vec::new()));
    let (outcome, reasons) = (action.call0(), REASONS.replace(outer));
    outcome.map(|_| reasons.into_iter().flatten().next())
}

/// How often this process has launched or captured each kernel. A graph's replays are not counted.
#[pyfunction]
pub fn kernel_counts() -> BTreeMap<String, u64> {
    lock(&COUNTS).clone()
}

/// Applies a builder's option, if it is given.
pub trait Optionally: Sized {
    fn with<T>(self, value: Option<T>, apply: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => apply(self, value),
            None => self,
        }
    }
}

impl<Builder> Optionally for Builder {}

/// Defines Python functions, and an `add` that puts them in a module and gives their schemas. Each
/// argument may list what the library calls it, so that errors use the name that Python knows.
macro_rules! ops {
    ($(
        $(#[$attribute:meta])*
        fn $op:ident($call:ident, $($name:ident $(as $($alias:literal)|+)?: $type:ty),+ $(,)?) $body:block
    )+) => {
        $(
            $(#[$attribute])*
            #[pyo3::pyfunction]
            #[allow(non_snake_case, clippy::too_many_arguments, reason = "they are vLLM's")]
            fn $op<'py>($($name: &pyo3::Bound<'py, pyo3::PyAny>),+) -> pyo3::PyResult<()> {
                let run = || -> $crate::error::Result {
                    let mut $call = $crate::call::Call::default();
                    $(let $name: $type = $crate::argument::Argument::take(&mut $call, stringify!($name), $name)?;)+
                    $body
                };
                run().map_err(|failure| failure.renamed(&[$($((stringify!($name), &[$($alias),+]),)?)+]))
            }
        )+

        pub fn add(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<Vec<String>> {
            use pyo3::types::PyModuleMethods;
            use $crate::argument::Argument;

            $(module.add_function(pyo3::wrap_pyfunction!($op, module)?)?;)+
            Ok(vec![$({
                let arguments = [$(<$type>::spelling(stringify!($name)) + " " + stringify!($name)),+];
                format!("{}({}) -> ()", stringify!($op), arguments.join(", "))
            }),+])
        }
    };
}

pub(crate) use ops;
