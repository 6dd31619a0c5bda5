//! The library's errors as Python's, under the names that Python's arguments have.

use std::fmt::Debug;

use ferromamba::Error;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(
    ferromamba,
    SkippedRowError,
    PyRuntimeError,
    "Kernels found faults in rows of their batches. The other rows ran."
);

pub enum Failure {
    Library(Error),
    Python(PyErr),
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// An argument's name in Python, and its names in the library, the parts of a slot included.
pub type Alias = (&'static str, &'static [&'static str]);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.renamed(&[])
    }
}

impl Failure {
    pub fn renamed(self, aliases: &[Alias]) -> PyErr {
        match self {
            Self::Python(error) => error,
            Self::Library(Error::InvalidArgument { argument, rule, value, .. }) => {
                // All of a slot's parts are one argument there, and the rule says which it is about.
                let is_meant = |own: &&str| match argument {
                    "parts" => rule.split(' ').any(|word| word == *own),
                    _ => argument == *own,
                };
                let alias = aliases.iter().find(|(_, names)| names.iter().any(is_meant));
                invalid(alias.map_or(argument, |alias| alias.0), &rule, format_args!("{value}"))
            }
            Self::Library(error) => match error {
                Error::SkippedRow { .. } => SkippedRowError::new_err(error.to_string()),
                Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
                _ => PyRuntimeError::new_err(error.to_string()),
            },
        }
    }
}

pub fn invalid(argument: &str, rule: &str, value: impl Debug) -> PyErr {
    PyValueError::new_err(format!("`{argument}` must {rule}, but got {value:?}"))
}
