//! What can go wrong.

use std::fmt::Debug;
use std::path::PathBuf;

use crate::Fault;

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. Except for the last three, nothing was enqueued or changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// An argument breaks a rule.
    #[error("`{argument}` must {rule}, but got {value}")]
    #[non_exhaustive]
    InvalidArgument { argument: &'static str, rule: String, value: String },

    /// The device, or a kernel that was asked for, cannot do this.
    #[error("{subject} cannot be used: {reason}")]
    #[non_exhaustive]
    Unsupported { subject: String, reason: String },

    /// Every slot of the cache is in use.
    #[error("the cache is full: all {capacity} slots are in use")]
    #[non_exhaustive]
    CacheFull { capacity: usize },

    /// The handle's slot has been freed since.
    #[error("this handle to slot {index} is stale: the slot has been freed")]
    #[non_exhaustive]
    StaleSlot { index: usize },

    /// The handle is another cache's.
    #[error("this handle to slot {index} belongs to another cache")]
    #[non_exhaustive]
    ForeignSlot { index: usize },

    /// One call names a slot twice.
    #[error("slot {index} is named twice in one call")]
    #[non_exhaustive]
    DuplicateSlot { index: usize },

    /// A checkpoint's file cannot be read, or does not hold what it should.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File { path: PathBuf, problem: String },

    /// A checkpoint's tensor is missing, or is not what it should be.
    #[error("{}: the tensor `{name}` must {rule}, but {found}", path.display())]
    #[non_exhaustive]
    Tensor { path: PathBuf, name: String, rule: String, found: String },

    /// A file of exported slots is damaged, too new, or not of this cache's model and shape.
    #[error("cannot import the file: {problem}")]
    #[non_exhaustive]
    Import { problem: String },

    /// A call came too early, too late or twice.
    #[error("cannot {action}: {reason}")]
    #[non_exhaustive]
    OutOfOrder { action: &'static str, reason: String },

    /// A graph cannot hold this.
    #[error("cannot {action} while the stream is being captured")]
    #[non_exhaustive]
    Capturing { action: &'static str },

    /// The device has too little memory left.
    #[error("could not allocate {bytes} bytes on the device")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize },

    /// Since the last synchronisation, kernels found faults in these `rows` of their batches, of which
    /// `row` is the lowest. Those rows were skipped, unless the fault says otherwise. The good rows ran,
    /// and the stream still works. Of rows that are a multiple of 16,384 apart, the lowest is named.
    #[error("{}", list_rows(rows))]
    #[non_exhaustive]
    SkippedRow { row: usize, fault: Fault, rows: Vec<(usize, Fault)> },

    /// The CUDA driver refused a call.
    #[error("{call} failed with CUDA error {code}: {message}")]
    #[non_exhaustive]
    Driver { call: &'static str, code: u32, message: String },

    /// The emulator stopped a kernel.
    #[error("the emulator stopped {kernel}: {message}")]
    #[non_exhaustive]
    Emulator { kernel: &'static str, message: String },
}

fn list_rows(rows: &[(usize, Fault)]) -> String {
    const MOST: usize = 8;
    let named = rows.iter().take(MOST).map(|(row, fault)| {
        let has_run = matches!(fault, Fault::StateOverflow | Fault::NotFinite);
        format!("row {row} of a batch {}: {fault}", if has_run { "failed" } else { "was skipped" })
    });
    let rest = (rows.len() > MOST).then(|| format!("and {} more rows", rows.len() - MOST));
    named.chain(rest).collect::<Vec<_>>().join("; ")
}

impl Error {
    pub(crate) fn invalid(argument: &'static str, rule: impl ToString, value: impl Debug) -> Self {
        Self::InvalidArgument { argument, rule: rule.to_string(), value: format!("{value:?}") }
    }

    pub(crate) fn out_of_order(action: &'static str, reason: impl ToString) -> Self {
        Self::OutOfOrder { action, reason: reason.to_string() }
    }

    pub(crate) fn unsupported(subject: impl ToString, reason: impl ToString) -> Self {
        Self::Unsupported { subject: subject.to_string(), reason: reason.to_string() }
    }
}

/// Returns [`Error::InvalidArgument`] unless a condition holds. The rule follows "must".
macro_rules! require {
    ($condition:expr, $argument:expr, $value:expr, $($rule:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid($argument, format_args!($($rule)+), &$value));
        }
    }};
}

pub(crate) use require;
