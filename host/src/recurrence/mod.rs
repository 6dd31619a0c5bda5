//! What does not depend on the recurrence. Each recurrence's module gives these their public path.

mod accept;
mod align;
mod coordinator;
pub(crate) mod moves;
pub(crate) mod packing;
mod records;

pub use accept::Accept;
pub use align::{Align, Blocks, VerifiedRows};
pub use coordinator::{Coordinator, Recoverable, RequestTables, Sampled};
pub use packing::{Batch, Snapshots};
pub use records::Records;
