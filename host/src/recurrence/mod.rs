//! What does not depend on the recurrence. Its public path is [`ssd`](crate::ssd).

mod accept;
mod align;
mod commit;
mod coordinator;
pub(crate) mod fold;
pub(crate) mod kernels;
mod materialize;
pub(crate) mod moves;
pub(crate) mod packing;
mod records;
pub(crate) mod step;
pub(crate) mod target;

pub use accept::Accept;
pub use align::{Align, Blocks, VerifiedRows};
pub use commit::Commit;
pub use coordinator::{Coordinator, Recoverable, RequestTables, Sampled};
pub use materialize::Materialize;
pub use packing::{Batch, Snapshots};
pub use records::Records;
