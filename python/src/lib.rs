//! The native half of the Python package: each op's launch on torch tensors, by the public API alone.
//!
//! Nothing here links to PyTorch. Tensors and the current stream come through DLPack's C exchange table.

mod argument;
mod batch;
mod call;
mod conv;
mod delta;
mod error;
mod linear;
mod mixer;
mod rowwise;
mod slots;
mod ssd;
mod streams;
mod tables;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let families = [conv::add, delta::add, linear::add, rowwise::add, slots::add, ssd::add];
    let schemas = families.into_iter().map(|add| add(module)).collect::<PyResult<Vec<_>>>()?;
    module.add("SCHEMAS", schemas.concat())?;
    // The plug-in calls these from inside ops of vLLM's, so they need no schema.
    mixer::add(module)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("SkippedRowError", module.py().get_type::<error::SkippedRowError>())?;
    module.add_function(wrap_pyfunction!(call::declined, module)?)?;
    module.add_function(wrap_pyfunction!(call::kernel_counts, module)?)?;
    module.add_function(wrap_pyfunction!(streams::check_rows, module)?)?;
    module.add_function(wrap_pyfunction!(streams::devices, module)?)?;
    module.add_function(wrap_pyfunction!(streams::emulate, module)?)?;
    module.add_function(wrap_pyfunction!(streams::warm_up, module)?)
}
